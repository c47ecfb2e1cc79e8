"""Reads and tokenises IMDB reviews at one and at ten times the rows, beside `datasets` and release 0.3.0.

Each measurement is a new process with one thread. Its peak memory is the system's figure, mapped pages included.
The three take turns, and the fastest round of each counts.
"""

import argparse
import csv
import importlib
import itertools
import json
import lzma
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.start import ROOT, SOURCES

MODEL = "google/bert_uncased_L-2_H-128_A-2"
RELEASE = "dcd1c3f"
MB = 10**6
QA = "question-answering"
# Each file's task, and its larger number of rows.
WORKLOADS = {
    "reviews.jsonl": ("text-classification", 50_000),
    "reviews.csv": ("text-classification", 50_000),
    "reviews.parquet": ("text-classification", 50_000),
    "texts of 50 kB.jsonl": ("text-classification", 1000),
    "contexts of 10 kB.jsonl": (QA, 1000),
}


def product(task: str, file: Path, scratch: Path, tree: Path) -> float:
    """Of this tree or of the release, whose modules have other names."""
    sys.path[:0] = [str(tree / source) for source in SOURCES]
    from finetune_api.recipe import Data, Recipe
    from finetune_trainer.storage.cache import Cache

    models, preparation = (
        importlib.import_module(f"finetune_trainer.{name}")
        for name in (("models.source", "training.preparation") if tree == ROOT else ("models", "preparation"))
    )
    source = models.open_source((models.ModelLocation if tree == ROOT else models.Origin)(MODEL))
    recipe = Recipe(task=task, model=MODEL, data=Data(train=str(file), eval_fraction=0.1))
    (scratch / "rows").mkdir()
    started = time.perf_counter()
    preparation.prepare(recipe, {"train": [file]}, source, Cache(None), scratch / "rows")
    return time.perf_counter() - started


def peer(task: str, file: Path, scratch: Path) -> float:
    import datasets
    from transformers import AutoTokenizer

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    windows = {"stride": 128, "return_overflowing_tokens": True, "return_offsets_mapping": True}

    def tokenise(batch: Any) -> Any:
        if task == QA:
            return tokenizer(batch["question"], batch["context"], truncation="only_second", max_length=384, **windows)
        return tokenizer(batch["text"], truncation=True, max_length=512)

    started = time.perf_counter()
    kind = file.suffix.removeprefix(".").replace("jsonl", "json")
    rows = datasets.load_dataset(kind, data_files=str(file), cache_dir=str(scratch), split="train")
    rows.train_test_split(0.1).map(tokenise, batched=True, remove_columns=rows.column_names if task == QA else None)
    return time.perf_counter() - started


def measure(task: str, file: Path, tree: Path | None) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as scratch:
        seconds = product(task, file, Path(scratch), tree) if tree else peer(task, file, Path(scratch))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def write_file(file: Path, count: int) -> None:
    import pyarrow.parquet

    parts = (lzma.open(Path(os.environ["FINETUNE_DATA"], f"imdb/{name}.jsonl.xz")) for name in ("train", "test"))  # noqa: SIM115
    reviews = [json.loads(line) for line in itertools.chain(*parts)]
    rows = reviews[:: len(reviews) // count]
    if " kB" in file.name:
        size, text = 1000 * int(file.name.split()[2]), " ".join(review["text"] for review in reviews)
        pieces = [text[number * size : (number + 1) * size] for number in range(count)]
        rows = [{"text": piece, "label": number % 2} for number, piece in enumerate(pieces)]
        if WORKLOADS[file.name][0] == QA:
            answers = [{"text": piece[500:520], "answer_start": 500} for piece in pieces]
            rows = [{"question": "Why?", "context": c, "answers": [a]} for c, a in zip(pieces, answers, strict=True)]
    file.parent.mkdir(exist_ok=True)
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    elif file.suffix == ".jsonl":
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with file.open("w", newline="", encoding="utf-8") as target:
            writer = csv.DictWriter(target, ["text", "label"])
            writer.writeheader()
            writer.writerows(rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.preparation", description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", default="", help="the workloads whose names contain this")
    options = parser.parse_args()
    if "FINETUNE_DATA" not in os.environ:
        raise SystemExit("Set FINETUNE_DATA to the folder that holds imdb/train.jsonl.xz and imdb/test.jsonl.xz.")
    os.environ |= {"RAYON_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    # A child starts with its parent's peak, so this process must stay small.
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as scratch, fresh:
        folder = Path(scratch)
        archive = subprocess.check_output(["git", "archive", RELEASE, *SOURCES], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        trees = {"this tree": ROOT, "0.3.0": folder, "datasets": None}
        for name, (task, count) in (item for item in WORKLOADS.items() if options.only in item[0]):
            small, large = folder / "small" / name, folder / "large" / name
            fresh.submit(write_file, small, count // 10).result()
            fresh.submit(write_file, large, count).result()
            rounds = [
                {who: fresh.submit(measure, task, large, tree).result() for who, tree in trees.items()}
                for _ in range(options.rounds)
            ]
            for who, tree in trees.items():
                (ours, _), (seconds, peak) = (min(one[key] for one in rounds) for key in ("this tree", who))
                small_seconds, small_peak = fresh.submit(measure, task, small, tree).result()
                print(
                    f"{name:25}{who:10}{small_seconds:5.1f} s to {seconds:5.1f} s, "
                    f"this tree takes {ours / seconds:.2f} of it; "
                    f"peak memory {small_peak / MB:.0f} MB to {peak / MB:.0f} MB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
