"""What the API server makes of the generated CRDs."""

import pytest
import yaml

from job_cases import INVALID, VALID
from jobs import ROOT, document
from kube import Namespace
from training import finetune

DRY = "--dry-run=server"
DEFAULT = Namespace("default")


@pytest.mark.parametrize("case", INVALID)
def test_a_wrong_job_is_refused_by_its_field(case):
    changes, mention = INVALID[case]
    done = DEFAULT.apply(document(changes=changes), DRY, check=False)
    assert done.returncode == 1
    assert mention in done.stderr


@pytest.mark.parametrize("case", VALID)
def test_a_right_job_is_taken(case):
    assert "created" in DEFAULT.apply(document(changes=VALID[case]), DRY).stdout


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
