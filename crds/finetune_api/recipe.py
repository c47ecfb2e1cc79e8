"""`spec.recipe`: what to train, on what, and how.

The trainer applies these defaults, not the API server. A stored job therefore holds only what its
user wrote, and an older trainer is never sent a field that it does not know.
"""

import functools
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, create_model
from pydantic.alias_generators import to_snake

from finetune_api.base import BUCKET_SCHEMES, JsonObject, Location, Model, Rule, ShortText, no_url
from finetune_api.tasks import LISTS_OF_COLUMNS, METRICS, TASKS

Schedule = Literal["linear", "cosine", "constant"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
HUB_SCHEME = "hf://"
LORA_LEARNING_RATE = 2e-4
ColumnChoice = Annotated[int, Field(ge=0)] | ShortText
LabelValue = int | Annotated[str, Field(max_length=253)]
Locations = Annotated[list[Location], Field(min_length=1, max_length=100)]
Purpose = Literal["train", "eval", "predict"]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]


def _columns_model() -> type[Model]:
    titles: dict[str, dict[str, list[str]]] = {}
    for task in TASKS.values():
        for name, meaning in task.columns.items():
            titles.setdefault(name, {}).setdefault(meaning, []).append(task.title)
    texts = {
        name: " ".join(f"{', '.join([first, *map(str.lower, rest)])}: {what}." for what, (first, *rest) in own.items())
        for name, own in titles.items()
    }
    texts["id"] = "What names an example in predictions.jsonl. Without one, its position in the file does."
    several = Annotated[list[ColumnChoice], Field(min_length=2, max_length=1000)]
    fields: JsonObject = {
        to_snake(name): ((several if name in LISTS_OF_COLUMNS else ColumnChoice) | None, Field(None, description=text))
        for name, text in texts.items()
    }
    return create_model("Columns", __base__=Model, __module__=__name__, **fields)


if TYPE_CHECKING:
    TaskName = str
    Metric = str
    Columns = Model
else:
    TaskName, Metric, Columns = Literal[*TASKS], Literal[*METRICS], _columns_model()


def _either(one: str, other: str) -> Rule:
    return Rule(
        f"set {one} or {other}, not both",
        f"!(has(self.{one}) && has(self.{other}))",
        lambda model: not (getattr(model, to_snake(one)) is not None and getattr(model, to_snake(other)) is not None),
    )


def _no_urls(field: str) -> Rule:
    schemes = (*BUCKET_SCHEMES, HUB_SCHEME)
    is_allowed = " || ".join(["!at.contains('://')", *(f"at.startsWith('{scheme}')" for scheme in schemes)])
    return Rule(
        f"{field} cannot have a URL other than {', '.join(schemes)}: put the files on a volume",
        f"!has(self.{field}) || self.{field}.all(at, {is_allowed})",
        lambda data: all("://" not in at or at.startswith(schemes) for at in getattr(data, to_snake(field)) or []),
    )


class Data(Model):
    train: Location | None = None
    """A file, folder, glob, bucket URL or `hf://owner/name[/config][:split]`. Evaluating alone needs none."""
    eval: Location | None = None
    """The evaluation data, given like `train`. With neither this nor `evalFraction`, no evaluation is done."""
    train_files: Locations | None = None
    """Several locations, in place of `train`. They are read in this order."""
    eval_files: Locations | None = None
    """Several locations, in place of `eval`."""
    predict: Location | None = None
    """Data with no labels, given like `train`. All nodes score it at the end, into `scored.jsonl` in the output."""
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """About this share of `train` is held out for evaluation. A row's side depends on its text and the seed alone."""
    max_train_examples: Count | None = None
    """Trains on a seeded random sample of this size, taken after the split."""
    max_eval_examples: Count | None = None
    """Evaluates on a seeded random sample of this size, taken after the split."""
    columns: Columns = Field(default_factory=Columns)
    """The columns to read, each by name or by position from 0. Those left out are found by name."""
    header: bool | None = None
    """Whether a CSV or TSV file has a row of column names. Unset, the file's first rows decide."""
    encoding: ShortText | None = None
    """Of text files, by Python's name for it, such as `cp1250`. Unset: UTF-8. A byte-order mark overrides it."""
    unlabelled: Annotated[list[LabelValue], Field(max_length=64)] | None = None
    """The labels that mark a row as having none, with `""` for a blank. With `[]`, -1 and N/A are classes."""
    blank_answers: Literal["unanswerable", "unlabelled"] | None = None
    """Question answering: whether a blank answer means that the context has none, or that the row is to be skipped."""
    label_names: Annotated[list[ShortText], Field(min_length=2, max_length=1000)] | None = None
    """Names for the labels or tags 0, 1 and so on, or the order of those that are words."""
    label_separator: Annotated[str, Field(min_length=1, max_length=8)] | None = None
    """Multi-label: what stands between the labels in a text such as `billing,refund`."""
    positive_label: int | ShortText | None = None
    """Classification: the class of a binary F1. Unset: 1, true, yes, pos, the second name, or else the rarer."""
    system_prompt: Annotated[str, Field(min_length=1, max_length=16_384)] | None = None
    """Generation: the system prompt of the rows that have none."""
    cache_dir: Location | None = None
    """A folder on a volume that keeps hub downloads and tokenised data, for restarts and for other jobs."""

    rules = (
        no_url("train", but=(*BUCKET_SCHEMES, HUB_SCHEME)),
        no_url("eval", but=(*BUCKET_SCHEMES, HUB_SCHEME)),
        no_url("predict", but=(*BUCKET_SCHEMES, HUB_SCHEME)),
        no_url("cacheDir"),
        _no_urls("trainFiles"),
        _no_urls("evalFiles"),
        _either("train", "trainFiles"),
        _either("eval", "evalFiles"),
        _either("eval", "evalFraction"),
        _either("evalFiles", "evalFraction"),
        Rule(
            "maxEvalExamples needs eval or evalFraction",
            "!has(self.maxEvalExamples) || has(self.eval) || has(self.evalFiles) || has(self.evalFraction)",
            lambda data: data.max_eval_examples is None or data.is_evaluated,
        ),
    )

    @property
    def locations(self) -> dict[Purpose, list[str]]:
        """Of the purposes that have any, with `train` first."""
        given: dict[Purpose, list[str] | str | None] = {
            "train": self.train_files or self.train,
            "eval": self.eval_files or self.eval,
            "predict": self.predict,
        }
        return {purpose: [at] if isinstance(at, str) else at for purpose, at in given.items() if at}

    def name_of(self, purpose: Purpose) -> str:
        """For messages."""
        first, *others = self.locations[purpose]
        return first + (f" and {len(others)} more" if others else "")

    @property
    def is_evaluated(self) -> bool:
        return bool(self.eval or self.eval_files or self.eval_fraction)


class Training(Model):
    epochs: Annotated[float, Field(ge=0, le=10_000)] = 3
    """Passes over the training data. 0 only evaluates."""
    max_steps: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None
    """Optimizer steps, in place of `epochs`. 0 only evaluates."""
    global_batch_size: Count = 32
    """Rows in one optimizer step, over all processes. For embeddings, pairs."""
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
    """Tokens in a row. Unset: 384 for question answering, 2048 for generation, else 512, or the model's limit."""
    doc_stride: Annotated[int, Field(ge=0, le=1_000_000)] | None = None
    """Tokens that two windows of a long text share. Unset: 128, or a third of a shorter row."""
    max_answer_length: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """Question answering: tokens in a predicted answer. Unset: enough for 99% of the training answers, at least 30."""
    balance_classes: bool | None = None
    """Weights the loss of each class by how rare it is in the training data."""
    class_weights: Annotated[dict[str, Annotated[float, Field(gt=0, le=1e6)]], Field(max_length=1000)] | None = None
    """Weights for the loss, by label. A label that is left out has the weight 1."""
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Replaces every dropout probability of the model."""
    precision: Precision = "auto"
    """Of the training passes. `auto` is the fastest that the hardware has natively. Trained weights stay in fp32."""
    gradient_checkpointing: bool | None = None
    """Computes activations again in the backward pass, to save memory. Unset, it is on when memory needs it."""
    sharding: Literal["auto", "none", "full"] = "auto"
    """`none` is DDP and `full` is FSDP2. `auto` shards when the model and its optimizer do not fit one device."""
    seed: Annotated[int, Field(ge=0, le=2**32 - 1)] = 42
    """Seeds the split, the samples, the order of rows, the new head and dropout."""
    log_every_steps: Count | None = None
    """Steps between two lines in the log. Unset, there is a line every 10 seconds."""
    eval_every_steps: Count | None = None
    """Steps between two evaluations. Unset, there is one after each epoch. There is always one at the end."""
    save_every_steps: Count | None = None
    """Steps between two checkpoints. Unset, there is one every 2 to 10 minutes."""
    keep_checkpoints: Annotated[int, Field(ge=1, le=1000)] = 3
    """How many of the latest checkpoints stay. The best one is kept besides."""
    best_metric: Metric | None = None
    """Exports the model that scored best on this: for `perplexity` and errors, lowest. Unset, the last model."""
    early_stopping_patience: Count | None = None
    """Ends training after this many evaluations in a row that do not improve `bestMetric`."""

    rules = (
        Rule(
            "set epochs or maxSteps, not both",
            "!(has(self.epochs) && has(self.maxSteps))",
            lambda training: training.max_steps is None or "epochs" not in training.model_fields_set,
        ),
        _either("balanceClasses", "classWeights"),
        Rule(
            "docStride must be less than maxLength",
            "!has(self.docStride) || !has(self.maxLength) || self.docStride < self.maxLength",
            lambda training: (
                None in (training.doc_stride, training.max_length) or training.doc_stride < training.max_length
            ),
        ),
        Rule(
            "earlyStoppingPatience needs bestMetric",
            "!has(self.earlyStoppingPatience) || has(self.bestMetric)",
            lambda training: training.early_stopping_patience is None or training.best_metric is not None,
        ),
    )

    @property
    def only_evaluates(self) -> bool:
        return 0 in (self.epochs, self.max_steps)

    def with_defaults(self) -> JsonObject:
        return self.model_dump(mode="json", exclude_none=True, exclude=None if self.max_steps is None else {"epochs"})


def _only_for(path: str, tasks: list[str]) -> Rule:
    steps = path.split(".")
    *has_parents, is_set = (f"has(self.{'.'.join(steps[:depth])})" for depth in range(1, len(steps) + 1))
    *parents, field = map(to_snake, steps)

    def holds(recipe: "Recipe") -> bool:
        parent: Model = functools.reduce(getattr, parents, recipe)
        return recipe.task in tasks or field not in parent.model_fields_set or getattr(parent, field) is None

    message = f"{path} is only for the task {' or '.join(tasks)}"
    return Rule(message, f"!{is_set} || self.task in {tasks}", holds, guard=" && ".join(has_parents) or None)


def _metrics_of(task: str) -> Rule:
    metrics = ["loss", *TASKS[task].metrics]
    return Rule(
        f"training.bestMetric for {task} must be one of {', '.join(metrics)}",
        f"self.task != '{task}' || self.training.bestMetric in {metrics}",
        lambda recipe: recipe.task != task or recipe.training.best_metric in (None, *metrics),
        guard="has(self.training) && has(self.training.bestMetric)",
    )


def _task_rules() -> list[Rule]:
    owners: dict[str, list[str]] = {}
    for name, task in TASKS.items():
        for path in (*task.fields, *(f"data.columns.{column}" for column in task.columns)):
            owners.setdefault(path, []).append(name)
    return [*map(_metrics_of, TASKS), *map(_only_for, owners, owners.values())]


class Export(Model):
    onnx: bool = False
    """Also writes `model/onnx/model.onnx`, and checks it in onnxruntime."""
    merge: bool = True
    """With `lora`, writes the merged `model/` beside `adapter/`."""

    rules = (
        Rule(
            "onnx needs the merged model",
            "!(has(self.onnx) && self.onnx && has(self.merge) && !self.merge)",
            lambda export: export.merge or not export.onnx,
        ),
    )


class Lora(Model):
    rank: Annotated[int, Field(ge=1, le=1024)] = 16
    """The rank of each layer's update."""
    alpha: Annotated[float, Field(gt=0, le=1e6)] = 32
    """The update is scaled by `alpha` over `rank`."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """Of the adapters' inputs."""
    target_modules: Annotated[list[ShortText], Field(min_length=1, max_length=100)] | None = None
    """The linear layers to adapt, by the ends of their names, such as `q_proj`. Unset: all but a head and a router."""


class Generation(Model):
    max_new_tokens: Annotated[int, Field(ge=1, le=1_000_000)] = 256
    """The most tokens in an answer."""


class Recipe(Model):
    task: TaskName
    """What the model learns."""
    model: Location
    """The model to start from: its name on the Hugging Face hub, or a folder or bucket URL with it or an adapter."""
    revision: ShortText | None = None
    """A branch, tag or commit of the model on the hub."""
    trust_remote_code: bool = False
    """Runs the Python code that comes with the model. Pin `revision` with it."""
    chat_template: Annotated[str, Field(min_length=1, max_length=32_768)] | None = None
    """Generation: the text of a Jinja chat template, in place of the model's own. The export has it."""
    data: Data
    """The examples to train and evaluate on."""
    training: Training = Field(default_factory=Training)
    """The settings of the optimizer and the batches."""
    lora: Lora | None = None
    """Trains only low-rank adapters and any head, by default at a `learningRate` of 0.0002. `lora: {}` is enough."""
    quantization: Literal["nf4"] | None = None
    """Holds the frozen linear layers in 4 bits (QLoRA)."""
    generation: Generation | None = None
    """Generation: each evaluation also generates answers, greedily, for `exact_match` and `rouge_l`."""
    export: Export = Field(default_factory=Export)
    """The forms in which the model is written to the output."""

    rules = (
        no_url("model", but=BUCKET_SCHEMES),
        Rule(
            "data.train is needed, unless data.eval is set and training.epochs is 0",
            "has(self.data.train) || has(self.data.trainFiles)"
            " || ((has(self.data.eval) || has(self.data.evalFiles)) && has(self.training) && ("
            "has(self.training.epochs) && self.training.epochs == 0.0"
            " || has(self.training.maxSteps) && self.training.maxSteps == 0))",
            lambda recipe: (
                "train" in recipe.data.locations or ("eval" in recipe.data.locations and recipe.training.only_evaluates)
            ),
        ),
        Rule(
            "training.bestMetric and training.evalEverySteps need data.eval or data.evalFraction",
            "has(self.data.eval) || has(self.data.evalFiles) || has(self.data.evalFraction) || !has(self.training)"
            " || !(has(self.training.bestMetric) || has(self.training.evalEverySteps))",
            lambda recipe: (
                recipe.data.is_evaluated or not (recipe.training.best_metric or recipe.training.eval_every_steps)
            ),
        ),
        Rule(
            "set data.columns.label or data.columns.labels, not both",
            "!(has(self.data.columns) && has(self.data.columns.label) && has(self.data.columns.labels))",
            lambda recipe: not {"label", "labels"} <= recipe.data.columns.as_written().keys(),
        ),
        Rule(
            "quantization and export.merge: false need lora",
            "has(self.lora) || !(has(self.quantization) || has(self.export) && has(self.export.merge)"
            " && !self.export.merge)",
            lambda recipe: recipe.lora is not None or (recipe.export.merge and not recipe.quantization),
        ),
        Rule(
            "a quantized model cannot be sharded: leave out quantization or training.sharding",
            "!(has(self.quantization) && has(self.training) && has(self.training.sharding)"
            " && self.training.sharding == 'full')",
            lambda recipe: not (recipe.quantization and recipe.training.sharding == "full"),
        ),
        Rule(
            "export.onnx is for encoders, and not for the task text-generation",
            "!(self.task == 'text-generation' && has(self.export) && has(self.export.onnx) && self.export.onnx)",
            lambda recipe: not (recipe.task == "text-generation" and recipe.export.onnx),
        ),
        *_task_rules(),
    )

    def with_learning_rate(self) -> Self:
        """Adapters start from zero, and learn too slowly at the rate that suits all weights."""
        if self.lora is None or "learning_rate" in self.training.model_fields_set:
            return self
        training = self.training.model_copy(update={"learning_rate": LORA_LEARNING_RATE})
        return self.model_copy(update={"training": training})
