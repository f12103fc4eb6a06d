"""Discounted running sums, from which returns and eligibility traces are both made."""

from typing import Any

import torch
from scipy.linalg import get_lapack_funcs
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 16
_FEW_COLUMNS = 32  # LAPACK takes one at a time, which is quicker than blocks up to about here


def accumulate(terms: Tensor, decays: Tensor, out: Tensor | None = None) -> Tensor:
    """z_j = terms_j + decays_j z_{j−1}, for terms (n, c) and decays (n,). `out` is contiguous."""
    n, columns = terms.shape
    is_plain = terms.is_cpu and not (terms.requires_grad or decays.requires_grad)
    if is_plain and n and 0 < columns <= _FEW_COLUMNS:  # it is a bidiagonal system
        right, band = terms.numpy(), decays.roll(-1).neg().numpy()[:, None].repeat(2, axis=1).T
        solve: Any = get_lapack_funcs("tbtrs", [right])
        sums = torch.from_numpy(solve(band, right, uplo="L", diag="U")[0])
        return sums.contiguous() if out is None else out.copy_(sums)
    block = _BLOCK if n > 2 * _BLOCK else max(n, 1)
    if spare := -n % block:
        sums = accumulate(pad(terms, (0, 0, 0, spare)), pad(decays, (0, spare)))[:n]
        return sums if out is None else out.copy_(sums)
    decays, shape = decays.reshape(-1, block, 1), (n // block, block, columns)
    # Within a block the recurrence is a product with a triangular matrix.
    below_diagonal = decays.new_ones(block, block, dtype=torch.bool).tril(-1)
    weights = _flushed(torch.where(below_diagonal, decays, 1).cumprod(1).tril())
    sums = torch.bmm(weights, terms.reshape(shape), out=None if out is None else out.view(shape))
    if len(sums) > 1:
        from_block_start = _flushed(decays.cumprod(1))
        carried = accumulate(sums[:-1, -1], from_block_start[:-1, -1, 0])
        sums[1:].addcmul_(from_block_start[1:], carried[:, None])
    return sums.view(n, columns)


def _flushed(weights: Tensor) -> Tensor:
    """Products with weights that small would be subnormal, which is many times slower."""
    return weights.where(weights.abs() > torch.finfo(weights.dtype).tiny ** 0.5, 0)


def discounted_returns(rewards: Tensor, discounts: Tensor) -> Tensor:
    """G_j = rewards_j + discounts_j G_{j+1}, for vectors (n,)."""
    return accumulate(rewards.flip(0)[:, None], discounts.flip(0))[:, 0].flip(0)
