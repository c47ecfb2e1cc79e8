"""The workloads, and a sample of each that is as long as the whole and groups as tightly."""

import csv
import io
import json
import lzma
import os
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

Example = dict[str, Any]
# The Trainer sorts this many batches together, on any data set of a real size.
GROUPED_BATCHES = 50


def _text_of(name: str) -> str:
    return lzma.decompress(Path(os.environ["FINETUNE_DATA"], f"{name}.xz").read_bytes()).decode()


def squad() -> list[Example]:
    return [
        {"question": asked["question"].strip(), "context": paragraph["context"], "answers": asked["answers"]}
        for article in json.loads(_text_of("squad/train-v1.1.json"))["data"]
        for paragraph in article["paragraphs"]
        for asked in paragraph["qas"]
    ]


def imdb(part: str = "train") -> list[Example]:
    return [json.loads(line) for line in _text_of(f"imdb/{part}.jsonl").split("\n") if line]


def cola() -> list[Example]:
    cells = (line.split("\t") for line in _text_of("cola/train.tsv").splitlines())
    return [{"text": text, "label": int(label)} for _, label, _, text in cells]


def wnut(part: str = "train") -> list[Example]:
    sentences = re.split(r"\n\s*\n", _text_of(f"wnut17/{part}.conll").strip())
    cells = ([line.split("\t") for line in sentence.split("\n")] for sentence in sentences)
    return [{"tokens": [word for word, _ in own], "tags": [tag for _, tag in own]} for own in cells]


def goemotions(part: str = "train") -> list[Example]:
    rows = csv.reader(io.StringIO(_text_of(f"goemotions/{part}.tsv")), delimiter="\t")
    return [{"text": text, "labels": list(map(int, labels.split(",")))} for text, labels, _ in rows]


def stsb(part: str = "train") -> list[Example]:
    rows = csv.reader(io.StringIO(_text_of(f"stsb/{part}.csv")))
    return [{"text": first, "textPair": second, "label": float(score)} for first, second, score in rows]


def chat_of(question: str, answer: str, system: str | None = None) -> Example:
    turns = {"system": system, "user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items() if text]}


def gsm8k() -> list[Example]:
    rows = (json.loads(line) for line in _text_of("gsm8k/train.jsonl").split("\n") if line)
    return [chat_of(row["question"], row["answer"]) for row in rows]


def banking77(part: str = "train", *, lists_intents: bool = True) -> list[Example]:
    rows = list(csv.DictReader(io.StringIO(_text_of(f"banking77/{part}.csv"))))
    intents = ", one of: " + ", ".join(sorted({row["category"] for row in rows})) if lists_intents else "."
    return [chat_of(row["text"], row["category"], f"Answer with the intent of the message{intents}") for row in rows]


def texts_of(example: Example) -> list[str]:
    if "tokens" in example:
        return [" ".join(example["tokens"])]
    return [example[role] for role in ("question", "context", "text", "textPair") if role in example]


@dataclass(frozen=True)
class Workload:
    name: str
    task: str
    model: str
    max_length: int
    batch_size: int
    steps: int
    read: Callable[[], list[Example]]
    fields: Mapping[str, object] = field(default_factory=dict)
    """Further fields of the recipe."""

    @property
    def is_chat(self) -> bool:
        return self.task == "text-generation"

    def lengths(self, examples: Sequence[Example]) -> list[int]:
        tokenizer: Any = AutoTokenizer.from_pretrained(self.model)
        if self.is_chat:
            return list(map(len, tokenizer.apply_chat_template([one["messages"] for one in examples])["input_ids"]))
        texts = map(list, zip(*map(texts_of, examples), strict=True))
        return list(map(len, tokenizer(*texts, truncation=True, max_length=self.max_length)["input_ids"]))

    def sample(self) -> list[Example]:
        """Whole batches, evenly spread over a group that the Trainer would sort, so that they pad as little."""
        chance, size = random.Random(0), self.batch_size
        pool = chance.sample(self.read(), 2 * GROUPED_BATCHES * size)
        # A longer text would be several windows for us, and the two sides could cut it differently.
        limit = self.max_length - (self.task in ("question-answering", "token-classification"))
        fitting = [pair for pair in zip(self.lengths(pool), pool, strict=True) if pair[0] <= limit]
        group = [example for _, example in sorted(fitting[: GROUPED_BATCHES * size], key=lambda pair: -pair[0])]
        starts = (int((step + 0.5) * GROUPED_BATCHES / self.steps) * size for step in range(self.steps))
        chosen = [example for start in starts for example in group[start : start + size]]
        return chance.sample(chosen, len(chosen))


@dataclass(frozen=True)
class QualityCheck:
    """Trains a small model on a data set, and scores it on that set's test data."""

    workload: Workload
    metric: str
    learning_rate: float
    read_test: Callable[[], list[Example]]


_DISTILBERT, _BERT = "distilbert/distilbert-base-uncased", "google-bert/bert-base-cased"
_MINILM, _TINY = "sentence-transformers/all-MiniLM-L6-v2", "google/bert_uncased_L-2_H-128_A-2"
_SMOLLM, _LORA = "HuggingFaceTB/SmolLM2-135M-Instruct", {"lora": dict[str, object]()}
WORKLOADS = {
    "squad": Workload("SQuAD", "question-answering", _DISTILBERT, 384, 16, 6, squad),
    "imdb": Workload("IMDB", "text-classification", _DISTILBERT, 512, 16, 5, imdb),
    "cola": Workload("CoLA", "text-classification", _BERT, 128, 32, 16, cola),
    "wnut": Workload("WNUT 17", "token-classification", _BERT, 128, 32, 6, wnut),
    "goemotions": Workload("GoEmotions", "multi-label-classification", _DISTILBERT, 128, 32, 16, goemotions),
    "stsb": Workload("STS-B", "text-regression", _DISTILBERT, 128, 32, 12, stsb),
    "stsb-embedding": Workload("STS-B as embeddings", "embedding", _MINILM, 128, 32, 25, stsb),
    "gsm8k": Workload("GSM8K", "text-generation", _SMOLLM, 1024, 8, 4, gsm8k, _LORA),
    "banking77": Workload("Banking77", "text-generation", _SMOLLM, 1024, 8, 2, banking77, _LORA),
}


def _reviews(part: str, count: int) -> Callable[[], list[Example]]:
    return lambda: random.Random(0).sample(imdb(part), count)


def _check(name: str, metric: str, rate: float, read_test: Callable[[], list[Example]], **changes: Any) -> QualityCheck:
    return QualityCheck(replace(replace(WORKLOADS[name], model=_TINY), **changes), metric, rate, read_test)


QUALITY_CHECKS = {
    "imdb": _check(
        "imdb",
        "accuracy",
        3e-4,
        _reviews("test", 2000),
        max_length=256,
        batch_size=32,
        steps=250,
        read=_reviews("train", 8000),
    ),
    "wnut": _check("wnut", "f1", 5e-4, lambda: wnut("test"), steps=530),
    "goemotions": _check("goemotions", "f1", 5e-4, lambda: goemotions("test"), steps=5400),
    "stsb": _check("stsb", "spearman", 3e-4, lambda: stsb("test"), steps=540),
    "stsb-embedding": _check("stsb-embedding", "spearman", 2e-5, lambda: stsb("test"), model=_MINILM, steps=180),
    # With the list of intents in each row, one run of TRL would take hours on two cores.
    "banking77": _check(
        "banking77",
        "exact_match",
        1e-3,
        lambda: banking77("test", lists_intents=False)[::5],
        model=_SMOLLM,
        steps=120,
        read=lambda: banking77(lists_intents=False),
        fields=_LORA | {"generation": {"maxNewTokens": 16}},
    ),
}


def write_examples(examples: Sequence[Example], path: Path) -> Path:
    path.write_text("".join(f"{json.dumps(example)}\n" for example in examples), encoding="utf-8")
    return path
