import math

import pytest
import torch

from finetune_trainer.training import optimizer

# A table of three blocks, a matrix of two, a row that widens the block to 1,050, a vector and a number.
SHAPES = [(50, 50), (11, 100), (2, 1050), (7,), ()]


@pytest.mark.parametrize("most", [0.5, math.inf])
def test_clipping_and_steps_are_those_of_torch(most, monkeypatch):
    monkeypatch.setattr(optimizer, "_BLOCK", 1000)
    torch.manual_seed(0)
    starts = [*map(torch.randn, SHAPES), torch.randn(3, 4).T, torch.randn(3)]
    ours, theirs = ([torch.nn.Parameter(start.clone()) for start in starts] for _ in range(2))
    blockwise = optimizer.BlockwiseAdamW([{"params": ours, "lr": 0.1, "weight_decay": 0.2}])
    stock = torch.optim.AdamW(theirs, lr=0.1, weight_decay=0.2)
    for used in ([0, 49, 20, 21, 0], [3, 21], [3]):
        for mine, other in zip(ours[1:-1], theirs[1:-1], strict=True):  # the last one is never used
            mine.grad = torch.randn(mine.shape)
            other.grad = mine.grad.clone()
        weights = torch.randn(len(used), 50)
        for table, is_sparse in ((ours[0], True), (theirs[0], False)):
            table.grad = None
            (torch.nn.functional.embedding(torch.tensor(used), table, sparse=is_sparse) * weights).sum().backward()
        torch.testing.assert_close(blockwise.clip(most), torch.nn.utils.clip_grad_norm_(theirs, most))
        blockwise.step()
        stock.step()
    torch.testing.assert_close(ours, theirs)
    for mine, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(blockwise.state[mine], stock.state[other], rtol=1e-4, atol=1e-6 * min(most, 1))
