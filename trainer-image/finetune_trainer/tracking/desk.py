"""The folder in the channel where the launcher leaves the tracker its order and, later, the attempt's end."""

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from finetune_api.base import JsonObject, Record
from finetune_api.status import Result
from finetune_trainer.runtime.channel import WorkerChannel


class TrackerConfig(Record):
    job: str
    uid: str
    run_id: str | None
    attempt: int
    output: str | None
    processes: int
    tracking: JsonObject
    recipe: JsonObject | None
    script_parameters: dict[str, str]


class State(enum.StrEnum):
    """As MLflow spells them."""

    FINISHED = "FINISHED"
    FAILED = "FAILED"
    KILLED = "KILLED"


class Ending(Record):
    state: State
    result: Result


@dataclass(frozen=True)
class Desk:
    folder: Path

    @classmethod
    def of(cls, channel: WorkerChannel) -> Self:
        return cls(channel.folder / "tracker")

    @property
    def earlier(self) -> WorkerChannel:
        """For the points of earlier attempts, which a recipe finds in its checkpoint."""
        return WorkerChannel(self.folder)

    def post_order(self, order: TrackerConfig) -> None:
        self.folder.mkdir()
        (self.folder / "order.json").write_text(order.model_dump_json(), encoding="utf-8")

    def order(self) -> TrackerConfig:
        return TrackerConfig.model_validate_json((self.folder / "order.json").read_bytes())

    def post_ending(self, ending: Ending) -> None:
        draft = self.folder / "ending.draft"
        draft.write_text(ending.model_dump_json(), encoding="utf-8")
        draft.replace(self.folder / "ending.json")

    def ending(self) -> Ending | None:
        path = self.folder / "ending.json"
        return Ending.model_validate_json(path.read_bytes()) if path.exists() else None
