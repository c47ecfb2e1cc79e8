"""kopf's part: watch jobs, runtimes, pods and Services, and pass each change to the cache.

Only event handlers are used. kopf's other handlers write annotations or finalizers to the job, which
GitOps tools show as drift.
"""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import kopf

from finetune_api import names
from finetune_operator.kube.client import Api, ApiError, Scope, scopes_of

log = logging.getLogger(__name__)

# kopf itself reconnects a watch that has been silent for 70 seconds.
_CHECKS_UNTIL_DEAD = 5
_ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


class _NoHistory(kopf.DiffBaseStorage):
    """kopf's own copies each object and parses an annotation of it. If that fails, no handler hears of the event."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        """Only handlers of changes lead here."""


async def watch(
    namespaces: Sequence[str], on_change: Callable[..., None], stopping: Callable[[], None], health: "WatchHealth"
) -> None:
    """Watches the namespaces, or with none all, until SIGTERM or SIGINT, which kopf handles."""
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)

    @kopf.on.event(names.GROUP, names.VERSION, names.JOB_PLURAL, registry=registry)
    @kopf.on.event(names.GROUP, names.VERSION, names.RUNTIME_PLURAL, registry=registry)
    @kopf.on.event("v1", "pods", registry=registry)
    @kopf.on.event("v1", "services", registry=registry)
    async def on_event(event: Any, resource: kopf.Resource, **_: Any) -> None:
        health.count_event(resource.plural, event["object"]["metadata"].get("namespace", ""))
        on_change(resource.plural, event["object"], is_deleted=event["type"] == "DELETED")

    # kopf takes each task that began after it for its own, and gives those 5 seconds before it returns.
    @kopf.on.cleanup(registry=registry)
    async def on_stop(**_: Any) -> None:
        stopping()

    asyncio.get_running_loop().set_exception_handler(_report_unless_from_an_open_watch)
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoHistory()
    settings.watching.chunk_size = 250
    settings.queueing.idle_timeout = 0.2  # for so long, a task holds on to each object that has changed
    settings.scanning.disabled = True  # which spares the right to watch namespaces and CRDs
    settings.networking.error_backoffs = itertools.repeat(2)  # by default a watch gives up after a minute
    settings.networking.connect_timeout = 10
    for plural in ("pods", "services"):
        settings.watching.label_selectors["v1", plural] = names.JOB_UID_LABEL
    # Without an identity kopf looks up the user's name, and the image's UID has none.
    identity: Any = "finetune-operator"
    await kopf.operator(
        registry=registry,
        settings=settings,
        identity=identity,
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
    )


def _report_unless_from_an_open_watch(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Stopped amid an event, kopf leaves its generators open, and they fail when Python closes them all at once."""
    generator = context.get("asyncgen")
    if not (generator and generator.ag_code.co_filename.startswith(kopf.__path__[0])):
        loop.default_exception_handler(context)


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
    """Detects a watch that has died silently: a listing of its objects changes, and no event follows."""

    def __init__(self, namespaces: Sequence[str]) -> None:
        self._is_cluster_wide = not namespaces
        self._watches = dict.fromkeys(scopes_of(namespaces), Watch())
        self._events: Counter[Scope] = Counter()

    def count_event(self, plural: str, namespace: str = "") -> None:
        self._events[Scope(plural, "" if self._is_cluster_wide else namespace)] += 1

    def dead_watches(self) -> list[str]:
        return [str(scope) for scope, watch in self._watches.items() if watch.checks_behind >= _CHECKS_UNTIL_DEAD]

    async def check(self, api: Api, seconds: float) -> None:
        """An API server that is unreachable or refuses proves nothing, and restarting the operator would not fix it."""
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
