"""`--code`, and which files of a folder go to a job."""

import io
import json
import os
import subprocess
import zipfile

import pytest
from click.testing import CliRunner

from finetune_api.job import Project
from finetune_client import Client, Runtime, Unusable
from finetune_client.cli import main
from finetune_client.transfer.project import MAX_BYTES, with_snapshot
from finetune_client.transfer.selection import MAX_FILES, select
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.script.project import Requirements, requirements_in, unpack
from jobs import DATA_VOLUME, ROOT, job, runtime, script
from training import finetune
from waiting import eventually

KEY = "-----BEGIN " + "PRIVATE KEY-----\\n" + "A1b2" * 16
TOKEN = "hf_" + "a1B2" * 9
TRAIN = """\
import os, sys, time
from lib.version import VERSION
from finetune_trainer import output_folder, report_progress, report_result
with (output_folder() / "seen").open("a") as seen:
    seen.write(VERSION)
while len(sys.argv) > 1 and not os.path.exists(sys.argv[1]):
    report_progress(1, 2)
    time.sleep(0.05)
report_result(value=[(output_folder() / "seen").read_text(), sorted(os.listdir("."))])
"""


def folder_with(root, files):
    for name, content in (dict.fromkeys(files, "x") if isinstance(files, list) else files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def snapshot_of(root, folders=None, **spec):
    return with_snapshot(job(changes=script(command=["true"]), **spec), root, folders or {})[1]


def names_in(root, **options):
    return sorted(zipfile.ZipFile(io.BytesIO(snapshot_of(root, **options).content)).namelist())


def git(root, *arguments):
    subprocess.run(["git", *arguments], cwd=root, check=True, capture_output=True)


@pytest.mark.parametrize("is_repository", [False, True])
def test_what_git_ignores_is_left_out(tmp_path, is_repository):
    rules = {
        ".gitignore": "\ufeff*.ckpt\r\n!keep.ckpt\r\n/data/\r\n",
        "lib/.gitignore": "own.py",
        ".finetuneignore": "docs",
    }
    folder_with(tmp_path, rules)
    kept = ["keep.ckpt", "lib/data/a.py", "own.py", "語 a.py"]
    folder_with(tmp_path, [*kept, "a.ckpt", "data/a", "lib/own.py", "docs/a.png", "lib/__pycache__/a.pyc"])
    if is_repository:
        git(tmp_path, "init")
        git(tmp_path, "add", "docs")
    assert names_in(tmp_path) == sorted([*kept, *rules])


def test_the_rules_of_a_repository_above_and_of_one_within_count(tmp_path):
    folder_with(tmp_path, {".gitignore": "*.log\nscratch", "app/inner/.gitignore": "b.py"})
    folder_with(
        tmp_path, ["app/a.py", "app/a.log", "app/added.log", "app/inner/b.py", "app/inner/c.py", "scratch/a.py"]
    )
    git(tmp_path, "init")
    git(tmp_path, "add", "--force", "app/added.log")
    git(tmp_path / "app/inner", "init")
    assert names_in(tmp_path / "app") == ["a.py", "added.log", "inner/.gitignore", "inner/c.py"]
    assert names_in(tmp_path / "scratch") == ["a.py"]


def test_the_rules_also_reach_into_clones_links_and_ignored_projects(tmp_path):
    folder_with(tmp_path, {".gitignore": "local.yaml\nexperiments/\nprivate/", "app/.finetuneignore": "*.bin"})
    folder_with(
        tmp_path, ["app/a.py", "app/clone/w.bin", "app/private/a", "common/b.py", "common/local.yaml", "common/w.bin"]
    )
    folder_with(tmp_path, ["experiments/one/a.py", "experiments/one/local.yaml"])
    for link, target in {"common": "../common", "latest": "private"}.items():
        (tmp_path / "app" / link).symlink_to(target)
    for repository in (tmp_path, tmp_path / "app/clone"):
        git(repository, "init")
    assert names_in(tmp_path / "app") == [".finetuneignore", "a.py", "common/b.py"]
    assert names_in(tmp_path / "experiments/one") == ["a.py"]


def test_settings_with_a_named_credential_are_left_out_unless_they_are_included(tmp_path):
    harmless = {
        "a.yaml": "password: ${PASSWORD}\npad_token: <pad>\nmax_tokens: 512",
        "vocab.json": '{"password": 20786}',
    }
    secret = {"b.yaml": "db_password: hunter22", "c.ipynb": json.dumps([f"wandb.login(key='{'a1' * 20}')"])}
    folder_with(tmp_path, harmless | secret | {"long.txt": "a\n" * 20_000 + KEY.replace("\\n", "\n"), "ca.pem": ""})
    assert names_in(tmp_path) == [*harmless]
    folder_with(tmp_path, {".finetuneignore": "!ca.pem\r\n!/b.yaml\r\n"})
    assert names_in(tmp_path) == [".finetuneignore", "a.yaml", "b.yaml", "ca.pem", "vocab.json"]
    with pytest.raises(Unusable, match="is both the project and a volume"):
        snapshot_of(tmp_path, {"data": tmp_path}, volumes=[DATA_VOLUME])
    with pytest.raises(Unusable, match="Save it as UTF-8"):
        snapshot_of(folder_with(tmp_path, {".finetuneignore": "*.yaml".encode("utf-16")}))


def test_keys_are_left_out_and_named(tmp_path, capsys):
    keys = [".env", ".env.local", "conf/prod.env", "id_ed25519", "tls.pem", ".ssh/config"]
    folder_with(tmp_path, [*keys, "credentials/__init__.py", "train.py", "env.py"])
    folder_with(tmp_path, {"account.json": json.dumps({"private_key": KEY}), "conf.yaml": f"token: {TOKEN}"})
    (tmp_path / "settings").symlink_to(".env")
    assert names_in(tmp_path) == ["credentials/__init__.py", "env.py", "train.py"]
    said = capsys.readouterr().err
    assert "as keys or .env files: .env, .env.local, .ssh, account.json, conf.yaml, conf/prod.env, id_ed25519" in said


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("run.sh", f"export WANDB_API_KEY={'a1' * 20}"),
        ("train.py", f"login('{TOKEN}')"),
        ("requirements.txt", "-i https://me:hunter22@pypi.example"),
    ],
)
def test_a_credential_in_a_file_that_the_job_needs_is_refused(tmp_path, name, line):
    with pytest.raises(Unusable, match=f"Line 2 of {name} holds a credential"):
        snapshot_of(folder_with(tmp_path, {name: f"\n{line}\n"}))


def test_past_the_limit_the_largest_files_are_named(tmp_path):
    folder_with(tmp_path, {"a.py": "", "data/big.csv": bytes(MAX_BYTES), "next.bin": bytes(2048)})
    with pytest.raises(
        Unusable, match=r"may have 10.0 MiB. Its largest files are data/big.csv \(10.0 MiB\), next.bin \(2.0"
    ):
        snapshot_of(tmp_path)
    assert names_in(tmp_path, folders={"data": tmp_path / "data"}, volumes=[DATA_VOLUME]) == ["a.py", "next.bin"]


def test_only_the_code_decides_the_snapshot(tmp_path, monkeypatch):
    monkeypatch.chdir(folder_with(tmp_path, ["a.py", "b/c.py"]))
    first = snapshot_of(tmp_path, output="runs/$(FINETUNE_RUN)")
    os.utime("a.py", (0, 0))
    folder_with(tmp_path, ["runs/1/logs/a.log", "old/.finetune-run.json", "old/model/a", "venv/pyvenv.cfg", ".cache/a"])
    assert snapshot_of(tmp_path, output="runs/$(FINETUNE_RUN)") == first
    assert snapshot_of(folder_with(tmp_path, {"b/c.py": "y"}), output="runs/$(FINETUNE_RUN)") != first


def test_a_snapshot_of_several_parts_is_unpacked_whole_or_not_at_all(tmp_path, monkeypatch):
    files = {"weights.bin": os.urandom(2_500_000), "bin/run": b"#!/bin/sh\n", "empty": b""}
    snapshot = snapshot_of(folder_with(tmp_path / "project", files))
    monkeypatch.setenv("FINETUNE_PROJECT_FOLDER", str(parts := folder_with(tmp_path / "parts", snapshot.parts)))
    unpack(snapshot.project, copy := tmp_path / "copy")
    assert (snapshot.project.parts, {name: (copy / name).read_bytes() for name in files}) == (3, files)
    assert [os.access(copy / name, os.X_OK) for name in files] == [False, True, False]
    (parts / snapshot.project.part_names[1]).write_bytes(b"changed")
    with pytest.raises(InvalidInput, match="is missing or was changed"):
        unpack(snapshot.project, tmp_path / "second")


@pytest.mark.parametrize(
    ("files", "packages", "file"),
    [
        ({"requirements.txt": "a", "pyproject.toml": "[project]\ndependencies = ['b']"}, (), "requirements.txt"),
        ({"pyproject.toml": "\ufeff[project]\r\ndependencies = ['b>=1']\r\n"}, ["b>=1"], None),
        ({"pyproject.toml": "[project]\ndynamic = ['dependencies']"}, ["."], None),
        ({"pyproject.toml": "[tool.poetry.dependencies]\nb = '1'"}, ["."], None),
        ({"pyproject.toml": "[tool.ruff]\nline-length = 1"}, (), None),
    ],
)
def test_the_requirements_of_a_project(tmp_path, files, packages, file):
    found = requirements_in(folder_with(tmp_path, files))
    assert found == Requirements(packages, file, found.origin)


def test_an_upload_leaves_out_the_outputs_but_for_the_model_that_the_job_starts_from(tmp_path):
    kept = ["notes/a.txt", "runs/old/model/config.json", "runs/part-1.csv", "train.csv"]
    folder_with(tmp_path, [*kept, "runs/old/checkpoints/a", "runs/other/model/a", ".env", ".git/config", ".cache/a"])
    (tmp_path / "notes/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    changes = {"spec.recipe.model": "/data/runs/old/model", "spec.recipe.data.train": "/data/runs/part-*"}
    spec = job(changes=changes, volumes=[DATA_VOLUME], output="/data/runs/$(FINETUNE_RUN)").spec
    assert sorted(select(tmp_path, [spec], {"data": tmp_path}, is_project=False).files) == kept
    (tmp_path / "test.csv").symlink_to("gone")
    with pytest.raises(Unusable, match=r"test\.csv is a broken symlink"):
        select(tmp_path, [spec], {"data": tmp_path}, is_project=False)


def test_a_folder_of_too_many_files_is_refused(tmp_path):
    for number in range(MAX_FILES + 1):
        (tmp_path / str(number)).touch()
    with pytest.raises(Unusable, match="has more than 20,000 files"):
        select(tmp_path, [job().spec], {}, is_project=False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--code", "."], "needs a command, as in"),
        (["job.yaml", "--code", ".", "--", "true"], "takes the place of spec.recipe"),
        (["--set", "nodes=2"], "Missing argument 'FILE'"),
    ],
)
def test_a_project_needs_a_command_and_no_recipe(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(folder_with(tmp_path, {"job.yaml": json.dumps(job().as_written())}))
    result = CliRunner().invoke(main, ["run", *arguments])
    assert (result.exit_code, words in result.stderr) == (2, True)


def test_a_project_runs_from_one_command_with_no_job_file(tmp_path):
    project = folder_with(
        tmp_path / "My App", {"train.py": TRAIN, "src/lib/version.py": "VERSION = '1'", ".env": "A=b"}
    )
    (tmp_path / "plain.json").write_text(json.dumps(runtime("plain", launcher="plain").as_written()))
    done = finetune("run", "--code", ".", "--runtime=../plain.json", "--json", "--", "python", "train.py", cwd=project)
    status = json.loads(done.stdout)["status"]
    assert json.loads(status["result"]["value"]) == ["1", ["src", "train.py"]]
    assert status["output"] == str(project / "runs/my-app" / status["run"])
    assert "as keys or .env files: .env" in done.stderr


def test_every_attempt_runs_the_code_that_was_submitted(tmp_path):
    project = folder_with(tmp_path / "app", {"train.py": TRAIN, "lib/version.py": "VERSION = '1'"})
    client = Client("local", runtimes=[Runtime("plain", launcher="plain")])
    command = ["python", "train.py", tmp_path / "gate"]
    name = client.train(code=project, command=command, runtime="plain", output=tmp_path / "out")
    eventually(lambda: client.get_job(name).progress)
    client.suspend(name)
    client.wait_for_job_status(name, "Suspended", polling_interval=0.1)
    folder_with(tmp_path, {"app/lib/version.py": "VERSION = '2'", "gate": ""})
    client.resume(name)
    assert json.loads(client.wait_for_job_status(name, polling_interval=0.1).result.value)[0] == "11"


def test_a_snapshot_of_format_1_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setenv("FINETUNE_PROJECT_FOLDER", str(stored := ROOT / "tests/sdk/format-1/project"))
    unpack(Project.model_validate_json((stored / "project.json").read_bytes()), tmp_path)
    assert "report_result" in (tmp_path / "train.py").read_text()
