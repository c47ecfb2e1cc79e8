"""Measures our trainer and the stock one in turns, and prints the tables of docs/performance.md."""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from benchmarks.training import chat, collation, gpu, report
from benchmarks.training.runs import Job, Run, limit_of, run
from benchmarks.training.workloads import GROUPED_BATCHES, QUALITY_CHECKS, WORKLOADS, Example, Workload, write_examples
from finetune_trainer.launcher.launchers import cpu_limit, threads_per_process, usable_cores
from finetune_trainer.training.precision import choose_precision, native_precisions

Key = TypeVar("Key")
PARTS = ("speed", "collation", "limit", "scaling", "sharding", "quality")
_PLOT = Path(".work/training-speed.png")


def in_turns(entries: Mapping[Key, tuple[str, Job]], rounds: int) -> dict[Key, list[Run]]:
    """Every other round runs backwards, so that a machine which drifts favours nobody."""
    runs: dict[Key, list[Run]] = {key: [] for key in entries}
    for number in range(rounds):
        for key in list(entries)[:: -1 if number % 2 else 1]:
            trainer, job = entries[key]
            runs[key].append(run(trainer, replace(job, seed=job.seed + number)))
            print(f"{job.workload.name} {key}: {runs[key][-1]}", file=sys.stderr, flush=True)
    return runs


def speed(job: Job, precisions: Sequence[str], rounds: int) -> dict[tuple[str, str], list[Run]]:
    entries = {(name, p): (name, replace(job, precision=p)) for p in precisions for name in ("tuned", "ours")}
    short = replace(job.workload, steps=1)  # its steps are slow, and all alike
    tutorial = "tutorial", replace(job, workload=short, precision="fp32")
    return in_turns({("tutorial", "fp32"): tutorial} | entries, rounds)


def scaling(job: Job, precisions: Sequence[str], rounds: int) -> str:
    sizes = {(p, n): ("ours", replace(job, precision=p, threads=1, processes=n)) for p in precisions for n in (1, 2)}
    runs = in_turns(sizes, rounds)
    return report.table(
        ["precision", "one process, examples/s", "two processes", "two against one"],
        (
            [p, *(f"{report.median_rate(runs[p, n]):.2f}" for n in (1, 2)), report.ratios(runs[p, 2], runs[p, 1])]
            for p in precisions
        ),
    )


def quality(job: Job, metric: str, rounds: int) -> list[str]:
    peer, metric_title = "trl" if job.workload.is_chat else "tuned", metric
    runs = in_turns({trainer: (trainer, job) for trainer in (peer, "ours")}, rounds)
    if before := re.search(rf"base model first.*?{metric} ([0-9.]+)", runs["ours"][0].log, re.DOTALL):
        metric_title = f"{metric}, from {float(before[1]):.1f}"
    return [
        job.workload.name,
        metric_title,
        *(", ".join(f"{run.metrics[metric]:.3f}" for run in its) for its in runs.values()),
    ]


def _options() -> argparse.Namespace:
    on_gpu = ", ".join(gpu.WORKLOAD_NAMES)
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default all, or on a GPU only speed")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help=f"by default all, or on a GPU {on_gpu}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, choices=range(2, GROUPED_BATCHES + 1), metavar="2..50", help="of a run")
    parser.add_argument(
        "--gpu", action="store_true", help="train on a GPU, where speed needs no data and scaling needs two"
    )
    options = parser.parse_args()
    options.parts = options.parts or (["speed"] if options.gpu else PARTS)
    options.workloads = options.workloads or list(gpu.WORKLOAD_NAMES if options.gpu else WORKLOADS)
    if options.gpu and "speed" in options.parts and not {*options.workloads} <= {*gpu.WORKLOAD_NAMES}:
        parser.error(f"on a GPU, speed is measured for {on_gpu}")
    if "FINETUNE_DATA" not in os.environ and not (options.gpu and options.parts == ["speed"]):
        parser.error("set FINETUNE_DATA to the folder of the data sets that docs/recipes.md lists")
    if options.gpu and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU")
    return options


def main(options: argparse.Namespace, folder: Path) -> None:
    fastest = choose_precision("auto", native_precisions(torch.device("cuda" if options.gpu else "cpu")))
    precisions: list[str] = list(dict.fromkeys(("fp32", fastest)))
    cores = threads_per_process(cpu_limit(), usable_cores(), 1)
    cpu = f"{cores} cores of {torch.cpu.get_capabilities()['cpu_name']}"
    machine = torch.cuda.get_device_name() if options.gpu else cpu
    print(f"{machine}, torch {torch.__version__}, natively {' and '.join(precisions)}\n", flush=True)

    def job_on(workload: Workload, examples: Sequence[Example]) -> Job:
        train = write_examples(examples, folder / f"{workload.name}.jsonl")
        return Job(workload, train, workload.lengths(examples), fastest, cores, options.gpu)

    def job_for(workload: Workload) -> Job:
        sized = replace(workload, steps=options.steps or (GROUPED_BATCHES if options.gpu else workload.steps))
        return job_on(sized, sized.sample())

    workloads = [WORKLOADS[name] for name in options.workloads]
    jobs, speeds = [] if options.gpu else list(map(job_for, workloads)), {}
    if "speed" in options.parts and options.gpu:
        print(gpu.table(gpu.measure(workloads, folder, fastest, options.rounds)), flush=True)
    elif "speed" in options.parts:
        speeds = {job.workload.name: speed(job, precisions, options.rounds) for job in jobs if not job.workload.is_chat}
        if chats := {
            job.workload.name: in_turns({name: (name, job) for name in (*chat.PEERS, "ours")}, options.rounds)
            for job in jobs
            if job.workload.is_chat
        }:
            print(chat.speed_table(chats), flush=True)
    if speeds:
        _PLOT.parent.mkdir(exist_ok=True)
        report.plot(speeds, machine, _PLOT)
        print(f"{report.speed_table(speeds)}\nThe plot is {_PLOT}.\n", flush=True)
    if "collation" in options.parts:
        print(collation.table(folder, options.rounds), flush=True)
    if "limit" in options.parts and not options.gpu:
        counted = [job for job in jobs if job.workload.task in ("question-answering", "text-classification")]
        if limits := {
            (job.workload.name, p): limit_of(replace(job, precision=p)) for job in counted for p in precisions
        }:
            print(report.limit_table(limits, speeds), flush=True)
    if "scaling" in options.parts:
        if (torch.cuda.device_count() if options.gpu else cores) < 2:
            print("Scaling is not measured, as it needs two cores or two GPUs.\n")
        else:
            print(scaling(job_for(WORKLOADS["squad"]), precisions, options.rounds), flush=True)
    if "sharding" in options.parts and not options.gpu:
        print(chat.sharding_table(job_for(WORKLOADS["gsm8k"]), folder), flush=True)
    if "quality" in options.parts:
        rows = []
        for check in (QUALITY_CHECKS[name] for name in options.workloads if name in QUALITY_CHECKS):
            job = job_on(check.workload, check.workload.read())
            test = write_examples(check.read_test(), folder / "test.jsonl")
            rows.append(
                quality(replace(job, learning_rate=check.learning_rate, evaluate_on=test), check.metric, options.rounds)
            )
        print(report.table([f"data, in {fastest}", "metric", "the peer, by seed", "ours"], rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(_options(), Path(scratch))
