"""Tokenises examples into rows, which are what the model sees."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune_trainer.data.arrow_dataset import CHUNK, Store, chunks
from finetune_trainer.tasks.task import AnyTask, Row

log = logging.getLogger(__name__)


def encode_rows(task: AnyTask, examples: Store[Any], target: Path, *, for_training: bool) -> Store[Row]:
    notes: Counter[str] = Counter()

    def rows() -> Iterator[Row]:
        for number, chunk in enumerate(chunks(examples)):
            encoded = task.encode(chunk, first_index=number * CHUNK)
            notes.update(encoded.notes)
            # Only a prediction points back into the text.
            yield from (replace(row, offsets=[]) for row in encoded.rows) if for_training else encoded.rows

    stored = Store.write(Row, rows(), target)
    if len(examples):
        shares = "".join(f"; {count / len(examples):.1%} {note}" for note, count in notes.items() if count)
        purpose = "training" if for_training else "evaluation"
        log.info("%d %s rows of at most %d tokens%s", len(stored), purpose, task.max_length, shares)
    return stored
