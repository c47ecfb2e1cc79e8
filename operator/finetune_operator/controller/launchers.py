"""Keeps a request open to each launcher that can restart in place. It carries the pod's order, and returns its state.

A launcher holds the request until its state changes, so the operator learns of a fault at once.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from finetune_api.messages import HOLD_SECONDS, LauncherState, Order
from finetune_api.names import ORDER_PATH
from finetune_operator.controller.pod_http import NoAnswer, request
from finetune_operator.kube.client import JobKey
from finetune_operator.planner.observation import Launcher, Pod

log = logging.getLogger(__name__)

# The pause doubles after each answer that comes early, so that no pod can keep the operator busy.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 15.0
_SECONDS_TO_ANSWER = 5


@dataclass
class _Connection:
    order: Order
    task: asyncio.Task[None] | None = None
    launcher: Launcher | None = None
    is_unreachable: bool = False

    def close(self) -> None:
        if self.task:
            self.task.cancel()


class LauncherConnections:
    """Calls `notify` when a launcher begins or ceases to wait for an attempt, or to set one up."""

    def __init__(self, notify: Callable[[JobKey], None]) -> None:
        self._notify = notify
        self._connections: dict[JobKey, dict[str, _Connection]] = {}  # by the pod's token, as its name can recur

    def with_states(self, key: JobKey, pods: Sequence[Pod]) -> Sequence[Pod]:
        if not (connections := self._connections.get(key)):
            return pods
        found = ((pod, connections.get(pod.token or "")) for pod in pods)
        return [
            replace(pod, launcher=one.launcher, is_unreachable=one.is_unreachable) if one else pod for pod, one in found
        ]

    def give(self, key: JobKey, orders: Sequence[tuple[Pod, Order]]) -> None:
        """These replace all earlier orders of the job."""
        before = self._connections.pop(key, {})
        after: dict[str, _Connection] = {}
        for pod, order in orders:
            if not (pod.token and pod.progress_address):
                continue
            connection = after[pod.token] = before.pop(pod.token, _Connection(order))
            if connection.task is None or connection.order != order:
                connection.close()
                connection.order = order
                connection.task = asyncio.create_task(self._keep_asking(key, pod, connection))
        for connection in before.values():
            connection.close()
        if after:
            self._connections[key] = after

    async def _keep_asking(self, key: JobKey, pod: Pod, connection: _Connection) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            known, asked_at = connection.launcher.state if connection.launcher else None, time.monotonic()
            try:
                state = await send_order(pod, connection.order, known)
            except NoAnswer as error:
                log.debug("No answer from the launcher of %s: %s", pod.name, error)
                state = None
            connection.is_unreachable = state is None
            if state != known:
                connection.launcher = Launcher.since(datetime.now(UTC), state) if state else None
                if any(one and (one.is_waiting or one.is_setting_up) for one in (known, state)):
                    self._notify(key)
            was_held = state and time.monotonic() - asked_at > HOLD_SECONDS / 4
            await asyncio.sleep(pause := _FIRST_PAUSE_SECONDS if was_held else min(2 * pause, _LONGEST_PAUSE_SECONDS))


async def send_order(pod: Pod, order: Order, known: LauncherState | None) -> LauncherState:
    headers = {"Authorization": f"Bearer {pod.token}"} | ({"If-None-Match": known.tag} if known else {})
    seconds = (HOLD_SECONDS if known else 0) + _SECONDS_TO_ANSWER
    return await request(
        pod.progress_address or "", ORDER_PATH, LauncherState, seconds, headers, order.encode().encode()
    )
