import io
import zipfile

import openpyxl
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


def workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(list(row))
    with io.BytesIO() as buffer:
        book.save(buffer)
        return buffer.getvalue()


FORMS = {
    "clean.csv": CLEAN,
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "unicode.txt": TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
    "unmarked.csv": CLEAN.encode("utf-16-le"),
    "utf-32.csv": CLEAN.encode("utf-32"),
    "single-quotes.csv": TABLE.to_csv(index=False, quotechar="'"),
    "all-single-quotes.csv": TABLE.to_csv(index=False, quotechar="'", quoting=1, sep=";"),
    "reordered.csv": TABLE[:3].to_csv(index=False)
    + "Label,TEXT\n"
    + TABLE[3:][["label", "text"]].to_csv(index=False, header=False),
    "renamed.csv": TABLE[:3].to_csv(index=False)
    + "Sentiment,Review\n"
    + TABLE[3:][["label", "text"]].to_csv(index=False, header=False),
    "sheet.xlsx": workbook(data=[TABLE.columns, *((text, int(label)) for text, label in ROWS)]),
    "sheets.xlsx": workbook(
        notes=[["Read me"]], data=[["Reviews"], [], [None, "Text", "Label"], *((None, *row) for row in ROWS)]
    ),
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
    "spilled into unnamed columns": (
        "label,text,,\n1,fine,,\n0,slow,dear,and rude\n1,good,,\n0,late,cold,\n",
        "has 2 rows whose cells .* first is at line 3: 'dear' is in a column with no name",
    ),
    "spilled into a named column": ("label,text,by\n1,fine,Al\n0,slow, and rude\n", "1 row .* line 3: .*'and rude'"),
    "spilled into the label": ("text,label,by\nfine,1,Al\nslow, and rude,0\n", "1 row .* line 3: .*'and rude'"),
    "an unknown header": ("text,label\na,1\nlabel,body\n0,b\n", "line 3: it looks like a header with other columns"),
    "a bare apostrophe": ("text,label\n'fine','1'\n'it's bad','0'\n", "line 3: .* a quote inside it as ''"),
    "far down": (b"text,label\n" + b"a,1\n" * 9000 + b"\xa3,1\n", "line 9002: .* set data.encoding. `finetune init`"),
    "NUL": ("text,label\na,1\n\0\0\0\n", "line 3: has a NUL character"),
    "LFS": ("version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    "endless row": ("text,label\n" + "," * 20_000 + "x\n", "line 2: has more than 16,384 cells"),
    "only a header": ("text,label\n", "has no rows"),
    "Cyrillic": (b"text,label\n" + "привет,1".encode("cp1251"), "line 2: the byte 0xEF is not UTF-8"),
    "Mac Roman": ("text,label\ncafé,1\n".encode("mac-roman"), "line 2: the byte 0x8E is not UTF-8"),
    "two encodings": (b"text,label\n\xe9,1\n" + "é,0\n".encode(), "line 2: the byte 0xE9 is not UTF-8"),
    "workbook": (zipped(a="", b=""), "archive of 2 files. Unpack it, or name a workbook .xlsx"),
    "endless line": ("text,label\n" + "a" * (2**24 + 1), "line 2: has more than 16,777,216 characters"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_refused_with_its_cause(read, case):
    content, message = BAD[case]
    with pytest.raises(InvalidInput, match=message):
        read(content)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Příliš žluťoučký", "cp1250"), ("Iğdır'ın şişesi", "cp1254"), ("表示が遅い", "shift_jis")],  # noqa: RUF001
)
def test_a_code_page_is_never_guessed(read, text, encoding):
    content = f"text,label\nplain,0\n{text},1\n"
    with pytest.raises(InvalidInput, match=r"line 3: .*data.encoding"):
        read(content.encode(encoding))
    for saved in (encoding, "utf-8-sig", "utf-16"):
        assert read(content.encode(saved), encoding=encoding) == [("plain", "0"), (text, "1")]
    with pytest.raises(
        InvalidInput, match=r"is UTF-8, which the encoding that is set would garble|remove it for UTF-8"
    ):
        read(content, encoding=encoding)


def test_a_code_page_that_is_utf_8_by_accident_is_read(read):
    text = "CAF\u00c9\u2019S"
    assert read(f"text,label\n{text},1\n".encode("cp1252"), encoding="cp1252") == [(text, "1")]


def test_an_unknown_encoding_is_named(read):
    with pytest.raises(InvalidInput, match=r"data.encoding is 'ansii', which is no encoding"):
        read(CLEAN, encoding="ansii")


@pytest.mark.parametrize(
    "content",
    [
        "label, text, by\n1, fine, Al\n0, slow, Bo\n",
        "label,text,by\n1,fine,\n0,slow,Bo\n",
        'label,text,by\n1,"fine", Al\n0,slow,Bo\n',
        "text,label\nfine, 1\nslow,0\n",
    ],
)
def test_spaces_and_sparse_columns_alone_are_no_sign_of_a_cut_text(read, content):
    assert read(content) == [("fine", "1"), ("slow", "0")]


def test_an_apostrophe_that_opens_a_text_is_text(read):
    texts = ["'tis the season", "'quoted'", "plain", "it's", "the boys'"]
    assert [text for text, _ in read("text,label\n" + "".join(f"{text},1\n" for text in texts))] == texts


def test_single_quotes_that_first_appear_far_down(read):
    assert read("text;label\n" + "plain;1\n" * 500 + "'a; b''s';0\n")[-1] == ("a; b's", "0")


def test_the_word_label_can_be_a_text(read):
    assert read("text,label\nrun,verb\nlabel,verb\n")[-1] == ("label", "verb")


def test_single_quotes_with_backslashes(read):
    assert read("'text','label'\n'it\\'s, fine','1'\n") == [("it's, fine", "1")]


def test_a_small_sheet_that_has_a_usual_name_is_not_taken_for_the_data(read):
    book = workbook(codes=[["Label", "Meaning"], [1, "good"]], data=ROWS * 5)
    assert read(book, "data.xlsx", **BY_POSITION) == ROWS * 5


def test_fasttext(read):
    assert read("__label__1,good film\n__label__2 , bad\n", "a.txt") == [("good film", "1"), ("bad", "2")]
    assert read("__label__up it rose, a lot\n\nit fell __label__down\n", "a.txt") == [
        ("it rose, a lot", "up"),
        ("it fell", "down"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            workbook(may=[["text", "label"], ["a", 1]], june=[["text", "label"], ["b", 0]]),
            "several sheets .*: may, june",
        ),
        (workbook(may=[["text", "label"], ["a", 1]], june=[["body", "label"], ["b", 0]]), "several sheets"),
        (workbook(empty=[]), "has no rows"),
        (CLEAN, "is not an .xlsx workbook"),
        (zipped(a=""), "is damaged, or is no workbook"),
    ],
    ids=["two tables", "one with another name", "empty", "renamed CSV", "other archive"],
)
def test_a_bad_workbook_is_refused_with_its_cause(read, content, message):
    with pytest.raises(InvalidInput, match=message):
        read(content, "data.xlsx")
