"""Both tasks with each family of models, and with a model that brings its own code."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from transformers import AutoTokenizer

from finetune_trainer.predict import Predictor
from finetune_trainer.runtime.errors import InvalidInput
from jobs import questions, reviews
from shrunk_models import FAMILIES, OTHERS, shrink
from training import predictions, recipe_for, run_here


@pytest.fixture(scope="module", params=[*FAMILIES, *OTHERS])
def model(request, tmp_path_factory):
    return shrink(request.param, tmp_path_factory.mktemp("model"))


def test_classification(model, tmp_path, caplog):
    recipe = recipe_for(tmp_path, model, reviews(80), data={"evalFraction": 0.2}, learningRate=3e-3, maxSteps=50)
    recipe["training"] |= {"evalEverySteps": 50, "globalBatchSize": 16}
    result = run_here(tmp_path, recipe)
    assert result.metrics["accuracy"] == 1
    is_deberta = transformers.AutoConfig.from_pretrained(model).model_type == "deberta-v2"
    assert ("Rows are padded" if is_deberta else "Rows are packed") in caplog.text
    plain = transformers.pipeline("text-classification", result.model)
    assert [answer["label"] for answer in plain(["the plot was dull", "the cast was superb"])] == ["0", "1"]


def test_question_answering(model, tmp_path):
    settings = {"learningRate": 5e-3, "maxSteps": 50, "evalEverySteps": 50, "globalBatchSize": 16}
    recipe = recipe_for(tmp_path, model, questions(80), "question-answering", {"evalFraction": 0.2}, **settings)
    result = run_here(tmp_path, recipe)
    assert result.metrics["exact_match"] > 75  # a guess would score about 1
    answers = Predictor(Path(result.model)).for_file(recipe["data"]["train"], {}, None)
    predicted = [{"id": answer["id"], "prediction": answer["prediction"]} for answer in answers]
    assert [line for line in predictions(tmp_path / "out") if line not in predicted] == []


CODE = """
import pathlib
import transformers

pathlib.Path({trace!r}).touch()

class OwnConfig(transformers.BertConfig):
    model_type = "own"

class OwnModel(transformers.BertForSequenceClassification):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_the_job_says_so(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, trace = shutil.copytree(tiny, tmp_path / "own"), tmp_path / "ran"
    AutoTokenizer.from_pretrained(tiny).save_pretrained(folder)
    (folder / "own.py").write_text(CODE.format(trace=str(trace)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForSequenceClassification": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    recipe = recipe_for(tmp_path, str(folder), reviews(8), maxSteps=1)

    with pytest.raises(InvalidInput, match=r"needs its own Python code.*trustRemoteCode"):
        run_here(tmp_path, recipe)
    assert not trace.exists()

    exported = Path(run_here(tmp_path, recipe | {"trustRemoteCode": True}).model)
    assert trace.exists()
    with pytest.raises(InvalidInput, match="--trust-remote-code"):
        Predictor(exported)
    assert Predictor(exported, trust_remote_code=True).for_inputs({"text": "a"})["label"] in ("0", "1")
