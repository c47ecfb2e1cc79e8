"""The workloads, and a sample of each that is as long as the whole and groups as tightly."""

import json
import lzma
import os
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Workload:
    name: str
    task: str
    model: str
    max_length: int
    batch_size: int
    steps: int
    read: Callable[[], list[Example]]

    def lengths(self, examples: Sequence[Example]) -> list[int]:
        tokenizer = AutoTokenizer.from_pretrained(self.model)
        roles = ("question", "context") if self.task == "question-answering" else ("text",)
        texts = ([example[role] for example in examples] for role in roles)
        return list(map(len, tokenizer(*texts, truncation=True, max_length=self.max_length)["input_ids"]))

    def sample(self) -> list[Example]:
        """Whole batches, evenly spread over a group that the Trainer would sort, so that they pad as little."""
        chance, size = random.Random(0), self.batch_size
        pool = chance.sample(self.read(), 2 * GROUPED_BATCHES * size)
        # A longer context would be several rows, and the two sides could cut it differently.
        limit = self.max_length - (self.task == "question-answering")
        fitting = [pair for pair in zip(self.lengths(pool), pool, strict=True) if pair[0] <= limit]
        group = [example for _, example in sorted(fitting[: GROUPED_BATCHES * size], key=lambda pair: -pair[0])]
        starts = (int((step + 0.5) * GROUPED_BATCHES / self.steps) * size for step in range(self.steps))
        chosen = [example for start in starts for example in group[start : start + size]]
        return chance.sample(chosen, len(chosen))


_DISTILBERT = "distilbert/distilbert-base-uncased"
WORKLOADS = {
    "squad": Workload("SQuAD", "question-answering", _DISTILBERT, 384, 16, 6, squad),
    "imdb": Workload("IMDB", "text-classification", _DISTILBERT, 512, 16, 5, imdb),
    "cola": Workload("CoLA", "text-classification", "google-bert/bert-base-cased", 128, 32, 16, cola),
}
TINY = Workload(
    "IMDB with the tiny BERT", "text-classification", "google/bert_uncased_L-2_H-128_A-2", 256, 32, 250, imdb
)


def write_examples(examples: Sequence[Example], path: Path) -> Path:
    path.write_text("".join(f"{json.dumps(example)}\n" for example in examples), encoding="utf-8")
    return path
