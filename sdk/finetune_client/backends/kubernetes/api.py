"""Access to the API server: credentials as kubectl finds them, requests in plain JSON, and errors of one line.

The library's typed calls are not used, because they refuse `cpu: 2`, which the server accepts.
"""

import contextlib
import json
import logging
import os
from collections.abc import Generator, Iterator, Sequence
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlencode

import urllib3
import websocket
import yaml
from kubernetes.client import ApiClient, ApiException, Configuration
from kubernetes.config import ConfigException, load_incluster_config
from kubernetes.config.incluster_config import SERVICE_HOST_ENV_NAME, SERVICE_TOKEN_FILENAME
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger
from kubernetes.stream.ws_client import create_websocket, get_websocket_url

from finetune_api import names
from finetune_api.base import JsonObject
from finetune_api.messages import one_line
from finetune_client.errors import ClientError, ClusterError, JobNotFound, Unreachable, Unusable

_CONNECT_SECONDS = 5
READ_SECONDS = 60
_STDIN, _STDOUT, _STDERR = b"\0", b"\1", b"\2"
_MESSAGE_BYTES = 2**18
_LOCALLY = 'To train on this machine, use `finetune run` or Client(backend="local").'


class Silent(Unreachable):
    """Nothing has come for READ_SECONDS, which a quiet log also causes."""


class Absent(ClusterError):
    """An object other than a job, or a pod's log, is not there."""


class AlreadyExists(Unusable):
    pass


class Forbidden(ClusterError):
    pass


class QuotaExceeded(ClusterError):
    pass


class Command(Protocol):
    """A running process. Both calls raise Unreachable once it has ended, or the connection to it."""

    def write(self, content: bytes) -> None: ...

    def read(self) -> bytes: ...

    def close(self) -> None: ...


class _PodCommand:
    """Each message of the exec protocol begins with the number of its stream."""

    def __init__(self, connection: websocket.WebSocket) -> None:
        self._connection, self._stderr = connection, b""

    def write(self, content: bytes) -> None:
        with self._explained():
            for start in range(0, len(content), _MESSAGE_BYTES):
                self._connection.send_binary(_STDIN + content[start : start + _MESSAGE_BYTES])

    def read(self) -> bytes:
        with self._explained():
            while isinstance(message := self._connection.recv(), bytes) and message:
                if message[:1] == _STDOUT:
                    return message[1:]
                if message[:1] == _STDERR or not self._stderr:
                    self._stderr += message[1:]
            raise ConnectionError("it was closed")

    def close(self) -> None:
        self._connection.shutdown()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (websocket.WebSocketException, OSError) as error:
            cause = self._stderr.decode(errors="replace").strip().rpartition("\n")[2] or _root_cause(error)
            raise Unreachable(f"The connection to the pod broke: {one_line(cause[:300])}.") from None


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

    def start_command(self, pod: str, container: str, command: Sequence[str]) -> "Command":
        query = [("container", container), *((stream, "true") for stream in ("stdin", "stdout", "stderr"))]
        url = get_websocket_url(f"{self._server}{pod}/exec?{urlencode([*query, *(('command', w) for w in command)])}")
        with self._explained():
            try:
                connection = create_websocket(self._client.configuration, url, self._credentials())
            except websocket.WebSocketBadStatusException as error:
                raise explain(self._server, f"{pod}/exec", error.status_code, error.resp_body or b"") from None
        connection.settimeout(READ_SECONDS)
        return _PodCommand(connection)

    def _send(self, method: str, path: str, body: JsonObject | None, query: dict[str, str]) -> Any:
        # A strategic patch adds to a list. Custom resources do not take one.
        patch = "merge-patch" if names.GROUP in path else "strategic-merge-patch"
        content_type = f"application/{patch}+json" if method == "PATCH" else "application/json"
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


def explain(server: str, path: str, code: int, body: bytes) -> ClientError:
    status = _status(body)
    said = " ".join(str(status.get("message", f"HTTP {code}")).split()).rstrip(".")
    details = status.get("details") or {}
    is_ours = f"/{names.GROUP}/" in path
    namespace = path.partition("/namespaces/")[2].partition("/")[0]
    match code:
        case 401:
            return ClusterError(f"{server} does not accept your credentials, which may have expired. Log in again.")
        case 403 if is_ours and not namespace and names.JOB_PLURAL in path:
            return ClusterError(f"{said}. Choose one namespace with -n, or ask an administrator for that right.")
        case 403 if is_ours and not namespace:
            return Forbidden(
                f"{said}. Runtimes are in no namespace, so ask an administrator to add your group to the chart's "
                "runtimeReaders. Jobs run without this right."
            )
        case 403 if "exceeded quota" in said:
            return QuotaExceeded(f"{said}. Delete what is no longer needed, or ask an administrator for more quota.")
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
        case 400 | 404 if not is_ours and ("/pods/" in path or (code == 404 and details.get("name"))):
            return Absent(f"{said}.")
        case 409 if status.get("reason") == "AlreadyExists":
            return AlreadyExists(f"The job {details.get('name')} exists already. Delete it, or choose another name.")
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


def find_access(kubeconfig: str | None, context: str | None) -> tuple[Configuration, str]:
    """Also returns the default namespace. It never guesses an address."""
    named = kubeconfig or os.environ.get("KUBECONFIG")
    places = named or "~/.kube/config"
    try:
        paths = [Path(place).expanduser() for place in places.split(os.pathsep) if place]
        if files := [str(path) for path in paths if path.is_file() and path.stat().st_size]:
            return _from_files(files, context)
        if not (named or context) and os.environ.get(SERVICE_HOST_ENV_NAME) and Path(SERVICE_TOKEN_FILENAME).exists():
            return _from_pod()
    except yaml.YAMLError as error:
        # Its own text would quote the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        raise ClusterError(
            f"The kubeconfig {places} is not YAML{f', at line {mark.line + 1}' if mark else ''}."
        ) from None
    except (ConfigException, OSError, ValueError) as error:
        raise ClusterError(f"The kubeconfig {places} cannot be used: {' '.join(str(error).split())}") from None
    except (AttributeError, LookupError, TypeError):
        raise ClusterError(f"{places} is not a kubeconfig.") from None
    raise ClusterError(f"There is no kubeconfig at {places}. Set KUBECONFIG to your cluster's. {_LOCALLY}")


def _from_files(files: list[str], context: str | None) -> tuple[Configuration, str]:
    merged = KubeConfigMerger(os.pathsep.join(files))
    # The library would take the last file's current context, where kubectl takes the first.
    context = context or next(
        filter(None, (file.get("current-context") for file in merged.config_files.values())), None
    )
    known = [entry["name"] for entry in merged.config["contexts"]]
    if context not in known:
        missing = f"no context {context}" if context else "no current context"
        raise ClusterError(
            f"The kubeconfig has {missing}. Choose one with --context: it has {', '.join(known) or 'none'}."
        )
    loader = KubeConfigLoader(merged.config, context, config_base_path=None, config_persister=merged.save_changes)
    configuration = Configuration(host="")  # in place of localhost
    with _logged_errors() as errors:
        loader.load_and_set(configuration)
    if errors:
        cause = " ".join(errors[0].getMessage().split())
        raise ClusterError(f"The context {context} cannot log in, because its credential plugin failed: {cause}")
    if not configuration.host.startswith(("https://", "http://")):
        raise ClusterError(f"The cluster of the context {context} needs a server that begins with https://.")
    return configuration, loader.current_context["context"].get("namespace") or "default"


def _from_pod() -> tuple[Configuration, str]:
    configuration = Configuration(host="")
    load_incluster_config(configuration)
    return configuration, Path(SERVICE_TOKEN_FILENAME).with_name("namespace").read_text().strip()


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[logging.LogRecord]]:
    """The library only logs that a plugin failed, and continues with no credentials."""
    handler = BufferingHandler(capacity=100)
    handler.addFilter(lambda record: record.module == "kube_config" and record.levelno >= logging.ERROR)
    logging.root.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.root.removeHandler(handler)
