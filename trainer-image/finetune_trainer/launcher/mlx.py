"""Starts a node's ranks of an MLX script, with the host file of its ring backend."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

from finetune_api.names import PARENT_PID_VARIABLE
from finetune_trainer.launcher.rendezvous import NodeGroup
from finetune_trainer.runtime.channel import WorkerChannel
from finetune_trainer.runtime.logs import start_logging
from finetune_trainer.runtime.process import exit_at_once


def main() -> int:
    start_logging("launcher")
    channel, processes = WorkerChannel.from_environment(), int(os.environ["PET_NPROC_PER_NODE"])
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(processes)]
        peers = NodeGroup([probe.getsockname()[1] for probe in probes]).peers
    hostfile = channel.folder / "mlx-hosts.json"
    hostfile.write_text(json.dumps([[f"{peer.address}:{port}"] for peer in peers for port in peer.value]))
    shared = {**os.environ, "LOCAL_WORLD_SIZE": str(processes), PARENT_PID_VARIABLE: str(os.getpid())}
    if len(peers) * processes > 1:  # a ring of one would wait for itself
        shared["MLX_HOSTFILE"] = str(hostfile)
    ranks = {
        rank: subprocess.Popen(
            [sys.executable, "-m", "finetune_trainer.script.rank"],
            env=shared | {"RANK": str(rank), "MLX_RANK": str(rank), "LOCAL_RANK": str(local_rank)},
            start_new_session=True,
        )
        for local_rank, rank in enumerate(range(int(os.environ["RANK"]), int(os.environ["RANK"]) + processes))
    }
    while not (failures := {rank: code for rank, process in ranks.items() if (code := process.poll())}):
        if all(process.returncode == 0 for process in ranks.values()):
            return 0
        time.sleep(0.05)
    for rank, code in failures.items():
        channel.send_exit(rank, code)
    # The first to end may only have lost a peer on this node, whose own report is then on its way.
    for process in ranks.values():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1 / processes)
    return 1


if __name__ == "__main__":
    exit_at_once(main())
