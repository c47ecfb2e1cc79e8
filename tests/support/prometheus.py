"""The chart's monitoring objects, and a real Prometheus that is set up as the Prometheus Operator would from them."""

import contextlib
import json
import re
import subprocess
import urllib.parse
import urllib.request

import psutil
import yaml

from jobs import ROOT
from kube import CHART, RELEASE, SYSTEM
from waiting import eventually

_PROGRAMS = ROOT / ".work/prometheus/bin"
_PARTS = ("serviceMonitor", "podMonitor", "prometheusRule", "dashboard")


def render(*settings):
    """Returns the four monitoring objects, by kind."""
    values = [f"--set={setting}" for setting in (*(f"monitoring.{part}.enabled=true" for part in _PARTS), *settings)]
    files = [f"--show-only=templates/{path.name}" for path in CHART.glob("templates/monitoring*")]
    command = ["helm", "template", RELEASE, CHART, f"--namespace={SYSTEM}", *values, *files]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr
    return {document["kind"]: document for document in yaml.safe_load_all(done.stdout) if document}


def alerts_of(objects):
    return {rule["alert"]: rule for group in objects["PrometheusRule"]["spec"]["groups"] for rule in group["rules"]}


def dashboard_of(objects):
    return json.loads(objects["ConfigMap"]["data"]["finetune.json"])


def promtool(*arguments, send=None):
    done = subprocess.run([_PROGRAMS / "promtool", *arguments], input=send, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stdout + done.stderr


def _in_snake_case(fields):
    return {re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name): value for name, value in fields.items()}


def _keep(meta_label, value):
    name = re.sub(r"\W", "_", meta_label)
    return {"action": "keep", "source_labels": [f"__meta_kubernetes_{name}"], "regex": value}


def _copy(meta_label, label):
    return {"source_labels": [f"__meta_kubernetes_{meta_label}"], "target_label": label}


def scrape_config(monitor, kubeconfig):
    """A field that is not translated here is passed on in snake case, and Prometheus refuses one that it lacks."""
    spec, name = _in_snake_case(monitor["spec"]), "{namespace}/{name}".format(**monitor["metadata"])
    if monitor["kind"] == "ServiceMonitor":
        role, selected, port, (endpoint,) = "endpoints", "service", "endpoint_port_name", spec.pop("endpoints")
        naming = [_copy("service_name", "service"), _copy("service_name", "job")]
    else:
        role, selected, port, (endpoint,) = "pod", "pod", "pod_container_port_name", spec.pop("pod_metrics_endpoints")
        naming = [{"target_label": "job", "replacement": name}]
    endpoint = _in_snake_case(endpoint)
    scope = spec.pop("namespace_selector", {"matchNames": [monitor["metadata"]["namespace"]]})
    namespaces = [] if scope.get("any") else scope["matchNames"]
    selector = spec.pop("selector")
    assert all(one["operator"] == "Exists" for one in selector.get("matchExpressions", []))
    relabelings = [
        *(_keep(f"{selected}_label_{label}", value) for label, value in selector.get("matchLabels", {}).items()),
        *(_keep(f"{selected}_labelpresent_{one['key']}", "true") for one in selector.get("matchExpressions", [])),
        _keep(port, endpoint["port"]),
        _copy("namespace", "namespace"),
        _copy("pod_name", "pod"),
        _copy("pod_container_name", "container"),
        *naming,
        {"target_label": "endpoint", "replacement": endpoint.pop("port")},
        *map(_in_snake_case, endpoint.pop("relabelings", [])),
    ]
    discovery = {"role": role, "kubeconfig_file": str(kubeconfig), "namespaces": {"names": namespaces}}
    return {
        "job_name": f"{monitor['kind']}/{name}",
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": relabelings,
        "metric_relabel_configs": list(map(_in_snake_case, endpoint.pop("metric_relabelings", []))),
        "scrape_interval": endpoint.pop("interval"),
        **endpoint,
        **spec,
    }


class Prometheus:
    def __init__(self, address):
        self._address = address

    def get(self, path, parameters=None):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters or {})}"
        with urllib.request.urlopen(url, timeout=30) as response:
            return json.load(response)["data"]

    def query(self, expression):
        """Returns the labels and the value of each series that has a number."""
        found = self.get("query", {"query": expression})["result"]
        return [(series["metric"], float(series["value"][1])) for series in found if series["value"][1] != "NaN"]

    def values(self, expression):
        return sorted(value for _, value in self.query(expression))


@contextlib.contextmanager
def running_prometheus(folder, scrape_configs, rules):
    config = {"global": {"evaluation_interval": "1s"}, "rule_files": ["rules.json"], "scrape_configs": scrape_configs}
    (folder / "rules.json").write_text(json.dumps(rules))
    (folder / "config.json").write_text(json.dumps(config))
    flags = ["--config.file=config.json", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
    log = folder / "prometheus.log"

    def address():
        text = log.read_text()
        assert server.poll() is None, text
        sockets = psutil.Process(server.pid).net_connections() if "ready to receive" in text else []
        return next((f"127.0.0.1:{found.laddr.port}" for found in sockets if found.status == psutil.CONN_LISTEN), None)

    with (
        log.open("w") as file,
        subprocess.Popen([_PROGRAMS / "prometheus", *flags], cwd=folder, stderr=file) as server,
    ):
        try:
            yield Prometheus(eventually(address))
        finally:
            server.kill()
