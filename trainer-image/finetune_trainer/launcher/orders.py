"""The launcher's side of a restart in place: the operator's latest order, and the state that it is told in return."""

import hmac
import threading
import time

from finetune_api.messages import HOLD_SECONDS, LauncherState, Order, Outcome, Start

# Without an operator there is no next attempt, and an ended pod at least frees its node and shows its fault.
SILENCE_SECONDS = 60


class Orders:
    """Is shared by the supervisor and the status server. With no token, nobody can give an order."""

    def __init__(self, token: str, attempt: int) -> None:
        self._token = token
        self._changed = threading.Condition()
        self._order: Order | None = None
        self._state = LauncherState(attempt=attempt, is_waiting=False)
        self._heard_at = self._ended_at = time.monotonic()

    @property
    def attempt(self) -> int:
        return self._state.attempt

    @property
    def has_heard(self) -> bool:
        return self._order is not None

    @property
    def is_silent(self) -> bool:
        return not self._token or time.monotonic() - self._heard_at > SILENCE_SECONDS

    @property
    def stop(self) -> Order | None:
        """The order that has ended the present attempt."""
        order = self._order
        return order if order and order.ended >= self.attempt else None

    @property
    def is_grace_over(self) -> bool:
        return bool((order := self.stop) and time.monotonic() - self._ended_at > order.grace_seconds)

    def accepts(self, authorization: str) -> bool:
        return bool(self._token) and hmac.compare_digest(authorization.encode(), f"Bearer {self._token}".encode())

    def receive(self, order: Order, known_tag: str | None) -> LauncherState:
        """An order can come late, or from a replica that is no longer the leader, and then changes nothing."""
        with self._changed:
            self._heard_at = time.monotonic()
            if self._order is None or (order.ended, bool(order.start)) >= (self._order.ended, bool(self._order.start)):
                if self._order is None or order.ended > self._order.ended:
                    self._ended_at = self._heard_at
                self._order = order
                self._skip_ended_attempts()
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._state.tag != known_tag and not self._is_due(), HOLD_SECONDS)
            return self._state

    def set_up(self, *, is_under_way: bool) -> None:
        with self._changed:
            self._state = self._state.replace(is_setting_up=is_under_way)
            self._changed.notify_all()

    def begin_waiting(self, outcome: Outcome | None) -> None:
        with self._changed:
            self._state = LauncherState(attempt=self.attempt, is_waiting=True, outcome=outcome)
            self._skip_ended_attempts()
            self._changed.notify_all()

    def take_start(self, seconds: float) -> Start | None:
        """Waits for that long. If there is a start, its attempt is the present one from now on."""
        with self._changed:
            if not self._changed.wait_for(self._is_due, seconds):
                return None
            assert self._order
            self._state = LauncherState(attempt=self._order.ended + 1, is_waiting=False)
            self._changed.notify_all()
            return self._order.start

    def _is_due(self) -> bool:
        order = self._order
        return bool(self._state.is_waiting and order and order.start and order.ended >= self.attempt)

    def _skip_ended_attempts(self) -> None:
        if self._state.is_waiting and self._order and self._order.ended > self.attempt:
            self._state = LauncherState(attempt=self._order.ended, is_waiting=True)
