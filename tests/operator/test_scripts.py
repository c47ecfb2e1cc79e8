"""How the planner treats a user's own code."""

from datetime import UTC, datetime

import pytest

from finetune_api.status import Progress
from finetune_operator.planner.observation import Report
from finetune_operator.pods.template import trainer_of
from jobs import runtime, script, trainer
from simulation import Simulation

BARE = [runtime(launcher="none")]
LATER = datetime(2100, 1, 1, tzinfo=UTC)


def trainer_in(simulation):
    return trainer_of(simulation.manifests[simulation.pod(0).name])


def test_the_largest_script_fits_the_variables_of_linux():
    simulation = Simulation(changes=script(source="🙂" * 100_000, args=["\x01" * 4096] * 64)).run()
    assert max(len(variable["value"].encode()) for variable in trainer_in(simulation)["env"]) < 2**17 - 100


def test_an_image_without_the_launcher_runs_the_command_and_needs_no_result():
    simulation = Simulation(BARE, changes=script(command=["run", "$(HOME)"], args=["$$"], workingDir="/app")).run()
    container = trainer_in(simulation)
    assert (container["command"], container["workingDir"]) == (["run", "$$(HOME)", "$$$$"], "/app")
    for node in range(2):
        simulation.end(node, 0)
    simulation.settle()
    assert simulation.state == ("Complete", "Succeeded")


@pytest.mark.parametrize(
    ("launcher", "changes", "field"),
    [
        ("plain", {}, "recipe"),
        ("none", script(source="pass"), "script.source"),
        ("none", script(command=["a"], project={"digest": "0" * 64, "parts": 1}), "script.project"),
        ("none", script(command=["a"], packages=["b"]), "script.packages"),
        ("none", script(command=["a"]) | {"spec.tracking.tensorboard": True}, "tracking"),
    ],
)
def test_what_a_launcher_cannot_do_is_refused(launcher, changes, field):
    simulation = Simulation([runtime(launcher=launcher)], changes=changes)
    simulation.settle()
    assert (simulation.state, simulation.pods) == (("Pending", "RuntimeUnusable"), {})
    assert f"does not support spec.{field}." in simulation.status.cause.message


def test_secrets_add_to_the_runtimes_own():
    own, secret = {"configMapRef": {"name": "proxy"}}, {"secretRef": {"name": "bucket"}}
    simulation = Simulation([runtime(podTemplate=trainer(envFrom=[own]))], secrets=["bucket"], output="s3://a/b").run()
    assert trainer_in(simulation)["envFrom"] == [own, secret, secret | {"prefix": "FINETUNE_SECRET_1_"}]


def test_the_pod_is_told_of_every_secret_that_it_has():
    source = {"valueFrom": {"secretKeyRef": {"name": "login", "key": "a"}}}
    template = trainer(volumeMounts=[{"name": "keys", "mountPath": "/keys"}])
    template["spec"]["volumes"] = [{"name": "keys", "secret": {"secretName": "keys"}}]
    variables = trainer_in(Simulation(env=[{"name": "A"} | source], podTemplate=template).run())["env"]
    assert {"name": "FINETUNE_SECRET_A"} | source in variables
    assert {"name": "FINETUNE_MOUNTED_SECRETS", "value": '["/keys"]'} in variables


def test_a_restart_says_how_many_steps_a_script_without_checkpoints_loses():
    simulation = Simulation(changes=script(source="pass")).run()
    simulation.report = Report(simulation.pod(0).name, Progress(step=7, total_steps=9, epoch=0))
    simulation.change(1, disruption="It was evicted.")
    simulation.step()
    assert simulation.status.cause.message.endswith("unless it saves one, its 7 steps are lost.")


def test_a_node_that_ends_while_the_other_needs_it_is_named_at_once():
    simulation = Simulation(changes=script(source="pass"), backoffLimit=0).run()
    simulation.end(1, 0)
    simulation.fail(0, "PeerLost")
    simulation.step()
    assert simulation.status.cause.message.startswith("node-1 exited with code 0 while others still needed it.")


def test_progress_with_no_total_and_a_last_failure_with_its_traceback():
    simulation = Simulation(changes=script(source="pass"), backoffLimit=0).run()
    simulation.report = Report(simulation.pod(0).name, Progress(step=7, total_steps=0, epoch=0))
    simulation.fail(1, "TrainerError", traceback="Traceback")
    simulation.settle()
    assert (simulation.status.progress.summary, simulation.status.attempts[0].traceback) == ("7", "Traceback")


@pytest.mark.parametrize("how", [{"disruption": "It was evicted."}, {"deletion_deadline": LATER}])
def test_a_bare_command_that_exits_with_0_when_its_pod_is_taken_away_is_not_complete(how):
    simulation = Simulation(BARE, changes=script(command=["run"])).run()
    simulation.change(1, **how)
    for node in range(2):
        simulation.end(node, 0)
    simulation.settle()
    assert (simulation.status.phase, simulation.status.attempts[0].reason) == ("Restarting", "Disrupted")
