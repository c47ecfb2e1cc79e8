"""What the API server makes of the generated CRDs."""

import pytest
import yaml

from finetune_api import FineTuneJob
from finetune_api.tasks import METRICS, TASKS
from finetune_api.validation import InvalidResource, parse
from job_cases import INVALID, VALID
from jobs import ROOT, document
from kube import Namespace
from training import finetune

DRY = "--dry-run=server"
DEFAULT = Namespace("default")
FIELDS_OF_SOME_TASKS = {f"data.columns.{column}": 0 for task in TASKS.values() for column in task.columns} | {
    "chatTemplate": "x",
    "generation": {},
    "data.blankAnswers": "unlabelled",
    "data.columns.labels": [0, 1],
    "data.labelNames": ["a", "b"],
    "data.labelSeparator": ",",
    "data.positiveLabel": 0,
    "data.systemPrompt": "x",
    "data.unlabelled": [],
    "training.balanceClasses": False,
    "training.classWeights": {},
    "training.docStride": 0,
    "training.maxAnswerLength": 1,
}


@pytest.mark.parametrize("case", INVALID)
def test_a_wrong_job_is_refused_by_its_field(case):
    changes, mention = INVALID[case]
    done = DEFAULT.apply(document(changes=changes), DRY, check=False)
    assert done.returncode == 1
    assert mention in done.stderr


@pytest.mark.parametrize("case", VALID)
def test_a_right_job_is_taken(case):
    assert "created" in DEFAULT.apply(document(changes=VALID[case]), DRY).stdout


@pytest.mark.parametrize("task", TASKS)
def test_the_server_and_the_models_refuse_exactly_the_fields_and_metrics_of_other_tasks(task):
    schema = TASKS[task]
    own = {*schema.fields, *(f"data.columns.{column}" for column in schema.columns)}
    assert own <= FIELDS_OF_SOME_TASKS.keys()
    settings = [(path, value, path in own) for path, value in FIELDS_OF_SOME_TASKS.items()]
    settings += [("training.bestMetric", metric, metric in ("loss", *schema.metrics)) for metric in METRICS]
    base = {"spec.recipe.task": task, "spec.recipe.data.eval": "/e"}
    jobs = [document(f"job-{n}", base | {f"spec.recipe.{path}": value}) for n, (path, value, _) in enumerate(settings)]
    done = DEFAULT.apply(yaml.safe_dump_all(jobs), DRY, check=False)
    for job, (path, _, is_own) in zip(jobs, settings, strict=True):
        name = job["metadata"]["name"]
        if is_own:
            parse(FineTuneJob, job)
            assert f"/{name} created" in done.stdout
            continue
        with pytest.raises(InvalidResource, match=f"^spec.recipe: {path} (is only )?for ") as refused:
            parse(FineTuneJob, job)
        (line,) = (line for line in done.stderr.splitlines() if f'"{name}"' in line)
        assert line.endswith(str(refused.value).removeprefix("spec.recipe"))


@pytest.mark.parametrize(
    "path", [*sorted(ROOT.glob("examples/*.yaml")), ROOT / "examples/demo/job.yaml"], ids=lambda path: path.name
)
def test_an_example_and_what_it_renders_are_taken(space, path):
    assert "created" in space.apply(path.read_text(), DRY).stdout
    nodes = yaml.safe_load(path.read_text())["spec"].get("nodes", 1)
    assert space.apply(finetune("render", path).stdout, DRY).stdout.count("created") == 1 + nodes


def test_explain_describes_a_field_and_its_default():
    explained = DEFAULT.kubectl("explain", "ftj.spec.recipe.training.learningRate").stdout
    assert "The peak learning rate of AdamW. Default: 5e-05." in explained
