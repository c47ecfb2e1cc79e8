"""The host's time to get one SQuAD batch of 32 from Arrow into tensors, beside the stock data set and collator."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import torch
from transformers import AutoTokenizer, DataCollatorWithPadding

from benchmarks.training import report
from benchmarks.training.workloads import GROUPED_BATCHES, WORKLOADS
from finetune_trainer.data.arrow_dataset import ArrowDataset
from finetune_trainer.models.packing.layout import Layout
from finetune_trainer.tasks.batch import Batch, Row, row_schema
from finetune_trainer.training.sampler import partition_by_tokens

_BATCH_SIZE, _HEADS = 32, 12


def table(folder: Path, rounds: int) -> str:
    """The peer's batches are sorted by length, so that it pads as little as it can. Ours are random."""
    workload = replace(WORKLOADS["squad"], batch_size=_BATCH_SIZE, steps=GROUPED_BATCHES)
    examples, tokenizer = workload.sample(), AutoTokenizer.from_pretrained(workload.model)
    encoded = tokenizer(*([example[role] for example in examples] for role in ("question", "context")))
    lengths = np.array(list(map(len, encoded["input_ids"])))

    columns = {name: encoded[name] for name in ("input_ids", "attention_mask")}
    stock = datasets.Dataset.from_dict(columns | {f"{end}_positions": [0] * len(lengths) for end in ("start", "end")})
    collate = DataCollatorWithPadding(tokenizer)
    written = (Row(number, len(ids), ids, None, [0, 0]) for number, ids in enumerate(encoded["input_ids"]))
    rows = ArrowDataset.write(Row, written, folder / "rows.arrow", row_schema(pa.int32()))

    def ours(chosen: list[int]) -> object:
        (own,) = partition_by_tokens(np.arange(len(chosen)), lengths[chosen], 1)
        batch = Batch(rows.take(chosen), torch.device("cpu"))[own]
        return batch.inputs(), batch.flat("targets"), Layout(batch, _HEADS).cu_seqlens

    def milliseconds(prepare: Callable[[list[int]], object], order: np.ndarray) -> float:
        started = time.perf_counter()
        for chosen in order.reshape(-1, _BATCH_SIZE).tolist():
            prepare(chosen)
        return 1000 * (time.perf_counter() - started) / GROUPED_BATCHES

    by_length, shuffled = np.argsort(lengths), np.random.default_rng(0).permutation(len(lengths))
    pairs = [
        (milliseconds(ours, shuffled), milliseconds(lambda chosen: collate(stock.__getitems__(chosen)), by_length))
        for _ in range(1 + rounds)
    ][1:]
    medians = (f"{statistics.median(times):.2f}" for times in zip(*pairs, strict=True))
    ratio = report.spread(mine / theirs for mine, theirs in pairs)
    return report.table(["ours, ms", "stock, ms", "ratio"], [[*medians, ratio]])
