import pytest

from jobs import runtime, trainer
from simulation import Simulation


def gpus(count, name="nvidia.com/gpu"):
    return {"limits": {name: count}}


@pytest.mark.parametrize(
    ("options", "name", "device", "count", "processes"),
    [
        ({}, "torch-cpu", "cpu", 1, 1),
        ({"resources": {"limits": {"cpu": "2500m"}}}, "torch-cpu", "cpu", 3, 1),
        ({"resources": gpus(0)}, "torch-cpu", "cpu", 1, 1),
        ({"resources": gpus(1, "rdma/hca")}, "torch-cpu", "cpu", 1, 1),
        ({"resources": gpus("4")}, "torch-cuda", "nvidia.com/gpu", 4, 4),
        ({"resources": gpus(4), "processesPerNode": 2}, "torch-cuda", "nvidia.com/gpu", 4, 2),
        ({"podTemplate": trainer(resources=gpus(2))}, "torch-cuda", "nvidia.com/gpu", 2, 2),
        ({"runtime": "torch-cuda"}, "torch-cuda", "nvidia.com/gpu", 1, 1),
    ],
)
def test_the_runtime_and_the_processes_follow_the_resources(options, name, device, count, processes):
    sim = Simulation(**options).run()
    node = sim.status.nodes[0]
    assert (sim.status.runtime.name, node.device, node.device_count) == (name, device, count)
    environment = sim.manifests[node.pod]["spec"]["containers"][0]["env"]
    assert {"name": "PET_NPROC_PER_NODE", "value": str(processes)} in environment


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"runtime": "nope"},
            "there is no FineTuneRuntime nope (known: deepspeed, mlx, mpi, torch-cpu, torch-cuda, torch-cuda12)",
        ),
        ({"runtimes": []}, "No FineTuneRuntime is the default for the CPU"),
        ({"runtimes": [runtime("a"), runtime("b")]}, "a and b are each the default"),
        ({"runtime": "torch-cpu", "resources": gpus(1)}, "torch-cpu trains on the CPU"),
        ({"resources": gpus(1, "amd.com/gpu")}, "the default for amd.com/gpu"),
        ({"resources": gpus(1, "gpu")}, "the default for gpu"),
        ({"resources": gpus(1, "nvidia.com/mig-1g.5gb")}, "the default for nvidia.com/mig-1g.5gb"),
        ({"resources": {"limits": {"amd.com/gpu": 1, "nvidia.com/gpu": 1}}}, "it can use one kind"),
        ({"resources": gpus(1), "processesPerNode": 2}, "processesPerNode is 2, but a node has 1"),
        ({"runtime": "torch-cuda", "resources": gpus(0)}, "needs nvidia.com/gpu"),
    ],
)
def test_a_job_waits_for_a_runtime_that_fits(options, words):
    sim = Simulation(**options)
    sim.settle()
    assert (sim.status.phase, sim.manifests) == ("Pending", {})
    assert words in sim.status.cause.message


def test_the_job_starts_once_its_runtime_exists():
    sim = Simulation(runtimes=[])
    sim.settle()
    sim.runtimes = [runtime()]
    assert (sim.run().status.phase, sim.status.restarts) == ("Running", 0)


@pytest.mark.parametrize("later", [[], [runtime(image="edited:2")]], ids=["deleted", "edited"])
def test_a_run_keeps_the_runtime_that_it_began_with(later):
    sim = Simulation(runtimes=[runtime()]).run()
    sim.runtimes = later
    sim.settle()
    assert sim.status.restarts == 0
    sim.fail(0, "TrainerError")
    sim.run()
    assert sim.manifests[sim.pod(0).name]["spec"]["containers"][0]["image"] == "custom:1"


def test_mending_a_runtime_reaches_a_job_that_has_not_started():
    sim = Simulation(runtimes=[runtime()])
    sim.settle()
    sim.runtimes = [runtime(image="mended:2")]
    sim.run()
    assert sim.manifests[sim.pod(0).name]["spec"]["containers"][0]["image"] == "mended:2"
    assert (sim.status.attempts[0].reason, sim.status.failures) == ("RuntimeChanged", 0)
