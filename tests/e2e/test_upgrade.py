"""A job that trains with the previous release, while its operator is upgraded, removed and installed again."""

import re

import pytest

from jobs import ROOT, reviews
from kube import (
    CHART,
    RELEASE,
    SYSTEM,
    Namespace,
    check_operator_pods,
    helm,
    install_pods,
)
from waiting import eventually
from workbench import JOB_SECONDS

pytestmark = pytest.mark.throwaway

# hack/build-images.sh unpacks it from git, and builds its operator image.
PREVIOUS = ROOT / ".work/images/previous"
STEPS = 10
GATE = "/data/test/allowed"
# As sitecustomize.py, it lets step 7 begin once there is a file GATE-7. Quicker steps would not each be reported.
WAIT_AT_THE_GATE = f"""\
import itertools, os, time
if os.environ.get("TORCHELASTIC_RUN_ID"):
    from finetune_trainer.training import learner
    share_out, steps = learner.share_out, itertools.count(1)
    def when_allowed(*arguments):
        step = next(steps)
        while not os.path.exists("{GATE}-%d" % step):
            time.sleep(0.1)
        time.sleep(0.3)
        return share_out(*arguments)
    learner.share_out = when_allowed
"""


def test_a_job_trains_through_an_upgrade_an_uninstall_and_a_new_install(bench):
    system = Namespace(SYSTEM)

    def allow_steps(count):
        bench.run("touch", *(f"{GATE}-{step}" for step in range(1, count + 1)))

    def await_shown(step):
        eventually(lambda: bench.status().get("progress", {}).get("step") == step, JOB_SECONDS)

    def names(pods):
        return {pod["metadata"]["name"] for pod in pods}

    def knows_if_output_exists():
        return "ifOutputExists" in str(system.get("crd", "finetunejobs.finetune.dev")["spec"])

    def containers():
        return [(pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["containerID"]) for pod in bench.pods(1)]

    training = {"maxSteps": STEPS, "logEverySteps": 1}
    env = [{"name": "PYTHONPATH", "value": "/data/test:/data/test/crds:/data/test/trainer-image"}]
    job = bench.job(reviews(64), training=training, env=env, backoffLimit=0, terminationGracePeriodSeconds=1)
    bench.run("tee", "/data/test/sitecustomize.py", send=WAIT_AT_THE_GATE)
    for folder in ("crds", "trainer-image"):
        bench.kubectl("cp", PREVIOUS / folder, f"files:/data/test/{folder}")
    current, image = names(system.pods()), system.get("ftr", "torch-cpu")["spec"]["image"]
    install_pods("upgrade", PREVIOUS / CHART.relative_to(ROOT), f"runtimes.torch-cpu.image={image}")
    eventually(lambda: not current & names(system.pods()))
    assert not knows_if_output_exists()
    allow_steps(3)
    bench.apply(job)
    await_shown(3)
    created, first_containers, first_operators = bench.get("ftj", "job"), containers(), names(system.pods())
    assert {pod["spec"]["containers"][0]["image"] for pod in system.pods()} == {"finetune-operator:0.3.0"}
    check_operator_pods()

    # The job's runtime changes too, so pods that were planned anew would differ.
    install_pods("upgrade", CHART, "runtimes.torch-cpu.image=next:1")
    eventually(lambda: not first_operators & names(system.pods()))
    assert (knows_if_output_exists(), system.get("ftr", "torch-cpu")["spec"]["image"]) == (True, "next:1")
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
