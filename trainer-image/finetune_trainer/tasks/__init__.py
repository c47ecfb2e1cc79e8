"""The tasks. A new one is a folder or file here, a line below, and its name in the API's `TaskName`."""

from finetune_trainer.tasks.classification.task import Classification
from finetune_trainer.tasks.question_answering.task import QuestionAnswering
from finetune_trainer.tasks.task import AnyTask

TASKS: dict[str, type[AnyTask]] = {task.name: task for task in (QuestionAnswering, Classification)}
