"""Tokens a second, over the latest steps."""

from collections import deque

_WINDOW = 10


class TokenRate:
    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque(maxlen=_WINDOW + 1)

    def mark(self, seconds: float, tokens: int) -> None:
        """Takes the time and the tokens so far, each from any origin."""
        if self._marks and tokens < self._marks[-1][1]:  # a script has begun to count anew
            self._marks.clear()
        self._marks.append((seconds, tokens))

    @property
    def per_second(self) -> float | None:
        if not self._marks:
            return None
        (began, first), (ended, last) = self._marks[0], self._marks[-1]
        return (last - first) / (ended - began) if ended > began else None
