import pytest

from finetune_operator.planner.policy import Policy
from jobs import pod_spec, runtime, trainer
from simulation import Simulation

HOST_VOLUME = {"name": "host", "hostPath": {"path": "/mnt"}}
PRIVILEGED_SIDECAR = {"name": "side", "image": "x", "securityContext": {"privileged": True}}
APPARMOR = "container.apparmor.security.beta.kubernetes.io/trainer"


def secured(**context):
    return trainer(securityContext=context)


# name: (the template, what the refusal names, the policy that allows it)
DEMANDS = {
    "host path": (pod_spec(volumes=[HOST_VOLUME]), "hostPath volume host", {"host_paths": True}),
    "nfs": (pod_spec(volumes=[{"name": "n", "nfs": {"path": "/"}}]), "nfs volume n", {"host_paths": True}),
    "network": (pod_spec(hostNetwork=True), "hostNetwork", {"host_namespaces": True}),
    "pid": (pod_spec(hostPID=True), "hostPID", {"host_namespaces": True}),
    "ipc": (pod_spec(hostIPC=True), "hostIPC", {"host_namespaces": True}),
    "port": (trainer(ports=[{"containerPort": 1, "hostPort": 80}]), "hostPort 80", {"host_namespaces": True}),
    "privileged": (secured(privileged=True), "privileged: true", {"privileges": True}),
    "init container": (pod_spec(initContainers=[PRIVILEGED_SIDECAR]), "container side", {"privileges": True}),
    "escalation": (secured(allowPrivilegeEscalation=True), "allowPrivilegeEscalation", {"privileges": True}),
    "seccomp": (secured(seccompProfile={"type": "Unconfined"}), "seccompProfile", {"privileges": True}),
    "apparmor": ({"metadata": {"annotations": {APPARMOR: "unconfined"}}}, "apparmor", {"privileges": True}),
    "sysctls": (pod_spec(securityContext={"sysctls": [{"name": "a"}]}), "sysctls", {"privileges": True}),
    "priority": (pod_spec(priorityClassName="system-node-critical"), "priority class", {"privileges": True}),
    "root": (secured(runAsUser=0), "runAsUser: 0", {"root": True}),
    "image's root": (pod_spec(securityContext={"runAsNonRoot": False}), "runAsNonRoot", {"root": True}),
    "capability": (secured(capabilities={"add": ["IPC_LOCK"]}), "IPC_LOCK", {"capabilities": ["IPC_LOCK"]}),
    "undropped": (secured(capabilities={"drop": []}), "drop without ALL", {"capabilities": ["*"]}),
    "account": (pod_spec(serviceAccountName="admin"), "account admin", {"service_accounts": ["admin"]}),
}


def refusal(**options):
    sim = Simulation(**options)
    sim.settle()
    assert (sim.state, sim.manifests) == (("Pending", "NotAllowed"), {})
    return sim.status.cause.message


@pytest.mark.parametrize("case", DEMANDS)
def test_a_demand_is_refused_unless_the_chart_or_the_runtime_allows_it(case):
    template, words, allowed = DEMANDS[case]
    assert words in refusal(podTemplate=template)
    assert Simulation(podTemplate=template, policy=Policy(**allowed)).run().status.phase == "Running"
    assert Simulation(podTemplate=template, runtimes=[runtime(podTemplate=template)]).run().status.phase == "Running"


def test_the_service_account_field_is_limited_like_the_template():
    assert "allow.serviceAccounts" in refusal(serviceAccountName="admin", policy=Policy(service_accounts=["other"]))
    assert Simulation(serviceAccountName="default").run().status.phase == "Running"


def test_a_job_cannot_put_its_own_command_into_a_privileged_sidecar():
    runtimes = [runtime(podTemplate=pod_spec(containers=[PRIVILEGED_SIDECAR]))]
    assert "side" in refusal(runtimes=runtimes, podTemplate=pod_spec(containers=[{"name": "side", "command": ["sh"]}]))


@pytest.mark.parametrize(
    "template",
    [
        pod_spec(volumes=[{"name": "host", "hostPath": {"path": "/"}}]),
        trainer(volumeMounts=[{"name": "host", "mountPath": "/host"}]),
        pod_spec(containers=[{"name": "mine", "volumeMounts": [{"name": "host", "mountPath": "/host"}]}]),
    ],
    ids=["another path", "writable", "another container"],
)
def test_a_runtimes_host_path_cannot_be_widened(template):
    given = trainer(volumeMounts=[{"name": "host", "mountPath": "/host", "readOnly": True}])
    given["spec"]["volumes"] = [HOST_VOLUME]
    assert "allow.hostPaths" in refusal(runtimes=[runtime(podTemplate=given)], podTemplate=template)


def test_null_does_not_remove_a_restriction():
    sim = Simulation(podTemplate=secured(capabilities=None, allowPrivilegeEscalation=None)).run()
    context = sim.manifests[sim.pod(0).name]["spec"]["containers"][0]["securityContext"]
    assert (context["capabilities"], context["allowPrivilegeEscalation"]) == ({"drop": ["ALL"]}, False)


@pytest.mark.parametrize("value", ["text", 5, [[]], {"add": 5, "drop": 5}])
def test_a_malformed_value_is_refused_and_no_crash(value):
    assert "capabilit" in refusal(podTemplate=secured(capabilities=value))


def test_a_job_cannot_swap_the_files_of_a_privileged_sidecar():
    sidecar = PRIVILEGED_SIDECAR | {"volumeMounts": [{"name": "data", "mountPath": "/scripts"}]}
    given = pod_spec(initContainers=[sidecar], volumes=[{"name": "data", "image": {"reference": "scripts"}}])
    assert "container side" in refusal(runtimes=[runtime(podTemplate=given)])


def test_what_is_allowed_also_works():
    template = pod_spec(hostNetwork=True, containers=[{"name": "trainer", "securityContext": {"runAsUser": 0}}])
    spec = Simulation(podTemplate=template, policy=Policy(root=True, host_namespaces=True)).plan().create[1]["spec"]
    assert spec["dnsPolicy"] == "ClusterFirstWithHostNet"
    assert spec["containers"][0]["securityContext"]["runAsNonRoot"] is False
