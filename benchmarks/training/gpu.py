"""Speed on one GPU, with no network or data: full-size models with random weights, on made-up texts of real lengths.

An epoch is the unit, so every trainer sees the same tokens. Each first trains one that is not timed.
"""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModel

from benchmarks.training import report
from benchmarks.training.runs import COMMANDS, Job, first_gpu_only
from benchmarks.training.workloads import Example, Workload, write_examples

BATCH_SIZE, STEPS_PER_EPOCH = 32, 200
PEERS = ("tuned", "compiled")
WORKLOAD_NAMES = ("squad", "imdb", "cola")
"""The workloads that can run on synthetic data."""
_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_QUESTION_WORDS = 12
_ARCHITECTURES = {
    "distilbert/distilbert-base-uncased": ("distilbert", 30522),
    "google-bert/bert-base-cased": ("bert", 28996),
}
# In tokens: the middle of each fortieth of 8,000 training examples, sorted by length.
_LENGTHS = {
    "SQuAD": "57 75 90 102 110 115 119 122 125 128 131 134 136 139 142 145 148 151 154 157 "
    "161 164 168 172 175 179 183 188 194 199 204 211 218 226 235 247 262 281 310 364",
    "IMDB": "60 78 96 115 135 145 151 157 161 166 170 175 180 186 192 198 205 213 221 229 "
    "237 246 257 268 281 295 310 328 346 368 397 423 456 490 512 512 512 512 512 512",
    "CoLA": "5 6 7 7 7 8 8 8 8 9 9 9 9 9 10 10 10 10 10 11 11 11 11 11 12 12 12 12 13 13 13 14 14 15 16 16 18 19 21 25",
}


@dataclass
class Measured:
    rates: list[float] = field(default_factory=list)
    """Examples a second, in each round."""
    seconds_to_warm_up: float = 0
    gpu_bytes: int = 0


def made_up(workload: Workload, folder: Path, precision: str, epochs: int) -> Job:
    family, vocabulary_size = _ARCHITECTURES[workload.model]
    words = np.array([f"w{number}" for number in range(vocabulary_size - len(_SPECIAL_TOKENS))])
    if not (model := folder / family).exists():
        AutoModel.from_config(AutoConfig.for_model(family, vocab_size=vocabulary_size)).save_pretrained(model)
        (model / "vocab.txt").write_text("\n".join([*_SPECIAL_TOKENS, *words]))
    chance, quantiles = np.random.default_rng(0), list(map(int, _LENGTHS[workload.name].split()))
    places = chance.uniform(-0.5, len(quantiles) - 0.5, BATCH_SIZE * STEPS_PER_EPOCH)
    lengths = np.interp(places, range(len(quantiles)), quantiles).round().astype(int).tolist()

    def text(count: int) -> str:
        """Words follow Zipf's law, since an embedding's gradient is slower where many tokens are the same."""
        return " ".join(words[(len(words) ** chance.random(count)).astype(int) - 1])

    def example(length: int) -> Example:
        if workload.task == "text-classification":
            return {"text": text(length - 2), "label": int(chance.integers(2))}
        context = text(length - 3 - _QUESTION_WORDS)
        start = context.index(" ", len(context) // 2) + 1
        answers = [{"text": context[start:].split()[0], "answer_start": start}]
        return {"question": text(_QUESTION_WORDS), "context": context, "answers": answers}

    train = write_examples(list(map(example, lengths)), folder / f"{workload.name}.jsonl")
    sized = replace(workload, model=str(model), batch_size=BATCH_SIZE, steps=STEPS_PER_EPOCH)
    return Job(sized, train, lengths, precision, threads=1, on_gpu=True, epochs=epochs)


class _Trainer:
    """A process that is followed through its log."""

    def __init__(self, name: str, job: Job) -> None:
        self._name = f"{name} on {job.workload.name}"
        self._log: list[str] = []
        (file := job.train.with_suffix(f".{name}.json")).write_text(job.document())
        self.started, self._epochs = time.monotonic(), 0
        self.process = subprocess.Popen(
            [*COMMANDS[name], file],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | first_gpu_only() | {"USE_HUB_KERNELS": "NO"},  # there may be no network
        )

    def end_of_epoch(self) -> float:
        self._epochs += 1
        for line in self.process.stderr or ():
            self._log.append(line)
            if re.search(rf"step {self._epochs * STEPS_PER_EPOCH}/", line):
                return time.monotonic()
        raise SystemExit(f"{''.join(self._log)}\n{self._name} failed.")

    def seconds_for_an_epoch(self) -> float:
        """Of a peer, which waits for a line before each."""
        started = time.monotonic()
        print(file=self.process.stdin, flush=True)
        return self.end_of_epoch() - started


@contextlib.contextmanager
def _running(name: str, job: Job) -> Iterator[_Trainer]:
    trainer = _Trainer(name, job)
    try:
        yield trainer
    finally:
        if trainer.process.poll() is None:
            trainer.process.terminate()
            trainer.process.communicate()


def _free_bytes() -> int:
    return torch.cuda.mem_get_info()[0]


def measure(
    workloads: Sequence[Workload], folder: Path, precision: str, rounds: int
) -> dict[tuple[str, str], Measured]:
    """The peers stay alive between rounds, and compile at the same time, or that alone would take many minutes."""
    jobs = {workload.name: made_up(workload, folder, precision, epochs=rounds + 2) for workload in workloads}
    results = {(name, trainer): Measured() for name in jobs for trainer in (*PEERS, "ours")}
    examples = BATCH_SIZE * STEPS_PER_EPOCH
    with contextlib.ExitStack() as stack:
        peers = {(name, peer): stack.enter_context(_running(peer, jobs[name])) for name in jobs for peer in PEERS}
        with ThreadPoolExecutor(len(peers)) as threads:
            for key, end in zip(peers, threads.map(_Trainer.end_of_epoch, peers.values()), strict=True):
                results[key].seconds_to_warm_up = end - peers[key].started
        for number in range(rounds):
            for key, result in list(results.items())[:: -1 if number % 2 else 1]:
                if key in peers:
                    result.rates.append(examples / peers[key].seconds_for_an_epoch())
                else:
                    free = _free_bytes()
                    with _running("ours", replace(jobs[key[0]], seed=number)) as ours:
                        warm = ours.end_of_epoch()
                        result.rates.append(examples / (ours.end_of_epoch() - warm))
                        result.seconds_to_warm_up, result.gpu_bytes = warm - ours.started, free - _free_bytes()
                print(*key, f"{result.rates[-1]:.0f} examples/s", file=sys.stderr, flush=True)
        for key, peer in peers.items():
            free = _free_bytes()
            peer.process.communicate()  # the end of its input ends it
            results[key].gpu_bytes = _free_bytes() - free
    return results


def table(results: dict[tuple[str, str], Measured]) -> str:
    def against(ours: Measured, peer: Measured) -> str:
        return report.spread(mine / theirs for mine, theirs in zip(ours.rates, peer.rates, strict=True))

    header = "workload", "trainer", "examples/s", "step, ms", "against tuned", "against compiled", "GPU memory, GB"
    return report.table(
        [*header, "start and first epoch, s"],
        (
            [
                workload,
                trainer,
                report.spread(result.rates, ".0f"),
                f"{1000 * BATCH_SIZE / statistics.median(result.rates):.1f}",
                *(against(result, results[workload, peer]) if trainer == "ours" else "" for peer in PEERS),
                f"{result.gpu_bytes / 1e9:.1f}",
                f"{result.seconds_to_warm_up:.0f}",
            ]
            for (workload, trainer), result in results.items()
        ),
    )
