"""Memory follows the model, and not the length of the texts. Each case runs in a new process, for its peak."""

import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from finetune_trainer.tasks.tokenising import clipped
from jobs import write_lines

SCRIPT = """
import json, pathlib, re, sys, tempfile
from finetune_api.recipe import Recipe
from finetune_api.validation import parse
from finetune_trainer.models.source import ModelLocation, open_source
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.cache import Cache
from finetune_trainer.training.preparation import prepare

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024

source = open_source(ModelLocation(sys.argv[1]))
for task, file in json.loads(sys.argv[2]):
    open("/proc/self/clear_refs", "w").write("5")
    before, recipe = peak(), parse(Recipe, {"task": task, "model": "m", "data": {"train": file}})
    with tempfile.TemporaryDirectory() as folder:
        try:
            outcome = prepare(recipe, {"train": [pathlib.Path(file)]}, source, Cache(None), pathlib.Path(folder))
        except InvalidInput as error:
            outcome = str(error)
    print(json.dumps([pathlib.Path(file).name, [outcome, peak() - before]]))
"""
TEXT = "She lives in Lima. "


def compressed(path, *parts):
    with pa.CompressedOutputStream(str(path), "zstd") as file:
        for part, count in parts:
            for _ in range(count):
                file.write(part.encode())
    return path


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, small):
    folder = tmp_path_factory.mktemp("large")
    asked = {"question": "Where?", "context": TEXT * 2500, "answers": {"text": "Lima", "answer_start": 13}}
    repeated = pa.DictionaryArray.from_arrays(pa.array([0] * 600, pa.int32()), [TEXT * 300_000])
    table = pa.table({"text": repeated, "label": [0, 1] * 300})
    pq.write_table(table, folder / "one.parquet", dictionary_pagesize_limit=2**30, store_schema=False)
    files = [
        compressed(folder / "long.csv.zst", ("text,label\n", 1), (f"{TEXT * 100_000},a\n{TEXT},b\n", 40)),
        compressed(folder / "wide.csv.zst", ("text,label\n", 1), ("," * 4_000_000 + "x\n", 200)),
        compressed(folder / "list.json.zst", ("[\n", 1), ("[]," * 2**20 + "\n", 15), ("[]]", 1)),
        folder / "one.parquet",
    ]
    cases = [("question-answering", write_lines(folder / "contexts.jsonl", [asked] * 100))]
    cases += [("text-classification", file) for file in files]
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, small, json.dumps(cases, default=str)], text=True)
    return dict(map(json.loads, printed.splitlines()))


@pytest.mark.integration
def test_long_texts_are_read_and_files_past_a_limit_are_refused_in_little_memory(outcomes):
    refusals = {
        "wide.csv.zst": "16,384 cells",
        "list.json.zst": "8,000,000 items",
        "one.parquet": "4,194,304 characters",
    }
    assert len(outcomes) == 5
    for name, (error, megabytes) in outcomes.items():
        assert refusals[name] in error if name in refusals else error is None
        assert megabytes < 400, name


@pytest.fixture(scope="module", params=["left", "right"])
def tokenizer(request, tiny):
    return AutoTokenizer.from_pretrained(tiny, truncation_side=request.param)


@given(
    st.lists(
        st.tuples(st.sampled_from([TEXT, " ", "unbelievably", "語", "a"]), st.integers(1, 3000)), min_size=1, max_size=4
    )
)
def test_clipping_a_text_changes_none_of_its_tokens(tokenizer, parts):
    text = "".join(part * count for part, count in parts)
    short, whole = (tokenizer(one, truncation=True, max_length=32) for one in (clipped(text, tokenizer, 32), text))
    assert short == whole
