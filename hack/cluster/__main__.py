"""Runs a command beside a throwaway control plane, and removes the control plane when the command ends.

The command gets an administrator's KUBECONFIG, and FINETUNE_TEST_CLUSTER names the cluster's folder.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hack.cluster import control_plane, sandbox


def main(command: list[str]) -> int:
    if not command:
        sys.exit(f"usage: python -m hack.cluster COMMAND...\n\n{__doc__}")
    if not sandbox.is_inside():
        with tempfile.TemporaryDirectory(prefix="finetune-cluster-") as scratch:
            return sandbox.run([sys.executable, "-m", "hack.cluster", *command], Path(scratch))
    folder = sandbox.set_up()
    kubeconfig = control_plane.start(folder)
    environment = os.environ | {"KUBECONFIG": str(kubeconfig), "KUBECACHEDIR": str(folder / "kubectl-cache")}
    return subprocess.run(command, env=environment, check=False).returncode


sys.exit(main(sys.argv[1:]))
