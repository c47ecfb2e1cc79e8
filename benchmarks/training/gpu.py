"""Speed on one GPU, with no network or data: full-size models with random weights, on made-up texts of real lengths.

An epoch is the unit, so every trainer sees the same tokens. Each first trains one that is not timed.
"""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import tokenizers
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.training import chat, report
from benchmarks.training.runs import COMMANDS, Job, first_gpu_only
from benchmarks.training.workloads import Example, Workload, chat_of, write_examples

BATCH_SIZE, STEPS_PER_EPOCH = 32, 200
# A chat model's step takes far longer.
CHAT_STEPS_PER_EPOCH = 20
WORKLOAD_NAMES = ("squad", "imdb", "cola", "gsm8k", "banking77")
"""The workloads that can run on synthetic data."""
_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_QUESTION_WORDS = 12
_ARCHITECTURES = {
    "distilbert/distilbert-base-uncased": ("distilbert", 30522),
    "google-bert/bert-base-cased": ("bert", 28996),
}
# In tokens: the middle of each fortieth of 8,000 training examples, sorted by length.
_LENGTHS = {
    "SQuAD": "57 75 90 102 110 115 119 122 125 128 131 134 136 139 142 145 148 151 154 157 "
    "161 164 168 172 175 179 183 188 194 199 204 211 218 226 235 247 262 281 310 364",
    "IMDB": "60 78 96 115 135 145 151 157 161 166 170 175 180 186 192 198 205 213 221 229 "
    "237 246 257 268 281 295 310 328 346 368 397 423 456 490 512 512 512 512 512 512",
    "CoLA": "5 6 7 7 7 8 8 8 8 9 9 9 9 9 10 10 10 10 10 11 11 11 11 11 12 12 12 12 13 13 13 14 14 15 16 16 18 19 21 25",
}
_SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|> {{ m.role }} {{ m.content }} <|im_end|> {% endfor %}"
    "{% if add_generation_prompt %}<|im_start|> assistant {% endif %}"
)
# In tokens: the system prompt, and the middle of each tenth of the questions and of the answers.
_CHAT_LENGTHS = {
    "GSM8K": (16, (33, 39, 45, 49, 54, 59, 65, 71, 82, 101), (58, 72, 84, 95, 107, 120, 136, 153, 178, 232)),
    "Banking77": (553, (6, 8, 9, 10, 11, 12, 13, 15, 19, 34), (3, 4, 5, 5, 5, 6, 7, 8, 9, 11)),
}


@dataclass
class Measured:
    rates: list[float] = field(default_factory=list)
    """Examples a second, in each round."""
    seconds_to_warm_up: float = 0
    gpu_bytes: int = 0


def _peers_of(workload: Workload) -> Sequence[str]:
    return chat.PEERS if workload.is_chat else ("tuned", "compiled")


def _made_up_chats(workload: Workload, folder: Path, precision: str, epochs: int) -> Job:
    special = ["<|im_start|>", "<|im_end|>", "system", "user", "assistant", "?"]
    words = np.array([f"w{number}" for number in range(int(_SMOLLM2_135M["vocab_size"]) - len(special))])
    if not (model := folder / "llama").exists():
        config = AutoConfig.for_model("llama", bos_token_id=0, eos_token_id=1, **_SMOLLM2_135M)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(model)
        vocabulary = {word: number for number, word in enumerate([*special, *words.tolist()])}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokens = {"bos_token": special[0], "eos_token": special[1], "pad_token": special[1]}
        PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **tokens).save_pretrained(model)
    chance, (shared, *lengths) = np.random.default_rng(0), _CHAT_LENGTHS[workload.name]
    system = " ".join(chance.choice(words, shared))
    count = BATCH_SIZE * CHAT_STEPS_PER_EPOCH
    texts = ([" ".join(chance.choice(words, size)) for size in chance.choice(own, count)] for own in lengths)
    examples = [chat_of(question, answer, system) for question, answer in zip(*texts, strict=True)]
    sized = replace(workload, model=str(model), batch_size=BATCH_SIZE, steps=CHAT_STEPS_PER_EPOCH)
    train = write_examples(examples, folder / f"{workload.name}.jsonl")
    return Job(sized, train, sized.lengths(examples), precision, threads=1, on_gpu=True, epochs=epochs)


def made_up(workload: Workload, folder: Path, precision: str, epochs: int) -> Job:
    if workload.is_chat:
        return _made_up_chats(workload, folder, precision, epochs)
    family, vocabulary_size = _ARCHITECTURES[workload.model]
    words = np.array([f"w{number}" for number in range(vocabulary_size - len(_SPECIAL_TOKENS))])
    if not (model := folder / family).exists():
        AutoModel.from_config(AutoConfig.for_model(family, vocab_size=vocabulary_size)).save_pretrained(model)
        (model / "vocab.txt").write_text("\n".join([*_SPECIAL_TOKENS, *words]))
    chance, quantiles = np.random.default_rng(0), list(map(int, _LENGTHS[workload.name].split()))
    places = chance.uniform(-0.5, len(quantiles) - 0.5, BATCH_SIZE * STEPS_PER_EPOCH)
    lengths = np.interp(places, range(len(quantiles)), quantiles).round().astype(int).tolist()

    def text(count: int) -> str:
        """Words follow Zipf's law, since an embedding's gradient is slower where many tokens are the same."""
        return " ".join(words[(len(words) ** chance.random(count)).astype(int) - 1])

    def example(length: int) -> Example:
        if workload.task == "text-classification":
            return {"text": text(length - 2), "label": int(chance.integers(2))}
        context = text(length - 3 - _QUESTION_WORDS)
        start = context.index(" ", len(context) // 2) + 1
        answers = [{"text": context[start:].split()[0], "answer_start": start}]
        return {"question": text(_QUESTION_WORDS), "context": context, "answers": answers}

    train = write_examples(list(map(example, lengths)), folder / f"{workload.name}.jsonl")
    sized = replace(workload, model=str(model), batch_size=BATCH_SIZE, steps=STEPS_PER_EPOCH)
    return Job(sized, train, lengths, precision, threads=1, on_gpu=True, epochs=epochs)


class _Trainer:
    """A process that is followed through its log."""

    def __init__(self, name: str, job: Job) -> None:
        self._name = f"{name} on {job.workload.name}"
        self._log: list[str] = []
        (file := job.train.with_suffix(f".{name}.json")).write_text(job.document())
        self.started, self._epochs, self._steps = time.monotonic(), 0, job.workload.steps
        self.process = subprocess.Popen(
            [*COMMANDS[name], file],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | first_gpu_only() | {"USE_HUB_KERNELS": "NO"},  # there may be no network
        )

    def end_of_epoch(self) -> float:
        self._epochs += 1
        for line in self.process.stderr or ():
            self._log.append(line)
            if re.search(rf"step {self._epochs * self._steps}/", line):
                return time.monotonic()
        raise SystemExit(f"{''.join(self._log)}\n{self._name} failed.")

    def seconds_for_an_epoch(self) -> float:
        """Of a peer, which waits for a line before each."""
        started = time.monotonic()
        print(file=self.process.stdin, flush=True)
        return self.end_of_epoch() - started


@contextlib.contextmanager
def _running(name: str, job: Job) -> Iterator[_Trainer]:
    trainer = _Trainer(name, job)
    try:
        yield trainer
    finally:
        if trainer.process.poll() is None:
            trainer.process.terminate()
            trainer.process.communicate()


def _free_bytes() -> int:
    return torch.cuda.mem_get_info()[0]


def measure(
    workloads: Sequence[Workload], folder: Path, precision: str, rounds: int
) -> dict[tuple[str, str], Measured]:
    """The peers stay alive between rounds, and compile at the same time, or that alone would take many minutes."""
    jobs = {workload.name: made_up(workload, folder, precision, epochs=rounds + 2) for workload in workloads}
    results = {(w.name, trainer): Measured() for w in workloads for trainer in (*_peers_of(w), "ours")}
    with contextlib.ExitStack() as stack:
        peers = {
            (name, peer): stack.enter_context(_running(peer, jobs[name])) for name, peer in results if peer != "ours"
        }
        with ThreadPoolExecutor(len(peers)) as threads:
            for key, end in zip(peers, threads.map(_Trainer.end_of_epoch, peers.values()), strict=True):
                results[key].seconds_to_warm_up = end - peers[key].started
        for number in range(rounds):
            for key, result in list(results.items())[:: -1 if number % 2 else 1]:
                examples = len(jobs[key[0]].lengths)
                if key in peers:
                    result.rates.append(examples / peers[key].seconds_for_an_epoch())
                else:
                    free = _free_bytes()
                    with _running("ours", replace(jobs[key[0]], seed=number)) as ours:
                        warm = ours.end_of_epoch()
                        result.rates.append(examples / (ours.end_of_epoch() - warm))
                        result.seconds_to_warm_up, result.gpu_bytes = warm - ours.started, free - _free_bytes()
                print(*key, f"{result.rates[-1]:.0f} examples/s", file=sys.stderr, flush=True)
        for key, peer in peers.items():
            free = _free_bytes()
            peer.process.communicate()  # the end of its input ends it
            results[key].gpu_bytes = _free_bytes() - free
    return results


def table(results: dict[tuple[str, str], Measured]) -> str:
    def against(ours: Measured, peer: Measured) -> str:
        return report.spread(mine / theirs for mine, theirs in zip(ours.rates, peer.rates, strict=True))

    header = "workload", "trainer", "examples/s", "step, ms", "ours against it", "GPU memory, GB"
    return report.table(
        [*header, "start and first epoch, s"],
        (
            [
                workload,
                trainer,
                report.spread(result.rates, ".0f"),
                f"{1000 * BATCH_SIZE / statistics.median(result.rates):.1f}",
                "" if trainer == "ours" else against(results[workload, "ours"], result),
                f"{result.gpu_bytes / 1e9:.1f}",
                f"{result.seconds_to_warm_up:.0f}",
            ]
            for (workload, trainer), result in results.items()
        ),
    )
