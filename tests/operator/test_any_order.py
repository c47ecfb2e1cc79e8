"""The planner, under pod events, edits, stale reads, lost writes, late orders and crashes in any order."""

from dataclasses import replace
from datetime import timedelta

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from finetune_api.messages import Assignment, Fault, Outcome
from finetune_api.recipe import Recipe
from finetune_api.runs import run_name
from finetune_api.status import Progress
from finetune_api.validation import parse
from finetune_operator.planner.observation import Exit, Observation, Problem, Report
from finetune_operator.planner.pending import pod_group_kinds
from finetune_operator.planner.plan import plan
from jobs import document, runtime
from simulation import SUCCESS, SimulationWithLaunchers

CHARGED = {"TrainerError", "OutOfMemory", "PeerLost", "Stalled", "StartupDeadlineExceeded", "PodFailed"}
OUTPUT = "/data/$(FINETUNE_RUN)"
ANY = st.integers(0, 11)
# An operator can crash after any call, and a call can be lost before or after the server has carried it out.
CALLS_THAT_ARRIVE = st.sampled_from([0, 1, 2, 3, 99, 99, 99])
RUNTIMES = [
    runtime("plain"),
    *(runtime(kind, default=False, gangScheduling=kind) for kind in ("coscheduling", "volcano")),
]
EDITS = [
    *({"suspend": value} for value in (True, False)),
    *({"nodes": value} for value in (1, 2)),
    {"restartStrategy": "Recreate", "minNodes": None},
    {"runId": "again"},
    *({"recipe": document()["spec"]["recipe"] | {"training": {"seed": seed}}} for seed in (1, 2)),
    {"runtime": "coscheduling", "minNodes": None},
    {"runtime": "plain", "queue": "other", "minNodes": None},
]


def ended(code, reason=None):
    outcome = Outcome(fault=Fault(reason=reason, message="it broke.", time=0)) if reason else SUCCESS
    return lambda now: {"exit": Exit(code, now, outcome.encode()), "active": False, "started": False, "queued": None}


POD_EVENTS = {
    "succeeds": ended(0),
    **{reason: ended(1, reason) for reason in ("TrainerError", "PeerLost", "Stalled", "InvalidInput")},
    "is evicted": lambda now: {"disruption": "evicted", "deletion_deadline": now + timedelta(seconds=30)},
    "is kept by a finalizer": lambda now: {"deletion_deadline": now, "is_removed": True},
    "loses its machine": lambda _: {"is_node_silent": True},
}


class AnyOrder(RuleBasedStateMachine):
    """A read of the job can be of any age. A read of its pods can too, but shows the operator's own writes."""

    @initialize(
        nodes=st.integers(1, 3),
        limit=st.integers(0, 2),
        deadline=st.sampled_from([{}, {"activeDeadlineSeconds": 500}]),
        placing=st.sampled_from([{}, {}, {"queue": "team"}, {"runtime": "volcano"}, *[{"minNodes": 1}] * 3]),
    )
    def create(self, nodes, limit, deadline, placing):
        self.sim = SimulationWithLaunchers(
            RUNTIMES, nodes=nodes, backoffLimit=limit, startupDeadlineSeconds=200, output=OUTPUT, **deadline, **placing
        )
        self.placed, self.sent, self.starts = set(), [], {}
        self.jobs, self.pod_lists = [self.sim.job], [{}]
        self.reasons, self.faulty = {}, set()
        self.finished, self.run, self.first_of_run, self.completed = None, None, 1, set()

    @rule(job_age=st.sampled_from([0, 0, 0, 1, 4]), pods_age=st.sampled_from([0, 0, 1, 4]), calls=CALLS_THAT_ARRIVE)
    def reconcile(self, job_age=0, pods_age=0, calls=99):
        sim = self.sim
        job, pods = self.jobs[-1 - job_age :][0], self.pod_lists[-1 - pods_age :][0]
        groups = [group for group in sim.groups.values() if group.kind in pod_group_kinds(job.status)]
        seen = Observation(job, sim.runtimes, [*pods.values()], sim.has_service, sim.report, pod_groups=groups)
        decided = plan(seen, sim.policy, sim.now)
        self.placed |= {pod.attempt for pod in pods.values() if pod.scheduled}
        if not decided.must_store(job.status):
            self.sent += decided.orders
            return
        if calls == 0 or job is not self.jobs[-1]:  # the last is a 409
            return
        self.sent += decided.orders
        sim.job = job.model_copy(update={"status": decided.status})
        self.jobs.append(sim.job)
        for action in sim.actions(decided)[: calls - 1]:
            action()
            self.pod_lists = [dict(sim.pods)]

    @precondition(lambda self: any(pod.active for pod in self.sim.pods.values()))
    @rule(which=ANY, event=st.sampled_from([*POD_EVENTS, "starts", "starts", "succeeds"]))
    def pod_changes(self, which, event):
        active = [pod for pod in self.sim.pods.values() if pod.active]
        pod = active[which % len(active)]
        if event == "starts" or (pod.token and not pod.started and event in ("succeeds", *CHARGED)):
            return self._start(pod)
        if pod.token and pod.token not in self.sim.ranks and event in ("succeeds", "InvalidInput", *CHARGED):
            return self._give_up(pod) if pod.started else None
        if event in CHARGED:
            self.faulty.add(self.sim.ranks.get(pod.token, [pod.attempt])[0])
        return self._set(pod, **POD_EVENTS[event](self.sim.now))

    def _start(self, pod):
        self.sim.start(pod)
        self.pod_lists.append(dict(self.sim.pods))

    def _give_up(self, pod):
        """A waiting launcher exits, with the fault of its last attempt."""
        attempt = self.sim.orders[pod.token].attempt
        outcome = Outcome(attempt=attempt, fault=Fault(reason="TrainerError", message="long ago.", time=0))
        self._set(pod, exit=Exit(1, self.sim.now, outcome.encode()), active=False, started=False)

    @precondition(lambda self: self.sim.running())
    @rule(which=ANY, reason=st.sampled_from(["TrainerError", "TrainerError", "Stalled", "PeerLost"]))
    def ranks_fail(self, which, reason):
        running = self.sim.running()
        pod, attempt, _ = running[which % len(running)]
        self.faulty.add(attempt)
        self.sim.end_ranks(pod, reason)

    @precondition(lambda self: self.sent)
    @rule(age=st.integers(0, 30))
    def an_order_arrives_late(self, age):
        self._give(*self.sent[-1 - age :][0])

    def _give(self, pod, order):
        self.sim.give(pod, order)
        self.pod_lists.append(dict(self.sim.pods))

    @rule(which=ANY, is_lost=st.booleans(), rounds=st.integers(1, 6), ranks_stop=st.booleans(), quits=st.booleans())
    def a_restart_gets_part_of_the_way(self, which, is_lost, rounds, ranks_stop, quits):
        self.all_goes_well(rounds=6, but=())
        if self.sim.running():
            self.pod_vanishes(which) if is_lost else self.ranks_fail(which, "TrainerError")
        self.all_goes_well(rounds, but=(0, 1, 2), ranks_stop=ranks_stop)
        for pod in [pod for pod in self.sim.pods.values() if quits and pod.is_waiting and pod.active][:1]:
            self._give_up(pod)

    @rule(rounds=st.sampled_from([1, 2, 6]), but=st.sampled_from([(), (), (0,), (1,)]))
    def all_goes_well(self, rounds, but, ranks_stop=True):
        """Without this, few histories would get as far as a second restart in place."""
        sim = self.sim
        for _ in range(rounds):
            known = len(self.sent)
            self.reconcile()
            for pod, order in self.sent[known:]:
                self._give(pod, order)
                self.no_two_attempts_have_ranks()
            for pod, attempt, rendezvous in sim.running():
                if sim.orders[pod.token].stop and ranks_stop:
                    sim.end_ranks(pod)
                elif (rendezvous or pod).node == 0:
                    step = len(self.sent) + 1
                    sim.report = Report(pod.name, Progress(step=step, total_steps=10**6, epoch=0), None, attempt)
            for pod in list(sim.pods.values()):
                if pod.deletion_deadline:
                    del sim.pods[pod.name]
                elif pod.phase == "Pending" and pod.node in but:
                    self._set(pod, scheduled=False, waiting=Problem("Unschedulable", "no room"))
                elif pod.phase == "Pending":
                    self._start(pod)
            self.pod_lists.append(dict(sim.pods))
            self.every_attempt_is_counted_once()
            self.a_finished_job_stays_finished()
            self.a_run_that_completed_is_never_forgotten_or_listed_twice()

    @rule()
    def no_node_fits(self):
        for pod in [pod for pod in self.sim.pods.values() if pod.phase == "Pending"][-1:]:
            self._set(pod, scheduled=False, waiting=Problem("Unschedulable", "no room"))

    @precondition(lambda self: self.sim.pods)
    @rule(which=ANY)
    def pod_vanishes(self, which):
        del self.sim.pods[list(self.sim.pods)[which % len(self.sim.pods)]]
        self.pod_lists.append(dict(self.sim.pods))

    @rule(seconds=st.sampled_from([1, 40, 100, 400]))
    def time_passes(self, seconds):
        self.sim.wait(seconds)

    @rule(edit=st.sampled_from(EDITS))
    def user_edits(self, edit):
        self.sim.edit(**edit)
        self.jobs.append(self.sim.job)

    def _set(self, pod, **fields):
        self.sim.pods[pod.name] = replace(pod, **fields)
        self.pod_lists.append(dict(self.sim.pods))

    @invariant()
    def one_attempt_at_most_is_live(self):
        attempts = self.sim.status.attempts if self.sim.status else []
        assert all(attempt.end_time for attempt in attempts[:-1])
        live = [pod for pod in self.sim.pods.values() if pod.active and not pod.deletion_deadline]
        assert len({self._group(pod) for pod in live}) <= 1
        assert len({pod.node for pod in live}) == len(live)

    def _group(self, pod):
        return self.sim.manifests[pod.name]["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"]

    @invariant()
    def no_two_attempts_have_ranks(self):
        """But for pods that were told to go, and that the operator has given up on. The output's lock fences those."""
        running = [entry for entry in self.sim.running() if not entry[0].deletion_deadline]
        assert len({attempt for _, attempt, _ in running}) <= 1
        for pod, attempt, rendezvous in running:
            assert attempt <= self.sim.status.attempts[-1].number, "an attempt is stored before it starts"
            if rendezvous:
                assert self.starts.setdefault((attempt, rendezvous.node), pod.name) == pod.name
                common = rendezvous.replace(node=0)
                assert self.starts.setdefault(attempt, common) == common

    @invariant()
    def no_deadline_runs_before_a_pod_has_a_node(self):
        attempts = self.sim.status.attempts if self.sim.status else []
        assert all(self.placed & {*range(one.group, one.number + 1)} for one in attempts if one.scheduled_time)

    @invariant()
    def a_gang_that_waits_has_its_group(self):
        waiting = [pod for pod in self.sim.pods.values() if pod.scheduler and pod.active and not pod.deletion_deadline]
        assert {self._group(pod) for pod in waiting if not pod.started} <= set(self.sim.groups)

    @invariant()
    def a_finished_job_stays_finished(self):
        status = self.sim.status
        if self.finished and self.finished.run == status.run:
            assert (status.phase, status.completion_time) == (self.finished.phase, self.finished.completion_time)
            assert status.attempts[-1].number == self.finished.attempts[-1].number
        self.finished = status if status and status.finished else None

    @invariant()
    def a_pod_trains_the_recipe_that_its_output_is_named_for(self):
        for name in self.sim.pods:
            given = {one["name"]: one["value"] for one in self.sim.manifests[name]["spec"]["containers"][0]["env"]}
            assignment = Assignment.model_validate_json(given["FINETUNE_ASSIGNMENT"])
            assert given["FINETUNE_OUTPUT"] == f"/data/{run_name(assignment.run_id, parse(Recipe, assignment.recipe))}"
            is_live = any(self.sim.pods[name].attempt >= a.group for a in self.sim.status.attempts if not a.end_time)
            assert not is_live or assignment.run == self.sim.status.run

    @invariant()
    def a_run_that_completed_is_never_forgotten_or_listed_twice(self):
        if not (status := self.sim.status):
            return
        complete = {run.run for run in status.runs or [] if run.phase == "Complete" and run.model}
        complete |= {status.run} if status.phase == "Complete" else set()
        assert complete >= self.completed
        assert len({run.run for run in status.runs or []}) == len(status.runs or [])
        self.completed = complete

    @invariant()
    def every_attempt_is_counted_once(self):
        if not (status := self.sim.status):
            return
        if status.run != self.run:
            self.run, self.first_of_run = status.run, len(self.reasons) + 1
        for attempt in status.attempts:
            assert self.reasons.get(attempt.number) in (None, attempt.reason), "an attempt ends once"
            self.reasons[attempt.number] = attempt.reason
        numbers = list(self.reasons)
        assert numbers == list(range(1, len(numbers) + 1))
        of_run = [number for number in numbers if number >= self.first_of_run]
        charged = [number for number in of_run if self.reasons[number] in CHARGED]
        assert (status.failures, status.restarts) == (len(charged), max(0, len(of_run) - 1))
        assert all(n in self.faulty or self.reasons[n] == "StartupDeadlineExceeded" for n in charged)
        assert status.failures <= self.sim.job.spec.backoff_limit + (status.phase == "Failed")

    def teardown(self):
        """Once the world is kind, the job and its groups end. Pods that were told to go never do, as on a dead node."""
        if not hasattr(self, "sim"):
            return
        self.user_edits({"suspend": False})
        for _ in range(40):
            known = len(self.sent)
            self.reconcile()
            for pod, order in self.sent[known:]:
                self._give(pod, order)
            self.no_two_attempts_have_ranks()
            self.one_attempt_at_most_is_live()
            self.every_attempt_is_counted_once()
            if self.sim.status.finished and not self.sim.groups:
                assert self.sim.status.run == self.sim.job.spec.run_name(self.sim.job.spec.run_id)
                return
            for pod in [pod for pod in self.sim.pods.values() if pod.active and not pod.deletion_deadline]:
                if pod.token and not pod.started:
                    self._start(pod)
                elif not pod.token or pod.token in self.sim.ranks:
                    self._set(pod, **POD_EVENTS["succeeds"](self.sim.now))
            self.sim.wait(20)
        raise AssertionError(f"the job does not end: {self.sim.status} {self.sim.groups}")


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=200, stateful_step_count=60)
