"""The losses of embeddings. A batch has a row for each text, in the order of its examples."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from finetune_trainer.tasks.batch import Batch, to_device

TEXT, PAIR, NEGATIVE = range(3)
# The inverse temperature, as in sentence-transformers.
_SCALE = 20


def identity(text: str) -> float:
    """A hash of 48 bits, which a float64 holds exactly."""
    return float(int.from_bytes(hashlib.blake2b(text.strip().encode(), digest_size=6).digest()))


@dataclass(frozen=True)
class Targets:
    """A row's targets are its role, its text's `identity`, and the label of its pair or NaN."""

    firsts: Any
    """The rows of the first texts. Each pair's second text is the next row."""
    documents: Any
    """The rows of the second texts, and after them of the negatives."""
    identities: Any
    labels: Any

    @classmethod
    def of(cls, batch: Batch) -> Self:
        roles, identities, labels = batch.on_host("targets").reshape(-1, 3).T
        firsts = np.flatnonzero(roles == TEXT)
        return cls(firsts, np.concatenate([firsts + 1, np.flatnonzero(roles == NEGATIVE)]), identities, labels[firsts])

    @property
    def is_scored(self) -> bool:
        return not math.isnan(self.labels[0])

    def compared(self) -> Any:
        """For scored pairs (pairs, pairs): whether the first should be less similar than the second.

        Otherwise (pairs, documents): a pair's own second text, and its negatives. A text is no negative if it equals
        either text of the pair, or if another pair has it with the same first text.
        """
        if self.is_scored:
            return self.labels[:, None] < self.labels
        queries, documents = self.identities[self.firsts], self.identities[self.documents]
        distinct, query_of = np.unique(queries, return_inverse=True)
        belongs = distinct[:, None] == documents
        np.logical_or.at(belongs, query_of, documents[: len(queries), None] == documents)
        return ~belongs[query_of] | np.eye(len(queries), len(documents), dtype=bool)

    def chance_loss(self) -> float:
        compared = self.compared()
        return math.log1p(compared.sum()) if self.is_scored else float(np.log(compared.sum(1)).mean())


def loss_sum(vectors: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Cross-entropy over in-batch negatives, or for scored pairs CoSENT, which needs only the order of the scores."""
    targets, unit = Targets.of(batch), torch.nn.functional.normalize(vectors, dim=-1)

    def on_device(values: Any) -> torch.Tensor:
        return to_device(torch.from_numpy(values), vectors.device)

    queries, documents = (unit.index_select(0, on_device(rows)) for rows in (targets.firsts, targets.documents))
    is_left_out = on_device(~targets.compared())
    if targets.is_scored:
        cosines = _SCALE * (queries * documents).sum(-1)
        excess = (cosines[:, None] - cosines).masked_fill(is_left_out, -math.inf)
        return len(queries) * torch.nn.functional.pad(excess.flatten(), (1, 0)).logsumexp(0)
    scores = (_SCALE * queries @ documents.T).masked_fill(is_left_out, -math.inf)
    return (scores.logsumexp(-1) - scores.diagonal()).sum()
