import pytest

import tiny_model
from jobs import reviews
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
    assert REUSED in run(learningRate=0.1)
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
