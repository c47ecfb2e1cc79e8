"""Jobs that start together take turns to fill the cache."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from finetune_trainer.storage import cache
from finetune_trainer.storage.cache import Cache


def test_of_jobs_that_start_together_one_does_the_work(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_RENEW_SECONDS", 0.05)
    monkeypatch.setattr(cache, "ABANDONED_SECONDS", 1)
    (source := tmp_path / "rows").touch()
    shared, start = Cache(tmp_path / "cache"), threading.Barrier(4)

    def prepare(_):
        start.wait()
        with shared.filling("prepared", "key"):
            if shared.get("prepared", "key"):
                return "found"
            time.sleep(1.5)
            return shared.put("prepared", "key", {"rows": source}) and "made"

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(prepare, range(4))) == ["found", "found", "found", "made"]
    assert list(tmp_path.glob("cache/prepared/.*")) == []


def test_a_job_that_died_while_it_filled_the_cache_holds_no_other_up(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "ABANDONED_SECONDS", 0.3)
    shared = Cache(tmp_path)
    with shared.filling("prepared", "key"):
        (marker,) = tmp_path.glob("prepared/.*")
    marker.touch()
    with shared.filling("prepared", "key"):
        pass
    assert not marker.exists()
