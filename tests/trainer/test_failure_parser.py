"""What a script's end is taken to mean, from what Python really prints."""

import signal
import subprocess
import sys

import pytest

from finetune_api.credentials import redacted
from finetune_api.messages import MAX_MESSAGE_BYTES, Fault, Outcome
from finetune_api.status import Result
from finetune_trainer import report_metrics, report_progress, report_result, should_stop
from finetune_trainer.launcher.outcome import fitted
from finetune_trainer.script.failures import parse_failure
from finetune_trainer.script.workspace import failure

SURVIVED = "import traceback\ntry: 1/0\nexcept Exception: traceback.print_exc()\n"
IGNORED = "class A:\n  def __del__(self): 1/0\na = A()\n"
CASES = {
    "raise ValueError('bad row\\nsecond line')": "raised ValueError: bad row (main.py, line 1).",
    "import json\njson.loads('')": "raised json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0) (main.py, line 2).",  # noqa: E501
    "import sys; sys.stderr.write('50%|##\\r'); [][0]": "raised IndexError: list index out of range (main.py, line 1).",
    IGNORED + "raise KeyError": "raised KeyError (main.py, line 4).",
    SURVIVED + "import sys; print('no data', file=sys.stderr); sys.exit(3)": "exited with code 3: no data.",
    "raise SystemExit('no data')": "exited with code 1: no data.",
    "raise SystemExit(2)": "exited with code 2.",
    "import os; os.kill(os.getpid(), 9)": "was killed by SIGKILL, which can mean out of memory.",
    "raise ConnectionResetError('Connection reset by peer')": "raised ConnectionResetError: Connection reset by peer (main.py, line 1).",  # noqa: E501
    "raise RuntimeError('Connection reset by peer')": "lost its connection to another rank.",
    "raise ExceptionGroup('two', [KeyError(), OSError()])": "raised ExceptionGroup: two (2 sub-exceptions) (main.py, line 1).",  # noqa: E501
    "raise RuntimeError('bad weights' + '\\n\\tsize mismatch' * 99)": "raised RuntimeError: bad weights (main.py, line 1).",  # noqa: E501
    "bytes(2**60)": "ran out of memory (main.py, line 1).",
}


def ending_of(source, folder):
    (folder / "main.py").write_text(source)
    run = subprocess.run([sys.executable, "-S", folder / "main.py"], capture_output=True)
    return parse_failure("it", run.returncode, run.stderr.decode())


@pytest.mark.parametrize(("source", "message"), CASES.items(), ids=range(len(CASES)))
def test_the_message(tmp_path, source, message):
    assert ending_of(source, tmp_path).message == f"it {message}"


def test_a_traceback_has_its_causes_and_not_what_the_script_survived(tmp_path):
    traceback = ending_of(SURVIVED + "try: [][0]\nexcept Exception as e: raise KeyError from e", tmp_path).traceback
    assert [name in traceback for name in ("ZeroDivisionError", "IndexError", "KeyError")] == [False, True, True]


def test_a_rank_that_torchrun_ends_after_it_raised_is_still_quoted():
    printed = (
        '[rank1]: Traceback (most recent call last):\n[rank1]:   File "a.py", line 7, in f\n[rank1]: KeyError: 1\n'
    )
    assert parse_failure("it", -signal.SIGTERM, printed).message == "rank 1 raised KeyError: 1 (a.py, line 7)."


def test_of_the_ranks_that_a_command_starts_the_first_with_a_fault_of_its_own_is_quoted():
    errors = {4: "RuntimeError: Connection closed by peer", 6: "KeyError: 1", 5: "KeyError: 2"}
    lines = ("Traceback (most recent call last):", '  File "a.py", line 7, in f', "{}")
    printed = "".join(f"[rank{rank}]: {line.format(error)}\n" for line in lines for rank, error in errors.items())
    assert parse_failure("it", 1, printed + "report\n" * 99).message == "rank 6 raised KeyError: 1 (a.py, line 7)."


@pytest.mark.parametrize("line", ["  File x", "語" * 400, "\x01" * 400], ids=["short", "wide", "escaped"])
def test_a_long_traceback_keeps_both_ends(line):
    traceback = "\n".join(["first", "a", "b", "c", "d", *[line] * 2000, "last"])
    outcome = fitted(Outcome(fault=Fault(reason="TrainerError", message='"' * 1500, time=0, traceback=traceback)), None)
    kept = Outcome.decode(outcome.encode().encode()).fault.traceback
    assert (kept.startswith("first\n"), kept.endswith("\nlast"), "more is in the log" in kept) == (True, True, True)


def test_metrics_with_long_names_do_not_cost_the_result():
    outcome = fitted(Outcome(result=Result(model="/m", metrics={f"{n:0300}": 1 for n in range(32)})), "1")
    assert len(outcome.encode()) <= MAX_MESSAGE_BYTES
    assert (outcome.result.model, outcome.result.value_in_log, len(outcome.result.metrics)) == ("/m", True, 13)


def test_an_index_that_is_down_is_worth_a_retry_and_an_unknown_package_is_not():
    missing = "ERROR: No matching distribution found for nothing"
    assert failure([missing]).reason == "InvalidInput"
    assert failure(["WARNING: Retrying (Retry(total=0)) after connection broken", missing]).reason == "TrainerError"


def test_credentials_are_hidden_and_other_values_are_not():
    environment = {"AWS_SECRET_ACCESS_KEY": "abcd/1234\n", "TOKENIZERS_PARALLELISM": "disabled", "HF_TOKEN": "no"}
    text = "abcd/1234 disabled no https://me:word@host/a@b?sig=x%3D&sv=1"
    assert redacted(text, environment) == "**** disabled no https://****@host/a@b?sig=****&sv=1"


def test_outside_a_job_the_calls_only_check_their_arguments():
    report_progress(1, 2, loss=float("nan"))
    report_result(value=object())
    assert not should_stop()
    with pytest.raises(TypeError, match="the metric f1 must be one number, but is a list"):
        report_metrics({"f1": [1, 2]})
