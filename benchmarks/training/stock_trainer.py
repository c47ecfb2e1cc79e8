"""The peer: runs a job file's recipe through the stock Trainer, as the tutorials do or at its best.

python -m benchmarks.training.stock_trainer tutorial|tuned|compiled JOB.json
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.training.workloads import GROUPED_BATCHES, Example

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


def encode(example: Example, tokenizer: Any, **options: Any) -> dict[str, Any]:
    if "text" in example:
        return {**tokenizer(example["text"], truncation=True, **options), "labels": example["label"]}
    tokens = tokenizer(example["question"], example["context"], truncation="only_second", **options)
    answer = example["answers"][0]
    edges = answer["answer_start"], answer["answer_start"] + len(answer["text"]) - 1
    start, end = (tokens.char_to_token(edge, sequence_index=1) or 0 for edge in edges)
    return {**tokens, "start_positions": start, "end_positions": end}


def train(recipe: dict[str, Any], scratch: str, style: str) -> dict[str, Any]:
    settings, is_tuned = recipe["training"], style != "tutorial"
    is_tuned_for_gpu = is_tuned and recipe["onGpu"]
    transformers.set_seed(settings["seed"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe["model"])
    options = {"max_length": settings["maxLength"], "padding": False if is_tuned else "max_length"}
    rows: dict[str, Any] = {
        part: [encode(json.loads(line), tokenizer, **options) for line in Path(path).read_text().splitlines()]
        for part, path in recipe["data"].items()
    }
    answers = recipe["task"] == "question-answering"
    kind = transformers.AutoModelForQuestionAnswering if answers else transformers.AutoModelForSequenceClassification
    arguments = transformers.TrainingArguments(
        output_dir=scratch,
        per_device_train_batch_size=settings["globalBatchSize"],
        max_steps=settings["maxSteps"],
        learning_rate=settings["learningRate"],
        weight_decay=0.01,
        seed=settings["seed"],
        bf16=settings["precision"] == "bf16",
        fp16=settings["precision"] == "fp16",
        use_cpu=not recipe["onGpu"],
        optim="adamw_torch_fused",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        torch_compile=style == "compiled",
        **(_BEST_ON_A_GPU if is_tuned_for_gpu else {}),
    )
    trainer = (TightlyGrouping if is_tuned else transformers.Trainer)(
        kind.from_pretrained(recipe["model"], attn_implementation="sdpa"),
        arguments,
        transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8 if is_tuned_for_gpu else None),
        rows["train"],
        callbacks=[StepLog(settings.get("logEverySteps"))],
    )
    trainer.train()
    if "eval" not in rows:
        return {}
    scored: Any = trainer.predict(sorted(rows["eval"], key=lambda row: len(row["input_ids"])))  # type: ignore[arg-type]
    return {"metrics": {"accuracy": float((scored.predictions.argmax(-1) == scored.label_ids).mean())}}


def main(style: str, job_file: str) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    spec = json.loads(Path(job_file).read_text())["spec"]
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        result = train(spec["recipe"] | {"onGpu": "resources" in spec}, scratch, style)
    print(json.dumps({"status": {"result": result}}))


if __name__ == "__main__":
    main(*sys.argv[1:])
