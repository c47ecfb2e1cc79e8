"""Every task on the stand-in GPU, by `make test-stand-in-gpu`. tests/gpu is for a real one."""

import pytest
import torch

import chat_models
import stand_in_gpu
from equivalence import (
    CASES,
    assert_as_near_as_padded,
    assert_decoder_is_as_near_as_padded,
    batch_of,
    distance,
    rows_for,
    small_model,
)
from finetune_api.tasks import TASKS
from finetune_trainer.models.packing.model import PackedModel, maybe_pack
from finetune_trainer.predict import InputFile, Predictor
from finetune_trainer.runtime.errors import NeedsSmallerMicroBatches
from finetune_trainer.training.evaluation import infer
from finetune_trainer.training.micro_batches import MicroBatcher
from finetune_trainer.training.train_step import TrainStep
from jobs import EXAMPLES
from stand_in_gpu import GPU
from training import predictions, recipe_for, run_here, run_until_checkpoint, weights_digest

# One forward graph, and a backward graph for each of two layers. A classifier's last layer runs outside the graphs.
GRAPHS_IN_A_STEP = {task: 2 if "text-" in task or "multi-" in task else 3 for task in TASKS} | {"text-generation": 0}


def recipe(folder, model, task="text-classification", **changes):
    settings = {"learningRate": 1e-3, "maxSteps": 5, "globalBatchSize": 6, "saveEverySteps": 2, "dropout": 0} | changes
    return recipe_for(folder, model, EXAMPLES[task](40), task, {"evalFraction": 0.2}, **settings)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("task", TASKS)
def test_it_trains_evaluates_and_resumes_as_a_cpu_does_with_one_sync_in_a_step(
    tmp_path, model_for, task, precision, monkeypatch, caplog
):
    small = model_for(task)
    on_cpu = run_here(tmp_path, recipe(tmp_path, small, task, precision="fp32"), "cpu")
    written, run, steps = recipe(tmp_path, small, task, precision=precision), TrainStep.run, []

    def watched(self, step, **options):
        stand_in_gpu.syncs.clear()
        stand_in_gpu.launches.clear()
        result = run(self, step, **options)
        steps.append((list(stand_in_gpu.syncs), stand_in_gpu.launches.count("a graph")))
        return result

    monkeypatch.setattr(TrainStep, "run", watched)
    with stand_in_gpu.installed():
        result = run_here(tmp_path, written, "whole", device=GPU)
        last_step = steps[-1]
        run_until_checkpoint(tmp_path, written, 2, device=GPU)
        run_here(tmp_path, written, device=GPU)

    assert "Rows are padded" not in caplog.text
    assert last_step == (["an event in read"], 0 if precision == "fp32" else GRAPHS_IN_A_STEP[task])
    assert weights_digest(tmp_path / "out") == weights_digest(tmp_path / "whole")
    assert distance(tmp_path / "whole", tmp_path / "cpu", small) < (1e-3 if precision == "fp32" else 0.1)
    assert result.metrics["loss"] == pytest.approx(on_cpu.metrics["loss"], rel=1e-2)


def test_a_gpu_with_no_flash_kernel_trains_in_fp16_by_itself(tmp_path, small, caplog):
    run_here(tmp_path, recipe(tmp_path, small, precision="fp32"), "cpu")
    with stand_in_gpu.installed(generation=7):
        stand_in_gpu.launches.clear()
        run_here(tmp_path, recipe(tmp_path, small, precision="auto"), device=GPU)
    assert "Rows are padded" not in caplog.text
    assert {"_amp_update_scale_", "a graph"} & {*stand_in_gpu.launches} == {"_amp_update_scale_"}
    assert distance(tmp_path / "out", tmp_path / "cpu", small) < 0.1


@pytest.mark.parametrize(("family", "head"), CASES)
def test_every_family_gets_its_gradients_from_graphs(family, head, caplog):
    model = small_model(family, head, num_hidden_layers=6 if family == "bert" else 3)
    with stand_in_gpu.installed():
        packed = maybe_pack(model.to(GPU), dtype=torch.bfloat16)
        assert isinstance(packed, PackedModel), caplog.text
        stand_in_gpu.launches.clear()
        for lengths in [(60, 30, 9), (41, 40, 8, 3)]:
            assert_as_near_as_padded(model, packed.train(), head, rows_for(model, head, lengths), torch.bfloat16)
    assert "a graph" in stand_in_gpu.launches


@pytest.mark.parametrize("family", chat_models.PACKED)
def test_every_decoder_gets_its_gradients_from_the_flash_kernel(family, caplog):
    model = chat_models.decoder(family, 0.1, hidden_size=64, **chat_models.WIDER.get(family, {}))
    with stand_in_gpu.installed():
        stand_in_gpu.launches.clear()
        assert_decoder_is_as_near_as_padded(model.to(GPU), torch.bfloat16)
    assert ("_flash_attention_backward" in stand_in_gpu.launches) == (family != "gemma2")  # it has no soft cap


@pytest.mark.parametrize("task", ["text-generation", "text-classification"])
def test_an_adapter_trains_with_one_sync_in_a_step_and_is_exported(tmp_path, model_for, task, monkeypatch):
    more = {"lora": {}} | ({"generation": {"maxNewTokens": 3}} if task == "text-generation" else {})
    on_cpu = run_here(tmp_path, recipe(tmp_path, model_for(task), task, precision="fp32") | more, "cpu")
    run, syncs = TrainStep.run, []

    def watched(self, step, **options):
        stand_in_gpu.syncs.clear()
        result = run(self, step, **options)
        syncs.append(list(stand_in_gpu.syncs))
        return result

    monkeypatch.setattr(TrainStep, "run", watched)
    with stand_in_gpu.installed():
        written = recipe(tmp_path, model_for(task), task, precision="bf16", gradientCheckpointing=True) | more
        result = run_here(tmp_path, written, device=GPU)
    assert syncs[-1] == ["an event in read"]
    assert result.metrics["loss"] == pytest.approx(on_cpu.metrics["loss"], rel=1e-2)


def test_ddp_gets_the_gradients_of_a_segment_before_the_next_graph_runs():
    model, graphs_before = small_model("bert", "answers", num_hidden_layers=8), []
    with stand_in_gpu.installed():
        packed = PackedModel(model.to(GPU), torch.bfloat16)
        for layer in model.bert.encoder.layer:
            layer.output.dense.weight.register_post_accumulate_grad_hook(
                lambda _: graphs_before.append(stand_in_gpu.launches.count("a graph"))
            )
        with torch.autocast("cuda", torch.bfloat16):
            loss = packed(batch_of(rows_for(model, "answers", (9, 5)), GPU)).start_logits.sum()
        stand_in_gpu.launches.clear()
        loss.backward()
    assert graphs_before == [1, 1, 2, 2, 3, 3, 4, 4]


def test_an_evaluation_frees_the_graphs_before_it_gives_up_on_a_row():
    model, errors = small_model("bert", "answers"), [torch.OutOfMemoryError()]

    def fail(*_):
        if errors:
            raise errors.pop()

    with stand_in_gpu.installed():
        packed, batch = PackedModel(model.to(GPU), torch.bfloat16), batch_of(rows_for(model, "answers", [9]), GPU)
        with torch.autocast("cuda", torch.bfloat16):
            packed(batch)
        packed.register_forward_pre_hook(fail)
        assert len(list(infer(MicroBatcher(packed, GPU), batch))) == 1
        errors.append(torch.OutOfMemoryError())
        with pytest.raises(torch.OutOfMemoryError):
            list(infer(MicroBatcher(packed, GPU), batch))


def test_the_export_predicts_on_the_gpu_what_was_evaluated(tmp_path, small):
    run_here(tmp_path, recipe(tmp_path, small))
    with stand_in_gpu.installed():
        stand_in_gpu.launches.clear()
        answers = list(Predictor(tmp_path / "out/model").for_file(InputFile(str(tmp_path / "train.jsonl"))))
    assert "addmm" in stand_in_gpu.launches
    assert all(answers[row["id"]]["prediction"] == row["prediction"] for row in predictions(tmp_path / "out"))


@pytest.mark.parametrize(
    ("error", "is_summing"),
    [
        (torch.OutOfMemoryError(), False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), False),
        (torch.distributed.DistBackendError("NCCL error\nLast error:\nCuda failure 2 'out of memory'"), True),
    ],
)
def test_micro_batches_shrink_in_the_step_or_else_in_the_next_attempt(tmp_path, small, monkeypatch, error, is_summing):
    written, backward = recipe(tmp_path, small, precision="fp32"), TrainStep._backward
    run_here(tmp_path, written, "roomy")

    def cramped(self, share):
        loss = backward(self, share)  # so that there are gradients to forget
        if any(len(part) > 4 for part in share.micro_batches):
            self._is_reducing = is_summing
            raise error
        return loss

    monkeypatch.setattr(TrainStep, "_backward", cramped)
    with stand_in_gpu.installed():
        limit = None
        if is_summing:
            with pytest.raises(NeedsSmallerMicroBatches) as raised:
                run_here(tmp_path, written, device=GPU)
            limit = raised.value.limit
        run_here(tmp_path, written, device=GPU, micro_batch_limit=limit)
    assert distance(tmp_path / "out", tmp_path / "roomy", small) < 1e-3


def test_the_stand_in_refuses_what_a_gpu_would():
    with stand_in_gpu.installed():
        on_gpu, graph = torch.ones(2, device=GPU), torch.cuda.CUDAGraph()
        with pytest.raises(RuntimeError, match="two devices"):
            on_gpu + torch.ones(2)
        stand_in_gpu.syncs.clear()
        torch.ones(2).to(GPU, non_blocking=True)
        assert (on_gpu.tolist(), stand_in_gpu.syncs) == ([1, 1], ["a copy", "a copy"])

        graph.capture_begin()
        doubled = on_gpu * 2
        with pytest.raises(AssertionError, match="while a graph is captured"):
            on_gpu[0].item()
        graph.capture_end()
        on_gpu.fill_(3)
        graph.replay()
        assert doubled.tolist() == [6, 6]
