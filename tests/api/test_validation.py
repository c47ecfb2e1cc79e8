import pytest

from finetune_api import FineTuneJob
from finetune_api.pod_template import parse_quantity
from finetune_api.validation import InvalidResource, parse
from job_cases import INVALID, VALID
from jobs import document


def refusal(changes):
    with pytest.raises(InvalidResource) as caught:
        parse(FineTuneJob, document(changes=changes))
    return caught.value.problems


@pytest.mark.parametrize("case", INVALID)
def test_a_wrong_job_is_refused_by_its_field(case):
    changes, mention = INVALID[case]
    (problem,) = refusal(changes)
    assert mention in problem


@pytest.mark.parametrize("case", VALID)
def test_a_right_job_is_kept_as_written(case):
    written = document(changes=VALID[case])
    assert parse(FineTuneJob, written).as_written() == written


def test_a_misspelt_field_gets_a_suggestion():
    assert refusal({"spec.volumes": [{"name": "a", "claimName": "a", "mountPath": "/a", "readonly": True}]}) == [
        "spec.volumes[0].readonly: unknown field; did you mean readOnly?"
    ]


def test_every_problem_is_listed():
    assert refusal({"spec.nodes": 0, "spec.runId": 2}) == [
        "spec.nodes: should be greater than or equal to 1 (found 0)",
        "spec.runId: should be a string (found 2; put it in quotes)",
    ]


@pytest.mark.parametrize(
    ("quantity", "value"),
    [(2, 2), (0.5, 0.5), ("500m", 0.5), ("1Ki", 1024), ("2G", 2e9), ("1e3", 1000), ("1E", 1e18)],
)
def test_quantities(quantity, value):
    assert parse_quantity(quantity) == pytest.approx(value)
