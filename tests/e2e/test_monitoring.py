"""A real Prometheus finds the operator and two jobs through the chart's monitors, and answers the chart's queries."""

import json
import re

import pytest

from jobs import DATA_VOLUME, document, reviews, runtime, script
from kube import RELEASE, SYSTEM, Namespace, kubeconfig
from prometheus import alerts_of, dashboard_of, render, running_prometheus, scrape_config
from waiting import eventually
from workbench import JOB_SECONDS

pytestmark = pytest.mark.throwaway

JSON_LOGS = [{"name": "FINETUNE_LOG_FORMAT", "value": "json"}]
# It fails at once, and in its second attempt when it is told to.
SCRIPT = """\
import os, time, finetune_trainer
while os.environ["FINETUNE_ATTEMPT"] == "2" and not os.path.exists("/data/test/enough"):
    finetune_trainer.report_progress(7, 10, loss=0.5)
    time.sleep(0.2)
raise KeyError
"""


@pytest.fixture(scope="module")
def objects():
    return render("monitoring.intervalSeconds=1")


@pytest.fixture
def prometheus(bench, objects, tmp_path):
    scrapes = [scrape_config(objects[kind], kubeconfig()) for kind in ("ServiceMonitor", "PodMonitor")]
    with running_prometheus(tmp_path, scrapes, objects["PrometheusRule"]["spec"]) as server:
        yield server
        for target in server.get("targets")["activeTargets"]:  # shown if the test failed
            print(target["labels"], target["health"], target["lastError"])


@pytest.fixture
def plain_runtime(bench):
    spec = bench.get("ftr", "torch-cpu")["spec"] | {"launcher": "plain", "default": False}
    bench.apply(runtime("monitored", **spec).as_written())
    yield "monitored"
    bench.kubectl("delete", "ftr", "monitored")


def test_every_query_of_the_dashboard_and_the_alerts_has_data(bench, objects, prometheus, plain_runtime):
    def await_values(expression, expected):
        print("Waiting for", expression, expected)
        eventually(lambda: prometheus.values(expression) == expected, JOB_SECONDS, pause=0.5)

    training = {"maxSteps": 100_000, "globalBatchSize": 3, "saveEverySteps": 50}
    bench.apply(bench.job(reviews(30), training=training, env=JSON_LOGS))
    await_values("finetune_operator_leader", [0, 1])
    written = script(source=SCRIPT)
    bench.apply(document("own", written, runtime=plain_runtime, nodes=2, backoffLimit=1, volumes=[DATA_VOLUME]))

    of_script, of_recipe = (f'{{namespace="{bench.name}", finetune_job="{name}"}}' for name in ("own", "job"))
    for name, value in {"step": 7, "total_steps": 10, "loss": 0.5, "attempt": 2}.items():
        await_values(f"max(finetune_trainer_{name}{of_script})", [value])
    await_values(f"up{of_script}", [1])
    assert prometheus.query(f"up{of_script}")[0][0]["pod"].endswith("-a2-n0")
    bench.run("touch", "/data/test/enough")
    await_values('ALERTS{alertname="FineTuneJobsFailed", finetune_job="own", alertstate="firing"}', [1])
    await_values(f'sum(finetune_operator_device_seconds_total{{job_namespace="{bench.name}"}}) > bool 0', [1])
    await_values(f'sum(finetune_operator_lost_seconds_total{{job_namespace="{bench.name}"}}) > bool 0', [1])
    await_values(f"finetune_trainer_checkpoint_step{of_recipe} >= bool 50", [1])

    dashboard = dashboard_of(objects)
    variables = {"$namespace": bench.name, "$job": "job", "$__rate_interval": "1m"}

    def filled(query):
        return re.sub(r"\$\w+", lambda name: variables[name[0]], query)

    queries = [filled(target["expr"]) for panel in dashboard["panels"] for target in panel.get("targets", [])]
    selectors = [found for rule in alerts_of(objects).values() for found in re.findall(r"\w+\{.*?\}", rule["expr"])]
    assert queries
    assert selectors
    assert [query for query in queries + selectors if not prometheus.query(query)] == []
    for variable in dashboard["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", filled(variable["query"])).groups()
        assert variables[f"${variable['name']}"] in prometheus.get(f"label/{label}/values", {"match[]": selector})
    assert {rule["health"] for group in prometheus.get("rules")["groups"] for rule in group["rules"]} == {"ok"}

    lines = [
        json.loads(line)
        for line in bench.kubectl("logs", "--selector=finetune.dev/job=job", "--tail=-1").stdout.splitlines()
    ]
    assert any(line["message"].startswith("step 1/100000") and line["job"] == "job" for line in lines)
    log = Namespace(SYSTEM).kubectl("logs", f"--selector=app.kubernetes.io/instance={RELEASE}", "--tail=-1").stdout
    about_script = [line for line in map(json.loads, log.splitlines()) if line.get("job") == "own"]
    assert any("KeyError" in line["message"] and line["namespace"] == bench.name for line in about_script)
