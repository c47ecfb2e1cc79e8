"""Restarts in place: which pods the next attempt keeps, and what each launcher is told."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from finetune_api import FineTuneJob
from finetune_api.job import JobSpec
from finetune_api.messages import Order, Rendezvous, Start
from finetune_api.names import MASTER_PORT
from finetune_api.status import Attempt, JobStatus
from finetune_operator.planner import reasons
from finetune_operator.planner.membership import members, spares
from finetune_operator.planner.observation import Pod
from finetune_operator.planner.pod_spec import spec_digest
from finetune_operator.pods.naming import service_name

# After any other reason, the pods themselves may be what is wrong or out of date.
_KEEPS_PODS_AFTER = frozenset(
    {reasons.DISRUPTED, reasons.POD_FAILED, reasons.NODES_JOINED}
    | {reasons.TRAINER_ERROR, reasons.OUT_OF_MEMORY, reasons.STALLED, reasons.PEER_LOST}
)
_TIME_TO_ANSWER = timedelta(seconds=5)
_TIME_AFTER_GRACE = timedelta(seconds=30)
# Each attempt has a port of its own, so that a rank which has outlived an earlier one cannot join it.
_FIRST_PORT, _PORTS = MASTER_PORT + 10, 400


def offers_pods(spec: JobSpec, ended: Attempt) -> bool:
    return spec.restarts_in_place and ended.reason in _KEEPS_PODS_AFTER and not ended.is_waiting_for_nodes


def still_offers_pods(spec: JobSpec, status: JobStatus, pods: Sequence[Pod], now: datetime) -> bool:
    """For an ended attempt that has offered them. Its progress is certain only once its ranks have all stopped."""
    last = status.attempts[-1]
    if spec.suspend or status.start_time is None or last.spec_digest != spec_digest(spec):
        return False
    if any(pod.phase == "Succeeded" for pod in members(last, pods).values()):
        return False  # Kueue gives such a pod's quota away
    if stopping_until(spec, last, pods, now):
        return True
    has_advanced = status.progress and status.progress.has_advanced
    is_in_vain = last.keeps_pods_of and not has_advanced and last.reason != reasons.NODES_JOINED
    # No node is held idle during a backoff.
    is_delayed = status.retry_time and last.end_time and status.retry_time > last.end_time
    return not (is_in_vain or is_delayed) and bool(kept_pods(spec, last, pods, now))


def stopping_until(spec: JobSpec, ended: Attempt, pods: Sequence[Pod], now: datetime) -> datetime | None:
    """When to look again at the healthy pods that have not stopped their ranks, or None if there are none."""
    return min(_stopping(spec, ended, pods, now).values(), default=None)


def kept_pods(spec: JobSpec, ended: Attempt, pods: Sequence[Pod], now: datetime) -> list[Pod]:
    if not ended.offers_pods:
        return []
    stopping = _stopping(spec, ended, pods, now)
    return [*_waiting(ended, pods), *(pod for pod in pods if pod.name in stopping), *spares(ended, pods)]


def _nodes(attempt: Attempt, pods: Sequence[Pod]) -> list[Pod]:
    """The members that could be kept, as they are and not as nodes."""
    names = {pod.name for pod in members(attempt, pods).values()}
    return [pod for pod in pods if pod.name in names and _takes_orders(pod)]


def _takes_orders(pod: Pod) -> bool:
    return bool(pod.token) and pod.started and pod.is_healthy


def _has_stopped(pod: Pod, ended: Attempt) -> bool:
    """A launcher that waits with an earlier number may yet get a delayed order to start the ended attempt."""
    return bool(pod.launcher and pod.is_waiting and pod.launcher.state.attempt >= ended.number)


def _waiting(ended: Attempt, pods: Sequence[Pod]) -> list[Pod]:
    return [pod for pod in _nodes(ended, pods) if _has_stopped(pod, ended)]


def stop_deadline(spec: JobSpec, ended: Attempt) -> datetime:
    assert ended.end_time
    return ended.end_time + timedelta(seconds=spec.termination_grace_period_seconds) + _TIME_AFTER_GRACE


def _stopping(spec: JobSpec, ended: Attempt, pods: Sequence[Pod], now: datetime) -> dict[str, datetime]:
    """For each pod that is still waited for, when to look again."""
    assert ended.end_time
    last, if_unreachable = stop_deadline(spec, ended), ended.end_time + _TIME_TO_ANSWER
    if_not_asked = min(last, now + _TIME_TO_ANSWER)  # as by a new leader
    deadlines = {
        pod.name: last if pod.launcher else if_unreachable if pod.is_unreachable else if_not_asked
        for pod in _nodes(ended, pods)
        if not _has_stopped(pod, ended)
    }
    return {name: deadline for name, deadline in deadlines.items() if deadline > now}


def orders(job: FineTuneJob, status: JobStatus, pods: Sequence[Pod]) -> list[tuple[Pod, Order]]:
    """They follow from the stored status alone, so a new operator repeats those of the last one."""
    if status.finished or not status.attempts:
        return []
    last = status.attempts[-1]
    listeners = [pod for pod in pods if pod.attempt >= last.group and _takes_orders(pod)]
    if not listeners or (last.end_time and not last.offers_pods):
        return []
    order = Order(
        ended=last.number if last.end_time else last.number - 1,
        grace_seconds=job.spec.termination_grace_period_seconds,
        has_dead_node=last.has_dead_node,
    )
    starts = _starts(job, status, pods) if last.pods and not last.end_time else {}
    return [(pod, order.replace(start=starts[pod.name]) if pod.name in starts else order) for pod in listeners]


def _starts(job: FineTuneJob, status: JobStatus, pods: Sequence[Pod]) -> dict[str, Start]:
    attempt = status.attempts[-1]
    nodes = members(attempt, pods)
    if not (0 in nodes and (ip := nodes[0].ip)):
        return {}
    # An address needs no DNS, which can take 30 s to know a new pod. torchrun cannot read one of IPv6.
    master = f"{nodes[0].name}.{service_name(job)}" if ":" in ip else ip
    port = _FIRST_PORT + attempt.number % _PORTS
    return {
        pod.name: Start(
            rendezvous=Rendezvous(node=node, nodes=attempt.nodes, master=master, port=port),
            micro_batch_limit=status.micro_batch_limit,
            if_output_exists=job.spec.if_output_exists,
            startup_deadline_seconds=job.spec.startup_deadline_seconds,
        )
        for node, pod in nodes.items()
    }
