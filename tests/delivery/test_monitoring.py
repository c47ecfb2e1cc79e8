"""The chart's alerts under promtool, its monitoring values, and the page about them."""

import json
import re
from dataclasses import dataclass

import pytest
from prometheus_client import REGISTRY, generate_latest

import finetune_operator.__main__  # noqa: F401  # which fills the registry
from finetune_api.status import Progress
from finetune_trainer.launcher.status_server import NodeCollector
from finetune_trainer.runtime.channel import WorkerChannel
from jobs import ROOT
from prometheus import alerts_of, promtool, render

pytestmark = pytest.mark.integration

PAGE = (ROOT / "docs/monitoring.md").read_text()
OPERATOR = 'namespace="finetune-system", job="finetune-operator"'
SYSTEM = {"namespace": "finetune-system"}
FAILED = 'job_namespace="team", finetune_job="squad", reason="Diverged"'
JOB = {"namespace": "team", "finetune_job": "squad"}


def operator(name, values, labels='pod="a"'):
    return {"series": f"finetune_operator_{name}{{{OPERATOR}, {labels}}}", "values": values}


def trainer(name, values):
    labels = 'namespace="team", finetune_job="squad", job="finetune-system/finetune-operator"'
    return {"series": f"{name if name == 'up' else f'finetune_trainer_{name}'}{{{labels}}}", "values": values}


def stuck_at(step, total=None, age="3000+60x40"):
    known = [trainer("total_steps", f"{total}x40")] if total else []
    return [trainer("step_age_seconds", age), trainer("step", f"{step}x40"), *known]


@dataclass
class Case:
    """Samples are a minute apart, and the alert is looked at after 40. Without labels, it must not fire."""

    alert: str
    name: str
    series: list
    labels: dict | None = None
    description: str | None = None


STANDING_BY = operator("leader", "0x40", 'pod="b"')
LEADING = operator("leader", "1x40")
NO_LEADER = SYSTEM | {"job": "finetune-operator"}
CASES = [
    Case("FineTuneOperatorHasNoLeader", "all stand by", [STANDING_BY], NO_LEADER),
    Case("FineTuneOperatorHasNoLeader", "all are gone", [operator("leader", "1x30 stale")], NO_LEADER),
    Case("FineTuneOperatorHasNoLeader", "one leads", [LEADING, STANDING_BY]),
    Case("FineTuneOperatorHasNoLeader", "a failover", [operator("leader", "1x38 stale"), STANDING_BY]),
    Case(
        "FineTuneOperatorApiErrors",
        "server errors",
        [operator("api_errors_total", "0+30x40", 'code="503"')],
        SYSTEM,
        "0.50 requests a second get no answer, 401, 429 or a server error.",
    ),
    Case("FineTuneOperatorApiErrors", "conflicts", [operator("api_errors_total", "0+30x40", 'code="409"')]),
    Case("FineTuneOperatorApiErrors", "a short outage", [operator("api_errors_total", "0x36 60x3", 'code="none"')]),
    Case(
        "FineTuneOperatorPassesFail",
        "one job at the longest pause",
        [operator("reconcile_errors_total", "0+6x40")],
        SYSTEM,
        "0.10 passes a second fail. The log of the leader names the job and the error.",
    ),
    Case("FineTuneOperatorPassesFail", "now and then", [operator("reconcile_errors_total", "0+1x40")]),
    Case(
        "FineTuneOperatorFallsBehind",
        "the leader's queue",
        [LEADING, operator("queue_depth", "80x40")],
        SYSTEM,
        "80 jobs wait for a reconcile, so restarts and statuses are late.",
    ),
    Case(
        "FineTuneOperatorFallsBehind",
        "the other's queue",
        [LEADING, STANDING_BY, operator("queue_depth", "0x40"), operator("queue_depth", "80x40", 'pod="b"')],
    ),
    Case(
        "FineTuneJobsCannotStart",
        "a quota",
        [operator("waiting_jobs", "2x40", 'reason="PodRefused"')],
        SYSTEM | {"reason": "PodRefused"},
        "Jobs that wait with the reason PodRefused: 2.",
    ),
    Case("FineTuneJobsCannotStart", "a queue", [operator("waiting_jobs", "2x40", 'reason="Queued"')]),
    Case("FineTuneJobsCannotStart", "a scale-up", [operator("waiting_jobs", "0x25 1x14", 'reason="Unschedulable"')]),
    Case(
        "FineTuneJobsRestartOften",
        "lost nodes",
        [operator("restarts_total", "0x20 12x19", 'reason="Disrupted"')],
        SYSTEM | {"reason": "Disrupted"},
        "About 12 attempts ended with Disrupted in the last hour.",
    ),
    Case("FineTuneJobsRestartOften", "a few", [operator("restarts_total", "50x20 53x19", 'reason="Disrupted"')]),
    Case("FineTuneJobsRestartOften", "edits", [operator("restarts_total", "0+1x40", 'reason="SpecChanged"')]),
    Case(
        "FineTuneJobsFailed",
        "the first failure",
        [operator("job_failure_timestamp_seconds", "_x35 2100x5", FAILED)],
        SYSTEM | {"job_namespace": "team", "finetune_job": "squad", "reason": "Diverged"},
        "team/squad failed with Diverged.",
    ),
    Case("FineTuneJobsFailed", "long ago", [operator("job_failure_timestamp_seconds", "_x10 600x30", FAILED)]),
    Case("FineTuneJobIsNotAdvancing", "midway", stuck_at(5, 10), JOB, "team/squad has taken no step for 1h 30m 0s."),
    Case("FineTuneJobIsNotAdvancing", "no total", stuck_at(5), JOB, "team/squad has taken no step for 1h 30m 0s."),
    Case("FineTuneJobIsNotAdvancing", "after the last step", stuck_at(10, 10)),
    Case("FineTuneJobIsNotAdvancing", "a long evaluation", stuck_at(5, 10, age="0+60x40")),
    Case(
        "FineTuneCheckpointIsOld",
        "no saves",
        [trainer("checkpoint_age_seconds", "3000+60x40")],
        JOB,
        "team/squad has saved no checkpoint for 1h 30m 0s.",
    ),
    Case("FineTuneCheckpointIsOld", "saved since", [trainer("checkpoint_age_seconds", "3000+60x35 0+60x4")]),
    Case(
        "FineTuneJobCannotBeScraped",
        "shut out",
        [trainer("up", "0x40")],
        JOB,
        "The other alerts are blind to team/squad.",
    ),
    Case("FineTuneJobCannotBeScraped", "a moment", [trainer("up", "1x37 0x2")]),
]


@pytest.fixture(scope="module")
def objects():
    return render()


def test_each_alert_fires_when_it_should_and_only_then(objects, tmp_path):
    alerts = alerts_of(objects)
    assert {(case.alert, bool(case.labels)) for case in CASES} == {
        (a, fires) for a in alerts for fires in (True, False)
    }

    def as_test(case):
        rule = alerts[case.alert]
        annotations = rule["annotations"] | ({"description": case.description} if case.description else {})
        expected = [{"exp_labels": rule["labels"] | case.labels, "exp_annotations": annotations}] if case.labels else []
        look = {"eval_time": "40m", "alertname": case.alert, "exp_alerts": expected}
        return {"name": case.name, "interval": "1m", "input_series": case.series, "alert_rule_test": [look]}

    (tmp_path / "rules.json").write_text(json.dumps(objects["PrometheusRule"]["spec"]))
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": ["rules.json"], "tests": list(map(as_test, CASES))}))
    promtool("test", "rules", tmp_path / "test.json")


def test_values_choose_namespaces_labels_and_alerts(objects):
    chosen = render(
        "namespaces={one,two}",
        "monitoring.labels.release=stack",
        "monitoring.prometheusRule.disabledAlerts={FineTuneJobsFailed}",
    )
    assert objects["PodMonitor"]["spec"]["namespaceSelector"] == {"any": True}
    assert chosen["PodMonitor"]["spec"]["namespaceSelector"] == {"matchNames": ["one", "two"]}
    assert alerts_of(objects).keys() - alerts_of(chosen).keys() == {"FineTuneJobsFailed"}
    labelled = {kind for kind, found in chosen.items() if found["metadata"]["labels"].get("release") == "stack"}
    assert labelled == {"ServiceMonitor", "PodMonitor", "PrometheusRule"}
    assert chosen["ConfigMap"]["metadata"]["labels"]["grafana_dashboard"] == "1"


def test_an_unknown_alert_cannot_be_disabled():
    with pytest.raises(AssertionError, match=r'there is no alert "Nope"\. There are: FineTuneOperatorHasNoLeader, '):
        render("monitoring.prometheusRule.disabledAlerts={Nope}")


def test_the_page_has_every_metric_and_alert_and_no_others(objects, tmp_path):
    channel = WorkerChannel(tmp_path)
    numbers = {name: 1 for name in Progress.model_fields if name not in ("summary", "metrics")}
    channel.send_progress(Progress(**numbers), tokens_per_second=1)
    of_trainer = generate_latest(NodeCollector(channel, 1, has_output=True)).decode()
    ours = [family for family in REGISTRY.collect() if family.name.startswith("finetune_")]
    served = {family.name + "_total" * (family.type == "counter") for family in ours}
    served |= set(re.findall(r"^finetune_\w+", of_trainer, re.MULTILINE))

    assert set(re.findall(r"^\| `(finetune_(?:operator|trainer)_\w+)", PAGE, re.MULTILINE)) == served
    assert set(re.findall(r"^\| `(FineTune\w+)`", PAGE, re.MULTILINE)) == set(alerts_of(objects))
    promtool("check", "metrics", send=of_trainer)
