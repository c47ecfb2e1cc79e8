"""Times `finetune run` to its first training step, in turns with an earlier commit on the same libraries."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

ROOT = Path(__file__).parents[1]
SOURCES = ("crds", "operator", "trainer-image", "sdk")


def seconds_to_first_step(tree: Path, folder: Path, model: str, nodes: int, processes: int) -> float:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        recipe = {"task": "text-classification", "model": model, "data": {"train": str(folder / "tickets.jsonl")}}
        spec = {"recipe": recipe, "nodes": nodes, "processesPerNode": processes, "output": f"{scratch}/out"}
        job = {"apiVersion": "finetune.dev/v1", "kind": "FineTuneJob", "metadata": {"name": "start"}, "spec": spec}
        Path(scratch, "job.json").write_text(json.dumps(job))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(tree / source) for source in SOURCES)}
        command, started = [sys.executable, "-m", "finetune_client", "run", "job.json"], time.monotonic()
        with subprocess.Popen(command, cwd=scratch, env=environment, stderr=subprocess.PIPE, text=True) as run:
            if not any("step 1/" in line for line in run.stderr or ()):
                raise SystemExit(f"The job of {tree} took no step.")
            seconds = time.monotonic() - started
            run.send_signal(signal.SIGTERM)
            run.communicate()
    return seconds


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.start", description=__doc__)
    parser.add_argument("--against", default="dcd1c3f", help="a commit; by default release 0.3.0")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    archive = subprocess.check_output(["git", "archive", options.against, *SOURCES], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    tickets = subprocess.check_output([sys.executable, ROOT / "examples/demo/make_data.py"])
    (folder / "tickets.jsonl").write_bytes(tickets)
    model = snapshot_download("google/bert_uncased_L-2_H-128_A-2", allow_patterns=["*.json", "*.safetensors", "*.txt"])

    print(f"| nodes | processes on each | {options.against}, s | this tree, s | ratio |\n{'| --- ' * 5}|")
    for nodes, processes in ((1, 1), (1, 2), (2, 1)):
        seconds: dict[Path, list[float]] = {folder: [], ROOT: []}
        for number in range(options.rounds + 1):  # the first round compiles bytecode, and does not count
            for tree in list(seconds)[:: -1 if number % 2 else 1]:
                seconds[tree].append(seconds_to_first_step(tree, folder, model, nodes, processes))
        before, now = (times[1:] for times in seconds.values())
        ratio = statistics.median(ours / theirs for ours, theirs in zip(now, before, strict=True))
        print(
            f"| {nodes} | {processes} | {statistics.median(before):.1f} | {statistics.median(now):.1f} | {ratio:.2f} |"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
