"""The loader that `mlflow.pyfunc.load_model` calls for a model that a job has logged."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finetune_api.base import JsonObject
from finetune_trainer.predict import Predictor


class PyfuncModel:
    def __init__(self, folder: Path) -> None:
        self._predictor = Predictor(folder)

    def predict(self, model_input: Any, params: object = None) -> list[JsonObject]:
        """Takes texts, or a DataFrame or a list of mappings with the keys of `data.columns`."""
        rows = model_input.to_dict("records") if hasattr(model_input, "to_dict") else model_input
        rows = [rows] if isinstance(rows, str | Mapping) else rows
        return self._predictor.for_inputs([{"text": row} if isinstance(row, str) else dict(row) for row in rows])


def _load_pyfunc(path: str) -> PyfuncModel:
    return PyfuncModel(Path(path))
