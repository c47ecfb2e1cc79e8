"""From `kubectl apply` to a model, in real pods."""

import json

from chat_models import small_decoder
from jobs import DATA_VOLUME, chats, pod_spec, questions, reviews
from workbench import JOB_SECONDS

SPREAD = pod_spec(
    topologySpreadConstraints=[
        {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": {"matchLabels": {"finetune.dev/job": "job"}},
        }
    ]
)


def test_step_and_loss_move_until_two_nodes_complete_the_job(bench):
    training = {"maxSteps": 200, "learningRate": 3e-4}
    bench.apply(bench.job(reviews(200), data={"evalFraction": 0.2}, training=training, nodes=2, podTemplate=SPREAD))
    with bench.start("get", "ftj", "--watch", "--no-headers") as watch:
        try:
            bench.kubectl("wait", "--for=condition=Complete", "ftj/job", f"--timeout={JOB_SECONDS}s")
        finally:
            watch.terminate()
        rows = [line.split() for line in watch.stdout]

    steps, losses = zip(*((row[3], float(row[4])) for row in rows if len(row) == 7), strict=True)
    assert len(set(steps) - {"200/200"}) >= 2
    assert losses[-1] < losses[0]

    pods = bench.pods(1)
    assert len({pod["spec"]["nodeName"] for pod in pods}) == 2
    for rank, pod in enumerate(pods):
        assert f"WORLD_SIZE=2 RANK={rank} LOCAL_RANK=0" in bench.log(pod)
    assert "2 processes with 1 CPU thread each" in bench.log(pods[0])  # by the limit, since a node has more cores

    result = bench.status()["result"]
    assert (result["metrics"]["accuracy"], result["trainExamples"] + result["evalExamples"]) == (1, 200)
    assert (result["positiveLabel"], bench.status().get("warnings")) == ("1", None)
    assert len(bench.run("cat", "/data/test/out/predictions.jsonl").splitlines()) == result["evalExamples"]
    assert bench.run("finetune", "predict", result["model"], "--text", "the film was superb").split()[0] == "1"


def test_two_processes_in_one_pod_answer_questions(bench):
    name = "a.long-name." + "x" * 51
    job = bench.job(
        questions(100),
        "question-answering",
        data={"train": "/sets/train.jsonl", "evalFraction": 0.2},
        volumes=[
            DATA_VOLUME,
            {"name": "sets", "claimName": "data", "mountPath": "/sets", "subPath": "test", "readOnly": True},
        ],
        training={"maxSteps": 40, "learningRate": 1e-3},
        name=name,
        processesPerNode=2,
        resources={"limits": {"cpu": 2}, "requests": {"cpu": "100m"}},
    )
    bench.apply(job)
    result = bench.await_end(name)["result"]

    assert result["metrics"]["exact_match"] == 100
    assert "WORLD_SIZE=2 RANK=1 LOCAL_RANK=1" in bench.log(*bench.pods(1))
    asked = ["--question", "Where does she live?", "--context", "It rained. She lives in Oslo.", "--json"]
    assert json.loads(bench.run("finetune", "predict", result["model"], *asked))["prediction"] == "Oslo"


def test_a_warning_about_the_data_is_in_the_status_and_an_event_while_the_job_trains(bench):
    rows = [*reviews(40), *[{"text": "not labelled yet", "label": -1}] * 10]
    bench.apply(bench.job(rows, data={"unlabelled": [-1, "n/a"]}, training={"maxSteps": 100_000}))
    assert [warning["reason"] for warning in bench.await_training(1)["warnings"]] == ["RowsLeftOut"]
    bench.await_described("Warning RowsLeftOut", "10 rows with the label -1")


def test_two_pods_train_an_adapter_for_a_sharded_chat_model(bench, tmp_path):
    bench.run("mkdir", "-p", "/data/test")
    bench.kubectl("cp", small_decoder(tmp_path / "chat"), "files:/data/test/chat")
    training = {"maxSteps": 60, "learningRate": 5e-3, "evalEverySteps": 60, "saveEverySteps": 30, "sharding": "full"}
    job = bench.job(chats(80), "text-generation", {"evalFraction": 0.2}, training, nodes=2, podTemplate=SPREAD)
    job["spec"]["recipe"] |= {"model": "/data/test/chat", "lora": {}, "generation": {"maxNewTokens": 8}}
    bench.apply(job)
    status = bench.await_end()

    assert (status["phase"], status["result"]["metrics"]["exact_match"]) == ("Complete", 100)
    assert len({pod["spec"]["nodeName"] for pod in bench.pods(1)}) == 2
    prompt = chats(2)[1]["messages"][-2]["content"]
    assert bench.run("finetune", "predict", "/data/test/out/adapter", "--prompt", prompt) == "great\n"
