"""A job's runs, with its data and its outputs in a bucket."""

import pytest

from finetune_client import Client
from jobs import document, script
from runs import RunsOfOneJob
from script_runs import RUNTIMES, check_script_runs

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("change", ["append", "delete"])
def test_data_that_changes_during_a_run_changes_no_weight(bucket, tmp_path, change):
    RunsOfOneJob(tmp_path, str(bucket)).check_data_is_kept(change)


def test_a_new_run_id_takes_over_the_checkpoints_of_the_same_data_alone(bucket, tmp_path):
    RunsOfOneJob(tmp_path, str(bucket)).check_takeover()


def test_a_script_is_taken_over_and_is_not_run_again_after_a_revert(bucket):
    check_script_runs(str(bucket))


def test_the_logs_of_all_attempts_are_read_from_the_bucket(bucket):
    source = "import os; print('attempt', attempt := os.environ['FINETUNE_ATTEMPT']); assert attempt == '2'"
    client = Client("local", namespace="bucket-logs", runtimes=RUNTIMES[-2:])
    client.submit(document(changes=script(source=source), output=str(bucket), runtime="plain"))
    lines = list(client.get_job_logs("job", run=client.wait_for_job_status("job").run))
    assert [line for line in lines if "] attempt" in line] == ["[node-0] attempt 1", "[node-0] attempt 2"]
