"""The peers for LoRA on a chat model: TRL's SFTTrainer at its best, and a plain padded loop with peft.

Both get the same rows, already tokenised, with the loss on the answer alone and no gradient checkpointing.
A run that is timed groups its batches by length, and one that is scored keeps its random batches.

python -m benchmarks.training.chat_peers trl|plain JOB.json
"""

import contextlib
import copy
import itertools
import json
import os
import sys
import tempfile
from types import SimpleNamespace
from typing import Any

import peft
import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.training.stock_trainer import StepLog, arguments_for, read_job
from benchmarks.training.workloads import GROUPED_BATCHES, Example

_IGNORED = -100
_GENERATED_AT_ONCE = 64


def _prompt(example: Example, tokenizer: Any) -> list[int]:
    tokens: list[int] = tokenizer.apply_chat_template(example["messages"][:-1], add_generation_prompt=True)["input_ids"]
    return tokens


def _encode(example: Example, tokenizer: Any) -> dict[str, list[int]]:
    tokens, start = tokenizer.apply_chat_template(example["messages"])["input_ids"], len(_prompt(example, tokenizer))
    tokens = tokens[: tokens.index(tokenizer.eos_token_id, start) + 1]
    return {"input_ids": tokens, "labels": [_IGNORED] * start + tokens[start:]}


def _grouped(rows: list[dict[str, list[int]]], batch_size: int) -> Any:
    return get_length_grouped_indices([len(row["input_ids"]) for row in rows], batch_size, GROUPED_BATCHES)


def _train_with_trl(model: Any, tokenizer: Any, rows: list[Any], recipe: dict[str, Any], scratch: str) -> None:
    import datasets
    from trl.trainer.sft_config import SFTConfig
    from trl.trainer.sft_trainer import SFTTrainer

    settings = recipe["training"]

    class Grouping(SFTTrainer):
        def _get_train_sampler(self, train_dataset: Any = None) -> Any:
            return _grouped(rows, settings["globalBatchSize"])

    options = {"gradient_checkpointing": False, "max_length": settings["maxLength"]}
    (SFTTrainer if "eval" in recipe["data"] else Grouping)(
        model,
        SFTConfig(**arguments_for(recipe, scratch, "tuned"), **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[StepLog(settings.get("logEverySteps"))],
    ).train()


def _train_plainly(model: Any, rows: list[Any], recipe: dict[str, Any]) -> None:
    """It takes logits only where there is a label."""
    settings, device, inner = recipe["training"], model.device, model.train().get_base_model()
    size, steps, weights = settings["globalBatchSize"], settings["maxSteps"], [*filter(_is_trained, model.parameters())]
    order, optimizer = (
        itertools.cycle(_grouped(rows, size)),
        torch.optim.AdamW(weights, settings["learningRate"], fused=True),
    )
    log, control = StepLog(settings.get("logEverySteps")), SimpleNamespace(should_training_stop=False)
    for step in itertools.takewhile(lambda _: not control.should_training_stop, range(1, steps + 1)):
        batch = [rows[index] for index in itertools.islice(order, size)]
        tokens, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in batch], True, fill)
            for name, fill in (("input_ids", 0), ("labels", _IGNORED))
        )
        places = (labels[:, 1:].flatten() != _IGNORED).nonzero()[:, 0]
        with torch.autocast(device.type, torch.bfloat16, enabled=settings["precision"] != "fp32"):
            hidden = inner.model(tokens[:, :-1].to(device), use_cache=False).last_hidden_state.flatten(0, 1)
            logits = inner.lm_head(hidden[places.to(device)])
        torch.nn.functional.cross_entropy(logits.float(), labels[:, 1:].flatten()[places].to(device)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        log.on_step_end(SimpleNamespace(device=device), SimpleNamespace(global_step=step, max_steps=steps), control)


def _is_trained(parameter: torch.Tensor) -> bool:
    return parameter.requires_grad


@torch.no_grad()
def _exact_match(model: Any, tokenizer: Any, examples: list[Example], max_new_tokens: int) -> float:
    """Prompts of one length share a batch, and the tokens that all of them start with are computed once."""
    asked = sorted(((_prompt(x, tokenizer), x["messages"][-1]["content"]) for x in examples), key=lambda x: len(x[0]))
    shared = os.path.commonprefix([prompt[:-1] for prompt, _ in asked])  # noqa: RUF071
    start, right = model.eval()(torch.tensor([shared], device=model.device), use_cache=True).cache, 0
    for length, group in itertools.groupby(asked, lambda pair: len(pair[0])):
        while batch := list(itertools.islice(group, _GENERATED_AT_ONCE)):
            (cache := copy.deepcopy(start)).batch_repeat_interleave(len(batch))
            tokens = torch.tensor([prompt for prompt, _ in batch], device=model.device)
            options = {"attention_mask": torch.ones_like(tokens), "cache": cache, "use_cache": True, "do_sample": False}
            answers = model.generate(tokens, max_new_tokens=max_new_tokens, **options)[:, length:]
            texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
            right += sum(text.strip() == truth for text, (_, truth) in zip(texts, batch, strict=True))
    return 100 * right / len(examples)


def main(peer: str, job_file: str) -> None:
    recipe, data = read_job(job_file)
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe["model"])
    dtype = torch.float32 if recipe["training"]["precision"] == "fp32" else torch.bfloat16
    base: Any = transformers.AutoModelForCausalLM.from_pretrained(
        recipe["model"], dtype=dtype, attn_implementation="sdpa"
    )
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model: Any = peft.get_peft_model(base.to("cuda" if recipe["onGpu"] else "cpu"), adapter)
    rows, metrics = [_encode(example, tokenizer) for example in data["train"]], {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        if peer == "trl":
            _train_with_trl(model, tokenizer, rows, recipe, scratch)
        else:
            _train_plainly(model, rows, recipe)
    if "eval" in data:
        most = recipe["generation"]["maxNewTokens"]
        metrics["exact_match"] = _exact_match(model.merge_and_unload(), tokenizer, data["eval"], most)
    print(json.dumps({"status": {"result": {"metrics": metrics}}}))


if __name__ == "__main__":
    main(*sys.argv[1:])
