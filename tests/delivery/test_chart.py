"""What the chart renders. tests/control_plane/test_chart.py installs it."""

import json
import subprocess

import pytest

from finetune_api import names
from finetune_api.kubectl_yaml import parse_documents
from finetune_api.validation import parse
from finetune_operator.controller.config import Config
from finetune_operator.pods.scheduling import DIALECTS
from jobs import trainer
from kube import CHART, EVERY_OPTION, RELEASE

pytestmark = pytest.mark.integration

HELMS = ["helm3", "helm"]
DIGEST = "sha256:" + "0123456789abcdef" * 4


def template(*flags, program="helm", values=None):
    command = [program, "template", RELEASE, CHART, "--values=-", *flags]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True, check=False)


def render(*flags, program="helm", **values):
    done = template(*flags, program=program, values=values)
    assert not done.returncode, done.stderr
    return parse_documents(done.stdout.encode())


def the(kind, objects):
    (found,) = (item for item in objects if item["kind"] == kind)
    return found


def config_of(objects):
    return parse(Config, *parse_documents(the("ConfigMap", objects)["data"]["config.yaml"].encode()))


def runtimes_of(objects):
    return {runtime.metadata.name: runtime.spec.as_written() for runtime in config_of(objects).wanted_runtimes()}


def pod_of(objects):
    return the("Deployment", objects)["spec"]["template"]


def test_helm_3_and_4_lint_the_chart_and_render_the_same():
    for program in HELMS:
        subprocess.run([program, "lint", "--strict", CHART], check=True)
    three, four = (render(program=program, **EVERY_OPTION) for program in HELMS)
    assert three == four


@pytest.mark.parametrize("program", HELMS)
@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("allow.hostPath=true", ["allow", "hostPath", "not allowed"]),
        ("allow.maxNodes=0", ["maxNodes", "1"]),
        ("replicas=two", ["replicas", "integer"]),
        ("logFormat=xml", ["logFormat", "text", "json"]),
        ("namespaces={Team_A}", ["namespaces", "pattern"]),
        ("namespaces={a,a}", ["namespaces", "items"]),
        ("namespaces={" + ",".join(f"n{number}" for number in range(101)) + "}", ["namespaces", "100"]),
        ("images.digests.finetune-operator=abc", ["digests", "sha256:"]),
        (f"images.digests.trainer={DIGEST}", ["must be one of", "finetune-trainer-cpu"]),
        ("networkPolicy.apiServerCidrs={10.0.0.1}", ["apiServerCidrs", "pattern"]),
        ("runtimes.torch-cpu.podTemplate.spec.contaners=x", ["torch-cpu", "contaners", "not allowed"]),
        ("runtimes.own.image=x,runtimes.own.launcher=slurm", ["launcher", "torchrun", "mpi", "mlx", "plain"]),
        ("runtimes.own.launcher=plain", ["runtimes.own needs an image", "torch-cpu, torch-cuda"]),
        ("runtimes.own.image=x,runtimes.own.default=true", ["own and torch-cpu are each the default for the CPU"]),
        ("images.registry=https://example.com/ml", ["registry", "pattern"]),
        ("installRuntimes=false,runtimes.own.image=x", ["need installRuntimes"]),
        # As after `--reuse-values` from a chart that had no such switch. Taken as off, it would drop the CRDs.
        ("installCrds=null", ["installCrds"]),
    ],
    ids=lambda value: value[:50] if isinstance(value, str) else "",
)
def test_a_bad_value_is_refused_and_named(program, setting, words):
    done = template(f"--set={setting}", program=program)
    assert done.returncode
    assert [word for word in words if word not in done.stderr] == [], done.stderr


def test_empty_labels_and_a_parent_charts_switch_are_taken():
    on = "monitoring.prometheusRule.enabled=true,monitoring.dashboard.enabled=true"
    objects = render(f"--set={on},monitoring.labels=null,monitoring.dashboard.labels=null,enabled=true")
    assert the("PrometheusRule", objects)["metadata"]["labels"] == the("Deployment", objects)["metadata"]["labels"]


def test_an_own_runtime_can_be_the_default_in_place_of_a_bundled_one():
    runtimes = runtimes_of(render(runtimes={"own": {"image": "x", "default": True}, "torch-cpu": {"default": False}}))
    assert [name for name, spec in sorted(runtimes.items()) if spec.get("default")] == ["own", "torch-cuda"]


def test_a_release_name_that_no_service_can_have_is_refused():
    done = subprocess.run(["helm", "template", "1st.ml", CHART], capture_output=True, text=True, check=False)
    assert "must start with a letter and have no dot" in done.stderr


def test_values_reach_the_config_and_the_deployment():
    placement = {"nodeSelector": {"pool": "system"}, "tolerations": [{"key": "system", "operator": "Exists"}]}
    allow = dict.fromkeys(["hostPaths", "hostNamespaces", "privileges", "root"], True)
    allow |= {"capabilities": ["IPC_LOCK"], "serviceAccounts": ["*"]}
    objects = render(
        allow=allow, progressIntervalSeconds=2.5, replicas=3, resources={"limits": {"memory": "1Gi"}}, **placement
    )
    config, pod = config_of(objects), pod_of(objects)["spec"]
    assert allow.items() <= config.allow.as_written().items()
    assert (config.progress_interval_seconds, the("Deployment", objects)["spec"]["replicas"]) == (2.5, 3)
    assert placement.items() <= pod.items()
    assert pod["containers"][0]["resources"]["limits"] == {"memory": "1Gi"}


def test_the_registry_the_tag_digests_and_pull_secrets_reach_the_images():
    objects = render(
        images={
            "registry": "example.com:5000/ml/",
            "tag": "7",
            "digests": {"finetune-operator": DIGEST, "finetune-trainer-cuda": DIGEST},
            "pullPolicy": "Always",
            "pullSecrets": ["system"],
            "runtimePullSecrets": ["team"],
        }
    )
    pod, runtimes = pod_of(objects)["spec"], runtimes_of(objects)
    assert pod["containers"][0]["image"] == f"example.com:5000/ml/finetune-operator:7@{DIGEST}"
    assert (pod["containers"][0]["imagePullPolicy"], pod["imagePullSecrets"]) == ("Always", [{"name": "system"}])
    assert {name: spec["image"] for name, spec in runtimes.items()} == {
        "deepspeed": "example.com:5000/ml/finetune-trainer-deepspeed:7",
        **{name: f"example.com:5000/ml/finetune-trainer-{name}:7" for name in ("mpi", "mlx")},
        "torch-cpu": "example.com:5000/ml/finetune-trainer-cpu:7",
        "torch-cuda12": "example.com:5000/ml/finetune-trainer-cuda12:7",
        "torch-cuda": f"example.com:5000/ml/finetune-trainer-cuda:7@{DIGEST}",
    }
    for name, bundled in runtimes_of(render()).items():
        wanted = bundled["podTemplate"]["spec"] | {"imagePullSecrets": [{"name": "team"}]}
        assert runtimes[name]["podTemplate"]["spec"] == wanted


def test_values_add_change_and_remove_runtimes():
    variable = {"name": "NOTE", "value": 'it\'s {{ .Release.Name }}: "$(HOME)"\n---\n語'}
    own = {"image": "example.com/own:1", "launcher": "none"}
    changes = {"own": own, "torch-cpu": {"podTemplate": trainer(env=[variable])}, "torch-cuda": {"enabled": False}}
    expected = runtimes_of(render()) | {"own": own}
    expected["torch-cpu"]["podTemplate"]["spec"]["containers"][0]["env"] = [variable]
    del expected["torch-cuda"]
    assert runtimes_of(render(runtimes=changes)) == expected


def test_the_operator_is_confined_probed_and_drained_one_at_a_time():
    objects = render(podLabels={"team": "ml", "app.kubernetes.io/name": "other"}, logFormat="json")
    pod = pod_of(objects)
    (container,) = pod["spec"]["containers"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert "--log-format=json" in container["args"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["httpGet"] == {"path": "/healthz", "port": container["ports"][0]["name"]}
    budget = the("PodDisruptionBudget", objects)["spec"]
    assert budget["maxUnavailable"] == 1
    assert (budget["selector"]["matchLabels"] | {"team": "ml"}).items() <= pod["metadata"]["labels"].items()
    without = render(podDisruptionBudget={"enabled": False})
    assert not {"PodDisruptionBudget", "NetworkPolicy"} & {item["kind"] for item in without}


def test_a_change_of_the_configuration_restarts_the_operator():
    assert pod_of(render(allow={"maxNodes": 8})) != pod_of(render())


def test_the_network_policy_opens_only_the_api_server_progress_and_metrics():
    closed = the("NetworkPolicy", render(networkPolicy={"enabled": True}))["spec"]
    assert (closed["policyTypes"], closed.get("ingress")) == (["Ingress", "Egress"], None)
    assert closed["egress"][1]["to"][0]["namespaceSelector"] == {}

    scrapers = [{"podSelector": {"matchLabels": {"app": "prometheus"}}}]
    settings = {"enabled": True, "metricsFrom": scrapers, "apiServerCidrs": ["10.0.0.2/32"], "apiServerPorts": [8443]}
    objects = render(networkPolicy=settings, namespaces=["team"])
    policy = the("NetworkPolicy", objects)["spec"]
    assert policy["podSelector"] == the("Deployment", objects)["spec"]["selector"]
    assert policy["ingress"] == [{"from": scrapers, "ports": [{"port": "metrics", "protocol": "TCP"}]}]
    api_server, jobs = policy["egress"]
    assert api_server == {"to": [{"ipBlock": {"cidr": "10.0.0.2/32"}}], "ports": [{"port": 8443, "protocol": "TCP"}]}
    assert jobs["ports"] == [{"port": names.PROGRESS_PORT, "protocol": "TCP"}]
    (peer,) = jobs["to"]
    assert peer["podSelector"]["matchExpressions"] == [{"key": names.JOB_UID_LABEL, "operator": "Exists"}]
    assert peer["namespaceSelector"]["matchExpressions"][0]["values"] == ["team"]


@pytest.mark.parametrize("schedulers", [[], *([kind] for kind in DIALECTS)])
def test_the_operator_has_rights_only_to_the_pod_groups_of_chosen_schedulers(schedulers):
    objects = render(gangScheduling=dict.fromkeys(schedulers, True))
    rules = [rule for item in objects for rule in item.get("rules", []) if "podgroups" in rule["resources"]]
    assert [rule["apiGroups"] for rule in rules] == [DIALECTS[kind].api_version.split("/")[:1] for kind in schedulers]


def test_the_named_scrapers_reach_the_jobs_beside_the_operator():
    scrapers = [{"podSelector": {"matchLabels": {"app": "prometheus"}}}]
    assert (
        config_of(render(jobNetworkPolicy={"metricsFrom": scrapers})).job_network_policy.progress_from[1:] == scrapers
    )


def test_for_openshift_no_pod_names_a_user_or_a_group():
    def names_one(objects):
        return any(field in str(objects) for field in ("runAsUser", "runAsGroup", "fsGroup"))

    assert (names_one(render()), names_one(render(runtimeUser=False))) == (True, False)


def test_the_right_to_workloads_can_be_withheld():
    assert ["kueue" in str(render(installCrds=False, readKueueWorkloads=x)) for x in (True, False)] == [True, False]


def test_a_further_release_leaves_crds_and_runtimes_to_the_first():
    objects = render(installCrds=False, installRuntimes=False, aggregateRoles=False, namespaces=["team"])
    assert "CustomResourceDefinition" not in {item["kind"] for item in objects}
    assert runtimes_of(objects) == {}
    roles = {item["metadata"]["name"]: item for item in objects if item["kind"] == "ClusterRole"}
    assert [(rule["resources"], rule["verbs"]) for rule in roles[RELEASE]["rules"]] == [
        (["finetuneruntimes"], ["list", "watch"])
    ]
    assert "true" not in {value for role in roles.values() for value in role["metadata"]["labels"].values()}


def test_the_operator_has_no_rate_limit_unless_a_value_sets_one():
    limits = [config_of(render(**values)).api_requests_per_second for values in ({}, {"apiRequestsPerSecond": 20})]
    assert limits == [0, 20]
