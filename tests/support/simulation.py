"""Drives the planner with pods that the test moves by hand, and a clock that it sets."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial

from finetune_api import names
from finetune_api.messages import Fault, Outcome
from finetune_api.status import Progress, Result
from finetune_client.job_input import bundled_runtimes
from finetune_operator.planner.observation import Exit, Observation, Pod, PodGroup, Queued
from finetune_operator.planner.plan import plan
from finetune_operator.pods import scheduling
from finetune_operator.policy.allow import Policy
from jobs import DATA_VOLUME, job

RESULT = Result(model="/data/out/model", metrics={"f1": 0.5}, train_examples=8, eval_examples=2, train_seconds=1.5)
SUCCESS = Outcome(result=RESULT, progress=Progress(step=4, total_steps=4, epoch=1, loss=0.25))
DEFAULTS = {"nodes": 2, "volumes": [DATA_VOLUME], "output": "/data/out"}


class Simulation:
    def __init__(self, runtimes=None, policy=None, changes=None, **spec):
        self.spec = DEFAULTS | spec
        self.job = job(changes=changes, **self.spec)
        self.runtimes = bundled_runtimes() if runtimes is None else runtimes
        self.policy = policy or Policy()
        self.now = datetime(2026, 1, 1, tzinfo=UTC)
        self.pods, self.manifests, self.events = {}, {}, []
        self.has_service, self.report, self.refusal = False, None, None
        self.unshared_claims, self.groups, self.has_kueue = [], {}, True

    @property
    def status(self):
        return self.job.status

    @property
    def state(self):
        return self.status.phase, self.status.cause.reason

    def plan(self):
        seen = Observation(self.job, self.runtimes, [*self.pods.values()], self.has_service, self.report)
        seen = replace(
            seen, refusal=self.refusal, unshared_claims=self.unshared_claims, pod_groups=[*self.groups.values()]
        )
        return plan(seen, self.policy, self.now)

    def step(self, *, crash_after_status=False):
        decided = self.plan()
        self.job = self.job.model_copy(update={"status": decided.status})
        self.events += decided.events
        for manifest in decided.create:
            assert manifest["metadata"]["name"] not in self.pods, "a pod is created twice"
        for action in [] if crash_after_status else self.actions(decided):
            action()
        return decided

    def actions(self, decided):
        """The calls that the controller makes after storing the status, in its order."""
        return [
            *(partial(self._delete, name) for name in decided.delete),
            *(partial(self.pods.pop, name, None) for name in decided.force_delete),
            *[partial(setattr, self, "has_service", False)] * decided.delete_service,
            *(partial(self.groups.pop, group.name, None) for group in decided.delete_groups),
            *(partial(self._create, manifest) for manifest in decided.create if not self.refusal),
        ]

    def _delete(self, name):
        if name in self.pods and not self.pods[name].deletion_deadline:
            self.pods[name] = replace(self.pods[name], deletion_deadline=self.now + timedelta(seconds=30))

    def _create(self, manifest):
        name, labels = manifest["metadata"]["name"], manifest["metadata"]["labels"]
        self.manifests[name] = manifest
        if manifest["kind"] == "Service":
            self.has_service = True
        elif manifest["kind"] == "PodGroup":
            (kind,) = (kind for kind, its in scheduling.DIALECTS.items() if its.api_version == manifest["apiVersion"])
            self.groups[name] = PodGroup(kind, name, int(labels[names.ATTEMPT_LABEL]))
        else:
            self.pods.setdefault(name, self._new_pod(name, labels, manifest["spec"]))

    def _new_pod(self, name, labels, spec):
        """It has a node at once, unless a queue or a gang scheduler has a say."""
        pod = Pod(name, int(labels[names.ATTEMPT_LABEL]), int(labels[names.NODE_LABEL]))
        if "schedulerName" in spec:
            pod = replace(pod, scheduled=False, scheduler=spec["schedulerName"])
        if scheduling.KUEUE_QUEUE_LABEL in labels:
            queued = Queued(labels[scheduling.KUEUE_QUEUE_LABEL], labels[scheduling.KUEUE_GROUP_LABEL], self.has_kueue)
            pod = replace(pod, scheduled=False, queued=queued, has_queue_finalizer=self.has_kueue)
        return pod

    def settle(self):
        """Plans until nothing changes. Deleted pods go at once."""
        for _ in range(10):
            before = self.status, dict(self.pods)
            decided = self.step()
            self.pods = {name: pod for name, pod in self.pods.items() if not pod.deletion_deadline}
            if (self.status, self.pods) == before:
                return decided
        raise AssertionError("the planner does not settle")

    def run(self):
        self.settle()
        for name in self.pods:
            self.pods[name] = replace(self.pods[name], scheduled=True, started=True, queued=None)
        self.settle()
        return self

    def pod(self, node):
        return next(pod for pod in self.pods.values() if pod.node == node)

    def change(self, node, **fields):
        self.pods[self.pod(node).name] = replace(self.pod(node), **fields)

    def end(self, node, code, message="", **fields):
        self.change(node, exit=Exit(code, self.now, message, **fields), active=False, started=False)

    def succeed(self, node):
        self.end(node, 0, (SUCCESS if node == 0 else Outcome()).encode())

    def fail(self, node, reason, message="it broke.", time=0.0, **fields):
        self.end(node, 1, Outcome(fault=Fault(reason=reason, message=message, time=time, **fields)).encode())

    def edit(self, **spec):
        self.spec |= spec
        edited = job(changes={"metadata.generation": self.job.metadata.generation + 1}, **self.spec)
        self.job = edited.model_copy(update={"status": self.status})

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)
