"""The embedding task."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import torch
from transformers import AutoModel, PreTrainedModel, PreTrainedTokenizerBase

from finetune_api.base import JsonObject
from finetune_trainer.data.arrow_dataset import ArrowDataset
from finetune_trainer.data.columns import Column
from finetune_trainer.data.validation import Facts
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.tasks import analysis
from finetune_trainer.tasks.batch import Batch, Row
from finetune_trainer.tasks.embedding import losses
from finetune_trainer.tasks.embedding.examples import READER, Pair
from finetune_trainer.tasks.embedding.modules import prompts_for, read_modules, write_modules
from finetune_trainer.tasks.task import Encoded, WholeBatchTask
from finetune_trainer.tasks.tokenising import CUT, tokenise

Vector = npt.NDArray[np.float32]
_SCORES_AT_ONCE = 2**24
_CUTOFF = 10
_OF_RANKS, _OF_SCORES = ("recall_at_1", "mrr_at_10", "ndcg_at_10"), ("spearman", "pearson")


@dataclass(frozen=True)
class Embedding(WholeBatchTask[Pair, Vector]):
    """Gives each text a vector, so that the cosine of two says how well they belong together."""

    modules: JsonObject
    is_scored: bool
    """Whether it was trained on scored pairs, whose texts are of one kind, and not on queries and documents."""
    takes_pairs: bool = True

    name = "embedding"
    auto_model = AutoModel
    peft_task = "FEATURE_EXTRACTION"
    default_max_length = 512
    reader = READER
    target_type = pa.float64()
    card = {"library_name": "sentence-transformers", "pipeline_tag": "sentence-similarity"}  # noqa: RUF012
    has_score = False

    @classmethod
    def for_data(cls, facts: Facts, tokenizer: PreTrainedTokenizerBase, max_length: int) -> Self:
        modules = facts.model.settings if facts.model else read_modules(lambda _: None)
        return cls(tokenizer, max_length, {**modules, "maxLength": max_length}, "label" in facts.first.columns)

    @classmethod
    def missing_metrics(cls, facts: Facts) -> Mapping[str, str]:
        if "label" in facts.counts.get("eval", facts.first).columns:
            return dict.fromkeys(_OF_RANKS, "evaluation pairs with no label")
        return dict.fromkeys(_OF_SCORES, "evaluation pairs with a number as their label")

    @classmethod
    def from_settings(cls, settings: JsonObject, tokenizer: PreTrainedTokenizerBase) -> Self:
        return cls(tokenizer, settings["maxLength"], settings["modules"], settings["isScored"])

    def settings(self) -> JsonObject:
        return {"modules": self.modules, "isScored": self.is_scored}

    def fingerprint(self, best_metric: str | None) -> JsonObject:
        return {"the model's pooling": self.modules["pooling"]}

    @property
    def input_roles(self) -> tuple[str, ...]:
        return ("text", "textPair") if self.takes_pairs else ("text",)

    def input_columns(self) -> list[Column]:
        return [replace(column, required=column.role == "text") for column in READER.columns]

    def for_inputs(self, roles: Collection[str], top_k: int | None = None) -> Self:
        return replace(super().for_inputs(roles, top_k), takes_pairs="textPair" in roles)

    def inputs_of(self, example: Pair) -> JsonObject:
        return {"text": example.text, "textPair": example.text_pair}

    def example_from(self, inputs: JsonObject) -> Pair:
        if inputs.keys() != set(self.input_roles):
            raise InvalidInput("This model gives embeddings. Give it --text, and for the cosine of two --text-pair.")
        return Pair("0", inputs["text"], inputs.get("textPair"), None, 0.0 if self.is_scored else None)

    def _texts(self, example: Pair) -> list[tuple[str, str]]:
        """Each with the name of its prompt."""
        is_search = example.label is None and example.text_pair is not None
        names = ("query", "document", "document") if is_search else ("default",) * 3
        texts = zip((example.text, example.text_pair, example.negative), names, strict=True)
        return [(text, name) for text, name in texts if text is not None]

    def encode(self, examples: Sequence[Pair], first_index: int) -> Encoded:
        prompts, texts, owners = prompts_for(self.modules), [], []
        for index, example in enumerate(examples, first_index):
            label = math.nan if example.label is None else example.label
            for role, (text, name) in enumerate(self._texts(example)):
                texts.append((prompts[name] + text).lower() if self.modules["lowercase"] else prompts[name] + text)
                owners.append((index, [role, losses.identity(text), label]))
        tokens = zip(owners, tokenise(self.tokenizer, [texts], self.max_length), strict=True)
        rows = [Row(index, len(ids), ids, types, targets) for (index, targets), (ids, types) in tokens]
        return Encoded(rows, {CUT: len({row.example for row in rows if row.length == self.max_length})})

    def vectors(self, output: Any, batch: Batch) -> torch.Tensor:
        hidden, mask = output.last_hidden_state.float(), batch.mask[..., None]  # (rows, longest, width or 1)
        pooled = torch.cat([_pooled(mode, hidden, mask) for mode in self.modules["pooling"]], dim=-1)
        return torch.nn.functional.normalize(pooled, dim=-1) if self.modules["normalize"] else pooled

    def whole_loss_sum(self, vectors: torch.Tensor, batch: Batch) -> torch.Tensor:
        return losses.loss_sum(vectors, batch)

    def loss_count(self, batch: Batch) -> float:
        return len(losses.Targets.of(batch).firsts)

    def chance_loss(self, batch: Batch) -> float:
        return losses.Targets.of(batch).chance_loss()

    def predict(self, output: Any, batch: Batch) -> list[Vector]:
        return list(self.vectors(output, batch).cpu().numpy())

    def decode(self, example: Pair, predictions: Sequence[Vector]) -> JsonObject:
        if not predictions[1:]:
            return {"prediction": [float(f"{value:.7g}") for value in predictions[0].tolist()]}
        first, second = _unit(predictions[:2])
        return {"prediction": round(float(first @ second), 6)}

    def outcomes(self, examples: Iterable[Pair], predictions: Sequence[Sequence[Vector]]) -> list[JsonObject]:
        pairs = list(examples)
        if pairs[0].label is None:
            return list(_ranked(pairs, predictions))
        return [self.decode(pair, own) | {"label": pair.label} for pair, own in zip(pairs, predictions, strict=True)]

    def metrics(self, outcomes: Sequence[JsonObject]) -> dict[str, float]:
        predicted = np.array([one["prediction"] for one in outcomes])
        if "ranked_first" in outcomes[0]:
            return _rank_metrics(predicted)
        return analysis.correlations([one["label"] for one in outcomes], predicted)

    def analyse(self, outcomes: Sequence[JsonObject]) -> analysis.Analysis:
        if "ranked_first" in outcomes[0]:
            mistakes = analysis.worst(
                outcomes,
                lambda one: one["prediction"] - 1 or None,
                lambda one: {"rank": one["prediction"], "rankedFirst": one["ranked_first"], "score": one["score"]},
            )
            return analysis.Analysis(mistakes=mistakes)
        # The labels have another scale than cosines, so a mistake is a pair that the two put in different places.
        labels, cosines = (np.sort([one[name] for one in outcomes]) for name in ("label", "prediction"))

        def distance(one: JsonObject) -> float | None:
            place = int(cosines.searchsorted(one["prediction"]))
            least, most = (int(labels.searchsorted(one["label"], side)) for side in ("left", "right"))
            return max(0, least - place, place + 1 - most) or None

        return analysis.Analysis(mistakes=analysis.worst(outcomes, distance))

    def baseline(self, examples: ArrowDataset[Pair]) -> analysis.Baseline:
        if examples[0].label is not None:
            return analysis.Baseline("a random order", dict.fromkeys(_OF_SCORES, 0.0))
        texts = {losses.identity(text) for name in ("text_pair", "negative") for text in examples.values(name) if text}
        return analysis.Baseline("a random order", _rank_metrics(np.arange(1, len(texts) + 1)))

    def unbeaten_metric(self, baseline: analysis.Baseline, metrics: Mapping[str, float], count: int) -> str | None:
        if "spearman" in metrics:
            return "spearman" if metrics["spearman"] <= 1 / math.sqrt(count) else None
        return "mrr_at_10" if metrics["mrr_at_10"] <= 1.1 * baseline.metrics["mrr_at_10"] < 1 else None

    def save(self, model: PreTrainedModel, folder: Path) -> None:
        model.save_pretrained(folder)
        write_modules(self.modules, model.config.hidden_size, self.max_length, folder)

    def usage(self, options: str) -> str:
        calls = "model.encode(texts)" if self.is_scored else "model.encode_query(queries), model.encode_document(texts)"
        return (
            "from sentence_transformers import SentenceTransformer\n\n"
            f"model = SentenceTransformer(folder{options})\nvectors = {calls}\n"
        )

    def compare_with_export(
        self, folder: Path, examples: Sequence[Pair], predictions: Sequence[Sequence[Vector]], **options: Any
    ) -> Iterator[tuple[Vector, Vector]]:
        from sentence_transformers import SentenceTransformer

        model: Any = SentenceTransformer(str(folder), device="cpu", local_files_only=True, **options)
        encoders = {"default": model.encode, "query": model.encode_query, "document": model.encode_document}
        for example, vectors in zip(examples, predictions, strict=True):
            for (text, prompt), ours in zip(self._texts(example), vectors, strict=True):
                size = np.abs(ours).max() or 1
                yield ours / size, encoders[prompt](text, show_progress_bar=False) / size


def _pooled(mode: str, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mode == "cls":
        return hidden[:, 0]
    if mode == "max":
        return hidden.masked_fill(~mask, -math.inf).amax(1)
    weights = mask.float()
    if mode == "weightedmean":
        weights = weights * weights.cumsum(1)
    elif mode == "lasttoken":
        weights = weights * (weights.cumsum(1) == weights.sum(1, keepdim=True))
    total = weights.sum(1).clamp(min=1)
    return (hidden * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _unit(vectors: Sequence[Vector]) -> Vector:
    unit: Vector = torch.nn.functional.normalize(torch.from_numpy(np.stack(vectors)), dim=-1).numpy()
    return unit


def _ranked(pairs: Sequence[Pair], predictions: Sequence[Sequence[Vector]]) -> Iterator[JsonObject]:
    """Ranks each second text among all distinct second texts and negatives. A tie counts against it.

    A text is left out for a query that it equals, or with which another pair has it.
    """
    found: dict[str, Vector] = {}
    belonging = defaultdict[str, set[str]](set)
    for pair, vectors in zip(pairs, predictions, strict=True):
        texts = [text.strip() for text in (pair.text_pair, pair.negative) if text]
        found |= zip(texts, vectors[1:], strict=True)
        belonging[pair.text.strip()] |= {pair.text.strip(), texts[0]}
    texts, documents = list(found), _unit(list(found.values()))
    place, size = {text: index for index, text in enumerate(texts)}, max(1, _SCORES_AT_ONCE // len(texts))
    for start in range(0, len(pairs), size):
        heartbeat.beat()
        cosines = _unit([vectors[0] for vectors in predictions[start : start + size]]) @ documents.T
        for pair, row in zip(pairs[start : start + size], cosines, strict=True):
            own = float(row[place[(pair.text_pair or "").strip()]])
            row[[place[text] for text in belonging[pair.text.strip()] if text in place]] = -math.inf
            rank = 1 + int(np.count_nonzero(row >= own))
            yield {
                "prediction": rank,
                "label": 1,
                "score": own,
                "ranked_first": texts[row.argmax()] if rank > 1 else None,
            }


def _rank_metrics(ranks: Any) -> dict[str, float]:
    gains = (ranks == 1, (ranks <= _CUTOFF) / ranks, (ranks <= _CUTOFF) / np.log2(ranks + 1))
    return {name: float(values.mean()) for name, values in zip(_OF_RANKS, gains, strict=True)}


TASK = Embedding
