"""Reads rows to predict on, for `finetune predict` and for `data.predict`."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa

from finetune_api.base import JsonObject
from finetune_trainer.data import validation
from finetune_trainer.data.columns import ColumnSpec
from finetune_trainer.data.counts import RowCounts
from finetune_trainer.data.outputs import json_line
from finetune_trainer.data.reader import BadValue, ValueReader, Values, as_text, is_filled
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.tasks.task import AnyTask

log = logging.getLogger(__name__)

MAX_COLUMNS = 20_000


@dataclass(frozen=True)
class UnlabelledFiles:
    """Files that have been read once, so that one which is misread is refused before any answer is given."""

    files: Sequence[Path]
    wanted: ColumnSpec
    counts: RowCounts
    columns: Sequence[str]
    """Of all rows."""

    @classmethod
    def checked(cls, files: Sequence[Path], name: str, wanted: ColumnSpec) -> "UnlabelledFiles":
        wanted, counts, columns = replace(wanted, keeps_everything=True), RowCounts(name), dict[str, None]()
        for row in ValueReader(wanted).read(files, counts):
            heartbeat.beat()
            columns |= dict.fromkeys(row.record.fields)
            if len(columns) > MAX_COLUMNS:
                raise InvalidInput(f"{name} has over {MAX_COLUMNS:,} columns, which is the limit.")
        for warning in validation.raise_problems(list(validation.about_cells(counts))):
            log.warning("Warning: %s", warning.message)
        return cls(files, wanted, counts, list(columns))

    def examples(self, task: AnyTask) -> Iterator[tuple[Values, Any]]:
        """Yields every row, in order."""
        for row in ValueReader(self.wanted).read(self.files, RowCounts(self.counts.name)):
            try:
                yield row, example_of(task, {role: row.by_role.get(role) for role in task.input_roles})
            except BadValue as error:
                raise InvalidInput(f"{row.file}, {row.record.place}: {error}.") from None

    def added_columns(self, task: AnyTask, *, has_top: bool = False) -> dict[str, str]:
        """The column for each part of an answer. They get a prefix if the files already have such a column."""
        keys, prefix = ["prediction"], ""
        if task.has_score:
            keys.append("score")
        if has_top:
            keys.append("top")
        while any(prefix + key in self.columns for key in keys):
            prefix += "model_"
        return {key: prefix + key for key in keys}


def example_of(task: AnyTask, inputs: JsonObject) -> Any:
    """None if there is nothing to predict on."""
    columns = {column.role: column for column in task.reader.columns}
    lists = {role for role, column in columns.items() if column.is_list}
    given = {role: value if role in lists else as_text(value, role) or "" for role, value in inputs.items()}
    example = task.example_from(given)
    needed = (given[role] for role in given if columns[role].required or columns[role].form)
    return example if all(is_filled(value) and value != [] for value in needed) else None


@dataclass(frozen=True)
class RowToScore:
    """A row of `data.predict`, as it is kept with the prepared data. Both fields are JSON."""

    columns: str
    example: str

    schema: ClassVar[pa.Schema] = pa.schema(dict.fromkeys(("columns", "example"), pa.string()))

    @classmethod
    def of(cls, row: Values, example: Any) -> "RowToScore":
        return cls(json_line(row.record.fields), json.dumps(example and vars(example)))
