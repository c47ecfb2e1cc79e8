"""FSDP2 on real processes: the same weights at any size, and checkpoints that resume with or without it."""

import json
import shutil
import signal

import pytest
import torch

from chat_models import small_decoder
from equivalence import distance
from injected_faults import in_third_step, slow_steps, without_file
from jobs import EXAMPLES, chats, read_lines, write_lines
from local_runs import job_file, started
from training import (
    changed,
    checkpoints,
    finetune,
    history,
    recipe_for,
    run_here,
    run_until_checkpoint,
    weights_digest,
)

pytestmark = pytest.mark.integration

# The last batch has two rows, so that one of three ranks has none. The others give unequal numbers of micro-batches.
SETTINGS = {"maxSteps": 6, "globalBatchSize": 10, "microBatchSize": 3, "learningRate": 1e-3, "precision": "fp32"}


def recipe(folder, model, **training):
    data = {"eval": str(write_lines(folder / "eval.jsonl", chats(24)[22:])), "predict": str(folder / "eval.jsonl")}
    written = recipe_for(folder, model, chats(22), "text-generation", data, **SETTINGS | training)
    return written | {"generation": {"maxNewTokens": 4}}


def finish(folder, written, processes, sharding="full", fault=None, output="out"):
    spec = {"processesPerNode": processes, "output": str(folder / output)}
    run = finetune("run", job_file(folder, changed(written, sharding=sharding), fault, **spec), "--json")
    assert run.returncode == 0, run.stderr
    assert ("The model is sharded" in run.stderr) == (sharding == "full")
    return json.loads(run.stdout)["status"]


@pytest.mark.parametrize(
    ("processes", "sharding", "fields", "training"),
    [
        (2, "full", {}, {"gradientCheckpointing": True, "bestMetric": "loss", "keepCheckpoints": 1}),
        (3, "full", {}, {}),
        (3, "full", {"lora": {"rank": 2}}, {}),
        (2, "none", {"lora": {}, "quantization": "nf4"}, {}),
    ],
)
def test_any_number_of_processes_gives_the_same_weights_and_answers(
    tmp_path, small_chat, processes, sharding, fields, training
):
    written = recipe(tmp_path, small_chat, **training) | fields
    alone = run_here(tmp_path, written, "one")
    assert finish(tmp_path, written, processes, sharding)["result"]["metrics"] == pytest.approx(alone.metrics, rel=1e-4)
    assert distance(tmp_path / "out", tmp_path / "one", small_chat) < 1e-3
    for name in ("predictions.jsonl", "scored.jsonl"):
        ours, theirs = ([row["prediction"] for row in read_lines(tmp_path / at / name)] for at in ("out", "one"))
        assert ours == theirs


@pytest.mark.parametrize(("task", "fields"), [("embedding", {}), ("text-regression", {"lora": {}})])
def test_an_encoder_is_sharded_too(tmp_path, small, task, fields):
    written = (
        recipe_for(tmp_path, small, EXAMPLES[task](30), task, {"evalFraction": 0.2}, **SETTINGS, dropout=0) | fields
    )
    alone = run_here(tmp_path, written, "one")
    assert finish(tmp_path, written, 3)["result"]["metrics"]["loss"] == pytest.approx(alone.metrics["loss"], rel=1e-4)
    assert distance(tmp_path / "out", tmp_path / "one", small) < 1e-3


def test_a_padded_model_with_new_tokens_is_sharded_in_half_precision(tmp_path):
    base = small_decoder(tmp_path / "base", "qwen2_moe", dtype=torch.bfloat16, eos_token_id=1)
    written = recipe(tmp_path, base, precision="fp16") | {"lora": {}}
    alone = run_here(tmp_path, written, "one")
    assert finish(tmp_path, written, 2)["result"]["metrics"]["loss"] == pytest.approx(alone.metrics["loss"], rel=0.01)


def test_an_adapter_is_merged_into_the_shards_of_its_base(tmp_path, small_chat):
    adapter = run_here(tmp_path, recipe(tmp_path, small_chat) | {"lora": {}, "export": {"merge": False}}, "first")
    status = finish(tmp_path, recipe(tmp_path, adapter.model, maxSteps=0), 2)
    assert status["result"]["metrics"] == pytest.approx(adapter.metrics, rel=1e-4)


def test_a_killed_job_resumes_bit_for_bit(tmp_path):
    base = small_decoder(tmp_path / "base", attention_dropout=0.1)
    written = recipe(tmp_path, base, saveEverySteps=1)
    finish(tmp_path, written, 2, output="whole")
    kill = in_third_step(1, "os.environ['FINETUNE_ATTEMPT'] == '1' and os.kill(os.getpid(), 9)")
    attempts = finish(tmp_path, written, 2, fault=kill)["attempts"]
    assert attempts[1]["resumedFromStep"] in (1, 2)  # the second may still have been on its way
    assert (weights_digest(tmp_path / "out"), history(tmp_path / "out")) == (
        weights_digest(tmp_path / "whole"),
        history(tmp_path / "whole"),
    )


def test_a_checkpoint_resumes_at_any_size_with_or_without_sharding(tmp_path, small_chat, caplog):
    written, output = recipe(tmp_path, small_chat, maxSteps=12, saveEverySteps=1, keepCheckpoints=20), tmp_path / "out"
    run_here(tmp_path, written, "one")
    run_until_checkpoint(tmp_path, written, 1)
    for processes in (3, 2):
        first = max(checkpoints(output))
        path = job_file(
            tmp_path, changed(written, sharding="full"), slow_steps(0.3), nodes=processes, output=str(output)
        )
        with started(path, f"step {first + 1}/") as run:
            run.send_signal(signal.SIGINT)
            run.communicate()
        manifest = json.loads((checkpoints(output)[max(checkpoints(output))] / "manifest.json").read_text())
        assert (manifest["formatVersion"], manifest["details"]["ranks"]) == (2, processes)
        assert manifest["details"]["step"] > first
    *_, intact, damaged = checkpoints(output).items()
    shard = max(damaged[1].glob("shard-*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    shutil.copytree(output, tmp_path / "copy")

    assert finish(tmp_path, written, 2, output="copy")["attempts"][0]["resumedFromStep"] == intact[0]
    run_here(tmp_path, written, "next", unfinished_outputs=[str(output)])
    assert f"{shard.name} has changed" in caplog.text
    assert f"Resuming from step {intact[0]}" in caplog.text
    for name in ("copy", "next"):
        assert distance(tmp_path / name, tmp_path / "one", small_chat) < 1e-3


def test_nodes_that_do_not_share_the_output_are_refused(tmp_path, small_chat):
    fault = without_file(1, ".finetune-run.json")
    path = job_file(
        tmp_path, recipe(tmp_path, small_chat, sharding="full"), fault, nodes=2, output=str(tmp_path / "out")
    )
    assert "ReadWriteMany volume or in a bucket" in finetune("run", path).stderr
