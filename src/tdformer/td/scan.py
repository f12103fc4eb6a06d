"""Discounted running sums, from which returns and eligibility traces are both made."""

from typing import Any

import torch
from scipy.linalg import get_lapack_funcs
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 16
_FEW_COLUMNS = 32  # LAPACK takes one at a time, which is quicker than blocks up to about here


def accumulate(terms: Tensor, decays: Tensor) -> Tensor:
    """Return z_j = terms_j + decays_j z_{j−1}, for terms (n, c) and decays (n,)."""
    rows, columns = terms.shape
    needs_gradient = terms.requires_grad or decays.requires_grad
    if terms.is_cpu and not needs_gradient and rows and 0 < columns <= _FEW_COLUMNS:
        return _as_bidiagonal_system(terms, decays)
    return _in_blocks(terms, decays)


def accumulate_backward(terms: Tensor, decays: Tensor) -> Tensor:
    """Return z_j = terms_j + decays_j z_{j+1}, for terms (n, c) and decays (n,)."""
    return accumulate(terms.flip(0), decays.flip(0)).flip(0)


def discounted_returns(rewards: Tensor, discounts: Tensor) -> Tensor:
    """Return G_j = rewards_j + discounts_j G_{j+1}, for vectors (n,)."""
    return accumulate_backward(rewards[:, None], discounts)[:, 0]


def running_products(decays: Tensor, dim: int) -> Tensor:
    """Return the cumulative products, with 0 for those that would make slow subnormal numbers."""
    products = decays.cumprod(dim)
    return products.where(products.abs() > torch.finfo(products.dtype).tiny ** 0.5, 0)


def _as_bidiagonal_system(terms: Tensor, decays: Tensor) -> Tensor:
    """Solve z_j − decays_j z_{j−1} = terms_j with LAPACK."""
    below_diagonal = decays.roll(-1).neg().numpy()
    band = below_diagonal[:, None].repeat(2, axis=1).T  # its first row, the diagonal, is not read
    solve: Any = get_lapack_funcs("tbtrs", [terms.numpy()])
    sums, _ = solve(band, terms.numpy(), uplo="L", diag="U")
    return torch.from_numpy(sums).contiguous()


def _in_blocks(terms: Tensor, decays: Tensor) -> Tensor:
    """Within a block the recurrence is a triangular product. Between blocks it is a shorter one."""
    rows, columns = terms.shape
    block = _BLOCK if rows > 2 * _BLOCK else max(rows, 1)
    if spare := -rows % block:
        return _in_blocks(pad(terms, (0, 0, 0, spare)), pad(decays, (0, spare)))[:rows]

    decays = decays.reshape(-1, block, 1)
    is_below_diagonal = decays.new_ones(block, block, dtype=torch.bool).tril(-1)
    weights = running_products(torch.where(is_below_diagonal, decays, 1), dim=1).tril()
    sums = torch.bmm(weights, terms.reshape(rows // block, block, columns))
    if len(sums) > 1:
        from_block_start = running_products(decays, dim=1)
        carried = accumulate(sums[:-1, -1], from_block_start[:-1, -1, 0])
        sums[1:].addcmul_(from_block_start[1:], carried[:, None])
    return sums.view(rows, columns)
