"""The peer: runs a job file's recipe through the stock Trainer, as the tutorials do or at its best.

Embeddings go through its subclass in sentence-transformers. A run that is scored keeps its random batches.

python -m benchmarks.training.stock_trainer tutorial|tuned|compiled JOB.json
"""

import contextlib
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.training.workloads import GROUPED_BATCHES, Example, texts_of

_IGNORED = -100
_BEST_ON_A_GPU: dict[str, Any] = {
    "dataloader_num_workers": 2,
    "dataloader_persistent_workers": True,
    "dataloader_prefetch_factor": 8,
    "accelerator_config": {"non_blocking": True},
    "logging_nan_inf_filter": False,  # it reads the loss, and so waits for the GPU, in every step
}


class TightlyGrouping(transformers.Trainer):
    """Left alone, the Trainer groups a small sample more loosely than a whole data set."""

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        lengths = [len(row["input_ids"]) for row in train_dataset]
        return get_length_grouped_indices(lengths, self.args.train_batch_size, GROUPED_BATCHES)


class StepLog(transformers.TrainerCallback):
    def __init__(self, pause_every: int | None) -> None:
        self._pause_every = pause_every

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        pauses = self._pause_every and state.global_step % self._pause_every == 0
        if pauses or state.global_step in (1, state.max_steps):
            if args.device.type == "cuda":
                torch.cuda.synchronize()
            print(f"step {state.global_step}/{state.max_steps}", file=sys.stderr, flush=True)
        if pauses and not sys.stdin.readline():
            control.should_training_stop = True


def encode(example: Example, tokenizer: Any, classes: Sequence[Any], **options: Any) -> dict[str, Any]:
    if "tokens" in example:
        tokens = tokenizer(example["tokens"], is_split_into_words=True, truncation=True, **options)
        words = tokens.word_ids()
        firsts = (None if word == before else word for before, word in zip([None, *words], words, strict=False))
        return {
            **tokens,
            "labels": [_IGNORED if word is None else classes.index(example["tags"][word]) for word in firsts],
        }
    if "text" in example:
        labels = [float(one in example["labels"]) for one in classes] if "labels" in example else example["label"]
        return {**tokenizer(*texts_of(example), truncation=True, **options), "labels": labels}
    tokens = tokenizer(example["question"], example["context"], truncation="only_second", **options)
    answer = example["answers"][0]
    edges = answer["answer_start"], answer["answer_start"] + len(answer["text"]) - 1
    start, end = (tokens.char_to_token(edge, sequence_index=1) or 0 for edge in edges)
    return {**tokens, "start_positions": start, "end_positions": end}


def arguments_for(recipe: dict[str, Any], scratch: str, style: str) -> dict[str, Any]:
    settings = recipe["training"]
    return {
        "output_dir": scratch,
        "per_device_train_batch_size": settings["globalBatchSize"],
        "per_device_eval_batch_size": settings["globalBatchSize"],
        "max_steps": settings["maxSteps"],
        "learning_rate": settings["learningRate"],
        "weight_decay": 0.01,
        "seed": settings["seed"],
        "bf16": settings["precision"] == "bf16",
        "fp16": settings["precision"] == "fp16",
        "use_cpu": not recipe["onGpu"],
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "torch_compile": style == "compiled",
    } | (_BEST_ON_A_GPU if style != "tutorial" and recipe["onGpu"] else {})


def _model(recipe: dict[str, Any], class_count: int) -> Any:
    sequence = transformers.AutoModelForSequenceClassification
    heads: dict[str, tuple[Any, dict[str, Any]]] = {
        "question-answering": (transformers.AutoModelForQuestionAnswering, {}),
        "token-classification": (transformers.AutoModelForTokenClassification, {"num_labels": class_count}),
        "text-classification": (sequence, {}),
        "multi-label-classification": (
            sequence,
            {"num_labels": class_count, "problem_type": "multi_label_classification"},
        ),
        "text-regression": (sequence, {"num_labels": 1}),
    }
    kind, head = heads[recipe["task"]]
    return kind.from_pretrained(recipe["model"], attn_implementation="sdpa", **head)


def _scores(task: str, logits: Any, labels: Any, classes: Sequence[Any]) -> dict[str, float]:
    from scipy import stats
    from sklearn import metrics

    if task == "token-classification":
        from seqeval.metrics import f1_score

        tags = (
            [np.take(classes, row[true != _IGNORED]).tolist() for row, true in zip(rows, labels, strict=True)]
            for rows in (labels, logits.argmax(-1))
        )
        return {"f1": float(f1_score(*tags))}
    if task == "multi-label-classification":
        return {"f1": float(metrics.f1_score(labels, logits > 0, average="micro"))}
    if task == "text-regression":
        return {"spearman": float(stats.spearmanr(labels, logits.ravel())[0])}
    return {"accuracy": float(metrics.accuracy_score(labels, logits.argmax(-1)))}


def train(recipe: dict[str, Any], data: dict[str, list[Example]], scratch: str, style: str) -> dict[str, float]:
    settings, is_tuned = recipe["training"], style != "tutorial"
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe["model"])
    classes = sorted({one for part in data.values() for x in part for one in x.get("tags") or x.get("labels", ())})
    options = {"max_length": settings["maxLength"], "padding": False if is_tuned else "max_length"}
    rows: dict[str, Any] = {part: [encode(x, tokenizer, classes, **options) for x in own] for part, own in data.items()}
    is_per_token = recipe["task"] == "token-classification"
    collator = transformers.DataCollatorForTokenClassification if is_per_token else transformers.DataCollatorWithPadding
    trainer = (TightlyGrouping if is_tuned and "eval" not in rows else transformers.Trainer)(
        _model(recipe, len(classes)),
        transformers.TrainingArguments(**arguments_for(recipe, scratch, style)),
        collator(tokenizer, pad_to_multiple_of=8 if is_tuned and recipe["onGpu"] else None),
        rows["train"],
        callbacks=[StepLog(settings.get("logEverySteps"))],
    )
    trainer.train()
    if "eval" not in rows:
        return {}
    scored: Any = trainer.predict(sorted(rows["eval"], key=lambda row: len(row["input_ids"])))  # type: ignore[arg-type]
    return _scores(recipe["task"], scored.predictions, scored.label_ids, classes)


def train_embeddings(
    recipe: dict[str, Any], data: dict[str, list[Example]], scratch: str, style: str
) -> dict[str, float]:
    """Its tutorials already pad each batch to its longest text, so tuning adds only the grouping."""
    import datasets
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer import evaluation, losses

    model: Any = library.SentenceTransformer(recipe["model"], model_kwargs={"attn_implementation": "sdpa"})
    model.max_seq_length, size = recipe["training"]["maxLength"], recipe["training"]["globalBatchSize"]
    lengths = [len(model.tokenizer(*texts_of(example))["input_ids"]) for example in data["train"]]

    class Grouping(library.SentenceTransformerTrainer):
        def get_batch_sampler(self, *_: Any, **__: Any) -> Any:
            order = get_length_grouped_indices(lengths, size, GROUPED_BATCHES)
            return torch.utils.data.BatchSampler(order, size, drop_last=False)

    (Grouping if style != "tutorial" and "eval" not in data else library.SentenceTransformerTrainer)(
        model,
        library.SentenceTransformerTrainingArguments(**arguments_for(recipe, scratch, style)),
        datasets.Dataset.from_list(data["train"]),
        loss=losses.CoSENTLoss(model),
        callbacks=[StepLog(None)],
    ).train()
    if "eval" not in data:
        return {}
    columns = ([example[role] for example in data["eval"]] for role in ("text", "textPair", "label"))
    evaluator: Any = evaluation.EmbeddingSimilarityEvaluator
    return {"spearman": evaluator(*columns, write_csv=False)(model)["spearman_cosine"]}


def read_job(job_file: str) -> tuple[dict[str, Any], dict[str, list[Example]]]:
    """Returns the recipe and its data, and seeds the generators."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    spec = json.loads(Path(job_file).read_text())["spec"]
    recipe = spec["recipe"] | {"onGpu": "resources" in spec}
    transformers.set_seed(recipe["training"]["seed"])
    data = {part: list(map(json.loads, Path(path).read_text().splitlines())) for part, path in recipe["data"].items()}
    return recipe, data


def main(style: str, job_file: str) -> None:
    recipe, data = read_job(job_file)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        metrics = (train_embeddings if recipe["task"] == "embedding" else train)(recipe, data, scratch, style)
    print(json.dumps({"status": {"result": {"metrics": metrics}}}))


if __name__ == "__main__":
    main(*sys.argv[1:])
