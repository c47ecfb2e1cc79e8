import bz2
import gzip
import json
import lzma

import pandas as pd
import pytest

from finetune_trainer.data.formats import json_files
from finetune_trainer.runtime.errors import InvalidInput
from jobs import write_lines
from training import examples_of

ROWS = [{"text": "café \u2028 NA", "label": 1}, {"text": "007", "label": 0}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CONTEXT = "Tom met Ann in Rome. Ann stayed."


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.jsonl", task="text-classification", **data):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(examples_of(tmp_path / name, task, **data).train)

    return read


FORMS = {
    "data.jsonl": LINES,
    "lines.json": LINES,
    "list.json": json.dumps(ROWS),
    "indented.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}),
    "WINDOWS.JSONL": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "blank.ndjson": "\n" + LINES.replace("\n", "\n \n"),
    "spelling.jsonl": LINES.replace('"text"', '" Text"', 1).replace('"label"', '"LABEL"'),
    "v1.1.jsonl.gz": gzip.compress(LINES.encode()),
    "data.jsonl.xz": lzma.compress(LINES.encode("utf-16")),
    "data.json.bz2": bz2.compress(LINES.encode()),
    "unnamed-gzip.jsonl": gzip.compress(LINES.encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_examples(read, name):
    examples = read(FORMS[name], name)
    assert [(x.id, x.text, x.label) for x in examples] == [("0", ROWS[0]["text"], "1"), ("1", "007", "0")]


BAD = {
    "missing": (None, {}, r"data.jsonl does not exist\. .* holds nothing"),
    "empty": ("\n", {}, "has no rows"),
    "broken line": (LINES + '{"text": oops}\n', {}, r"line 3, column 10: not valid JSON: .*oops"),
    "broken first line": ('{"text": oops}\n' + LINES, {}, "line 1, column 10"),
    "first line cut short": ('{"text": "a"\n' + LINES, {}, "line 1, .*found the end"),
    "blank texts": ([{"text": " ", "label": 1}], {}, "no usable rows: it has 1 row with no text"),
    "two roles": (LINES, {"columns": {"text": 1, "label": "label"}}, "'label' two roles"),
    "cut short": (LINES + '{"text": "a", ', {}, "line 3, .*found the end"),
    "broken document": ('[\n{"text": "a"},\n}', {}, "line 3, column 1"),
    "not objects": ("[1, 2]", {}, "item 1: expected an object with columns, found 1"),
    "latin-1": (LINES.encode() + b'{"text": "\xe9"}', {}, "line 3: the byte 0xE9 is not UTF-8"),
    "damaged archive": (gzip.compress(LINES.encode())[:-12], {}, "damaged or cut short"),
    "deep": ("[" * 100_000, {}, "nested too deeply"),
    "no column": ([{"body": "a", "label": 1}], {}, "no text column. Its columns are: body, label"),
    "wrong column": (LINES, {"columns": {"label": "stars"}}, "no column 'stars', which data.columns.label names"),
    "wrong position": (LINES, {"columns": {"text": 2}}, "no column 2"),
    "list as text": ([{"text": ["a"], "label": 1}], {}, "line 1: the text should be text"),
    "no labels": ([{"text": "a", "label": -1}], {}, "no usable rows: it has 1 row with the label -1"),
    "endless text": ([{"text": "a" * (2**22 + 1), "label": 1}], {}, "line 1: the text has more than 4,194,304"),
    "endless label": ([{"text": "a", "label": "a" * 1001}], {}, "line 1: the label has over 1,000 characters"),
    "endless list": ("[" + "{}," * 3_000_000 + "{}]", {}, "8,000,000 items. Write the file as JSON Lines"),
    "named column never comes": (LINES, {"columns": {"textPair": "reply"}}, "no column 'reply'"),
    "few texts": ([*ROWS, {"label": 1}, {"label": 0}], {}, r"too many rows .* no text \(first at line 3\)"),
    "nothing to split": (ROWS[:1], {"evalFraction": 0.5}, "evalFraction cannot split"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_data_is_refused_with_its_cause(read, case):
    content, data, message = BAD[case]
    with pytest.raises(InvalidInput, match=message):
        read(content, **data)


def test_an_unknown_format_is_refused(read):
    with pytest.raises(InvalidInput, match=r"must end in \.json"):
        read("text,label\n", "data.xls")


def test_a_huge_line_of_json_lines_is_not_told_to_become_json_lines(read, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_VALUE_CHARACTERS", 50)
    long = {"text": "a" * 50, "label": 1}
    for rows in ([long, ROWS[1]], [ROWS[1], long]):
        with pytest.raises(InvalidInput, match=r"more than 50 characters .*\. Shorten or remove that row\.$"):
            read(rows)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_huge_value_is_refused(read, monkeypatch, indent):
    monkeypatch.setattr(json_files, "MAX_VALUE_CHARACTERS", 50)
    with pytest.raises(InvalidInput, match="more than 50 characters"):
        read(json.dumps(ROWS, indent=indent))


def test_columns_by_name_or_position_and_ids_as_written(read):
    (example,) = read(
        [{"idx": "a-1", "x": "one", "y": "two", "z": "no"}], columns={"text": 1, "textPair": "y", "label": 3}
    )
    assert (example.id, example.text, example.text_pair, example.label) == ('"a-1"', "one", "two", "no")


def test_unlabelled_rows_are_counted_and_ids_stay_positions(read, caplog):
    examples = read([{"text": "a"}, {"text": "b", "label": -1}, {"text": "half \ud83d", "label": 1.0}])
    assert [(x.id, x.text, x.label) for x in examples] == [("2", "half \ufffd", "1")]
    assert "skipped 1 row with no label (first at line 1); skipped 1 row with the label -1" in caplog.text


def flat(answers):
    return [{"id": "q", "question": "Where?", "context": CONTEXT, "answers": answers}]


ROME = {"text": "Rome", "answer_start": 15}
NESTED = {
    "version": "1.1",
    "data": [{"paragraphs": [{"context": CONTEXT, "qas": [{"id": "q", "question": "Where?", "answers": [ROME]}]}]}],
}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(NESTED),
        json.dumps(NESTED | {"description": "more"}, indent=1),
        flat([ROME]),
        flat(ROME),
        flat({"text": ["Rome"], "answer_start": [15]}),
        flat([{"text": " Rome", "answer_start": 14}]),
        flat([{"text": "Rome", "answer_start": 2}]),
        flat("Rome"),
        [{"header": {}}, {"context": CONTEXT, "qas": [{"qid": "q", "question": "Where?", "answers": ["Rome"]}]}],
        [
            {
                "documents": [
                    {"passage": "", "questions": []},
                    {"passage": CONTEXT, "questions": [{"qid": "q", "query": "?", "answer": "Rome"}]},
                ]
            }
        ],
        [{"id": "story", "passage": CONTEXT, "questions": [{"qid": "q", "query": "Where?", "answer": "Rome"}]}],
    ],
)
def test_every_shape_of_answer_gives_the_same_question(read, content):
    (example,) = read(content, task="question-answering")
    assert (example.id, example.context, example.answers, example.start, example.end) == (
        '"q"',
        CONTEXT,
        ["Rome"],
        15,
        19,
    )


@pytest.mark.parametrize(
    "cells",
    [
        {"answers": json.dumps([ROME])},
        {"answers": str({"text": ["Rome"], "answer_start": [15]})},
        {"answers": "{'text': array(['Rome'], dtype=object), 'answer_start': array([15], dtype=int32)}"},
        {"answer_text": "Rome", "answer_start": 15},
    ],
    ids=["json", "python", "numpy", "flat"],
)
def test_answers_in_a_csv_file(read, cells):
    table = pd.DataFrame([{"question": "Where?", "context": CONTEXT + " Rome!"} | cells])
    (example,) = read(table.to_csv(), "data.csv", task="question-answering")
    assert (example.answers, example.start, example.end) == (["Rome"], 15, 19)


def test_answers_that_numpy_printed_stay_apart(read):
    (example,) = read(flat("['in Rome'\n \"Rome\" 'Ann\\'s' 'town']"), task="question-answering")
    assert example.answers == ["in Rome", "Rome", "Ann's", "town"]


def test_an_offset_that_counts_crlf_holds_in_a_csv_file(read):
    context = "Rome\r\n" * 9
    table = pd.DataFrame([{"question": "?", "context": context, "answer": "Rome", "answer_start": 6 * 7}])
    assert read(table.to_csv(), "data.csv", task="question-answering")[0].start == 5 * 7


@pytest.mark.parametrize("column", ["question", "context"])
def test_many_empty_cells_fail_the_job(read, column):
    with pytest.raises(InvalidInput, match="too many rows that cannot be used"):
        read(flat("Rome") + [flat("Rome")[0] | {column: ""}] * 3, task="question-answering")


def test_an_answer_that_occurs_twice_needs_its_offset(read):
    (example,) = read(flat({"text": "Ann", "answer_start": 22}), task="question-answering")
    assert example.start == 21
    with pytest.raises(InvalidInput, match="no plain place"):
        read(flat("Ann"), task="question-answering")


def test_the_evaluation_file_keeps_what_can_be_scored_and_the_training_files_columns(tmp_path):
    train = write_lines(tmp_path / "train.jsonl", [flat("Rome")[0] | {"question": "Which city?"}])
    held_out = write_lines(tmp_path / "eval.jsonl", [dict(reversed(flat("Ann")[0].items()))])
    (example,) = examples_of(train, "question-answering", eval=str(held_out), columns={"question": 1}).eval
    assert (example.question, example.answers) == ("Where?", ["Ann"])


@pytest.mark.parametrize("label", [["spam"], "['spam']", '["spam"]'], ids=str)
def test_a_list_of_one_label_is_that_label(read, label):
    assert [x.label for x in read([{"text": "a", "label": label}, {"text": "b", "label": "ham"}])] == ["spam", "ham"]


@pytest.mark.parametrize(("name", "data"), [("text_b", {}), ("reply", {"columns": {"textPair": "reply"}})])
def test_a_second_text_that_first_appears_far_down_is_used(read, name, data):
    examples = read([ROWS[1]] * 1500 + [ROWS[1] | {name: "late"}], **data)
    assert (examples[0].text_pair, examples[-1].text_pair) == (None, "late")


def test_nested_questions_inherit_the_outer_fields_that_the_job_names(read):
    story = {"id": 7, "title": "Trips", "story": CONTEXT, "qas": [{"ask": "Where?", "answers": [ROME]}]}
    (example,) = read([story], task="question-answering", columns={"context": "story", "question": "ask"})
    assert (example.id, example.question, example.context[example.start : example.end]) == ("0", "Where?", "Rome")


def test_the_span_that_mrqa_detected_is_the_one_to_train_on(read):
    asked = {
        "question": "Who stayed?",
        "answers": ["ann"],
        "detected_answers": [{"text": "ann", "char_spans": [[21, 23]]}],
    }
    (example,) = read([{"context": CONTEXT, "qas": [asked]}], task="question-answering")
    assert (example.answers, example.start, example.end) == (["ann"], 21, 24)


@pytest.mark.parametrize(("encoding", "unit"), [("utf-16-le", 2), ("utf-8", 1)])
def test_offsets_that_count_code_units(read, encoding, unit):
    before = "🙂" * 5 + " Ann left. "
    row = {
        "question": "?",
        "context": f"{before}Ann stayed.",
        "answers": {"text": "Ann", "answer_start": len(before.encode(encoding)) // unit},
    }
    assert read([row], task="question-answering")[0].start == len(before)


def test_a_row_under_other_keys_is_not_dropped_for_having_an_empty_list(read):
    with pytest.raises(InvalidInput, match="1 row with no text but with body"):
        read([*ROWS, {"body": "call me", "tag": 1, "Comments": []}])
