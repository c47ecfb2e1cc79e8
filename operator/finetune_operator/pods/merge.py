"""Lays one pod template over another."""

from typing import Any

from finetune_api.base import JsonObject

# One volume can be mounted at several paths, and a port needs no name.
_LIST_KEYS = {"volumeMounts": "mountPath", "ports": "containerPort"}
# Merged field by field, a variable could end up with two values and a volume with two sources.
_REPLACED_WHOLE = frozenset({"env", "volumes", "volumeMounts"})


def merge(base: JsonObject, *layers: JsonObject) -> JsonObject:
    """Mappings merge by key and lists by `name`. Other lists are replaced, and null changes nothing."""
    merged = dict(base)
    for layer in layers:
        for field, value in layer.items():
            if value is not None:
                merged[field] = _merge_value(field, merged.get(field), value)
    return merged


def key_of(field: str) -> str:
    """What tells the items of this list apart."""
    return _LIST_KEYS.get(field, "name")


def has_key(item: Any, key: str) -> bool:
    return isinstance(item, dict) and isinstance(item.get(key), str | int)


def _merge_value(field: str, below: Any, above: Any) -> Any:
    if isinstance(above, dict):
        return merge(below if isinstance(below, dict) else {}, above)
    key = key_of(field)
    if not (_is_keyed(below, key) and _is_keyed(above, key)):
        return above
    items = {item[key]: item for item in below}
    for item in above:
        items[item[key]] = item if field in _REPLACED_WHOLE else merge(items.get(item[key], {}), item)
    return list(items.values())


def _is_keyed(value: Any, key: str) -> bool:
    return isinstance(value, list) and all(has_key(item, key) for item in value)
