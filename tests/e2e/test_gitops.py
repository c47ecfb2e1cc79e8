"""One job through a month of edits, under a real Argo CD, and a job that a CronJob runs again."""

import json

import pytest
import yaml
from click.testing import CliRunner

import argocd
from finetune_client.cli import main
from jobs import DATA_VOLUME, ROOT, distinct_reviews, document, script
from kube import kubeconfig
from waiting import eventually
from workbench import JOB_SECONDS

OUTPUT = "/data/test/$(FINETUNE_JOB)/$(FINETUNE_RUN)"


def finetune(bench, *arguments):
    return CliRunner().invoke(main, ["--kubeconfig", str(kubeconfig()), "-n", bench.name, *map(str, arguments)])


@pytest.mark.throwaway
def test_each_commit_is_a_run_and_a_revert_trains_no_step(bench, tmp_path):
    first = bench.job(distinct_reviews(32), training={"maxSteps": 4, "learningRate": 1e-3}, output=OUTPUT)
    second = json.loads(json.dumps(first).replace("0.001", "0.002"))
    third = second | {"spec": second["spec"] | {"runId": "more-data"}}
    with argocd.running() as argo:

        def synced():
            argo.await_state("training", "Synced", "Healthy")
            status = bench.status()
            assert (status["phase"], status["observedGeneration"]) == (
                "Complete",
                bench.get("ftj", "job")["metadata"]["generation"],
            )
            return status

        def commit(job):
            (argo.repository / "job.yaml").write_text(yaml.safe_dump(job))
            return argo.commit()

        first_commit = commit(first)
        argo.add("training.yaml", bench.name, path=".")
        statuses = [synced()]
        commit(second)
        statuses.append(synced())
        bench.run(
            "tee", "-a", "/data/test/train.jsonl", send="".join(f"{json.dumps(x)}\n" for x in distinct_reviews(8, 32))
        )
        commit(third)
        statuses.append(synced())
        models = [f"{status['result']['model']}/model.safetensors" for status in statuses]
        before = bench.run("stat", "--format=%i %y", *models)

        argo.git("revert", "--no-edit", f"{first_commit}..")
        reverted = synced()
        assert "Set spec.runId in Git" in finetune(bench, "rerun", "job").stderr
        argo.space.kubectl("delete", "application", "training")

    assert [status["result"]["trainExamples"] for status in statuses] == [32, 32, 40]
    assert len({line.split()[0] for line in bench.run("sha256sum", *models).splitlines()}) == 3
    assert (reverted["result"], bench.run("stat", "--format=%i %y", *models)) == (statuses[0]["result"], before)
    log = bench.log(bench.pods(4)[0])
    assert ("Nothing is trained" in log, "step 4/4" in log) == (True, False)

    latest = statuses[2]["run"]
    assert [run["run"] for run in reverted["runs"]] == [latest, statuses[1]["run"]]
    assert finetune(bench, "download", "job", tmp_path / "model", "--run", "more-data").exit_code == 0
    made_by = json.loads((tmp_path / "model/finetune.json").read_text())["provenance"]
    assert (made_by["job"], made_by["data"][0]["rows"]) == ({"name": "job", "run": latest, "runId": "more-data"}, 40)
    assert made_by["image"] == reverted["runtime"]["spec"]["image"]
    assert "step 4/4" in finetune(bench, "logs", "job", "--run", latest).stdout


def test_the_cron_job_starts_a_run_whose_log_outlives_its_pods(bench):
    written = script(source="import os; print('this is', os.environ['FINETUNE_RUN'])")
    bench.apply(document("tickets", written, volumes=[DATA_VOLUME], output=OUTPUT, podRetentionSeconds=0))
    first = bench.await_end("tickets")["run"]
    registry = bench.get("ftr", "torch-cpu")["spec"]["image"].partition("finetune-trainer")[0]
    weekly = (ROOT / "examples/retraining/weekly.yaml").read_text().replace("image: ", f"image: {registry}")
    bench.apply(weekly)
    try:
        bench.kubectl("create", "job", "monday", "--from=cronjob/rerun-tickets")
        status = eventually(lambda: "runs" in bench.status("tickets") and bench.await_end("tickets"), JOB_SECONDS)
    finally:
        bench.kubectl("delete", "-f", "-", send=weekly)
    assert (status["phase"], status["runs"][0]["run"]) == ("Complete", first)
    eventually(lambda: not bench.pods(2), JOB_SECONDS)
    assert f"[node-0] this is {status['run']}" in finetune(bench, "logs", "tickets").stdout
