"""Whole recipes on a GPU."""

import gc
import json
import os
import warnings

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from equivalence import distance
from finetune_trainer.predict import InputFile, Predictor
from finetune_trainer.runtime.errors import Diverged
from finetune_trainer.training.optimizer import FusedAdamW
from finetune_trainer.training.train_step import TrainStep
from jobs import EXAMPLES, GOALS, distinct_reviews
from local_runs import job_file
from shrunk_models import SMALL, small_bert
from training import checkpoints, finetune, predictions, recipe_for, run_here, run_until_checkpoint

GPU = "cuda:0"


@pytest.fixture(params=EXAMPLES)
def task(request):
    return request.param


def recipe(folder, model, task="text-classification", **changes):
    settings = {"learningRate": 3e-3, "maxSteps": 150, "globalBatchSize": 16, "evalEverySteps": 50} | changes
    return recipe_for(folder, model, EXAMPLES[task](160), task, {"evalFraction": 0.2}, **settings)


def has_learnt(task, metrics):
    metric, least = GOALS[task]
    return metrics[metric] > least


def test_a_job_learns_on_all_gpus_over_nccl(tmp_path, model_for, task):
    small = model_for(task)
    count = torch.cuda.device_count()
    written = recipe(tmp_path, small, task, globalBatchSize=16 * count)
    path = job_file(tmp_path, written, resources={"limits": {"nvidia.com/gpu": count}}, output=str(tmp_path / "out"))
    run = finetune("run", path, "--json")
    assert run.returncode == 0, run.stderr
    assert "Rows are packed" in run.stderr
    assert "with one GPU" in run.stderr
    assert "Warning" not in run.stderr
    assert has_learnt(task, json.loads(run.stdout)["status"]["result"]["metrics"])


@pytest.mark.parametrize("precision", ["fp32", "fp16", "auto"])
def test_it_learns_and_the_host_waits_for_nothing_but_the_loss(tmp_path, model_for, task, precision, monkeypatch):
    """The loss is awaited through an event, which torch does not count. The first steps may capture graphs."""
    small = model_for(task)
    run, waits = TrainStep.run, []

    def watched(self, step, **options):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                return run(self, step, **options)
            finally:
                torch.cuda.set_sync_debug_mode("default")
                waits.append([f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)])

    monkeypatch.setattr(TrainStep, "run", watched)
    result = run_here(tmp_path, recipe(tmp_path, small, task, precision=precision), device=GPU)
    assert has_learnt(task, result.metrics)
    assert waits[100:] == [[]] * 50


@pytest.mark.parametrize("fields", [{}, {"quantization": "nf4"}], ids=["LoRA", "QLoRA"])
def test_an_adapter_learns_and_its_export_generates(tmp_path, small_chat, fields, half):
    more = {"lora": {}, "generation": {"maxNewTokens": 8}} | fields
    written = recipe(tmp_path, small_chat, "text-generation", precision=half, gradientCheckpointing=True) | more
    result = run_here(tmp_path, written, device=GPU)
    assert result.metrics["exact_match"] > 90
    answers = Predictor(tmp_path / "out/model").for_file(InputFile(str(tmp_path / "train.jsonl")))
    assert {answer["prediction"] for answer in answers} == {"great", "it was dull"}


@pytest.mark.parametrize("fields", [{}, {"lora": {}}], ids=["in full", "LoRA"])
def test_a_job_is_sharded_over_all_gpus(tmp_path, small_chat, fields):
    count = torch.cuda.device_count()
    written = recipe(tmp_path, small_chat, "text-generation", sharding="full", saveEverySteps=50) | fields
    path = job_file(tmp_path, written, resources={"limits": {"nvidia.com/gpu": count}}, output=str(tmp_path / "out"))
    run = finetune("run", path, "--json")
    assert run.returncode == 0, run.stderr
    assert ("The model is sharded" in run.stderr) == (count > 1)
    assert has_learnt("text-generation", json.loads(run.stdout)["status"]["result"]["metrics"])


def test_torch_reports_a_wait_in_those_words():
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="called a synchronizing"):
            torch.ones(1, device=GPU).item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_it_trains_what_a_cpu_trains_however_the_batch_is_split(tmp_path, model_for, task, half):
    small = model_for(task)
    settings = {"maxSteps": 12, "dropout": 0, "learningRate": 1e-3}
    run_here(tmp_path, recipe(tmp_path, small, task, precision="fp32", **settings), "cpu")
    for rows in (None, 5, 1):
        written = recipe(tmp_path, small, task, precision=half, microBatchSize=rows, **settings)
        run_here(tmp_path, written, f"gpu-{rows}", device=GPU)
        assert distance(tmp_path / f"gpu-{rows}", tmp_path / "cpu", small) < 0.1


def test_a_resumed_job_ends_as_an_undisturbed_one(tmp_path, model_for, task, half):
    small = model_for(task)
    written = recipe(tmp_path, small, task, precision=half, maxSteps=20, saveEverySteps=8)
    run_here(tmp_path, written, "whole", device=GPU)
    run_until_checkpoint(tmp_path, written, 8, device=GPU)
    run_here(tmp_path, written, device=GPU)
    assert distance(tmp_path / "out", tmp_path / "whole", small) < 0.01


@pytest.mark.parametrize(("first", "second"), [(GPU, "cpu"), ("cpu", GPU)])
def test_a_checkpoint_moves_between_a_gpu_and_a_cpu(tmp_path, model_for, task, first, second):
    small = model_for(task)
    written = recipe(tmp_path, small, task, precision="fp32", dropout=0, maxSteps=20, saveEverySteps=8)
    run_here(tmp_path, written, "whole")
    run_until_checkpoint(tmp_path, written, 8, device=first)
    assert max(checkpoints(tmp_path / "out")) < 20
    run_here(tmp_path, written, device=second)
    assert distance(tmp_path / "out", tmp_path / "whole", small) < 0.05


def test_the_export_predicts_on_the_gpu_what_was_evaluated(tmp_path, small):
    run_here(tmp_path, recipe(tmp_path, small), device=GPU)
    allocated, texts = torch.cuda.memory_allocated(), distinct_reviews(160)
    predictor = Predictor(tmp_path / "out/model")
    assert torch.cuda.memory_allocated() > allocated
    answers = list(predictor.for_file(InputFile(str(tmp_path / "train.jsonl"))))
    assert [answer["prediction"] for answer in answers] == [row["label"] for row in texts]
    by_id = {answer["id"]: answer["prediction"] for answer in answers}
    assert all(by_id[row["id"]] == row["prediction"] for row in predictions(tmp_path / "out"))


@pytest.mark.parametrize("family", ["deberta-v2", "mpnet"])
def test_a_model_that_is_padded_learns_too(tmp_path, small, family, half, caplog):
    tokenizer = AutoTokenizer.from_pretrained(small)
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), pooler_hidden_size=32, **SMALL)
    torch.manual_seed(0)
    AutoModel.from_config(config).save_pretrained(tmp_path / family)
    tokenizer.save_pretrained(tmp_path / family)
    result = run_here(tmp_path, recipe(tmp_path, str(tmp_path / family), precision=half), device=GPU)
    assert "Rows are padded" in caplog.text
    assert has_learnt("text-classification", result.metrics)


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_micro_batches_shrink_when_the_gpu_runs_out_of_memory(tmp_path, precision, caplog):
    model = small_bert(tmp_path / "wide", hidden_size=64, intermediate_size=16384, num_hidden_layers=4)
    settings = {"precision": precision, "dropout": 0, "maxSteps": 6, "globalBatchSize": 96, "learningRate": 1e-4}
    written = recipe(tmp_path, model, "question-answering", **settings)
    run_here(tmp_path, written, "roomy", device=GPU)
    assert "ran out of memory" not in caplog.text
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 700 * 2**20
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        run_here(tmp_path, written, device=GPU)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "The GPU ran out of memory, so a micro-batch now has at most" in caplog.text
    assert distance(tmp_path / "out", tmp_path / "roomy", model) < 0.1


def test_an_overflow_in_fp16_is_blamed_on_the_precision(tmp_path):
    folder = small_bert(tmp_path / "large-weights")
    model = AutoModel.from_pretrained(folder)
    model.encoder.layer[0].intermediate.dense.bias.data.fill_(1e5)
    model.save_pretrained(folder)
    with pytest.raises(Diverged, match=r"overflow in fp16: set training\.precision"):
        run_here(tmp_path, recipe(tmp_path, folder, precision="fp16"), device=GPU)


@pytest.mark.parametrize("most", [0.5, float("inf")])
def test_the_optimizer_clips_and_steps_as_torch_does_and_skips_an_overflow(most):
    torch.manual_seed(0)
    starts = [torch.randn(shape, device=GPU) for shape in [(50, 50), (7,), (3,)]]
    ours, theirs = ([torch.nn.Parameter(start.clone()) for start in starts] for _ in range(2))
    fused = FusedAdamW([{"params": ours, "lr": 0.1, "weight_decay": 0.2}])
    stock = torch.optim.AdamW(theirs, lr=0.1, weight_decay=0.2)
    for size in (1, float("inf"), 1e-3, 5):
        for mine, other in zip(ours[:-1], theirs[:-1], strict=True):  # the last one is never used
            mine.grad = size * torch.randn_like(mine)
            other.grad = mine.grad.clone()
        norm = fused.clip(most)
        fused.step()
        if size != float("inf"):
            torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, most))
            stock.step()
        torch.testing.assert_close(ours, theirs)


# NCCL refuses two ranks on one GPU, and gloo can sum its tensors too.
_SHARED_GPU = """
import torch.distributed as dist
from finetune_trainer.runtime import distributed
join = dist.init_process_group
dist.init_process_group = lambda backend, timeout, device_id: join("gloo", timeout=timeout)
distributed.open_device = lambda accelerator: distributed.torch.device("cuda", 0)
"""


@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_two_ranks_train_what_one_trains(tmp_path, model_for, task, micro_batch_size):
    small = model_for(task)
    written = recipe(tmp_path, small, task, maxSteps=12, dropout=0, learningRate=1e-3, microBatchSize=micro_batch_size)
    run_here(tmp_path, written, "one", device=GPU)
    resources = {"limits": {"nvidia.com/gpu": 2}}
    path = job_file(tmp_path, written, resources=resources, output=str(tmp_path / "out"), backoffLimit=0)
    run = finetune("run", path, env=with_start_up_code(tmp_path, _SHARED_GPU))
    assert run.returncode == 0, run.stderr
    assert "2 processes with one GPU each" in run.stderr
    assert distance(tmp_path / "out", tmp_path / "one", small) < 0.1


_DDP_FOR_ONE = """
from finetune_trainer.training import train_step
def wrap(self):
    options = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
    self._forward = train_step.DistributedDataParallel(self._forward, **options)
train_step.TrainStep.wrap_in_ddp = wrap
"""


def test_graphs_are_captured_while_ddp_runs_on_nccl(tmp_path, small):
    """One rank would not use DDP, so on a machine with one GPU no other test has NCCL sum anything."""
    written = recipe(tmp_path, small, "question-answering")
    path = job_file(tmp_path, written, resources={"limits": {"nvidia.com/gpu": 1}}, backoffLimit=0)
    run = finetune("run", path, "--json", env=with_start_up_code(tmp_path, _DDP_FOR_ONE))
    assert run.returncode == 0, run.stderr
    assert has_learnt("question-answering", json.loads(run.stdout)["status"]["result"]["metrics"])


def with_start_up_code(folder, code):
    """The environment in which the worker runs the code before it forks the ranks."""
    (folder / "sitecustomize.py").write_text(
        f"import sys\nif sys.orig_argv[-1] == 'finetune_trainer.worker':\n    exec({code!r}, {{}})\n"
    )
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
