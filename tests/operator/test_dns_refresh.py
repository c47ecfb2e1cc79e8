"""When the operator touches a Service, so that Kubernetes publishes the pods' DNS names."""

from finetune_api.status import Progress
from finetune_operator.planner.deadlines import dns_refreshes_due
from simulation import Simulation


def refreshes(sim, **changes):
    return dns_refreshes_due(sim.job.spec, sim.status.replace(**changes), sim.now)


def test_refreshes_come_while_running_nodes_may_still_join():
    sim = Simulation(startupDeadlineSeconds=20).run()
    counts = []
    for _ in range(4):
        counts.append(refreshes(sim))
        sim.wait(15)
    assert counts == [0, 1, 2, None]


def test_a_job_that_trains_or_has_no_nodes_gets_none():
    sim = Simulation()
    sim.settle()
    assert refreshes(sim) is None
    sim.run().wait(15)
    assert (refreshes(sim), refreshes(sim, progress=Progress(step=1, total_steps=2, epoch=0))) == (1, None)
