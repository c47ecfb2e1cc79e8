"""The rules of docs/security.md, against the API server's own schema, admission and authorization."""

import asyncio
import contextlib
import json
import re

import pytest
from kubernetes.aio.config import new_client_from_config

from finetune_api import FineTuneJob, pod_template
from finetune_api.validation import parse
from finetune_operator.controller.cluster import Cluster
from finetune_operator.controller.readers import read_pod
from finetune_operator.kube.client import Api, ApiError
from finetune_operator.planner.pod_spec import resolve_pod_spec
from finetune_operator.pods.manifests import build_pod, build_service
from finetune_operator.pods.naming import pod_name, service_name
from finetune_operator.policy.allow import Policy
from jobs import ROOT, document, job, pod_spec, runtime, script
from kube import RELEASE, SYSTEM, Namespace, kubeconfig, restricted_namespace
from pod_cases import (
    BESIDE_TRAINER,
    DEMANDS,
    FREE_VOLUMES,
    HARMLESS,
    LEFT_TO_THE_SERVER,
    PRIVILEGED_SIDECAR,
    SIDECAR,
    demands_moved_to,
)
from pod_fields import OPAQUE, OPEN, WITHHELD
from waiting import eventually

MODELS = {
    "PodSpec": pod_template.PodSpec,
    "Container": pod_template.InitContainer,
    "EnvVar": pod_template.EnvVar,
    "EnvVarSource": pod_template.EnvSource,
    "ResourceRequirements": pod_template.Resources,
}
JOBS = "/apis/finetune.dev/v1/namespaces/tenancy/finetunejobs"
PODS = "/api/v1/namespaces/tenancy/pods"


@pytest.fixture(scope="module")
def tenancy():
    """One namespace for the tests that store nothing in it."""
    shared = restricted_namespace("tenancy")
    shared.apply(
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "tenancy"}, "handler": "a"}
    )
    shared.kubectl("create", "serviceaccount", "admin")
    return shared


def with_api(use):
    async def main():
        async with contextlib.aclosing(Api(await new_client_from_config(str(kubeconfig())))) as api:
            return await use(api)

    return asyncio.run(main())


def refusals(path, objects):
    """What the server says against each, or "". The operator creates as strictly, and kubectl would take long."""

    async def try_all(api):
        said = dict.fromkeys(objects, "")
        for name, written in objects.items():
            try:
                await api.request("POST", path, written, dryRun="All", fieldValidation="Strict")
            except ApiError as error:
                said[name] = str(error)
        return said

    return with_api(try_all)


def pod_of(template, policy=None):
    """With no policy, the pod that there would be without the operator's limits."""
    written = job(podTemplate=template)
    return build_pod(written, resolve_pod_spec(written.spec, [runtime()], None, policy), 1, 0)


def cause(space, reason, name="job"):
    return space.await_reason(reason, name)["conditions"][0]["message"]


def test_the_server_knows_no_pod_field_that_is_unclassified():
    schemas = with_api(lambda api: api.request("GET", "/openapi/v3/api/v1"))["components"]["schemas"]
    types = {name.rpartition(".")[2]: schema.get("properties", {}) for name, schema in schemas.items()}
    reached = ["PodSpec"]
    for kind in reached:
        settable = FREE_VOLUMES if kind == "Volume" else types[kind].keys() - WITHHELD.get(kind, set())
        inner = re.findall(r'/schemas/[-.\w]+\.(\w+)"', json.dumps([types[kind][field] for field in settable]))
        reached += sorted({*inner} - {*reached} - OPAQUE)
    closed = {kind: {f.alias for f in model.model_fields.values()} | WITHHELD[kind] for kind, model in MODELS.items()}
    assert {kind: set(types[kind]) for kind in reached} == closed | OPEN


def test_pod_security_refuses_what_the_operator_refuses(tenancy):
    templates = {("trainer", name): case[0] for name, case in DEMANDS.items()}
    for kind in ("sidecar", "native sidecar"):
        templates |= {(kind, name): case[0] for name, case in demands_moved_to(kind).items()}
    said = refusals(PODS, {key: pod_of(template) for key, template in templates.items()})
    # The operator is stricter in these, as Pod Security judges no names.
    passed = {name for (_, name), words in said.items() if "violates PodSecurity" not in words}
    assert passed == {"account", "priority", "node's seccomp", "windows user"}, said


def test_pod_security_takes_all_that_needs_no_permission(tenancy):
    assert refusals(PODS, {"harmless": pod_of(HARMLESS, Policy())}) == {"harmless": ""}


def test_the_server_refuses_the_spellings_that_the_operator_passes_over(tenancy):
    said = refusals(PODS, {name: pod_of(template, Policy()) for name, (template, _) in LEFT_TO_THE_SERVER.items()})
    assert {name: said[name] for name, (_, words) in LEFT_TO_THE_SERVER.items() if words not in said[name]} == {}


def test_a_withheld_field_is_refused_on_apply(tenancy):
    templates = {f"spec.{field}": pod_spec(**{field: "a"}) for field in WITHHELD["PodSpec"]}
    for kind, _ in BESIDE_TRAINER.values():
        for field in WITHHELD["Container"]:
            templates[f"spec.{kind}[0].{field}"] = pod_spec(**{kind: [SIDECAR | {field: "a"}]})
    for field in ("name", "namespace", "ownerReferences", "finalizers"):
        templates[f"metadata.{field}"] = {"metadata": {field: "a"}}
    said = refusals(JOBS, {path: document(podTemplate=template) for path, template in templates.items()})
    assert {
        path: words for path, words in said.items() if f'unknown field "spec.podTemplate.{path}"' not in words
    } == {}


def named(count, **fields):
    return [{"name": f"a{number}", **fields} for number in range(count)]


def claims(count):
    return [volume | {"mountPath": f"/{volume['name']}"} for volume in named(count, claimName="a")]


# field: (its limit, a job with that many)
LIMITS = {
    "nodes": (4096, lambda n: document(nodes=n)),
    "processesPerNode": (256, lambda n: document(processesPerNode=n)),
    "script.source": (100_000, lambda n: document(changes=script(source="#" * n))),
    "script.files": (64, lambda n: document(changes=script(source="#", files=dict.fromkeys(map(str, range(n)), "")))),
    "script.command": (32, lambda n: document(changes=script(command=["a"] * n))),
    "script.args": (64, lambda n: document(changes=script(source="#", args=["a"] * n))),
    "script.packages": (64, lambda n: document(changes=script(source="#", packages=["a"] * n))),
    "env": (128, lambda n: document(env=named(n))),
    "secrets": (16, lambda n: document(secrets=["a"] * n)),
    "volumes": (32, lambda n: document(volumes=claims(n))),
    "podTemplate.spec.containers": (16, lambda n: document(podTemplate=pod_spec(containers=named(n)))),
    "podTemplate.spec.initContainers": (16, lambda n: document(podTemplate=pod_spec(initContainers=named(n)))),
    "podTemplate.spec.volumes": (128, lambda n: document(podTemplate=pod_spec(volumes=named(n)))),
}


def test_each_limit_holds_on_apply_and_is_in_the_manual(tenancy):
    most = refusals(JOBS, {field: write(limit) for field, (limit, write) in LIMITS.items()})
    more = refusals(JOBS, {field: write(limit + 1) for field, (limit, write) in LIMITS.items()})
    page = (ROOT / "docs/security.md").read_text()
    for field, (limit, _) in LIMITS.items():
        assert most[field] == ""
        assert re.search(rf"spec\.{field}: .*(at most|equal to|more than) {limit}\b", more[field]), more[field]
        assert re.search(rf"`{field}`[^|]*\| {limit:,}\b", page), field


def test_a_variable_and_the_other_lists_have_limits_too(tenancy):
    def jobs(more):
        return {
            "value": document(env=[{"name": "A", "value": "a" * (32_768 + more)}]),
            "tolerations": document(podTemplate=pod_spec(tolerations=[{}] * (128 + more))),
            "env": document(podTemplate=pod_spec(containers=[{"name": "a", "env": named(128 + more)}])),
        }

    assert set(refusals(JOBS, jobs(0)).values()) == {""}
    for field, message in refusals(JOBS, jobs(1)).items():
        assert re.search(rf"\.{field}: .*(at most|more than) (32768|128)\b", message), message


def test_the_operators_rights_are_those_of_the_manual():
    def rights(user):
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview"}
        create = ["create", "--validate=false", "-f", "-", "-o", "json", f"--as=system:serviceaccount:{SYSTEM}:{user}"]
        answer = Namespace("default").kubectl(*create, send=review | {"spec": {"namespace": "default"}})
        rules = json.loads(answer.stdout)["status"]["resourceRules"]
        return {(kind, verb) for rule in rules for kind in rule["resources"] for verb in rule["verbs"]}

    section = (ROOT / "docs/security.md").read_text().partition("## Rights of the operator")[2].partition("\n## ")[0]
    rows = [row.split("|")[1:3] for row in section.splitlines() if row.startswith("| `")]
    stated = {
        (kind, verb) for kinds, verbs in rows for kind in kinds.split("`")[1::2] for verb in re.findall(r"\w+", verbs)
    }
    held = rights(RELEASE) - rights("anyone")
    # Other tests turn the values on that add these.
    optional = {("podgroups", verb) for verb in ("list", "create", "delete")} | {("finetuneruntimes", "delete")}
    assert held | optional == stated
    assert not {"secrets", "configmaps", "pods/exec", "pods/log", "*"} & {kind for kind, _ in held}


def test_each_permission_is_refused_by_name_and_makes_nothing(space):
    cases = ("host path", "liveness", "init container", "root", "capability", "account")
    jobs = [document(f"job-{number}", podTemplate=DEMANDS[case][0]) for number, case in enumerate(cases)]
    space.apply({"apiVersion": "v1", "kind": "List", "items": jobs})
    eventually(lambda: all("conditions" in item["status"] for item in space.get("ftj")["items"]))
    causes = [item["status"]["conditions"][0] for item in space.get("ftj")["items"]]
    assert {condition["reason"] for condition in causes} == {"NotAllowed"}
    assert [condition["message"].partition(". Remove that")[0] for condition in causes] == [
        "The job may not ask for the hostPath volume host (allow.hostPaths)",
        "The job may not ask for livenessProbe.httpGet.host: elsewhere.invalid in the container trainer "
        "(allow.hostNamespaces)",
        "The job may not ask for securityContext.privileged: true in the container side (allow.privileges)",
        "The job may not ask for securityContext.runAsUser: 0 in the container trainer (allow.root)",
        "The job may not ask for the capability IPC_LOCK in the container trainer (allow.capabilities)",
        "The job may not ask for the service account admin (allow.serviceAccounts)",
    ]
    assert not space.get("pods,services")["items"]


def test_unvalidated_fields_reach_no_pod_and_its_last_words_no_terminal(space):
    template = pod_spec(ephemeralContainers=[PRIVILEGED_SIDECAR], serviceAccount="admin", nodeName="elsewhere")
    space.apply(document(backoffLimit=0, podTemplate=template), "--validate=false")
    (pod,) = space.await_pods(1)
    assert (pod["spec"]["serviceAccount"], {"ephemeralContainers", "nodeName"} & pod["spec"].keys()) == (
        "default",
        set(),
    )
    space.bind(pod)
    space.set_trainer(pod, {"terminated": {"exitCode": 1, "message": "x" * 50_000 + "\x1b[2J\x7f\x9b"}})
    message = cause(space, "BackoffLimitExceeded")
    assert (r"xx\u001b[2J\u007f\u009b" in message, message.isprintable(), len(message) < 500) == (True, True, True)
    assert "BackoffLimitExceeded" in space.kubectl("get", "ftj", "-o", "yaml").stdout


def stored_job(space, **spec):
    """Suspended, so that the operator makes nothing for it."""
    return parse(FineTuneJob, json.loads(space.apply(document(suspend=True, **spec), "-o", "json").stdout))


def namesakes(owner):
    """The Service and the first pod as the operator would make them, but for who controls them."""
    made = [build_service(owner), build_pod(owner, resolve_pod_spec(owner.spec, [runtime()], None, None), 1, 0)]
    for item in made:
        item["metadata"]["ownerReferences"][0]["controller"] = False
    return {"apiVersion": "v1", "kind": "List", "items": made}


def test_what_has_a_jobs_names_and_labels_is_neither_adopted_nor_deleted(space):
    owner = stored_job(space)
    service, pod = json.loads(space.apply(namesakes(owner), "-o", "json").stdout)["items"]
    space.patch("ftj", "job", {"spec": {"suspend": False}})
    assert cause(space, "PodRefused") == (
        f'services "{service_name(owner)}" already exists. The operator takes over nothing that is not the '
        "job's own. The job starts once that is gone."
    )
    assert space.get("service", service_name(owner))["metadata"] == service["metadata"]
    space.kubectl("delete", "service", service_name(owner))
    eventually(lambda: f'pods "{pod_name(owner, 1, 0)}" already exists' in cause(space, "PodRefused"))

    space.patch("ftj", "job", {"spec": {"suspend": True}})
    assert "holds no nodes" in cause(space, "Suspended")
    (left,) = space.pods()
    assert (left["metadata"]["uid"], left["spec"]) == (pod["metadata"]["uid"], pod["spec"])
    assert left["metadata"]["ownerReferences"] == pod["metadata"]["ownerReferences"]


def test_what_takes_a_name_between_the_read_and_the_write_is_left_alone(space):
    owner = stored_job(space)
    service, pod = json.loads(space.apply(namesakes(owner), "-o", "json").stdout)["items"]

    async def act(api, pod, service_uid):
        cluster = Cluster(api)
        for action in (cluster.stop_pod, cluster.delete_pod, cluster.force_delete_pod):
            await action(owner, read_pod(pod))
        await cluster.touch_service(owner, service_uid, "1")
        await cluster.delete_service(owner, service_uid)

    with_api(lambda api: act(api, pod | {"metadata": pod["metadata"] | {"uid": "earlier"}}, "earlier"))
    left = space.get("services,pods")["items"]
    assert [(item["metadata"]["annotations"], item["spec"]) for item in left] == [
        (item["metadata"]["annotations"], item["spec"]) for item in (service, pod)
    ]
    with_api(lambda api: act(api, pod, service["metadata"]["uid"]))
    assert not space.get("services,pods")["items"]


def test_a_job_nested_thousands_deep_is_refused_and_stops_no_other(space):
    deep = json.dumps(document("deep", podTemplate=pod_spec(affinity="here"))).replace(
        '"here"', '{"a":' * 7000 + "1" + "}" * 7000
    )
    space.kubectl("create", f"--raw=/apis/finetune.dev/v1/namespaces/{space.name}/finetunejobs", "-f", "-", send=deep)
    ask = ["get", "ftj", "deep", "-o", "jsonpath={.status.conditions[0].message}"]  # too deep for Python's json
    assert "nested more than 32 levels deep" in eventually(lambda: space.kubectl(*ask).stdout)
    job = document()
    job["metadata"]["annotations"] = {"kopf.zalando.org/last-handled-configuration": "not JSON"}
    space.apply(job)
    space.await_pods(1)
