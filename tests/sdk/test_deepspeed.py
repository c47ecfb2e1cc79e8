"""The DeepSpeed example under the bundled runtime, with the real DeepSpeed on two CPU processes."""

import json
import random
import signal
import subprocess
import sys

import pytest
import torch
import yaml
from torch.nn.utils import clip_grad_norm_, parameters_to_vector
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from finetune_trainer.script import workspace
from finetune_trainer.script.project import Requirements
from jobs import ROOT, reviews, write_lines
from waiting import eventually

pytestmark = pytest.mark.integration

EXAMPLE = ROOT / "examples/deepspeed"
ROWS = reviews(100)


@pytest.fixture
def python_with_deepspeed(tmp_path, monkeypatch):
    """Not this environment's, where accelerate would import DeepSpeed in other tests."""
    monkeypatch.setenv("PIP_CONSTRAINT", str(ROOT / "constraints.txt"))
    monkeypatch.setenv("PIP_COMPILE", "false")
    # Built apart, its setup.py cannot see torch, which it would import three times. It compiles nothing.
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "deepspeed"], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("deepspeed-*.whl")
    return workspace.install(Requirements([str(wheel)]), tmp_path / "packages", tmp_path).python


def job_on_the_cpu(folder, *options):
    """One node that asks for two GPUs gets two ranks, and starts faster than two nodes."""
    job = yaml.safe_load((EXAMPLE / "job.yaml").read_text())
    variables = {"DS_ACCELERATOR": "cpu", "CXX": "/no/compiler"}
    job["spec"] |= {
        "nodes": 1,
        "resources": {"limits": {"nvidia.com/gpu": 2}},
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "backoffLimit": 0,
    }
    job["spec"]["script"]["args"] += ["--model=/data/start", *options]
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return [folder / "job.yaml", "--json", f"--volume=code={EXAMPLE}", f"--volume=data={folder}"]


def train_unsharded(model, tokenizer, steps):
    config = json.loads((EXAMPLE / "zero.json").read_text())
    size, settings = config["train_batch_size"], config["optimizer"]["params"]
    optimizer = torch.optim.AdamW(model.parameters(), settings["lr"], weight_decay=settings["weight_decay"])
    rows = ROWS.copy()
    random.Random(0).shuffle(rows)
    for step in range(steps):
        batch = [rows[index % len(rows)] for index in range(step * size, (step + 1) * size)]
        inputs = tokenizer([row["text"] for row in batch], padding=True, return_tensors="pt")
        model(**inputs, labels=torch.tensor([row["label"] for row in batch])).loss.backward()
        clip_grad_norm_(model.parameters(), config["gradient_clipping"])
        optimizer.step()
        optimizer.zero_grad()


def weights(model):
    return parameters_to_vector(model.parameters()).detach()


def test_sharded_training_that_is_interrupted_ends_with_the_weights_of_plain_torch(
    python_with_deepspeed, tiny, tmp_path
):
    torch.manual_seed(0)
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = AutoModelForSequenceClassification.from_pretrained(tiny, **no_dropout)
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "start")
    write_lines(tmp_path / "train.jsonl", ROWS)
    finetune_run = [python_with_deepspeed, "-m", "finetune_client", "run"]
    output = tmp_path / "runs/deepspeed"
    latest = output / "checkpoints/latest"

    with subprocess.Popen([*finetune_run, *job_on_the_cpu(tmp_path, "--save-every=2")]) as first:
        try:
            eventually(lambda: latest.exists() or first.poll() is not None, 300)
        finally:
            first.send_signal(signal.SIGTERM)
    assert first.returncode == 130
    (checkpoint,) = output.glob("checkpoints/step-*")
    saved = int(checkpoint.name.removeprefix("step-"))
    assert not (output / "model").exists()
    # Each of the two holds half of the weights and of Adam's two moments, at four bytes a number.
    shards = [file.stat().st_size for file in checkpoint.glob("*optim_states.pt")]
    assert shards == pytest.approx([model.num_parameters() / 2 * 3 * 4] * 2, rel=0.01)

    steps = saved + 3
    second = subprocess.run(
        [*finetune_run, *job_on_the_cpu(tmp_path, f"--steps={steps}")], capture_output=True, text=True
    )
    assert second.returncode == 0, second.stderr
    assert second.stderr.count(f"Resuming from step {saved}") == 2
    status = json.loads(second.stdout)["status"]
    assert (status["progress"]["summary"], status["progress"]["checkpointStep"]) == (f"{steps}/{steps}", steps)

    start = weights(model)
    train_unsharded(model, tokenizer, steps)
    exported = AutoModelForSequenceClassification.from_pretrained(status["result"]["model"])
    assert (weights(exported) - weights(model)).norm() < 0.01 * (weights(model) - start).norm()
