"""Joins a Hugging Face Trainer to its job. `FineTuneCallback` is public."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from finetune_trainer.runtime.heartbeat import heartbeat
from finetune_trainer.script import reporting
from finetune_trainer.script.trainer_checkpoints import MARKER

__all__ = ["FineTuneCallback"]

_TIMINGS = ("runtime", "_per_second", "preparation_time")


class FineTuneCallback(TrainerCallback):
    """Reports progress, metrics, checkpoints and the result. When a pod must stop, it saves and ends the script."""

    def __init__(self) -> None:
        self._is_stopping = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        with contextlib.suppress(OSError):  # the Trainer says so itself, if it ever saves
            Path(args.output_dir or "", MARKER).touch()
        if state.global_step:
            reporting.note_resumed(state.global_step)
            for entry in state.log_history:  # the attempt that logged them may not have stored them
                numbers = {name: value for name, value in _numbers(entry).items() if name != "step"}
                reporting.replay_metrics(numbers, int(entry["step"]))
        _report_progress(state)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._exit_if_stopping()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        _report_progress(state)
        if reporting.should_stop():
            self._is_stopping = control.should_save = True

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        heartbeat.beat()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        numbers = _numbers(given.get("logs") or {})
        if "loss" in numbers:
            reporting.note_loss(numbers["loss"])
        reporting.report_metrics(numbers, state.global_step)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        reporting.report_result(_scores(given.get("metrics") or {}))

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Each rank writes a file of its own. Rank 0 uploads last, since its files make a checkpoint complete.
        for is_turn in (not state.is_world_process_zero, state.is_world_process_zero):
            if dist.is_available() and dist.is_initialized():
                dist.barrier()
            if is_turn:
                reporting.report_checkpoint(state.global_step)
        self._exit_if_stopping()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._exit_if_stopping()
        # From the history, because the evaluation that counts may have been another attempt's.
        evaluations = {entry["step"]: scores for entry in state.log_history if (scores := _scores(entry))}
        step = state.best_global_step if args.load_best_model_at_end else max(evaluations, default=None)
        if step in evaluations:
            reporting.report_result(evaluations[step])

    def _exit_if_stopping(self) -> None:
        """The rest of the script would take the model for trained. The launcher knows that it was told to stop."""
        if self._is_stopping:
            raise SystemExit(0)


def _report_progress(state: TrainerState) -> None:
    # The Trainer counts tokens only with `include_num_input_tokens_seen`, which costs it a collective for each batch.
    tokens = state.num_input_tokens_seen or None
    reporting.report_progress(state.global_step, state.max_steps, epoch=state.epoch, tokens=tokens)


def _numbers(logs: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in logs.items() if isinstance(value, int | float)}


def _scores(logs: Mapping[str, Any]) -> dict[str, float]:
    return {
        name.removeprefix("eval_"): value
        for name, value in _numbers(logs).items()
        if name.startswith("eval_") and not name.endswith(_TIMINGS)
    }
