"""Predicts for examples with no labels, through the same rows and decoding as evaluation."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from finetune_api.base import JsonObject
from finetune_api.recipe import Generation, Lora
from finetune_trainer.data.arrow_dataset import CHUNK, chunks, size_of
from finetune_trainer.data.outputs import json_line
from finetune_trainer.models.generation import Generator
from finetune_trainer.models.loading import LoadedModel
from finetune_trainer.models.memory import Hardware, Method, ModelSize, plan_memory
from finetune_trainer.models.packing.model import batch_model
from finetune_trainer.models.packing.padded import narrowest_dtype
from finetune_trainer.models.placement import PlacedModel, place
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import Stopped
from finetune_trainer.runtime.memory import device_memory
from finetune_trainer.tasks.batch import Batch
from finetune_trainer.tasks.generative import GenerativeTask, RowScore
from finetune_trainer.tasks.task import AnyTask
from finetune_trainer.training.evaluation import by_example, infer, rounded
from finetune_trainer.training.micro_batches import MicroBatcher
from finetune_trainer.training.preparation import PreparedData

log = logging.getLogger(__name__)

_ROUNDS_TO_A_LINE = 20


@dataclass(frozen=True)
class Inference:
    task: AnyTask
    placed: PlacedModel
    batcher: MicroBatcher

    @classmethod
    def of(
        cls,
        loaded: LoadedModel,
        task: AnyTask,
        device: torch.device,
        max_rows: int | None = None,
        *,
        is_quantized: bool = False,
    ) -> Self:
        """For a model that is not trained here. A language model on a GPU keeps the dtype that it is stored in."""
        is_generative = isinstance(task, GenerativeTask)
        dtype = narrowest_dtype(loaded.model) if is_generative and device.type == "cuda" else torch.float32
        hardware = Hardware(device.type, device_memory(device), 1, dtype)
        method = Method(is_trained=False, has_lora=is_quantized, is_quantized=is_quantized)
        plan = plan_memory(ModelSize.of(loaded.model, task, None), method, hardware, 0, loaded.location.name)
        # An adapter cannot be merged into 4 bits.
        kept = Lora() if is_quantized else None
        placed = place(loaded, task, plan, World(0, 1, device), kept, is_quantized=is_quantized)
        if is_generative:
            task.adapted_to(placed.model, has_trained_head=True)
        return cls(task, placed, MicroBatcher(batch_model(placed.model, task), device, max_rows, plan))

    def predictions(self, examples: Sequence[Any]) -> list[list[Any]]:
        """Of each example's rows."""
        if isinstance(task := self.task, GenerativeTask):
            answers = self.generator(task).answers(task.prompt_tokens(examples))
            if None in answers:
                log.warning("%d prompts get no answer, since they fill all of the model's tokens", answers.count(None))
            return [[RowScore(answer=answer)] for answer in answers]
        if not (rows := self.task.encode(examples, first_index=0).rows if examples else []):
            return [[] for _ in examples]
        order = sorted(range(len(rows)), key=lambda index: -rows[index].length)
        outputs = infer(self.batcher, Batch.of(rows, self.task.target_type, self.batcher.device)[order])
        found = dict(
            zip(order, (x for batch, output in outputs for x in self.task.predict(output, batch)), strict=True)
        )
        return by_example((row.example for row in rows), map(found.get, range(len(rows))), len(examples))

    def generator(self, task: GenerativeTask[Any]) -> Generator:
        return Generator(self.placed, task.max_new_tokens or Generation().max_new_tokens)

    def answers(self, examples: Sequence[Any]) -> list[JsonObject]:
        """An example that is None has nothing to predict on."""
        present = chunks([example for example in examples if example is not None], size_of)
        found = (answer for chunk in present for answer in map(self.task.decode, chunk, self.predictions(chunk)))
        return [{"prediction": None} if example is None else with_rounded_scores(next(found)) for example in examples]


def with_rounded_scores(answer: JsonObject) -> JsonObject:
    top = {"top": list(map(with_rounded_scores, answer["top"]))} if "top" in answer else {}
    return answer | top | {key: rounded(answer[key]) for key in ("score", "loss") if answer.get(key) is not None}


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
        with inference.placed.in_lockstep():
            for own in chunks(rows.select(slice(start + world.rank, end, world.size)), size_of):
                answers = inference.answers([(fields := json.loads(row.example)) and kind(**fields) for row in own])
                for row, answer in zip(own, answers, strict=True):
                    scored = with_answer(json.loads(row.columns), answer, data.summary.scored_columns)
                    lines.append(json_line(scored) + "\n")
        by_rank, stops = zip(*world.gather((lines, wants_stop())), strict=True)
        if any(stops):
            raise Stopped("stopped while scoring data.predict, because a node was told to stop")
        yield from (by_rank[place % world.size][place // world.size] for place in range(end - start))
        if number % _ROUNDS_TO_A_LINE == 0:
            log.info("Scored %d%% of the rows", 100 * end / len(rows))
