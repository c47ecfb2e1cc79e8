"""Jobs train while faults strike. `make chaos` runs many, and CI one of each kind that no other test has."""

import os
import random
import time

import pytest

import faults
import injected_faults
from jobs import reviews
from waiting import eventually

pytestmark = pytest.mark.throwaway

FAULTS_IN_A_JOB = 10
STEPS_FOR_A_FAULT = 12
BRAKE = "/data/test/brake"  # while it exists steps are slow, so that a job outlasts its faults on any machine
SHORT = [faults.freeze_rank, faults.kill_api_server_and_pod, faults.kill_operator_and_pod, faults.stop_node]


def draw_faults(chance):
    if "CHAOS_FAULTS" not in os.environ:
        return SHORT
    # Every kind comes once, and then again but for the dead node, which takes Kubernetes over a minute to notice.
    quick = [fault for fault in faults.FAULTS if fault is not faults.stop_node]
    count = int(os.environ["CHAOS_FAULTS"])
    drawn = [*faults.FAULTS, *chance.choices(quick, k=count)][:count]
    return chance.sample(drawn, count)


def apply_job(bench, steps):
    bench.run("mkdir", "-p", "/data/test")
    bench.run("tee", BRAKE, "/data/test/sitecustomize.py", send=injected_faults.slow_steps_while(BRAKE))
    training = {"maxSteps": steps, "saveEverySteps": 5, "learningRate": 3e-4, "dropout": 0.1}
    spec = {"nodes": 2, "stallTimeoutSeconds": 20, "backoffLimit": FAULTS_IN_A_JOB, "podRetentionSeconds": 0}
    spec["env"] = [{"name": "PYTHONPATH", "value": "/data/test"}]
    bench.apply(
        bench.job(
            reviews(500), training=training, resources={"limits": {"cpu": 1}, "requests": {"cpu": "100m"}}, **spec
        )
    )


def finish(bench):
    # The pod with the files may be on a node that is only now coming back.
    eventually(lambda: bench.kubectl("exec", "files", "--", "rm", "-f", BRAKE, check=False).returncode == 0, 120)
    status = bench.await_end()
    assert status["phase"] == "Complete"
    eventually(lambda: not bench.get("pods,services", "--selector=finetune.dev/job")["items"], 120)
    digest = bench.run("sha256sum", "/data/test/out/model/model.safetensors")
    bench.clear()
    return status, digest


def test_jobs_end_with_the_weights_of_an_undisturbed_run(bench):
    chance = random.Random(int(os.environ.get("CHAOS_SEED", "0")))
    planned = draw_faults(chance)
    steps = STEPS_FOR_A_FAULT * (min(len(planned), FAULTS_IN_A_JOB) + 1)
    apply_job(bench, steps)
    _, undisturbed = finish(bench)

    for first in range(0, len(planned), FAULTS_IN_A_JOB):
        struck = planned[first : first + FAULTS_IN_A_JOB]
        apply_job(bench, steps)
        for number, fault in enumerate(struck, 1):
            bench.await_training(number)
            time.sleep(chance.uniform(0, 1))
            fault(bench, chance.choice(bench.pods(number)))
            ended = bench.await_attempt_end(number)
            print(f"{first + number:3} {fault.__name__}: {ended['reason']}: {ended['message']}", flush=True)
            reason, words = faults.FAULTS[fault]
            assert (ended["reason"], words in ended["message"]) == (reason, True)
        status, digest = finish(bench)
        charged = sum(fault in (faults.kill_rank, faults.freeze_rank) for fault in struck)
        assert (status["restarts"], status["failures"], digest) == (len(struck), charged, undisturbed)
