"""One package for each task. To add a task, add its package here and its entry in `finetune_api.tasks.TASKS`.

The package has the task's name with underscores, and its module `task` defines `TASK`, a subclass of `task.Task`.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from finetune_trainer.tasks.task import AnyTask


def task_type(name: str) -> "type[AnyTask]":
    """Imports on demand, so that `finetune init` can use a task's reader without torch."""
    found: type[AnyTask] = importlib.import_module(f"{__name__}.{name.replace('-', '_')}.task").TASK
    return found
