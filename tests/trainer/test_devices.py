"""What a job says and does about GPUs, as far as that needs none."""

import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch

from equivalence import same_rows
from finetune_api.names import APPLE_GPU, GRACE_SECONDS_VARIABLE
from finetune_client.backends.local.devices import with_gpus
from finetune_client.backends.local.placement import adapt
from finetune_client.job_input import JobFile, bundled_runtimes
from finetune_operator.planning import resolve_pod_spec
from finetune_trainer.models.loading import load_model
from finetune_trainer.models.source import ModelLocation, open_source
from finetune_trainer.runtime.devices import best_device, diagnose, open_device
from finetune_trainer.runtime.distributed import World
from finetune_trainer.runtime.errors import DeviceFailed, InvalidInput, explain
from finetune_trainer.script.failures import parse_failure
from finetune_trainer.tasks import task_type
from finetune_trainer.training.optimizer import PlainAdamW
from finetune_trainer.training.train_step import about_batch_size
from jobs import job

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.mark.parametrize(
    ("error", "cuda", "generation", "reason", "advice"),
    [
        (
            "The NVIDIA driver on your system is too old (found version 12020).",
            "13.0",
            None,
            "InvalidInput",
            r"535.*580 or later.*cuda12",
        ),
        (NO_KERNEL, "13.0", 7, "InvalidInput", "torch-cuda12,"),
        (NO_KERNEL, "12.6", 10, "InvalidInput", "torch-cuda,"),
        (
            "CUDA error: uncorrectable ECC error encountered\nSearch for",
            "13.0",
            9,
            "TrainerError",
            "ECC error encountered$",
        ),
    ],
)
def test_a_wrong_image_is_final_and_a_broken_gpu_is_retried(error, cuda, generation, reason, advice):
    with pytest.raises(Exception, match=advice) as raised:
        raise diagnose(error, cuda, "535.183.01", generation)
    assert explain(raised.value, "rank 0")[0] == reason


def test_a_driver_that_is_half_upgraded_on_one_node_is_retried():
    error = "Error 803: system has unsupported display driver / cuda driver combination"
    assert isinstance(diagnose(error, "13.0", "580.65.06", None), DeviceFailed)


def test_the_cpu_stands_in_for_a_workstations_gpu_that_torch_has_no_kernels_for(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError(NO_KERNEL)))
    assert best_device().type == "cpu"
    assert NO_KERNEL in caplog.text


def test_a_batch_reaches_a_device_that_is_not_nvidias():
    batch = same_rows(2, "meta")
    assert {tensor.device.type for tensor in (batch.mask, *batch.inputs().values())} == {"meta"}


def test_a_gpu_that_is_missing_from_a_pod_is_retried(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 7)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    with pytest.raises(DeviceFailed, match=r"needs 8 .* finds 7"):
        open_device("nvidia.com/gpu")
    monkeypatch.setenv(GRACE_SECONDS_VARIABLE, "1")
    with pytest.raises(InvalidInput, match="finds 7"):
        open_device("nvidia.com/gpu")


def test_an_error_of_nccl_comes_with_its_own_cause():
    text = "NCCL error in: utils.cpp:77, unhandled system error\nncclSystemError.\nLast error:\nibv_reg_mr failed"
    printed = f'Traceback (most recent call last):\n  File "a.py", line 1\ntorch.distributed.DistBackendError: {text}\n'
    for message in (explain(RuntimeError(text), "rank 0")[1], parse_failure("rank 0", 1, printed).message):
        assert "unhandled system error NCCL says: ibv_reg_mr failed" in message


@pytest.mark.parametrize(
    ("batch", "tokens", "size", "device", "warns"),
    [
        (32, 170, 8, "cuda", True),
        (256, 170, 8, "cuda", False),
        (32, 2048, 8, "cuda", False),
        (8, 9, 1, "cuda", False),
        (32, 9, 8, "cpu", False),
    ],
)
def test_a_batch_that_leaves_gpus_idle_gets_a_warning(batch, tokens, size, device, warns):
    found = about_batch_size(batch, tokens, World(0, size, torch.device(device)))
    assert bool(found) == warns
    assert not warns or not about_batch_size(
        int(found.message.split()[-1][:-1]), tokens, World(0, size, torch.device(device))
    )


@pytest.mark.parametrize(
    ("accelerator", "count", "nodes", "placed"),
    [("nvidia.com/gpu", 4, 2, (2, 2)), ("nvidia.com/gpu", 1, 3, (1, 1)), (APPLE_GPU, 1, 2, (1, 1))],
)
def test_device_auto_shares_out_the_machines_gpus_and_keeps_the_run(accelerator, count, nodes, placed):
    file = with_gpus(JobFile("job", written := job(nodes=nodes), bundled_runtimes()), accelerator, count)
    local = adapt(file, {})
    assert (local.job.spec.nodes, resolve_pod_spec(local.job.spec, file.runtimes, None, None).processes) == placed
    assert (local.accelerator, local.run, local.notes) == (accelerator, written.run, [])


def test_the_optimizer_for_apples_gpus_clips_and_skips_an_overflow():
    optimizer = PlainAdamW([{"params": [weight := torch.nn.Parameter(torch.zeros(2))], "lr": 0.5, "weight_decay": 0}])
    for gradient in ([torch.inf, 0.0], [3.0, -4.0]):
        weight.grad = torch.tensor(gradient)
        norm = optimizer.clip(1)
        optimizer.step()
    assert [float(norm), *weight.grad.tolist(), *weight.tolist()] == pytest.approx([5, 0.6, -0.8, -0.5, 0.5], rel=1e-4)


def test_no_kernel_is_fetched_from_the_hub(small):
    source = open_source(ModelLocation(small))
    settings = {"maxLength": 32, "docStride": 8, "mayAbstain": False}
    assert not load_model(
        source, task_type("question-answering").from_settings(settings, source.tokenizer)
    ).model.use_kernels


WATCHED_RANKS = """
import multiprocessing, os, sys, time, torch, torch.distributed as dist
from finetune_trainer.runtime.distributed import World, watching_peers

def run(rank, port, dies):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=3)
    world = World(rank, 3, torch.device("cpu"), on_cpu=dist.new_group())
    with watching_peers(world, lambda error: os._exit(7)):
        assert world.gather(rank) == [0, 1, 2]
        world.barrier()
        if dies and rank == 1:
            os._exit(9)
        if dies and rank == 2:
            time.sleep(1.5)
            print("saved", flush=True)
        with world.waiting():
            time.sleep(60 * dies)  # as in a collective of NCCL's
    os._exit(0)

for port, dies in zip(sys.argv[1:], (False, True)):
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank, port, dies)) for rank in range(3)]
    [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    print([rank.exitcode for rank in ranks], flush=True)
"""


def test_ranks_that_wait_for_a_dead_peer_end_and_one_that_works_finishes_first(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [str(listener.getsockname()[1]) for listener in (first, second)]
    printed = subprocess.check_output([sys.executable, "-c", WATCHED_RANKS, *ports], text=True)
    assert printed.splitlines()[-3:] == ["[0, 0, 0]", "saved", "[7, 9, 7]"]
