"""The token-classification task."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from transformers import AutoModelForTokenClassification, PreTrainedConfig, PreTrainedTokenizerBase

from finetune_api.base import JsonObject
from finetune_trainer.data.arrow_dataset import ArrowDataset
from finetune_trainer.data.columns import Column, listed, shown
from finetune_trainer.data.reader import BadValue
from finetune_trainer.data.validation import Facts
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks import analysis
from finetune_trainer.tasks.batch import Batch, Row, to_device
from finetune_trainer.tasks.task import Encoded, Task, has_head
from finetune_trainer.tasks.token_classification.examples import READER, TaggedText, checked_length, words_of
from finetune_trainer.tasks.token_classification.tags import OUTSIDE, Entity, as_iob, entities_of
from finetune_trainer.tasks.token_classification.validation import tags_for
from finetune_trainer.tasks.token_classification.windows import IGNORED, encode_windows
from finetune_trainer.tasks.tokenising import fit_stride, stride_for

log = logging.getLogger(__name__)

_NOTHING, _OTHER_WORDS = "(nothing)", "(other words)"


class TaggedWord(NamedTuple):
    start: int
    end: int
    true: str
    predicted: str
    probability: float


Window = list[TaggedWord]


@dataclass(frozen=True)
class TokenClassification(Task[TaggedText, Window]):
    """Gives each word a tag. Words that are already split are joined by spaces, so both forms are read alike."""

    tags: Sequence[str]
    stride: int
    is_split: bool
    """Whether inputs are lists of words, and not texts."""

    name = "token-classification"
    auto_model = AutoModelForTokenClassification
    peft_task = "TOKEN_CLS"
    default_max_length = 512
    reader = READER
    card = {"library_name": "transformers", "pipeline_tag": name}  # noqa: RUF012
    wants_prefix_space = True  # or the export could not take words that are already split

    @classmethod
    def for_data(cls, facts: Facts, tokenizer: PreTrainedTokenizerBase, max_length: int) -> Self:
        tags = tags_for(facts)
        note = "" if facts.first.labels.keys() <= {*tags} else ". BIOES is read as IOB2"
        log.info("Tags: %s%s", listed(tags, 20), note)
        return cls(
            tokenizer, max_length, tags, stride_for(facts, max_length, tokenizer), "tokens" in facts.first.columns
        )

    @classmethod
    def head_rows(cls, facts: Facts) -> Sequence[int | None] | None:
        head = {tag: row for row, tag in enumerate(facts.model.head_labels if facts.model else ())}
        return list(map(head.get, tags_for(facts))) if head else None

    @classmethod
    def from_settings(cls, settings: JsonObject, tokenizer: PreTrainedTokenizerBase) -> Self:
        return cls(tokenizer, settings["maxLength"], settings["tags"], settings["docStride"], settings["isSplit"])

    @classmethod
    def from_config(
        cls, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, max_length: int, columns: Collection[str]
    ) -> Self | None:
        if not (tokenizer.is_fast and has_head(config, READER.head)):
            return None
        tags = [str(name) for _, name in sorted((config.id2label or {}).items())]
        return cls(tokenizer, max_length, tags, fit_stride(None, max_length, tokenizer), False)

    def settings(self) -> JsonObject:
        return {"tags": self.tags, "docStride": self.stride, "isSplit": self.is_split}

    def fingerprint(self, best_metric: str | None) -> JsonObject:
        return {"labels": self.tags, "training.docStride": self.stride}

    def shown_target(self, row: Row) -> str:
        tagged = [(token, tag) for token, tag in zip(row.input_ids, row.targets, strict=True) if tag != IGNORED]
        return " ".join(f"{self.tokenizer.convert_ids_to_tokens(token)}/{self.tags[tag]}" for token, tag in tagged)

    def config_changes(self) -> JsonObject:
        return {"id2label": dict(enumerate(self.tags)), "label2id": self._indices, "problem_type": None}

    @property
    def input_roles(self) -> tuple[str, ...]:
        return ("tokens",) if self.is_split else ("text",)

    def input_columns(self) -> list[Column]:
        """Either form will do. In a file with both, it is the one that the model was trained on."""
        columns = [c if c.role in ("tokens", "text") else replace(c, form="") for c in READER.columns]
        return sorted(columns, key=lambda column: column.role not in self.input_roles)

    def for_inputs(self, roles: Collection[str], top_k: int | None = None) -> Self:
        return replace(super().for_inputs(roles, top_k), is_split="tokens" in roles if roles else self.is_split)

    def inputs_of(self, example: TaggedText) -> JsonObject:
        return {"text": example.text}

    def example_from(self, inputs: JsonObject) -> TaggedText:
        if inputs.keys() == {"tokens"}:
            if not isinstance(given := inputs["tokens"], list) and str(given).removesuffix(".0").isdecimal():
                raise BadValue("the tokens are a number. If their column counts words, name the column of the text")
            return TaggedText.of_words("0", words := words_of(inputs["tokens"]), [OUTSIDE] * len(words))
        if inputs.keys() != {"text"}:
            raise InvalidInput(f"This model is for {self.name}. Give it --text alone.")
        return TaggedText("0", checked_length(inputs["text"]), [], [], [], False)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {tag: index for index, tag in enumerate(self.tags)}

    def _index_of(self, tag: str) -> int:
        """The rules have checked the data's tags, so only the stand-ins of inference are unknown."""
        known = self._indices
        return known[tag] if tag in known else known.get(as_iob(tag), known.get(f"I{tag[1:]}", 0))

    def encode(self, examples: Sequence[TaggedText], first_index: int) -> Encoded:
        return encode_windows(examples, first_index, self.tokenizer, self.max_length, self.stride, self._index_of)

    def _logits_of_words(self, output: Any, batch: Batch) -> tuple[torch.Tensor, Any]:
        """(words, tags), and their targets. The host chooses the places, so that it need not wait for the device."""
        targets = batch.on_host("targets")
        places = batch.is_token.flatten().nonzero()[:, 0][torch.from_numpy(targets != IGNORED)]
        logits = output.logits.flatten(0, 1).index_select(0, to_device(places, batch.device))
        return logits.float(), targets[targets != IGNORED]

    def loss_sum(self, output: Any, batch: Batch) -> torch.Tensor:
        logits, targets = self._logits_of_words(output, batch)
        return torch.nn.functional.cross_entropy(
            logits, to_device(torch.tensor(targets).long(), batch.device), reduction="sum"
        )

    def loss_count(self, batch: Batch) -> float:
        return int(np.count_nonzero(batch.on_host("targets") != IGNORED))

    def chance_loss(self, batch: Batch) -> float:
        return math.log(len(self.tags))

    def predict(self, output: Any, batch: Batch) -> list[Window]:
        logits, targets = self._logits_of_words(output, batch)
        probabilities, chosen = logits.softmax(-1).max(-1)
        words = zip(
            *([self.tags[i] for i in part.tolist()] for part in (targets, chosen)), probabilities.tolist(), strict=True
        )
        return [
            [TaggedWord(start, end, *next(words)) for start, end in zip(edges[::2], edges[1::2], strict=True)]
            for edges in batch.rows["offsets"].to_pylist()
        ]

    def _words(self, example: TaggedText, windows: Sequence[Window]) -> list[TaggedWord]:
        """With those that have no token, which get the first tag."""
        words = [word for window in windows for word in window]
        if not example.is_split:
            return words
        by_start, default = {word.start: word for word in words}, OUTSIDE if OUTSIDE in self.tags else self.tags[0]
        return [
            by_start.get(start) or TaggedWord(start, end, self.tags[self._index_of(tag)], default, 1.0)
            for start, end, tag in zip(example.starts, example.ends, example.labels, strict=True)
        ]

    def _entities(self, tags: Sequence[str]) -> list[Entity]:
        return entities_of(tags, joins_words=OUTSIDE in self._indices)

    def _spelled(self, example: TaggedText, words: Sequence[TaggedWord], tags: list[str]) -> list[Any]:
        if example.is_split:
            return tags
        entities = self._entities(tags)
        return [
            {"start": words[first].start, "end": words[end - 1].end, "label": label} for first, end, label in entities
        ]

    def decode(self, example: TaggedText, predictions: Sequence[Window]) -> JsonObject:
        """The score is the probability of the least certain tag."""
        words = self._words(example, predictions)
        prediction = self._spelled(example, words, [word.predicted for word in words])
        return {"prediction": prediction, "score": min((word.probability for word in words), default=1.0)}

    def outcomes(self, examples: Iterable[TaggedText], predictions: Sequence[Sequence[Window]]) -> list[JsonObject]:
        def outcome(example: TaggedText, windows: Sequence[Window]) -> JsonObject:
            words = self._words(example, windows)
            true, predicted = [word.true for word in words], [word.predicted for word in words]
            entities = [{*self._entities(tags)} for tags in (true, predicted)]
            wrong = [word.probability for word in words if word.true != word.predicted]

            def quoted(own: Iterable[Entity]) -> list[str]:
                return [
                    f"{example.text[words[a].start : words[b - 1].end][:80]} ({name})" for a, b, name in sorted(own)
                ]

            differences = {"label": quoted(entities[0] - entities[1]), "prediction": quoted(entities[1] - entities[0])}
            return self.decode(example, windows) | {
                "label": self._spelled(example, words, true),
                "entities": entities,
                "words": (len(words) - len(wrong), len(words)),
                "mistake": differences | {"score": max(wrong)} if entities[0] != entities[1] else None,
            }

        return list(map(outcome, examples, predictions))

    def metrics(self, outcomes: Sequence[JsonObject]) -> dict[str, float]:
        right, total = np.sum([one["words"] for one in outcomes], axis=0).tolist()
        return _counts(outcomes).micro() | {"accuracy": right / (total or 1)}

    def analyse(self, outcomes: Sequence[JsonObject]) -> analysis.Analysis:
        confusions = Counter(pair for one in outcomes for pair in _confusions(*one["entities"]))
        mistakes = analysis.worst(
            outcomes, lambda one: one["mistake"] and one["mistake"]["score"], lambda one: one["mistake"]
        )
        thresholds = analysis.coverage_table([x["score"] for x in outcomes], [not x["mistake"] for x in outcomes])
        return analysis.Analysis(_counts(outcomes).table(), analysis.confusion_table(confusions), thresholds, mistakes)

    def baseline(self, examples: ArrowDataset[TaggedText]) -> analysis.Baseline:
        tags = Counter(tag for example in examples if example.is_split for tag in example.labels)
        if OUTSIDE not in self.tags:
            ((commonest, count),) = tags.most_common(1)
            metrics = dict.fromkeys(("f1", "precision", "recall", "accuracy"), count / tags.total())
            return analysis.Baseline(f"always answering {shown(commonest)}", metrics)
        accuracy = {"accuracy": tags[OUTSIDE] / tags.total()} if tags else {}
        return analysis.Baseline("finding no entity", analysis.ClassCounts().micro() | accuracy)

    def unbeaten_metric(self, baseline: analysis.Baseline, metrics: Mapping[str, float], count: int) -> str | None:
        return "f1" if metrics["f1"] <= baseline.metrics["f1"] + 0.01 else None

    def usage(self, options: str) -> str:
        return super().usage(f', aggregation_strategy="first", stride={self.stride}{options}')

    def compare_with_export(
        self, folder: Path, examples: Sequence[TaggedText], predictions: Sequence[Sequence[Window]], **options: Any
    ) -> Iterator[tuple[float, float]]:
        """The pipeline gives each token's likeliest tag. Of two that are nearly tied, it may choose the other."""
        from transformers import pipeline

        tag: Any = pipeline("token-classification", str(folder), device="cpu", ignore_labels=[], **options)
        for example, windows in zip(examples, predictions, strict=True):
            tokens, targets = tag(example.text), self.encode([example], 0).rows[0].targets
            firsts = [token for token in tokens if targets[token["index"]] != IGNORED]
            by_place = dict(zip(np.flatnonzero(np.array(targets) != IGNORED).tolist(), windows[0], strict=True))
            for token in firsts:  # it leaves out special tokens that a text spells
                word = by_place[token["index"]]
                is_same = token["entity"] == word.predicted or word.probability < 0.51
                yield word.probability, float(token["score"]) * is_same


def _counts(outcomes: Iterable[JsonObject]) -> analysis.ClassCounts:
    counts = analysis.ClassCounts()
    for true, predicted in (one["entities"] for one in outcomes):
        counts.add(*([entity.label for entity in own] for own in (true, predicted, true & predicted)))
    return counts


def _confusions(true: Collection[Entity], predicted: Collection[Entity]) -> Iterator[tuple[str, str]]:
    by_place = {entity[:2]: entity.label for entity in predicted}
    true_words, predicted_words = ({word for one in own for word in range(*one[:2])} for own in (true, predicted))
    for first, end, label in true:
        yield (
            label,
            by_place.get((first, end), _NOTHING if predicted_words.isdisjoint(range(first, end)) else _OTHER_WORDS),
        )
    yield from ((_NOTHING, label) for first, end, label in predicted if true_words.isdisjoint(range(first, end)))


TASK = TokenClassification
