"""kopf's part: watch jobs, runtimes, pods and Services, and hand each change to the cache.

Only event handlers are used. kopf's other handlers write annotations or finalizers to the job, which
GitOps tools show as drift.
"""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import kopf

from finetune_api import names
from finetune_operator.shell.cache import Cache
from finetune_operator.shell.watch_health import WatchHealth


class _NoHistory(kopf.DiffBaseStorage):
    """kopf's own copies each object and parses an annotation of it. If that fails, no handler hears of the event."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        """Only handlers of changes lead here."""


async def watch(namespaces: Sequence[str], cache: Cache, stopping: Callable[[], None], health: WatchHealth) -> None:
    """Watches the namespaces, or with none all, until SIGTERM or SIGINT, which kopf handles."""
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)

    @kopf.on.event(names.GROUP, names.VERSION, names.JOB_PLURAL, registry=registry)
    @kopf.on.event(names.GROUP, names.VERSION, names.RUNTIME_PLURAL, registry=registry)
    @kopf.on.event("v1", "pods", registry=registry)
    @kopf.on.event("v1", "services", registry=registry)
    async def on_event(event: Any, resource: kopf.Resource, **_: Any) -> None:
        health.count_event(resource.plural, event["object"]["metadata"].get("namespace", ""))
        cache.note(resource.plural, event["object"], is_deleted=event["type"] == "DELETED")

    # kopf takes each task that began after it for its own, and gives those 5 seconds before it returns.
    @kopf.on.cleanup(registry=registry)
    async def on_stop(**_: Any) -> None:
        stopping()

    asyncio.get_running_loop().set_exception_handler(_report_unless_from_an_open_watch)
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoHistory()
    settings.watching.chunk_size = 250
    settings.queueing.idle_timeout = 0.2  # for so long, a task holds on to the whole of each object that has changed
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
