"""Every task on the stand-in GPU, by `make test-stand-in-gpu`. tests/gpu is for a real one."""

import pytest
import torch

import stand_in_gpu
from equivalence import distance
from finetune_api.tasks import TASKS
from finetune_trainer.predict import Predictor
from finetune_trainer.runtime.errors import NeedsSmallerMicroBatches
from finetune_trainer.training.train_step import TrainStep
from jobs import EXAMPLES
from stand_in_gpu import GPU
from training import predictions, recipe_for, run_here, run_until_checkpoint, weights_digest


def recipe(folder, model, task="text-classification", **changes):
    settings = {"learningRate": 1e-3, "maxSteps": 5, "globalBatchSize": 6, "saveEverySteps": 2, "dropout": 0} | changes
    return recipe_for(folder, model, EXAMPLES[task](40), task, {"evalFraction": 0.2}, **settings)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("task", TASKS)
def test_it_trains_evaluates_and_resumes_as_a_cpu_does_with_one_sync_in_a_step(
    tmp_path, small, task, precision, monkeypatch, caplog
):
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
    assert last_step == (["an event in read"], 0 if precision == "fp32" else 2)
    assert weights_digest(tmp_path / "out") == weights_digest(tmp_path / "whole")
    assert distance(tmp_path / "whole", tmp_path / "cpu", small) < (1e-3 if precision == "fp32" else 0.1)
    assert result.metrics["loss"] == pytest.approx(on_cpu.metrics["loss"], rel=1e-2)


def test_the_export_predicts_on_the_gpu_what_was_evaluated(tmp_path, small):
    run_here(tmp_path, recipe(tmp_path, small))
    with stand_in_gpu.installed():
        stand_in_gpu.launches.clear()
        answers = list(Predictor(tmp_path / "out/model").for_file(str(tmp_path / "train.jsonl"), {}, None))
    assert "addmm" in stand_in_gpu.launches
    assert all(answers[row["id"]]["prediction"] == row["prediction"] for row in predictions(tmp_path / "out"))


@pytest.mark.parametrize("is_summing", [False, True])
def test_micro_batches_shrink_in_the_step_or_else_in_the_next_attempt(tmp_path, small, monkeypatch, is_summing):
    written, backward = recipe(tmp_path, small, precision="fp32"), TrainStep._backward
    run_here(tmp_path, written, "roomy")

    def cramped(self, share):
        loss = backward(self, share)  # so that there are gradients to forget
        if any(len(part) > 4 for part in share.micro_batches):
            self._is_reducing = is_summing
            raise torch.OutOfMemoryError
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
