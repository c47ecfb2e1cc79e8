"""From the trainer to the pod's report, the status, the Events, the summary and the model card."""

import json

import pytest

from finetune_api.messages import ProgressReport
from finetune_api.status import JobWarning, Progress
from finetune_client.formatting import summary
from finetune_operator.planner.observation import Report
from finetune_trainer.data.validation import InvalidData
from finetune_trainer.launcher.status_server import with_warnings
from finetune_trainer.runtime.channel import RunWarnings
from jobs import distinct_reviews, questions, reviews, write_lines
from local_runs import job_file
from simulation import SUCCESS, Simulation
from training import finetune, new_channel, recipe_for, run_here, warnings_of, watching

QA = "question-answering"


def test_a_clean_job_has_none(tmp_path, small):
    recipe = recipe_for(tmp_path, small, reviews(100), data={"evalFraction": 0.3}, maxSteps=50, learningRate=3e-3)
    assert warnings_of(tmp_path, recipe) == {}


def test_those_about_the_data_come_before_the_first_step_and_a_finished_job_repeats_all(tmp_path, small):
    rows = [row | {"label": int(number % 5 == 0)} for number, row in enumerate(distinct_reviews(100))]
    recipe = recipe_for(tmp_path, small, rows, data={"evalFraction": 0.3}, maxSteps=5, maxLength=16, learningRate=1e-3)
    recipe["data"]["train"] = str(
        write_lines(tmp_path / "long.jsonl", [r | {"text": f"{r['text']} {r['text']}"} for r in rows])
    )
    seen = {}
    channel = watching(
        new_channel(tmp_path), lambda own, progress: seen.setdefault(progress.step, own.read(RunWarnings))
    )
    run_here(tmp_path, recipe, channel=channel)
    assert "TextsCut" in [warning.reason for warning in seen[0].warnings]
    final = {warning.reason: warning.message for warning in channel.read(RunWarnings).warnings}
    assert "always answering 0 would give" in final["NoBetterThanBaseline"]
    assert warnings_of(tmp_path, recipe) == final
    card = " ".join((tmp_path / "out/model/README.md").read_text().split())
    assert [reason for reason, message in final.items() if f"{reason}: {message}" not in card] == []


def test_unknown_tokens_warn_and_past_half_are_refused(tmp_path, small):
    def recipe(words):
        return recipe_for(tmp_path, small, [r | {"text": r["text"] + " ሰላም" * words} for r in reviews(20)], maxSteps=1)

    with pytest.raises(InvalidData, match=r"does not know 5\d% of the tokens"):
        run_here(tmp_path, recipe(7))
    assert list(warnings_of(tmp_path, recipe(2))) == ["UnknownTokens"]


def test_answers_that_fit_no_window_warn(tmp_path, small):
    rows = [row | {"answers": [row["context"].strip()]} for row in questions(10)]
    assert list(warnings_of(tmp_path, recipe_for(tmp_path, small, rows, QA, maxSteps=1, maxLength=24))) == [
        "AnswersCut"
    ]


@pytest.mark.parametrize("report", [SUCCESS, ProgressReport(progress=SUCCESS.progress)], ids=["outcome", "progress"])
@pytest.mark.parametrize(("count", "length"), [(2, 10), (30, 10), (8, 1000)])
def test_a_report_keeps_its_result_and_counts_the_warnings_that_do_not_fit(tmp_path, report, count, length):
    channel = new_channel(tmp_path)
    channel.send(RunWarnings(warnings=[JobWarning(reason=f"W{n}", message="é" * length) for n in range(count)]))
    read = type(report).decode(with_warnings(report, channel).encode())
    assert read.replace(warnings=None) == report
    kept = [warning for warning in read.warnings if warning.reason != "MoreWarnings"]
    assert 0 < len(kept) == len(read.warnings) - (len(kept) < count)
    assert len(kept) == count or read.warnings[-1].message.startswith(f"{count - len(kept)} more")


def test_each_reaches_the_status_once_as_an_event_and_outlives_a_restart():
    early, late = (
        JobWarning(reason="TextsCut", message="Cut."),
        JobWarning(reason="NoBetterThanBaseline", message="Bad."),
    )
    sim = Simulation().run()
    sim.report = Report(sim.pod(0).name, Progress(step=0, total_steps=4, epoch=0), [early])
    sim.settle()
    sim.fail(1, "TrainerError")
    assert sim.run().status.warnings == [early]
    sim.end(0, 0, SUCCESS.replace(warnings=[late, early]).encode())
    sim.succeed(1)
    sim.settle()
    assert [(event.type, event.message) for event in sim.events if event.message in ("Cut.", "Bad.")] == [
        ("Warning", "Cut."),
        ("Warning", "Bad."),
    ]
    assert summary("job", sim.status, {}).endswith("Warning (NoBetterThanBaseline): Bad.\nWarning (TextsCut): Cut.")
    sim.edit(runId="again")
    assert sim.step().status.warnings is None


def test_labels_and_ids_stay_text_and_json_everywhere(tmp_path, small):
    label = "\x1b[2J$\\frac{`\x9b"
    rows = [
        row
        | {
            "id": float("nan") if number % 3 else f"a\u2028{number}",
            "label": label if number % 4 == 0 else "b\nis complete.",
        }
        for number, row in enumerate(distinct_reviews(40))
    ]
    recipe = recipe_for(tmp_path, small, rows, data={"evalFraction": 0.5}, maxSteps=1)
    run = finetune("run", job_file(tmp_path, recipe, output=str(tmp_path / "out")))
    assert run.returncode == 0, run.stderr
    assert "f1 (\\u001b[2J$\\frac{`\\u009b)" in run.stdout
    assert "Warning (AmbiguousIds)" in run.stdout
    written = (tmp_path / "out/predictions.jsonl").read_text()
    for text in (run.stdout, run.stderr, (tmp_path / "out/model/README.md").read_text(), written):
        assert (text.replace("\n", "").isprintable(), "\nis complete" in text) == (True, False)
    ids = [json.loads(line, parse_constant=pytest.fail)["id"] for line in written.splitlines()]
    assert {type(one) for one in ids} == {int, str}
