"""What is measured. Each scenario has a new cluster, and one controller."""

import asyncio
import contextlib
import json
import math
import os
import signal
import statistics
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

from benchmarks.reconciling.controllers import CONTROLLERS, Controller, Operator, cpu_seconds
from benchmarks.reconciling.pods import Pods, Trainers
from benchmarks.reconciling.server import CORE, Server, for_each, until
from finetune_api.base import JsonObject
from finetune_operator.controller.deferred_writes import LONGEST_SECONDS
from hack.cluster.sandbox import FOLDER_VARIABLE

_WATCHED_SECONDS = 60  # four polls of each job, and all that the operator does once a minute
_DRAIN_SECONDS = 300
_QUIET_SECONDS = 16
_OF_JOBS = ("finetunejobs", "jobs", "pods", "services", "events", "persistentvolumeclaims")


class Bench:
    def __init__(self, server: Server, controller: Controller) -> None:
        self.server, self.controller = server, controller
        self.pods, self.trainers = Pods(server), Trainers()
        self.holds: dict[str, set[str]] = {"Complete": set(), "Suspended": set()}
        """The jobs that have each condition."""
        self.steps: dict[str, int] = {}
        self.oldest_step_age = 0

    def note_job(self, change: str, job: JsonObject) -> None:
        name, status = job["metadata"]["name"], job.get("status", {})
        for condition in status.get("conditions", []):
            if (holders := self.holds.get(condition["type"])) is not None:
                holders.discard(name)
                if condition["status"] == "True" and change != "DELETED":
                    holders.add(name)
        if "progress" in status:
            step = status["progress"]["step"]
            self.oldest_step_age = max(self.oldest_step_age, self.trainers.step() - self.steps.get(name, step))
            self.steps[name] = step

    async def create(self, jobs: list[str], nodes: int) -> float:
        """Returns the seconds from the first apply to the last pod."""
        began, wanted = time.monotonic(), len(self.pods.created) + len(jobs) * nodes
        await for_each(jobs, lambda name: self.controller.apply(name, nodes))
        await until(lambda: len(self.pods.created) >= wanted)
        return self.pods.created[wanted - 1] - began

    async def warm_up(self) -> None:
        """The API server holds back the first object of a new CRD, and a controller first fills its caches."""
        await self.server.send("POST", "/api/v1/nodes", {"metadata": {"name": "node"}})
        claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}, "volumeName": "data"}
        await self.server.send("POST", f"{CORE}/persistentvolumeclaims", {"metadata": {"name": "data"}, "spec": claim})
        await self.create(["warm-up"], 2)
        await self.controller.suspend("warm-up")
        await until(lambda: not self.pods.present and self.holds["Suspended"])
        await self.server.send("DELETE", f"{self.controller.jobs_path}/warm-up", {"propagationPolicy": "Background"})
        await until(lambda: not self.holds["Suspended"])
        self.pods.created.clear()

    async def count_requests(self) -> Counter[str]:
        counts = await self.server.count_requests()
        return Counter({kind: n for kind, n in counts.items() if kind.split()[1].partition("/")[0] in _OF_JOBS})

    async def count_writes(self) -> int:
        counts = await self.count_requests()
        return sum(count for kind, count in counts.items() if not kind.startswith(("GET", "LIST", "WATCH")))


def _names(count: int) -> list[str]:
    return [f"job-{number}" for number in range(count)]


async def many(bench: Bench, jobs: int) -> JsonObject:
    began = time.monotonic()
    created = await bench.create(_names(jobs), 2)
    await for_each(bench.pods.present, bench.pods.start)
    await for_each(bench.pods.present, bench.pods.succeed)
    await until(lambda: len(bench.holds["Complete"]) == jobs)
    if len(bench.pods.created) != 2 * jobs:
        raise RuntimeError(f"{jobs} jobs of two nodes had {len(bench.pods.created)} pods.")
    return {"created": created, "complete": time.monotonic() - began}


async def wide(bench: Bench, nodes: int) -> JsonObject:
    if isinstance(bench.controller, Operator):
        bench.controller.spec = {"restartStrategy": "Recreate"}  # as the peer does
    return await _restarted(bench, nodes, replaced=nodes)


async def in_place(bench: Bench, nodes: int) -> JsonObject:
    return await _restarted(bench, nodes, replaced=1)


async def _restarted(bench: Bench, nodes: int, replaced: int) -> JsonObject:
    created = await bench.create(["job"], nodes)
    await for_each(bench.pods.present, bench.pods.start)
    await asyncio.sleep(2)  # both put off a status for a second
    began = time.monotonic()
    await bench.controller.restart("job", bench.pods)
    await until(lambda: len(bench.pods.created) >= nodes + replaced)
    return {"created": created, "restarted": bench.pods.created[nodes + replaced - 1] - began}


async def idle(bench: Bench, jobs: int) -> JsonObject:
    seconds = []
    for name in _names(jobs):
        await asyncio.sleep(0.05)
        seconds.append(await bench.create([name], 2))
    return {"median": statistics.median(seconds), "p99": sorted(seconds)[math.ceil(0.99 * jobs) - 1]}


async def running(bench: Bench, jobs: int) -> JsonObject:
    """The jobs report progress. Then a tenth completes, a tenth is suspended, and the others stay at one step."""
    operator = bench.controller
    assert isinstance(operator, Operator), "a Job has no progress"
    bench.trainers.are_training = True
    await bench.create(_names(jobs), 2)
    await for_each(bench.pods.present, bench.pods.start)
    await until(lambda: len(bench.steps) == jobs)
    spent, while_starting, bench.oldest_step_age = operator.cpu_seconds(), bench.oldest_step_age / 1000, 0
    await asyncio.sleep(_WATCHED_SECONDS)
    cores = (operator.cpu_seconds() - spent) / _WATCHED_SECONDS
    oldest = max(bench.oldest_step_age, bench.trainers.step() - min(bench.steps.values())) / 1000

    last_step = bench.trainers.last_step = bench.trainers.step()
    ending, pausing = (set(_names(jobs)[part::10]) for part in range(2))
    staying = set(_names(jobs)) - ending - pausing
    await for_each((pod for pod, job in bench.pods.present.items() if job in ending), bench.pods.succeed)
    await for_each(pausing, operator.suspend)
    await until(lambda: bench.holds == {"Complete": ending, "Suspended": pausing})
    await until(lambda: all(bench.steps[name] == last_step for name in staying), pause=0.1)
    writes = await _writes_once_drained(bench, operator)
    await asyncio.sleep(_QUIET_SECONDS)
    settled, memory = await bench.count_writes(), operator.peak_mebibytes()

    operator.stop()
    bench.trainers.polls.clear()
    began = time.monotonic()
    await asyncio.to_thread(operator.start)
    await until(lambda: len(bench.trainers.polls) == len(staying) and operator.metric("jobs") == jobs, pause=0.2)
    caught_up = time.monotonic() - began
    await asyncio.sleep(_QUIET_SECONDS)
    return {
        "oldest": oldest,
        "oldest_while_starting": while_starting,
        "cores": cores,
        "writes": settled - writes,
        "writes_across_restart": await bench.count_writes() - settled,
        "caught_up": caught_up,
        "memory": max(memory, operator.peak_mebibytes()),
    }


async def _writes_once_drained(bench: Bench, operator: Operator) -> int:
    """Deletions, debounced statuses and Events may still be under way. An operator that never rests times out."""
    async with asyncio.timeout(_DRAIN_SECONDS):
        while True:
            writes = await bench.count_writes()
            await asyncio.sleep(LONGEST_SECONDS + 1)
            if writes == await bench.count_writes() and not operator.metric("queue_depth"):
                return writes


SCENARIOS: dict[str, Callable[[Bench, int], Awaitable[JsonObject]]] = {
    scenario.__name__: scenario for scenario in (many, wide, in_place, idle, running)
}


async def measure(scenario: str, size: int, who: str, limit: int) -> JsonObject:
    folder = Path(os.environ[FOLDER_VARIABLE])
    api_server, scheduler = (int((folder / f"kube-{name}.pid").read_text()) for name in ("apiserver", "scheduler"))
    os.kill(scheduler, signal.SIGKILL)  # the benchmark binds the pods
    async with contextlib.aclosing(Server(folder)) as server, asyncio.TaskGroup() as group:
        controller = CONTROLLERS[who](folder, server, limit)
        controller.start()
        bench = Bench(server, controller)
        chores = bench.pods.follow(), bench.trainers.serve(), server.watch(controller.jobs_path, bench.note_job)
        tasks = [group.create_task(chore) for chore in chores]
        await bench.warm_up()
        requests, own, servers = await bench.count_requests(), controller.cpu_seconds(), cpu_seconds(api_server)
        figures = await SCENARIOS[scenario](bench, size)
        costs = {
            "memory": controller.peak_mebibytes(),
            "cpu": controller.cpu_seconds() - own,
            "api_server_cpu": cpu_seconds(api_server) - servers,
            "requests": await bench.count_requests() - requests,
        }
        for task in tasks:
            task.cancel()
    return costs | figures


if __name__ == "__main__":
    scenario, size, who, limit = sys.argv[1:]
    print(json.dumps(asyncio.run(measure(scenario, int(size), who, int(limit)))))
