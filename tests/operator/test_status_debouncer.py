"""Which statuses wait to be stored, and for how long."""

import pytest

from finetune_api.status import Progress
from finetune_operator.controller.deferred_writes import LONGEST_SECONDS, SHORTEST_SECONDS, StatusDebouncer
from finetune_operator.planner.observation import Report
from simulation import Simulation


@pytest.fixture
def sim():
    """Its pods have been created, and the status does not say so yet."""
    created = Simulation()
    created.step()
    return created


def test_news_of_single_nodes_waits_but_no_longer_for_more_of_it(sim):
    drafts = StatusDebouncer()
    assert drafts.defer(sim.job, sim.plan(), now=0) == SHORTEST_SECONDS
    sim.change(0, started=True)
    assert sim.plan().status.ready_nodes == 1
    assert drafts.defer(sim.job, sim.plan(), now=SHORTEST_SECONDS / 2) == SHORTEST_SECONDS / 2
    assert drafts.defer(sim.job, sim.plan(), now=SHORTEST_SECONDS) is None


def report(sim):
    sim.report = Report(sim.pod(0).name, Progress(step=1, total_steps=2, epoch=0.5))


URGENT = {
    "a phase": lambda sim: [sim.change(node, started=True) for node in range(2)],
    "a failure": lambda sim: sim.fail(0, "TrainerError"),
    "an edit": lambda sim: sim.edit(backoffLimit=9),
    "progress": report,
    "an action": lambda sim: setattr(sim, "has_service", False),
}


@pytest.mark.parametrize("case", URGENT)
def test_all_else_is_stored_at_once(sim, case):
    URGENT[case](sim)
    assert StatusDebouncer().defer(sim.job, sim.plan(), now=0) is None


def test_a_pod_that_only_a_draft_has_seen_is_not_created_again(sim):
    drafts = StatusDebouncer()
    drafts.defer(sim.job, sim.plan(), now=0)
    del sim.pods[sim.pod(1).name]
    sim.job = drafts.applied_to(sim.job)
    decided = sim.plan()
    assert (decided.status.cause.reason, list(decided.create)) == ("Disrupted", [])


def test_a_draft_ends_when_another_status_is_stored(sim):
    drafts = StatusDebouncer()
    drafts.defer(sim.job, sim.plan(), now=0)
    sim.run()
    assert drafts.applied_to(sim.job) is sim.job


def test_drafts_wait_longer_when_there_are_many(sim):
    drafts, decided = StatusDebouncer(), sim.plan()

    def named(number):
        return sim.job.model_copy(update={"metadata": sim.job.metadata.model_copy(update={"name": f"job-{number}"})})

    seconds = [drafts.defer(named(number), decided, now=0) for number in range(200)]
    assert seconds == sorted(seconds)
    assert (seconds[0], seconds[-1]) == (SHORTEST_SECONDS, LONGEST_SECONDS)
