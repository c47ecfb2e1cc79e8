"""What a script can tell its job. Any rank may call, and only rank 0 counts. Outside a job the calls do nothing."""

import json
import math
import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsFloat

from finetune_api.messages import MAX_VALUE_BYTES, PEER_LOST
from finetune_api.status import MAX_METRICS, Progress, Result
from finetune_trainer.runtime.channel import (
    FOLDER_VARIABLE,
    HandlesStop,
    ReturnValue,
    RunResult,
    StopRequested,
    TokenRate,
    UploadFinished,
    UploadRequested,
    WorkerChannel,
)
from finetune_trainer.runtime.heartbeat import State, heartbeat
from finetune_trainer.script.trainer_checkpoints import latest_in

OUTPUT_FOLDER_VARIABLE = "FINETUNE_OUTPUT_FOLDER"
_TRACKED_LOSS_SECONDS = 1
_LARGEST_COUNT = 2**53


@dataclass
class _Reported:
    progress: Progress = field(default_factory=lambda: Progress(step=0, total_steps=0, epoch=0))
    first_step: tuple[int, float] | None = None
    loss_tracked_at: float = -math.inf
    token_rate: TokenRate = field(default_factory=TokenRate)


_reported = _Reported()


def output_folder() -> Path:
    """The folder for checkpoints and for `model/`, with what earlier attempts left. Outside a job it is `output`."""
    folder = Path(os.environ.get(OUTPUT_FOLDER_VARIABLE, "output")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def latest_checkpoint(folder: str | os.PathLike[str] | None = None) -> str | None:
    """The last complete checkpoint of a Hugging Face Trainer in the output, for its `resume_from_checkpoint`."""
    found = latest_in(output_folder() if folder is None else Path(folder))
    return str(found) if found else None


def report_progress(
    step: int,
    total_steps: int | None = None,
    *,
    loss: SupportsFloat | None = None,
    epoch: float | None = None,
    tokens: int | None = None,
) -> None:
    """Shows in the status. From the first call on, `stallTimeoutSeconds` without a report ends the attempt.

    `tokens` is the count so far, over all ranks.
    """
    now, before, step = time.monotonic(), _reported.progress, int(_count(step, _reported.progress.step))
    total = int(_count(total_steps, before.total_steps))
    if (counted := _count(tokens, -1)) >= 0:
        _reported.token_rate.mark(now, int(counted))
    _reported.first_step = first, began = _reported.first_step or (step, now)
    _update(
        step=step,
        total_steps=total,
        epoch=round(_count(epoch, before.epoch), 4),
        eta_seconds=round(_count((now - began) * (total - step) / (step - first), 0))
        if first < step <= total
        else None,
    )
    if loss is None:
        return
    note_loss(_number("loss", loss))
    if step == total or now - _reported.loss_tracked_at >= _TRACKED_LOSS_SECONDS:
        _reported.loss_tracked_at = now
        report_metrics({"loss": loss})


def report_metrics(metrics: Mapping[str, SupportsFloat], step: int | None = None) -> None:
    """Goes to the job's trackers, at the step given or else the last one reported."""
    numbers = {str(name): _number(name, value) for name, value in metrics.items()}
    if channel := _channel_of_rank_0():
        heartbeat.beat()
        channel.append_metrics(_reported.progress.step if step is None else int(step), numbers)


def report_checkpoint(step: int) -> None:
    """Says that a checkpoint in `output_folder()` is complete. With a bucket, it returns after the upload."""
    is_first_of_another_node = os.environ.get("LOCAL_RANK") == "0" and os.environ.get("PET_NODE_RANK") != "0"
    if FOLDER_VARIABLE in os.environ and (os.environ["RANK"] == "0" or is_first_of_another_node):
        channel = WorkerChannel.from_environment()
        channel.send(UploadRequested())
        while channel.has(UploadRequested):
            heartbeat.beat()
            time.sleep(0.05)
        if (upload := channel.read(UploadFinished)) and upload.succeeded and _channel_of_rank_0():
            _update(checkpoint_step=int(step))


def report_result(metrics: Mapping[str, SupportsFloat] | None = None, value: Any = None) -> None:
    """Sets `status.result`. `value` is anything that JSON can hold. What a call leaves out stays as it was."""
    if not (channel := _channel_of_rank_0()):
        return
    if metrics is not None:
        numbers = {str(name): _number(name, number) for name, number in metrics.items()}
        finite = [(name, number) for name, number in numbers.items() if math.isfinite(number)]
        channel.send(RunResult(result=Result(metrics=dict(finite[:MAX_METRICS]))))
        left_out = [name if len(name) < 80 else "..." for name in numbers if name not in dict(finite[:MAX_METRICS])]
        message = f"The result lacks {', '.join(left_out[:10])}. Report at most {MAX_METRICS} metrics, all finite."
        channel.warn("MetricsLeftOut", message if left_out else None)
    if value is not None:
        text, constants = _as_json(value), list[str]()
        strict = json.loads(text, parse_constant=constants.append)  # which returns None
        channel.send(ReturnValue(as_json=json.dumps(strict, separators=(",", ":")) if constants else text))
        message = "JSON has no NaN or Infinity, so the result's value has null in their place. Report them as text."
        channel.warn("ValueNotFinite", message if constants else None)


def should_stop() -> bool:
    """Whether to save and exit, because a pod must stop. A script that asks gets no SIGTERM.

    Under `torch.distributed`, mpi4py or MLX the ranks agree on the answer, so all must ask at the same step.
    """
    if FOLDER_VARIABLE not in os.environ:
        return False
    channel = WorkerChannel.from_environment()
    if not channel.has(HandlesStop):
        channel.send(HandlesStop())
    if not _any_rank(channel.has(StopRequested)):
        return False
    if not channel.has(StopRequested):  # or this node would take the script's exit for its success
        channel.send_fault("script", PEER_LOST, "the script stopped, because another node was told to.")
        channel.send(StopRequested())
    return True


def _any_rank(vote: bool) -> bool:
    """By the library through which the script's ranks have joined each other, if there is one."""
    distributed, mpi, mlx = map(sys.modules.get, ("torch.distributed", "mpi4py.MPI", "mlx.core"))
    if distributed and distributed.is_available() and distributed.is_initialized():
        device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
        distributed.all_reduce(votes := sys.modules["torch"].tensor(int(vote), device=device))
        return bool(votes.item())
    if mpi and "PMI_RANK" in os.environ and mpi.Is_initialized() and not mpi.Is_finalized():
        return bool(mpi.COMM_WORLD.allreduce(int(vote)))
    if mlx and "MLX_HOSTFILE" in os.environ:
        return bool(mlx.distributed.all_sum(mlx.array(int(vote)), stream=mlx.cpu).item())
    return vote


def note_loss(loss: float) -> None:
    _update(loss=loss if math.isfinite(loss) else None)


def replay_metrics(metrics: Mapping[str, float], step: int) -> None:
    if channel := _channel_of_rank_0():
        channel.append_metrics(step, metrics, replayed=True)


def note_resumed(step: int) -> None:
    _update(step=step, resumed_from_step=step, checkpoint_step=step)


def _update(**changes: Any) -> None:
    _reported.progress = Progress.model_validate(_reported.progress.model_dump(by_alias=False) | changes)
    if FOLDER_VARIABLE in os.environ and not heartbeat.has_started:
        # Rank 0 alone is judged. The others have a heartbeat so that their stacks can be logged.
        rank = int(os.environ["RANK"])
        heartbeat.start(WorkerChannel.from_environment().folder, rank, State.WAITING if rank else State.WORKING)
    heartbeat.beat()
    if channel := _channel_of_rank_0():
        channel.send_progress(_reported.progress, _reported.token_rate.per_second)


def _channel_of_rank_0() -> WorkerChannel | None:
    return WorkerChannel.from_environment() if FOLDER_VARIABLE in os.environ and os.environ["RANK"] == "0" else None


def _count(value: SupportsFloat | None, otherwise: float) -> float:
    """What the status cannot hold, such as NaN, must not end the training."""
    return float(value) if value is not None and 0 <= float(value) < _LARGEST_COUNT else otherwise


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"the metric {name} must be one number, but is a {type(value).__name__}") from None


def _as_json(value: Any) -> str:
    advice = "Write it to finetune_trainer.output_folder() instead."

    def plain(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if hasattr(item, "tolist"):  # of NumPy or torch
            return item.tolist()
        raise TypeError(f"the result must be JSON, but holds a {type(item).__name__}. {advice}")

    text = json.dumps(value, default=plain, separators=(",", ":"))
    if len(text) > MAX_VALUE_BYTES:
        raise ValueError(f"the result has {len(text)} bytes as JSON, and {MAX_VALUE_BYTES} is the limit. {advice}")
    return text
