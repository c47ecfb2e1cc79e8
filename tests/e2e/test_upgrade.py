"""A job that trains while its operator is upgraded, removed and installed again."""

import re

from jobs import reviews
from kube import (
    CHART,
    RELEASE,
    SYSTEM,
    Namespace,
    chart_with_short_name,
    check_operator_pods,
    helm,
    install_pods,
    short_names,
)
from waiting import eventually
from workbench import JOB_SECONDS

STEPS = 10
GATE = "/data/test/allowed"
# As sitecustomize.py, it lets step 7 begin once there is a file GATE-7. Quicker steps would not each be reported.
WAIT_AT_THE_GATE = f"""\
import itertools, os, time
if os.environ.get("TORCHELASTIC_RUN_ID"):
    from finetune_trainer.training import train_step as learner
    share_out, steps = learner.share_out, itertools.count(1)
    def when_allowed(*arguments):
        step = next(steps)
        while not os.path.exists("{GATE}-%d" % step):
            time.sleep(0.1)
        time.sleep(0.3)
        return share_out(*arguments)
    learner.share_out = when_allowed
"""


def test_a_job_trains_through_an_upgrade_an_uninstall_and_a_new_install(bench, tmp_path):
    system = Namespace(SYSTEM)

    def allow_steps(count):
        bench.run("touch", *(f"{GATE}-{step}" for step in range(1, count + 1)))

    def await_shown(step):
        eventually(lambda: bench.status().get("progress", {}).get("step") == step, JOB_SECONDS)

    def names(pods):
        return {pod["metadata"]["name"] for pod in pods}

    def containers():
        return [(pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["containerID"]) for pod in bench.pods(1)]

    training = {"maxSteps": STEPS, "logEverySteps": 1}
    env = [{"name": "PYTHONPATH", "value": "/data/test"}]
    job = bench.job(reviews(64), training=training, env=env, backoffLimit=0, terminationGracePeriodSeconds=1)
    bench.run("tee", "/data/test/sitecustomize.py", send=WAIT_AT_THE_GATE)
    allow_steps(3)
    bench.apply(job)
    await_shown(3)
    created, first_containers, first_operators = bench.get("ftj", "job"), containers(), names(system.pods())
    check_operator_pods()

    # The job's runtime changes too, so pods that were planned anew would differ.
    install_pods("upgrade", chart_with_short_name(tmp_path, "next"), "runtimes.torch-cpu.image=next:1")
    eventually(lambda: not first_operators & names(system.pods()))
    assert (short_names(), system.get("ftr", "torch-cpu")["spec"]["image"]) == (["ftj", "next"], "next:1")
    allow_steps(6)
    await_shown(6)
    check_operator_pods()

    helm("uninstall", RELEASE)
    try:
        eventually(lambda: not system.pods())
        allow_steps(9)
        eventually(lambda: f"step 9/{STEPS}" in bench.log(*bench.pods(1)), JOB_SECONDS)
        assert bench.status()["progress"]["step"] == 6
    finally:
        install_pods("install", CHART)
    await_shown(9)
    allow_steps(STEPS)

    status, found = bench.await_end(), bench.get("ftj", "job")
    assert (status["phase"], status["restarts"], len(status["attempts"])) == ("Complete", 0, 1)
    assert status["startTime"] == created["status"]["startTime"]
    assert (found["metadata"]["uid"], found["spec"]) == (created["metadata"]["uid"], created["spec"])
    assert containers() == first_containers
    logged = re.findall(rf"step (\d+)/{STEPS}", bench.log(*bench.pods(1)))
    assert logged == [str(step) for step in range(1, STEPS + 1)]
    assert "model.safetensors" in bench.run("ls", status["result"]["model"])
