"""Kubernetes quantities, such as `2`, `0.5`, `500m` and `12Gi`."""

import re
from typing import Annotated

from pydantic import PlainValidator, WithJsonSchema

_PATTERN = r"^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$"
_MAX_LENGTH = 32
_MAX_NUMBER = 2**53
_SCALES = {
    "": 1.0,
    **{suffix: 1000.0**-power for power, suffix in enumerate("mun", 1)},
    **{suffix: 1000.0**power for power, suffix in enumerate("kMGTPE", 1)},
    **{f"{suffix}i": 1024.0**power for power, suffix in enumerate("KMGTPE", 1)},
}


def parse_quantity(quantity: object) -> float:
    if isinstance(quantity, int | float) and not isinstance(quantity, bool):
        if not 0 <= quantity <= _MAX_NUMBER:
            raise ValueError(f"should be from 0 to {_MAX_NUMBER}")
        return quantity
    text = str(quantity)
    match = re.fullmatch(_PATTERN, text) if len(text) <= _MAX_LENGTH else None
    if not match:
        raise ValueError(f"{text[:_MAX_LENGTH]!r} is not a quantity such as 2, 500m or 12Gi")
    suffix = match[2] or ""
    return float(match[1]) * _SCALES[suffix] if suffix in _SCALES else float(text)


def _checked(quantity: object) -> object:
    parse_quantity(quantity)
    return quantity


# A CRD has no type for "number or string", and int-or-string would refuse `cpu: 0.5`, which a pod
# takes. So the schema has no type, and the other types are ruled out by bounds that cannot be met.
_SCHEMA = {
    "x-kubernetes-preserve-unknown-fields": True,
    "pattern": _PATTERN,
    "maxLength": _MAX_LENGTH,
    "minimum": 0,
    "maximum": _MAX_NUMBER,
    "allOf": [
        {"not": {"enum": [True, False]}},
        {"minItems": 1, "maxItems": 0, "minProperties": 1, "maxProperties": 0},
    ],
}

Quantity = Annotated[int | float | str, PlainValidator(_checked), WithJsonSchema(_SCHEMA)]
