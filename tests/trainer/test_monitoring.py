"""The trainer's metrics, and its JSON log."""

import json
import os
import re
import subprocess
import sys
import time

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from finetune_api.messages import LogRecord
from finetune_api.status import Progress
from finetune_client.types import LogLine
from finetune_trainer.launcher.status_server import NodeCollector
from finetune_trainer.runtime.channel import TokenRate, WorkerChannel
from jobs import reviews
from script_runs import run_script
from training import new_channel, recipe_for, run_here, watching

JSON_LOGS = {"name": "FINETUNE_LOG_FORMAT", "value": "json"}


def parsed(exposition):
    families = text_string_to_metric_families(exposition)
    return {family.name.removeprefix("finetune_trainer_"): family.samples[0].value for family in families}


def scraped(channel, *, has_output=True):
    return parsed(generate_latest(NodeCollector(channel, 1, has_output)).decode())


def test_a_recipe_counts_the_tokens_of_its_rows_and_no_padding(tmp_path, tiny):
    rows, scrapes = reviews(10), []
    channel = watching(new_channel(tmp_path), lambda channel, _: scrapes.append(scraped(channel)))
    run_here(tmp_path, recipe_for(tmp_path, tiny, rows, epochs=1, globalBatchSize=4), None, channel)
    tokens = sum(map(len, AutoTokenizer.from_pretrained(tiny)([row["text"] for row in rows])["input_ids"]))
    first, last = scrapes[0], scrapes[-1]
    assert not first.keys() & {"loss", "tokens_per_second", "checkpoint_step"}
    assert (last["step"], last["total_steps"], last["epoch"]) == (3, 3, 1)
    # Both speeds are over the same seconds, and the second is rounded to two places.
    assert last["tokens_per_second"] * len(rows) / tokens == pytest.approx(last["examples_per_second"], abs=0.006)


def test_the_rate_is_that_of_the_last_ten_steps_and_survives_a_new_count():
    rate = TokenRate()
    rate.mark(0, 5)
    assert rate.per_second is None
    for step in range(11):
        rate.mark(100 + 2 * step, 1000 + 50 * step)
    assert rate.per_second == 25
    rate.mark(130, 0)
    rate.mark(131, 7)
    assert rate.per_second == 7


def test_each_age_starts_anew_only_when_its_step_changes(tmp_path, monkeypatch):
    channel, day = WorkerChannel(tmp_path), 86400

    def old_after(**changes):
        later = time.time() + 2 * day
        monkeypatch.setattr(time, "time", lambda: later)
        channel.send_progress(Progress(total_steps=9, epoch=0, **changes))
        return {name for name, value in scraped(channel).items() if name.endswith("age_seconds") and value > day}

    assert scraped(channel).keys() == {"attempt", "uptime_seconds"}
    assert old_after(step=1) == set()
    assert old_after(step=1, loss=0.5) == {"step_age_seconds", "checkpoint_age_seconds"}
    assert old_after(step=2) == {"checkpoint_age_seconds"}
    assert old_after(step=2, checkpoint_step=2) == {"step_age_seconds"}
    assert "checkpoint_age_seconds" not in scraped(channel, has_output=False)


def test_a_script_is_scraped_and_its_own_json_is_shown_as_it_is(tmp_path):
    source = """\
import json, os, urllib.request
from finetune_trainer import report_checkpoint, report_progress
report_progress(1, 4, tokens=100)
report_progress(2, 4, loss=0.25, tokens=300)
report_checkpoint(2)
page = urllib.request.urlopen(f"http://{os.environ['FINETUNE_PROGRESS_ADDRESS']}/metrics")
print(json.dumps({"level": "info", "message": page.read().decode()}))
"""
    _, log = run_script({"source": source}, env=[JSON_LOGS], output=str(tmp_path))
    (line,) = (line.removeprefix("[node-0] ") for line in log.lines if line.startswith("[node-0] "))
    metrics = parsed(json.loads(line)["message"])
    assert metrics.items() >= {"step": 2, "total_steps": 4, "loss": 0.25, "checkpoint_step": 2, "attempt": 1}.items()
    assert metrics["tokens_per_second"] > 0
    assert "checkpoint_age_seconds" in metrics


def test_warnings_and_tracebacks_are_one_object_each_without_credentials_and_are_shown_as_text():
    source = """\
import os, warnings
from finetune_trainer.runtime import logs
logs.start_logging("rank 3")
warnings.warn("old")
try:
    raise OSError(os.environ["MY_TOKEN"] + " \\u8a9e")
except OSError:
    logs.log_traceback()
"""
    pod = {"FINETUNE_JOB": "squad", "FINETUNE_ATTEMPT": "2", "PET_NODE_RANK": "1", "MY_TOKEN": 'with "quotes"'}
    environment = os.environ | pod | {"FINETUNE_LOG_FORMAT": "json"}
    log = subprocess.check_output([sys.executable, "-c", source], env=environment, stderr=subprocess.STDOUT, text=True)
    warning, failure = log.splitlines()
    assert json.loads(warning).items() >= {"level": "warning", "job": "squad", "attempt": 2, "node": 1}.items()
    assert json.loads(failure).keys() == LogRecord.model_fields.keys()
    shown = str(LogLine(1, failure))
    assert re.match(r"\[node-1] \d\d:\d\d:\d\d rank 3: An unexpected error\nTraceback ", shown)
    assert shown.endswith("\nOSError: **** 語")


def test_an_unknown_log_format_spends_no_retry():
    status, _ = run_script({"source": "pass"}, env=[JSON_LOGS | {"value": "xml"}], backoffLimit=1)
    assert (status.cause.reason, status.restarts) == ("InvalidInput", 0)
    assert "FINETUNE_LOG_FORMAT must be text or json, but is 'xml'" in status.cause.message
