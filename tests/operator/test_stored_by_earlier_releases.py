"""What earlier releases stored must still parse, and upgrading the operator must restart no job.

The fixtures were written by the code of those releases. Never regenerate them: a failure here means that the change
breaks running jobs. Fields that exclude each other are spread over several jobs.
"""

import json
from datetime import timedelta
from pathlib import Path

import pytest

from finetune_api import FineTuneJob
from finetune_api.messages import Assignment, Outcome, ProgressReport
from finetune_api.status import JobStatus
from finetune_api.validation import parse
from finetune_operator.planner.observation import Pod
from finetune_operator.planner.pod_spec import spec_digest
from finetune_operator.pods.naming import pod_name
from finetune_operator.policy.allow import Policy
from jobs import runtime
from simulation import Simulation

FIXTURES = Path(__file__).with_name("stored-by-0.3.0")
JOBS = {path.stem: json.loads(path.read_text()) for path in sorted(FIXTURES.glob("job-*.json"))}
STATES = [(name, state) for name in JOBS for state in ("restarting", "running", "finished") if state in JOBS[name]]


def document(name, state):
    return JOBS[name]["job"] | {"status": JOBS[name][state]}


def upgraded(name, state="running"):
    """The stored job with its running pods, an hour after an upgrade that also changed the runtimes' images."""
    runtimes = [runtime("cpu"), runtime("gang", default=False, gangScheduling="volcano")]
    sim = Simulation(runtimes, Policy(service_accounts=["trainer"]))
    sim.job, sim.has_service = parse(FineTuneJob, document(name, state)), True
    if state == "running":
        sim.pods = {pod["name"]: Pod(**pod, started=True) for pod in JOBS[name]["pods"]}
    sim.now = sim.status.start_time + timedelta(hours=1)
    return sim


def without_additions(status):
    conditions = [one for one in status.conditions if one.type not in ("Reconciling", "Stalled")]
    return status.replace(run=None, output=None, conditions=conditions).to_json()


def field_paths(value, prefix=""):
    for item in value if isinstance(value, list) else [value]:
        for name, inner in item.items() if isinstance(item, dict) else ():
            yield prefix + name
            yield from field_paths(inner, f"{prefix}{name}.")


def test_the_fixtures_set_every_field_of_their_release():
    covered = {path for name, state in STATES for path in field_paths(document(name, state))}
    assert [path for path in (FIXTURES / "fields.txt").read_text().split() if path not in covered] == []


@pytest.mark.parametrize(("name", "state"), STATES)
def test_a_stored_job_round_trips(name, state):
    stored = document(name, state)
    job = parse(FineTuneJob, stored)
    assert (job.as_written(), job.status.to_json()) == (stored, stored["status"])


@pytest.mark.parametrize("name", JOBS)
def test_the_spec_digest_and_the_pod_names_are_unchanged(name):
    job, pods = upgraded(name).job, JOBS[name]["pods"]
    assert spec_digest(job.spec) == JOBS[name]["running"]["attempts"][-1]["specDigest"]
    assert [pod_name(job, pod["attempt"], pod["node"]) for pod in pods] == [pod["name"] for pod in pods]


@pytest.mark.parametrize(("name", "state"), [pair for pair in STATES if pair[1] != "restarting"])
def test_an_upgrade_touches_no_pod_and_only_adds_to_the_status(name, state):
    sim = upgraded(name, state)
    decided = sim.plan()
    assert [*sim.actions(decided), *decided.stop, *decided.events] == []
    assert without_additions(decided.status) == JOBS[name][state]
    assert (decided.status.run, decided.status.output) == (sim.job.run, sim.job.spec.output)


@pytest.mark.parametrize("name", JOBS)
def test_a_stored_job_restarts_after_an_eviction_with_the_runtime_that_it_began_with(name):
    sim = upgraded(name)
    before = sim.status
    sim.change(0, disruption="evicted")
    sim.run()
    assert (sim.state, sim.status.restarts) == (("Running", "Training"), before.restarts + 1)
    assert sim.status.runtime == before.runtime


@pytest.mark.parametrize("name", ["progress-report", "outcome-success", "outcome-script-value", "outcome-failure"])
def test_a_message_of_an_old_trainer_round_trips(name):
    text = (FIXTURES / f"{name}.json").read_text()
    message = (ProgressReport if name == "progress-report" else Outcome).decode(text)
    assert json.loads(message.encode()) == json.loads(text)


@pytest.mark.parametrize(("name", "outcome"), [("classification", "success"), ("script", "script-value")])
def test_the_outcome_of_an_old_trainer_completes_its_job(name, outcome):
    sim = upgraded(f"job-{name}")
    sim.end(0, 0, (FIXTURES / f"outcome-{outcome}.json").read_text())
    sim.succeed(1)
    sim.settle()
    assert (sim.status.phase, sim.status.result.to_json()) == ("Complete", JOBS[f"job-{name}"]["finished"]["result"])


def test_the_failure_of_an_old_trainer_is_reported():
    sim = upgraded("job-command")
    sim.end(0, 1, (FIXTURES / "outcome-failure.json").read_text())
    sim.step()
    (attempt,) = sim.status.attempts
    assert (attempt.reason, attempt.message) == ("TrainerError", "On node-0, rank 0 raised KeyError: 'label'.")
    assert attempt.traceback.endswith("KeyError: 'label'")


@pytest.mark.parametrize("name", JOBS)
def test_a_new_pod_is_assigned_what_an_old_one_was(name):
    """So a trainer and an operator of different releases understand each other. `version` is unset, others new."""
    sim = upgraded(name)
    sim.change(0, disruption="evicted")
    environment = sim.run().manifests[sim.pod(0).name]["spec"]["containers"][0]["env"]
    (sent,) = (variable["value"] for variable in environment if variable["name"] == "FINETUNE_ASSIGNMENT")
    old = JOBS[name]["assignment"]
    added = dict.fromkeys(("env_digest", "env_names", "run", "pod", "provenance"))
    assert Assignment.model_validate_json(sent).replace(**added) == Assignment.model_validate_json(old).replace(
        version=None
    )
    assert (
        json.loads(sent).items() >= {key: value for key, value in json.loads(old).items() if key != "version"}.items()
    )


def test_a_finished_status_of_the_first_release_round_trips_and_starts_nothing():
    stored = json.loads(Path(__file__).with_name("status-of-0.1.0.json").read_text())
    sim = Simulation(activeDeadlineSeconds=60, output="/runs/squad")
    sim.job = sim.job.model_copy(update={"status": JobStatus.model_validate(stored)})
    sim.now = sim.status.start_time + timedelta(days=1)
    sim.settle()
    assert (without_additions(sim.status), sim.manifests) == (stored, {})


def test_a_running_status_of_the_first_release_restarts_nothing():
    """It has no `scheduledTime`, so the deadline must not count the day that has passed."""
    status = JobStatus.model_validate_json(Path(__file__).with_name("status-of-0.1.0.json").read_text())
    live = status.attempts[0].replace(end_time=None, reason=None, spec_digest="52651716090b")
    sim = Simulation(changes={"spec.recipe.data.train": "/data/train.jsonl"}, activeDeadlineSeconds=60).run()
    sim.job = sim.job.model_copy(
        update={"status": status.replace(phase="Running", completion_time=None, attempts=[live])}
    )
    sim.now = status.start_time + timedelta(days=1)
    assert (sim.settle().delete, sim.status.phase, len(sim.status.attempts)) == ([], "Running", 1)
