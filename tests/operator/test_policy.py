import copy

import pytest

from finetune_api.kubectl_yaml import MAX_DEPTH
from finetune_api.pod_template import InitContainer, PodMetadata, PodSpec
from finetune_api.validation import InvalidResource
from finetune_operator.pods.template import merge
from finetune_operator.policy.allow import Policy
from jobs import pod_spec, runtime, script, trainer
from pod_cases import (
    APPARMOR,
    BESIDE_TRAINER,
    DEMANDS,
    ELSEWHERE,
    FREE_VOLUMES,
    HARMLESS,
    HOST_VOLUME,
    MISSPELT,
    PRIVILEGED_SIDECAR,
    SIDECAR,
    annotated,
    demands_moved_to,
    own_profile,
    secured,
    volume,
)
from pod_fields import OPEN
from simulation import Simulation

PLAIN = [runtime()]


def refusal(reason="NotAllowed", runtimes=PLAIN, **options):
    sim = Simulation(runtimes, **options)
    sim.settle()
    assert (sim.state, sim.manifests) == (("Pending", reason), {})
    return sim.status.cause.message


def runs(runtimes=PLAIN, **options):
    return Simulation(runtimes, **options).run().status.phase == "Running"


@pytest.mark.parametrize("case", DEMANDS)
def test_a_demand_is_refused_unless_the_chart_or_the_runtime_allows_it(case):
    template, words, allowed = DEMANDS[case]
    (permission,) = Policy(**allowed).as_written()
    message = refusal(podTemplate=template)
    assert words in message
    assert f"(allow.{permission})" in message
    assert runs(podTemplate=template, policy=Policy(**allowed))
    assert runs([runtime(podTemplate=template)], podTemplate=template)


@pytest.mark.parametrize("kind", BESIDE_TRAINER)
def test_what_the_trainer_may_not_have_no_other_container_may(kind):
    for template, words in demands_moved_to(kind).values():
        message = refusal(podTemplate=template)
        assert (words in message, "in the container side (allow." in message) == (True, True), message


@pytest.mark.parametrize("case", MISSPELT)
def test_another_spelling_is_no_way_round(case):
    template, words = MISSPELT[case]
    assert words in refusal(podTemplate=template)


def test_every_field_of_a_pod_is_classified():
    """A new field goes into HARMLESS, and if some value of it reaches beyond the namespace, into DEMANDS too."""
    pod = HARMLESS["spec"]
    for model, known in ((PodMetadata, HARMLESS["metadata"]), (PodSpec, pod), (InitContainer, *pod["initContainers"])):
        assert {field.alias for field in model.model_fields.values()} == known.keys()
    assert runs(podTemplate=HARMLESS)


def test_of_all_kinds_of_volume_only_those_of_the_namespace_need_no_permission():
    kinds = OPEN["Volume"] - {"name"} | {"ofALaterKubernetes"}
    assert {kind for kind in kinds if runs(podTemplate=volume(**{kind: {}}))} == FREE_VOLUMES


def test_a_refusal_says_what_to_do_and_stays_short():
    assert refusal(podTemplate=pod_spec(hostPID=True)) == (
        "The job may not ask for hostPID (allow.hostNamespaces). Remove that, or ask the platform team to set it in "
        "a runtime or to allow it in the chart's values."
    )
    assert "; and 94 more. Remove" in refusal(podTemplate=secured(capabilities={"add": list(map(str, range(100)))}))


def test_the_service_account_field_is_limited_like_the_template():
    assert "allow.serviceAccounts" in refusal(serviceAccountName="admin", policy=Policy(service_accounts=["other"]))
    assert runs(serviceAccountName="default")


def test_the_operators_labels_cannot_be_set():
    message = refusal("InvalidSpec", podTemplate={"metadata": {"labels": {"finetune.dev/job-uid": "another"}}})
    assert message == "podTemplate cannot set the label finetune.dev/job-uid: the operator does."


def test_the_platform_team_can_cap_the_nodes():
    assert "asks for 3 nodes, and may have 2 (allow.maxNodes)" in refusal(nodes=3, policy=Policy(max_nodes=2))
    sim = Simulation(nodes=2, policy=Policy(max_nodes=2)).run()
    sim.edit(nodes=3)
    sim.settle()
    assert (sim.state, len(sim.pods)) == (("Running", "ChangeNotApplied"), 2)


def test_a_tighter_policy_leaves_a_running_attempt_alone_and_stops_the_next():
    sim = Simulation(podTemplate=pod_spec(hostPID=True), policy=Policy(host_namespaces=True)).run()
    sim.policy = Policy()
    sim.settle()
    assert sim.state == ("Running", "Training")
    sim.change(0, disruption="evicted")
    sim.settle()
    assert (sim.state, sim.pods) == (("Restarting", "NotAllowed"), {})


def test_a_large_spec_cannot_have_many_nodes():
    message = refusal("InvalidSpec", nodes=336, changes=script(source="#" * 100_000))
    assert "its copies on 336 nodes may have 32 MiB together" in message


def test_the_pods_share_one_copy_of_the_template():
    *_, first, second = Simulation(nodes=2, podTemplate=pod_spec(affinity={"a": {"b": {}}})).plan().create
    assert first["spec"]["affinity"] is second["spec"]["affinity"]


def test_a_spec_cannot_be_nested_deeper_than_any_pod():
    affinity = {}
    for _ in range(MAX_DEPTH):
        affinity = {"a": affinity}
    assert f"nested more than {MAX_DEPTH} levels deep" in refusal(
        "InvalidSpec", podTemplate=pod_spec(affinity=affinity)
    )


def mount(name, **fields):
    return {"name": name, "mountPath": f"/{name}", **fields}


def beside(*containers, **spec):
    return pod_spec(containers=list(containers), **spec)


MINE = {"name": "mine", "image": "x"}
HOST_FOLDER = merge(trainer(volumeMounts=[mount("host", readOnly=True)]), pod_spec(volumes=[HOST_VOLUME]))
OWN_FOLDER = merge(
    HOST_FOLDER,
    trainer(
        env=[{"name": "TEAM", "value": "a"}, {"name": "FOLDER", "value": "$(TEAM)/$(SITE)"}],
        volumeMounts=[mount("host", subPathExpr="$(FOLDER)")],
    ),
)
AGENT = pod_spec(
    initContainers=[{"name": "fetch", "image": "x", "volumeMounts": [mount("scripts")]}],
    containers=[PRIVILEGED_SIDECAR | {"volumeMounts": [mount("scripts"), mount("finetune-tmp")]}],
    volumes=[{"name": "scripts", "emptyDir": {}}],
)
AS_AGENT = "privileged: true in the container side"
UNCONFINED, DEFAULT = {"type": "Unconfined"}, {"type": "RuntimeDefault"}
ROOT_BUT_TRAINER = merge(beside(SIDECAR, securityContext={"runAsUser": 0}), secured(runAsUser=1000))
STRICT_PROFILE = pod_spec(
    securityContext={"seccompProfile": own_profile("strict"), "appArmorProfile": own_profile("a")}
)
LOCKS_MEMORY = secured(capabilities={"add": ["IPC_LOCK"]})
GVISOR, RUNC = pod_spec(runtimeClassName="gvisor"), pod_spec(runtimeClassName="runc")

# name: (the runtime's template, the job's, what the refusal names)
WIDENED = {
    "another path": (HOST_FOLDER, pod_spec(volumes=[HOST_VOLUME | {"hostPath": {"path": "/"}}]), "hostPath volume"),
    "writable": (HOST_FOLDER, trainer(volumeMounts=[mount("host")]), "a mount of the volume host"),
    "another container": (HOST_FOLDER, beside(MINE | {"volumeMounts": [mount("host")]}), "in the container mine"),
    "subfolder by env": (OWN_FOLDER, trainer(env=[{"name": "TEAM", "value": "b"}]), "a mount of the volume host"),
    "subfolder by envFrom": (OWN_FOLDER, trainer(envFrom=[{"configMapRef": {"name": "a"}}]), "a mount of the volume"),
    "port on all addresses": (
        trainer(ports=[{"containerPort": 1, "hostPort": 80, "hostIP": "127.0.0.1"}]),
        trainer(ports=[{"containerPort": 1, "hostIP": ""}]),
        "hostPort 80",
    ),
    "probe of another port": (
        trainer(livenessProbe={"httpGet": ELSEWHERE}),
        trainer(livenessProbe={"httpGet": {"port": 81}}),
        "livenessProbe.httpGet.host",
    ),
    "fewer drops": (
        secured(capabilities={"drop": ["NET_RAW"]}),
        secured(capabilities={"drop": []}),
        "NET_RAW, which the runtime drops",
    ),
    "sidecar's command": (AGENT, beside({"name": "side", "command": ["sh"]}), AS_AGENT),
    "sidecar's volume": (AGENT, pod_spec(volumes=[{"name": "scripts", "configMap": {"name": "a"}}]), AS_AGENT),
    "sidecar's files": (AGENT, trainer(volumeMounts=[mount("scripts")]), AS_AGENT),
    "sidecar's sockets": (AGENT, beside(MINE | {"volumeMounts": [mount("scripts", readOnly=True)]}), AS_AGENT),
    "sidecar's supplier": (AGENT, pod_spec(initContainers=[{"name": "fetch", "image": "mine"}]), AS_AGENT),
    "sidecar's processes": (AGENT, pod_spec(shareProcessNamespace=True), AS_AGENT),
    "sidecar's hosts": (AGENT, pod_spec(hostAliases=[{"ip": "127.0.0.1", "hostnames": ["a.invalid"]}]), AS_AGENT),
    "sidecar's resolver": (AGENT, pod_spec(dnsConfig={"nameservers": ["127.0.0.1"]}), AS_AGENT),
    "sidecar's resolver, named": (AGENT, pod_spec(dnsConfig={"searches": ["a"]}), "hostAliases, dnsConfig. Remove"),
    "sidecar's annotation": (
        annotated({f"{APPARMOR}side": "unconfined"}, containers=[SIDECAR]),
        beside({"name": "side", "image": "mine"}),
        "unconfined in the container side",
    ),
    "root by a new container": (ROOT_BUT_TRAINER, beside(MINE), "permission to run as root in the container mine"),
    "root by a sidecar": (ROOT_BUT_TRAINER, beside(SIDECAR | {"image": "mine"}), "as root in the container side"),
    "seccomp by a new container": (
        merge(pod_spec(securityContext={"seccompProfile": UNCONFINED}), secured(seccompProfile=DEFAULT)),
        beside(MINE),
        '"Unconfined"} in the container mine',
    ),
    "another profile": (
        secured(seccompProfile=own_profile("strict")),
        secured(seccompProfile={"localhostProfile": "lax"}),
        "lax",
    ),
    "default profile": (
        merge(STRICT_PROFILE, LOCKS_MEMORY),
        secured(seccompProfile=DEFAULT),
        "another seccompProfile than the runtime's",
    ),
    "default by annotation": (
        merge(STRICT_PROFILE, LOCKS_MEMORY),
        annotated({f"{APPARMOR}trainer": "runtime/default"}),
        "another appArmorProfile than the runtime's a",
    ),
    "sandbox": (merge(GVISOR, LOCKS_MEMORY), RUNC, "than the runtime's gvisor"),
    "user namespace": (
        merge(pod_spec(hostUsers=False), secured(runAsUser=0)),
        pod_spec(hostUsers=True),
        "hostUsers: true",
    ),
}
# name: (the runtime's template, the job's)
KEPT = {
    "other variables": (OWN_FOLDER, trainer(env=[{"name": "OTHER", "value": "b"}])),
    "more drops": (secured(capabilities={"drop": ["NET_RAW"]}), secured(capabilities={"drop": ["NET_RAW", "KILL"]})),
    "the trainer's image": (merge(AGENT, secured(privileged=True)), trainer(image="mine")),
    "a volume that the trainer has": (AGENT, beside(MINE | {"volumeMounts": [mount("finetune-tmp")]})),
    "a container with a user": (ROOT_BUT_TRAINER, beside(MINE | {"securityContext": {"runAsUser": 1}})),
    "root for all": (pod_spec(securityContext={"runAsUser": 0}), beside(MINE)),
    "a container under the profile": (merge(STRICT_PROFILE, LOCKS_MEMORY), beside(MINE)),
    "another sandbox with no grant": (merge(GVISOR, pod_spec(serviceAccountName="trainer")), RUNC),
    "default profile with no grant": (STRICT_PROFILE, secured(seccompProfile=DEFAULT)),
}


@pytest.mark.parametrize("case", WIDENED)
def test_what_a_runtime_grants_cannot_be_widened(case):
    given, template, words = WIDENED[case]
    assert runs([runtime(podTemplate=given)])
    assert words in refusal(runtimes=[runtime(podTemplate=given)], podTemplate=template)


@pytest.mark.parametrize("case", KEPT)
def test_a_harmless_change_keeps_what_a_runtime_grants(case):
    given, template = KEPT[case]
    assert runs([runtime(podTemplate=given)], podTemplate=template)


def test_a_job_may_leave_the_sandbox_with_what_the_chart_allows_to_all():
    runtimes = [runtime(podTemplate=merge(GVISOR, LOCKS_MEMORY))]
    assert runs(runtimes, podTemplate=RUNC, policy=Policy(capabilities=["IPC_LOCK"]))


def test_the_jobs_own_fields_cannot_widen_a_grant_either():
    assert "volume host" in refusal(runtimes=[runtime(podTemplate=OWN_FOLDER)], secrets=["folders"])
    assert "volume host" in refusal(runtimes=[runtime(podTemplate=OWN_FOLDER)], env=[{"name": "FOLDER", "value": "b"}])
    claim = {"name": "scripts", "claimName": "mine", "mountPath": "/data"}
    assert AS_AGENT in refusal(runtimes=[runtime(podTemplate=AGENT)], volumes=[claim])


def test_null_does_not_remove_a_restriction():
    sim = Simulation(podTemplate=secured(capabilities=None, allowPrivilegeEscalation=None)).run()
    context = sim.manifests[sim.pod(0).name]["spec"]["containers"][0]["securityContext"]
    assert (context["capabilities"], context["allowPrivilegeEscalation"]) == ({"drop": ["ALL"]}, False)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (pod_spec(volumes=[{"emptyDir": {}}]), "podTemplate.spec.volumes[0] needs a name."),
        (trainer(volumeMounts=[{"mountpath": "/a"}]), "spec.containers[0].volumeMounts[0] needs a mountPath."),
        (trainer(ports=[{"containerPort": [1]}]), "spec.containers[0].ports[0] needs a containerPort."),
    ],
)
def test_an_item_without_its_key_cannot_drop_the_list_below_it(template, words):
    assert words in refusal("InvalidSpec", podTemplate=template)
    assert words in refusal("RuntimeUnusable", [runtime(podTemplate=template)])


@pytest.mark.parametrize("value", ["text", 5, [[]], {"add": 5, "drop": 5}])
def test_a_malformed_value_is_refused_and_no_crash(value):
    assert "capabilit" in refusal(podTemplate=secured(capabilities=value))


def places(value):
    """Every (parent, key) in a JSON value."""
    for key in value.keys() if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("wrong", [None, 5, "text", [[]], {"a": {}}], ids=repr)
def test_a_wrong_type_anywhere_ends_in_a_status(wrong):
    given = merge(AGENT, OWN_FOLDER, STRICT_PROFILE, ROOT_BUT_TRAINER, trainer(livenessProbe={"httpGet": ELSEWHERE}))
    runtimes, template = [runtime(podTemplate=given)], copy.deepcopy(merge(HARMLESS, given))
    reasons = set()
    for parent, key in list(places(template)):
        right, parent[key] = parent[key], wrong
        try:
            reasons.add(Simulation(runtimes, podTemplate=template).plan().status.cause.reason)
        except InvalidResource:
            reasons.add("refused on apply")
        parent[key] = right
    assert reasons - {"InvalidSpec", "Starting"} == {"refused on apply", "NotAllowed"}


def test_what_is_allowed_also_works():
    template = pod_spec(hostNetwork=True, containers=[{"name": "trainer", "securityContext": {"runAsUser": 0}}])
    spec = Simulation(podTemplate=template, policy=Policy(root=True, host_namespaces=True)).plan().create[1]["spec"]
    assert spec["dnsPolicy"] == "ClusterFirstWithHostNet"
    assert spec["containers"][0]["securityContext"]["runAsNonRoot"] is False
