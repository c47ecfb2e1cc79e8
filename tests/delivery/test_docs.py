"""Keeps the manual in step with the code."""

import re
import subprocess

import pytest

from finetune_api import FineTuneJob, FineTuneRuntime
from finetune_api.kubectl_yaml import parse_documents
from finetune_api.tasks import TASKS
from finetune_api.validation import parse
from finetune_operator.planner import reasons
from finetune_trainer.data.columns import normalised
from finetune_trainer.tasks import task_type
from jobs import ROOT
from kube import CHART
from manual import OBJECTS, PAGES, VALUES

MODELS = {model.__name__: model for model in (FineTuneJob, FineTuneRuntime)}


@pytest.mark.parametrize(("page", "written"), [pair for pair in OBJECTS if pair[1]["kind"] in MODELS])
def test_jobs_and_runtimes_are_valid(page, written):
    assert parse(MODELS[written["kind"]], written).as_written() == written


@pytest.mark.parametrize(("page", "values"), VALUES, ids=[page for page, _ in VALUES])
@pytest.mark.integration
def test_values_fit_the_chart(page, values):
    done = subprocess.run(["helm", "template", CHART, "--values=-"], input=values, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_quick_start_has_the_job_that_the_demo_runs():
    (demo,) = parse_documents((ROOT / "examples/demo/job.yaml").read_bytes())
    assert ("quick-start.md", demo) in OBJECTS


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\) \|", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(ROOT / name for name in listed) == PAGES[1:]


def test_every_reason_is_explained():
    page = (ROOT / "docs/status.md").read_text()
    known = [value for name, value in vars(reasons).items() if name.isupper() and isinstance(value, str)]
    assert [reason for reason in known if f"`{reason}`" not in page] == []


@pytest.mark.parametrize("task", TASKS)
def test_the_usual_column_names_are_listed(task):
    page = normalised((ROOT / "docs/data.md").read_text())
    for column in task_type(task).reader.columns:
        assert normalised(f"| {','.join(column.usual_names)} |") in page


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target).read_text(errors="replace")  # it may be a picture
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            assert not anchor or anchor in [h.lower().replace("`", "").replace(" ", "-") for h in headings], target
