"""The job files in examples/, on ten rows of data and with the large models shrunk."""

import pytest
import yaml

from finetune_client.backends.local.backend import adapt
from finetune_client.job_input import read_job_file
from jobs import ROOT, questions, reviews, write_lines
from shrunk_models import FAMILIES, shrink
from training import predictions, run_here

UNANSWERABLE = {"id": "none", "question": "Who?", "context": "It rained.", "answers": []}
EVALUATED = {"squad": 2, "squad2": 10, "imdb": 2, "imdb-tiny": 10, "cola": 10}


def write_data(name, path):
    if name == "cola":
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(f"source\t{row['label']}\t\t{row['text']}\n" for row in reviews(10)))
    else:
        write_lines(path, {"squad": questions(10), "squad2": [*questions(9), UNANSWERABLE]}.get(name, reviews(10)))


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_an_example_runs(tmp_path, example):
    text = example.read_text()
    spec = yaml.safe_load(text)["spec"]
    if (model := spec["recipe"]["model"]) in FAMILIES:
        text = text.replace(model, shrink(model, tmp_path / "shrunk"))
    job = tmp_path / example.name
    job.write_text(text)
    for file in filter(None, map(spec["recipe"]["data"].get, ("train", "eval"))):
        write_data(example.stem, tmp_path / file.removeprefix("/data/"))
    with job.open("rb") as file:
        local = adapt(read_job_file(file), {volume["name"]: tmp_path for volume in spec["volumes"]}).job.spec
    run_here(tmp_path, local.recipe.as_written(), local.output)
    assert len(predictions(tmp_path / spec["output"].split("/", 2)[2])) == EVALUATED[example.stem]
