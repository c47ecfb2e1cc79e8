"""The objects that the planner builds."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune_api.names import RESERVED_VARIABLES
from finetune_operator.pods.naming import pod_name, service_name
from jobs import DATA_VOLUME, job, pod_spec, trainer
from simulation import Simulation


def objects(**options):
    return Simulation(**options).plan().create


def container(**options):
    return objects(**options)[1]["spec"]["containers"][0]


def variables(pod):
    return {variable["name"]: variable.get("value") for variable in pod["spec"]["containers"][0]["env"]}


def test_the_rendezvous():
    service, first, _, third = objects(nodes=3, processesPerNode=4)
    master = f"{first['spec']['hostname']}.{service['metadata']['name']}"
    expected = {"WORLD_SIZE": "12", "RANK": "8", "LOCAL_RANK": "0", "MASTER_ADDR": master, "MASTER_PORT": "29500"}
    expected |= {"PET_NNODES": "3", "PET_NPROC_PER_NODE": "4", "PET_NODE_RANK": "2"}
    expected |= {"PET_MASTER_ADDR": master, "PET_MASTER_PORT": "29500"}
    assert expected.items() <= variables(third).items()
    assert variables(third).keys() <= {*RESERVED_VARIABLES, "FINETUNE_RUN", "FINETUNE_LAUNCHER_TOKEN"}
    assert (third["spec"]["subdomain"], third["spec"]["restartPolicy"]) == (service["metadata"]["name"], "Never")
    assert (service["spec"]["clusterIP"], service["spec"]["publishNotReadyAddresses"]) == ("None", True)
    assert service["spec"]["selector"].items() <= third["metadata"]["labels"].items()
    assert third["metadata"]["labels"] == {
        "kueue.x-k8s.io/pod-group-name": f"{service['metadata']['name']}-a1",
        "sidecar.istio.io/inject": "false",
        "finetune.dev/job": "job",
        "finetune.dev/job-uid": "uid-1",
        "finetune.dev/attempt": "1",
        "finetune.dev/node": "2",
    }


def test_a_pod_has_shared_memory_and_no_token():
    spec = objects()[1]["spec"]
    (shm,) = (mount["name"] for mount in spec["containers"][0]["volumeMounts"] if mount["mountPath"] == "/dev/shm")
    assert {"name": shm, "emptyDir": {"medium": "Memory"}} in spec["volumes"]
    assert spec["automountServiceAccountToken"] is False


def test_the_trainer_is_sent_only_what_the_user_set():
    pod = objects(changes={"spec.recipe.training.seed": 1})[1]
    assert json.loads(variables(pod)["FINETUNE_ASSIGNMENT"])["recipe"]["training"] == {"seed": 1}


def test_dollars_in_users_text_are_doubled():
    pod = objects(env=[{"name": "A", "value": "$(HOME) $$"}], output="/data/$(X)", changes={"spec.recipe.model": "$m"})[
        1
    ]
    assert (variables(pod)["A"], variables(pod)["FINETUNE_OUTPUT"]) == ("$$(HOME) $$$$", "/data/$$(X)")
    assert '"$$m"' in variables(pod)["FINETUNE_ASSIGNMENT"]


@given(st.from_regex(r"[a-z0-9]([a-z0-9-]{0,29}[a-z0-9])?(\.[a-z0-9]{1,31})?", fullmatch=True))
def test_any_job_name_gives_valid_host_names(name):
    for host in (service_name(job(name)), pod_name(job(name), 99_999, 4095)):
        assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", host)


def test_similar_jobs_get_different_names():
    jobs = [job("a.b"), job("a-b"), job("a-b", {"metadata.uid": "other"}), job("a" * 63), job("a" * 62)]
    assert len(set(map(service_name, jobs))) == len(jobs)


def test_parallelstore():
    stores = [
        DATA_VOLUME | {"parallelstore": {"cpuLimit": "0", "memoryLimit": "1Gi"}},
        {"name": "b", "claimName": "b", "mountPath": "/b", "parallelstore": {"cpuLimit": 2, "memoryLimit": "900Mi"}},
    ]
    assert objects(volumes=stores)[1]["metadata"]["annotations"].items() >= {
        ("gke-parallelstore/volumes", "true"),
        ("gke-parallelstore/cpu-limit", "0"),
        ("gke-parallelstore/memory-limit", "1Gi"),
    }


@pytest.mark.parametrize(("extra", "expected"), [({}, None), ({"parallelstore": {}}, "true")])
def test_the_sidecar_is_asked_for_only_by_parallelstore(extra, expected):
    annotations = objects(volumes=[DATA_VOLUME | extra])[1]["metadata"]["annotations"]
    assert annotations.get("gke-parallelstore/volumes") == expected


def test_one_claim_at_two_paths_is_one_volume():
    again = {"name": "in", "claimName": "data", "mountPath": "/in", "subPath": "sets", "readOnly": True}
    spec = objects(volumes=[DATA_VOLUME, again])[1]["spec"]
    assert [volume["name"] for volume in spec["volumes"] if "persistentVolumeClaim" in volume] == ["data"]
    mount = {"name": "data", "mountPath": "/in", "subPath": "sets", "readOnly": True}
    assert mount in spec["containers"][0]["volumeMounts"]


def test_spec_fields_win_over_the_template_which_wins_over_the_runtime():
    template = trainer(
        image="template",
        env=[{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}, {"name": "B", "value": "$(A)"}],
        resources={"limits": {"cpu": 1, "memory": "1Gi"}},
        securityContext={"readOnlyRootFilesystem": False},
    )
    merged = container(
        podTemplate=template, image="spec", env=[{"name": "A", "value": "a"}], resources={"limits": {"cpu": 2}}
    )
    assert merged["image"] == "spec"
    assert merged["env"][-2:] == [{"name": "A", "value": "a"}, {"name": "B", "value": "$(A)"}]
    assert merged["resources"] == {"limits": {"cpu": 2, "memory": "1Gi"}, "requests": {"ephemeral-storage": "4Gi"}}
    assert merged["securityContext"]["readOnlyRootFilesystem"] is False


def test_a_sidecar_is_restricted_too():
    pod = objects(podTemplate=pod_spec(containers=[{"name": "side", "image": "x"}]))[1]
    first, second = pod["spec"]["containers"]
    assert first["name"] == "trainer"
    assert second["securityContext"] == {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"output": "/elsewhere"}, "spec.output /elsewhere is not under"),
        ({"output": "/data/../tmp/out"}, "is not under"),
        ({"output": "/database"}, "is not under"),
        ({"output": "relative"}, "is not under"),
        ({"podTemplate": trainer(command=["sh"])}, "the trainer's command"),
        ({"podTemplate": {"metadata": {"labels": {"finetune.dev/node": "1"}}}}, "finetune.dev/node"),
    ],
)
def test_a_spec_that_cannot_work_gets_no_pods(options, words):
    sim = Simulation(**options)
    sim.settle()
    assert (sim.state, sim.manifests) == (("Pending", "InvalidSpec"), {})
    assert words in sim.status.cause.message


def test_a_port_needs_no_name():
    ports = container(podTemplate=trainer(ports=[{"containerPort": 6006}]))["ports"]
    assert [port["containerPort"] for port in ports] == [6006, 29500, 29501]


@pytest.mark.parametrize(
    ("given", "added"),
    [([], 2), ([{"key": "gpu"}], 2), ([{"key": "node.kubernetes.io/unreachable"}], 1), ([{"operator": "Exists"}], 2)],
)
def test_a_pod_leaves_a_dead_node_soon_unless_the_job_says_otherwise(given, added):
    tolerations = Simulation(podTemplate=pod_spec(tolerations=given)).plan().create[1]["spec"]["tolerations"]
    assert tolerations[added:] == given
    assert [toleration["tolerationSeconds"] for toleration in tolerations[:added]] == [10] * added


def test_a_template_can_refer_to_the_rendezvous():
    names = [one["name"] for one in container(podTemplate=trainer(env=[{"name": "A", "value": "$(RANK)"}]))["env"]]
    assert (names[-1], names.count("RANK")) == ("A", 1), "the kubelet expands only earlier variables"


@pytest.mark.parametrize("kind", ["requests", "limits"])
@pytest.mark.parametrize(
    "place", [lambda amounts: {"resources": amounts}, lambda x: {"podTemplate": trainer(resources=x)}]
)
def test_the_request_and_the_limit_of_a_device_follow_each_other(kind, place):
    amounts = container(**place({kind: {"nvidia.com/gpu": 4}}))["resources"]
    assert [amounts[kind]["nvidia.com/gpu"] for kind in ("requests", "limits")] == [4, 4]


@pytest.mark.parametrize(
    "name", ["nvidia.com/gpumem", "nvidia.com/gpucores", "nvidia.com/roce_gdr", "volcano.sh/gpu-memory"]
)
def test_what_only_says_more_about_a_gpu_is_passed_on(name):
    limits = {"nvidia.com/gpu": 1, name: 50}
    assert container(resources={"limits": limits})["resources"]["limits"] == limits


@pytest.mark.parametrize(
    ("other", "problem"),
    [({}, "has no image"), ({"image": "own:1", "resources": {"limits": {"nvidia.com/gpu": 4}}}, "only nvidia.com/gpu")],
)
def test_a_main_container_under_another_name_is_refused(other, problem):
    cause = Simulation(podTemplate=pod_spec(containers=[{"name": "pytorch", **other}])).plan().status.cause
    assert (cause.reason, problem in cause.message, "called trainer" in cause.message) == ("InvalidSpec", True, True)


@pytest.mark.parametrize("field", ["data.train", "data.eval", "model"])
def test_files_on_no_volume_are_refused_unless_an_own_image_may_hold_them(field):
    changes = {f"spec.recipe.{field}": "/home/me/files"}
    cause = Simulation(changes=changes).plan().status.cause
    assert (cause.reason, cause.message.split()[0]) == ("InvalidSpec", f"spec.recipe.{field}")
    assert Simulation(changes=changes, image="own:1").plan().status.cause.reason == "Starting"


@pytest.mark.parametrize("train", ["/data", "/data/*/train.csv"])
def test_data_may_span_several_mounts(train):
    volumes = [{"name": name, "claimName": name, "mountPath": f"/data/{name}"} for name in ("a", "out")]
    assert (
        Simulation(changes={"spec.recipe.data.train": train}, volumes=volumes).plan().status.cause.reason == "Starting"
    )


@pytest.mark.parametrize(
    ("gpus", "spec", "reason"),
    [
        (4, {"runtime": "torch-cuda"}, "InvalidSpec"),
        (0, {}, "Starting"),
        (1, {"resources": {"limits": {"nvidia.com/gpu": 1}}}, "Starting"),
    ],
)
def test_a_sidecar_may_have_gpus_only_if_the_job_gives_the_trainer_some(gpus, spec, reason):
    sidecar = {"name": "side", "image": "own:1", "resources": {"limits": {"nvidia.com/gpu": gpus}}}
    assert Simulation(podTemplate=pod_spec(containers=[sidecar]), **spec).plan().status.cause.reason == reason


def test_labels_reach_the_pods_but_for_those_by_which_a_tool_would_claim_them():
    tools = ["app.kubernetes.io/instance", "app.kubernetes.io/managed-by", "argocd.argoproj.io/instance"]
    tools += ["kueue.x-k8s.io/queue-name", "helm.sh/chart", "kustomize.toolkit.fluxcd.io/name", "finetune.dev/job"]
    own = {"team": "search", "app.kubernetes.io/name": "tickets", "azure.workload.identity/use": "true"}
    labels = objects(changes={"metadata.labels": own | dict.fromkeys(tools, "claimed")})[1]["metadata"]["labels"]
    assert (labels.items() >= own.items(), "claimed" in labels.values()) == (True, False)


def test_karpenter_and_istio_keep_off_unless_the_job_says_otherwise():
    def marks(**options):
        metadata = objects(**options)[1]["metadata"]
        return metadata["annotations"]["karpenter.sh/do-not-disrupt"], metadata["labels"].get("sidecar.istio.io/inject")

    given = {"labels": {"sidecar.istio.io/inject": "true"}, "annotations": {"karpenter.sh/do-not-disrupt": "false"}}
    assert [marks(), marks(nodes=1)] == [("true", "false"), ("true", None)]
    assert marks(podTemplate={"metadata": given}) == ("false", "true")


@pytest.mark.parametrize(
    ("spec", "requests"),
    [
        ({}, {"memory": "256Mi", "ephemeral-storage": "4Gi"}),
        ({"resources": {"limits": {"memory": "8Gi"}, "requests": {"ephemeral-storage": 1}}}, {"ephemeral-storage": 1}),
        ({"queue": "team"}, None),
    ],
)
def test_a_job_that_names_no_memory_or_disk_gets_a_small_request_unless_it_is_queued(spec, requests):
    assert container(**spec).get("resources", {}).get("requests") == requests
