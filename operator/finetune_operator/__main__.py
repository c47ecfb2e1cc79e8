"""Starts the operator."""

import argparse
import asyncio
import contextlib
import gc
import logging
import resource
import sys
from pathlib import Path

from kubernetes.aio.config import ConfigException

from finetune_api import names
from finetune_operator.controller.cache import Cache
from finetune_operator.controller.cluster import Cluster
from finetune_operator.controller.config import Config, load_config, write_runtimes
from finetune_operator.controller.deferred_writes import EventPoster
from finetune_operator.controller.launchers import LauncherConnections
from finetune_operator.controller.metrics import serve
from finetune_operator.controller.progress import ProgressPoller
from finetune_operator.controller.reconciler import Reconciler
from finetune_operator.kube import logs
from finetune_operator.kube.client import Api, ApiError, JobKey
from finetune_operator.kube.informer import WatchHealth, watch
from finetune_operator.kube.leader_election import LeaderElection
from finetune_operator.kube.work_queue import QUEUE_DEPTH, WorkQueue

log = logging.getLogger("finetune_operator")

_WORKERS = 32
_STANDBY_RELIST_SECONDS = 600  # only so that its cache lets go of what was deleted


async def _prepare(api: Api, config: Config) -> None:
    """Waits for the CRDs, which kopf looks up only once, and writes the runtimes."""
    while True:
        try:
            served = (await api.request("GET", f"/apis/{names.API_VERSION}"))["resources"]
            if names.JOB_PLURAL in (resource["name"] for resource in served):
                return await write_runtimes(api, config)
            log.warning("Waiting for the CRD of %s", names.JOB_PLURAL)
        except ApiError as error:
            log.warning("Waiting for the CRDs, and to write the runtimes: %s", error)
        await asyncio.sleep(2)


async def _lead(
    election: LeaderElection, cache: Cache, queue: WorkQueue[JobKey], reconciler: Reconciler, relist_seconds: float
) -> None:
    """Every replica watches, so the next leader's queue is ready. Only the leader works on it."""

    async def work() -> None:
        cache.invalidate_all()
        await cache.relist()
        async with asyncio.TaskGroup() as workers:
            for _ in range(_WORKERS):
                workers.create_task(queue.work(reconciler.reconcile))
            workers.create_task(reconciler.dns_refresher.send())
            while True:
                await asyncio.sleep(relist_seconds)
                await cache.relist()

    while True:
        try:
            async with asyncio.timeout(_STANDBY_RELIST_SECONDS):
                await election.wait()
        except TimeoutError:
            await cache.relist()
            continue
        try:
            async with asyncio.TaskGroup() as group:
                working = group.create_task(work())
                await election.wait_for_loss()
                working.cancel()
        finally:
            for key in reconciler.forget_all():
                queue.add(key)


async def _run(config: Config, port: int) -> None:
    # The Lease and the check of the watches share no limit and no connection with the jobs, whose backlog would
    # otherwise cost the lead.
    async with (
        contextlib.aclosing(await Api.connect()) as api,
        contextlib.aclosing(await Api.connect(config.api_requests_per_second)) as for_jobs,
    ):
        await _prepare(api, config)
        queue: WorkQueue[JobKey] = WorkQueue()
        QUEUE_DEPTH.set_function(lambda: len(queue))
        cache, events = Cache(for_jobs, config.namespaces, queue), EventPoster(for_jobs)
        poller = ProgressPoller(interval=config.progress_interval_seconds, notify=queue.add)
        launchers = LauncherConnections(queue.add)
        reconciler = Reconciler(
            Cluster(for_jobs), cache, events, poller, launchers, config.allow, config.job_network_policy
        )
        election, health = (
            LeaderElection(api, config.lease.namespace, config.lease.name),
            WatchHealth(config.namespaces),
        )

        async with serve(port, health.dead_watches), asyncio.TaskGroup() as group:
            loops = [_lead(election, cache, queue, reconciler, config.relist_seconds), events.post()]
            loops += [health.check(api, config.watch_check_seconds), election.campaign()]
            tasks = list(map(group.create_task, loops))

            def stop() -> None:
                for task in tasks:
                    if not task.cancelling():  # a second cancellation would interrupt the release of the Lease
                        task.cancel()

            await watch(config.namespaces, cache.update, stop, health)
            stop()  # kopf does not call it if the signal comes while it starts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m finetune_operator", description="Runs FineTuneJobs.")
    parser.add_argument("--config", type=Path, required=True, help="the file that the chart writes")
    parser.add_argument("--port", type=int, default=8080, help="for /metrics and /healthz")
    parser.add_argument("--log-format", choices=logs.FORMATS, default="text", help="json gives one object a line")
    arguments = parser.parse_args()
    logs.start_logging(arguments.log_format)
    # The API server stores JSON that is nested 10,000 deep, and one such object would end a watch for everyone.
    sys.setrecursionlimit(12_000)
    # The cache lives long and has no cycles, and Python would search it again after every few parsed objects.
    gc.freeze()
    gc.set_threshold(20_000)
    # It has a connection to each running pod, and containerd gives a container a soft limit of 1,024 files.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        config = load_config(arguments.config)
    except (OSError, ValueError) as error:
        log.critical("%s: %s", arguments.config, error)
        sys.exit(1)
    try:
        asyncio.run(_run(config, arguments.port))
    except ConfigException as error:
        log.critical("There is no cluster to connect to: %s", error)
        sys.exit(1)


if __name__ == "__main__":
    main()
