"""Who may write to an output."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from finetune_trainer.runtime.errors import Fenced, InvalidInput
from finetune_trainer.storage import lock, open_storage
from finetune_trainer.storage.lock import Lease, OutputLock, Writer
from jobs import reviews
from training import checkpoints, new_channel, recipe_for, run_here, watching


@pytest.fixture(autouse=True)
def _quick_beats(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)


def held(folder, uid="a", attempt=1, is_stopping=lambda: False):
    return OutputLock(open_storage(folder), Writer(job=f"job-{uid}", uid=uid, attempt=attempt)).held(is_stopping)


def test_a_live_job_keeps_its_output(tmp_path, small):
    (tmp_path / "out").mkdir()
    with held(tmp_path / "out"), pytest.raises(InvalidInput, match="The job job-a is running and writes to"):
        run_here(tmp_path, recipe_for(tmp_path, small, reviews(8)))
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize("content", [Lease(job="j", uid="b", attempt=1, token="t").model_dump_json(), "{cut sh"])
def test_a_dead_writer_is_replaced(tmp_path, content):
    (tmp_path / ".writer-t.json").write_text(content)
    with held(tmp_path):
        assert not (tmp_path / ".writer-t.json").exists()


def test_a_writer_that_is_stopping_is_waited_for(tmp_path):
    with ThreadPoolExecutor() as pool:
        with held(tmp_path, is_stopping=lambda: True):
            successor = held(tmp_path, "b")
            entering = pool.submit(successor.__enter__)
            with pytest.raises(TimeoutError):
                entering.result(timeout=2)
        entering.result()
        successor.__exit__(None, None, None)


def test_an_earlier_attempt_yields_to_a_later_one(tmp_path):
    with held(tmp_path, attempt=2), pytest.raises(Fenced, match="a later attempt"), held(tmp_path, attempt=1):
        pass


def test_of_jobs_that_start_together_one_writes(tmp_path):
    together, decided = threading.Barrier(4), threading.Barrier(4)

    def contend(uid):
        together.wait()
        try:
            with held(tmp_path, uid):
                decided.wait()
        except InvalidInput:
            decided.wait()
            return False
        return True

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(contend, "abcd")) == 1


@pytest.mark.parametrize("step", [2, 3], ids=["before pruning", "before the export"])
def test_a_fenced_attempt_removes_and_exports_nothing(tmp_path, small, step):
    output = tmp_path / "out"

    def overtake(_, progress):
        if progress.checkpoint_step == step and (step == 2 or len(checkpoints(output)) == 1):
            for lease in list(output.glob(".writer-*")):  # the next step may report the same checkpoint again
                with held(output, Lease.model_validate_json(lease.read_bytes()).uid, attempt=2):
                    pass

    recipe = recipe_for(tmp_path, small, reviews(8), maxSteps=3, saveEverySteps=1, keepCheckpoints=1)
    with pytest.raises(Fenced, match="has taken over the output"):
        run_here(tmp_path, recipe, channel=watching(new_channel(tmp_path), overtake))
    assert (list(checkpoints(output)), (output / "model").exists()) == ([1, 2] if step == 2 else [3], False)


def test_a_deleted_output_is_not_blamed_on_another_job(tmp_path, small):
    def delete(_, progress):
        if progress.step == 1:
            shutil.rmtree(tmp_path / "out", ignore_errors=True)

    with pytest.raises(Fenced, match="out was deleted during the run"):
        run_here(
            tmp_path,
            recipe_for(tmp_path, small, reviews(8), maxSteps=2),
            channel=watching(new_channel(tmp_path), delete),
        )
