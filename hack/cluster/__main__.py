"""Runs a command beside a throwaway cluster, and removes the cluster when the command ends.

The command gets an administrator's KUBECONFIG, and FINETUNE_TEST_CLUSTER names the cluster's folder.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hack.cluster import cgroups, control_plane, network, nodes, sandbox, storage


def _outside(node_count: int) -> int:
    if sys.platform != "linux":
        sys.exit("The test cluster needs Linux. `make test` runs without it.")
    if node_count and os.geteuid():
        sys.exit("A test cluster with nodes needs root.")
    for place in (Path.cwd(), Path(tempfile.gettempdir())) if node_count else ():
        if hidden := next(filter(place.resolve().is_relative_to, ("/run", "/var/lib", "/var/log")), None):
            sys.exit(f"Each node has a {hidden} of its own, so it could not see {place}. Use another folder.")
    this_command = [sys.executable, "-m", "hack.cluster", *sys.argv[1:]]
    if node_count:
        cgroups.claim(this_command)
    with (
        tempfile.TemporaryDirectory(prefix="finetune-cluster-") as scratch,
        cgroups.nested(Path(scratch)) if node_count else contextlib.nullcontext(),
    ):
        return sandbox.run(this_command, Path(scratch))


def _inside(node_count: int, images: Path | None, controllers: str, command: list[str]) -> int:
    folder = sandbox.set_up()
    os.environ.setdefault("GOGC", "300")  # Kubernetes' programs then collect garbage a third as often
    if node_count:
        network.create_bridge()
    kubeconfig = control_plane.start(folder, network.CONTROL_PLANE if node_count else network.LOOPBACK, controllers)
    if node_count and images:
        network.start_dns(folder)
        storage.create_volumes(folder)
        nodes.create(folder, node_count, sorted(images.resolve().glob("*.tar")))
    environment = os.environ | {"KUBECONFIG": str(kubeconfig), "KUBECACHEDIR": str(folder / "kubectl-cache")}
    return sandbox.reap_until(subprocess.Popen(command, env=environment).pid)


parser = argparse.ArgumentParser(prog="python -m hack.cluster", description=__doc__)
parser.add_argument("--nodes", type=int, default=0, choices=range(10), help="without it, a control plane alone")
parser.add_argument("--images", type=Path, help="the folder that hack/build-images.sh filled; nodes need it")
parser.add_argument("--controllers", default="*", help="as for kube-controller-manager")
parser.add_argument("command", nargs=argparse.PARSER)
options = parser.parse_args()
if options.nodes and not (options.images and (options.images / "pause.tar").is_file()):
    parser.error("--nodes needs --images, with the folder that `make images` fills")
if sandbox.is_inside():
    sys.exit(_inside(options.nodes, options.images, options.controllers, options.command))
sys.exit(_outside(options.nodes))
