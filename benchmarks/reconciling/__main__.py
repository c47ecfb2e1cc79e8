"""Runs each scenario on a new control plane, prints a table, and writes the figures as JSON."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from finetune_api.base import JsonObject

_PEERS_DEFAULT_LIMIT = 20
# The Job controller gets a process of its own. The one node has no kubelet, and must not be taken for dead.
_OTHER_CONTROLLERS = "*,-job-controller,-node-lifecycle-controller"


def _line(what: str, ours: float, unit: str, peer: float | None = None) -> str:
    beside = "" if peer is None else f"{peer:10.2f} {unit:4}{ours / peer:7.2f}"
    return f"{what:66}{ours:10.2f} {unit:4}{beside}".rstrip()


class Rows:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self.figures: dict[str, JsonObject] = {}

    def _measure(self, scenario: str, size: int, who: str = "operator", limit: int = 0) -> JsonObject:
        arguments = [scenario, str(size), who, str(limit)]
        if (name := " ".join(arguments)) not in self.figures:
            cluster = [sys.executable, "-m", "hack.cluster", f"--controllers={_OTHER_CONTROLLERS}"]
            command = [*cluster, sys.executable, "-m", "benchmarks.reconciling.scenarios", *arguments]
            self.figures[name] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        return self.figures[name]

    def _both(self, scenario: str, size: int, limit: int = 0) -> tuple[JsonObject, JsonObject]:
        return self._measure(scenario, size, "operator", limit), self._measure(scenario, size, "peer", limit)

    def _many(self, jobs: int, limit: int) -> Iterator[str]:
        ours, peer = self._both("many", jobs, limit)
        what = f"{jobs} jobs of two nodes" + (f" at {limit} requests a second" if limit else "")
        yield _line(f"{what}: all pods created", ours["created"], "s", peer["created"])
        yield _line(f"{what}: all Complete", ours["complete"], "s", peer["complete"])
        yield _line("  the controller's CPU time", ours["cpu"], "s", peer["cpu"])
        yield _line("  the API server's CPU time", ours["api_server_cpu"], "s", peer["api_server_cpu"])
        yield _line("  the controller's peak memory", ours["memory"], "MiB", peer["memory"])

    def _wide(self, nodes: int, limit: int) -> Iterator[str]:
        ours, peer = self._both("wide", nodes, limit)
        what = f"one job of {nodes} nodes" + (f" at {limit} requests a second" if limit else "")
        for stage in ("created", "restarted"):
            yield _line(f"{what}: {stage}", ours[stage], "s", peer[stage])

    def many(self) -> Iterator[str]:
        yield from self._many(self._options.jobs, 0)

    def wide(self) -> Iterator[str]:
        yield from self._wide(self._options.nodes, 0)
        in_place, peer = self._measure("in_place", self._options.nodes), self._both("wide", self._options.nodes)[1]
        yield _line("  restarted in place, to the one new pod", in_place["restarted"], "s", peer["restarted"])

    def idle(self) -> Iterator[str]:
        ours, peer = self._both("idle", self._options.jobs // 5)
        for figure in ("median", "p99"):
            yield _line(f"apply to pods created, when idle: {figure}", 1000 * ours[figure], "ms", 1000 * peer[figure])

    def running(self) -> Iterator[str]:
        ours = self._measure("running", self._options.jobs)
        yield _line(f"{self._options.jobs} jobs that report progress: the oldest status", ours["oldest"], "s")
        yield _line("  the same before that, while their pods start", ours["oldest_while_starting"], "s")
        yield _line("  the operator's share of a core", ours["cores"], "")
        yield _line("  its peak memory, also across a restart", ours["memory"], "MiB")
        yield _line("  writes once they have settled", ours["writes"], "")
        yield _line("  writes across a restart", ours["writes_across_restart"], "")
        yield _line("  from its start until it follows all jobs again", ours["caught_up"], "s")

    def scaling(self) -> Iterator[str]:
        few, many = (self._measure("many", self._options.jobs // part) for part in (10, 1))
        for figure, what in (("created", "time to all pods"), ("complete", "time to Complete"), ("memory", "memory")):
            yield _line(f"at ten times the jobs: {what}", many[figure] / few[figure], "x")

    def limited(self) -> Iterator[str]:
        """Smaller, since the limit alone then sets the time."""
        yield from self._many(self._options.jobs // 10, self._options.limit)
        yield from self._wide(self._options.nodes // 8, self._options.limit)


ROWS: dict[str, Callable[[Rows], Iterator[str]]] = {
    row.__name__: row for row in (Rows.many, Rows.scaling, Rows.wide, Rows.idle, Rows.running, Rows.limited)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reconciling", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), help="the rows to measure")
    parser.add_argument("--jobs", type=int, default=1000, help="`idle` has a fifth of them, and `limited` a tenth")
    parser.add_argument("--nodes", type=int, default=512, help="of the one wide job; `limited` has an eighth")
    parser.add_argument("--limit", type=int, default=_PEERS_DEFAULT_LIMIT, help="requests a second in `limited`")
    parser.add_argument("--json", type=Path, default=Path(".work/bench-operator.json"), help="where all figures go")
    options = parser.parse_args()
    if options.jobs < 10 or options.nodes < 8 or options.limit < 1:
        parser.error("it needs at least 10 jobs, 8 nodes and a limit of 1")
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t: ")
    print(f"{f'{len(os.sched_getaffinity(0))} cores of {cpu}':66}{'operator':>10}{'Job controller':>19}{'ratio':>8}")
    rows = Rows(options)
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        for line in ROWS[name](rows):
            print(line, flush=True)
        options.json.write_text(json.dumps(rows.figures, indent=2))


if __name__ == "__main__":
    main()
