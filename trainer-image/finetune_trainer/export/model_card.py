"""The model's README.md, with the front matter that the Hugging Face hub reads."""

import re
from importlib.metadata import version
from pathlib import Path

import yaml

from finetune_api.base import is_bucket_url
from finetune_trainer.export.report import Report


def model_card(report: Report) -> str:
    recipe, task, scores = report.recipe, report.data.task, report.scores
    facts: dict[str, object] = {"library_name": "transformers", "pipeline_tag": task.name}
    if not (is_bucket_url(recipe.model) or Path(recipe.model).exists()):
        facts["base_model"] = recipe.model
    chosen = f", the best by `{recipe.training.best_metric}`" if recipe.training.best_metric else ""
    trust = ", trust_remote_code=True" * recipe.trust_remote_code
    loader = task.auto_model.__name__
    training = recipe.training.with_defaults() | {"maxLength": task.max_length}
    sections = [
        f"---\n{_as_yaml(facts)}---",
        f"# A model for {task.name.replace('-', ' ')}",
        f"Trained for {report.history.step} steps on {report.data.summary.train_examples} examples, in "
        f"{report.precision}. These are the weights of step {report.model_step}{chosen}. The licences of the base "
        "model and of the data apply.",
        "## Scores",
        _scores(scores.metrics, len(report.data.eval_examples)) if scores else "The model was not evaluated.",
        "## Use",
        _fenced(
            "python",
            f"from transformers import {loader}, AutoTokenizer\n\n"
            f"model = {loader}.from_pretrained(folder{trust})\n"
            f"tokenizer = AutoTokenizer.from_pretrained(folder{trust})\n",
        ),
        f"It was trained on at most {task.max_length} tokens at a time. `finetune predict` cuts texts in the same way.",
        "## Recipe",
        _fenced("yaml", _as_yaml(recipe.as_written() | {"training": training})),
        "Made with " + ", ".join(f"{n} {version(n)}" for n in ("finetune-operator", "transformers", "torch")) + ".",
    ]
    return "\n\n".join(sections) + "\n"


def _scores(metrics: dict[str, float], examples: int) -> str:
    rows = "".join(f"\n| {name} | {value:.4f} |" for name, value in metrics.items())
    return f"On {examples} evaluation examples:\n\n| metric | value |\n| --- | --- |{rows}"


def _as_yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def _fenced(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"
