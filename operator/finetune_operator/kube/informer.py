"""The informer cache for one kind of object. It never goes back to an older resourceVersion.

Watches, listings and the answers to the operator's own writes all feed it, in any order.
"""

import logging
from collections.abc import AsyncIterable, Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from finetune_api.base import JsonObject

log = logging.getLogger(__name__)

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class _Entry(Generic[Value]):
    version: int
    value: Value | None
    is_deleted: bool = False
    """A tombstone, kept until the next listing so that a late response cannot bring the object back."""


class Informer(Generic[Key, Value]):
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
