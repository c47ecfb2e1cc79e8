import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics as seqeval
from seqeval.metrics.sequence_labeling import get_entities
from transformers import AutoTokenizer

from finetune_trainer.data.columns import ColumnSpec
from finetune_trainer.data.formats.conll import is_conll
from finetune_trainer.data.reader import BadValue
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.token_classification.examples import READER, TaggedText
from finetune_trainer.tasks.token_classification.tags import as_iob, entities_of
from finetune_trainer.tasks.token_classification.task import TaggedWord, TokenClassification
from finetune_trainer.tasks.token_classification.windows import IGNORED
from jobs import write_lines
from training import examples_of, problems_of

TASK = "token-classification"
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
SENTENCES = [
    (["Ada", "King", "left", "#", '"'], ["B-PER", "I-PER", "O", "O", "O"]),
    (["Köln", ",", "NA"], ["B-LOC", "O", "O"]),
]
TEXT = "🙂 Ada left Köln"
SPANS = [(2, 5, "PER"), (11, 15, "LOC")]


def conll(line, before="", end="\n"):
    rows = (
        "".join(line.format(*pair, n=n) + "\n" for n, pair in enumerate(zip(*one, strict=True), 1)) for one in SENTENCES
    )
    return (before + "\n".join(rows)).replace("\n", end)


def tagged(example):
    places = zip(example.starts, example.ends, example.labels, strict=True)
    return [(example.text[start:end], label) for start, end, label in places]


def read(path, **data):
    return list(map(tagged, examples_of(path, TASK, **data).known))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", conll("{}\t{}")),
        ("a.txt", conll("{} NN B-NP {}", "-DOCSTART- -X- -X- O\n\n")),
        ("a.tsv", conll("{}\t{}", "\ufeff", "\r\n")),
        ("a.bio", conll("{1}\t{0}")),
        ("a.conll", conll("doc1\t{n}\t{}\t{}")),
        ("a.conll", conll("7\t{n}\t{}\t{}")),
        ("a.iob2", conll("{n}\t{}\t{}\t-", "# sent_id = 1\n")),
        ("a.conll", conll("{} -X- _ {}").replace("\n\n", "\n\t\n\n")),
        ("a.jsonl", "".join(json.dumps({"tokens": w, "ner_tags": t}) + "\n" for w, t in SENTENCES)),
    ],
)
def test_words_and_tags_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read(tmp_path / name) == [list(zip(*one, strict=True)) for one in SENTENCES]


@pytest.mark.parametrize("spell", [json.dumps, str, " ".join])
def test_lists_in_the_cells_of_a_table(tmp_path, spell):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("tokens", "tags"), *(map(spell, one) for one in SENTENCES)])
    assert read(tmp_path / "a.csv") == [list(zip(*one, strict=True)) for one in SENTENCES]


def label_studio(results, **more):
    return {"id": 1, "data": {"text": TEXT}, "annotations": [{"result": results}]} | more


def studio_spans(shift):
    values = ({"start": a + shift, "end": b + shift, "text": TEXT[a:b], "labels": [label]} for a, b, label in SPANS)
    return [{"type": "labels", "from_name": "label", "value": value} for value in values]


@pytest.mark.parametrize(
    "row",
    [
        {"id": 1, "text": TEXT, "label": SPANS, "Comments": []},
        {"text": TEXT, "entities": [{"id": 1, "start_offset": a, "end_offset": b, "label": c} for a, b, c in SPANS]},
        {"text": TEXT, "label": [one["value"] for one in studio_spans(0)], "annotator": 1},
        label_studio(studio_spans(0)),
        label_studio(studio_spans(1)),
    ],
    ids=["doccano", "doccano with relations", "Label Studio, short", "Label Studio", "offsets in UTF-16"],
)
def test_spans_as_labelling_tools_export_them(tmp_path, row):
    (tmp_path / "a.json").write_text(json.dumps([row]))
    assert read(tmp_path / "a.json") == [[("Ada", "PER"), ("Köln", "LOC")]]


@pytest.mark.parametrize(("span", "cause"), [((11, 99, "LOC"), "outside the text"), ((3, 5, "LOC"), "overlapping")])
def test_bad_spans_are_reported_and_past_a_tenth_refused(tmp_path, span, cause):
    def rows(bad):
        return [{"text": f"{TEXT} {n}", "entities": SPANS + [span] * (n < bad)} for n in range(20)]

    (warning,) = problems_of(write_lines(tmp_path / "few.jsonl", rows(1)), TASK)
    assert cause in warning.message
    with pytest.raises(InvalidInput, match=cause):
        problems_of(write_lines(tmp_path / "many.jsonl", rows(10)), TASK)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        (["O"], "has 2 tokens, but 1 tag"),
        (["U-PER", "O"], "'U-PER' is of an unknown scheme"),
        (["PER", "O"], "'PER' is not of the scheme of 'B-PER'"),
        ([1, 0], "data.labelNames"),
    ],
)
def test_bad_tags_are_refused_with_their_line(tmp_path, tags, message):
    rows = [{"tokens": ["a", "b"], "tags": ["B-PER", "O"]}, {"tokens": ["c", "d"], "tags": tags}]
    with pytest.raises(InvalidInput, match=rf"a\.jsonl, line 2: .*{message}"):
        read(write_lines(tmp_path / "a.jsonl", rows))


def test_a_broken_list_is_not_split_at_its_spaces(tmp_path):
    (tmp_path / "a.tsv").write_text("tokens\ttags\n['Ada',\xa0'left']\tB-PER O\n")
    with pytest.raises(InvalidInput, match="line 2: the list of tokens is neither"):
        read(tmp_path / "a.tsv")


def test_spans_in_html_are_not_taken_for_none(tmp_path):
    result = {"type": "hypertextlabels", "from_name": "a", "value": {"start": "/p[1]", "hypertextlabels": ["PER"]}}
    with pytest.raises(InvalidInput, match="has hypertextlabels"):
        read(write_lines(tmp_path / "a.jsonl", [label_studio([result])]))


def test_sentences_of_one_length_are_not_conll():
    wanted = ColumnSpec(READER.columns, {})
    assert not is_conll(["great film\n", "bad plot\n", "\n", "lovely cast\n"], wanted)
    assert is_conll(["dogs NOUN\n", "bark VERB\n", "\n"] * 3, wanted)


def test_a_count_of_words_is_not_tagged():
    with pytest.raises(BadValue, match="the tokens are a number"):
        TokenClassification(None, 0, TAGS, 0, True).example_from({"tokens": "4"})


def test_a_conll_line_with_no_tag_is_refused(tmp_path):
    (tmp_path / "a.conll").write_text(conll("{} {}").replace("left O", "left"))
    with pytest.raises(InvalidInput, match="line 3: expected 2 columns"):
        read(tmp_path / "a.conll")


@given(st.lists(st.sampled_from([*TAGS, "E-PER", "S-PER", "E-LOC", "S-LOC"]), max_size=12))
def test_entities_are_those_of_seqeval(tags):
    assert [(label, first, end - 1) for first, end, label in entities_of(tags)] == get_entities(tags)


def test_bioes_keeps_its_entities_as_iob2():
    tags = ["S-PER", "S-PER", "B-PER", "I-PER", "E-PER", "B-PER", "E-PER"]
    assert entities_of(list(map(as_iob, tags))) == entities_of(tags)


@given(st.lists(st.lists(st.tuples(*[st.sampled_from(TAGS)] * 2), min_size=1, max_size=8), min_size=1, max_size=5))
def test_metrics_are_those_of_seqeval(sentences):
    true, predicted = ([[pair[side] for pair in one] for one in sentences] for side in (0, 1))
    examples = [TaggedText.of_words("0", ["a"] * len(tags), tags) for tags in true]
    windows = [[[TaggedWord(2 * i, 2 * i + 1, *pair, 1) for i, pair in enumerate(one)]] for one in sentences]
    task = TokenClassification(None, 0, TAGS, 0, True)
    expected = {
        name: getattr(seqeval, f"{name}_score")(true, predicted, zero_division=0)
        for name in ("f1", "precision", "recall")
    }
    expected["accuracy"] = seqeval.accuracy_score(true, predicted)
    assert task.metrics(task.outcomes(examples, windows)) == pytest.approx(expected)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny)


@given(st.lists(st.sampled_from(["a", "unbelievableness", "it's"]), min_size=1, max_size=40), st.integers(0, 6))
def test_each_word_is_in_one_window_with_its_tag_on_its_first_piece(tokenizer, words, stride):
    tags = [TAGS[place % 5] for place in range(len(words))]
    rows = (
        TokenClassification(tokenizer, 14, TAGS, stride, True).encode([TaggedText.of_words("0", words, tags)], 0).rows
    )
    found = [
        (token, TAGS[tag])
        for row in rows
        for token, tag in zip(row.input_ids, row.targets, strict=True)
        if tag != IGNORED
    ]
    assert found == [(tokenizer.encode(word)[1], tag) for word, tag in zip(words, tags, strict=True)]
    assert max(row.length for row in rows) <= 14


def test_a_span_that_cuts_a_word_is_widened_to_it(tokenizer):
    example = TaggedText("0", "in Parisian, cafes", [4], [8], ["LOC"], False)
    (row,) = TokenClassification(tokenizer, 32, TAGS, 0, False).encode([example], 0).rows
    tags = [TAGS[tag] for tag in row.targets if tag != IGNORED]
    assert (tags, row.offsets[2:4]) == (["O", "B-LOC", "O", "O"], [3, 11])
