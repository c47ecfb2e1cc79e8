import io
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune_trainer.runtime.errors import InvalidInput
from training import examples_of

ROWS = [("NA", "1"), ("007", "0"), ('café; "so", she said', "1"), ("two\nlines", "0"), ("null", "1"), ("None", "0")]
TABLE = pd.DataFrame(ROWS, columns=["text", "label"])
CLEAN = TABLE.to_csv(index=False)
BY_POSITION = {"columns": {"text": 0, "label": 1}}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def read(content, name="data.csv", **data):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(example.text, example.label) for example in examples_of(folder / name, **data).train]

    return read


def zipped(**members):
    with io.BytesIO() as buffer:
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, text in members.items():
                archive.writestr(name, text)
        return buffer.getvalue()


FORMS = {
    "clean.csv": CLEAN,
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "unicode.txt": TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
    "unmarked.csv": CLEAN.encode("utf-16-le"),
    "ansi.csv": CLEAN.encode("cp1252"),
    "semicolons.csv": TABLE.to_csv(index=False, sep=";"),
    "hint.csv": "sep=|\n" + TABLE.to_csv(index=False, sep="|"),
    "tabs.csv": TABLE.to_csv(index=False, sep="\t"),
    "all-quoted.tsv": TABLE.to_csv(index=False, sep="\t", quoting=1),
    "index.csv": TABLE.to_csv(),
    "capitals.csv": CLEAN.replace("text,label", " Text, LABEL"),
    "blank-rows.csv": "\n" + CLEAN.replace("007", ",\n\n007") + ",\n",
    "title.csv": "Reviews, by label\nExported today,\n\n" + CLEAN,
    "trailing-commas.csv": TABLE.assign(a="").to_csv(index=False).replace(",a", "", 1),
    "joined.csv": TABLE[:3].to_csv(index=False) + "\ufeff" + TABLE[3:].to_csv(index=False),
    "data.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "data.zip": zipped(**{"inner/data.csv": CLEAN, "__MACOSX/._data.csv": "x"}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_examples(read, name):
    assert read(FORMS[name], name) == ROWS


@pytest.mark.parametrize("title", ["", "Reviews\n"])
@pytest.mark.parametrize("header", [False, True, ["tweet", "mood"], ["0", "1"]], ids=str)
@pytest.mark.parametrize("labels", [{}, {"0": "bad", "1": "good"}], ids=["numbers", "words"])
def test_columns_by_position_with_or_without_a_header(read, title, header, labels):
    table = TABLE.replace({"label": labels})
    assert read(title + table.to_csv(index=False, header=header), **BY_POSITION) == list(table.itertuples(index=False))


def test_the_user_can_say_whether_there_is_a_header(read):
    assert read("a,x\nb,y\n", **BY_POSITION) == [("a", "x"), ("b", "y")]
    assert read("a,x\nb,y\n", **BY_POSITION, header=True) == [("b", "y")]
    assert read("text,label\nb,y\n", **BY_POSITION, header=False) == [("text", "label"), ("b", "y")]


def test_a_tsv_file_with_unbalanced_quotes_and_no_header(read):
    texts = ['"Come in, he said.', "Nothing here.", 'It ended."', '"Whole."']
    content = "".join(f"src\t{number % 2}\t\t{text}\n" for number, text in enumerate(texts))
    assert [text for text, _ in read(content, "data.tsv", columns={"text": 3, "label": 1})] == texts


@given(st.lists(st.text('ab ",;\t\n|', min_size=1).map(str.strip).filter(bool), min_size=1), st.sampled_from(",;\t"))
def test_what_pandas_writes_is_read_back(read, texts, separator):
    table = pd.DataFrame({"text": texts, "label": "1"})
    assert read(table.to_csv(index=False, sep=separator)) == list(table.itertuples(index=False))


BAD = {
    "bare comma": ("text,label\na,1\nwell, no,0\n", r"line 3: expected 2 cells, as on line 1, but found 3: \['well'"),
    "bare comma before a blank": ("text,label,note\na,1,\nwell, no,0,\n", "line 3: expected 3 cells"),
    "bare line break": ('text,label\n"a\nb",1\nhalf\nof it,0\n', "line 4: expected 2 cells"),
    "open quote": ('text,label\na,1\n"b,0\nc,1\n"d",0\n', "line 3: a cell opens with a quote"),
    "quote never closed": ('text,label\n"b,0\nc,1\n', "line 2: a cell opens with a quote"),
    "no header": ("good,1\nbad,0\n", "no text column. Its columns are: good, 1. Give its name, or its position"),
    "only a header": ("text,label\n", "has no rows"),
    "Cyrillic": (b"text,label\n" + "привет,1".encode("cp1251"), "line 2: the byte 0xEF is not UTF-8"),
    "Mac Roman": ("text,label\ncafé,1\n".encode("mac-roman"), "line 2: the byte 0x8E is not UTF-8"),
    "two encodings": (b"text,label\n\xe9,1\n" + "é,0\n".encode(), "line 3: this is UTF-8, but earlier lines are not"),
    "workbook": (zipped(a="", b=""), "archive of 2 files. Unpack it, or save a workbook as CSV"),
    "endless line": ("text,label\n" + "a" * (2**24 + 1), "line 2: has more than 16,777,216 characters"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_refused_with_its_cause(read, case):
    content, message = BAD[case]
    with pytest.raises(InvalidInput, match=message):
        read(content)
