from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import metrics
from transformers import AutoTokenizer

from finetune_trainer.predict import Predictor
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.batch import Batch
from finetune_trainer.tasks.embedding.examples import Pair
from finetune_trainer.tasks.embedding.modules import POOLINGS, read_modules
from finetune_trainer.tasks.embedding.task import Embedding
from jobs import queries_with_documents, write_lines
from training import problems_of, recipe_for, run_here


@pytest.fixture(scope="module")
def task(small):
    return Embedding(AutoTokenizer.from_pretrained(small), 32, read_modules(lambda _: None), False)


@pytest.fixture(scope="module")
def library():
    from sentence_transformers.sentence_transformer import losses, modules

    return SimpleNamespace(**vars(losses) | vars(modules))


def batch_of(task, pairs):
    return Batch.of(task.encode([Pair("0", *pair) for pair in pairs], 0).rows, task.target_type, torch.device("cpu"))


def vectors(count):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("is_scored", [False, True])
def test_the_losses_are_those_of_sentence_transformers(task, library, is_scored):
    scores, size = [0.5, 3, 3, 1], 2 if is_scored else 3
    pairs = [(f"a{n}", f"b{n}", *((None, score) if is_scored else (f"c{n}", None))) for n, score in enumerate(scores)]
    batch, found = batch_of(task, pairs), vectors(4 * size)
    loss = (library.CoSENTLoss if is_scored else library.MultipleNegativesRankingLoss)(
        torch.nn.Sequential(torch.nn.Identity())
    )
    expected = loss.compute_loss_from_embeddings([found[role::size] for role in range(size)], torch.tensor(scores))
    torch.testing.assert_close(task.whole_loss_sum(found, batch) / task.loss_count(batch), expected)


@pytest.mark.parametrize("other", [("c", "b"), ("a", "d"), ("b", "a")])
def test_a_text_that_belongs_to_a_pair_is_not_its_negative(task, other):
    assert task.whole_loss_sum(vectors(4), batch_of(task, [("a", "b", None, None), (*other, None, None)])) == 0


@pytest.mark.parametrize("mode", POOLINGS)
def test_pooling_is_that_of_sentence_transformers(task, library, mode):
    batch = batch_of(task, [("the film was", "it", None, None)])
    hidden = vectors(10).view(2, 5, 8)
    ours = replace(task, modules=task.modules | {"pooling": [mode]}).vectors(
        SimpleNamespace(last_hidden_state=hidden), batch
    )
    theirs = library.Pooling(8, mode)({"token_embeddings": hidden, "attention_mask": batch.mask.long()})
    torch.testing.assert_close(ours, theirs["sentence_embedding"])


def test_the_metrics_of_ranks_are_those_of_scikit_learn(task):
    found = torch.nn.functional.normalize(vectors(60)).numpy()
    examples = [Pair("0", f"a{n}", f"b{n}", None, None) for n in range(30)]
    cosines, truth = found[::2] @ found[1::2].T, np.eye(30)
    ranks = (cosines >= cosines.diagonal()[:, None]).sum(1)
    assert task.metrics(task.outcomes(examples, found.reshape(30, 2, 8))) == pytest.approx(
        {
            "recall_at_1": metrics.top_k_accuracy_score(range(30), cosines, k=1),
            "mrr_at_10": np.mean([1 / rank if rank <= 10 else 0 for rank in ranks]),
            "ndcg_at_10": metrics.ndcg_score(truth, cosines, k=10),
        }
    )


def test_pairs_that_are_marked_irrelevant_are_not_taken_for_positives(tmp_path):
    path = write_lines(
        tmp_path / "a.jsonl", [row | {"relevance": n % 2} for n, row in enumerate(queries_with_documents(8))]
    )
    with pytest.raises(InvalidInput, match="the column relevance"):
        problems_of(path, "embedding")
    assert problems_of(path, "embedding", columns={"label": "relevance"}) == []


def test_a_module_that_would_be_dropped_is_refused():
    modules = [{"type": f"models.{kind}", "path": ""} for kind in ("Transformer", "Pooling", "Dense")]
    with pytest.raises(InvalidInput, match="Transformer, Pooling, Dense"):
        read_modules({"modules.json": modules}.get)


@pytest.mark.integration
def test_a_model_keeps_its_pooling_normalisation_and_prompts(tmp_path, small, library):
    from sentence_transformers import SentenceTransformer

    parts = [library.Transformer(small), library.Pooling(32, "cls"), library.Normalize()]
    before = SentenceTransformer(modules=parts, prompts={"query": "where ", "document": "in "})
    before.save(str(tmp_path / "base"), create_model_card=False)
    scored = write_lines(
        tmp_path / "eval.jsonl", [{"text": "it", "textPair": "day " * n, "score": n} for n in (1, 2, 3)]
    )
    rows, data = queries_with_documents(16), {"eval": str(scored)}
    result = run_here(
        tmp_path, recipe_for(tmp_path, str(tmp_path / "base"), rows, "embedding", data, maxSteps=1, learningRate=1e-12)
    )
    after = SentenceTransformer(result.model)
    assert result.metrics.keys() == {"loss", "spearman", "pearson"}
    for method in ("encode", "encode_query", "encode_document"):
        assert getattr(after, method)("the film") == pytest.approx(getattr(before, method)("the film"), abs=1e-6)
    (answer,) = Predictor(tmp_path / "out/model").for_inputs([{"text": "the film", "textPair": "she lives"}])
    assert answer["prediction"] == pytest.approx(
        before.encode_query("the film") @ before.encode_document("she lives"), abs=1e-5
    )
