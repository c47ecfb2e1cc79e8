"""Tokenises texts: cut at the most tokens, or in overlapping windows."""

import itertools

from transformers import PreTrainedTokenizerBase, TokenizersBackend

from finetune_trainer.data.truncation import Truncation
from finetune_trainer.data.validation import Facts
from finetune_trainer.runtime.errors import InvalidInput

CUT = Truncation(
    "of the texts are cut", "TextsCut", 0.5, "Raise training.maxLength, or choose a model for longer texts."
)
_CHARACTERS_FOR_A_TOKEN = 8
# Cutting a text changes the tokens of its last word, of which there are fewer than this.
_TOKENS_AT_A_CUT = 128
_DEFAULT_STRIDE = 128
_LEAST_ROOM = 8


def clipped(text: str, tokenizer: PreTrainedTokenizerBase, max_length: int) -> str:
    """Drops what truncation would drop anyway, since tokenising takes hundreds of bytes for each character."""
    enough = max_length + _TOKENS_AT_A_CUT
    size = enough * _CHARACTERS_FOR_A_TOKEN
    while 3 * size < len(text):
        part = text[-size:] if tokenizer.truncation_side == "left" else text[:size]
        if len(tokenizer(part, add_special_tokens=False, truncation=True, max_length=enough)["input_ids"]) == enough:
            return part
        size *= 4
    return text


def tokenise(
    tokenizer: PreTrainedTokenizerBase, sides: list[list[str]], max_length: int
) -> list[tuple[list[int], list[int] | None]]:
    """Returns each row's tokens and their types. `sides` has the texts, and for pairs also the second texts."""
    sides = [[clipped(text, tokenizer, max_length) for text in side] for side in sides]

    def plainly(count: int | None) -> list[tuple[list[int], list[int] | None]]:
        tokens = tokenizer(*(side[:count] for side in sides), truncation=True, max_length=max_length)
        return list(itertools.zip_longest(tokens["input_ids"], tokens.get("token_type_ids", [])))

    if not (isinstance(tokenizer, TokenizersBackend) and _encodes_as_its_backend(type(tokenizer))):
        return plainly(None)
    # The backend is a sixth faster when it keeps no offsets. A plain call sets its truncation up.
    has_types = plainly(1)[0][1] is not None
    encodings = tokenizer.backend_tokenizer.encode_batch_fast(list(zip(*sides, strict=True)) if sides[1:] else sides[0])
    return [(one.ids, one.type_ids if has_types else None) for one in encodings]


def _encodes_as_its_backend(kind: type) -> bool:
    return all(getattr(kind, name) is getattr(TokenizersBackend, name) for name in ("__call__", "_encode_plus"))


def stride_for(facts: Facts, max_length: int, tokenizer: PreTrainedTokenizerBase) -> int:
    """An export that is only evaluated keeps its own."""
    wanted = facts.recipe.training.doc_stride
    export = facts.evaluated_export
    if wanted is None and export.get("maxLength") == max_length:
        wanted = export.get("docStride")
    return fit_stride(wanted, max_length, tokenizer)


def fit_stride(wanted: int | None, max_length: int, tokenizer: PreTrainedTokenizerBase) -> int:
    most = max_length - tokenizer.num_special_tokens_to_add(pair=True) - _LEAST_ROOM
    if wanted is not None and wanted > most:
        raise InvalidInput(
            f"training.docStride is {wanted}, which leaves no room in a maxLength of {max_length}. "
            f"It can be {most} at most."
        )
    return min(_DEFAULT_STRIDE, max_length // 3, most) if wanted is None else wanted
