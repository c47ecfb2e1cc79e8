"""A small network on hashed words, with MLX. The ranks sum their gradients, so their number changes no result."""

import json
import sys
import zlib
from pathlib import Path

import mlx.core as mx
import numpy as np

from finetune_trainer import output_folder, report_checkpoint, report_progress, report_result, should_stop

STEPS, FEATURES, HIDDEN, LEARNING_RATE = 100, 512, 16, 1.0
# First, since a rank tries to reach its neighbour in the ring for only half a minute.
world = mx.distributed.init()

rows = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
classes = sorted({row["label"] for row in rows})
own = rows[world.rank() :: world.size()]
words = np.zeros((len(own), FEATURES), np.float32)
for index, row in enumerate(own):
    words[index, [zlib.crc32(word.encode()) % FEATURES for word in row["text"].lower().split()]] = 1
inputs, labels = mx.array(words), mx.array([classes.index(row["label"]) for row in own])


def logits_of(weights: dict[str, mx.array]) -> mx.array:
    return mx.tanh(inputs @ weights["hidden"]) @ weights["head"]


def share_of_loss(weights: dict[str, mx.array]) -> mx.array:
    logits = logits_of(weights)
    return (mx.logsumexp(logits, axis=1) - logits[mx.arange(len(own)), labels]).sum() / len(rows)


mx.random.seed(0)
weights = {"hidden": 0.1 * mx.random.normal((FEATURES, HIDDEN)), "head": 0.1 * mx.random.normal((HIDDEN, len(classes)))}
checkpoint, done = output_folder() / "checkpoint.npz", 0
if checkpoint.exists():
    saved = np.load(checkpoint)
    weights, done = {name: mx.array(saved[name]) for name in weights}, int(saved["step"])

for step in range(done + 1, STEPS + 1):
    loss, gradients = mx.value_and_grad(share_of_loss)(weights)
    weights = {name: weights[name] - LEARNING_RATE * mx.distributed.all_sum(gradients[name]) for name in weights}
    mx.eval(weights)
    report_progress(step, STEPS, loss=float(mx.distributed.all_sum(loss)))
    is_stopping = should_stop()
    if world.rank() == 0 and (is_stopping or step % 50 == 0):
        mx.savez(str(draft := checkpoint.with_name("draft.npz")), step=mx.array(step), **weights)
        draft.replace(checkpoint)
        report_checkpoint(step)
    if is_stopping:
        sys.exit()

right = int(mx.distributed.all_sum((logits_of(weights).argmax(1) == labels).sum()))
if world.rank() == 0:
    (output_folder() / "model").mkdir(exist_ok=True)
    mx.save_safetensors(str(output_folder() / "model/model.safetensors"), weights, {"classes": json.dumps(classes)})
    report_result(metrics={"train_accuracy": right / len(rows)})
