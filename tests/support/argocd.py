"""A real Argo CD: its scripts for one resource through its command line, or its controller beside the test cluster."""

import contextlib
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml

from jobs import ROOT
from kube import Namespace, cluster_folder, kubeconfig
from waiting import eventually

COMPONENT = ROOT / "argocd"
EXAMPLES = ROOT / "examples/argocd"
SETTINGS = yaml.safe_load((COMPONENT / "argocd-cm.yaml").read_text())["data"]
_REDIS = ["--redis", "127.0.0.1:6379"]


class Health(NamedTuple):
    status: str
    message: str


def health(resource):
    return Health(*re.fullmatch(r"(?s)STATUS: (\w+)\nMESSAGE: (.*)\n", _override("health", resource)).groups())


def offered_actions(resource):
    return re.findall(r"(?m)^(\w+) +false$", _override("list-actions", resource))


def changed_by(action, resource):
    """The lines of the resource's YAML that the action adds or removes."""
    return [" ".join(line.split()) for line in re.findall("(?m)^[<>].*", _override("run-action", resource, action))]


def _override(verb, resource, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "resource.yaml")).write_text(yaml.safe_dump(resource))
        command = ["argocd", "admin", "settings", "resource-overrides", verb, file, *arguments]
        command += ["--argocd-cm-path", COMPONENT / "argocd-cm.yaml"]
        environment = os.environ | {"HOME": folder, "KUBECONFIG": os.devnull}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


class ArgoCd:
    """It syncs from one Git repository, in `repository`."""

    def __init__(self, folder):
        self.space, self.repository = Namespace("argocd"), folder / "repository"
        subprocess.run(["git", "init", "-q", "-b", "main", self.repository], check=True)

    def git(self, *arguments):
        command = ["git", "-C", self.repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output([*command, *arguments], text=True).strip()

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "-qm", "change")
        return self.git("rev-parse", "HEAD")

    def add(self, example, namespace, **source):
        """Applies one of the example Applications, pointed at the repository."""
        application = yaml.safe_load((EXAMPLES / example).read_text())
        application["spec"]["source"] |= {"repoURL": f"file://{self.repository}", **source}
        application["spec"]["destination"]["namespace"] = namespace
        self.space.apply(application)

    def await_state(self, name, sync, health=None, seconds=300):
        """Returns the Application's status, once it is so for the latest commit."""
        self.space.kubectl("annotate", "--overwrite", f"application/{name}", "argocd.argoproj.io/refresh=hard")
        revision = self.git("rev-parse", "HEAD")

        def reached():
            status = self.space.get("application", name).get("status", {})
            found, operation = status.get("sync", {}), status.get("operationState", {})
            is_synced = (found.get("revision"), found.get("status")) == (revision, sync)
            has_tried = operation.get("syncResult", {}).get("revision") == revision
            return is_synced and has_tried and health in (None, status["health"]["status"]) and status

        try:
            return eventually(reached, seconds)
        except AssertionError:
            print(self.space.kubectl("get", "application", name, "-o", "yaml").stdout)
            raise


@contextlib.contextmanager
def running():
    """Its ports are in the test cluster's own network namespace."""
    (folder := cluster_folder() / "argocd").mkdir()
    argo = ArgoCd(folder)
    _install(argo.space)
    own = {"ARGOCD_FAKE_IN_CLUSTER": "true", "ARGOCD_GPG_ENABLED": "false", "KUBECONFIG": str(kubeconfig())}
    environment = os.environ | own | {"TMPDIR": str(folder), "HOME": str(folder)}
    programs = {
        "redis": ["redis-server", "--bind", "127.0.0.1", "--save", ""],
        "repo-server": ["argocd", "--address", "127.0.0.1", "--metrics-address", "127.0.0.1", *_REDIS],
        "application-controller": ["argocd", "--namespace", "argocd", "--repo-server", "127.0.0.1:8081", *_REDIS],
    }
    with contextlib.ExitStack() as stack:
        for name, command in programs.items():
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            chosen = environment | {"ARGOCD_BINARY_NAME": f"argocd-{name}"}  # the one binary is every component
            process = subprocess.Popen(command, env=chosen, cwd=folder, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
        yield argo


def _install(space):
    """Argo CD's own CRDs are not in its package, so these take any fields."""
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in ("Application", "AppProject"):
        plural = f"{kind.lower()}s"
        spec = {"group": "argoproj.io", "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        spec["versions"] = [{"name": "v1alpha1", "served": True, "storage": True, "schema": anything}]
        header = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        space.apply(header | {"metadata": {"name": f"{plural}.argoproj.io"}, "spec": spec})
        space.kubectl("wait", "--for=condition=Established", f"crd/{plural}.argoproj.io")
    space.kubectl("create", "namespace", space.name)
    space.kubectl("create", "configmap", "argocd-cm")
    space.kubectl("create", "secret", "generic", "argocd-secret", "--from-literal=server.secretkey=made-up")
    space.kubectl("label", "configmap/argocd-cm", "secret/argocd-secret", "app.kubernetes.io/part-of=argocd")
    space.kubectl("patch", "configmap", "argocd-cm", "--patch-file", COMPONENT / "argocd-cm.yaml")
    allowed = {"sourceRepos": ["*"], "destinations": [{"server": "*", "namespace": "*"}]}
    allowed["clusterResourceWhitelist"] = [{"group": "*", "kind": "*"}]
    space.apply(
        {"apiVersion": "argoproj.io/v1alpha1", "kind": "AppProject", "metadata": {"name": "default"}, "spec": allowed}
    )
