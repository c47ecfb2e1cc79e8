"""The two controllers, each as a process of its own, and the same job as each of them takes it."""

import json
import os
import sys
import urllib.request
from abc import ABC, abstractmethod
from pathlib import Path

from benchmarks.reconciling.pods import Pods
from benchmarks.reconciling.server import CORE, Server, until
from finetune_api import FineTuneJob, names
from finetune_api.base import JsonObject
from finetune_api.validation import parse
from finetune_client.job_input import bundled_runtimes
from finetune_operator.planner.pod_spec import resolve_pod_spec
from finetune_operator.pods.manifests import build_pod, build_service
from hack.cluster.programs import Daemon, await_ready, run

_RELEASE = "finetune-operator"
_CHART = Path(__file__).parents[2] / "helm" / _RELEASE


def fine_tune_job(name: str, nodes: int) -> JsonObject:
    spec = {
        "nodes": nodes,
        "recipe": {"task": "question-answering", "model": "/data/model", "data": {"train": "/data/train.jsonl"}},
        "volumes": [{"name": "data", "claimName": "data", "mountPath": "/data"}],
        "output": f"/data/runs/{name}",
    }
    return {"apiVersion": names.API_VERSION, "kind": "FineTuneJob", "metadata": {"name": name}, "spec": spec}


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


class Controller(ABC):
    jobs_path: str
    _daemon: Daemon

    def __init__(self, folder: Path, server: Server, limit: int) -> None:
        """The limit is in requests a second, and 0 is none."""
        self._folder, self._server, self._limit = folder, server, limit

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    async def apply(self, name: str, nodes: int) -> None: ...

    @abstractmethod
    async def restart(self, name: str, pods: Pods) -> None:
        """Has it replace all pods of the one job that there is."""

    async def suspend(self, name: str, value: bool = True) -> None:
        await self._server.send("PATCH", f"{self.jobs_path}/{name}", {"spec": {"suspend": value}})

    def stop(self) -> None:
        self._daemon.process.terminate()
        self._daemon.process.wait()

    def cpu_seconds(self) -> float:
        return cpu_seconds(self._daemon.process.pid)

    def peak_mebibytes(self) -> float:
        status = Path(f"/proc/{self._daemon.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024


class Operator(Controller):
    """With the configuration and the rights that the chart gives its pod."""

    jobs_path = f"/apis/{names.API_VERSION}/namespaces/default/{names.JOB_PLURAL}"

    def __init__(self, folder: Path, server: Server, limit: int) -> None:
        super().__init__(folder, server, limit)
        self.spec: JsonObject = {}
        """Further fields of each job."""
        values = [f"--set=apiRequestsPerSecond={limit}"] if limit else []
        system = "--namespace=finetune-system"
        run("helm", "install", _RELEASE, _CHART, system, "--create-namespace", *values)
        config = json.loads(run("kubectl", system, "get", "configmap", _RELEASE, "--output=json"))
        (folder / "operator.yaml").write_text(config["data"]["config.yaml"])
        settings = json.loads((folder / "kubeconfig").read_text())
        settings["users"][0]["user"]["token"] = run("kubectl", system, "create", "token", _RELEASE).strip()
        (folder / "operator-kubeconfig").write_text(json.dumps(settings))

    def start(self) -> None:
        command = [sys.executable, "-m", "finetune_operator", "--config=operator.yaml"]
        self._daemon = Daemon(self._folder, "env", "KUBECONFIG=operator-kubeconfig", *command, name="operator")
        await_ready(lambda: self.metric("leader") == 1, self._daemon)

    def metric(self, name: str) -> float:
        """Summed over its labels, and 0 while the operator does not answer."""
        try:
            with urllib.request.urlopen("http://127.0.0.1:8080/metrics") as answer:
                lines = answer.read().decode().splitlines()
        except OSError:
            return 0
        starts = (f"finetune_operator_{name} ", f"finetune_operator_{name}{{")
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(starts))

    async def apply(self, name: str, nodes: int) -> None:
        job = fine_tune_job(name, nodes)
        await self._server.send("POST", self.jobs_path, job | {"spec": job["spec"] | self.spec})

    async def restart(self, name: str, pods: Pods) -> None:
        await pods.fail(max(pods.present))


class JobController(Controller):
    """It makes no Service, so the benchmark applies one with each Job, outside the controller's limit."""

    jobs_path = "/apis/batch/v1/namespaces/default/jobs"

    def __init__(self, folder: Path, server: Server, limit: int) -> None:
        super().__init__(folder, server, limit)
        job = parse(FineTuneJob, fine_tune_job("job", 2))
        self._pod = build_pod(job, resolve_pod_spec(job.spec, bundled_runtimes(), None, None), 1, 0)["spec"]
        del self._pod["hostname"]
        self._service = build_service(job)["spec"]

    def start(self) -> None:
        rate = self._limit or 10**6
        self._daemon = Daemon(
            self._folder,
            *("kube-controller-manager", "--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"),
            *("--controllers=job-controller", f"--kube-api-qps={rate}", f"--kube-api-burst={rate * 3 // 2}"),
            name="job-controller",
        )

    async def apply(self, name: str, nodes: int) -> None:
        service = self._service | {"selector": {"batch.kubernetes.io/job-name": name}}
        await self._server.send("POST", f"{CORE}/services", {"metadata": {"name": name}, "spec": service})
        template = {"spec": self._pod | {"subdomain": name}}
        spec = {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes, "template": template}
        await self._server.send("POST", self.jobs_path, {"metadata": {"name": name}, "spec": spec})

    async def restart(self, name: str, pods: Pods) -> None:
        """A Job replaces only the pod that failed, and after a back-off. This replaces all, with none."""
        await self.suspend(name)
        await until(lambda: not pods.present)
        await self.suspend(name, False)


CONTROLLERS: dict[str, type[Controller]] = {"operator": Operator, "peer": JobController}
