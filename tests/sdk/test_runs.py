"""Runs of scripts on this machine: their names, their outputs and their stored logs."""

import json

import pytest
import yaml
from click.testing import CliRunner

from finetune_client import Client
from finetune_client.cli import main
from finetune_client.errors import Unusable
from jobs import DATA_VOLUME, document, job, script
from script_runs import RUNTIMES, check_script_runs, run_script


def test_a_script_is_taken_over_and_is_not_run_again_after_a_revert(tmp_path):
    check_script_runs(str(tmp_path))


def test_a_run_has_the_name_that_it_has_on_a_cluster(tmp_path):
    written = {"source": "import finetune_trainer as f; (f.output_folder() / 'a').touch()", "args": ["/data/in"]}
    spec = {"volumes": [DATA_VOLUME], "output": "/data/$(FINETUNE_JOB)/$(FINETUNE_RUN)", "runId": "Try 1"}
    status, _ = run_script(written, folders={"data": tmp_path}, **spec)
    name = job(changes=script(**written), **spec).run
    assert (status.run, (tmp_path / "job" / name / "a").exists()) == (name, True)


@pytest.mark.parametrize("variable", ["$(RUN)", "${FINETUNE_RUN}", "$FINETUNE_RUN", "$(FINETUNE_RUN"])
@pytest.mark.parametrize("command", ["run", "render"])
def test_an_unknown_variable_in_the_output_is_refused(tmp_path, variable, command):
    (path := tmp_path / "job.yaml").write_text(yaml.safe_dump(document(output=f"{tmp_path}/{variable}")))
    result = CliRunner().invoke(main, [command, str(path)])
    assert (result.exit_code, "only the variables $(FINETUNE_JOB) and $(FINETUNE_RUN)" in result.stderr) == (2, True)


def test_each_node_stores_the_log_of_each_attempt_with_secrets_hidden(tmp_path):
    source = """\
import os, sys, time
print("out", attempt := os.environ["FINETUNE_ATTEMPT"], os.environ["DB_PASSWORD"])
print("10%\\r100%", file=sys.stderr, flush=True)
time.sleep(1)
sys.exit(attempt == "1")
"""
    env = [{"name": "DB_PASSWORD", "value": "made-up-password"}]
    client = Client("local", namespace="stored-logs", runtimes=RUNTIMES[-2:])
    spec = {"output": str(tmp_path), "runtime": "plain", "nodes": 2, "env": env}
    name = client.submit(document(changes=script(source=source) | {"metadata": {"generateName": "weekly-"}}, **spec))
    run = client.wait_for_job_status(name).run

    lines = list(client.get_job_logs(name, run=run))
    assert [line for line in lines if "] out" in line] == [f"[node-{n}] out {a} ****" for a in (1, 2) for n in (0, 1)]
    assert (name[:7], lines.count("[node-1] 100%"), len(list(tmp_path.glob(f"logs/{run}/*.log")))) == ("weekly-", 2, 4)
    assert json.loads((tmp_path / ".finetune-run.json").read_text()).get("files") is None, "they are not the script's"
    with pytest.raises(Unusable, match=f"lists no run 'other'. Name one of its runs: {run}"):
        client.get_job_logs(name, run="other")
