"""Requests to the API server in plain JSON, with each error as one line that says what to do.

The library's typed calls are not used, because they refuse `cpu: 2`, which the server accepts.
"""

import contextlib
import json
from collections.abc import Generator, Iterator, Sequence
from typing import Any
from urllib.parse import urlencode

import urllib3
import websocket
from kubernetes.client import ApiClient, ApiException, Configuration
from kubernetes.stream.ws_client import create_websocket, get_websocket_url

from finetune_api import names
from finetune_api.base import JsonObject
from finetune_client.errors import ClientError, ClusterError, JobNotFound, Unreachable, Unusable

_CONNECT_SECONDS = 5
READ_SECONDS = 60


class Silent(Unreachable):
    """Nothing has come for READ_SECONDS, which a quiet log also causes."""


class Api:
    def __init__(self, configuration: Configuration) -> None:
        # Only for requests that can be repeated. One more try replaces a connection that has gone stale.
        configuration.retries = urllib3.Retry(total=3, connect=0, read=1, other=0, raise_on_status=False)
        self._client = ApiClient(configuration)
        self._server: str = configuration.host

    def call(self, method: str, path: str, body: JsonObject | None = None, **query: str) -> JsonObject:
        with self._explained():
            content = self._send(method, path, body, query).data
        try:
            answer: JsonObject = json.loads(content)
        except ValueError:
            raise ClusterError(f"{self._server} does not answer as a Kubernetes API server does.") from None
        return answer

    def lines(self, path: str, **query: str) -> Generator[bytes, None, None]:
        """Yields a streamed answer's lines as they come. One that a broken connection cuts short is left out."""
        with self._explained(), contextlib.closing(self._send("GET", path, None, query)) as response:
            yield from (line.removesuffix(b"\n") for line in response)

    def frames(self, path: str, query: Sequence[tuple[str, str]]) -> Generator[tuple[int, bytes], None, None]:
        """Yields the channel and the content of each message that a command in a pod sends."""
        url = get_websocket_url(f"{self._server}{path}?{urlencode(query)}")
        with self._explained():
            try:
                connection = create_websocket(self._client.configuration, url, self._credentials())
            except websocket.WebSocketBadStatusException as error:
                raise explain(self._server, path, error.status_code, error.resp_body or b"") from None
            try:
                connection.settimeout(READ_SECONDS)
                while message := connection.recv():
                    yield message[0], message[1:]
            finally:
                connection.shutdown()

    def _send(self, method: str, path: str, body: JsonObject | None, query: dict[str, str]) -> Any:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Accept": "application/json, */*", "Content-Type": content_type, "User-Agent": "finetune"}
        url = f"{self._server}{path}?{urlencode(query)}"
        timeouts = (_CONNECT_SECONDS, READ_SECONDS)
        response = self._client.call_api(method, url, headers | self._credentials(), body, None, timeouts).response
        if response.status >= 300:
            raise explain(self._server, path, response.status, response.data)
        return response

    def _credentials(self) -> dict[str, str]:
        """Asking for them renews a token that has expired."""
        token = self._client.configuration.auth_settings().get("BearerToken")
        return {"authorization": str(token["value"]).strip()} if token else {}

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except urllib3.exceptions.ReadTimeoutError:
            raise Silent(f"{self._server} has not answered for {READ_SECONDS} s.") from None
        except (urllib3.exceptions.HTTPError, websocket.WebSocketException, ApiException, OSError) as error:
            advice = "Check that it is up, and that --context is right."
            raise Unreachable(f"{self._server} cannot be reached: {_root_cause(error)}. {advice}") from None


def _root_cause(error: BaseException) -> str:
    while (
        inner := error.__cause__ or error.__context__ or next((a for a in error.args if isinstance(a, OSError)), None)
    ):
        error = inner
    return " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".")


class Absent(ClusterError):
    """A pod or its log is not there."""


def explain(server: str, path: str, code: int, body: bytes) -> ClientError:
    status = _status(body)
    said = " ".join(str(status.get("message", f"HTTP {code}")).split()).rstrip(".")
    details = status.get("details") or {}
    is_ours = f"/{names.GROUP}/" in path
    namespace = path.partition("/namespaces/")[2].partition("/")[0]
    match code:
        case 401:
            return ClusterError(f"{server} does not accept your credentials, which may have expired. Log in again.")
        case 403 if is_ours and not namespace:
            return ClusterError(
                f"{said}. Runtimes are in no namespace, so ask an administrator to add your group to the chart's "
                "runtimeReaders. Jobs run without this right."
            )
        case 403 if "cannot " in said:
            role = f"the role edit in the namespace {namespace}"
            return ClusterError(f"{said}. Ask an administrator for {role}, or choose another with -n.")
        case 404 if details.get("kind") == "namespaces":
            return ClusterError(f"There is no namespace {namespace}. Create it, or choose another with -n.")
        case 404 if is_ours and details.get("name"):
            return no_job(details["name"], namespace)
        case 404 if is_ours:
            return ClusterError(
                f"{server} has no FineTuneJob CRD. Install the Helm chart, or choose another --context."
            )
        case 400 | 404 if not is_ours and "/pods/" in path:
            return Absent(f"{said}.")
        case 409 if status.get("reason") == "AlreadyExists":
            return Unusable(f"The job {details.get('name')} exists already. Delete it, or choose another name.")
        case 400 | 413 | 422 if is_ours:
            return Unusable(f"The cluster rejects the job: {said}.")
    if code in (410, 429) or code >= 500:
        return Unreachable(f"{server} cannot answer now: {said}.")
    return ClusterError(f"The cluster refuses: {said}.")


def no_job(name: str, namespace: str) -> JobNotFound:
    return JobNotFound(f"There is no job {name} in the namespace {namespace}. `finetune list` shows those that are.")


def _status(body: bytes) -> JsonObject:
    """A proxy in between can answer with anything."""
    with contextlib.suppress(ValueError):
        if isinstance(status := json.loads(body), dict):
            return status
    return {}
