"""A script's output: its lock, its run record, and what the script leaves in its working folder."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from bucket_servers import s3_server
from finetune_api.runs import LOG_FILE
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage import open_storage
from jobs import reviews
from killed_trainer import expected, script_fields
from script_runs import run_script
from training import recipe_for, run_here


def writing(**files):
    """A script that writes to its output, or with a name that begins with ./ to its working folder."""
    source = """\
import json, pathlib, sys
from finetune_trainer import output_folder
for name, text in json.loads(sys.argv[1]).items():
    path = pathlib.Path(name) if name.startswith("./") else output_folder() / name
    sys.exit(3) if text is None else path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
"""
    return {"source": source, "args": [json.dumps(files)]}


def run(output, files, **spec):
    return run_script(writing(**files), output=str(output), **spec)[0]


def contents(folder):
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    written = (name for name in names if not (name.name.startswith(".") or LOG_FILE.fullmatch(str(name))))
    return {str(name): (folder / name).read_text() for name in written}


def test_finished_work_is_kept_from_other_settings_and_overwrite_removes_nothing_else(tmp_path):
    (tmp_path / "before.txt").write_text("mine")
    assert run(tmp_path, {"model/a": "1", "checkpoints/1/b": "1", "edited": "1"}).result.model == f"{tmp_path}/model"
    for name in ("model/notes", "edited"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    refused = run(tmp_path, {"final/a": "2"}, runId="2", nodes=2)
    assert (refused.cause.reason, contents(tmp_path)) == ("InvalidInput", before)
    assert "finished work with other settings (arguments)" in refused.cause.message
    replaced = run(tmp_path, {"final/a": "2"}, ifOutputExists="Overwrite", nodes=2)
    assert (replaced.phase, replaced.result.model) == ("Complete", None)
    assert contents(tmp_path) == {"before.txt": "mine", "model/notes": "mine", "edited": "mine", "final/a": "2"}


def test_reuse_works_beside_a_model_and_does_not_claim_it(tmp_path):
    run(tmp_path, {"model/a": "1"})
    assert run(tmp_path, {"scores": "2"}, ifOutputExists="Reuse").result.model is None
    for text in "34":
        assert run(tmp_path, {"./model/a": text, "fails": None}, ifOutputExists="Reuse").phase == "Failed"
    assert "finished work" in run(tmp_path, {"model/a": "5"}).cause.message
    assert contents(tmp_path) == {
        "model/a": "1",
        "scores": "2",
        "working-dir/model/a": "3",
        "working-dir-2/model/a": "4",
    }


def test_a_failed_run_costs_nobody_a_file_and_lends_no_model(tmp_path):
    run(tmp_path, {"model/a": "1", "./notes": "1", "fails": None})
    (tmp_path / "notes").write_text("mine")
    assert run(tmp_path, {"./notes": "2"}).result.model is None
    assert run_script({"source": "def ("}, output=str(tmp_path), ifOutputExists="Overwrite")[0].phase == "Failed"
    assert contents(tmp_path) == {"model/a": "1", "notes": "mine", "working-dir/notes": "2"}


def test_a_link_and_a_rewritten_file_in_the_working_folder_are_kept(tmp_path):
    source = "import os; os.mkdir('a'); open('a/w', 'w').write('1'); os.symlink(os.path.abspath('a'), 'model')"
    written = {"source": f"{source}; open('given', 'w').write('2')", "files": {"given": ""}}
    assert run_script(written, output=str(tmp_path))[0].result.model == f"{tmp_path}/model"
    assert [(tmp_path / name).read_text() for name in ("model/w", "given")] == ["1", "2"]


def test_the_same_script_runs_again_and_an_edited_one_resumes_unfinished_work(tmp_path):
    assert run(tmp_path, {"checkpoint": "1", "fails": None}).phase == "Failed"
    assert [run(tmp_path, {"./model/a": "2"}).result.model for _ in range(2)] == [f"{tmp_path}/model"] * 2
    assert contents(tmp_path) == {"checkpoint": "1", "model/a": "2"}
    assert "(env)" in run(tmp_path, {"./model/a": "2"}, env=[{"name": "LR", "value": "2"}]).cause.message


def test_a_file_that_the_command_names_counts_among_its_settings(tmp_path):
    written, phases = {"command": ["python", str(tmp_path / "train.py")]}, []
    for text in ("print(1)", "print(2)"):
        (tmp_path / "train.py").write_text(text)
        phases.append(run_script(written, output=str(tmp_path / "out"))[0].phase)
    assert phases == ["Complete", "Failed"]


def test_a_model_with_no_record_is_not_written_over(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/a").write_text("old")
    assert "a model that no job has recorded" in run(tmp_path, {"model/a": "new"}).cause.message
    assert contents(tmp_path) == {"model/a": "old"}


def test_a_script_and_a_recipe_refuse_each_others_output(tmp_path, small):
    recipe = recipe_for(tmp_path, small, reviews(8), maxSteps=1)
    run_here(tmp_path, recipe, "recipe")
    assert "holds the work of a recipe" in run(tmp_path / "recipe", {"model/a": "1"}).cause.message
    run(tmp_path / "script", {"model/a": "1"})
    with pytest.raises(InvalidInput, match="finished model of another run"):
        run_here(tmp_path, recipe, "script")


def test_a_second_job_is_refused_while_the_first_runs(tmp_path):
    waiting = "import os, sys, time\nprint('running')\nwhile not os.path.exists(sys.argv[1]): time.sleep(0.1)"
    written, started = {"source": waiting, "args": [str(tmp_path / "end")]}, threading.Event()
    with ThreadPoolExecutor() as pool:
        react = {"react": lambda line: line == "[node-0] running" and started.set()}
        first = pool.submit(run_script, written, output=str(tmp_path / "out"), **react)
        try:
            assert started.wait(60)
            assert "is running and writes to" in run(tmp_path / "out", {"a": "1"}).cause.message
        finally:
            (tmp_path / "end").touch()
    assert first.result()[0].phase == "Complete"


def test_the_working_folder_is_kept_and_replaces_nothing_of_anybodys(tmp_path):
    (tmp_path / "notes").write_text("mine")
    run(tmp_path, {"./logs/a": "1", "./notes": "2", "./model/a": "3", "model/a": "4"})
    kept = {"logs/a": "1", "working-dir/notes": "2", "working-dir/model/a": "3"}
    assert contents(tmp_path) == {"notes": "mine", "model/a": "4"} | kept


def test_with_no_output_the_status_says_what_is_lost():
    source = "import os; open('weights', 'w'); assert os.environ['FINETUNE_ATTEMPT'] == '2'"
    status, _ = run_script({"source": source}, backoffLimit=1)
    assert [warning.reason for warning in status.warnings] == ["StartedOver", "FilesNotKept"]


def test_a_model_that_is_saved_into_the_output_itself_is_found(tmp_path):
    status = run(tmp_path, {"config.json": "{}", "model.safetensors": "1", "checkpoint-1/a": "2"})
    assert status.result.model == f"{tmp_path}/model"
    (tmp_path / "model/notes").write_text("mine")
    run(tmp_path, {"config.json": "{}", "model.safetensors": "1", "checkpoint-1/a": "2"})
    assert contents(tmp_path / "model") == {"config.json": "{}", "model.safetensors": "1", "notes": "mine"}


@pytest.mark.integration
def test_every_node_uploads_to_a_bucket_and_overwrite_clears_it(tmp_path, monkeypatch):
    source = """\
import os, sys
from finetune_trainer import output_folder
for name in (f"{sys.argv[1]}-{os.environ['RANK']}", "shared"):
    (output_folder() / name).write_text(os.environ["RANK"])
"""
    with s3_server(tmp_path) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        bucket = open_storage(output := f"{server.url}/run")
        assert run_script({"source": source, "args": ["a"]}, output=output, nodes=2)[0].phase == "Complete"
        files = [name for name in bucket.list() if not name.startswith("logs/")]
        assert (files, bucket.read("shared")) == ([".finetune-run.json", "a-0", "a-1", "shared"], b"0")
        assert run_script({"source": source, "args": ["b"]}, output=output)[0].cause.reason == "InvalidInput"
        assert run_script({"source": source, "args": ["b"]}, output=output, ifOutputExists="Overwrite")[0].result
        assert {"a-0", "b-0"} & bucket.list().keys() == {"b-0"}


@pytest.mark.integration
def test_a_trainer_that_is_killed_ten_times_ends_as_an_unbroken_one(tmp_path):
    status, _ = run_script(script_fields(10), output=str(tmp_path), backoffLimit=10)
    assert (status.restarts, json.loads(status.result.value)) == (10, expected(10, ranks=1))
