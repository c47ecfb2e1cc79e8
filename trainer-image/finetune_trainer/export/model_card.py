"""Writes a model's README.md."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

import yaml

from finetune_api.base import is_bucket_url
from finetune_api.messages import one_line, printable
from finetune_api.names import SETTINGS_FILE
from finetune_api.status import JobWarning
from finetune_trainer.export.report import FinishedRun
from finetune_trainer.tasks.generative import GenerativeTask
from finetune_trainer.training.history import History
from finetune_trainer.training.preparation import PreparedData

_LISTED_FILES = 20


def model_card(run: FinishedRun, adapter_of: str | None = None) -> str:
    """It has the front matter that the Hugging Face hub reads. An adapter's card is given its base model."""
    recipe, task, scores = run.recipe, run.data.task, run.scores
    facts: dict[str, object] = dict(task.card) | ({"library_name": "peft"} if adapter_of else {})
    if not (is_bucket_url(base := adapter_of or recipe.model) or Path(base).exists()):
        facts["base_model"] = base
    chosen = f", the best by `{recipe.training.best_metric}`" if recipe.training.best_metric else ""
    trust = ", trust_remote_code=True" if recipe.trust_remote_code else ""
    training = recipe.training.with_defaults() | {"maxLength": task.max_length}
    # The job may have been edited since the steps were taken.
    del training["precision"]
    if list(run.history.precisions) == [1]:
        training["precision"] = run.history.precisions[1]
    files = run.provenance["data"]
    sections = [
        f"---\n{_as_yaml(facts)}---",
        f"# {'A LoRA adapter' if adapter_of else 'A model'} for {task.name.replace('-', ' ')}",
        f"Trained for {run.history.step} steps on {run.data.summary.train_examples} examples"
        f"{_precisions(run.history)}. These are the weights of step {run.model_step}{chosen}. "
        "The licences of the base model and of the data apply.",
        "## Scores",
        _scores(scores.metrics, run.data) if scores else "The model was not evaluated.",
        *_warnings(run.warnings),
        "## Use",
        _fenced("python", _adapter_usage(run, trust) if adapter_of else task.usage(trust)),
        f"It was trained on at most {task.max_length} tokens at a time."
        + ("" if isinstance(task, GenerativeTask) else " `finetune predict` cuts texts in the same way."),
        "## Recipe",
        _fenced("yaml", _as_yaml(recipe.as_written() | {"training": training})),
        "## Provenance",
        _fenced("yaml", printable(_as_yaml(run.provenance | {"data": files[:_LISTED_FILES]}))),
    ]
    if len(files) > _LISTED_FILES:
        sections.append(f"`{SETTINGS_FILE}` lists all {len(files)} data files.")
    return "\n\n".join(sections) + "\n"


def _adapter_usage(run: FinishedRun, options: str) -> str:
    task, imports = run.data.task, [run.data.task.auto_model.__name__]
    options += "".join(f", {name}={value!r}" for name, value in task.config_changes().items() if name == "id2label")
    is_generative = isinstance(task, GenerativeTask)
    imports += ["AutoTokenizer", "GenerationConfig"] if is_generative else ["AutoTokenizer"]
    if run.recipe.quantization:
        imports.append("BitsAndBytesConfig")
        options += ', quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")'
    return (
        f"from peft import PeftConfig, PeftModel\nfrom transformers import {', '.join(imports)}\n\n"
        "config = PeftConfig.from_pretrained(folder)\n"
        f"base = {imports[0]}.from_pretrained(config.base_model_name_or_path, revision=config.revision{options})\n"
        + ("base.generation_config = GenerationConfig.from_pretrained(folder)\n" if is_generative else "")
        + "model, tokenizer = PeftModel.from_pretrained(base, folder), AutoTokenizer.from_pretrained(folder)\n"
    )


def _precisions(history: History) -> str:
    """Says how the steps were computed, which need not be what the recipe asks for now."""
    parts = [name if step == 1 else f"{name} from step {step}" for step, name in history.precisions.items()]
    return f", in {' and in '.join(parts)}" if parts else ""


def _scores(metrics: dict[str, float], data: PreparedData) -> str:
    rows = "".join(f"\n| {name} | {value:.4f} |" for name, value in metrics.items())
    table = f"On {len(data.eval_examples)} evaluation examples:\n\n| metric | value |\n| --- | --- |{rows}"
    if (positive := data.task.positive_label) is None:
        return table
    ticks, space = _backticks(positive, 1), " " if "`" in positive else ""
    return f"{table}\n\nThe positive class of f1 is {ticks}{space}{one_line(positive)}{space}{ticks}."


def _warnings(found: Sequence[JobWarning]) -> list[str]:
    """In a code block, since they quote the data."""
    texts = (textwrap.fill(f"{one.reason}: {one.message}", 100, break_long_words=False) + "\n" for one in found)
    return ["## Warnings", _fenced("text", printable("\n".join(texts)))] if found else []


def _as_yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def _fenced(language: str, text: str) -> str:
    fence = _backticks(text, 3)
    return f"{fence}{language}\n{text}{fence}"


def _backticks(text: str, least: int) -> str:
    """More than any run of them in the text."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
