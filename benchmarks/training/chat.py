"""LoRA on a chat model beside TRL and a plain loop, the memory of sharded ranks, and the pause for a checkpoint."""

import json
import re
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.training import report
from benchmarks.training.runs import Job, Run, run

PEERS = ("trl", "plain")
_SHARDED_RANKS = (1, 2, 4)


def speed_table(speeds: Mapping[str, Mapping[str, Sequence[Run]]]) -> str:
    def memory(runs: Sequence[Run]) -> float:
        return statistics.median(one.peak_bytes for one in runs)

    header = "workload", "trainer", "examples/s", "against TRL", "against the plain loop", "peak RAM, GB"
    return report.table(
        [*header, "RAM against TRL"],
        (
            [
                workload,
                trainer,
                report.spread(one.examples_per_second for one in runs),
                *(report.ratios(runs, by_trainer[peer]) if trainer == "ours" else "" for peer in PEERS),
                f"{memory(runs) / 1e9:.2f}",
                f"{memory(runs) / memory(by_trainer['trl']):.2f}" if trainer == "ours" else "",
            ]
            for workload, by_trainer in speeds.items()
            for trainer, runs in by_trainer.items()
        ),
    )


def sharding_table(job: Job, folder: Path) -> str:
    """A full fine-tuning with its checkpoints and its export, one row in a micro-batch and one thread for each rank.

    Each is run twice. The second saves only at its end, in the foreground, so that no copy adds to its memory.
    """
    workload, rows = replace(job.workload, fields={}, steps=2, batch_size=max(_SHARDED_RANKS)), []
    for ranks in _SHARDED_RANKS:
        sized = replace(job, workload=workload, processes=ranks, threads=1)
        settings = {"sharding": "full", "microBatchSize": 1}
        saving, plain = (
            run("ours", replace(sized, training=settings | more, output=folder / f"sharded-{ranks}-{len(more)}"))
            for more in ({"saveEverySteps": 2}, {})
        )
        pause = re.search(r"paused for ([0-9.]+) s", saving.log)
        whole = re.search(r"Saved the checkpoint of step \d+ in ([0-9.]+) s", plain.log)
        assert pause, "there was no room to save in the background"
        assert whole
        memories = (", ".join(f"{size / 1e9:.2f}" for size in one.private_bytes[:ranks]) for one in (plain, saving))
        rows.append([str(ranks), *memories, pause[1], whole[1], f"{float(pause[1]) / float(whole[1]):.2f}"])
        print(json.dumps(rows[-1]), file=sys.stderr, flush=True)
    header = "processes", "each rank's peak, GB", "with a save in the background", "its pause, s"
    return report.table([*header, "a save in the foreground, s", "pause over save"], rows)
