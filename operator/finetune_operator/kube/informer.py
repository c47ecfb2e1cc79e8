"""Watches objects through kopf, and keeps them in an informer cache that never goes back to an older version.

Only kopf's event handlers are used. Its other handlers write annotations or finalizers to the job, which GitOps tools
show as drift.
"""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import AsyncIterable, Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import kopf

from finetune_api import names
from finetune_api.base import JsonObject
from finetune_operator.kube.client import Api, ApiError, Scope, scopes_of

log = logging.getLogger(__name__)

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")
# kopf itself reconnects a watch that has been silent for 70 seconds.
_CHECKS_UNTIL_DEAD = 5
_ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


@dataclass(frozen=True, slots=True)
class _Entry(Generic[Value]):
    version: int
    value: Value | None
    is_deleted: bool = False
    """A tombstone, kept until the next listing so that a late response cannot bring the object back."""


class Informer(Generic[Key, Value]):
    """Caches one kind of object. Watches, listings and the responses to our own writes feed it, in any order."""

    def __init__(
        self,
        key_of: Callable[[JsonObject], Key],
        read: Callable[[JsonObject], Value | None],
        changed: Callable[[Key], None],
    ) -> None:
        """Objects are grouped by `key_of` their metadata. Only what `read` returns is kept and compared."""
        self._key_of, self._read, self._changed = key_of, read, changed
        self._groups: dict[Key, dict[str, _Entry[Value]]] = {}

    def all_keys(self) -> list[Key]:
        return list(self._groups)

    def count(self, key: Key) -> int:
        return len(self._groups.get(key, ()))

    def get(self, key: Key) -> list[Value]:
        return [entry.value for _, entry in sorted(self._groups.get(key, {}).items()) if entry.value is not None]

    def update(self, item: JsonObject, *, is_deleted: bool = False) -> None:
        key, name, version = self._identify(item)
        entry = self._entry(key, name)
        if entry is None or (version, is_deleted) > (entry.version, entry.is_deleted):
            self._store(key, name, _Entry(version, None if is_deleted else self._value_of(item), is_deleted))

    def put(self, key: Key, name: str, version: int, value: Value) -> None:
        """Stores a value that the caller wrote itself, without calling `changed`."""
        entry = self._entry(key, name)
        if entry is None or version > entry.version:
            self._groups.setdefault(key, {})[name] = _Entry(version, value)

    async def replace(
        self, keys: Iterable[Key], pages: AsyncIterable[JsonObject], *, keeps_deleted: bool = False
    ) -> None:
        """Relists. `pages` covers the keys and is not yet requested, so it overrules all that is cached by now.

        Tombstones must be kept if an older listing can be in flight, which would bring their objects back.
        """
        earlier = {(key, name): entry for key in keys for name, entry in self._groups.get(key, {}).items()}
        listed_at = 0
        async for page in pages:
            listed_at = int(page["metadata"]["resourceVersion"])
            for item in page["items"]:
                key, name, version = self._identify(item)
                entry = earlier.pop((key, name), None)
                if entry and entry is self._entry(key, name) and entry.version > version:  # etcd was restored
                    self._store(key, name, _Entry(version, self._value_of(item)))
                else:
                    self.update(item)
        for (key, name), entry in earlier.items():
            if entry is not self._entry(key, name):
                continue
            if not entry.is_deleted:
                self._store(key, name, _Entry(listed_at, None, is_deleted=True))
            elif not keeps_deleted:
                self._drop(key, name)

    def _identify(self, item: JsonObject) -> tuple[Key, str, int]:
        metadata = item["metadata"]
        return self._key_of(metadata), metadata["name"], int(metadata["resourceVersion"])

    def _value_of(self, item: JsonObject) -> Value | None:
        try:
            return self._read(item)
        except Exception:  # one tenant's object must not end the listing for all
            log.exception("Skipping %s, which cannot be read", item["metadata"]["name"])
            return None

    def _entry(self, key: Key, name: str) -> _Entry[Value] | None:
        return self._groups.get(key, {}).get(name)

    def _store(self, key: Key, name: str, entry: _Entry[Value]) -> None:
        before = self._entry(key, name)
        self._groups.setdefault(key, {})[name] = entry
        if entry.value != (before and before.value):
            self._changed(key)

    def _drop(self, key: Key, name: str) -> None:
        del self._groups[key][name]
        if not self._groups[key]:
            del self._groups[key]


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
