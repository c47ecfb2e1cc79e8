"""A model of your own under the stock Trainer, on two processes. It keeps the epoch with the best F1.

    python examples/python/roberta_qa.py DATA OUTPUT

DATA is a folder with train.jsonl and validation.jsonl, whose rows are like SQuAD's.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import load_dataset
from transformers import AutoModel, AutoTokenizer, EvalPrediction, Trainer, TrainingArguments, set_seed

from finetune_client import Client
from finetune_trainer import latest_checkpoint, output_folder
from finetune_trainer.callback import FineTuneCallback

MAX_LENGTH = 384


class SpanFinder(torch.nn.Module):
    """RoBERTa with a head of two layers."""

    def __init__(self, encoder: str) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(encoder, add_pooling_layer=False)
        width = self.encoder.config.hidden_size
        self.head = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.GELU(), torch.nn.Linear(width, 2))

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        logits = self.head(self.encoder(input_ids, attention_mask).last_hidden_state)  # rows, tokens, 2
        logits = logits.masked_fill(attention_mask[..., None] == 0, -1e4)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "spans": logits.argmax(dim=1)}


def encode(example: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    row = tokenizer(example["question"], example["context"], truncation="only_second", max_length=MAX_LENGTH)
    first = example["answers"]["answer_start"][0]
    last = first + len(example["answers"]["text"][0]) - 1
    span = [row.char_to_token(character, sequence_index=1) for character in (first, last)]
    return {**row, "labels": [0, 0] if None in span else span}


def token_f1(scored: EvalPrediction) -> dict[str, float]:
    """The overlap of the predicted and the true span, in tokens."""
    (start, end), (true_start, true_end) = np.transpose(scored.predictions), np.transpose(scored.label_ids)
    shared = (np.minimum(end, true_end) - np.maximum(start, true_start) + 1).clip(min=0)
    return {"f1": float(np.mean(200 * shared / ((end - start + 1).clip(min=0) + true_end - true_start + 1)))}


def train(encoder: str, data: str, epochs: int, rate: float) -> dict[str, Any]:
    checkpoints = output_folder() / "checkpoints"
    arguments = TrainingArguments(
        str(checkpoints),
        num_train_epochs=epochs,
        learning_rate=rate,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        load_best_model_at_end=True,
        metric_for_best_model="f1",
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(encoder)
    splits = load_dataset(data)
    splits = splits.map(encode, fn_kwargs={"tokenizer": tokenizer}, remove_columns=splits["train"].column_names)
    trainer = Trainer(
        SpanFinder(encoder),
        arguments,
        train_dataset=splits["train"],
        eval_dataset=splits["validation"],
        processing_class=tokenizer,
        compute_metrics=token_f1,
        callbacks=[FineTuneCallback()],
    )
    trainer.train(resume_from_checkpoint=latest_checkpoint())
    trainer.save_model(str(output_folder() / "model"))
    scores = [entry["eval_f1"] for entry in trainer.state.log_history if "eval_f1" in entry]
    return {"f1 by epoch": scores, "f1 of the kept model": trainer.evaluate()["eval_f1"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("output", help="a folder or a bucket URL")
    parser.add_argument("--encoder", default="FacebookAI/roberta-base")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rate", type=float, default=3e-5)
    given = parser.parse_args()
    func_args = {
        "encoder": given.encoder,
        "data": str(given.data.absolute()),
        "epochs": given.epochs,
        "rate": given.rate,
    }
    # On a cluster: Client(), and volumes= for the data.
    print(Client(backend="local").run(train, func_args=func_args, processes_per_node=2, output=given.output))
