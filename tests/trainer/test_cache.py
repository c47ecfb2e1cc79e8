import json
import shutil

import pytest

import tiny_model
from finetune_trainer.runtime.errors import InvalidInput
from jobs import reviews, write_lines
from training import recipe_for, run_here, weights_digest

REUSED = "tokenised already"


@pytest.fixture
def run(tmp_path, caplog):
    def run(output=None, rows=None, cache="cache", **training):
        caplog.clear()
        data = {"cacheDir": str(tmp_path / cache)}
        run_here(
            tmp_path,
            recipe_for(tmp_path, tiny_model.NAME, rows or reviews(8), data=data, maxSteps=1, **training),
            output,
        )
        return caplog.text

    return run


def test_a_second_job_takes_the_model_and_the_rows_from_the_cache(run, tmp_path):
    assert REUSED not in run("first")
    log = run("second")
    assert (REUSED in log, f"Loaded {tiny_model.NAME} from {tmp_path}/cache/models/" in log) == (True, True)
    assert weights_digest(tmp_path / "first") == weights_digest(tmp_path / "second")


def test_only_what_changes_the_rows_makes_new_ones(run):
    run()
    assert REUSED in run(learningRate=1e-4)
    assert REUSED not in run(maxLength=16)
    assert REUSED not in run(rows=reviews(8)[::-1])


def test_a_damaged_entry_is_skipped(run, tmp_path):
    run()
    (rows,) = tmp_path.glob("cache/prepared/*/train-rows.arrow")
    rows.write_bytes(bytes(rows.stat().st_size))
    assert REUSED not in run()
    assert REUSED in run()


def test_a_cache_that_cannot_be_written_fails_no_job(run):
    assert "Continuing without the cache" in run(cache="train.jsonl/cache")


def test_a_tokenizer_that_cuts_on_the_other_side_gets_rows_of_its_own(tmp_path, small, caplog):
    model = shutil.copytree(small, tmp_path / "base")
    rows = [row | {"text": "the film " * 20 + row["text"]} for row in reviews(8)]
    recipe = recipe_for(
        tmp_path, str(model), rows, data={"cacheDir": str(tmp_path / "cache")}, maxSteps=1, maxLength=16
    )
    run_here(tmp_path, recipe, "right")
    (model / "tokenizer_config.json").write_text(json.dumps({"truncation_side": "left"}))
    run_here(tmp_path, recipe, "left")
    assert (REUSED in caplog.text, weights_digest(tmp_path / "left") == weights_digest(tmp_path / "right")) == (
        False,
        False,
    )


@pytest.fixture
def replacing(tmp_path, caplog):
    """Replaces the data as soon as the log says that it was read, as many times as the list has rows."""
    replacements = []

    def replace(record):
        if record.getMessage().startswith("Read ") and replacements:
            write_lines(tmp_path / "train.jsonl", replacements.pop())
        return True

    caplog.handler.addFilter(replace)
    yield replacements
    caplog.handler.removeFilter(replace)


def test_a_file_that_is_replaced_while_it_is_read_is_read_again_and_poisons_no_entry(tmp_path, small, replacing):
    def examples_in(rows):
        recipe = recipe_for(tmp_path, small, rows, data={"cacheDir": str(tmp_path / "cache")}, maxSteps=1)
        return run_here(tmp_path, recipe, None).train_examples

    replacing.append(reviews(6))
    assert [examples_in(reviews(count)) for count in (8, 8, 6)] == [6, 8, 6]
    replacing.extend(map(reviews, (3, 4, 5)))
    with pytest.raises(InvalidInput, match="changed each of the 3 times that it was read"):
        examples_in(reviews(2))
