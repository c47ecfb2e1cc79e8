"""Gives the cluster its own network, process and mount namespaces.

Nothing in it has a route out or takes a port of the machine, and when its first process ends, the kernel
ends all the others.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

FOLDER_VARIABLE = "FINETUNE_TEST_CLUSTER"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


def is_inside() -> bool:
    return os.getpid() == 1 and FOLDER_VARIABLE in os.environ


def run(command: list[str], folder: Path) -> int:
    if sys.platform != "linux":
        sys.exit("The test cluster needs Linux. `make lint test-unit` runs everything else.")
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *as_root, "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    environment = os.environ | {FOLDER_VARIABLE: str(folder)}
    return subprocess.run([*unshare, *command], env=environment, check=False).returncode


def set_up() -> Path:
    """Brings the loopback interface up, and returns the cluster's folder."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return Path(os.environ[FOLDER_VARIABLE])
