"""Each family's real tokenizer and architecture, shrunk and with random weights, so that no gigabyte is fetched."""

import json
import re

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

import tiny_model
from jobs import questions, reviews

SMALL = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64}
FAMILIES = {
    "distilbert/distilbert-base-uncased": {"dim": 32, "n_heads": 2, "n_layers": 2, "hidden_dim": 64},
    "google-bert/bert-base-cased": SMALL,
    "FacebookAI/roberta-base": SMALL,
    "FacebookAI/xlm-roberta-base": SMALL,
    "answerdotai/ModernBERT-base": SMALL | {"layer_types": ["full_attention", "sliding_attention"]},
}
OTHERS = ["electra", "albert", "deberta-v2"]


def shrink(name, folder):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model.folder() if name in OTHERS else name)
    if name in OTHERS:
        config = AutoConfig.for_model(
            name, vocab_size=len(tokenizer), embedding_size=32, pooler_hidden_size=32, **SMALL
        )
    else:
        config = AutoConfig.from_pretrained(name, **FAMILIES[name])
    torch.manual_seed(0)
    AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def small_bert(folder, **changes):
    """For tests of processes, where the pretrained model's 30,000 embeddings would take most of the time."""
    words = sorted(set(re.findall(r"[a-z]+|[.?]", json.dumps([reviews(100), questions(100)]).lower())))
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model("bert", vocab_size=len(vocabulary), **SMALL | changes)).save_pretrained(
        folder
    )
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    return str(folder)
