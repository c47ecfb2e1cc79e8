"""Relays TCP on loopback, and cuts each connection once it has carried enough."""

import contextlib
import select
import socket
import socketserver
import threading


@contextlib.contextmanager
def cutting_relay(target, most_bytes):
    """Yields the server, whose `cuts` counts them."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            carried = 0
            with contextlib.suppress(OSError), socket.create_connection(target) as other:
                ends = {self.request: other, other: self.request}
                while carried < most_bytes:
                    source = select.select(ends, [], [])[0][0]
                    if not (block := source.recv(2**16)):
                        return
                    ends[source].sendall(block)
                    carried += len(block)
                server.cuts += 1

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.cuts, server.daemon_threads, server.block_on_close = 0, True, False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
