"""The commands, as far as they go without training."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from finetune_api.kubectl_yaml import parse_documents
from finetune_client.backends.local.placement import adapt
from finetune_client.backends.local.runner import Placement, process_environment
from finetune_client.cli import main
from finetune_client.job_input import read_job_file
from jobs import DATA_VOLUME, document, pod_spec, runtime, script
from simulation import Simulation


@pytest.fixture
def write(tmp_path):
    def write(*documents):
        path = tmp_path / "job.yaml"
        path.write_text("\n---\n".join(map(json.dumps, documents)))
        return path

    return write


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("command", [["run"], ["run", "--json"], ["render"]])
def test_a_wrong_file_exits_with_2_and_names_the_field(write, command):
    result = invoke(*command, write(document(node=2)))
    assert (result.exit_code, result.stdout) == (2, "")
    assert "spec.node: unknown field; did you mean nodes?" in result.stderr


@pytest.mark.parametrize(
    ("documents", "options", "words"),
    [
        ([], [], "but holds none"),
        ([{"kind": "Job"}], [], "but holds Job"),
        ([document(), document()], [], "needs one object"),
        ([document()], ["--volume", "data"], "NAME=DIR"),
        ([document()], ["--volume", "data=/no/such/folder"], "is not a folder"),
        ([document(volumes=[DATA_VOLUME])], ["--volume", "dta=."], "no such volume (it has data)"),
        ([document(nodes=65)], [], "runs 64 at most"),
        ([document(resources={"limits": {"amd.com/gpu": 1}})], [], "amd.com/gpu"),
    ],
)
def test_run_refuses_what_cannot_start(write, documents, options, words):
    result = invoke("run", write(*documents), *options)
    assert result.exit_code == 2
    assert words in result.stderr


def test_render_warns_of_a_recipe_whose_model_would_be_lost(write):
    assert "would refuse this. spec.output is not set" in invoke("render", write(document(discardOutput=False))).stderr


def test_render_prints_the_objects_and_keeps_text_as_text(write):
    texts = ["2e-5", "y", "no", "007", "", "a: b\n 語 #", "1_0", "null"]
    env = [{"name": f"V{number}", "value": text} for number, text in enumerate(texts)]
    result = invoke(
        "render", write({"kind": "PersistentVolumeClaim"}, document(nodes=2, env=env, volumes=[DATA_VOLUME]))
    )
    service, *pods = parse_documents(result.stdout.encode())
    assert (service["kind"], [pod["kind"] for pod in pods], result.stderr) == ("Service", ["Pod", "Pod"], "")
    assert pods[1]["spec"]["containers"][0]["env"][-len(env) :] == env


def test_render_uses_a_runtime_in_the_file_and_warns_of_the_limits(write):
    job = document(runtime="custom", podTemplate=pod_spec(hostIPC=True))
    result = invoke("render", write(runtime(default=False).as_written(), job))
    assert (result.exit_code, "image: custom:1" in result.stdout) == (0, True)
    assert "would refuse this. The job may not ask for hostIPC" in result.stderr


@pytest.mark.parametrize("as_list", [False, True])
def test_a_runtime_file_replaces_the_runtime_in_the_job_file(write, tmp_path, as_list):
    newer = runtime(default=False, image="custom:2").as_written()
    (tmp_path / "runtime.yaml").write_text(json.dumps({"kind": "List", "items": [newer]} if as_list else newer))
    job = write(runtime(default=False).as_written(), document(runtime="custom"))
    assert "image: custom:2" in invoke("render", job, "--runtime", tmp_path / "runtime.yaml").stdout


def test_a_default_runtime_in_a_file_takes_the_place_of_the_bundled_default(write, tmp_path):
    (tmp_path / "runtime.yaml").write_text(json.dumps(runtime(image="custom:2").as_written()))
    assert "image: custom:2" in invoke("render", write(document()), "--runtime", tmp_path / "runtime.yaml").stdout


OWN = runtime(default=False).as_written()


@pytest.mark.parametrize("command", ["run", "render"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "runtime.yaml: needs an object of the kind FineTuneRuntime, but holds none"),
        (json.dumps(document()), "runtime.yaml: needs an object of the kind FineTuneRuntime, but holds FineTuneJob"),
        ("spec: [", "runtime.yaml: line 1, column 8"),
        (json.dumps(OWN | {"spec": {}}), "runtime.yaml is not a valid FineTuneRuntime:\n  spec.image: is required"),
        (json.dumps({"kind": "List", "items": [OWN, OWN | {"spec": {}}]}), "runtime.yaml: object 2 is not a valid"),
        (json.dumps(OWN), "job.yaml: --runtime adds no default runtime, so set spec.runtime to custom"),
    ],
    ids=["empty", "a job", "not YAML", "invalid", "second invalid", "unused"],
)
def test_a_runtime_file_that_is_of_no_use_is_refused(write, tmp_path, command, text, words):
    (tmp_path / "runtime.yaml").write_text(text)
    result = invoke(command, write(document()), "--runtime", tmp_path / "runtime.yaml")
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr


def adapted(path, **folders):
    with path.open("rb") as file:
        return adapt(read_job_file(file), {name: Path(folder) for name, folder in folders.items()})


def test_paths_map_to_the_innermost_volume(write):
    volumes = [DATA_VOLUME, {"name": "inner", "claimName": "c", "mountPath": "/data/inner/"}]
    changes = {"spec.recipe.data": {"train": "/data/train.jsonl", "eval": "/database/eval.json"}}
    job = document(changes=changes, volumes=volumes, output="/data/inner/out", env=[{"name": "A", "value": "/data"}])
    spec = adapted(write(job), data="/one", inner="/two").job.spec
    assert (spec.recipe.data.train, spec.recipe.data.eval) == ("/one/train.jsonl", "/database/eval.json")
    assert (spec.output, spec.env[0].value, spec.recipe.model) == ("/two/out", "/one", "owner/model")


def test_a_tilde_is_the_home_folder_in_a_path_and_text_in_a_variable(write):
    spec = adapted(write(document(output="~/runs", env=[{"name": "A", "value": "~"}]))).job.spec
    assert (spec.output, spec.env[0].value) == (str(Path.home() / "runs"), "~")


@pytest.mark.parametrize(
    ("written", "has_default"),
    [
        (document("tickets", {"spec.discardOutput": None}), True),
        (document("tickets", discardOutput=False), True),
        (document(discardOutput=True), False),
        (document(changes={"spec.recipe.training.epochs": 0}, discardOutput=False), False),
        (document(changes=script(command=["true"]), discardOutput=False), False),
    ],
    ids=["trains", "keeps", "discards", "only evaluates", "script"],
)
def test_a_recipe_that_trains_gets_a_default_output(write, written, has_default):
    local, default = adapted(write(written)), str(Path.cwd() / "runs/tickets")
    assert local.job.spec.output == (default if has_default else None)
    assert local.notes == [f"spec.output is not set, so the model and checkpoints go to {default}."] * has_default


def test_what_means_nothing_locally_is_named(write):
    secret = {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}
    limits = {"limits": {"memory": "1Gi", "nvidia.com/gpu": 1}}
    job = document(
        runtime="teams", image="x", env=[secret], resources=limits, volumes=[DATA_VOLUME], output="/data/out"
    )
    assert adapted(write(job)).notes == [
        "paths under /data are used as they are. To map them, add --volume data=DIR.",
        "torch-cuda stands in for the runtime teams, which is not known here. To use it, add --runtime FILE.",
        "these fields mean nothing on this machine: image, resources.limits.memory, env.TOKEN.valueFrom.",
    ]


@pytest.mark.parametrize(("inherited", "share"), [({}, "2,3"), ({"CUDA_VISIBLE_DEVICES": "4,5,7"}, "7")])
def test_gpus_and_cores_are_shared_out(inherited, share):
    second = Simulation(resources={"limits": {"nvidia.com/gpu": 2}}).plan().create[2]["spec"]["containers"][0]
    environment = process_environment(second, Placement(1, "127.0.0.1:2", Path("/x")), inherited, cores=8)
    assert (environment["CUDA_VISIBLE_DEVICES"], environment["OMP_NUM_THREADS"]) == (share, "2")
