"""Small models of every packed family, and the comparison of a packed pass with plain transformers."""

from types import SimpleNamespace

import pyarrow as pa
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForQuestionAnswering, AutoModelForSequenceClassification

from finetune_trainer.models.packing.decoder import PackedDecoder, PaddedDecoder
from finetune_trainer.models.packing.model import FAMILIES, batch_model
from finetune_trainer.models.packing.padded import PaddedModel
from finetune_trainer.tasks.batch import Batch, Row
from finetune_trainer.tasks.question_answering.task import QuestionAnswering
from finetune_trainer.tasks.text_classification.task import Classification
from finetune_trainer.tasks.text_generation.task import TextGeneration
from finetune_trainer.training.micro_batches import MicroBatcher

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
    sizes = _SIZES | _BY_FAMILY.get(family, {"intermediate_size": 48, "embedding_size": 16}) | changes
    config = AutoConfig.for_model(family, **sizes)
    config.update({name: dropout for name in config.to_dict() if "dropout" in name})
    torch.manual_seed(0)
    model = HEADS[head].from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
        if hasattr(model, "pre_classifier"):  # near the kink of its ReLU, rounding would switch a whole gradient off
            model.pre_classifier.bias.copy_(model.pre_classifier.bias.sign() * 4)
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


def batch_of(rows, device="cpu"):
    return Batch.of(rows, pa.int32(), torch.device(device))


def same_rows(count, device="cpu"):
    return batch_of([Row(0, 8, list(range(2, 10)), None, [])] * count, device)


def _with_gradients(model, losses):
    losses.sum().backward()
    gradients = {name: p.grad.to_dense() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return losses.detach(), gradients


def plain_results(model, head, rows):
    """Each row alone, with no padding or mask, and with the loss of transformers itself."""
    losses = []
    for row in rows:
        names = ("start_positions", "end_positions") if head == "answers" else ("labels",)
        given = {"input_ids": row.input_ids, "token_type_ids": row.type_ids} | dict(
            zip(names, row.targets, strict=True)
        )
        inputs = {
            name: torch.tensor([value], device=model.device) for name, value in given.items() if value is not None
        }
        losses.append(model(**inputs).loss)
    return _with_gradients(model, torch.stack(losses))


def packed_results(model, packed, head, rows, dtype=torch.float32):
    batch = batch_of(rows, model.device)
    with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
        output = packed(batch)
    task = QuestionAnswering(None, 0, 0, 0) if head == "answers" else Classification(None, 0, False, [], None)

    def loss_of(index):
        width = rows[index].length if head == "answers" else None
        own = {name: logits[index : index + 1, :width] for name, logits in output.items()}
        return task.loss_sum(SimpleNamespace(**own), batch[[index]])

    with torch.no_grad():
        each = torch.stack(list(map(loss_of, range(len(rows)))))
    total, gradients = _with_gradients(model, task.loss_sum(output, batch))
    torch.testing.assert_close(total, each.sum())
    return each, gradients


def decoder_rows(shared, lengths=(34, 20, 20, 7, 3)):
    """Each starts with the same `shared` tokens. The first has labels among those, and the longer ones a gap."""
    chance = torch.Generator().manual_seed(0)
    start, rows = torch.randint(401, (shared,), generator=chance).tolist(), []
    for number, length in enumerate(lengths):
        tokens = [*start, 5 + number, *torch.randint(401, (length - 1,), generator=chance).tolist()]
        spans = [shared + 1 if number else 1, *[shared + 5, shared + 9] * (length > 10), len(tokens)]
        rows.append(Row(number, len(tokens), tokens, None, spans))
    return rows


def plain_decoder_results(model, rows):
    """Each row alone, with the loss of transformers itself."""
    losses = []
    for row in rows:
        tokens = torch.tensor([row.input_ids], device=model.device)
        labels = torch.full_like(tokens, -100)
        for start, end in zip(row.targets[::2], row.targets[1::2], strict=True):
            labels[0, start:end] = tokens[0, start:end]
        losses.append(model.train()(tokens, labels=labels).loss * (labels >= 0).sum())
    return _with_gradients(model, torch.stack(losses).sum() / 50)


def decoder_results(model, form, rows, dtype=torch.float32):
    parts = MicroBatcher(form.train(), model.device).split(batch_of(rows, model.device))
    with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
        total = sum(form(part).total for part in parts)
    return _with_gradients(model, total / 50)


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5)


def relative_errors(ours, theirs):
    """Of the losses, and of all gradients as one vector."""
    assert ours[1].keys() == theirs[1].keys()
    gradients = (torch.cat([results[1][name].flatten() for name in theirs[1]]) for results in (ours, theirs))
    return [float((mine - right).norm() / right.norm()) for mine, right in ((ours[0], theirs[0]), gradients)]


def assert_as_near_as_padded(model, packed, head, rows, dtype):
    """In half precision, the packed model's errors against fp32 are of the size that transformers' own have."""
    exact = plain_results(model, head, rows)
    ours, theirs = (packed_results(model, form, head, rows, dtype) for form in (packed, PaddedModel(model)))
    for our_error, their_error in zip(relative_errors(ours, exact), relative_errors(theirs, exact), strict=True):
        assert 0 < our_error < 3 * max(their_error, torch.finfo(dtype).eps / 2)


def assert_decoder_is_as_near_as_padded(model, dtype):
    packed = batch_model(model, TextGeneration(None, 64, [1], [], None, True, None), dtype)
    assert isinstance(packed, PackedDecoder)
    for rows in map(decoder_rows, (0, 12)):
        exact = plain_decoder_results(model, rows)
        ours, theirs = (decoder_results(model, form, rows, dtype) for form in (packed, PaddedDecoder(model)))
        for our_error, their_error in zip(relative_errors(ours, exact), relative_errors(theirs, exact), strict=True):
            assert our_error < 3 * max(their_error, torch.finfo(dtype).eps / 2)


def assert_graphs_follow_rows_and_weights(model, packed, head, dtype):
    """Other rows in one graph, a larger graph, smaller ones in its memory, and all again with other weights."""
    batches = [(60, 30, 9), (41, 40, 8, 3), (200, 140, 7), (128,), (100, 50, 2), (60, 30, 9), (6,) * 40, (200, 140, 7)]
    for lengths in batches:
        assert_as_near_as_padded(model, packed, head, rows_for(model, head, lengths), dtype)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.03)


def distance(output, other, start):
    """Between two trained encoders, as a share of how far training moved one of them."""
    ours, theirs = (
        {
            name.removeprefix("bert."): weight.float()
            for name, weight in load_file(folder / "model/model.safetensors").items()
        }
        for folder in (output, other)
    )
    before = load_file(f"{start}/model.safetensors")
    # A key's bias has no gradient but rounding, which Adam scales up.
    names = [name for name in before if name in ours and "key.bias" not in name]
    apart = torch.cat([(ours[name] - theirs[name]).flatten() for name in names])
    moved = torch.cat([(ours[name] - before[name]).flatten() for name in names])
    return float(apart.norm() / moved.norm())
