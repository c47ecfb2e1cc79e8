"""What a run fixed when it began, beyond its recipe. Its checkpoints carry that to the later attempts."""

from dataclasses import dataclass, field
from typing import Self

from finetune_api.base import JsonObject

ROW_FORMAT = 2


@dataclass(frozen=True)
class Origin:
    legacy: bool = False
    """Release 0.3.0 began the run. It split the data by position, and read some files differently."""
    commits: dict[str, str] = field(default_factory=dict)
    """Of the model and the data sets on the hub."""

    @classmethod
    def of(cls, fingerprint: JsonObject) -> Self:
        stored = fingerprint.get("origin", {})
        return cls(stored.get("rowFormat", 1) < ROW_FORMAT, dict(stored.get("commits", {})))

    def fingerprint(self) -> JsonObject:
        return {"origin": {"rowFormat": 1 if self.legacy else ROW_FORMAT, "commits": self.commits}}
