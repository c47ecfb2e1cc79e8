"""The benchmark's own way to the API server, with no rate limit."""

import asyncio
import json
import re
import ssl
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import aiohttp

from finetune_api.base import JsonObject

T = TypeVar("T")
CORE = "/api/v1/namespaces/default"
ONLY_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
_AT_ONCE = 8
_PATIENCE_SECONDS = 3600
_REQUESTS = re.compile(r'^apiserver_request_total\{.*,resource="(\w+)".*subresource="(\w*)",verb="(\w+)".* (\S+)$')


class Server:
    def __init__(self, folder: Path) -> None:
        settings = json.loads((folder / "kubeconfig").read_text())
        cluster = settings["clusters"][0]["cluster"]
        self._session = aiohttp.ClientSession(
            cluster["server"],
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=cluster["certificate-authority"])),
            headers={"Authorization": f"Bearer {settings['users'][0]['user']['token']}"},
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=2**20,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def send(self, method: str, path: str, body: JsonObject | None = None) -> str:
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{kind}"}
        async with self._session.request(method, path, data=body and json.dumps(body), headers=headers) as answer:
            text = await answer.text()
        if not answer.ok and (method, answer.status) != ("DELETE", 404):
            raise RuntimeError(f"{method} {path}: {text}")
        return text

    async def watch(self, path: str, note: Callable[[str, JsonObject], None], accept: str = "application/json") -> None:
        """The server ends a watch that falls behind in a burst, so this one goes on from where it was."""
        listed = json.loads(await self.send("GET", path))
        for item in listed["items"]:
            note("ADDED", item)
        query = {"watch": "1", "resourceVersion": listed["metadata"]["resourceVersion"]}
        while True:
            async with self._session.get(path, params=query, headers={"Accept": accept}) as answer:
                if answer.status == HTTPStatus.TOO_MANY_REQUESTS:  # while it fills its cache for a new CRD
                    await asyncio.sleep(0.1)
                    continue
                answer.raise_for_status()
                async for line in answer.content:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        raise RuntimeError(f"The watch on {path} failed: {event['object']}")
                    query["resourceVersion"] = event["object"]["metadata"]["resourceVersion"]
                    note(event["type"], event["object"])

    async def count_requests(self) -> Counter[str]:
        """By the API server's own count, such as `PUT finetunejobs/status`. Refused requests count too."""
        counts: Counter[str] = Counter()
        for found in filter(None, map(_REQUESTS.match, (await self.send("GET", "/metrics")).splitlines())):
            resource, part, verb, count = found.groups()
            counts[f"{verb} {resource}/{part}".rstrip("/")] += int(float(count))
        return counts


async def for_each(items: Iterable[T], act: Callable[[T], Awaitable[object]]) -> None:
    remaining = iter(list(items))

    async def work() -> None:
        for item in remaining:
            await act(item)

    await asyncio.gather(*(work() for _ in range(_AT_ONCE)))


async def until(holds: Callable[[], object], pause: float = 0.01) -> None:
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while not holds():
            await asyncio.sleep(pause)
