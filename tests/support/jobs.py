"""Job documents and small data sets."""

import copy
import itertools
import json
import random
from pathlib import Path

from finetune_api import FineTuneJob, FineTuneRuntime
from finetune_api.validation import parse

ROOT = Path(__file__).parents[2]
DATA_VOLUME = {"name": "data", "claimName": "data", "mountPath": "/data"}
CITIES = ["Paris", "Lima", "Oslo", "Cairo", "New York"]
ODD_TEXT = 'it\'s "$(HOME)" $$ $ `id` \\n\r\n\t語 🙂 '


def document(name="job", changes=None, **spec):
    """`changes` sets values by dotted path from the top, such as `spec.recipe.model`. None removes one."""
    recipe = {"task": "text-classification", "model": "owner/model", "data": {"train": "/tmp/train.jsonl"}}
    result = {"apiVersion": "finetune.dev/v1", "kind": "FineTuneJob", "metadata": {"name": name}}
    result["spec"] = {"recipe": recipe} | ({} if "output" in spec else {"discardOutput": True}) | copy.deepcopy(spec)
    for path, value in (changes or {}).items():
        *steps, last = path.split(".")
        parent = result
        for step in steps:
            parent = parent.setdefault(step, {})
        if value is None:
            del parent[last]
        else:
            parent[last] = value
    return result


def job(name="job", changes=None, **spec):
    return parse(FineTuneJob, document(name, {"metadata.uid": "uid-1"} | (changes or {}), **spec))


def script(**fields):
    """The changes that make a document a script's."""
    return {"spec.recipe": None, "spec.script": fields}


def pod_spec(**fields):
    return {"spec": fields}


def trainer(**fields):
    return pod_spec(containers=[{"name": "trainer", **fields}])


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def reviews(count, seed=0):
    pick = random.Random(seed).choice
    moods = {0: ["awful", "dull", "terrible", "boring"], 1: ["great", "lovely", "wonderful", "superb"]}
    return [
        {"text": f"the {pick(['film', 'plot', 'cast'])} was {'really ' * (i % 5)}{pick(moods[i % 2])}", "label": i % 2}
        for i in range(count)
    ]


def distinct_reviews(count, start=0):
    """No two are equal, so that none is in both the training and the evaluation data."""
    rows = reviews(start + count)[start:]
    words = ["the", "film", "plot", "cast"]
    return [
        row | {"text": f"{' '.join(words[number >> 2 * place & 3] for place in range(5))} {row['text']}"}
        for number, row in enumerate(rows, start)
    ]


def questions(count, seed=0):
    """Each context has one city in it, among up to 60 words of filler."""
    pick = random.Random(seed)
    rows = []
    for number in range(count):
        city = pick.choice(CITIES)
        before = "It rained all day. " * pick.randrange(8) + "She lives in "
        context = f"{before}{city}. " + "Nobody came home. " * pick.randrange(8)
        answers = {"text": [city], "answer_start": [len(before)]}
        rows.append({"id": f"q{number}", "question": "Where does she live?", "context": context, "answers": answers})
    return rows


def tagged_words(count):
    def row(number, review):
        city = CITIES[number % 5].split()
        before, after = f"{review['text']} in".split(), ["all", "day"][: number % 3]
        tags = ["O"] * len(before) + ["B-city", "I-city"][: len(city)] + ["O"] * len(after)
        tags[len(before) - 2] = "B-mood"
        return {"tokens": [*before, *city, *after], "tags": tags}

    return [row(*numbered) for numbered in enumerate(distinct_reviews(count))]


def reviews_with_topics(count):
    return [
        {
            "text": row["text"] + " in Paris" * (i % 3 == 0),
            "labels": ["praise"] * row["label"] + ["travel"] * (i % 3 == 0),
        }
        for i, row in enumerate(distinct_reviews(count))
    ]


def priced_reviews(count):
    """The labels are far from 0 and 1, as prices are."""
    return [
        row | {"label": 5000 + 2000 * row["label"] + 100 * (i % 5)} for i, row in enumerate(distinct_reviews(count))
    ]


def queries_with_documents(count):
    """A document has the words after those of its query, so an untrained model cannot find it."""
    words = ["awful", "dull", "terrible", "boring", "great", "lovely", "wonderful", "superb", "film", "plot", "cast"]
    others = ["it", "rained", "all", "day", "she", "lives", "in", "nobody", "came", "home", "where"]
    chosen = random.Random(0).sample(list(itertools.combinations(range(len(words)), 3)), count)
    return [
        {
            "anchor": " ".join(words[place] for place in places),
            "positive": " ".join(others[place] for place in places) + " ." * (number % 4),
        }
        for number, places in enumerate(chosen)
    ]


def chats(count):
    """The answer says the review's mood. Every third row has an earlier turn, and all have one system prompt."""

    def row(number, review):
        earlier = [{"role": "user", "content": "where does she live?"}, {"role": "assistant", "content": "in Lima"}]
        return [
            {"role": "system", "content": "it rained all day. nobody came home."},
            *earlier * (number % 3 == 0),
            {"role": "user", "content": review["text"]},
            {"role": "assistant", "content": ["it was dull", "great"][review["label"]]},
        ]

    return [{"messages": row(*numbered)} for numbered in enumerate(distinct_reviews(count))]


def runtime(name="custom", **spec):
    written = {"apiVersion": "finetune.dev/v1", "kind": "FineTuneRuntime", "metadata": {"name": name}}
    return parse(FineTuneRuntime, written | {"spec": {"image": f"{name}:1", "default": True} | spec})


EXAMPLES = {
    "text-classification": distinct_reviews,
    "question-answering": questions,
    "token-classification": tagged_words,
    "multi-label-classification": reviews_with_topics,
    "text-regression": priced_reviews,
    "embedding": queries_with_documents,
    "text-generation": chats,
}
# A metric that a small model with random weights exceeds once it has learnt 160 of the examples.
GOALS = {
    "text-classification": ("accuracy", 0.9),
    "question-answering": ("exact_match", 75),
    "token-classification": ("f1", 0.9),
    "multi-label-classification": ("f1", 0.9),
    "text-regression": ("pearson", 0.9),
    "embedding": ("mrr_at_10", 0.6),
    "text-generation": ("token_accuracy", 0.95),
}
