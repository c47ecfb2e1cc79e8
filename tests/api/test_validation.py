import json
import re

import pytest

from finetune_api import FineTuneJob
from finetune_api.base import PATTERN_MEANINGS
from finetune_api.pod_template import parse_quantity
from finetune_api.validation import InvalidResource, parse
from job_cases import INVALID, VALID
from jobs import document, script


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


def test_no_pattern_is_quoted_as_a_regular_expression():
    assert refusal(script(source="pass", packages=["-r requirements.txt"])) == [
        "spec.script.packages[0]: should be one requirement such as peft==0.22, and no option of pip. "
        "For a requirements file, list its lines (found '-r requirements.txt')"
    ]
    patterns = re.findall(r'"pattern": ("(?:[^"\\]|\\.)*")', json.dumps(FineTuneJob.model_json_schema()))
    assert len(patterns) > 5
    # A quantity is checked by code, which has a message of its own.
    assert [
        text
        for text in map(json.loads, patterns)
        if text not in PATTERN_MEANINGS and "Ki" not in text.replace("KMGTPE]i", "Ki")
    ] == []
