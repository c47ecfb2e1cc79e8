"""`spec.recipe`: what to train, on what, and how.

The trainer applies these defaults, not the API server. A stored job therefore holds only what its
user wrote, and an older trainer is never sent a field that it does not know.
"""

from typing import Annotated, Literal

from pydantic import Field

from finetune_api.base import Location, Model, Rule, ShortText, no_url

TaskName = Literal["question-answering", "text-classification"]
Schedule = Literal["linear", "cosine", "constant"]
ColumnChoice = Annotated[int, Field(ge=0)] | ShortText
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]


class Columns(Model):
    text: ColumnChoice | None = None
    """Classification: the text."""
    text_pair: ColumnChoice | None = None
    """Classification: the second text of a pair."""
    label: ColumnChoice | None = None
    """Classification: the class."""
    question: ColumnChoice | None = None
    """Question answering: the question."""
    context: ColumnChoice | None = None
    """Question answering: the passage that holds the answer."""
    answers: ColumnChoice | None = None
    """Question answering: the answers, each with `text` and `answer_start`."""
    id: ColumnChoice | None = None
    """What names an example in predictions.jsonl. Without one, its position in the file does."""


class Data(Model):
    train: Location
    """The training file: JSON Lines, a JSON list or nested SQuAD JSON, plain or compressed."""
    eval: Location | None = None
    """The evaluation file. With neither this nor `evalFraction`, no evaluation is done."""
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """A seeded random share of `train` that is held out for evaluation, stratified by class."""
    max_train_examples: Count | None = None
    """Trains on a seeded random sample of this size, taken after the split."""
    max_eval_examples: Count | None = None
    """Evaluates on a seeded random sample of this size, taken after the split."""
    columns: Columns = Field(default_factory=Columns)
    """The columns to read, each by name or by position from 0. Those left out are found by name."""
    label_names: Annotated[list[ShortText], Field(min_length=2, max_length=1000)] | None = None
    """Classification: names for the labels 0, 1 and so on, or the order of labels that are words."""
    positive_label: int | ShortText | None = None
    """Classification: the class that a binary F1 is about. Unset, it is the second of the two."""

    rules = (
        no_url("train"),
        no_url("eval"),
        Rule(
            "set eval or evalFraction, not both",
            "!(has(self.eval) && has(self.evalFraction))",
            lambda data: data.eval is None or data.eval_fraction is None,
        ),
        Rule(
            "maxEvalExamples needs eval or evalFraction",
            "!has(self.maxEvalExamples) || has(self.eval) || has(self.evalFraction)",
            lambda data: data.max_eval_examples is None or bool(data.eval or data.eval_fraction),
        ),
    )


class Training(Model):
    epochs: Annotated[float, Field(ge=0, le=10_000)] = 3
    """Passes over the training data. 0 only evaluates."""
    max_steps: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None
    """Optimizer steps, in place of `epochs`. 0 only evaluates."""
    global_batch_size: Count = 32
    """Rows in one optimizer step, over all processes."""
    micro_batch_size: Count | None = None
    """The most rows in one pass of one process. It changes the memory needed, not the gradient."""
    learning_rate: Annotated[float, Field(gt=0)] = 5e-5
    """The peak learning rate of AdamW."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """AdamW's weight decay. Biases and normalisation weights have none."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0
    """The share of the steps over which the learning rate rises to its peak."""
    schedule: Schedule = "linear"
    """How the learning rate falls after the warm-up."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1
    """Gradients are clipped to this norm. 0 turns clipping off."""
    max_length: Annotated[int, Field(ge=16, le=1_000_000)] | None = None
    """Tokens in a row. Unset: 384 for question answering, else 512, or the model's limit if lower."""
    doc_stride: Annotated[int, Field(ge=0, le=1_000_000)] | None = None
    """Question answering: tokens that two windows share. Unset: 128, or a third of a shorter row."""
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Replaces every dropout probability of the model."""
    seed: Annotated[int, Field(ge=0, le=2**32 - 1)] = 42
    """Seeds the split, the samples, the order of rows, the new head and dropout."""
    log_every_steps: Count | None = None
    """Steps between two lines in the log. Unset, there is a line every 10 seconds."""

    rules = (
        Rule(
            "set epochs or maxSteps, not both",
            "!(has(self.epochs) && has(self.maxSteps))",
            lambda training: training.max_steps is None or "epochs" not in training.model_fields_set,
        ),
        Rule(
            "docStride must be less than maxLength",
            "!has(self.docStride) || !has(self.maxLength) || self.docStride < self.maxLength",
            lambda training: (
                None in (training.doc_stride, training.max_length) or training.doc_stride < training.max_length
            ),
        ),
    )


def _only_for(task: TaskName, path: str) -> Rule:
    steps = path.split(".")
    is_set = " && ".join(f"has(self.{'.'.join(steps[:depth])})" for depth in range(1, len(steps) + 1))

    def holds(recipe: "Recipe") -> bool:
        written = recipe.as_written()
        for step in steps[:-1]:
            written = written.get(step, {})
        return recipe.task == task or steps[-1] not in written

    return Rule(f"{path} is only for the task {task}", f"self.task == '{task}' || !({is_set})", holds)


class Recipe(Model):
    task: TaskName
    """What the model learns."""
    model: Location
    """The model to start from: its name on the Hugging Face hub, or a folder."""
    revision: ShortText | None = None
    """A branch, tag or commit of the model on the hub."""
    data: Data
    """The examples to train and evaluate on."""
    training: Training = Field(default_factory=Training)
    """The settings of the optimizer and the batches."""

    rules = (
        no_url("model"),
        _only_for("question-answering", "training.docStride"),
        _only_for("question-answering", "data.columns.question"),
        _only_for("question-answering", "data.columns.context"),
        _only_for("question-answering", "data.columns.answers"),
        _only_for("text-classification", "data.columns.text"),
        _only_for("text-classification", "data.columns.textPair"),
        _only_for("text-classification", "data.columns.label"),
        _only_for("text-classification", "data.labelNames"),
        _only_for("text-classification", "data.positiveLabel"),
    )
