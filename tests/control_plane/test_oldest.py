"""Runs only on the oldest Kubernetes that the chart names, by `make test-oldest`."""

import json

import yaml

from kube import CHART
from played_pods import start


def test_the_chart_installs_and_takes_a_job(space):
    version = json.loads(space.kubectl("version", "-o", "json").stdout)["serverVersion"]["gitVersion"]
    oldest = yaml.safe_load((CHART / "Chart.yaml").read_text())["kubeVersion"]
    assert oldest == f">={version.removeprefix('v').rpartition('.')[0]}.0-0"
    assert len(start(space)) == 2
