"""Which tokens a conversation, a prompt or a text trains, and what is refused."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaTokenizer

import chat_models as models
from finetune_api.recipe import Recipe
from finetune_api.validation import parse
from finetune_trainer.models.source import ModelLocation, open_source
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.cache import Cache
from finetune_trainer.tasks.text_generation import metrics
from finetune_trainer.training import preparation
from jobs import write_lines


def turns(*contents, system=None):
    said = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + said


@pytest.fixture
def prepared(tmp_path_factory):
    def prepare(rows, template=models.PLAIN, data=None, model=None, **fields):
        """`shown` has each row's text, with the trained parts in brackets."""
        folder = tmp_path_factory.mktemp("prepared")
        model = model or models.small_decoder(folder / "model", template=template)
        file = rows if isinstance(rows, Path) else write_lines(folder / "train.jsonl", rows)
        written = {"task": "text-generation", "model": model, "data": {"train": str(file)} | (data or {})} | fields
        recipe = parse(Recipe, written)
        source = open_source(ModelLocation(model, chat_template=recipe.chat_template))
        (folder / "rows").mkdir()
        preparation.prepare(recipe, {"train": [file]}, source, Cache(None), folder / "rows")
        found = preparation.PreparedData.open(folder / "rows", recipe.task, source.tokenizer)
        shown = [found.task.shown_row(row).replace("⟦", "«").replace("⟧", "»") for row in found.train_rows]
        return SimpleNamespace(shown=shown, task=found.task, rows=list(found.train_rows), summary=found.summary)

    return prepare


ONE_TURN = "<s><|open|>system\nbe brief<|close|>\n<|open|>user\nhi\n\nthere<|close|>\n<|open|>assistant\n«ho<|close|>»"
SHAREGPT = [{"from": "system", "value": "be brief"}, {"from": "human", "value": "hi\n\nthere"}]


@pytest.mark.parametrize(
    ("row", "data"),
    [
        ({"messages": turns("hi\n\nthere", "ho", system="be brief")}, {"systemPrompt": "unused"}),
        ({"messages": turns("hi\n\nthere", "ho", "and then?")}, {"systemPrompt": "be brief"}),
        ({"messages": json.dumps(turns("hi\n\nthere", "ho")), "system": "be brief"}, {}),
        ({"messages": turns([{"type": "text", "text": "hi\n\nthere"}], "ho<|close|>", system="be brief")}, {}),
        ({"conversations": [*SHAREGPT, {"from": "gpt", "value": "ho"}]}, {}),
        ({"prompt": "hi\n\nthere", "completion": "ho"}, {"systemPrompt": "be brief"}),
        ({"prompt": turns("hi\n\nthere", system="be brief"), "completion": turns("", "ho")[1:]}, {}),
        (
            {
                "prompt": json.dumps(turns("hi\n\nthere", system="be brief")),
                "completion": json.dumps(turns("", "ho")[1:]),
            },
            {},
        ),
        ({"instruction": "hi", "input": "there", "output": "ho", "text": "unused"}, {"systemPrompt": "be brief"}),
        ({"instruction": "hi\n\nthere", "input": "", "output": "ho"}, {"systemPrompt": "be brief"}),
    ],
)
def test_every_format_gives_the_same_row_with_one_start_token(prepared, row, data, caplog):
    assert prepared([row], data=data).shown == [ONE_TURN]
    marked = ONE_TURN.replace("«", "⟦").replace("»", "⟧").replace("\n", "\\n")
    assert f"The first row, with its trained tokens in ⟦ ⟧: {marked}" in caplog.messages


@pytest.mark.parametrize(
    ("template", "expected", "ends"),
    [
        (
            models.PLAIN,
            ["<|open|>user\na<|close|>\n<|open|>assistant\n«<think>x</think>b<|close|>»\n<|open|>user\nc<|close|>\n"],
            [3, 1],
        ),
        (
            models.ENDS_WITH_EOS,
            ["<|open|>user\na<|close|><|open|>assistant\n«<think>x</think>b<|close|>»<|open|>user\nc<|close|>"],
            [3, 1],
        ),
        (
            models.DROPS_THINKING,
            [
                "<|open|>user\na<|close|><|open|>assistant\n«<think>x</think>b<|close|>»",
                "<|open|>user\na<|close|><|open|>assistant\nb<|close|><|open|>user\nc<|close|>",
            ],
            [3, 1],
        ),
        (
            models.ENDS_LAST_TURN_OTHERWISE,
            [
                "<|open|>user\na<|close|><|open|>assistant\n«<think>x</think>b<|last|>»",
                "<|open|>user\na<|close|><|open|>assistant\n<think>x</think>b<|close|><|open|>user\nc<|close|>",
            ],
            [4, 1, 3],
        ),
    ],
    ids=["plain", "as Phi-3", "as Qwen3", "as gpt-oss"],
)
def test_each_answer_is_trained_after_the_prompt_that_inference_gives(prepared, template, expected, ends):
    found = prepared([{"messages": turns("a", "<think>x</think>b", "c", "d")}], template)
    *earlier, last = (f"<s>{text}" for text in expected)
    assert found.shown == [*earlier, f"{last}<|open|>assistant\n«d{models.SPECIAL[ends[0]]}»"]
    assert found.task.end_tokens == ends


def test_a_system_prompt_that_the_template_drops_from_an_answered_turn_is_kept(prepared):
    assert prepared([{"messages": turns("a", "b", "c", "d", system="S")}], models.MOVES_SYSTEM_PROMPT).shown == [
        "<s>[INST] S a[/INST]« b</s>»",
        "<s>[INST] a[/INST] b</s>[INST] S c[/INST]« d</s>»",
    ]


def test_a_turn_with_the_weight_0_is_not_trained(prepared):
    messages = turns("a", "b", "c", "d")
    messages[1]["weight"] = 0
    assert re.findall("«(.*?)»", prepared([{"messages": messages}]).shown[0]) == ["d<|close|>"]


def test_the_prompt_keeps_its_own_tokens_where_the_answer_would_merge_with_them(prepared):
    found = prepared([{"prompt": "the film was ", "completion": "great"}], None)
    (row,) = found.rows
    assert found.shown == ["<s>the film was «great</s>»"]
    assert row.input_ids[: row.targets[0]] == found.task.tokenizer("the film was ")["input_ids"]
    assert row.input_ids[:-1] != found.task.tokenizer("the film was great")["input_ids"]


@pytest.mark.parametrize(("prompt", "completion"), [("Hi:", " ok"), ("Hi: ", "ok"), ("Hi o", "k")])
def test_sentencepiece_gets_the_prompt_of_inference_and_no_further_space(prepared, tmp_path, prompt, completion):
    pieces = ["<s>", "</s>", "<unk>", *"▁Hi:ok\n", "▁H", "▁Hi", "▁o", "▁ok"]
    merges = [("▁", "H"), ("▁H", "i"), ("▁", "o"), ("▁o", "k")]
    tokenizer = LlamaTokenizer({piece: n for n, piece in enumerate(pieces)}, merges, add_bos_token=True)
    models.decoder().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    found = prepared([{"prompt": prompt, "completion": completion}], model=str(tmp_path))
    (row,), (asked,) = found.rows, found.task.prompt_tokens([found.task.example_from({"prompt": prompt})])
    assert row.input_ids[: row.targets[0]] == asked == tokenizer(prompt)["input_ids"]
    assert tokenizer.decode(row.input_ids[1:]) == f"{prompt}{completion}</s>"


def test_a_greeting_is_kept_but_not_trained(prepared):
    (shown,) = prepared([{"messages": turns("", "hello", "a", "b")[1:]}]).shown
    assert ("hello" in shown, re.findall("«(.*?)»", shown)) == (True, ["b<|close|>"])


def test_text_that_a_template_drops_beside_a_tool_call_is_warned_of(prepared):
    row, template = calling({}), models.WITH_TOOLS.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")
    assert prepared([row], template).summary.warnings == []
    row["messages"][1]["content"] = "I will look."
    assert [warning.reason for warning in prepared([row], template).summary.warnings] == ["TextDropped"]


def test_an_answer_is_found_where_a_template_rewrites_a_turn_and_writes_a_longer_header(prepared):
    """As that of gpt-oss does with the text beside a tool call."""
    template = (
        "{% for m in messages %}<|open|>{{ m.role }}{{ '/final' if m.role == 'assistant' and not m.tool_calls }}:"
        "{{ m.content if not (m.tool_calls and messages[-1].role == 'assistant' and not loop.last) }}"
        "{{ m.tool_calls[0].function.name if m.tool_calls }}<|close|>{% endfor %}"
        "{{ '<|open|>assistant' if add_generation_prompt }}"
    )
    row = calling({})
    row["messages"][1]["content"] = "hm "
    assert re.findall("«(.*?)»", "".join(prepared([row], template).shown)) == [
        ":hm find<|close|>",
        "/final:in Oslo<|close|>",
    ]


def test_a_start_or_end_token_in_the_data_is_not_doubled(prepared):
    assert prepared([{"prompt": "<s>a", "completion": "b</s>"}], None).shown == ["<s>a«b</s>»"]
    assert prepared([{"text": "<s>a b</s>"}, {"text": "a b"}]).shown == ["<s>«a b</s>»"] * 2


def test_each_token_of_a_long_text_is_trained_once(prepared):
    text = "She lives in Oslo. " * 20
    found = prepared([{"text": text}], training={"maxLength": 16})
    assert max(row.length for row in found.rows) == 16
    assert "".join(re.search("«(.*)»", row)[1] for row in found.shown) == f"{text}</s>"
    assert all(row.startswith("<s>") for row in found.shown)


def calling(arguments, **more):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "1", "content": "Oslo"}
    messages = [*turns("where?"), {"role": "assistant", "content": None, "tool_calls": [call]}, result]
    return {"messages": [*messages, *turns("", "in Oslo")[1:]]} | more


def test_tool_calls_are_encoded_once_and_without_the_keys_of_other_rows(prepared, tmp_path):
    tools = [[{"type": "function", "function": {"name": "find", "parameters": {key: "text"}}}] for key in "ab"]
    rows = [calling({"a": 1}, tools=tools[0]), calling({"b": "é"}, tools=tools[1])]
    found = prepared(rows, models.WITH_TOOLS)
    assert re.findall("«(.*?)»", found.shown[1]) == [
        '{"name": "find", "arguments": {"b": "é"}}<|last|>',
        "in Oslo<|close|>",
    ]
    assert (json.dumps(tools[1]) in found.shown[1], found.task.end_tokens) == (True, [3, 1, 4])

    as_strings = [calling('{"a": 1}', tools=json.dumps(tools[0])), calling('{"b": "é"}', tools=tools[1])]
    pq.write_table(table := pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    from_arrow = [
        {"messages": one["messages"], "tools": own} for one, own in zip(table.to_pylist(), tools, strict=True)
    ]
    for other in (as_strings, tmp_path / "rows.parquet", from_arrow):
        assert prepared(other, models.WITH_TOOLS).shown == found.shown
    assert '{"a": null}' in prepared([calling({"a": None})], models.WITH_TOOLS).shown[0]


def test_a_row_that_is_cut_is_not_taught_to_end_there(prepared):
    found = prepared([{"prompt": "a", "completion": "the film was great " * 20}], training={"maxLength": 24})
    assert (found.rows[0].length, found.task.end_tokens) == (24, [3, 1])
    assert "<|close|>" not in found.shown[0].partition("«")[2]
    assert [warning.reason for warning in found.summary.warnings] == ["TextsCut"]


@pytest.mark.parametrize(
    ("lost", "phrase"),
    [
        ({"prompt": "the film " * 50, "completion": "b"}, "of the rows have nothing left to train"),
        ({"prompt": "a<|close|><|open|>assistant", "completion": "b"}, "of the rows are left out for spelling"),
    ],
)
def test_rows_that_train_nothing_are_counted_and_past_a_tenth_refused(prepared, caplog, lost, phrase):
    good = [{"prompt": "a", "completion": "b"}] * 18
    assert len(prepared(good + [lost] * 2, training={"maxLength": 32}).rows) == 18
    assert f"; 2 {phrase}" in caplog.text
    with pytest.raises(InvalidInput, match=f"3 {phrase}.*, of 21\\b.* over 10%"):
        prepared(good + [lost] * 3, training={"maxLength": 32})


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


RAISING = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + models.PLAIN
NEVER_THINKS = models.PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
ASKS_OTHERWISE = models.PLAIN.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": [{"role": "narrator", "content": "a"}]}, models.PLAIN, "the role narrator is none of system,"),
        ({"messages": [{"content": "a"}]}, models.PLAIN, "a message has no role"),
        ({"messages": [{"role": "user", "text": "a"}]}, models.PLAIN, "a message has no content, but has text"),
        (
            {"messages": turns("a", "<think>x</think>b")},
            NEVER_THINKS,
            "the chat template leaves out the answer's reasoning",
        ),
        ({"messages": [*turns("a"), turns("", "b")[1] | {"thinking": "x"}]}, models.PLAIN, "the chat .* reasoning"),
        ({"messages": "hello"}, models.PLAIN, "the messages should be JSON"),
        ({"messages": ["a", "b"]}, models.PLAIN, "the messages should be a list of objects"),
        ({"messages": turns([{"type": "image_url"}], "b")}, models.PLAIN, "a message has a part of the type image_url"),
        ({"messages": turns(*"ab" * 501)}, models.PLAIN, "the conversation has more than 1,000 messages"),
        (calling(nested(40)), models.WITH_TOOLS, "the messages is nested more than 32"),
        (calling("{not json"), models.WITH_TOOLS, "the arguments of a tool call should be JSON"),
        ({"messages": turns("a", "b", system="S")}, RAISING, "the chat template rejects .*: No system role"),
        (calling({}), models.ENDS_WITH_EOS, "the chat template leaves out tool calls"),
        ({"messages": turns("a", "b"), "tools": [{"name": "f"}]}, models.PLAIN, "the chat .* the list of tools"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_line(prepared, row, template, message):
    with pytest.raises(InvalidInput, match=f"train.jsonl, line 2: {message}"):
        prepared([{"messages": turns("a", "b")}, row], template)


@pytest.mark.parametrize(
    ("row", "template", "fields", "message"),
    [
        ({"messages": turns("a", "b")}, None, {}, "has no chat template.*recipe.chatTemplate"),
        ({"messages": turns("a", "b")}, ASKS_OTHERWISE, {}, "asked otherwise than it was trained"),
        ({"messages": turns("a", "b")}, None, {"chatTemplate": "chatml"}, "leaves out the assistant's message"),
        ({"messages": turns("a", "b")}, None, {"chatTemplate": "{% for"}, "the chat template rejects"),
        (
            {"messages": turns("a", "b")},
            None,
            {"chatTemplate": "{% for m in messages %}{{ m.content }}<end>{% endfor %}"},
            "would never stop",
        ),
        ({"messages": turns("a")}, models.PLAIN, {}, "with no answer to train"),
        (
            {"instruction": "a", "question": "b", "answer": "c"},
            models.PLAIN,
            {},
            "prompt: instruction, input: question",
        ),
        ({"problem": "a", "solution": "b", "answer": "c"}, models.PLAIN, {}, "completion: solution"),
        ({"instruction": "a", "output": "b", "history": [["c", "d"]]}, models.PLAIN, {}, "write the rows as messages"),
        ({"text": "a", "category": "b"}, models.PLAIN, {}, "prompt: text, completion: category"),
        ({"text": "a"}, models.PLAIN, {"data": {"systemPrompt": "S"}}, "data.systemPrompt has no use"),
    ],
)
def test_data_that_cannot_be_formatted_is_refused(prepared, row, template, fields, message):
    with pytest.raises(InvalidInput, match=message):
        prepared([row], template, **fields)


def test_a_system_prompt_that_all_rows_have_is_kept_for_inference(prepared):
    rows = [{"messages": turns("a", "b", system=text)} for text in ("S", "S", "T")]
    assert [prepared(own).task.system_prompt for own in (rows[:2], rows)] == ["S", None]


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        (" yes\n", "yes", (100, 100)),
        ("The cat, sat down.", "the cat lay down here", (0, 200 * 3 / 9)),
        ("我喜欢猫", "我喜欢狗", (0, 75)),
        ("+", "+", (100, 100)),
        (None, "yes", (0, 0)),
    ],
)
def test_exact_match_and_rouge_l(answer, reference, expected):
    assert tuple(metrics.scores(answer, reference).values()) == pytest.approx(expected)


@given(st.text("abc", max_size=20), st.text("abc", max_size=20))
def test_rouge_l_finds_the_longest_common_subsequence(first, second):
    table = [[0] * (len(second) + 1) for _ in range(len(first) + 1)]
    for i, ours in enumerate(first):
        for j, theirs in enumerate(second):
            table[i + 1][j + 1] = table[i][j] + 1 if ours == theirs else max(table[i][j + 1], table[i + 1][j])
    assert metrics.rouge_l(" ".join(first), " ".join(second)) == 200 * table[-1][-1] / (len(first + second) or 1)
