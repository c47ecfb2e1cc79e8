"""Runs only on the oldest Kubernetes that the chart names, by `make test-oldest`."""

import json

import yaml

from finetune_api import FineTuneJob
from finetune_api.crd import schema_of
from jobs import DATA_VOLUME, document
from kube import CHART
from played_pods import start
from waiting import eventually


def test_the_chart_installs_and_takes_a_job(space):
    version = json.loads(space.kubectl("version", "-o", "json").stdout)["serverVersion"]["gitVersion"]
    oldest = yaml.safe_load((CHART / "Chart.yaml").read_text())["kubeVersion"]
    assert oldest == f">={version.removeprefix('v').rpartition('.')[0]}.0-0"
    assert len(start(space)) == 2


def test_a_stored_job_whose_output_has_another_variable_still_gets_its_status(space):
    """Before 1.33, a write of the status must also pass the rules of the fields that it leaves alone."""
    place = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/output/x-kubernetes-validations"
    rules = schema_of(FineTuneJob)["properties"]["spec"]["properties"]["output"]["x-kubernetes-validations"]
    stored = document(volumes=[DATA_VOLUME], output="/data/${USER}")

    def set_rules(value):
        patch = json.dumps([{"op": "add", "path": place, "value": value}])
        space.kubectl("patch", "crd/finetunejobs.finetune.dev", "--type=json", "-p", patch)
        other = stored | {"metadata": {"name": "other"}}
        eventually(lambda: bool(space.apply(other, "--dry-run=server", check=False).returncode) == bool(value))

    set_rules([])
    space.apply(stored)
    set_rules(rules)
    space.patch("ftj", "job", {"spec": {"suspend": True}})
    assert space.await_reason("Suspended")["phase"] == "Suspended"
