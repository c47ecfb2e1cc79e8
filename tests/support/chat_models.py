"""Small language models with random weights, a small tokenizer, and chat templates that behave like real ones."""

import functools
import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from jobs import chats, questions

START, END, OPEN, CLOSE, LAST = SPECIAL = ["<s>", "</s>", "<|open|>", "<|close|>", "<|last|>"]
_ASK = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"


def _template(turn, after=_ASK, before=""):
    return f"{{{{ bos_token }}}}{before}{{% for m in messages %}}{turn}{{% endfor %}}{after}"


PLAIN = _template("<|open|>{{ m.role }}\n{{ m.content }}<|close|>{{ '\\n' }}")
WITH_TOOLS = _template(
    "<|open|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    "{{ '<|last|>' if m.tool_calls else '<|close|>' }}",
    before="{% if tools %}{{ tools | tojson }}{% endif %}",
)
# As Qwen3 does.
DROPS_THINKING = _template(
    "<|open|>{{ m.role }}\n{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|close|>"
)
# As Phi-3 does. It also knows no tools.
ENDS_WITH_EOS = _template(
    "{% if m.role != 'tool' %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>{% endif %}",
    "{% if add_generation_prompt %}<|open|>assistant\n{% else %}{{ eos_token }}{% endif %}",
)
# As gpt-oss does.
ENDS_LAST_TURN_OTHERWISE = _template(
    "<|open|>{{ m.role }}\n{{ m.content }}{{ '<|last|>' if loop.last and m.role == 'assistant' else '<|close|>' }}"
)
# As Mistral does: the system prompt goes into a user's turn only if that is the last.
MOVES_SYSTEM_PROMPT = _template(
    "{% if m.role == 'user' %}[INST] {{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}{% endif %}",
    "",
)

_SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "max_position_embeddings": 256}
_GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2}
_WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _GROUPED | {"head_dim": 16}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
# The windows are shorter than the rows, and the caps low enough to matter.
PACKED = {
    "llama": _GROUPED | {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "mistral": _GROUPED | {"sliding_window": 6},
    "qwen2": _GROUPED | _WINDOW | {"use_sliding_window": True},
    "qwen3": _GEMMA,
    "gemma": _GEMMA,
    "gemma2": _GEMMA | _WINDOW | {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA | _WINDOW,
    "phi": {"intermediate_size": 64},
    "phi3": _GROUPED | {"original_max_position_embeddings": 30, "rope_parameters": _LONG_ROPE},
    "gpt2": dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
}
# With a hidden size of 64, at which a head has a size that the flash kernel takes.
WIDER = {"phi3": {"rope_parameters": _LONG_ROPE | {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}}}
PADDED = {
    "granite": _GROUPED | {"logits_scaling": 4.0},
    "cohere": _GROUPED | {"logit_scale": 0.3},
    "gpt_neox": {"intermediate_size": 64},
    "qwen2_moe": _GROUPED
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}


@functools.cache
def _backend():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [turn[key] for row in chats(100) for turn in row["messages"] for key in turn] + [json.dumps(questions(9))]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        texts,
        trainers.BpeTrainer(vocab_size=401, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False),
    )
    backend.post_processor = processors.TemplateProcessing(f"{START} $A", special_tokens=[(START, 0)])
    return backend.to_str()


def tokenizer_with(template=PLAIN):
    """It adds a start token by itself, and has no padding token."""
    backend = Tokenizer.from_str(_backend())
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=START, eos_token=END, chat_template=template)


def decoder(family="llama", spread=0.0, **changes):
    """With `spread`, its weights are large and its biases not 0, so that every term counts."""
    tokens = {"vocab_size": 401, "bos_token_id": 0, "eos_token_id": [1, 3], "pad_token_id": None}
    settings = json.loads(json.dumps(_SIZES | tokens | (PACKED | PADDED)[family] | changes))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings), attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=spread)
    return model


def small_decoder(folder, family="llama", template=PLAIN, dtype=torch.float32, spread=0.0, **changes):
    decoder(family, spread, **{"initializer_range": 0.1} | changes).to(dtype).save_pretrained(folder)
    tokenizer_with(template).save_pretrained(folder)
    return str(folder)


def plain_loss(model, tokenizer, rows):
    """The mean over the assistant's tokens under the template PLAIN, with transformers alone."""
    total = count = 0
    for messages in (row["messages"] for row in rows):
        tokens = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])
        labels = torch.full_like(tokens, -100)
        for number in (number for number, turn in enumerate(messages) if turn["role"] == "assistant"):
            start = len(tokenizer.apply_chat_template(messages[:number], add_generation_prompt=True)["input_ids"])
            end = len(tokenizer.apply_chat_template(messages[: number + 1])["input_ids"]) - 1  # a line break follows
            labels[0, start:end] = tokens[0, start:end]
        own = int((labels >= 0).sum())
        total, count = total + model(tokens, labels=labels).loss * own, count + own
    return total / count
