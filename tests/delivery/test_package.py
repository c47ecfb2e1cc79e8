"""A release: its files away from the checkout, and the workflow that publishes it."""

import hashlib
import json
import os
import re
import site
import subprocess
import sys
import tarfile
import venv
from importlib.metadata import version

import pytest
import yaml

from finetune_api.names import RELEASE
from jobs import ROOT, document, reviews
from training import recipe_for

PIP = [sys.executable, "-m", "pip", "--quiet"]
VERSION = version("finetune-operator")
WHEEL = f"finetune_operator-{VERSION}-py3-none-any.whl"


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([ROOT / "hack/dist.sh", folder, "example.com/ml"], check=True)
    return folder


@pytest.mark.integration
def test_the_base_install_is_light_and_with_the_trainer_it_trains(dist, tmp_path, tiny):
    venv.create(tmp_path / "venv")
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/finetune"
    install = ["install", "--no-compile", "-c", ROOT / "constraints.txt", dist / WHEEL]
    subprocess.run([*PIP, "--python", python, *install], check=True)
    (packages,) = (tmp_path / "venv/lib").glob("*/site-packages")
    assert not {"torch", "kopf", "numpy"} & {path.name for path in packages.iterdir()}
    job = document(recipe=recipe_for(tmp_path, tiny, reviews(8), maxSteps=1), output="out")
    (tmp_path / "job.yaml").write_text(json.dumps(job))

    def finetune(*arguments):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run([command, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert "kind: Pod" in finetune("render", "job.yaml").stdout
    refused = finetune("run", "job.yaml")
    assert (refused.returncode, "[trainer] extra" in refused.stderr) == (2, True)

    # Lends torch. A path file's folders are not searched for further path files, so the checkout stays out.
    (packages / "lent.pth").write_text(site.getsitepackages()[0])
    run = finetune("run", "job.yaml")
    assert run.returncode == 0, run.stderr
    assert (tmp_path / "out/model/model.safetensors").is_file()


def test_there_is_one_version():
    chart = yaml.safe_load((ROOT / "helm/finetune-operator/Chart.yaml").read_text())
    places = ["runtimes/*.yaml", "examples/**/*.yaml", "*/Dockerfile", "docs/*.md", "README.md"]
    files = [file for place in places for file in ROOT.glob(place)]
    tags = {tag for file in files for tag in re.findall(r"finetune-[a-z-]+:(\d[\d.]*\d)", file.read_text())}
    assert tags | {chart["version"], chart["appVersion"], RELEASE} == {VERSION}


@pytest.mark.integration
def test_a_release_has_that_version_and_its_registry_throughout(dist):
    chart, manifest = (f"finetune-operator-{VERSION}.{ending}" for ending in ("tgz", "yaml"))
    files = [chart, manifest, WHEEL, f"finetune_operator-{VERSION}.tar.gz"]
    assert sorted(path.name for path in dist.iterdir()) == sorted([*files, "SHA256SUMS"])
    sums = {f"{hashlib.sha256((dist / name).read_bytes()).hexdigest()}  {name}" for name in files}
    assert set((dist / "SHA256SUMS").read_text().splitlines()) == sums

    with tarfile.open(dist / chart) as archive:
        about, values = (
            yaml.safe_load(archive.extractfile(f"finetune-operator/{name}")) for name in ("Chart.yaml", "values.yaml")
        )
    assert (about["version"], about["appVersion"], values["images"]["registry"]) == (VERSION, VERSION, "example.com/ml")

    workflow = yaml.safe_load((ROOT / ".github/workflows/ci.yaml").read_text())
    published = [image["name"] for image in workflow["jobs"]["images"]["strategy"]["matrix"]["include"]]
    used = re.findall(r' image: "?([^\s"]+)', (dist / manifest).read_text())
    assert sorted(used) == sorted(f"example.com/ml/{name}:{VERSION}" for name in published)


def test_a_registry_that_is_none_is_refused(tmp_path):
    done = subprocess.run([ROOT / "hack/dist.sh", tmp_path, "https://example.com/ml"], capture_output=True, text=True)
    assert (done.returncode, "should look like registry.example.com/ml" in done.stderr) == (2, True)


@pytest.mark.integration
def test_actionlint_passes_the_workflow():
    subprocess.run(["actionlint", ROOT / ".github/workflows/ci.yaml"], check=True)
