"""What runs in a training pod. Only the names in `__all__` are public, and `finetune_trainer.callback`."""

from finetune_trainer.script.reporting import (
    latest_checkpoint,
    output_folder,
    report_checkpoint,
    report_metrics,
    report_progress,
    report_result,
    should_stop,
)

__all__ = [
    "latest_checkpoint",
    "output_folder",
    "report_checkpoint",
    "report_metrics",
    "report_progress",
    "report_result",
    "should_stop",
]
