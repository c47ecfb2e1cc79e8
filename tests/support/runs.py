"""The runs of one job, in this process, with its data and its outputs on a volume or in a bucket."""

import json
from pathlib import Path

from finetune_trainer.runtime.channel import ProgressUpdate, RunResult
from finetune_trainer.storage import open_storage
from jobs import ROOT, distinct_reviews
from training import new_channel, run_here, run_until_checkpoint

MODEL = ROOT / "tests/trainer/format-1/source"


class RunsOfOneJob:
    def __init__(self, scratch, root):
        self._scratch, self._root = scratch, open_storage(root)
        for file in Path(MODEL).iterdir():
            (self._root / "base").write(file.name, file.read_bytes())
        self._write_rows(24)
        training = {"maxSteps": 6, "globalBatchSize": 4, "saveEverySteps": 2, "learningRate": 1e-2}
        data = {"train": f"{root}/data"}
        self.recipe = {"task": "text-classification", "model": f"{root}/base", "data": data, "training": training}

    def _write_rows(self, count):
        (self._root / "data").write(
            "train.jsonl", "".join(f"{json.dumps(x)}\n" for x in distinct_reviews(count)).encode()
        )

    def append(self):
        self._write_rows(40)

    def interrupt(self, run):
        """It is asked to stop after step 2, and saves step 3."""
        run_until_checkpoint(self._scratch, self.recipe, 2, f"{self._root}/runs/{run}", uid="one", run=run)

    def finish(self, run, **options):
        """Returns what the rank last sent, by kind."""
        channel = new_channel(self._scratch)
        run_here(self._scratch, self.recipe, f"{self._root}/runs/{run}", channel, uid="one", run=run, **options)
        return {kind: channel.read(kind) for kind in (ProgressUpdate, RunResult)}

    def weights(self, run):
        return self._root.digest(f"runs/{run}/model/model.safetensors")

    def check_data_is_kept(self, change):
        self.finish("unbroken")
        self.interrupt("a")
        self.append() if change == "append" else self._root.delete("data/train.jsonl")
        assert self.finish("a")[ProgressUpdate].progress.resumed_from_step == 3
        assert self.weights("a") == (self.weights("unbroken") or "no model")
        assert self._root.list("runs/a/.cache") == {}

    def check_takeover(self):
        self.finish("unbroken")
        self.interrupt("a")
        before, offered = self._root.list("runs/a/"), [f"{self._root}/runs/{run}" for run in ("never-started", "a")]
        assert self.finish("b", unfinished_outputs=offered)[ProgressUpdate].progress.resumed_from_step == 3
        assert (self.weights("b"), self._root.list("runs/a/")) == (self.weights("unbroken"), before)
        self.append()
        assert self.finish("c", unfinished_outputs=offered)[ProgressUpdate].progress.resumed_from_step is None
