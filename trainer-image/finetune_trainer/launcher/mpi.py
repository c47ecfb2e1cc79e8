"""Starts a node's ranks of an MPI program through MPICH's process manager, Hydra, with no ssh.

Node 0 runs `mpiexec -launcher manual`, which starts nothing and prints the arguments of one proxy for each node. Each
node starts its own proxy, which connects to node 0 and starts `rank_main` once for each of its ranks.
"""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from finetune_api.messages import INVALID_INPUT, PEER_LOST, TRAINER_ERROR
from finetune_trainer.launcher.rendezvous import NodeGroup
from finetune_trainer.runtime.channel import CommandEnded, ProcessGroup, StopRequested, WorkerChannel
from finetune_trainer.runtime.logs import start_logging
from finetune_trainer.runtime.process import exit_at_once
from finetune_trainer.script import rank as script_rank

_MODULE = "finetune_trainer.launcher.mpi"
_STREAMS_VARIABLE = "FINETUNE_STREAMS"
_PROGRAMS = ("mpiexec.hydra", "hydra_pmi_proxy")
_SECONDS_TO_REPORT = 3


def main() -> int:
    start_logging("launcher")
    channel, search_path = WorkerChannel.from_environment(), f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    mpiexec, proxy = (shutil.which(program, path=search_path) for program in _PROGRAMS)
    if not (mpiexec and proxy):
        message = f"The launcher mpi needs MPICH's {' and '.join(_PROGRAMS)}, which the extra `mpi` installs."
        channel.send_fault("launcher", INVALID_INPUT, message)
        return 1
    node, streams = int(os.environ["PET_NODE_RANK"]), (os.dup(1), os.dup(2))
    with contextlib.ExitStack() as stack:
        server = None if node else stack.enter_context(_running(mpiexec, _mpiexec_arguments(), stdout=subprocess.PIPE))
        nodes = NodeGroup(_proxy_arguments(server) if server else None)
        first = nodes.peers[0]
        arguments = first.value[node]
        place = arguments.index("--control-port") + 1
        arguments[place] = f"{first.address}:{arguments[place].rpartition(':')[2]}"
        environment = os.environ | {_STREAMS_VARIABLE: " ".join(map(str, streams))}
        own = stack.enter_context(_running(proxy, arguments, environment, pass_fds=streams))
        code = _wait_for_ranks(channel, nodes, [own, server] if server else [own])
    if code == 0:
        nodes.say_goodbye()
    # As Hydra would have. A rank that waits for a dead one gets no error, and so can neither save nor stop.
    for group in channel.read_all(ProcessGroup) if code else ():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group.id, signal.SIGKILL)
    return code


def _mpiexec_arguments() -> list[str]:
    nodes, processes = int(os.environ["PET_NNODES"]), os.environ["PET_NPROC_PER_NODE"]
    hosts = ",".join(f"node-{node}:{processes}" for node in range(nodes))
    placement = ["-launcher", "manual", "-localhost", "localhost", "-hosts", hosts, "-n", os.environ["WORLD_SIZE"]]
    return [*placement, "-genvnone", sys.executable, "-m", _MODULE, "rank"]


@contextlib.contextmanager
def _running(
    program: str, arguments: Sequence[str], environment: dict[str, str] | None = None, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """mpiexec gets no variables, since it sends its own to whatever connects."""
    name = f"{program}.{_MODULE}"  # marks it as none of the script's processes, which a stop signals
    with subprocess.Popen(
        [name, *arguments], executable=program, env=environment or {}, stdin=subprocess.DEVNULL, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _proxy_arguments(mpiexec: subprocess.Popen[bytes]) -> list[list[str]]:
    lines = itertools.takewhile(lambda line: b"HYDRA_LAUNCH_END" not in line, mpiexec.stdout or ())
    commands = [line.decode().split() for line in lines if line.startswith(b"HYDRA_LAUNCH:")]
    return [words[words.index("--control-port") :] for words in commands]


def _wait_for_ranks(channel: WorkerChannel, nodes: NodeGroup, hydra: Sequence[subprocess.Popen[bytes]]) -> int:
    """Hydra ends when all ranks of all nodes have, or when one has aborted. It can overlook a lost node."""
    processes = int(os.environ["PET_NPROC_PER_NODE"])
    while any(process.poll() is None for process in hydra) and not nodes.has_lost_peer():
        if channel.first_fault() and not channel.has(StopRequested):  # ranks that are saving still need it
            break
        time.sleep(0.05)
    deadline = time.monotonic() + _SECONDS_TO_REPORT
    while time.monotonic() < deadline:
        if (fault := channel.first_fault()) and fault.reason != PEER_LOST:
            return 1
        if not fault and [ended.code for ended in channel.read_all(CommandEnded)] == [0] * processes:
            return 0
        time.sleep(0.05)
    if finished := [ended.rank for ended in channel.read_all(CommandEnded) if ended.code == 0]:
        message = f"rank {finished[0]} exited with code 0 while others still needed it. All must call MPI_Finalize."
        channel.send_fault("mpi", TRAINER_ERROR, message)
    channel.send_fault("mpi", PEER_LOST, "MPI has ended the ranks, since one on another node failed.")
    return 1


def rank_main() -> int:
    """On an abort, Hydra kills this process's group. So the rank runs outside it, and can still say what happened."""
    rank = os.environ["RANK"] = os.environ["PMI_RANK"]
    os.environ.update(LOCAL_RANK=os.environ["MPI_LOCALRANKID"], LOCAL_WORLD_SIZE=os.environ["MPI_LOCALNRANKS"])
    if (child := os.fork()) == 0:
        os.setsid()
        # Hydra would send the output of all ranks to node 0.
        for descriptor, own in enumerate(map(int, os.environ.pop(_STREAMS_VARIABLE).split()), 1):
            os.dup2(own, descriptor)
        return script_rank.main(inherited=[int(os.environ["PMI_FD"])])
    if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) < 0:
        WorkerChannel.from_environment().send_exit(int(rank), code)
    return int(code != 0)


if __name__ == "__main__":
    exit_at_once(rank_main() if sys.argv[1:] == ["rank"] else main())
