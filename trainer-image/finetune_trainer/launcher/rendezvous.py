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


@dataclass(frozen=True)
class Peer:
    address: str
    value: Any


def all_gather(value: Any) -> list[Peer]:
    """Returns each node's value, which is JSON, and the address from which it reaches node 0."""
    wait_for_master_name(seconds_since_start=0)
    master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    node, nodes = int(os.environ["PET_NODE_RANK"]), int(os.environ["PET_NNODES"])
    return [Peer(*entry) for entry in (_join(master, node, value) if node else _host(master, nodes, value))]


def _host(master: tuple[str, int], nodes: int, value: Any) -> list[Any]:
    family, *_, address = socket.getaddrinfo(*master, type=socket.SOCK_STREAM)[0]
    entries, connections = {0: [address[0], value]}, {}
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(address, family=family, backlog=socket.SOMAXCONN))
        while len(entries) < nodes:
            connection = stack.enter_context(server.accept()[0])
            connection.settimeout(_SECONDS_TO_SPEAK)
            with contextlib.suppress(OSError, ValueError, TypeError), connection.makefile("rb") as file:
                node, *entry = json.loads(file.readline(_LONGEST_LINE))
                if node in range(1, nodes):
                    entries[node], connections[node] = entry, connection
        gathered = [entries[node] for node in range(nodes)]
        for connection in connections.values():
            with contextlib.suppress(OSError):  # that node reports its own end
                connection.sendall(f"{json.dumps(gathered)}\n".encode())
    return gathered


def _join(master: tuple[str, int], node: int, value: Any) -> list[Any]:
    while True:
        with (
            contextlib.suppress(OSError, ValueError),
            socket.create_connection(master, _SECONDS_TO_SPEAK) as connection,
        ):
            connection.sendall(f"{json.dumps([node, connection.getsockname()[0], value])}\n".encode())
            connection.settimeout(None)
            with connection.makefile("rb") as file:
                return list(json.loads(file.readline(_LONGEST_LINE)))
        time.sleep(0.1)
