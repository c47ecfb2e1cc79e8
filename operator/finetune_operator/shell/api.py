"""Plain JSON requests to the API server.

The client's typed calls are passed by: they refuse a numeric `cpu: 2`, which the server takes.
"""

import json
import urllib.request
from typing import Any, Self

import aiohttp
from kubernetes.aio import client, config

from finetune_api.base import JsonObject
from finetune_operator.shell.metrics import count_api_error
from finetune_operator.shell.rate_limit import RateLimit

MANAGER = "finetune-operator"
_TIMEOUT = aiohttp.ClientTimeout(total=30)


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, or 0 if there was no answer."""


class Api:
    def __init__(self, session: client.ApiClient, limit: RateLimit | None = None) -> None:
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
        return cls(client.ApiClient(settings), RateLimit(requests_per_second) if requests_per_second else None)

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
            await self._limit.wait()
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


def _message(content: bytes) -> str:
    try:
        status: Any = json.loads(content)
        return str(status["message"])
    except (ValueError, KeyError, TypeError):
        return content.decode(errors="replace")[:200]
