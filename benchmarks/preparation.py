"""Reads and tokenises data at one and at ten times the rows, beside `datasets` and the previous release.

Each measurement is a new process with one thread. Its peak memory is the system's figure, mapped pages included.
"""

import csv
import itertools
import json
import lzma
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import datasets
import pyarrow.json
import pyarrow.parquet

from finetune_api.recipe import Data, Recipe
from finetune_trainer.models import source as models
from finetune_trainer.storage.cache import Cache
from finetune_trainer.storage.hub import Downloads
from finetune_trainer.training import preparation

MODEL = "google/bert_uncased_L-2_H-128_A-2"
ROWS = (5_000, 50_000)
MB = 10**6


def ours(file: Path, source: models.ModelSource, scratch: Path) -> None:
    recipe = Recipe(task="text-classification", model=MODEL, data=Data(train=str(file), eval_fraction=0.1))
    (scratch / "rows").mkdir()
    preparation.prepare(
        recipe, preparation.find_files(recipe, Downloads(Cache(None))), source, Cache(None), scratch / "rows"
    )


def peer(file: Path, source: models.ModelSource, scratch: Path) -> None:
    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    kind = file.suffix.removeprefix(".").replace("jsonl", "json")
    rows = datasets.load_dataset(kind, data_files=str(file), cache_dir=str(scratch), split="train")
    rows.train_test_split(0.1).map(
        lambda batch: source.tokenizer(batch["text"], truncation=True, max_length=512), batched=True
    )


def measure(prepare: Callable[[Path, models.ModelSource, Path], None], file: Path) -> tuple[float, int]:
    source = models.open_source(models.ModelLocation(MODEL))
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        prepare(file, source, Path(scratch))
        return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def write_files(folder: Path, count: int) -> None:
    parts = (lzma.open(Path(os.environ["FINETUNE_DATA"], f"imdb/{name}.jsonl.xz")) for name in ("train", "test"))  # noqa: SIM115
    lines = list(itertools.chain(*parts))[:: max(ROWS) // count]
    (folder / f"{count}.jsonl").write_bytes(b"".join(lines))
    pyarrow.parquet.write_table(pyarrow.json.read_json(folder / f"{count}.jsonl"), folder / f"{count}.parquet")
    with (folder / f"{count}.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["text", "label"])
        writer.writeheader()
        writer.writerows(map(json.loads, lines))


def main() -> None:
    if "FINETUNE_DATA" not in os.environ:
        raise SystemExit("Set FINETUNE_DATA to the folder that holds imdb/train.jsonl.xz and imdb/test.jsonl.xz.")
    os.environ |= {"RAYON_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    # A child starts with its parent's peak, so this process must stay small.
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as scratch, fresh:
        folder = Path(scratch)
        for count in ROWS:
            fresh.submit(write_files, folder, count).result()
        print(
            f"{ROWS[0]:,} and {ROWS[1]:,} rows; the larger is {(folder / f'{ROWS[1]}.csv').stat().st_size / MB:.0f} MB"
        )
        for suffix, prepare in itertools.product(("jsonl", "csv", "parquet"), (ours, peer)):
            (small_time, small_peak), (time_, peak) = (
                fresh.submit(measure, prepare, folder / f"{count}.{suffix}").result() for count in ROWS
            )
            print(
                f"{suffix:8}{prepare.__name__:6}{small_time:5.1f} s to {time_:5.1f} s "
                f"({time_ / small_time:4.1f} times), "
                f"peak memory {small_peak / MB:.0f} MB to {peak / MB:.0f} MB ({(peak - small_peak) / MB:+.0f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
