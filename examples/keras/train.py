"""Learns which points lie inside a circle, and resumes from its last epoch after a restart."""

import argparse

import keras
import numpy as np

from finetune_trainer import output_folder, report_progress, report_result

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
epochs = parser.parse_args().epochs

keras.utils.set_random_seed(0)
points = np.random.default_rng(0).uniform(-1, 1, (1000, 2))
inside = np.square(points).sum(axis=1) < 0.6

model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")])
model.compile(keras.optimizers.Adam(0.03), "binary_crossentropy", metrics=["accuracy"])
progress = keras.callbacks.LambdaCallback(
    on_epoch_end=lambda epoch, logs: report_progress(epoch + 1, epochs, loss=logs["loss"], epoch=epoch + 1)
)
backup = keras.callbacks.BackupAndRestore(str(output_folder() / "checkpoints"))
model.fit(points[:800], inside[:800], epochs=epochs, callbacks=[progress, backup], verbose=2)

(output_folder() / "model").mkdir(exist_ok=True)
model.save(output_folder() / "model/circle.keras")
report_result(model.evaluate(points[800:], inside[800:], return_dict=True, verbose=0))
