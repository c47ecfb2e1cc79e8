"""Runs one job file through one trainer, in processes of its own, and measures it from outside."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.training.limit import Limit
from benchmarks.training.workloads import Workload
from finetune_trainer.launcher.launchers import RECIPE_DEFAULTS
from finetune_trainer.training.sampler import BatchSampler

_STOCK = [sys.executable, "-m", "benchmarks.training.stock_trainer"]
COMMANDS = {
    "tutorial": [*_STOCK, "tutorial"],
    "tuned": [*_STOCK, "tuned"],
    "compiled": [*_STOCK, "compiled"],
    **{peer: [sys.executable, "-m", "benchmarks.training.chat_peers", peer] for peer in ("trl", "plain")},
    "ours": [sys.executable, "-m", "finetune_client", "run", "--json"],
}


@dataclass(frozen=True)
class Job:
    workload: Workload
    train: Path
    lengths: Sequence[int]
    """Of the examples in `train`, in tokens."""
    precision: str
    threads: int
    on_gpu: bool = False
    processes: int = 1
    learning_rate: float = 5e-5
    seed: int = 42
    evaluate_on: Path | None = None
    epochs: int | None = None
    """With this, the log has a line at the end of each, and a peer then waits for a line on its input."""
    training: Mapping[str, object] = field(default_factory=dict)
    """Further settings, for our trainer alone."""
    output: Path | None = None

    @property
    def steps(self) -> int:
        """An epoch is timed, after one step to warm up."""
        return 1 + self.workload.steps

    def epochs_in_our_timed_steps(self) -> float:
        """By tokens. The step that makes up for the warm-up has other examples for us, and the same for the peer."""
        sampler = BatchSampler(len(self.lengths), self.workload.batch_size, self.seed, self.steps)
        timed = (row for step in range(1, self.steps) for row in sampler.rows_of(step))
        return sum(self.lengths[row] for row in timed) / sum(self.lengths)

    def document(self) -> str:
        workload = self.workload
        training = {
            "maxSteps": self.steps,
            "maxLength": workload.max_length,
            "globalBatchSize": workload.batch_size,
            "precision": self.precision,
            "learningRate": self.learning_rate,
            "seed": self.seed,
            **self.training,
        }
        if self.epochs:
            training |= {"maxSteps": self.epochs * workload.steps, "logEverySteps": workload.steps}
        data = {"train": str(self.train)}
        if self.evaluate_on:
            data["eval"], training["evalEverySteps"] = str(self.evaluate_on), self.steps
        recipe = {"task": workload.task, "model": workload.model, "data": data, "training": training}
        spec = {"recipe": {**recipe, **workload.fields}, "processesPerNode": self.processes, "backoffLimit": 0}
        spec |= {"output": str(self.output)} if self.output else {"discardOutput": True}
        if self.on_gpu:
            spec["resources"] = {"limits": {"nvidia.com/gpu": self.processes}}
        kind = {"apiVersion": "finetune.dev/v1", "kind": "FineTuneJob"}
        return json.dumps(kind | {"metadata": {"name": "bench"}, "spec": spec})


class Memory(NamedTuple):
    whole: int
    private: int
    """Without mapped files, such as the libraries that the processes share."""


@dataclass(frozen=True)
class Run:
    examples_per_second: float
    peak_bytes: int
    """The peak of the largest process, and the most anonymous memory that each other one had."""
    seconds_to_first_step: float
    metrics: dict[str, float]
    private_bytes: Sequence[int] = field(repr=False)
    """The most anonymous memory of each process, the largest first."""
    log: str = field(repr=False)


def limit_of(job: Job) -> Limit:
    environment = RECIPE_DEFAULTS | os.environ | {"OMP_NUM_THREADS": str(job.threads)}
    command = [sys.executable, "-m", "benchmarks.training.limit"]
    done = subprocess.run(command, input=job.document(), capture_output=True, text=True, env=environment, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    return Limit(**json.loads(done.stdout))


def first_gpu_only() -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


def run(trainer: str, job: Job) -> Run:
    environment = os.environ | {"OMP_NUM_THREADS": str(job.threads)}
    if job.on_gpu and trainer != "ours":  # or the Trainer would take every GPU
        environment |= first_gpu_only()
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        file.write(job.document())
        file.flush()
        started, log = time.monotonic(), []
        step_ends: dict[int, float] = {}
        peaks: dict[int, Memory] = {}
        with subprocess.Popen(
            [*COMMANDS[trainer], file.name], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
        ) as process:
            assert process.stdout
            assert process.stderr
            threading.Thread(target=_watch_memory, args=(process.pid, peaks), daemon=True).start()
            for line in process.stderr:
                log.append(line)
                if found := re.search(r"step (\d+)/", line):
                    step_ends.setdefault(int(found[1]), time.monotonic() - started)
            printed = process.stdout.read()
    if process.returncode or job.steps not in step_ends:
        raise SystemExit(f"{''.join(log)}\n{trainer} failed on {job.workload.name}.")
    result = json.loads(printed)["status"]["result"]
    examples: float = job.workload.steps * job.workload.batch_size
    if trainer == "ours":
        examples = job.epochs_in_our_timed_steps() * len(job.lengths)
    rate = examples / (step_ends[job.steps] - step_ends[1])
    largest, *others = sorted(peaks.values(), reverse=True)
    peak = largest.whole + sum(other.private for other in others)
    private = sorted((one.private for one in peaks.values()), reverse=True)
    return Run(rate, peak, step_ends[1], result.get("metrics", {}), private, "".join(log))


def _watch_memory(root: int, peaks: dict[int, Memory]) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(root)
        while True:
            for process in (parent, *parent.children(recursive=True)):
                with contextlib.suppress(OSError):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    if sizes := [int(size) * 1024 for size in re.findall(r"(?:VmHWM|RssAnon):\s*(\d+)", status)]:
                        peaks[process.pid] = Memory(*map(max, sizes, peaks.get(process.pid, sizes)))
            time.sleep(0.5)
