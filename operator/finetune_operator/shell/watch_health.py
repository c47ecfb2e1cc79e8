"""Notices a watch that has died in silence: a listing of its objects changes, and no event follows."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from finetune_operator.shell.api import Api, ApiError
from finetune_operator.shell.scopes import Scope, scopes_of

log = logging.getLogger(__name__)

# kopf itself reconnects a watch that has been silent for 70 seconds.
_CHECKS_UNTIL_DEAD = 5
_ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


@dataclass(frozen=True)
class Watch:
    versions: frozenset[str] | None = None
    events: int = 0
    """Those that had come before the listing was asked for."""
    checks_behind: int = 0

    def after_check(self, versions: frozenset[str], events_before: int, events_after: int) -> "Watch":
        has_changed = self.versions not in (None, versions)
        is_behind = events_after == self.events and (has_changed or self.checks_behind > 0)
        behind = self.checks_behind + 1 if is_behind else 0
        return replace(self, versions=versions, events=events_before, checks_behind=behind)


class WatchHealth:
    def __init__(self, namespaces: Sequence[str]) -> None:
        self._is_cluster_wide = not namespaces
        self._watches = dict.fromkeys(scopes_of(namespaces), Watch())
        self._events: Counter[Scope] = Counter()

    def count_event(self, plural: str, namespace: str = "") -> None:
        self._events[Scope(plural, "" if self._is_cluster_wide else namespace)] += 1

    def dead_watches(self) -> list[str]:
        return [str(scope) for scope, watch in self._watches.items() if watch.checks_behind >= _CHECKS_UNTIL_DEAD]

    async def check(self, api: Api, seconds: float) -> None:
        """An API server that is away or refuses proves nothing, and restarting the operator would not mend it."""
        while True:
            for scope, watch in self._watches.items():
                before = self._events[scope]
                with contextlib.suppress(ApiError):
                    versions = await _some_versions(api, scope)
                    self._watches[scope] = watch.after_check(versions, before, self._events[scope])
            if dead := self.dead_watches():
                log.error("No events arrive for %s, although they have changed", ", ".join(dead))
            await asyncio.sleep(seconds)


async def _some_versions(api: Api, scope: Scope) -> frozenset[str]:
    """The resource versions of the first objects that the watch covers."""
    listed = await api.request("GET", scope.path, accept=_ONLY_METADATA, limit="200", labelSelector=scope.selector)
    return frozenset(item["metadata"]["resourceVersion"] for item in listed["items"] or [])
