"""What the operator holds back when many jobs start at once."""

import asyncio
from functools import partial

from finetune_operator.controller.deferred_writes import DnsRefresher
from finetune_operator.controller.pending_diagnostics import PendingPodDiagnostics
from finetune_operator.kube.client import ApiError, JobKey
from finetune_operator.planner.observation import Observation
from simulation import Simulation


def test_reminders_go_in_turn_once_each_and_not_when_they_are_no_longer_due():
    async def main():
        sender, sent = DnsRefresher(pause=0), asyncio.Queue()

        async def touch(mark):
            sent.put_nowait(mark)
            raise ApiError(503, "which stops no other")

        for mark in ("a1", "b1", "c1", "a2"):
            sender.add(JobKey("team", mark[0]), partial(touch, mark))
        sender.drop(JobKey("team", "b"))
        sending = asyncio.create_task(sender.send())
        assert [await asyncio.wait_for(sent.get(), 30) for _ in range(2)] == ["a2", "c1"]
        sending.cancel()

    asyncio.run(main())


def starting(count):
    sim = Simulation()
    sim.settle()
    names = (sim.job.metadata.model_copy(update={"name": f"job-{number}"}) for number in range(count))
    jobs = (sim.job.model_copy(update={"metadata": metadata}) for metadata in names)
    return [Observation(job, [], [*sim.pods.values()]) for job in jobs], sim.now


def test_the_more_jobs_start_the_less_often_each_is_looked_at():
    (crowd, now), diagnostics = starting(700), PendingPodDiagnostics(cluster=None)
    pauses = [diagnostics.seconds_to_next_check(seen, now) for seen in crowd]
    assert (pauses[0], pauses[199], pauses[-1]) == (5, 20, 60)
    for seen in crowd[1:]:
        assert diagnostics.seconds_to_next_check(Observation(seen.job, []), now) is None
    assert diagnostics.seconds_to_next_check(crowd[0], now) == 5
