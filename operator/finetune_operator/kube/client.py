"""Plain JSON requests to the API server, and the paths and keys of what the operator watches.

The typed calls of the Kubernetes client are not used, because they refuse a numeric `cpu: 2`, which the server accepts.
"""

import json
import urllib.request
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import aiohttp
from aiolimiter import AsyncLimiter
from kubernetes.aio import client, config
from prometheus_client import Counter

from finetune_api import FineTuneJob, names
from finetune_api.base import JsonObject

MANAGER = "finetune-operator"
_TIMEOUT = aiohttp.ClientTimeout(total=30)
_BURST_SECONDS = 1.5  # Kubernetes' own controllers have a burst of 30 at 20 requests a second
NAMESPACED = (names.JOB_PLURAL, "pods", "services")

_ERRORS = Counter("finetune_operator_api_errors", "Failed API requests, by HTTP status.", ["code"])
_CODES = ("none", "400", "401", "403", "404", "409", "410", "413", "422", "429", "500", "502", "503", "504", "other")
for _code in _CODES:
    _ERRORS.labels(_code)  # `increase()` would miss the error that creates a series


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, or 0 if there was no answer."""


class Api:
    """A connection to the API server, with an optional client-side rate limit."""

    def __init__(self, session: client.ApiClient, limit: AsyncLimiter | None = None) -> None:
        self._session = session
        self._limit = limit

    @classmethod
    async def connect(cls, requests_per_second: int = 0) -> Self:
        """Uses the pod's service account, or outside a pod the kubeconfig, as kopf does. 0 is no limit."""
        settings = client.Configuration()
        try:
            config.load_incluster_config(client_configuration=settings)
        except config.ConfigException:
            await config.load_kube_config(client_configuration=settings)
        # With it on, aiohttp looks for a proxy and a .netrc in another thread, for every request.
        settings.client_session_kwargs = {"trust_env": bool(urllib.request.getproxies().keys() - {"no"})}
        limit = AsyncLimiter(requests_per_second * _BURST_SECONDS, _BURST_SECONDS) if requests_per_second else None
        return cls(client.ApiClient(settings), limit)

    async def aclose(self) -> None:
        await self._session.close()

    async def request(
        self,
        method: str,
        path: str,
        body: JsonObject | None = None,
        /,
        *,
        content_type: str = "application/json",
        accept: str = "application/json",
        **query: str,
    ) -> JsonObject:
        if self._limit:
            await self._limit.acquire()
        _, url, headers, _, _ = await self._session.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": accept, "Content-Type": content_type},
            auth_settings=["BearerToken"],
        )
        try:
            response = await self._session.call_api(method, url, headers, body, _request_timeout=_TIMEOUT)
            content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            count_api_error(None)
            raise ApiError(0, f"{method} {path}: {str(error) or 'timed out'}") from error
        if response.status >= 300:
            count_api_error(response.status)
            raise ApiError(response.status, _message(content))
        answer: JsonObject = json.loads(content)
        return answer


def count_api_error(status: int | None) -> None:
    code = str(status or "none")
    _ERRORS.labels(code if code in _CODES else "other").inc()


def _message(content: bytes) -> str:
    try:
        status: Any = json.loads(content)
        return str(status["message"])
    except (ValueError, KeyError, TypeError):
        return content.decode(errors="replace")[:200]


class JobKey(NamedTuple):
    namespace: str
    name: str

    @classmethod
    def of(cls, job: FineTuneJob) -> Self:
        return cls(job.metadata.namespace, job.metadata.name)

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Scope(NamedTuple):
    """What one watch covers."""

    plural: str
    namespace: str = ""

    def __str__(self) -> str:
        return f"{self.plural} in {self.namespace}" if self.namespace else self.plural

    @property
    def path(self) -> str:
        root = "/api/v1" if self.selector else f"/apis/{names.API_VERSION}"
        return f"{root}/namespaces/{self.namespace}/{self.plural}" if self.namespace else f"{root}/{self.plural}"

    @property
    def selector(self) -> str:
        return "" if self.plural in (names.JOB_PLURAL, names.RUNTIME_PLURAL) else names.JOB_UID_LABEL


RUNTIMES = Scope(names.RUNTIME_PLURAL)


def scopes_of(namespaces: Sequence[str]) -> list[Scope]:
    """With no namespaces, those of the whole cluster."""
    return [RUNTIMES, *(Scope(plural, namespace) for plural in NAMESPACED for namespace in namespaces or [""])]
