"""Starts torchrun, and hears when to stop it."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping

from finetune_api.names import PARENT_PID_VARIABLE

TICK_SECONDS = 0.2


class StopRequest:
    """Set by SIGTERM or SIGINT, or, outside a pod, by the death of whoever started the launcher."""

    def __init__(self) -> None:
        self._signalled = False
        self._parent = int(os.environ.get(PARENT_PID_VARIABLE, os.getppid()))
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        self._signalled = True

    def __bool__(self) -> bool:
        return self._signalled or os.getppid() != self._parent


def start_torchrun(module: str, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-m", "finetune_trainer.launcher.torchrun", "--module", module], env=environment
    )


def exit_code(returned: int) -> int:
    return returned if returned >= 0 else 128 - returned
