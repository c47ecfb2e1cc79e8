"""Drives the planner with pods that the test moves by hand, and a clock that it sets."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from unittest import mock

from finetune_api import names
from finetune_api.messages import Assignment, Fault, Outcome
from finetune_api.status import Progress, Result
from finetune_client.job_input import bundled_runtimes
from finetune_operator.planner.observation import Exit, Launcher, Observation, Pod, PodGroup, Problem, Queued
from finetune_operator.planner.plan import plan
from finetune_operator.pods import scheduling
from finetune_operator.pods.template import trainer_of
from finetune_operator.policy.allow import Policy
from finetune_trainer.launcher import orders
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
        self.spec = {field: value for field, value in (self.spec | spec).items() if value is not None}
        edited = job(changes={"metadata.generation": self.job.metadata.generation + 1}, **self.spec)
        self.job = edited.model_copy(update={"status": self.status})

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)


class SimulationWithLaunchers(Simulation):
    """Its pods restart in place. Each has the launcher's real `Orders`, and ranks that the test ends by hand."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.orders, self.ranks, self.created = {}, {}, 0
        """By a pod's token: its launcher's orders, and the attempt and the rendezvous of the ranks that run in it."""

    def _new_pod(self, name, labels, spec):
        pod, self.created = super()._new_pod(name, labels, spec), self.created + 1
        has_token = names.TOKEN_VARIABLE in self._variables(name)
        return replace(pod, token=f"token-{self.created}" if has_token else None, creation_time=self.now)

    def _variables(self, name):
        return {one["name"]: one.get("value") for one in trainer_of(self.manifests[name])["env"]}

    def actions(self, decided):
        return [*(partial(self._stop, name) for name in decided.stop), *super().actions(decided)]

    def _stop(self, name):
        if name in self.pods and self.pods[name].active:
            self.pods[name] = replace(self.pods[name], exit=Exit(143, self.now), active=False, started=False)

    def start(self, pod):
        """The container starts, and a launcher that stands by finishes its imports."""
        ip = f"10.0.0.{len(self.orders) + 1}"
        self.pods[pod.name] = replace(pod, scheduled=True, started=True, waiting=None, queued=None, ip=ip)
        if pod.token and pod.token not in self.orders:
            is_standby = Assignment.model_validate_json(self._variables(pod.name)["FINETUNE_ASSIGNMENT"]).is_standby
            self.orders[pod.token] = orders.Orders(pod.token, pod.attempt - bool(is_standby))
            if is_standby:
                self.orders[pod.token].begin_waiting(None)
            else:
                self.ranks[pod.token] = pod.attempt, None

    def give(self, pod, order):
        """One request. The launcher starts its ranks if it is told to, but stops them only in `end_ranks`."""
        launcher, now = self.orders.get(pod.token), self.pods.get(pod.name)
        if not (launcher and now and now.token == pod.token and now.active):
            return
        with mock.patch.object(orders, "HOLD_SECONDS", 0):
            launcher.receive(order, None)
            if start := launcher.take_start(0):
                self.ranks[pod.token] = launcher.attempt, start.rendezvous
            state = launcher.receive(order, None)
        if state != (now.launcher and now.launcher.state):
            self.pods[pod.name] = replace(now, launcher=Launcher(state, self.now))

    def end_ranks(self, pod, reason="PeerLost", **fields):
        attempt, _ = self.ranks.pop(pod.token)
        fault = Fault(reason=reason, message="it broke.", time=0)
        self.orders[pod.token].begin_waiting(Outcome(attempt=attempt, fault=fault, **fields))

    def running(self):
        """The pods that have ranks, with the attempt and the rendezvous of those."""
        return [(pod, *self.ranks[pod.token]) for pod in self.pods.values() if pod.active and pod.token in self.ranks]

    def step(self, **options):
        decided = super().step(**options)
        for pod, order in decided.orders:
            self.give(pod, order)
        return decided

    def run(self, *, but=()):
        """Ranks that are told to stop do so, and the pods start, but for those of some slots."""
        for _ in range(3):
            self.settle()
            for pod, *_ in self.running():
                if self.orders[pod.token].stop:
                    self.end_ranks(pod)
            self.settle()
            for pod in list(self.pods.values()):
                if pod.phase == "Pending" and pod.node not in but:
                    self.start(pod)
                elif pod.phase == "Pending":
                    self.pods[pod.name] = replace(pod, scheduled=False, waiting=Problem("Unschedulable", "no room."))
        self.settle()
        return self
