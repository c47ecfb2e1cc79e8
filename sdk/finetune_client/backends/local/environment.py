"""Turns a pod's environment into that of a process which shares its machine with the other nodes."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from finetune_api import names
from finetune_api.base import JsonObject
from finetune_api.messages import Assignment
from finetune_api.quantity import parse_quantity

LOOPBACK = "127.0.0.1"
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")


@dataclass(frozen=True)
class Placement:
    """What a node would have to itself in a pod."""

    master_port: int
    progress_address: str
    folder: Path

    @property
    def outcome_file(self) -> Path:
        return self.folder / "outcome.json"


def process_environment(
    container: JsonObject, placement: Placement, inherited: Mapping[str, str], cores: int
) -> dict[str, str]:
    own = _expanded(container["env"])
    shared = {
        "OMP_NUM_THREADS": str(max(1, cores // int(own["WORLD_SIZE"]))),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    placed = {
        **dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), LOOPBACK),
        **dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), str(placement.master_port)),
        names.PROGRESS_ADDRESS_VARIABLE: placement.progress_address,
        names.OUTCOME_FILE_VARIABLE: str(placement.outcome_file),
        "TMPDIR": str(placement.folder),
    }
    if Assignment.model_validate_json(own[names.ASSIGNMENT_VARIABLE]).launcher != "none":
        placed["PYTHONSAFEPATH"] = "1"  # a user's own tokenize.py must not hide Python's
    return {**shared, **inherited, **own, **placed, **_gpu_share(container, own, inherited)}


def process_command(container: JsonObject) -> list[str]:
    """The shell looks the program up, and says as a container's runtime would when there is none."""
    program, *arguments = (word.replace("$$", "$") for word in container["command"])
    if program == "python":
        return [sys.executable, *arguments]
    return ["/bin/sh", "-c", 'exec "$@"', "finetune", program, *arguments]


def _expanded(variables: list[JsonObject]) -> dict[str, str]:
    """Reads `$$` and `$(NAME)` as the kubelet does."""
    values: dict[str, str] = {}
    for variable in variables:
        if "valueFrom" not in variable:
            values[variable["name"]] = _REFERENCE.sub(
                lambda match: "$" if match[1] is None else values.get(match[1], match[0]),
                variable.get("value", ""),
            )
    return values


def _gpu_share(container: JsonObject, own: Mapping[str, str], inherited: Mapping[str, str]) -> dict[str, str]:
    """A node that gets too few says so itself, as it would in a pod."""
    accelerator = Assignment.model_validate_json(own[names.ASSIGNMENT_VARIABLE]).accelerator
    if accelerator is None:
        return {}
    each = int(parse_quantity(container["resources"]["limits"][accelerator]))
    first = int(own["PET_NODE_RANK"]) * each
    visible = inherited.get("CUDA_VISIBLE_DEVICES")
    devices = [str(index) for index in range(first + each)] if visible is None else visible.split(",")
    return {"CUDA_VISIBLE_DEVICES": ",".join(devices[first : first + each])}
