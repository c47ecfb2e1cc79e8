"""Posts Events one by one, so that no pod waits for one. They repeat the status, so a lost one is only logged."""

import asyncio
import logging
from datetime import UTC, datetime

from finetune_api import names
from finetune_api.base import JsonObject
from finetune_operator.kube import logs
from finetune_operator.kube.client import MANAGER, Api, ApiError, JobKey
from finetune_operator.planner.actions import Event

log = logging.getLogger(__name__)

MOST_WAITING = 10_000


class EventPoster:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._waiting: asyncio.Queue[tuple[JobKey, JsonObject]] = asyncio.Queue(MOST_WAITING)

    def add(self, key: JobKey, uid: str, event: Event) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        body = {
            "metadata": {"generateName": f"{key.name}-"},
            "involvedObject": {"apiVersion": names.API_VERSION, "kind": "FineTuneJob", "uid": uid, **key._asdict()},
            "type": event.type,
            "reason": event.reason,
            "message": event.message,
            "source": {"component": MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            self._waiting.put_nowait((key, body))
        except asyncio.QueueFull:
            log.warning("Could not post the Event %s for %s: too many wait already", event.reason, key.name)

    async def post(self) -> None:
        """Runs for ever."""
        while True:
            key, body = await self._waiting.get()
            try:
                await self._api.request("POST", f"/api/v1/namespaces/{key.namespace}/events", body)
            except ApiError as error:
                with logs.about(key):
                    log.warning("Could not post the Event %s for %s: %s", body["reason"], key.name, error)
