"""Discounted running sums, from which returns and eligibility traces are both made."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 16


def accumulate(terms: Tensor, decays: Tensor) -> Tensor:
    """z_j = terms_j + decays_j z_{j−1}, for terms (n, c) and decays (n,)."""
    n, columns = terms.shape
    if spare := -n % _BLOCK:
        terms, decays = pad(terms, (0, 0, 0, spare)), pad(decays, (0, spare))
    decays = decays.reshape(-1, _BLOCK, 1)
    # Within a block the recurrence is a product with a triangular matrix.
    below_diagonal = decays.new_ones(_BLOCK, _BLOCK).tril(-1).bool()
    sums = torch.where(below_diagonal, decays, 1).cumprod(1).tril() @ terms.reshape(
        -1, _BLOCK, columns
    )
    if len(sums) > 1:
        from_block_start = decays.cumprod(1)
        carried = accumulate(sums[:-1, -1], from_block_start[:-1, -1, 0])
        sums[1:].addcmul_(from_block_start[1:], carried[:, None])
    return sums.reshape(-1, columns)[:n]


def discounted_returns(rewards: Tensor, discounts: Tensor) -> Tensor:
    """G_j = rewards_j + discounts_j G_{j+1}, for vectors (n,)."""
    return accumulate(rewards.flip(0)[:, None], discounts.flip(0))[:, 0].flip(0)
