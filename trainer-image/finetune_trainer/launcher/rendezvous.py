"""An all-gather between the nodes' launchers, through MASTER_ADDR, for programs that have no store of torch's.

It also is the barrier that they need, since they try only a few times to connect. The watchdog ends a wait that is too
long.
"""

import contextlib
import json
import os
import socket
import time
from dataclasses import dataclass
from typing import Any

from finetune_trainer.runtime.process import wait_for_master_name

_LONGEST_LINE = 2**24
_SECONDS_TO_SPEAK = 5
_GOODBYE = b"."


@dataclass(frozen=True)
class Peer:
    address: str
    """From which it reaches node 0."""
    value: Any


class NodeGroup:
    """Its connections stay open, so that a node learns when another has gone."""

    def __init__(self, value: Any) -> None:
        """Waits for all nodes. Each gives a value, which is JSON."""
        wait_for_master_name(seconds_since_start=0)
        self._master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._connections: dict[int, socket.socket] = {}
        node, nodes = int(os.environ["PET_NODE_RANK"]), int(os.environ["PET_NNODES"])
        self.peers = [Peer(*entry) for entry in (self._join(node, value) if node else self._host(nodes, value))]

    def _host(self, nodes: int, value: Any) -> list[Any]:
        family, *_, address = socket.getaddrinfo(*self._master, type=socket.SOCK_STREAM)[0]
        entries = {0: [address[0], value]}
        with socket.create_server(address, family=family, backlog=socket.SOMAXCONN) as server:
            while len(entries) < nodes:
                connection = server.accept()[0]
                connection.settimeout(_SECONDS_TO_SPEAK)
                with contextlib.suppress(OSError, ValueError, TypeError), connection.makefile("rb") as file:
                    node, *entry = json.loads(file.readline(_LONGEST_LINE))
                    if node in range(1, nodes):
                        entries[node], self._connections[node] = entry, connection
        gathered = [entries[node] for node in range(nodes)]
        self._send(f"{json.dumps(gathered)}\n".encode())
        return gathered

    def _join(self, node: int, value: Any) -> list[Any]:
        while True:
            with contextlib.suppress(OSError, ValueError):
                connection = self._connections[0] = socket.create_connection(self._master, _SECONDS_TO_SPEAK)
                self._send(f"{json.dumps([node, connection.getsockname()[0], value])}\n".encode())
                connection.settimeout(None)
                with connection.makefile("rb") as file:
                    return list(json.loads(file.readline(_LONGEST_LINE)))
            time.sleep(0.1)

    def _send(self, content: bytes) -> None:
        for connection in self._connections.values():
            with contextlib.suppress(OSError):  # that node reports its own end
                connection.sendall(content)

    def say_goodbye(self) -> None:
        """This node has succeeded, so its end is no loss."""
        self._send(_GOODBYE)

    def has_lost_peer(self) -> bool:
        for node, connection in list(self._connections.items()):
            connection.setblocking(False)
            try:
                if connection.recv(1) != _GOODBYE:
                    return True
            except BlockingIOError:
                continue
            except OSError:
                return True
            del self._connections[node]
        return False
