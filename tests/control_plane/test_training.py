"""From `kubectl apply` to a model, with the operator's pods run as processes."""

from finetune_api.names import MASTER_PORT, PROGRESS_PORT
from finetune_client.local.environment import Placement
from finetune_client.local.process_pod import ProcessPod
from jobs import document, reviews
from training import predictions, recipe_for
from waiting import eventually


def run_pods(space, folder):
    """Stands in for two kubelets. Yields the job's row in `kubectl get` until the pods have ended."""
    running = {}
    for number, pod in enumerate(space.await_pods(2), 1):
        ip = f"127.0.1.{number}"
        placement = Placement(MASTER_PORT, f"{ip}:{PROGRESS_PORT}", folder / ip)
        running[ProcessPod(pod, placement, print)] = pod
        space.bind(pod)
        space.set_trainer(pod, {"running": {}}, ip)
    while running:
        yield space.kubectl("get", "ftj", "--no-headers").stdout.split()
        for process in list(running):
            if ended := process.observe().exit:
                state = {"terminated": {"exitCode": ended.code, "message": ended.message}}
                space.set_trainer(running.pop(process), state)


def apply(space, folder, recipe):
    volume = {"name": "data", "claimName": "data", "mountPath": str(folder)}
    space.apply(document(recipe=recipe, nodes=2, volumes=[volume], output=str(folder / "out")))


def test_step_and_loss_move_until_the_job_is_complete(space, tmp_path, tiny):
    recipe = recipe_for(tmp_path, tiny, reviews(200), data={"evalFraction": 0.2}, maxSteps=150, learningRate=3e-4)
    apply(space, tmp_path, recipe)
    moving = dict.fromkeys((row[3], float(row[4])) for row in run_pods(space, tmp_path) if len(row) == 7)
    space.kubectl("wait", "--for=condition=Complete", "ftj/job", "--timeout=60s")

    steps, losses = zip(*moving, strict=True)
    assert len(set(steps) - {"150/150"}) >= 2
    assert losses[-1] < losses[0]
    result = space.get("ftj", "job")["status"]["result"]
    assert (result["metrics"]["accuracy"], result["model"]) == (1, str(tmp_path / "out/model"))
    assert len(predictions(tmp_path / "out")) == result["evalExamples"] == 40


def test_a_missing_file_fails_the_job_with_no_retry(space, tmp_path, tiny):
    apply(space, tmp_path, recipe_for(tmp_path, tiny, reviews(8), data={"eval": str(tmp_path / "absent.jsonl")}))
    for _ in run_pods(space, tmp_path):
        pass
    space.kubectl("wait", "--for=condition=Failed", "ftj/job", "--timeout=60s")
    status = space.await_reason("InvalidInput")
    assert (status["restarts"], len(space.pods())) == (0, 2)
    assert "absent.jsonl does not exist" in status["conditions"][-1]["message"]
    eventually(lambda: "absent.jsonl" in space.kubectl("events", "--types=Warning").stdout)
