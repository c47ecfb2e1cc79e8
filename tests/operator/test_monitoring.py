"""The operator's metrics and its JSON log, and what a trainer's JSON log does to a failure's message."""

import asyncio
import itertools
import json
import logging

import pytest
from prometheus_client import REGISTRY

from finetune_api.status import JobStatus
from finetune_operator.controller import metrics
from finetune_operator.kube import client, logs
from finetune_operator.kube.client import JobKey
from finetune_operator.kube.work_queue import WorkQueue
from simulation import Simulation

KEY = JobKey("team", "job")


def samples():
    return {
        (sample.name.removeprefix("finetune_operator_"), *sample.labels.values()): sample.value
        for family in REGISTRY.collect()
        for sample in family.samples
        if sample.name.startswith("finetune_operator_") and not sample.name.endswith("_created")
        if "job_namespace" not in sample.labels
    }


@pytest.fixture
def risen():
    before = samples()
    yield lambda: {key: value - before[key] for key, value in samples().items() if value != before[key]}
    metrics.forget_job(KEY)
    assert samples().keys() == before.keys(), "a series was added"


class Counted(Simulation):
    def step(self, **options):
        before = self.status or JobStatus()
        decided = super().step(**options)
        metrics.count_job(KEY, before, decided.status)
        return decided


def test_a_job_is_in_one_phase_and_each_restart_and_ending_counts_once(risen):
    sim = Counted(backoffLimit=1).run()
    assert risen() == {("jobs", "Running"): 1}
    for reason in ("TrainerError", "Stalled"):
        sim.run().fail(0, reason)
        sim.settle()
    sim.step()
    counters = {("restarts_total", "TrainerError"): 1, ("finished_jobs_total", "BackoffLimitExceeded"): 1}
    assert risen() == counters | {("jobs", "Failed"): 1}
    metrics.forget_job(KEY)
    assert risen() == counters


def test_usage_is_counted_while_pods_have_nodes_and_a_failed_job_is_named(monkeypatch):
    sim, key = Simulation(resources={"limits": {"nvidia.com/gpu": 4}}, backoffLimit=0).run(), JobKey("usage", "job")
    for clock in ("time", "monotonic"):
        monkeypatch.setattr(metrics.time, clock, lambda: sim.now.timestamp())

    def scraped_after(seconds):
        metrics.count_devices(key, sim.status, list(sim.pods.values()))
        metrics.count_job(key, sim.status, sim.status)
        sim.wait(seconds)
        return metrics.exposition().decode()

    usage = 'device_seconds_total{job_namespace="usage",resource="nvidia.com/gpu"}'
    assert f"{usage} 80.0" in scraped_after(10)
    sim.fail(0, "InvalidInput")
    sim.step()
    assert f"{usage} 100.0" in scraped_after(5), "the other node still holds its four"
    metrics.forget_job(key)
    failure = 'failure_timestamp_seconds{finetune_job="job",job_namespace="usage",reason="InvalidInput"}'
    assert failure in metrics.exposition().decode()
    sim.wait(3600)
    assert [text in metrics.exposition().decode() for text in (failure, f"{usage} 100.0")] == [False, True]


def test_a_job_waits_only_until_the_cause_is_mended(risen):
    sim = Counted(runtimes=[])
    sim.step()
    assert risen() == {("jobs", "Pending"): 1, ("waiting_jobs", "RuntimeUnusable"): 1}
    sim.runtimes = Simulation().runtimes
    sim.run()
    assert risen() == {("jobs", "Running"): 1}


def test_no_answer_of_the_server_adds_a_series(risen):
    for status in (None, 503, 418, 599):
        client.count_api_error(status)
    assert risen() == {("api_errors_total", code): count for code, count in {"none": 1, "503": 1, "other": 2}.items()}


def test_a_reconcile_that_fails_is_counted_and_logged_with_its_job(risen, caplog):
    caplog.handler.setFormatter(logs.JsonFormatter())

    async def fail_once():
        queue, outcomes, is_done = WorkQueue(), [KeyError("x")], asyncio.Event()

        async def handle(_):
            if outcomes:
                raise outcomes.pop()
            is_done.set()

        queue.add(JobKey("team", "squad"))
        worker = asyncio.create_task(queue.work(handle))
        await is_done.wait()
        worker.cancel()

    asyncio.run(fail_once())
    logging.getLogger("other").info("about\nno job")
    failure, other = map(json.loads, caplog.text.splitlines())
    counts = {key: rise for key, rise in risen().items() if not key[0].endswith(("_bucket", "_sum"))}
    assert counts == {("reconcile_errors_total",): 1, ("reconcile_seconds_count",): 2}
    assert failure.items() >= {"level": "warning", "namespace": "team", "job": "squad"}.items()
    assert failure["exception"].endswith("KeyError: 'x'")
    assert other.keys() == {"time", "level", "logger", "message"}


def test_the_last_line_of_a_launcher_that_was_killed_is_quoted_as_text():
    sim = Simulation().run()
    origin = {"time": "2026-01-01T10:20:30.400+00:00", "level": "info", "job": "job", "attempt": 1, "node": 0}
    line = json.dumps(origin | {"logger": "rank 0", "message": "step 1/4"})
    sim.end(0, 137, f"{line}\n")
    sim.wait(10)
    sim.step()
    assert sim.status.cause.message == "node-0 exited with code 137: 10:20:30 rank 0: step 1/4"


def test_lost_seconds_are_counted_once_and_not_again_for_a_new_run():
    key = JobKey("lost", "job")
    first, second = (JobStatus(start_time=f"2026-01-0{day}T00:00:00Z") for day in (1, 2))
    statuses = [first, *(first.replace(lost_seconds=n) for n in (2, 2, 9)), second, second.replace(lost_seconds=4)]
    for before, after in itertools.pairwise(statuses):
        metrics.count_job(key, before, after)
    metrics.forget_job(key)
    assert REGISTRY.get_sample_value("finetune_operator_lost_seconds_total", {"job_namespace": "lost"}) == 13
