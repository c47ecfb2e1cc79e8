import pytest

from finetune_api.messages import Outcome, ProgressReport

PROGRESS = '"step": 1, "totalSteps": 2, "epoch": 0.5'


def test_a_later_trainer_may_add_fields():
    report = ProgressReport.decode('{"version": 1, "new": 1, "progress": {' + PROGRESS + ', "newer": 2}}')
    assert report.progress.step == 1


@pytest.mark.parametrize(
    "text",
    [
        "Traceback (most recent call last):",
        '{"version": 2}',
        '{"progress": {' + PROGRESS + ', "loss": NaN}}',
        '{"progress": {"step": -1, "totalSteps": 2, "epoch": 0}}',
        '{"padding": "' + "x" * 5000 + '"}',
        "[" * 4000,
    ],
    ids=["log", "version", "nan", "negative", "large", "deep"],
)
def test_anything_else_is_no_message(text):
    assert Outcome.decode(text) is None
