"""Small models of every packed family, and the comparison of a packed pass with plain transformers."""

import torch
from transformers import AutoConfig, AutoModelForQuestionAnswering, AutoModelForSequenceClassification

from finetune_trainer.models.packing.model import FAMILIES
from finetune_trainer.tasks.question_answering.task import QuestionAnswering
from finetune_trainer.tasks.task import Row
from finetune_trainer.tasks.text_classification.task import Classification
from finetune_trainer.training.sampler import collate

HEADS = {"classification": AutoModelForSequenceClassification, "answers": AutoModelForQuestionAnswering}
CASES = [(family, head) for family in FAMILIES for head in HEADS]
LENGTHS = (90, 64, 64, 33, 9, 8, 3, 1)
_SIZES = {"vocab_size": 50, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3, "pad_token_id": 1}
_SPECIAL = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2)
_BY_FAMILY = {
    "distilbert": {"hidden_dim": 48},
    "modernbert": {"intermediate_size": 48, "local_attention": 8, "classifier_pooling": "mean"} | _SPECIAL,
}


def small_model(family, head, dropout=0.0, **changes):
    """Its weights are large and its biases not 0, so that every term counts."""
    sizes = _SIZES | _BY_FAMILY.get(family, {"intermediate_size": 48, "embedding_size": 32}) | changes
    config = AutoConfig.for_model(family, **sizes)
    config.update({name: dropout for name in config.to_dict() if "dropout" in name})
    torch.manual_seed(0)
    model = HEADS[head].from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model.train()


def rows_for(model, head, lengths=LENGTHS):
    """The padding token is among their tokens, as when a text spells it out."""
    chance = torch.Generator().manual_seed(0)

    def draw(limit, count):
        return torch.randint(limit, (count,), generator=chance).tolist()

    has_types = model.config.model_type not in ("distilbert", "modernbert")
    return [
        Row(0, n, draw(50, n), draw(2, n) if has_types else None, draw(n, 2) if head == "answers" else draw(2, 1))
        for n in lengths
    ]


def _with_gradients(model, losses):
    losses.sum().backward()
    gradients = {name: p.grad.to_dense() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return losses.detach(), gradients


def plain_results(model, head, rows):
    """Each row alone, with no padding or mask, and with the loss of transformers itself."""
    losses = []
    for row in rows:
        batch = collate([row], 1, model.device)
        names = ("start_positions", "end_positions") if head == "answers" else ("labels",)
        del batch.inputs["attention_mask"]
        losses.append(model(**batch.inputs, **dict(zip(names, batch.targets.T, strict=True))).loss)
    return _with_gradients(model, torch.stack(losses))


def packed_results(model, packed, head, rows, dtype=torch.float32):
    batch = collate(rows, 1, model.device)
    with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
        output = packed(**batch.inputs)
    task = QuestionAnswering if head == "answers" else Classification
    return _with_gradients(model, task.losses(None, output, batch))


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5)


def relative_errors(ours, theirs):
    """Of the losses, and of all gradients as one vector."""
    assert ours[1].keys() == theirs[1].keys()
    gradients = (torch.cat([results[1][name].flatten() for name in theirs[1]]) for results in (ours, theirs))
    return [float((mine - right).norm() / right.norm()) for mine, right in ((ours[0], theirs[0]), gradients)]
