"""Jobs that are interrupted while they train."""

import re

import argocd
import injected_faults
from jobs import reviews
from waiting import eventually


def last_step_logged(follower):
    return max(map(int, re.findall(r"step (\d+)/", follower.stdout.read())))


def health(bench):
    return argocd.health(bench.get("ftj", "job"))


def test_an_eviction_a_suspend_and_a_resize_lose_no_finished_step(bench):
    bench.apply(bench.job(reviews(64), training={"maxSteps": 1_000_000, "logEverySteps": 1}, nodes=2, backoffLimit=0))

    def suspend_and_resume_smaller(_):
        bench.patch("ftj", "job", {"spec": {"suspend": True}})
        bench.kubectl("wait", "--for=condition=Suspended", "ftj/job")
        bench.await_described("The job holds no nodes")
        assert health(bench).status == "Suspended"
        eventually(lambda: not bench.pods(2))
        bench.patch("ftj", "job", {"spec": {"suspend": None, "nodes": 1}})

    for attempt, interrupt in enumerate([lambda pods: bench.evict(pods[1]), suspend_and_resume_smaller], 1):
        bench.await_training(attempt)
        pods = bench.pods(attempt)
        with bench.start("logs", "--follow", pods[0]["metadata"]["name"]) as follower:
            follower.stdout.readline()
            interrupt(pods)
            finished = last_step_logged(follower)
        assert bench.await_training(attempt + 1)["attempts"][-1]["resumedFromStep"] == finished
    assert (bench.status()["failures"], len(bench.pods(3))) == (0, 1)
    shown = r"Step \d+ of 1000000, about .+ left, after 2 restarts\."
    eventually(lambda: re.fullmatch(shown, health(bench).message))
    bench.await_described("The pod of node-1 was evicted or preempted: Eviction API")

    bench.patch("ftj", "job", {"spec": {"activeDeadlineSeconds": 1}})
    bench.await_described("DeadlineExceeded", "has run for its activeDeadlineSeconds of 1")
    eventually(lambda: (progress := bench.status()["progress"])["checkpointStep"] == progress["step"] > finished)


def test_the_rank_that_raised_is_quoted_and_a_new_run_id_resumes(bench):
    job = bench.job(reviews(64), training={"maxSteps": 5}, nodes=2, backoffLimit=0)
    bench.run("tee", "/data/test/sitecustomize.py", send=injected_faults.in_third_step(1, "raise KeyError('eval_f1')"))
    bench.apply(job | {"spec": job["spec"] | {"env": [{"name": "PYTHONPATH", "value": "/data/test"}]}})
    bench.await_described("BackoffLimitExceeded", "On node-1, rank 1 raised KeyError: 'eval_f1'.")
    assert "Traceback" in bench.log(bench.pods(1)[1])
    shown = health(bench)
    assert (shown.status, "KeyError: 'eval_f1'" in shown.message) == ("Degraded", True)

    bench.apply(job | {"spec": job["spec"] | {"runId": "mended", "nodes": 1}})
    status = eventually(lambda: (status := bench.status())["phase"] == "Complete" and status, 200)
    assert status["attempts"][-1]["resumedFromStep"] == 2
    assert health(bench) == ("Healthy", "The model is in /data/test/out/model.")
