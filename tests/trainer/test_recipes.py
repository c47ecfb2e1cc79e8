"""Whole recipes on a real model, in this process."""

import json
import math
import shutil
from pathlib import Path
from unittest import mock
from uuid import uuid4

import pytest
import torch
from click.testing import CliRunner
from huggingface_hub import ModelCard
from matplotlib.image import imread
from safetensors.torch import load_file, save_file
from transformers import AutoModelForQuestionAnswering, AutoModelForSequenceClassification, AutoTokenizer

from finetune_api.tasks import TASKS
from finetune_client import Client
from finetune_client.cli import main
from finetune_client.errors import Unusable
from finetune_trainer.predict import InputFile, Predictor
from finetune_trainer.runtime.errors import Diverged, InvalidInput
from jobs import questions, reviews, write_lines
from training import answers_in, history, predictions, recipe_for, run_here, weights_digest

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
QA = "question-answering"


def predict(model, inputs):
    return Predictor(model).for_inputs([inputs])[0]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("classifier")
    data = {"evalFraction": 0.2, "labelNames": ["negative", "positive"]}
    recipe = recipe_for(
        folder, tiny, reviews(200), data=data, maxSteps=40, evalEverySteps=10, learningRate=1e-3, globalBatchSize=16
    )
    return run_here(folder, recipe), folder / "out"


@pytest.fixture(scope="module")
def answerer(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("answerer")
    data = {"eval": str(write_lines(folder / "eval.jsonl", questions(20, seed=1)))}
    recipe = recipe_for(
        folder, tiny, questions(100), QA, data, epochs=3, learningRate=1e-3, maxLength=32, globalBatchSize=16
    )
    return run_here(folder, recipe), folder / "out"


def test_a_classifier_learns_and_plain_transformers_agrees_with_its_predictions(classifier):
    result, output = classifier
    assert (result.train_examples + result.eval_examples, result.metrics["accuracy"]) == (200, 1)
    assert list(result.metrics) == ["loss", *TASKS["text-classification"].metrics]
    lines = predictions(output)
    assert [line["id"] for line in lines] == sorted(line["id"] for line in lines)

    model = AutoModelForSequenceClassification.from_pretrained(result.model)
    texts = [reviews(200)[line["id"]]["text"] for line in lines]
    logits = model(**AutoTokenizer.from_pretrained(result.model)(texts, padding=True, return_tensors="pt")).logits
    assert logits.argmax(-1).tolist() == [line["prediction"] for line in lines]
    assert model.config.id2label == {0: "negative", 1: "positive"}
    truth = torch.tensor([line["id"] % 2 for line in lines])
    assert result.metrics["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, truth).item(), abs=1e-5)


def probability_of_answer(model, tokenizer, row):
    """By plain transformers, in the window that gives the true answer the highest logits."""
    windowing = {"truncation": "only_second", "max_length": 32, "stride": 10, "return_overflowing_tokens": True}
    windows = tokenizer(row["question"], row["context"], **windowing)
    (start,), (text,) = row["answers"]["answer_start"], row["answers"]["text"]
    found = []
    for window in windows.encodings:
        first, last = window.char_to_token(start, 1), window.char_to_token(start + len(text) - 1, 1)
        if first and last:
            output = model(torch.tensor([window.ids]), token_type_ids=torch.tensor([window.type_ids]))
            starts, ends = output.start_logits[0], output.end_logits[0]
            found.append((starts[first] + ends[last], starts.softmax(0)[first] * ends.softmax(0)[last]))
    return max(found)[1].item()


def test_answers_are_found_across_windows(answerer):
    result, output = answerer
    model, report = AutoModelForQuestionAnswering.from_pretrained(result.model, output_loading_info=True)
    tokenizer = AutoTokenizer.from_pretrained(result.model)
    assert (result.metrics["exact_match"], result.metrics["f1"]) == (100, 100)
    assert predictions(output) == [
        {
            "id": q["id"],
            "prediction": q["answers"]["text"][0],
            "label": q["answers"]["text"],
            "score": pytest.approx(probability_of_answer(model, tokenizer, q), abs=1e-4),
        }
        for q in questions(20, seed=1)
    ]
    assert not report["missing_keys"]


def test_predict(classifier, answerer):
    assert predict(classifier[1] / "model", {"text": "the film was awful"})["label"] == "negative"
    context = "It rained all day. " * 30 + "She lives in Oslo."
    folder, start = answerer[1] / "model", len(context) - 5
    row = {"question": "Where does she live?", "context": context}
    plain = AutoModelForQuestionAnswering.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    score = probability_of_answer(*plain, row | {"answers": {"answer_start": [start], "text": ["Oslo"]}})
    assert predict(folder, row) == {
        "prediction": "Oslo",
        "score": pytest.approx(score, abs=1e-4),
        "start": start,
        "end": start + 4,
    }
    with pytest.raises(InvalidInput, match="Give it --question and --context"):
        predict(folder, {"text": "a"})
    with pytest.raises(InvalidInput, match=r"Did you mean .*model\?"):
        predict(answerer[1], {"text": "a"})


def test_format_1_of_an_exported_model(classifier, answerer, tmp_path):
    """Models with exactly these settings exist, with and without the additions. Every later release reads both."""
    labels = [{"name": "negative", "value": 0}, {"name": "positive", "value": 1}]
    files = ["config.json", "finetune.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    common = {"formatVersion": 1, "files": files}
    first = common | {"task": "text-classification", "maxLength": 512, "labels": labels, "pairs": False}
    additions = {"files": ["README.md", *files], "hasRunRecord": True}
    additions["provenance"] = mock.ANY
    assert [json.loads((output / "model/finetune.json").read_text()) for _, output in (classifier, answerer)] == [
        first | additions | {"positive": 1},
        common | additions | {"task": QA, "maxLength": 32, "docStride": 10, "mayAbstain": False, "maxAnswerLength": 30},
    ]

    earlier = shutil.copytree(classifier[1] / "model", tmp_path / "model", ignore=shutil.ignore_patterns("README.md"))
    (earlier / "finetune.json").write_text(json.dumps(first))
    assert predict(earlier, {"text": "the film was awful"})["label"] == "negative"


def test_the_model_card_the_history_and_the_plot(classifier):
    result, output = classifier
    card = ModelCard.load(output / "model/README.md")
    assert (card.data.pipeline_tag, card.data.library_name) == ("text-classification", "transformers")
    assert f"| loss | {result.metrics['loss']:.4f} |" in card.text
    assert "learningRate: 0.001" in card.text
    assert ("The positive class of f1 is `positive`." in card.text, "Warnings" in card.text) == (True, False)

    evaluations = [line for line in history(output) if "metrics" in line]
    assert [(line["step"], line["epoch"]) for line in evaluations] == [
        (n, round(n / math.ceil(result.train_examples / 16), 4)) for n in (10, 20, 30, 40)
    ]
    assert evaluations[-1]["metrics"] == result.metrics
    losses = [line["loss"] for line in history(output) if "learningRate" in line]
    assert (len(losses), losses[-1] < losses[0] / 2) == (40, True)
    assert imread(output / "history.png").std() > 0


def test_a_file_is_predicted_as_it_was_evaluated(answerer, classifier, tmp_path):
    _, output = answerer
    unanswered = [{key: row[key] for key in ("id", "question", "context")} for row in questions(20, seed=1)]
    answers = Predictor(output / "model").for_file(InputFile(str(write_lines(tmp_path / "new.jsonl", unanswered))))
    assert answers_in(answers) == answers_in(predictions(output))

    (tmp_path / "texts.csv").write_text('text\nthe film was superb\n"awful, dull"\nthe cast, sadly, was awful\n')
    with pytest.raises(InvalidInput, match=r"line 4: expected 1 cell"):
        list(Predictor(classifier[1] / "model").for_file(InputFile(str(tmp_path / "texts.csv"))))
    (tmp_path / "texts.tsv").write_text("a\tthe film was superb\nb\tthe plot, sadly, was awful\n")
    printed = CliRunner().invoke(
        main, ["predict", str(classifier[1] / "model"), "--file", str(tmp_path / "texts.tsv"), "--column", "text=1"]
    )
    assert (printed.exit_code, printed.stdout) == (0, "positive\nnegative\n")


def test_the_weights_are_as_readable_as_the_rest(classifier):
    assert len({path.stat().st_mode for path in (classifier[1] / "model").iterdir()}) == 1


def test_zero_epochs_evaluates_the_model_as_it_is(classifier, tmp_path):
    result, _ = classifier
    again = run_here(
        tmp_path, recipe_for(tmp_path, result.model, reviews(200), data={"evalFraction": 0.2}, epochs=0), None
    )
    assert (again.metrics, again.model, again.train_seconds) == (result.metrics, None, 0)

    recipe = recipe_for(tmp_path, result.model, reviews(20)[1::2], epochs=0)  # of one class only
    only_evaluation = run_here(tmp_path, recipe | {"data": {"eval": recipe["data"]["train"]}})
    assert (only_evaluation.metrics["accuracy"], only_evaluation.train_examples) == (1, 0)


def test_both_texts_of_a_pair_are_read(tmp_path, tiny):
    rows = [{"sentence1": "a review", "sentence2": row["text"], "label": bool(row["label"])} for row in reviews(200)]
    result = run_here(
        tmp_path, recipe_for(tmp_path, tiny, rows, data={"evalFraction": 0.1}, learningRate=1e-3, epochs=6)
    )
    assert result.metrics["accuracy"] == 1
    assert predict(Path(result.model), {"text": "a review", "textPair": "the plot was great"})["prediction"] is True


def test_unanswerable_questions_are_learnt_without_a_flag(tmp_path, tiny):
    contexts = ["It rained all day. " * (n % 7) + "Nobody came home. " * (1 + n // 7) for n in range(50)]
    silent = [{"question": "Where does she live?", "context": context, "answers": []} for context in contexts]
    recipe = recipe_for(
        tmp_path, tiny, questions(50) + silent, QA, {"evalFraction": 0.2}, learningRate=1e-3, maxSteps=40
    )
    assert run_here(tmp_path, recipe).metrics["exact_match"] == 100
    assert "" in [line["prediction"] for line in predictions(tmp_path / "out")]


@pytest.mark.parametrize(
    "setting",
    [
        {"seed": 1},
        {"dropout": 0.5},
        {"weightDecay": 0.5},
        {"maxGradNorm": 0},
        {"warmupRatio": 1},
        {"schedule": "cosine"},
        {"precision": "bf16"},
        {"precision": "fp16"},
    ],
    ids=str,
)
def test_a_setting_changes_the_weights_and_nothing_else_does(tmp_path, small, setting):
    def weights(**training):
        recipe = recipe_for(tmp_path, small, reviews(8), maxSteps=3, globalBatchSize=2, precision="fp32")
        recipe["training"] |= training
        return weights_digest(Path(run_here(tmp_path, recipe, uuid4().hex).model).parent)

    first, second, changed = weights(), weights(), weights(**setting)
    assert first == second != changed


def test_a_second_export_leaves_nothing_of_the_first(tmp_path, classifier):
    model = classifier[0].model
    run_here(tmp_path, recipe_for(tmp_path, model, reviews(8), data={"evalFraction": 0.5}, epochs=0))
    (tmp_path / f"out/.export-{uuid4().hex}").mkdir()  # as a killed attempt leaves it
    run_here(tmp_path, recipe_for(tmp_path, model, reviews(8), epochs=0), overwrite=True)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        ".finetune-run.json",
        "model",
        "report.html",
        "report.json",
    ]


def test_the_output_and_the_cache_may_lie_among_the_data(tmp_path, small):
    data = {"train": str(write_lines(tmp_path / "data/part-0.jsonl", reviews(8)).parent), "evalFraction": 0.5}
    recipe = recipe_for(tmp_path, small, [], data=data | {"cacheDir": str(tmp_path / "data/cache")}, maxSteps=1)
    results = [run_here(tmp_path, recipe, "data/out") for _ in range(2)]
    assert [result.train_examples + result.eval_examples for result in results] == [8, 8]


def test_an_evaluation_file_without_answers_is_refused(tmp_path, tiny):
    data = {"eval": str(write_lines(tmp_path / "eval.jsonl", [q | {"answers": []} for q in questions(3)]))}
    with pytest.raises(InvalidInput, match="cannot be scored"):
        run_here(tmp_path, recipe_for(tmp_path, tiny, questions(3), QA, data))


def test_a_diverged_model_is_not_kept(tmp_path, tiny):
    with pytest.raises(Diverged, match=r"step \d"):
        run_here(tmp_path, recipe_for(tmp_path, tiny, reviews(8), learningRate=1e30, maxSteps=5))
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".finetune-run.json"]


def test_an_output_is_checked_before_training(tmp_path, tiny, classifier):
    recipe = recipe_for(tmp_path, tiny, reviews(8))
    with pytest.raises(InvalidInput, match=r"train.jsonl/out cannot be written by UID \d+"):
        run_here(tmp_path, recipe, "train.jsonl/out")
    write_lines(tmp_path / "out/model/notes.txt", [])
    with pytest.raises(InvalidInput, match="no job exported it"):
        run_here(tmp_path, recipe)
    with pytest.raises(InvalidInput, match="which the job starts from"):
        run_here(tmp_path, recipe | {"model": classifier[0].model}, classifier[1])


def test_settings_that_do_not_fit_the_model_or_the_data(tmp_path, tiny):
    with pytest.raises(InvalidInput, match=r"maxLength is 513, but .* at most 512"):
        run_here(tmp_path, recipe_for(tmp_path, tiny, reviews(8), maxLength=513))
    data = {"eval": str(write_lines(tmp_path / "eval.jsonl", [{"text": "a", "label": "odd"}]))}
    with pytest.raises(InvalidInput, match="labels that the training data lacks: odd"):
        run_here(tmp_path, recipe_for(tmp_path, tiny, reviews(8), data=data))
    write_lines(tmp_path / "eval.jsonl", [{"text": "a", "label": -1}] * 2)
    with pytest.raises(InvalidInput, match=r"eval\.jsonl has no usable rows: it has 2 rows with the label -1"):
        run_here(tmp_path, recipe_for(tmp_path, tiny, reviews(8), data=data))


def cut_short_as_a_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), pickle := folder / "pytorch_model.bin")
    pickle.write_bytes(pickle.read_bytes()[:100_000])
    (folder / "model.safetensors").unlink()


def drop_a_layer(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({name: w.clone() for name, w in weights.items() if "layer.1." not in name}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda folder: (folder / "config.json").unlink(), "not a folder with a config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot be loaded"),
        (lambda folder: (folder / "vocab.txt").unlink(), "has no tokenizer files"),
        (lambda folder: (folder / "model.safetensors").unlink(), "cannot be loaded"),
        (lambda folder: (folder / "model.safetensors").write_text("cut short"), "cannot be loaded"),
        (lambda folder: (folder / "model.safetensors").write_text(LFS_POINTER), "safetensors is a Git LFS pointer"),
        (lambda folder: (folder / "vocab.txt").write_text(LFS_POINTER), "vocab.txt is a Git LFS pointer"),
        (cut_short_as_a_pickle, "cannot be loaded"),
        (lambda folder: (folder / "vocab.txt").write_text("\n".join(map(str, range(40_000)))), "30522 embeddings"),
        (drop_a_layer, "lacks 16 weights"),
    ],
)
def test_a_damaged_model_folder_is_named(tmp_path, tiny, damage, message):
    folder = shutil.copytree(tiny, tmp_path / "source")
    damage(folder)
    with pytest.raises(InvalidInput, match=f"source[ /].*{message}"):
        run_here(tmp_path, recipe_for(tmp_path, str(folder), reviews(8)))


def test_the_longest_answer_follows_the_training_data_and_is_exported(tmp_path, small):
    answer = "She lives in Lima. " * 9
    rows = [
        {"question": "Where?", "context": f"{'It rained. ' * n}{answer}Nobody came home.", "answers": [answer.strip()]}
        for n in range(12)
    ]
    recipe = recipe_for(tmp_path, small, rows, QA, learningRate=5e-3, maxSteps=60, dropout=0)
    model = Path(run_here(tmp_path, recipe).model)
    assert json.loads((model / "finetune.json").read_text())["maxAnswerLength"] == 45
    assert predict(model, {"question": "Where?", "context": rows[3]["context"]})["prediction"] == answer.strip()

    scoring = recipe | {"model": str(model), "data": {"eval": recipe["data"]["train"]}}
    assert run_here(tmp_path, scoring | {"training": {"epochs": 0}}, None).metrics["exact_match"] == 100
    limited = run_here(tmp_path, scoring | {"training": {"epochs": 0, "maxAnswerLength": 44}}, None)
    assert limited.metrics["exact_match"] == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pandas.csv", 'text\nthe film was superb\n""\nthe film was awful\n'),
        ("excel.csv", "text\r\nthe film was superb\r\n\r\nthe film was awful\r\n\r\n"),
        ("two.csv", "text,note\nthe film was superb,a\n,\n\nthe film was awful,b\n"),
        ("rows.jsonl", '{"text": "the film was superb"}\n{"text": null}\n{"text": "the film was awful"}\n'),
    ],
)
def test_a_row_with_no_text_is_predicted_as_null(classifier, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    arguments = ["predict", classifier[0].model, "--file", str(tmp_path / name)]
    assert CliRunner().invoke(main, arguments).stdout == "positive\nnull\nnegative\n"
    lines = CliRunner().invoke(main, [*arguments, "--json"]).stdout.splitlines()
    assert [(json.loads(line)["id"], json.loads(line)["prediction"]) for line in lines] == [(0, 1), (1, None), (2, 0)]


def test_predict_takes_an_encoding_and_only_strings(classifier, tmp_path):
    (tmp_path / "texts.csv").write_bytes("text\nżal the film was awful\n".encode("cp1250"))
    arguments = ["predict", classifier[0].model, "--file", str(tmp_path / "texts.csv")]
    with pytest.raises(InvalidInput, match=r"line 2: the byte 0xBF is not UTF-8 text.* set --encoding"):
        list(Predictor(Path(classifier[0].model)).for_file(InputFile(arguments[-1])))
    assert CliRunner().invoke(main, [*arguments, "--encoding", "cp1250"]).stdout == "negative\n"
    with pytest.raises(Unusable, match="text must be a string or a list of them, but is of the type int"):
        Client.predict(classifier[0].model, text=5)


@pytest.mark.parametrize(("mode", "closed"), [(0o600, 0o077), (0o640, 0o007), (0o644, 0)])
def test_nothing_made_from_the_data_is_more_readable_than_the_data(tmp_path, small, mode, closed):
    data = {"evalFraction": 0.3, "cacheDir": str(tmp_path / "out/cache")}
    recipe = recipe_for(tmp_path, small, reviews(40), data=data, maxSteps=1)
    (tmp_path / "train.jsonl").chmod(mode)
    run_here(tmp_path, recipe)
    (tmp_path / "later").touch()
    usual = (tmp_path / "later").stat().st_mode
    assert {path.stat().st_mode for path in (tmp_path / "out").rglob("*") if path.is_file()} == {usual & ~closed}
