"""Decides the next step for one job."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

from finetune_api import FineTuneJob
from finetune_api.base import JsonObject
from finetune_api.messages import Outcome
from finetune_api.status import Attempt, JobStatus, Result
from finetune_operator.planner import deadlines, elastic, in_place, lost_time, pending, reasons, retry_policy
from finetune_operator.planner import status as transitions
from finetune_operator.planner.actions import Manifests, Plan, events_for
from finetune_operator.planner.cleanup import earliest, release, release_unused, wind_down
from finetune_operator.planner.membership import members
from finetune_operator.planner.observation import Observation, Pod, Problem, Report
from finetune_operator.planner.pending import claim_note, explain_start, size_of, with_advice
from finetune_operator.planner.pod_spec import check_new_run, choose_runtime, resolve_pod_spec, spec_digest
from finetune_operator.planner.reasons import Blocked
from finetune_operator.planner.retry_policy import Cause, late_node, root_cause
from finetune_operator.planner.runs import with_run, without_replaced_models
from finetune_operator.pods.manifests import (
    JobNetworkPolicy,
    build_network_policy,
    build_pod,
    build_pod_group,
    build_service,
)
from finetune_operator.pods.template import ResolvedPodSpec
from finetune_operator.policy.allow import Policy


def plan(seen: Observation, policy: Policy | None, now: datetime, network: JobNetworkPolicy | None = None) -> Plan:
    """Where the nodes are the user's own processes, there is neither a `policy` nor a `network`."""
    job = seen.job
    status = job.status or JobStatus()
    if job.metadata.deletion_timestamp:
        return Plan(status)
    now = now.replace(microsecond=0)  # as Kubernetes writes times
    is_current = status.observed_generation == job.metadata.generation
    status = with_run(status, job, seen.run or (is_current and status.run) or job.spec.run_name(job.spec.run_id), now)
    decided = _Planner(seen, policy, now, network).decide(transitions.with_generation(status, job.metadata.generation))
    status = transitions.with_health(decided.status, now)
    groups = pending.unused_pod_groups(status, seen)
    orders = in_place.orders(job, status, seen.pods)
    return replace(decided, status=status, events=events_for(job, status), delete_groups=groups, orders=orders)


@dataclass(frozen=True)
class _Planner:
    """One reconcile's decision. `decide` picks the method for the job's state, and each of those returns a Plan."""

    seen: Observation
    policy: Policy | None
    now: datetime
    network: JobNetworkPolicy | None
    resolved: ResolvedPodSpec | None = None
    """The pod spec of an attempt that begins in this reconcile."""

    def decide(self, status: JobStatus) -> Plan:
        status = self._with_progress(status)
        if status.finished:
            return wind_down(status, self.seen, self.now)
        if attempt := transitions.live_attempt(status):
            return self._follow(status, attempt)
        if status.attempts and status.attempts[-1].offers_pods:
            is_offered = in_place.still_offers_pods(self.seen.job.spec, status, self.seen.pods, self.now)
            status = transitions.with_attempt(status, offers_pods=is_offered or None)
        if deadlines.is_active_time_spent(self.seen.job.spec, status):
            return self._exceed_deadline(status)
        if self.seen.job.spec.suspend:
            return self._suspend(status)
        return self._begin(status)

    def _with_progress(self, status: JobStatus) -> JobStatus:
        """Also after an attempt has ended, since node 0 reports the step that it saved as it stops."""
        if status.start_time is None:
            return status
        attempt = status.attempts[-1]
        first = None if attempt.is_waiting_for_nodes else members(attempt, self.seen.pods).get(0)
        report: Outcome | Report | None = first.exit.outcome if first and first.exit else None
        if first and not report and (polled := self.seen.report) and polled.pod == first.name:
            report = polled if polled.attempt in (None, attempt.number) else None
        if not report:
            return status
        if not attempt.end_time or status.down_since:  # otherwise the job has been suspended since
            status = lost_time.with_step_times(status, report.step_times, self.now)
        return transitions.with_progress(status, report.progress, report.warnings)

    def _begin(self, status: JobStatus) -> Plan:
        if status.phase == "Suspended":
            status = transitions.waiting(status, reasons.RESUMED, "The job is no longer suspended.", self.now)
        spec, pods = self.seen.job.spec, self.seen.pods
        released = release_unused(status, self.seen, self.now)
        offering = next((attempt for attempt in status.attempts[-1:] if attempt.offers_pods), None)
        stopping_until = in_place.stopping_until(spec, offering, pods, self.now) if offering else None
        if wake_at := earliest(released.wake_at, stopping_until):
            return replace(released, wake_at=wake_at)
        if status.retry_time and status.retry_time > self.now:
            return replace(released, wake_at=status.retry_time)
        pod_spec = self._resolve(status)
        if isinstance(pod_spec, Blocked):
            status = transitions.with_attempt(status, offers_pods=None) if offering else status
            status = transitions.waiting(status, pod_spec.reason, pod_spec.message, self.now)
            return release_unused(status, self.seen, self.now)
        if spec.script and not status.completed_before:  # a recipe replaces a model only as it completes
            status = without_replaced_models(status)
        kept = in_place.kept_pods(spec, offering, pods, self.now) if offering else []
        status = transitions.begin_attempt(status, self.seen.job, pod_spec, kept, self.now)
        return replace(self, resolved=pod_spec)._follow(status, status.attempts[-1])

    def _follow(self, status: JobStatus, attempt: Attempt) -> Plan:
        spec = self.seen.job.spec
        pods = members(attempt, self.seen.pods)
        if attempt.is_waiting_for_nodes and (chosen := self._chosen_nodes(status, pods)):
            status = transitions.with_chosen_nodes(status, chosen)
            pods = members(status.attempts[-1], self.seen.pods)
        status = transitions.with_nodes(status, self.seen.job, pods, self.now)
        attempt = status.attempts[-1]
        judged = elastic.without_tolerated_failures(spec, pods) if attempt.is_waiting_for_nodes else pods
        cause = root_cause(attempt, judged, is_recipe=spec.recipe is not None)
        if not cause and sum(pod.phase == "Succeeded" for pod in pods.values()) == attempt.nodes:
            return self._complete(status, pods[0])

        active_time_ends = deadlines.active_time_ends(spec, status, attempt)
        if active_time_ends and active_time_ends <= self.now:
            return self._exceed_deadline(status)
        if spec.suspend and (not cause or cause.is_secondary):
            return self._suspend(transitions.end_attempt(status, reasons.SUSPENDED, "The job was suspended.", self.now))
        late = late_node(attempt, pods)
        startup_ends = deadlines.startup_ends(spec, attempt, len(pods)) if late else None
        if startup_ends and startup_ends <= self.now:
            cause = cause or late
        if late and cause == late:
            # Nodes that give up sooner were made with a shorter deadline than the job now has.
            is_early = not startup_ends or startup_ends > self.now
            reason = reasons.NODE_NOT_STARTED if is_early else late.reason
            cause = Cause(reason, late.message + claim_note(attempt, self.seen.unshared_claims))
        decided = self._handle_failure(status, cause) if cause else self._apply_spec(status, pods)
        if not transitions.live_attempt(decided.status):
            return decided
        gathered = elastic.gathering_ends(spec, pods) if attempt.is_waiting_for_nodes else None
        gathered = gathered if gathered and gathered > self.now else None
        return replace(decided, wake_at=earliest(decided.wake_at, active_time_ends, startup_ends, gathered))

    def _chosen_nodes(self, status: JobStatus, candidates: dict[int, Pod]) -> list[Pod]:
        spec = self.seen.job.spec
        is_edited = spec.suspend or status.attempts[-1].spec_digest != spec_digest(spec)
        return [] if is_edited else elastic.choose_nodes(spec, status, candidates, self.now)

    def _apply_spec(self, status: JobStatus, pods: dict[int, Pod]) -> Plan:
        job, attempt = self.seen.job.model_copy(update={"status": status}), status.attempts[-1]
        edited = attempt.spec_digest != spec_digest(job.spec)
        if not edited and sum(bool(pod.started or pod.exit) for pod in pods.values()) == attempt.nodes:
            if attempt.nodes < job.spec.nodes and not any(pod.exit for pod in pods.values()):
                return self._grow(status, pods)
            return self._keep_running(status, pods)  # the common case, which needs no pod spec
        if not (edited or self.resolved) and self._only_waits_for_start(status, pods):
            return self._keep_running(status, pods)
        pod_spec = self.resolved or self._resolve(status)
        if isinstance(pod_spec, Blocked):
            if len(pods) < attempt.nodes or attempt.is_waiting_for_nodes:
                return self._restart(status, pod_spec.reason, pod_spec.message)
            # A bad edit must not cost a job that is running well its work.
            return self._keep_running(status, pods, unapplied=pod_spec.message if edited else None)
        if edited and self.seen.dry_run_refusal:
            return self._keep_running(status, pods, unapplied=self.seen.dry_run_refusal)
        if edited:
            status = status.replace(micro_batch_limit=None)  # the new pods may have larger GPUs
            restart = self._restart(status, reasons.SPEC_CHANGED, "The spec changed, so the pods are replaced.")
            has_work = len(pods) == attempt.nodes and any(pod.started for pod in pods.values())
            return replace(restart, dry_run=build_pod(job, pod_spec, attempt.number + 1, 0) if has_work else None)
        if pod_spec.runtime != status.runtime:
            return self._restart(status, reasons.RUNTIME_CHANGED, "The runtime changed before any node started.")
        if not status.is_queued_by_default and any(pod.queued and pod.has_default_requests for pod in pods.values()):
            message = "Kueue has taken the pods, so they are replaced by ones that request only what the job asks for."
            return self._restart(status.replace(is_queued_by_default=True), reasons.QUEUED, message)
        offer_at = pending.kueue_retry_time(attempt, pods.values())
        if offer_at and offer_at <= self.now:
            message = "The pods are replaced, in case Kueue takes new ones."
            return self._restart(status, reasons.QUEUE_UNAVAILABLE, message)
        decided = self._create_missing(job, status, pods, pod_spec)
        return replace(decided, wake_at=earliest(decided.wake_at, offer_at))

    def _only_waits_for_start(self, status: JobStatus, pods: dict[int, Pod]) -> bool:
        """Then nothing is created or replaced, which spares the pod spec, the costliest part of a plan."""
        attempt = status.attempts[-1]
        if len(pods) < attempt.nodes or attempt.is_waiting_for_nodes or attempt.gang_scheduling:
            return False
        if any(pod.queued for pod in pods.values()):
            return False
        try:
            return choose_runtime(self.seen.job.spec, self.seen.runtimes, status.runtime) == status.runtime
        except Blocked:
            return True

    def _create_missing(
        self, job: FineTuneJob, status: JobStatus, pods: dict[int, Pod], pod_spec: ResolvedPodSpec
    ) -> Plan:
        attempt = status.attempts[-1]
        group = build_pod_group(job, pod_spec, attempt.group) if pending.lacks_pod_group(attempt, self.seen) else None
        if attempt.is_waiting_for_nodes:
            slots = elastic.empty_slots(job.spec, attempt, self.seen.pods)
        else:
            slots = [node for node in range(attempt.nodes) if node not in pods]
        missing = [partial(build_pod, job, pod_spec, attempt.number, slot, attempt.group) for slot in slots]
        before_pods: list[Callable[[], JsonObject]] = [group.copy] if group else []
        is_opened = False
        # Only as an attempt begins, so that none of its pods is ever open, and a running one is never changed.
        if self.network and (self.resolved or not pods):
            if self.network.enabled if job.spec.network_policy is None else job.spec.network_policy:
                before_pods.insert(0, partial(build_network_policy, job, self.network))
            else:
                is_opened = attempt.number > 1
        decided = self._keep_running(status, pods, missing=[*before_pods, *missing])
        return replace(decided, delete_network_policy=is_opened)

    def _grow(self, status: JobStatus, pods: dict[int, Pod]) -> Plan:
        """For an elastic attempt that runs on fewer nodes than the job asks for."""
        job, attempt = self.seen.job.model_copy(update={"status": status}), status.attempts[-1]
        grow_at = elastic.time_to_grow(job.spec, status, pods, self.seen.pods, self.now)
        if grow_at and grow_at <= self.now:
            return self._restart(status, reasons.NODES_JOINED, "More nodes are ready, so the job restarts with them.")
        slots = elastic.empty_slots(job.spec, attempt, self.seen.pods)
        pod_spec = self._resolve(status) if slots else None
        spares = []
        if isinstance(pod_spec, ResolvedPodSpec):
            spares = [partial(build_pod, job, pod_spec, attempt.number, slot, attempt.group) for slot in slots]
        decided = self._keep_running(status, pods, missing=spares)
        return replace(decided, wake_at=earliest(decided.wake_at, grow_at))

    def _keep_running(
        self,
        status: JobStatus,
        pods: dict[int, Pod],
        *,
        missing: Sequence[Callable[[], JsonObject]] = (),
        unapplied: str | None = None,
    ) -> Plan:
        seen, attempt = self.seen, status.attempts[-1]
        create = Manifests(missing if seen.has_service else [partial(build_service, seen.job), *missing])
        all_started = len(pods) == attempt.nodes and all(pod.phase != "Pending" for pod in pods.values())
        refusal = seen.refusal and with_advice(seen.refusal)
        if unapplied:
            state = Problem(reasons.CHANGE_NOT_APPLIED, f"Attempt {attempt.number} keeps its old settings. {unapplied}")
        elif all_started:
            growth = elastic.growth_note(seen.job.spec, status, seen.pods, refusal, lacks_pods=bool(missing))
            state = Problem(reasons.TRAINING, f"Attempt {attempt.number} is running on {size_of(attempt)}.{growth}")
        else:
            stored = status.cause.message if status.cause and status.cause.reason == reasons.POD_REFUSED else None
            refusal = transitions.standing_refusal(stored, refusal)
            state = explain_start(attempt, pods, refusal if create else None, seen.unshared_claims)

        if all_started:
            status = lost_time.came_up(status, self.now)
            status = transitions.with_phase(status, "Running", state.reason, state.message, self.now)
        else:
            status = transitions.waiting(status, state.reason, state.message, self.now)
        released = release_unused(status, seen, self.now)
        return replace(released, create=create, poll=pods[0] if 0 in pods and pods[0].phase == "Running" else None)

    def _handle_failure(self, status: JobStatus, cause: Cause) -> Plan:
        limit = self.seen.job.spec.backoff_limit
        details = {"traceback": cause.traceback, "has_dead_node": cause.has_dead_node or None}
        match retry_policy.decide(cause, status, limit, self.now, is_local=self.policy is None):
            case retry_policy.AwaitCause(until):
                message = f"{cause.message} Waiting to learn why."
                status = transitions.with_phase(status, "Restarting", cause.reason, message, self.now)
                return Plan(status, wake_at=until)
            case retry_policy.Retry(failures, setbacks, not_before, smaller):
                status = status.replace(micro_batch_limit=smaller or status.micro_batch_limit)
                status = status.replace(failures=failures, setbacks=setbacks, retry_time=not_before)
                return self._restart(transitions.with_attempt(status, **details), cause.reason, cause.message)
            case retry_policy.GiveUp(failures, reason, message):
                status = transitions.with_attempt(status.replace(failures=failures), **details)
                status = transitions.end_attempt(status, cause.reason, cause.message, self.now)
                return self._fail(status, reason, message)

    def _restart(self, status: JobStatus, reason: str, message: str) -> Plan:
        """The next attempt begins in a later reconcile, so that this cause reaches the status and the Events."""
        if status.attempts[-1].scheduled_time:  # a job that has only waited in a queue has lost nothing
            status = lost_time.went_down(status, self.now)
        status = transitions.end_attempt(status, reason, message, self.now)
        if in_place.offers_pods(self.seen.job.spec, status.attempts[-1]):
            status = transitions.with_attempt(status, offers_pods=True)
        message += self._lost_steps(status)
        if status.retry_time and status.retry_time > self.now:
            message += f" The next attempt waits {(status.retry_time - self.now).seconds} s."
        status = transitions.waiting(status, reason, message, self.now)
        return replace(release_unused(status, self.seen, self.now), wake_at=self.now)

    def _suspend(self, status: JobStatus) -> Plan:
        status = lost_time.paused(status)
        released = release(status, self.seen.pods, self.now)
        if released.wake_at:
            reason, message = reasons.SUSPENDING, "The nodes are saving their work and stopping."
        else:
            reason, message = reasons.SUSPENDED, "The job holds no nodes. Remove spec.suspend to resume it."
            message += self._lost_steps(status)
        if status.runtime is None:  # from which a client that may not list the runtimes learns the image
            with contextlib.suppress(Blocked):
                status = status.replace(runtime=choose_runtime(self.seen.job.spec, self.seen.runtimes, None))
        return replace(released, status=transitions.with_phase(status, "Suspended", reason, message, self.now))

    def _lost_steps(self, status: JobStatus) -> str:
        """A recipe saves as it stops. A script does only if it was written to."""
        progress = status.progress
        if not (self.seen.job.spec.script and progress and progress.step and progress.checkpoint_step is None):
            return ""
        return f" The script has reported no checkpoint, so unless it saves one, its {progress.step} steps are lost."

    def _exceed_deadline(self, status: JobStatus) -> Plan:
        limit = self.seen.job.spec.active_deadline_seconds
        message = f"The job has run for its activeDeadlineSeconds of {limit}."
        if transitions.live_attempt(status):
            status = transitions.end_attempt(status, reasons.DEADLINE_EXCEEDED, message, self.now)
        return self._fail(status, reasons.DEADLINE_EXCEEDED, message + retry_policy.TO_GO_ON * bool(self.policy))

    def _fail(self, status: JobStatus, reason: str, message: str) -> Plan:
        return wind_down(transitions.with_phase(status, "Failed", reason, message, self.now), self.seen, self.now)

    def _complete(self, status: JobStatus, first: Pod) -> Plan:
        outcome = first.exit and first.exit.outcome
        result = outcome.result if outcome and outcome.result else Result()
        otherwise = (
            "The script finished." if self.seen.job.spec.script else "Training finished. The model was not kept."
        )
        message = f"The model is in {result.model}." if result.model else otherwise
        status = transitions.end_attempt(status, reasons.SUCCEEDED, message, self.now)
        status = without_replaced_models(status.replace(result=result, runs=status.other_runs))
        status = transitions.with_phase(status, "Complete", reasons.SUCCEEDED, message, self.now)
        return wind_down(status, self.seen, self.now)

    def _resolve(self, status: JobStatus) -> ResolvedPodSpec | Blocked:
        try:
            pod_spec = resolve_pod_spec(self.seen.job.spec, self.seen.runtimes, status.runtime, self.policy)
            if self.policy:
                check_new_run(self.seen.job.spec, status, pod_spec)
            return pod_spec
        except Blocked as blocked:
            return blocked
