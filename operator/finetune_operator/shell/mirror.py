"""A copy of the objects of one kind, which never goes back to an older version of one.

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
class _Held(Generic[Value]):
    version: int
    value: Value | None
    is_deleted: bool = False
    """It is remembered until the next listing, so that a late answer cannot bring it back."""


class Mirror(Generic[Key, Value]):
    def __init__(
        self,
        key_of: Callable[[JsonObject], Key],
        read: Callable[[JsonObject], Value | None],
        changed: Callable[[Key], None],
    ) -> None:
        """Objects are grouped by the key of their metadata. Only what `read` makes of one is kept, and is news."""
        self._key_of, self._read, self._changed = key_of, read, changed
        self._groups: dict[Key, dict[str, _Held[Value]]] = {}

    def all_keys(self) -> list[Key]:
        return list(self._groups)

    def count(self, key: Key) -> int:
        return len(self._groups.get(key, ()))

    def get(self, key: Key) -> list[Value]:
        return [held.value for _, held in sorted(self._groups.get(key, {}).items()) if held.value is not None]

    def note(self, item: JsonObject, *, is_deleted: bool = False) -> None:
        key, name, version = self._identify(item)
        held = self._held(key, name)
        if held is None or (version, is_deleted) > (held.version, held.is_deleted):
            self._hold(key, name, _Held(version, None if is_deleted else self._value_of(item), is_deleted))

    def put(self, key: Key, name: str, version: int, value: Value) -> None:
        """For a caller that knows the value, to whom it is no news."""
        held = self._held(key, name)
        if held is None or version > held.version:
            self._groups.setdefault(key, {})[name] = _Held(version, value)

    async def replace(
        self, keys: Iterable[Key], pages: AsyncIterable[JsonObject], *, keeps_deleted: bool = False
    ) -> None:
        """Takes a listing that covers the keys, and is yet to be asked for. It overrules all that is held by now.

        It must keep the record of deleted objects if an older listing can be under way, which would bring them back.
        """
        earlier = {(key, name): held for key in keys for name, held in self._groups.get(key, {}).items()}
        listed_at = 0
        async for page in pages:
            listed_at = int(page["metadata"]["resourceVersion"])
            for item in page["items"]:
                key, name, version = self._identify(item)
                held = earlier.pop((key, name), None)
                if held and held is self._held(key, name) and held.version > version:  # etcd was restored
                    self._hold(key, name, _Held(version, self._value_of(item)))
                else:
                    self.note(item)
        for (key, name), held in earlier.items():
            if held is not self._held(key, name):
                continue
            if not held.is_deleted:
                self._hold(key, name, _Held(listed_at, None, is_deleted=True))
            elif not keeps_deleted:
                self._drop(key, name)

    def _identify(self, item: JsonObject) -> tuple[Key, str, int]:
        metadata = item["metadata"]
        return self._key_of(metadata), metadata["name"], int(metadata["resourceVersion"])

    def _value_of(self, item: JsonObject) -> Value | None:
        try:
            return self._read(item)
        except Exception:  # one tenant's object must not end the listing for all
            log.exception("Passing over %s, which cannot be read", item["metadata"]["name"])
            return None

    def _held(self, key: Key, name: str) -> _Held[Value] | None:
        return self._groups.get(key, {}).get(name)

    def _hold(self, key: Key, name: str, held: _Held[Value]) -> None:
        before = self._held(key, name)
        self._groups.setdefault(key, {})[name] = held
        if held.value != (before and before.value):
            self._changed(key)

    def _drop(self, key: Key, name: str) -> None:
        del self._groups[key][name]
        if not self._groups[key]:
            del self._groups[key]
