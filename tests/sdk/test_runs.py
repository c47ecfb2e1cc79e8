"""Runs of scripts on this machine: their names, their outputs and their stored logs."""

import json
import subprocess
import time

import pytest
import yaml
from click.testing import CliRunner

from finetune_client import Client
from finetune_client.cli import main
from finetune_client.errors import Unusable
from jobs import DATA_VOLUME, document, job, script
from script_runs import RUNTIMES, EditedJob, check_script_runs, run_script
from training import FINETUNE


def test_a_script_is_taken_over_and_is_not_run_again_after_a_revert(tmp_path):
    check_script_runs(str(tmp_path))


def test_a_run_has_the_name_that_it_has_on_a_cluster(tmp_path):
    written = {"source": "import finetune_trainer as f; (f.output_folder() / 'a').touch()", "args": ["/data/in"]}
    spec = {"volumes": [DATA_VOLUME], "output": "/data/$(FINETUNE_JOB)/$(FINETUNE_RUN)", "runId": "Try 1"}
    status, _ = run_script(written, folders={"data": tmp_path}, **spec)
    name = job(changes=script(**written), **spec).run
    assert (status.run, (tmp_path / "job" / name / "a").exists()) == (name, True)


@pytest.mark.parametrize("variable", ["$(RUN)", "${FINETUNE_RUN}", "$FINETUNE_RUN", "$USER", "$(FINETUNE_RUN"])
@pytest.mark.parametrize("command", ["run", "render"])
def test_an_unknown_variable_in_the_output_is_refused(tmp_path, variable, command):
    (path := tmp_path / "job.yaml").write_text(yaml.safe_dump(document(output=f"{tmp_path}/{variable}")))
    result = CliRunner().invoke(main, [command, str(path)])
    assert (result.exit_code, "only the variables $(FINETUNE_JOB) and $(FINETUNE_RUN)" in result.stderr) == (2, True)


def test_each_node_stores_the_log_of_each_attempt_with_secrets_hidden(tmp_path):
    source = """\
import os, sys, time
print("out", attempt := os.environ["FINETUNE_ATTEMPT"], os.environ["DB_PASSWORD"], sys.argv[2])
print("10%\\r100%", file=sys.stderr, flush=True)
time.sleep(1)
sys.exit(attempt == "1")
"""
    env = [{"name": "DB_PASSWORD", "value": "made-up-password"}]
    client = Client("local", namespace="stored-logs", runtimes=RUNTIMES[-2:])
    spec = {"output": str(tmp_path), "runtime": "plain", "nodes": 2, "env": env}
    name = client.submit(
        document(
            changes=script(source=source, args=["--api-key", "made-up-key"])
            | {"metadata": {"generateName": "weekly-"}},
            **spec,
        )
    )
    run = client.wait_for_job_status(name).run

    lines = list(client.get_job_logs(name, run=run))
    assert [line for line in lines if "] out" in line] == [
        f"[node-{n}] out {a} **** ****" for a in (1, 2) for n in (0, 1)
    ]
    assert (name[:7], lines.count("[node-1] 100%"), len(list(tmp_path.glob(f"logs/{run}/*.log")))) == ("weekly-", 2, 4)
    assert json.loads((tmp_path / ".finetune-run.json").read_text()).get("files") is None, "they are not the script's"
    with pytest.raises(Unusable, match=f"lists no run 'other'. Name one of its runs: {run}"):
        client.get_job_logs(name, run="other")


SAVES = """\
import os, pathlib, sys
from finetune_trainer import output_folder, report_result
found = sorted(path.name for path in output_folder().glob("saved-*"))
(output_folder() / f"saved-{os.environ['FINETUNE_ATTEMPT']}").touch()
sys.exit(3) if os.environ["FINETUNE_ATTEMPT"] in os.environ.get("FAILS", "") else report_result(value=found)
"""


def failing_in(attempts):
    return [{"name": "FAILS", "value": attempts}]


def test_a_rollback_does_not_take_the_result_of_the_run_that_replaced_it(tmp_path):
    edited = EditedJob(output=str(tmp_path), env=failing_in("3"), backoffLimit=1)
    for run_id in "121":
        status, _ = edited.run({"source": SAVES}, runId=run_id)
    assert json.loads(status.result.value) == ["saved-1", "saved-2", "saved-3"]


def test_a_rollback_with_another_env_is_refused(tmp_path):
    edited = EditedJob(output=f"{tmp_path}/$(FINETUNE_RUN)")
    for run_id, attempts in (("1", "9"), ("2", "9"), ("1", "8")):
        status, _ = edited.run({"source": SAVES}, runId=run_id, env=failing_in(attempts))
    assert (status.phase, "other settings (env)" in status.cause.message) == ("Failed", True)


@pytest.mark.parametrize(("is_replaced", "found"), [(False, ["saved-1"]), (True, [])])
def test_a_script_is_taken_over_only_while_the_folder_that_it_names_is_the_same(tmp_path, is_replaced, found):
    (tmp_path / "train.csv").write_text("old")
    edited = EditedJob(output=f"{tmp_path}/runs/$(FINETUNE_RUN)", env=failing_in("1"))
    written = {"source": SAVES, "args": [f"--data={tmp_path}"]}
    edited.run(written, runId="1")
    if is_replaced:
        (tmp_path / "train.csv").write_text("newer")
    assert json.loads(edited.run(written, runId="2")[0].result.value) == found


def test_a_log_is_private_unless_its_own_run_has_a_record_that_is_not(tmp_path):
    for source in ("print('first')", "print('refused')"):
        run_script({"source": source}, output=str(tmp_path))
    modes = {"first" in path.read_text(): path.stat().st_mode & 0o777 for path in tmp_path.glob("logs/*/*.log")}
    assert modes == {True: (tmp_path / ".finetune-run.json").stat().st_mode & 0o777, False: 0o600}


def test_a_slow_reader_loses_no_line(tmp_path):
    written = script(source="for number in range(1500): print(number, 'x' * 150)")
    documents = [document(changes=written, output=str(tmp_path), runtime="plain"), RUNTIMES[-2].as_written()]
    (path := tmp_path / "job.yaml").write_text(yaml.safe_dump_all(documents))
    with subprocess.Popen([*FINETUNE, "run", path], stderr=subprocess.PIPE, text=True) as run:
        assert any("] 0 x" in line for line in run.stderr)
        time.sleep(3)
        assert "] 1499 x" in run.stderr.read()
    assert [len(log.read_text().splitlines()) for log in tmp_path.glob("logs/*/*.log")] == [1500]
