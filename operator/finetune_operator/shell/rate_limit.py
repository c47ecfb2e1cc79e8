"""Spaces out the requests to the API server."""

import asyncio
import time

_BURST_SECONDS = 1.5  # as Kubernetes' own controllers have 30 requests at once for 20 a second


class RateLimit:
    def __init__(self, per_second: int) -> None:
        self._pause = 1 / per_second
        self._last_turn = float("-inf")

    def reserve(self, now: float) -> float:
        """Takes the next turn, and returns the seconds until it comes."""
        self._last_turn = max(self._last_turn, now - _BURST_SECONDS) + self._pause
        return max(0.0, self._last_turn - now)

    async def wait(self) -> None:
        await asyncio.sleep(self.reserve(time.monotonic()))
