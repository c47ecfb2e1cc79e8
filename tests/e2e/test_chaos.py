"""Jobs train while faults strike. `make chaos` runs many, and CI one of each kind that no other test has."""

import collections
import json
import os
import random
import time
from typing import NamedTuple

import pytest
from safetensors.numpy import load_file

import faults
import injected_faults
from jobs import reviews
from waiting import eventually
from workbench import JOB_SECONDS

pytestmark = pytest.mark.throwaway

FAULTS_IN_A_JOB = 10
ROWS, BATCH, STEPS = 500, 32, 160
BRAKE = "/data/test/brake"  # while it exists steps are slow, so that a job outlasts its faults on any machine


class Strike(NamedTuple):
    fault: object
    node: int
    during_restart: object = None
    """A second fault, which strikes as the restart begins."""

    @property
    def faults(self):
        return list(filter(None, (self.fault, self.during_restart)))


def planned_jobs(chance):
    """The strikes for each job of a fixed size, and for each elastic one."""
    if "CHAOS_FAULTS" not in os.environ:
        fixed = [faults.freeze_rank, faults.kill_api_server_and_pod, faults.kill_operator_and_pod, faults.stop_node]
        elastic = [Strike(faults.delete_pod_without_grace, 0), Strike(faults.kill_rank, 1, faults.delete_pod)]
        return [[Strike(fault, number % 2) for number, fault in enumerate(fixed)]], [elastic]
    # Every kind comes once for each kind of job, and then again but for the dead node, which takes over a minute.
    quick, count, kinds = [f for f in faults.FAULTS if f is not faults.stop_node], int(os.environ["CHAOS_FAULTS"]), []
    for left in (count - count // 2, count // 2):
        strikes = []
        while left:
            fault = [*faults.FAULTS][len(strikes)] if len(strikes) < len(faults.FAULTS) else chance.choice(quick)
            second = chance.choice(faults.DURING_A_RESTART) if left > 1 and chance.random() < 0.25 else None
            strikes.append(Strike(fault, chance.randrange(2), second))
            left -= len(strikes[-1].faults)
        chance.shuffle(strikes)
        kinds.append([strikes[first : first + FAULTS_IN_A_JOB] for first in range(0, len(strikes), FAULTS_IN_A_JOB)])
    return kinds


def apply_job(bench, *, is_elastic):
    bench.run("mkdir", "-p", "/data/test/rows", "--mode=777")
    hooks = injected_faults.slow_steps_while(BRAKE) + injected_faults.rows_noted_in("/data/test/rows")
    bench.run("tee", BRAKE, "/data/test/sitecustomize.py", send=hooks)
    training = {"maxSteps": STEPS, "globalBatchSize": BATCH, "saveEverySteps": 5, "learningRate": 1e-4}
    training |= {"dropout": 0 if is_elastic else 0.1, "precision": "fp32"}
    spec = {"nodes": 2, "stallTimeoutSeconds": 20, "backoffLimit": 2 * FAULTS_IN_A_JOB, "podRetentionSeconds": 0}
    spec |= {"env": [{"name": "PYTHONPATH", "value": "/data/test"}]} | ({"minNodes": 1} if is_elastic else {})
    resources = {"limits": {"cpu": 1}, "requests": {"cpu": "100m"}}
    bench.apply(bench.job(reviews(ROWS), training=training, resources=resources, **spec))


class History:
    """Keeps every attempt, since the status has only the latest five."""

    def __init__(self, bench):
        self._bench, self.attempts = bench, {}

    def wait(self, holds):
        def look():
            status = self._bench.status()
            self.attempts |= {attempt["number"]: attempt for attempt in status.get("attempts", [])}
            return self.attempts and holds(status, status["attempts"][-1]) and status

        return eventually(look, 2 * JOB_SECONDS)

    def await_full_size(self, after):
        """Returns the number of an attempt that has gone further than any before it."""

        def trains(status, latest):
            assert "completionTime" not in status, status
            progress, is_live = status.get("progress", {}), latest["number"] > after and "endTime" not in latest
            has_advanced = progress.get("step", 0) > progress.get("resumedFromStep", 0) and "setbacks" not in status
            return is_live and latest["nodes"] == 2 and status["phase"] == "Running" and has_advanced

        return self.wait(trains)["attempts"][-1]["number"]


def strike(bench, history, number, planned, chance):
    before = bench.nodes()
    time.sleep(chance.uniform(0, 1))
    planned.fault(bench, before[planned.node])
    history.wait(lambda *_: "endTime" in history.attempts[number])
    ended, (reason, words) = history.attempts[number], faults.FAULTS[planned.fault]
    print(f"{planned.fault.__name__} on node-{planned.node}: {ended['reason']}: {ended['message']}", flush=True)
    assert (ended["reason"], words in ended["message"]) == (reason, True)
    if planned.during_restart:
        time.sleep(chance.uniform(0, 1))
        pods = eventually(lambda: bench.get("pods", "--selector=finetune.dev/job")["items"], JOB_SECONDS)
        planned.during_restart(bench, victim := chance.choice(pods))
        print(f"  then {planned.during_restart.__name__} on {victim['metadata']['name']}", flush=True)
        time.sleep(3)  # so that the status has heard of it
    next_number = history.await_full_size(number)
    if not planned.during_restart and planned.fault not in (faults.suspend, faults.reboot_node, faults.stop_node):
        kept = {pod["metadata"]["uid"] for pod in before} & {pod["metadata"]["uid"] for pod in bench.nodes()}
        assert len(kept) == (2 if planned.fault in (faults.kill_rank, faults.freeze_rank) else 1)
    return next_number


def finish(bench, history, folder):
    """Returns the status, the weights and the rows of each step."""
    # The pod with the files may be on a node that is only now coming back.
    eventually(lambda: bench.kubectl("exec", "files", "--", "rm", "-f", BRAKE, check=False).returncode == 0, 120)
    status = history.wait(lambda status, _: "completionTime" in status)
    assert status["phase"] == "Complete"
    eventually(lambda: not bench.get("pods,services", "--selector=finetune.dev/job")["items"], 120)
    bench.kubectl("cp", "files:/data/test/out/model/model.safetensors", folder / "model.safetensors")
    rows = collections.defaultdict(lambda: collections.defaultdict(list))
    for attempt, step, own in map(json.loads, bench.run("sh", "-c", "cat /data/test/rows/*").splitlines()):
        rows[step][attempt] += own
    bench.clear()
    # A step that a later attempt repeats has left nothing in the weights.
    return status, load_file(folder / "model.safetensors"), [rows[step][max(rows[step])] for step in range(STEPS)]


@pytest.mark.parametrize("is_elastic", [False, True], ids=["fixed", "elastic"])
def test_jobs_end_with_the_weights_of_an_undisturbed_run(bench, is_elastic, tmp_path):
    chance = random.Random(int(os.environ.get("CHAOS_SEED", "0")))
    apply_job(bench, is_elastic=is_elastic)
    _, undisturbed, _ = finish(bench, History(bench), tmp_path)

    for strikes in planned_jobs(chance)[is_elastic]:
        apply_job(bench, is_elastic=is_elastic)
        number = (history := History(bench)).await_full_size(0)
        for planned in strikes:
            number = strike(bench, history, number, planned, chance)
        status, weights, rows = finish(bench, history, tmp_path)

        # Softmax cancels the key's bias, so its gradient is rounding noise, which AdamW scales up to full steps.
        names = [name for name in weights if not (is_elastic and name.endswith("key.bias"))]
        difference = max(float(abs(weights[name] - undisturbed[name]).max()) for name in names)
        sizes = "".join(str(attempt["nodes"]) for attempt in history.attempts.values())
        print(f"Sizes {sizes}, {status['lostSeconds']} s lost, weights differ by {difference:.1e}", flush=True)
        assert difference <= (5e-5 if is_elastic else 0)
        assert ("1" in sizes) == is_elastic
        steps = -(-ROWS // BATCH)
        for first in range(0, STEPS, steps):
            assert sorted(row for step in rows[first : first + steps] for row in step) == list(range(ROWS))
        # A fault during a restart may find nothing to strike, or be hidden by the first.
        certain = sum(planned.fault in faults.CHARGED for planned in strikes)
        possible = sum(planned.during_restart in faults.CHARGED for planned in strikes)
        assert certain <= status["failures"] <= certain + possible
