"""The health checks and actions, run by Argo CD's own command line, and the examples."""

import os
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
import yaml

import argocd
from finetune_api.status import Progress
from finetune_client.job_input import bundled_runtimes
from finetune_operator.planner.observation import Report
from jobs import DATA_VOLUME, ODD_TEXT, ROOT, runtime
from simulation import Simulation

pytestmark = pytest.mark.integration


def stored(simulation):
    job = simulation.job
    written = job.as_written() | {"status": job.status.to_json()}
    return written | {"metadata": written["metadata"] | {"generation": job.metadata.generation}}


@pytest.mark.parametrize(
    ("step", "total", "seconds", "message"),
    [
        (120, 626, 59, "Step 120 of 626, about 59 s left."),
        (120, 626, 269, "Step 120 of 626, about 4 min left."),
        (120, 626, 3590, "Step 120 of 626, about 1 h 0 min left."),
        (1, 10**9, 100_000, "Step 1 of 1000000000, about 27 h 47 min left."),
        (626, 626, 0, "Step 626 of 626."),
        (0, 0, None, "Step 0."),
        (7, 5, None, "Step 7."),
    ],
)
def test_a_running_job_shows_its_step_and_the_time_left(step, total, seconds, message):
    simulation = Simulation().run()
    progress = Progress(step=step, total_steps=total, epoch=0, eta_seconds=seconds)
    simulation.report = Report(simulation.pod(0).name, progress)
    simulation.settle()
    assert argocd.health(stored(simulation)) == ("Progressing", message)


@pytest.mark.parametrize("zone", ["UTC0", "EAST-9", "WEST8"])
@pytest.mark.parametrize(("minutes", "expected"), [(0, "Progressing"), (11, "Degraded")])
def test_a_refusal_is_given_time_to_pass(monkeypatch, zone, minutes, expected):
    monkeypatch.setenv("TZ", zone)
    simulation = Simulation()
    simulation.now, simulation.refusal = datetime.now(UTC) - timedelta(minutes=minutes), "exceeded quota"
    simulation.settle()
    status, message = argocd.health(stored(simulation))
    assert (status, message.partition(".")[0]) == (expected, "PodRefused: exceeded quota")


@pytest.mark.parametrize(
    ("has_kueue", "expected"), [(True, ("Progressing", "Queued")), (False, ("Degraded", "QueueUnavailable"))]
)
def test_a_queue_is_waited_for_only_if_kueue_is_there(has_kueue, expected):
    simulation = Simulation(queue="team")
    simulation.has_kueue = has_kueue
    simulation.settle()
    status, message = argocd.health(stored(simulation))
    assert (status, message.partition(":")[0]) == expected


def test_an_edit_that_was_not_applied_is_degraded_though_the_job_trains():
    simulation = Simulation().run()
    simulation.edit(runtime="absent")
    simulation.settle()
    status, message = argocd.health(stored(simulation))
    assert (simulation.status.phase, status, message.partition(":")[0]) == ("Running", "Degraded", "ChangeNotApplied")


@pytest.mark.parametrize(("succeeded", "expected"), [([0], "Degraded"), ([0, 1], "Healthy")])
def test_a_deleted_hook_is_not_waited_for(succeeded, expected):
    simulation = Simulation().run()
    for node in succeeded:
        simulation.succeed(node)
    simulation.settle()
    job = stored(simulation)
    job["metadata"] |= {"deletionTimestamp": "2026-01-01T00:00:00Z", "generation": 2}
    job["metadata"]["finalizers"] = ["argocd.argoproj.io/hook-finalizer"]
    assert argocd.health(job).status == expected


def test_an_action_changes_one_field_and_keeps_odd_values():
    changes = {"spec.recipe.training": {"learningRate": 2e-5, "seed": 2**32 - 1}}
    volumes = [DATA_VOLUME | {"parallelstore": {}}]
    job = stored(Simulation(changes=changes, volumes=volumes, env=[{"name": "A", "value": ODD_TEXT}]).run())
    assert (argocd.offered_actions(job), argocd.changed_by("suspend", job)) == (["suspend"], ["> suspend: true"])
    job["spec"]["suspend"] = True
    assert (argocd.offered_actions(job), argocd.changed_by("resume", job)) == (["resume"], ["< suspend: true"])


def test_the_success_of_the_old_run_does_not_pass_for_that_of_an_edit():
    simulation = Simulation(nodes=1).run()
    simulation.succeed(0)
    simulation.settle()
    assert (argocd.health(stored(simulation)).status, argocd.offered_actions(stored(simulation))) == ("Healthy", [])
    simulation.edit(runId="2")
    assert argocd.health(stored(simulation)) == (
        "Progressing",
        "The operator has not seen this version of the job yet.",
    )


def test_a_runtime_says_what_it_is_for():
    cpu = next(found for found in bundled_runtimes() if found.metadata.name == "torch-cpu")
    other = runtime(default=False, accelerator="amd.com/gpu")
    assert [argocd.health(found.as_written()) for found in (cpu, other)] == [
        ("Healthy", f"The default runtime for the CPU, with the image {cpu.spec.image}."),
        ("Healthy", "A runtime for amd.com/gpu, with the image custom:1."),
    ]


@pytest.mark.parametrize("namespace", [{}, {"namespace": "argocd"}], ids=["nowhere", "namespaced"])
def test_the_component_adds_to_argocd_cm_and_keeps_the_rest(tmp_path, namespace):
    metadata = {"name": "argocd-cm", "labels": {"app.kubernetes.io/part-of": "argocd"}} | namespace
    existing = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"admin.enabled": "false"}}
    kustomization = {"resources": ["install.yaml"], "components": [os.path.relpath(argocd.COMPONENT, tmp_path)]}
    (tmp_path / "install.yaml").write_text(yaml.safe_dump(existing))
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    built = yaml.safe_load(subprocess.check_output(["kubectl", "kustomize", tmp_path]))
    assert built == existing | {"data": existing["data"] | argocd.SETTINGS}


def test_the_applications_point_at_a_chart_and_a_kustomization():
    for name, file in (("operator", "Chart.yaml"), ("training", "kustomization.yaml")):
        source = yaml.safe_load((argocd.EXAMPLES / f"{name}.yaml").read_text())["spec"]["source"]
        assert (ROOT / source["path"] / file).is_file()
