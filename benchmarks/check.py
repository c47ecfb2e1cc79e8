"""Sets what `finetune check` expects beside what `finetune run` then takes, in time and in a node's memory."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import snapshot_download

FINETUNE = [sys.executable, "-m", "finetune_client"]
TINY, DISTILBERT = "google/bert_uncased_L-2_H-128_A-2", "distilbert/distilbert-base-uncased"
_SAMPLE_SECONDS = 0.5


def _recipe(task: str, model: str, files: tuple[str, str], data: dict[str, Any], **training: Any) -> dict[str, Any]:
    train, held_out = (str(Path(os.environ["FINETUNE_DATA"], file)) for file in files)
    return {"task": task, "model": model, "data": {"train": train, "eval": held_out} | data, "training": training}


def _sample(train: int, held_out: int) -> dict[str, int]:
    return {"maxTrainExamples": train, "maxEvalExamples": held_out}


def workloads() -> dict[str, dict[str, Any]]:
    """Each spec trains for a minute or two on two cores."""
    banking = ("banking77/train.csv.xz", "banking77/test.csv.xz")
    intents = {"columns": {"label": "category"}}
    tiny = _recipe("text-classification", TINY, banking, intents, epochs=6)
    best = _recipe(
        "text-classification", DISTILBERT, banking, intents | _sample(1500, 1000), epochs=2, bestMetric="loss"
    )
    squad = ("squad/train-v1.1.json.xz", "squad/dev-v1.1.json.xz")
    answers = _recipe("question-answering", DISTILBERT, squad, _sample(300, 200), epochs=1, globalBatchSize=16)
    stsb, pairs = ("stsb/train.csv.xz", "stsb/dev.csv.xz"), {"columns": {"text": 0, "textPair": 1, "label": 2}}
    vectors = _recipe("embedding", "sentence-transformers/all-MiniLM-L6-v2", stsb, pairs, epochs=1)
    gsm8k, solved = ("gsm8k/train.jsonl.xz", "gsm8k/test.jsonl.xz"), {"prompt": "question", "completion": "answer"}
    chat = _recipe(
        "text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", gsm8k, {"columns": solved} | _sample(96, 32), epochs=1
    )
    chat["training"]["globalBatchSize"] = 8
    return {
        "tiny": {"recipe": tiny},
        "tiny-on-two-nodes": {"recipe": tiny, "nodes": 2},
        "banking77": {"recipe": best},
        "squad": {"recipe": answers},
        "stsb": {"recipe": vectors},
        "gsm8k": {"recipe": chat | {"lora": {}, "generation": {"maxNewTokens": 32}}},
    }


def measured_run(job: Path) -> tuple[float, int]:
    """The seconds of the whole command, and the highest sum of PSS over the processes of one node."""
    began, peak = time.monotonic(), 0
    with psutil.Popen([*FINETUNE, "run", job], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                for node in run.children():
                    peak = max(peak, sum(one.memory_full_info().pss for one in (node, *node.children(recursive=True))))
            time.sleep(_SAMPLE_SECONDS)
    if run.returncode:
        raise SystemExit(f"{job} has failed.")
    return time.monotonic() - began, peak


def main(folder: Path) -> None:
    parser, specs = argparse.ArgumentParser("python -m benchmarks.check", description=__doc__), workloads()
    parser.add_argument("--workloads", nargs="+", choices=specs, default=list(specs))
    print("| workload | check took, s | expected, s | run, s | ratio | expected, MiB | run, MiB | ratio |")
    print(f"{'| --- ' * 8}|")
    for name in parser.parse_args().workloads:
        spec: dict[str, Any] = specs[name] | {"output": str(folder / name)}
        snapshot_download(spec["recipe"]["model"], allow_patterns=["*.json", "model.safetensors", "*.txt"])
        header = {"apiVersion": "finetune.dev/v1", "kind": "FineTuneJob", "metadata": {"name": name}}
        (job := folder / f"{name}.json").write_text(json.dumps(header | {"spec": spec}))
        began = time.monotonic()
        report = json.loads(subprocess.run([*FINETUNE, "check", job, "--json"], capture_output=True, check=True).stdout)
        took, expected, memory = time.monotonic() - began, report["expectedSeconds"]["total"], report["peakMemoryBytes"]
        seconds, peak = measured_run(job)
        print(
            f"| {name} | {took:.0f} | {expected:.0f} | {seconds:.0f} | {expected / seconds:.2f} "
            f"| {memory / 2**20:,.0f} | {peak / 2**20:,.0f} | {memory / peak:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
