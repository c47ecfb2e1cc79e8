"""Serves a node's progress to the operator and its metrics to Prometheus, and takes the operator's orders."""

import contextlib
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, TypeVar, cast

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from finetune_api.credentials import redacted
from finetune_api.messages import Order, Outcome, ProgressReport
from finetune_api.names import ORDER_PATH, PROGRESS_PATH
from finetune_api.status import MAX_WARNING_LENGTH, MAX_WARNINGS, JobWarning
from finetune_trainer.launcher.orders import Orders
from finetune_trainer.runtime.channel import ProgressUpdate, RunWarnings, WorkerChannel

M = TypeVar("M", bound=Outcome | ProgressReport)


def with_warnings(report: M, channel: WorkerChannel) -> M:
    """Adds as many of the run's warnings as there is room for, and says how many are left out."""
    sent = channel.read(RunWarnings) or RunWarnings(warnings=[])
    warnings = [one.replace(message=redacted(one.message)[:MAX_WARNING_LENGTH]) for one in sent.warnings]
    for count in range(len(warnings), -1, -1):
        rest = JobWarning(
            reason="MoreWarnings", message=f"{len(warnings) - count} more are in the log and the model card."
        )
        listed = [*warnings[:count], rest] if count < len(warnings) else warnings
        if len(listed) <= MAX_WARNINGS and (full := report.replace(warnings=listed or None)).fits:
            return cast(M, full)
    return report


@dataclass
class NodeCollector:
    """A node's Prometheus gauges. None has a label, so nothing that a script reports can add a series."""

    channel: WorkerChannel
    attempt: int
    """The one whose messages are in the channel."""
    has_output: bool
    started: float | None = field(default_factory=time.monotonic)
    """None in a pod that has not been a node yet."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, value, text in self._read():
            if value is not None:  # a 0 in its place would be drawn and alerted on
                yield GaugeMetricFamily(f"finetune_trainer_{name}", text, value)

    def _read(self) -> Iterator[tuple[str, float | None, str]]:
        if self.started is None:
            return
        yield "attempt", self.attempt, "The number of this attempt."
        yield "uptime_seconds", time.monotonic() - self.started, "The time since this attempt started."
        if not (update := self.channel.read(ProgressUpdate)):
            return
        progress, now = update.progress, time.time()
        yield "step", progress.step, "Optimizer steps done."
        yield "total_steps", progress.total_steps or None, "Optimizer steps in all."
        yield "step_age_seconds", max(0, now - update.stepped_at), "The time since the step last changed."
        yield "remaining_seconds", progress.eta_seconds, "The training time that is left."
        yield "epoch", progress.epoch, "Passes over the data so far."
        yield "loss", progress.loss, "The recent training loss."
        yield "examples_per_second", progress.examples_per_second, "The attempt's mean throughput, over all nodes."
        yield "tokens_per_second", update.tokens_per_second, "The throughput of the last 10 steps, over all nodes."
        yield "checkpoint_step", progress.checkpoint_step, "The step of the latest checkpoint."
        if self.has_output:
            yield "checkpoint_age_seconds", max(0, now - update.saved_at), "The time that a crash would lose."


@contextmanager
def serving_status(collector: NodeCollector, orders: Orders, host: str, port: int) -> Iterator[None]:
    """An empty host stands for every address, both IPv4 and IPv6."""

    def progress() -> bytes:
        attempt, update = collector.attempt, collector.channel.read(ProgressUpdate)
        report = ProgressReport(attempt=attempt)
        if update:
            report = report.replace(progress=update.progress, step_times=update.step_times(attempt))
        return with_warnings(report, collector.channel).encode().encode()

    dual_stack = not host and socket.has_dualstack_ipv6()
    pages: dict[str, tuple[str, Callable[[], bytes]]] = {
        PROGRESS_PATH: ("application/json", progress),
        "/metrics": (CONTENT_TYPE_PLAIN_0_0_4, lambda: generate_latest(collector)),
    }

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            if self.path not in pages:
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            content_type, write = pages[self.path]
            self._answer(content_type, write())

        def do_POST(self) -> None:
            length = self.headers.get("Content-Length", "")
            if self.path != ORDER_PATH:
                self.send_error(HTTPStatus.NOT_FOUND)
            elif not orders.accepts(self.headers.get("Authorization", "")):
                self.send_error(HTTPStatus.FORBIDDEN)
            elif not (
                length.isdecimal() and (order := Order.decode(self.rfile.read(min(int(length), Order.max_bytes))))
            ):
                self.send_error(HTTPStatus.BAD_REQUEST)
            else:
                state = orders.receive(order, self.headers.get("If-None-Match"))
                with contextlib.suppress(OSError):  # the operator hangs up when it has a new order
                    self._answer("application/json", state.encode().encode())

        def _answer(self, content_type: str, body: bytes) -> None:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            """Polls would bury the training log."""

    # Not HTTPServer: it looks up the pod's own name, and DNS would cache that it is not there yet.
    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if dual_stack else socket.AF_INET
        allow_reuse_address = True
        daemon_threads = True

        def server_bind(self) -> None:
            if dual_stack:
                self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            super().server_bind()

    with Server((host, port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
