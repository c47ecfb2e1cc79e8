"""Jobs that cannot start. Each test reads `kubectl describe`, as a user would."""

from jobs import DATA_VOLUME, pod_spec, reviews
from waiting import eventually

ONE_FOR_EACH_MACHINE = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"finetune.dev/job": "job"}}}
        ]
    }
}


def claim(name, mode):
    spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}


def test_each_obstacle_is_named_in_turn_and_the_job_runs_once_all_are_mended(bench):
    volumes = [DATA_VOLUME, {"name": "late", "claimName": "late", "mountPath": "/late"}]
    template = pod_spec(
        volumes=[{"name": "keys", "secret": {"secretName": "keys"}}],
        containers=[{"name": "trainer", "volumeMounts": [{"name": "keys", "mountPath": "/keys"}]}],
    )
    wrong = {"runtime": "torch-tpu", "image": "localhost:1/absent:1", "resources": {"requests": {"memory": "900Ti"}}}
    bench.apply(bench.job(reviews(8), training={"maxSteps": 1}, volumes=volumes, podTemplate=template, **wrong))

    bench.await_described("there is no FineTuneRuntime torch-tpu")
    bench.patch("ftj", "job", {"spec": {"runtime": None}})
    bench.await_described('persistentvolumeclaim "late" not found', "The job starts once that exists")
    bench.apply(claim("late", "ReadWriteMany"))
    bench.await_described("Insufficient memory", "lower spec.resources")
    bench.patch("ftj", "job", {"spec": {"resources": None}})
    bench.await_described('secret "keys" not found')
    bench.kubectl("create", "secret", "generic", "keys")
    bench.await_described("localhost:1/absent:1", "Check the image's name")
    bench.patch("ftj", "job", {"spec": {"image": None}})
    status = bench.await_end()
    assert (status["phase"], status["failures"]) == ("Complete", 0)


def test_a_job_that_fits_in_part_names_its_claim_and_lets_go_of_its_nodes(bench):
    bench.apply(claim("single", "ReadWriteOnce"))
    spec = {"startupDeadlineSeconds": 12, "backoffLimit": 0, "resources": {}}
    volumes = [DATA_VOLUME, {"name": "single", "claimName": "single", "mountPath": "/single"}]
    nodes = len(bench.get("nodes")["items"]) + 1
    bench.apply(
        bench.job(reviews(8), nodes=nodes, volumes=volumes, podTemplate=pod_spec(affinity=ONE_FOR_EACH_MACHINE), **spec)
    )

    bench.await_described("The PVC single is ReadWriteOnce")
    bench.await_described("Deleting all pods", "The next attempt waits 35 s")
    eventually(lambda: not bench.pods(1))
    assert (bench.status()["phase"], bench.status()["failures"]) == ("Restarting", 0)
