"""A node's Prometheus metrics. None has a label, so nothing that a script reports can add a series.

The format is written here, because prometheus_client would be one more package for every image with a launcher.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from finetune_trainer.runtime.channel import WorkerChannel

PATH = "/metrics"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True)
class Gauges:
    channel: WorkerChannel
    attempt: int
    has_output: bool
    started: float = field(default_factory=time.monotonic)

    def exposition(self) -> str:
        """What is not known is left out, since a 0 would be drawn and alerted on."""
        known = ((f"finetune_trainer_{name}", value, text) for name, value, text in self._read() if value is not None)
        return "".join(f"# HELP {name} {text}\n# TYPE {name} gauge\n{name} {value}\n" for name, value, text in known)

    def _read(self) -> Iterator[tuple[str, float | None, str]]:
        channel = self.channel
        yield "attempt", self.attempt, "The number of this attempt."
        yield "uptime_seconds", time.monotonic() - self.started, "The time since the launcher started."
        if not (progress := channel.progress().progress):
            return
        yield "step", progress.step, "Optimizer steps done."
        yield "total_steps", progress.total_steps or None, "Optimizer steps in all."
        yield "step_age_seconds", channel.seconds_since_step(), "The time since the step last changed."
        yield "remaining_seconds", progress.eta_seconds, "The training time that is left."
        yield "epoch", progress.epoch, "Passes over the data so far."
        yield "loss", progress.loss, "The recent training loss."
        yield "examples_per_second", progress.examples_per_second, "The attempt's mean speed, over all nodes."
        yield "tokens_per_second", channel.token_rate(), "The speed of the last 10 steps, over all nodes."
        yield "checkpoint_step", progress.checkpoint_step, "The step of the latest checkpoint."
        if self.has_output:
            yield "checkpoint_age_seconds", channel.seconds_since_checkpoint(), "The time that a crash would lose."
