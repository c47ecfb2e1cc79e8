"""The tasks. A new one is a folder or file here, a line below, and its name in the API's `TaskName`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from finetune_trainer.tasks.task import AnyTask


def __getattr__(name: str) -> "dict[str, type[AnyTask]]":
    """Gives `TASKS` on demand, so that a task's reader can be imported without torch."""
    if name != "TASKS":
        raise AttributeError(name)
    from finetune_trainer.tasks.question_answering.task import QuestionAnswering
    from finetune_trainer.tasks.text_classification.task import Classification

    return {task.name: task for task in (QuestionAnswering, Classification)}
