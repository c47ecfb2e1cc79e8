"""Serves the latest progress to whoever runs the job, and the metrics to Prometheus."""

import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from finetune_api.names import PROGRESS_PATH
from finetune_trainer.launcher import metrics
from finetune_trainer.runtime.channel import WorkerChannel


@contextmanager
def serving_progress(channel: WorkerChannel, gauges: metrics.Gauges, host: str, port: int) -> Iterator[None]:
    """An empty host stands for every address, of IPv4 and IPv6 alike."""
    dual_stack = not host and socket.has_dualstack_ipv6()
    pages: dict[str, tuple[str, Callable[[], str]]] = {
        PROGRESS_PATH: ("application/json", lambda: channel.progress().encode()),
        metrics.PATH: (metrics.CONTENT_TYPE, gauges.exposition),
    }

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            if self.path not in pages:
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            content_type, write = pages[self.path]
            body = write().encode()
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
