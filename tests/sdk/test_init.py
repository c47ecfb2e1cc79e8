"""Each job that `finetune init` writes is read as `finetune run` reads it, and its data as training does."""

import csv
import gzip
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from finetune_api.tasks import TASKS
from finetune_client.backends.local.placement import adapt
from finetune_client.cli.local_commands import init, render
from finetune_client.job_input import read_job_file
from finetune_trainer.data import validation
from finetune_trainer.data.examples import load_examples
from finetune_trainer.data.locations import find_files
from finetune_trainer.suggest import sample

TEXTS = [f"This is the review of film {n}, and it is not long" for n in range(30)]
LABELS = ["good", "bad", "dull"] * 10
REVIEWS = [["text", "label"], *zip(TEXTS, LABELS, strict=True)]
OTHERS = [["text", "label"], *((f"{text}!", label) for text, label in REVIEWS[1:])]
CONTEXTS = [f"The tower of town {n} was built by mason{n} in a year that is not known." for n in range(30)]
QUESTIONS = [f"Who built tower {n}?" for n in range(30)]
ANSWERS = [f"mason{n}" for n in range(30)]
BITS = [0, 1] * 15


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, rows):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    if ".parquet" in name:
        pq.write_table(pa.Table.from_pylist(records), path)
        return name
    text = io.StringIO()
    if ".jsonl" in name:
        text.writelines(json.dumps(record) + "\n" for record in records)
    else:
        csv.writer(text, delimiter="\t" if ".tsv" in name else ",").writerows(rows)
    path.write_bytes(gzip.compress(text.getvalue().encode()) if name.endswith(".gz") else text.getvalue().encode())
    return name


def table(names, *columns):
    return [*([names] if names else []), *zip(*columns, strict=True)]


def job_for(*arguments):
    result = CliRunner().invoke(init, [*arguments, "-o", "job.yaml", "--force"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    with Path("job.yaml").open("rb") as file:
        job_file = read_job_file(file)
    rendered = CliRunner().invoke(render, ["job.yaml"])
    assert (rendered.exit_code, rendered.stderr) == (0, "")
    return adapt(job_file, {}).job, result.stderr


def refusal(*arguments):
    result = CliRunner().invoke(init, arguments, catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, "")
    return result.stderr


def trained_on(job):
    recipe = job.spec.recipe
    files = {p: find_files(getattr(recipe.data, p), p) for p in ("train", "eval") if getattr(recipe.data, p)}
    reader = sample.READERS[recipe.task]
    examples = load_examples(recipe, files, reader, Path(tempfile.mkdtemp(dir=".")))
    validation.check(examples.facts, reader.rules)
    return list(examples.known)


@pytest.mark.parametrize(
    ("name", "rows", "pairs"),
    [
        ("a.csv", REVIEWS, None),
        ("a.csv", [["Reviews", "of May"], *REVIEWS], None),
        ("a.tsv.gz", table(None, range(30), LABELS, [""] * 29 + ["*"], TEXTS), None),
        ("a.csv", table(["Meinung", "Urteil"], TEXTS, LABELS), None),
        ("a.csv", table([0, 1], TEXTS, LABELS), None),
        ("a.jsonl", table(["on", "no: #", "1e3"], ["2020-01-02 03:04"] * 30, TEXTS, LABELS), None),
        ("a.parquet", table(["body", "verdict", "score"], TEXTS, LABELS, [0.5, 1.5] * 15), None),
        ("a.jsonl", table(["premise", "hypothesis", "label"], TEXTS, QUESTIONS, LABELS), QUESTIONS),
        ("a.tsv", table(["question", "sentence", "label"], TEXTS, CONTEXTS, LABELS), CONTEXTS),
        ("a.tsv", table(None, TEXTS, CONTEXTS, LABELS), CONTEXTS),
    ],
)
def test_texts_and_labels_are_found(name, rows, pairs):
    job, _ = job_for(write(name, rows))
    read = [(row.text, row.text_pair, row.label) for row in trained_on(job)]
    assert read == list(zip(TEXTS, pairs or [None] * 30, LABELS, strict=True))


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("a.jsonl", table(["question", "context", "answers"], QUESTIONS, CONTEXTS, [[a] for a in ANSWERS])),
        ("a.jsonl", table(["Text", "Frage", "Antwort"], CONTEXTS, QUESTIONS, [{"text": [a]} for a in ANSWERS])),
        ("a.tsv", table(None, ANSWERS, QUESTIONS, CONTEXTS)),
    ],
)
def test_questions_are_found(name, rows):
    job, _ = job_for(write(name, rows))
    read = [(row.question, row.context[row.start : row.end]) for row in trained_on(job)]
    assert read == list(zip(QUESTIONS, ANSWERS, strict=True))


SCORES = [round(n / 7, 2) for n in range(30)]
WORDS = [text.split() for text in TEXTS]
TAGS = [["O"] * 6 + ["B-film"] + ["O"] * 5] * 30
CONLL = "".join(
    "".join(f"{w} {t}\n" for w, t in zip(*row, strict=True)) + "\n" for row in zip(WORDS, TAGS, strict=True)
)
STUDIO_NUMBERS = [[{"result": [{"type": "number", "from_name": "n", "value": {"number": n}}]}] for n in SCORES]
FLAGS = table(["comment", "rude", "spam", "long"], TEXTS, BITS, [1, 0, 0] * 10, [0] * 25 + [1] * 5)


@pytest.mark.parametrize(
    ("name", "rows", "options", "task", "first"),
    [
        ("a.csv", table(None, TEXTS, CONTEXTS, SCORES), "", "text-regression", {"text_pair": CONTEXTS[0], "label": 0}),
        ("a.csv", table(["text", "label"], TEXTS, SCORES), "", "text-regression", {"label": 0}),
        ("a.csv", table(["body", "price"], TEXTS, range(7, 37)), "--task text-regression", None, {"label": 7}),
        (
            "a.csv",
            table(None, TEXTS, CONTEXTS, SCORES),
            "--task embedding",
            None,
            {"text_pair": CONTEXTS[0], "label": 0},
        ),
        ("a.jsonl", table(["query", "positive"], TEXTS, CONTEXTS), "", "embedding", {"label": None}),
        (
            "a.csv",
            table(["n", "Frage", "Antwort"], range(30), TEXTS, CONTEXTS),
            "--task embedding",
            None,
            {"label": None},
        ),
        ("a.tsv", table(None, TEXTS, ["2,8", "8", "2"] * 10), "", "multi-label-classification", {"labels": ["2", "8"]}),
        (
            "a.jsonl",
            table(["text", "label"], TEXTS, [["a", "b"], ["a"], []] * 10),
            "",
            "multi-label-classification",
            {"labels": ["a", "b"]},
        ),
        (
            "a.jsonl",
            table(["text", "tags"], TEXTS, [["a", "b"], ["a"], []] * 10),
            "",
            "multi-label-classification",
            {"labels": ["a", "b"]},
        ),
        (
            "a.jsonl",
            table(
                ["text", "topic", "annotator", "lead_time"],
                TEXTS,
                [{"choices": ["a", "b"]}, "a", "b"] * 10,
                BITS,
                SCORES,
            ),
            "",
            "multi-label-classification",
            {"labels": ["a", "b"]},
        ),
        (
            "a.jsonl",
            table(["data", "annotations"], [{"text": text} for text in TEXTS], STUDIO_NUMBERS),
            "",
            "text-regression",
            {"label": 0},
        ),
        (
            "a.csv",
            table(["text", "tokens", "label"], TEXTS, [12] * 30, ["card arrival", "top up"] * 15),
            "",
            "text-classification",
            {"label": "card arrival"},
        ),
        ("a.csv", FLAGS, "", "multi-label-classification", {"labels": ["spam"]}),
        ("a.csv", FLAGS, "--column labels=rude,long", "multi-label-classification", {"labels": []}),
        ("a.parquet", table(["tokens", "ner_tags"], WORDS, TAGS), "", "token-classification", {"labels": TAGS[0]}),
        (
            "a.jsonl",
            table(["text", "label"], TEXTS, [[[12, 18, "kind"]]] * 30),
            "",
            "token-classification",
            {"ends": [18]},
        ),
        ("a.conll", CONLL, "", "token-classification", {"labels": TAGS[0]}),
        ("a.txt", CONLL, "", "token-classification", {"labels": TAGS[0]}),
    ],
)
def test_the_other_tasks_are_found(name, rows, options, task, first):
    Path(name).write_text(rows) if isinstance(rows, str) else write(name, rows)
    job, _ = job_for(name, *options.split())
    read = trained_on(job)
    assert job.spec.recipe.task == (task or options.split()[1])
    assert [row.text for row in read] == TEXTS
    assert {key: getattr(read[0], key) for key in first} == first


def test_every_task_can_be_named():
    (option,) = (option for option in init.params if option.name == "task")
    assert {*option.type.choices} == {*TASKS} == {*sample.READERS}


def test_a_task_that_was_named_is_not_replaced():
    file = write("a.csv", table(["text", "label"], TEXTS, SCORES))
    assert "set task: text-regression" in refusal(file, "--task", "text-classification")


def test_questions_with_yes_or_no_are_classified():
    job, _ = job_for(write("a.jsonl", table(["question", "passage", "answer"], QUESTIONS, CONTEXTS, map(bool, BITS))))
    assert job.spec.recipe.data.columns.as_written() == {"text": "question", "textPair": "passage", "label": "answer"}


def test_of_two_columns_of_classes_the_numbered_one_is_taken_and_the_other_named():
    job, said = job_for(write("a.tsv", table(None, LABELS, BITS, TEXTS)))
    assert job.spec.recipe.data.columns.as_written() == {"text": 2, "label": 1}
    assert "Column 0 could also be the label" in said


def test_what_it_cannot_tell_an_option_settles():
    write("a.csv", table(["body", "mood", "shop"], TEXTS, LABELS, ["north", "south"] * 15))
    said = refusal("a.csv")
    assert "mood: 3 different, such as 'good', 'bad'" in said
    assert "Add --column label=COLUMN." in said
    job, _ = job_for("a.csv", "--column", "label=shop", "--model", "s3://my/model", "--name", "shops")
    assert (job.metadata.name, job.spec.recipe.model) == ("shops", "s3://my/model")
    assert {row.label for row in trained_on(job)} == {"north", "south"}


def test_a_first_row_that_may_be_names_or_data_is_asked_about():
    write("a.csv", table(["Meinung", "Urteil"], TEXTS, [*LABELS[1:], "rare"]))
    assert "Add --header or --no-header" in refusal("a.csv")
    assert len(trained_on(job_for("a.csv", "--header")[0])) == 30
    assert len(trained_on(job_for("a.csv", "--no-header")[0])) == 31


@pytest.mark.parametrize(
    ("beside", "chosen"),
    [
        ({"films_test.csv": OTHERS, "films_dev.csv.gz": OTHERS, "books_dev.csv": OTHERS}, "films_dev.csv.gz"),
        ({"films_test.csv": OTHERS, "films_dev.csv": table(["text", "label"], TEXTS, [-1] * 30)}, "films_test.csv"),
        ({"films_test.csv": table(["text"], TEXTS)}, None),
        ({"films_test.csv": table(["text", "label"], TEXTS, BITS)}, None),
        ({"films_test.csv": REVIEWS}, None),
        ({"films_extra.csv": OTHERS, "books_dev.csv": OTHERS}, None),
    ],
)
def test_evaluation_is_on_a_neighbour_that_fits_or_else_on_a_share(beside, chosen):
    for name, rows in beside.items():
        write(f"in/{name}", rows)
    job, said = job_for(write("in/films_train.csv", REVIEWS))
    data = job.spec.recipe.data
    assert (data.eval and Path(data.eval).name, data.eval_fraction) == (chosen, None if chosen else 0.2)
    assert ("is not used for evaluation" in said) == ("films_test.csv" in beside and chosen != "films_dev.csv.gz")
    assert (job.metadata.name, job.spec.output) == ("films", f"{Path.cwd()}/runs/films/{job.run}")


def test_a_folder_gives_its_splits():
    write("My Films/train.csv", REVIEWS)
    assert job_for("My Films")[0].spec.recipe.data.eval is None
    write("My Films/test.csv", OTHERS)
    job, _ = job_for("My Films")
    assert (job.metadata.name, job.spec.recipe.data.eval) == ("my-films", str(Path.cwd() / "My Films"))


@pytest.mark.parametrize(
    ("text", "model", "length"),
    [
        ("The café was not what we had hoped for, and that is a pity", "distilbert", 64),
        ("It is the best of them. " * 20, "distilbert", 256),
        ("It is the best of them. " * 200, "distilbert", 512),
        ("De film was in het begin goed, of dat is wat we dachten", "xlm-roberta", 64),
        ("Фильм оказался лучше книги", "xlm-roberta", 64),
        ("这部电影比我想象的要好得多" * 5, "xlm-roberta", 128),
    ],
    ids=["English", "longer", "longest", "Dutch", "Russian", "Chinese"],
)
def test_the_model_and_the_length_fit_the_text(text, model, length):
    job, _ = job_for(write("a.csv", table(None, [f"{text}{n}" for n in range(30)], BITS)))
    assert model in job.spec.recipe.model
    assert job.spec.recipe.training.max_length == length


@pytest.mark.parametrize("name", ["a.tsv", "a.jsonl"])
def test_the_start_of_a_long_file_settles_the_columns_and_all_of_it_is_checked(name, monkeypatch):
    monkeypatch.setattr(sample, "MAX_ROWS", 50)
    texts = [f'"{text}"\nagain' for text in TEXTS] * 100
    job, said = job_for(write(name, table(["text", "y"], texts, [0] * 1500 + [1] * 1499 + ["?"])))
    assert "Read 3,000 rows" in said
    assert (job.spec.recipe.data.columns.label, job.spec.recipe.data.unlabelled) == ("y", ["?"])


@pytest.mark.parametrize(
    ("rows", "field", "value"),
    [
        (table(["text", "label"], TEXTS, [-1, 0, 1] * 10), "unlabelled", []),
        (table(["text", "label"], TEXTS, [*LABELS[1:], "N/A"]), "unlabelled", ["N/A"]),
        (table(["text", "label"], TEXTS, [*LABELS[6:], *[""] * 6]), "unlabelled", [""]),
        (table(["text", "category", "target"], TEXTS, LABELS, BITS), "columns", {"text": "text", "label": "category"}),
        (
            table(["question", "context", "answer"], QUESTIONS, CONTEXTS, ["", *ANSWERS[1:]]),
            "blankAnswers",
            "unlabelled",
        ),
    ],
)
def test_the_field_that_settles_ambiguous_data_is_written_and_pointed_out(rows, field, value):
    job, said = job_for(write("a.csv", rows))
    assert job.spec.recipe.data.as_written()[field] == value
    assert ("Check this" in said, "# a guess" in Path("job.yaml").read_text()) == (True, True)
    assert len(trained_on(job)) >= 24


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Příliš žluťoučký kůň úpěl ďábelské ódy", "cp1250"),
        ("Pijamalı hasta yağız şoföre çabucak güvendi", "cp1254"),  # noqa: RUF001
        ("The CAFÉ’S tea cost £5", "cp1252"),  # noqa: RUF001
        ("Съешь ещё этих мягких французских булок", "cp1251"),
        ("この映画は思ったよりずっと良かった", "cp932"),
    ],
)
def test_a_code_page_is_worked_out_and_a_line_is_shown(text, encoding):
    Path("a.csv").write_bytes(("text,label\n" + "".join(f'"{text} {n}",{n % 2}\n' for n in range(30))).encode(encoding))
    job, said = job_for("a.csv")
    assert (trained_on(job)[0].text, text in said) == (f"{text} 0", True)


def test_utf_8_with_a_stray_byte_is_not_taken_for_a_code_page():
    Path("a.csv").write_bytes("text,label\nthé à la crème,0\n".encode() + b"so \xff,1\n")
    assert "line 3: the byte 0xFF is not UTF-8 text. The rest of it is" in refusal("a.csv")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (table(["question", "answer"], QUESTIONS, CONTEXTS), "--task embedding instead"),
        (table(["text", "label"], TEXTS, ["good", "Good", "bad"] * 10), "differ only in letter case"),
    ],
)
def test_no_job_is_written_where_a_guess_would_be_wrong(rows, message):
    assert message in refusal(write("a.csv", rows))


CHATS = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Thanks"}] for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "rows", "arguments", "columns"),
    [
        ("a.jsonl", table(["messages"], CHATS), [], ["messages"]),
        (
            "a.csv",
            table(["instruction", "input", "output"], QUESTIONS, TEXTS, ANSWERS),
            [],
            ["input", "prompt", "completion"],
        ),
        (
            "a.csv",
            table(["question", "answer"], QUESTIONS, CONTEXTS),
            ["--task", "text-generation"],
            ["prompt", "completion"],
        ),
        ("a.csv", REVIEWS, ["--task", "text-generation"], ["prompt", "completion"]),
        (
            "a.tsv",
            table([], QUESTIONS, CONTEXTS),
            ["--column", "prompt=0", "--column", "completion=1"],
            ["prompt", "completion"],
        ),
        ("a.jsonl", table(["text"], TEXTS), ["--task", "text-generation"], ["text"]),
    ],
)
def test_chat_data_gets_lora_and_generated_answers(name, rows, arguments, columns):
    recipe = job_for(write(name, rows), *arguments)[0].spec.recipe.as_written()
    assert (recipe["task"], recipe["lora"], {*recipe["data"]["columns"]}) == ("text-generation", {}, {*columns})
    assert ("generation" in recipe) == (columns != ["text"])


def test_a_model_that_is_named_is_checked_against_the_data(small):
    assert "does not know" in refusal(write("a.csv", REVIEWS), "--model", small)


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, [], "does not exist"),
        ("", [], "has no rows"),
        ("text,label\n", [], "has no rows"),
        ("text,label\nA text,a\nwith, a comma,b\nMore,b\n", [], "line 3: expected 2 cells"),
        ("text,label\nOne text,a\nAnother,a\n", [], "Every example has the label a"),
        ("text,label\n" + "".join(f"A text,{n}\n" for n in range(30)), [], "a label of its own"),
        ("text,label\nOne,a\nTwo,b\n", ["--column", "label=mood"], "has no column 'mood'"),
        ("text,label\nOne,a\nTwo,b\n", ["--column", "lable=1"], "there is no such role"),
        ("text,label\nOne,a\nTwo,b\n", ["--task", "question-answering"], "--column question=COLUMN"),
        ("text,label\nOne,a\nTwo,b\n", ["--name", "My Job"], "--name: should be lower-case"),
        ("text,label\nOne,a\nTwo,b\n", ["-o", "a.csv", "--force"], "a.csv is the data"),
        ("text,label\nOne,a\nTwo,b\n", ["-o", "missing/job.yaml"], "cannot be written"),
    ],
)
def test_bad_input_is_named(content, arguments, message):
    if content is not None:
        Path("a.csv").write_text(content)
    assert message in refusal("a.csv", *arguments)


def test_a_file_is_not_replaced_unasked():
    Path("job.yaml").write_text("mine")
    assert "--force" in refusal(write("a.csv", REVIEWS), "-o", "job.yaml")
    assert Path("job.yaml").read_text() == "mine"


def test_the_command_prints_the_job_alone_and_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "finetune_client", "init", write("a.csv", REVIEWS)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    job_for("a.csv")
    assert done.stdout == Path("job.yaml").read_text()
    assert "finetune run job.yaml" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"pyarrow", "torch", "transformers"} == {"pyarrow"}
