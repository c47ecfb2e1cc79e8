"""Predicts for examples with no labels, through the same rows and decoding as evaluation."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from finetune_api.base import JsonObject
from finetune_trainer.data.arrow_dataset import CHUNK, chunks, size_of
from finetune_trainer.data.outputs import json_line
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import Stopped
from finetune_trainer.tasks.batch import Batch
from finetune_trainer.tasks.task import AnyTask
from finetune_trainer.training.evaluation import by_example, infer, rounded
from finetune_trainer.training.micro_batches import MicroBatcher
from finetune_trainer.training.preparation import PreparedData

log = logging.getLogger(__name__)

_ROUNDS_TO_A_LINE = 20


@dataclass(frozen=True)
class Inference:
    task: AnyTask
    batcher: MicroBatcher
    device: torch.device

    def predictions(self, examples: Sequence[Any]) -> list[list[Any]]:
        """Of each example's rows."""
        if not (rows := self.task.encode(examples, first_index=0).rows if examples else []):
            return [[] for _ in examples]
        order = sorted(range(len(rows)), key=lambda index: -rows[index].length)
        outputs = infer(self.batcher, Batch.of(rows, self.task.target_type, self.device)[order])
        found = dict(
            zip(order, (x for batch, output in outputs for x in self.task.predict(output, batch)), strict=True)
        )
        return by_example((row.example for row in rows), map(found.get, range(len(rows))), len(examples))

    def answers(self, examples: Sequence[Any]) -> list[JsonObject]:
        """An example that is None has nothing to predict on."""
        present = chunks([example for example in examples if example is not None], size_of)
        found = (answer for chunk in present for answer in map(self.task.decode, chunk, self.predictions(chunk)))
        return [{"prediction": None} if example is None else with_rounded_scores(next(found)) for example in examples]


def with_rounded_scores(answer: JsonObject) -> JsonObject:
    top = {"top": list(map(with_rounded_scores, answer["top"]))} if "top" in answer else {}
    return answer | top | ({"score": rounded(answer["score"])} if "score" in answer else {})


def with_answer(columns: JsonObject, answer: JsonObject, names: Mapping[str, str]) -> JsonObject:
    return columns | {name: answer.get(key) for key, name in names.items()}


def scored_lines(
    inference: Inference, data: PreparedData, world: World, wants_stop: Callable[[], bool]
) -> Iterator[str]:
    """The rows of `data.predict`, in order. All ranks must take all of them, in rounds that keep their memory flat."""
    rows, kind = data.rows_to_score, data.task.reader.example
    assert rows is not None
    log.info("Scoring %d rows of data.predict", len(rows))
    for number, start in enumerate(range(0, len(rows), CHUNK * world.size), 1):
        end = min(start + CHUNK * world.size, len(rows))
        lines: list[str] = []
        for own in chunks(rows.select(slice(start + world.rank, end, world.size)), size_of):
            answers = inference.answers([(fields := json.loads(row.example)) and kind(**fields) for row in own])
            for row, answer in zip(own, answers, strict=True):
                lines.append(
                    json_line(with_answer(json.loads(row.columns), answer, data.summary.scored_columns)) + "\n"
                )
        by_rank, stops = zip(*world.gather((lines, wants_stop())), strict=True)
        if any(stops):
            raise Stopped("stopped while scoring data.predict, because a node was told to stop")
        yield from (by_rank[place % world.size][place // world.size] for place in range(end - start))
        if number % _ROUNDS_TO_A_LINE == 0:
            log.info("Scored %d%% of the rows", 100 * end / len(rows))
