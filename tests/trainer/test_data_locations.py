"""Folders, globs, and what `datasets` and pandas save."""

import gzip
from decimal import Decimal

import datasets
import pandas as pd
import pytest

from finetune_trainer.runtime.errors import InvalidInput
from jobs import questions, reviews, write_lines
from training import examples_of

ROWS = [row | {"text": f"{row['text']} {number}"} for number, row in enumerate(reviews(2500))]
FEATURES = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))


def content(examples):
    return [{"text": example.text, "label": int(example.label)} for example in examples]


def saved(rows):
    return datasets.Dataset.from_list(rows, features=FEATURES)


def as_gzip(path):
    path.write_bytes(gzip.compress(pd.DataFrame(ROWS).to_parquet()))


@pytest.mark.parametrize(
    ("name", "save", "class_names"),
    [
        ("data.parquet", saved(ROWS).to_parquet, ["bad", "good"]),
        ("folder", lambda path: saved(ROWS).save_to_disk(path, num_shards=3), ["bad", "good"]),
        ("pandas.parquet", pd.DataFrame(ROWS).assign(when=pd.Timestamp(1), raw=b"\xff").to_parquet, None),
        ("decimal.parquet", pd.DataFrame([row | {"label": Decimal(row["label"])} for row in ROWS]).to_parquet, None),
        ("data.feather", pd.DataFrame(ROWS).to_feather, None),
        ("data.parquet.gz", as_gzip, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arrow_formats(tmp_path, name, save, class_names):
    save(tmp_path / name)
    examples = examples_of(tmp_path / name)
    assert (content(examples.train), examples.facts.first.class_names) == (ROWS, class_names)


def test_questions_in_parquet_are_those_in_json(tmp_path):
    datasets.Dataset.from_list(questions(5)).to_parquet(tmp_path / "data.parquet")
    files = (tmp_path / "data.parquet", write_lines(tmp_path / "data.jsonl", questions(5)))
    from_parquet, from_json = (list(examples_of(file, "question-answering").train) for file in files)
    assert from_parquet == from_json


def test_a_folder_of_splits_gives_each_purpose_its_own(tmp_path):
    parts = {"train": ROWS[:4], "test": ROWS[4:6], "validation": ROWS[6:9]}
    datasets.DatasetDict({name: saved(rows) for name, rows in parts.items()}).save_to_disk(tmp_path / "saved")
    for name, rows in parts.items():
        write_lines(tmp_path / f"plain/data/{name}-00000.jsonl", rows)
    for name in ("runs/a/predictions.jsonl", "base/tokenizer.json"):
        write_lines(tmp_path / "plain" / name, [{}])
    (tmp_path / "plain/labels.txt").write_text("bad\ngood")
    (tmp_path / "plain/README.txt").write_text("about")
    for folder in (tmp_path / "saved", tmp_path / "plain"):
        examples = examples_of(folder, eval=str(folder))
        assert (content(examples.train), content(examples.eval)) == (parts["train"], parts["validation"])


@pytest.mark.parametrize("location", ["run [1]", "run [1]/*", "**/part-*.jsonl"])
def test_parts_are_read_in_order_and_ids_run_through_them(tmp_path, location):
    for number in range(11):
        write_lines(tmp_path / f"run [1]/part-{number}.jsonl", ROWS[number : number + 1] if number != 5 else [])
    write_lines(tmp_path / "run [1]/.ipynb_checkpoints/part-0.jsonl", ROWS)
    write_lines(tmp_path / "run [1]/_temporary/part-0.jsonl", ROWS)
    (tmp_path / "run [1]/_SUCCESS").touch()
    examples = examples_of(tmp_path / location).train
    assert content(examples) == ROWS[:5] + ROWS[6:11]
    assert [example.id for example in examples] == list("0123456789")


@pytest.mark.parametrize(
    ("files", "location", "message"),
    [
        ({"a.csv": ""}, "*.jsonl", r"No file matches .*\*\.jsonl\. .* holds a\.csv"),
        ({"a.png": ""}, ".", "holds no data files: a.png"),
        ({"test.csv": ""}, ".", "nothing named for data.train: test.csv"),
        ({"train-fares.csv": "", "bus-fares.csv": ""}, ".", "train-fares.csv, which may be a split, and bus-fares.csv"),
        ({"train.csv": "", "test.csv": "", "bus-labels.csv": ""}, ".", r"alone:\s+data: {train: \S+/train.csv}$"),
        ({"TestData.csv": "", "devset.csv": ""}, ".", "nothing named for data.train"),
        ({"a.csv": "", "a.jsonl": ""}, ".", r"holds \.csv and \.jsonl files"),
        ({"a.csv": "text,label\na,1", "b.csv": "text,text2,label\na,b,1"}, ".", "b.csv has other columns"),
        ({"a.parquet": "PAR1 cut short"}, "a.parquet", "a.parquet is damaged or cut short"),
        ({"a.arrow": "text,label"}, "a.arrow", "a.arrow is damaged or cut short"),
        ({"state.json": '{"_data_files": [{"filename": "x"}]}', "dataset_info.json": "{}"}, ".", "x is missing"),
        ({}, "hf://squad", "not of the form hf://owner/name"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, files, location, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InvalidInput, match=message):
        examples_of(location if "://" in location else tmp_path / location)
