"""Softmax regression on hashed words, with mpi4py. The ranks sum their gradients, so their number changes no result."""

import json
import sys
import zlib
from pathlib import Path

import numpy as np
from mpi4py import MPI

from finetune_trainer import output_folder, report_checkpoint, report_progress, report_result, should_stop

STEPS, FEATURES, LEARNING_RATE = 200, 1024, 1.0
world = MPI.COMM_WORLD

rows = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
classes = sorted({row["label"] for row in rows})
own = rows[world.rank :: world.size]
inputs = np.zeros((len(own), FEATURES))
for index, row in enumerate(own):
    inputs[index, [zlib.crc32(word.encode()) % FEATURES for word in row["text"].lower().split()]] = 1
targets = np.eye(len(classes))[[classes.index(row["label"]) for row in own]]

checkpoint = output_folder() / "checkpoint.npz"
saved = world.bcast(dict(np.load(checkpoint)) if world.rank == 0 and checkpoint.exists() else {})
weights = saved.get("weights", np.zeros((FEATURES, len(classes))))

for step in range(int(saved.get("step", 0)) + 1, STEPS + 1):
    logits = inputs @ weights
    log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    gradient = inputs.T @ (np.exp(log_probabilities) - targets)
    world.Allreduce(MPI.IN_PLACE, gradient)
    weights -= LEARNING_RATE * gradient / len(rows)
    report_progress(step, STEPS, loss=world.allreduce(-(log_probabilities * targets).sum()) / len(rows))
    is_stopping = should_stop()
    if world.rank == 0 and (is_stopping or step % 50 == 0):
        np.savez(draft := checkpoint.with_name("draft.npz"), weights=weights, step=step)
        draft.replace(checkpoint)
        report_checkpoint(step)
    if is_stopping:
        sys.exit()

right = world.allreduce(int(((inputs @ weights).argmax(1) == targets.argmax(1)).sum()))
if world.rank == 0:
    (output_folder() / "model").mkdir(exist_ok=True)
    np.savez(output_folder() / "model/weights.npz", weights=weights, classes=classes)
    report_result(metrics={"train_accuracy": right / len(rows)})
