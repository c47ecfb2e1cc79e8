"""The job files in examples/, on ten rows of data and with the large models shrunk."""

from pathlib import Path

import pytest
import yaml

from chat_models import small_decoder
from finetune_client.backends.local.placement import adapt
from finetune_client.job_input import read_job_file
from jobs import ROOT, distinct_reviews, questions, write_lines
from shrunk_models import FAMILIES, shrink
from training import predictions, run_here

LINES = {
    "cola": "source\t{label}\t\t{text}\n",
    "wnut17": "{word}\tO\nAda\tB-person\n\t\n",
    "goemotions": "{text}\t{label},27\t{word}\n",
    **dict.fromkeys(("stsb", "stsb-embedding"), "{text},it was,{label}.5\n"),
}
UNANSWERABLE = {"id": "none", "question": "Who?", "context": "It rained.", "answers": []}


def write_data(name, path, start):
    reviews, asked = distinct_reviews(10, start), questions(10, seed=start)
    if line := LINES.get(name):
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(line.format(**row, word=row["text"].replace(" ", ".")) for row in reviews))
    else:
        unanswerable = UNANSWERABLE | {"question": f"Who is {start}?"}
        solved = [{"question": row["text"], "answer": "it was dull"} for row in reviews]
        write_lines(
            path,
            solved
            if name.startswith("gsm8k")
            else {"squad": asked, "squad2": [*asked[1:], unanswerable]}.get(name, reviews),
        )


@pytest.mark.integration
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_an_example_runs(tmp_path, example):
    text = example.read_text()
    spec = yaml.safe_load(text)["spec"]
    if (model := spec["recipe"]["model"]) in FAMILIES:
        text = text.replace(model, shrink(model, tmp_path / "shrunk"))
    elif spec["recipe"]["task"] == "text-generation":
        text = text.replace(model, small_decoder(tmp_path / "shrunk")).replace("nvidia.com/gpu: 4, ", "")
    job = tmp_path / example.name
    job.write_text(text)
    data = spec["recipe"]["data"]
    for number, file in enumerate(filter(None, map(data.get, ("train", "eval")))):
        write_data(example.stem, tmp_path / file.removeprefix("/data/"), 10 * number)
    with job.open("rb") as file:
        local = adapt(read_job_file(file), {volume["name"]: tmp_path for volume in spec["volumes"]}).job.spec
    result = run_here(tmp_path, local.recipe.as_written(), local.output)
    evaluated = 10 if "eval" in data else 10 - result.train_examples
    assert (
        len(predictions(tmp_path / Path(local.output).relative_to(tmp_path))) == result.eval_examples == evaluated > 0
    )
