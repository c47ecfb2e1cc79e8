"""What a script's next attempt finds in its bucket."""

import json

import pytest

from script_runs import run_script

pytestmark = pytest.mark.integration


def test_half_a_checkpoint_does_not_follow_a_whole_one(server):
    source = """\
import os
from finetune_trainer import output_folder, report_checkpoint, report_result
if os.environ["FINETUNE_ATTEMPT"] == "1":
    (output_folder() / "whole").touch()
    report_checkpoint(1)
    (output_folder() / "half").touch()
    os._exit(1)
report_result(value=os.listdir(output_folder()))
"""
    status, _ = run_script({"source": source}, output=f"{server.url}/halves", backoffLimit=1)
    assert json.loads(status.result.value) == ["whole"]
