"""Jobs that are interrupted while they train."""

import itertools
import re

import argocd
import injected_faults
from finetune_client import Client
from jobs import reviews
from kube import kubeconfig
from waiting import eventually


def step_saved(follower):
    """The last one that the log shows before the ranks stop."""
    lines = itertools.takewhile(lambda line: "saved and stopped" not in line, follower.stdout)
    return max(map(int, re.findall(r"step (\d+)/", "".join(lines))))


def health(bench):
    return argocd.health(bench.get("ftj", "job"))


def test_an_eviction_a_suspend_and_a_resize_lose_no_finished_step(bench):
    bench.apply(bench.job(reviews(64), training={"maxSteps": 1_000_000, "logEverySteps": 1}, nodes=2, backoffLimit=0))

    def suspend_and_resume_smaller(_):
        bench.patch("ftj", "job", {"spec": {"suspend": True}})
        bench.kubectl("wait", "--for=condition=Suspended", "ftj/job")
        bench.await_described("The job holds no nodes")
        assert health(bench).status == "Suspended"
        eventually(lambda: not bench.nodes())
        bench.patch("ftj", "job", {"spec": {"suspend": None, "nodes": 1}})

    for attempt, interrupt in enumerate([lambda pods: bench.evict(pods[1]), suspend_and_resume_smaller], 1):
        bench.await_training(attempt)
        pods = bench.nodes()
        with bench.start("logs", "--follow", "--tail=1", pods[0]["metadata"]["name"]) as follower:
            follower.stdout.readline()
            interrupt(pods)
            finished = step_saved(follower)
            follower.kill()
        assert bench.await_training(attempt + 1)["attempts"][-1]["resumedFromStep"] == finished
        assert (bench.nodes()[0]["metadata"]["uid"] == pods[0]["metadata"]["uid"]) == (attempt == 1)
    assert (bench.status()["failures"], len(bench.pods(3)), bench.status()["lostSeconds"] > 0) == (0, 1, True)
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


def test_an_elastic_job_starts_small_grows_and_outlives_node_0(bench):
    """A quota decides how many pods there can be."""

    def allow_pods(count):
        quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "pods"}}
        bench.apply(quota | {"spec": {"hard": {"pods": count + 1}}})  # the pod with the files counts too
        eventually(lambda: bench.get("quota", "pods").get("status", {}).get("hard") == {"pods": str(count + 1)})

    def sizes(status):
        return [(attempt["nodes"], attempt.get("reason")) for attempt in status["attempts"]]

    allow_pods(1)
    try:
        bench.apply(bench.job(reviews(64), training={"maxSteps": 1_000_000}, nodes=2, minNodes=1, backoffLimit=0))
        assert sizes(bench.await_training(1)) == [(1, None)]
        assert health(bench).status == "Progressing"
        allow_pods(2)
        assert sizes(bench.await_training(2)) == [(1, "NodesJoined"), (2, None)]
        first, second = bench.nodes()
        allow_pods(1)
        bench.evict(first)
        status = bench.await_training(3)
    finally:
        bench.kubectl("delete", "quota", "pods")
    assert (sizes(status)[1:], status["failures"]) == ([(2, "Disrupted"), (1, None)], 0)
    assert [(node["name"], node["pod"]) for node in status["nodes"]] == [("node-0", second["metadata"]["name"])]
    lines = Client(namespace=bench.name, kubeconfig=kubeconfig()).get_job_logs("job", "node-0")
    resumed = f"rank 0: Resuming from step {status['attempts'][-1]['resumedFromStep']},"
    assert any(line.startswith("[node-0]") and resumed in line for line in lines)
