"""Kernel attention with several heads, each over some of the same logged states as its keys.

These are Nyström features (Williams and Seeger, 2001) of a sum of kernels. A function φ(s)ᵀw has
the squared norm wᵀKw in that sum's RKHS, with K the scores between the keys, head by head.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from uuid import UUID, uuid4

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_JITTER = 1e-7  # keeps K regular where keys nearly coincide
_AT_ONCE = 20  # centres drawn together; one by one spreads them little better
# On a coordinate and on a distance, so that nothing overflows or becomes a slow subnormal.
_LIMITS = {torch.float64: (1e100, 100), torch.float32: (1e15, 30)}


@dataclass(frozen=True, eq=False)
class Heads:
    """φ(s) = [κ(|(s − c) M diag(scales_h)|) for each head h and each of its centres c; 1].

    κ is the Matérn 3/2 kernel, (1 + r) e⁻ʳ. Head h has the first `sizes[h]` of the `centres`.

    Attributes:
        metric: M, (d, k). It is the first head's key and query projection, whose scales are 1.
        mixture: each head's amplitude in the sum of kernels.
        identity: the same in a copy on another device.
    """

    metric: Tensor
    centres: Tensor
    scales: Tensor
    sizes: tuple[int, ...]
    mixture: Tensor
    identity: UUID = field(default_factory=uuid4)

    @classmethod
    def single(cls, metric: Tensor, centres: Tensor) -> "Heads":
        ones = metric.new_ones(1, metric.shape[1])
        return cls(metric, centres, ones, (len(centres),), ones[:, 0])

    @property
    def size(self) -> int:
        return sum(self.sizes) + 1

    def scores(
        self, states: Tensor, precision: torch.dtype = torch.float64, some: Tensor | None = None
    ) -> Tensor:
        """φ, or the features with `some` indices."""
        scores: Tensor = _Matern.apply(self._squared(states, precision, some))  # type: ignore[no-untyped-call]
        return scores

    def penalty(self) -> Tensor:
        """K, with a row and a column of zeros, since the constant is free."""
        scores = self.scores(self.centres)[:, :-1].split(list(self.sizes), dim=1)
        jitter = _JITTER * torch.eye(
            len(self.centres), dtype=torch.float64, device=scores[0].device
        )
        blocks = [
            (own[:size] + jitter[:size, :size]) / share
            for own, size, share in zip(scores, self.sizes, self.mixture, strict=True)
        ]
        return pad(torch.block_diag(*blocks), (0, 1, 0, 1))

    def gradients(self, states: Tensor, weights: Tensor) -> Tensor:
        """Of each function φᵀw at each state, with respect to sM, (functions, n, k)."""
        pull = self._squared(states, torch.float64).clamp_(0, 1e4).sqrt_().neg_().exp_()
        sums = pull @ (weights.T[:, :, None] * self._keys[:, :-1])
        squares, products = sums.chunk(2, dim=2)
        return -products / 2 - squares * (states @ self.metric)

    @cached_property
    def _keys(self) -> Tensor:
        """Rows that meet [y², y, 1] in a squared distance. Zeros make the constant feature."""
        places = self.centres @ self.metric
        keys = torch.cat([places[:size] for size in self.sizes])
        weights = self.scales.square()[np.repeat(range(len(self.sizes)), self.sizes)]
        norms = (weights * keys.square()).sum(dim=1, keepdim=True)
        return pad(torch.cat([weights, -2 * weights * keys, norms], dim=1), (0, 0, 0, 1))

    def _squared(
        self, states: Tensor, precision: torch.dtype, some: Tensor | None = None
    ) -> Tensor:
        """All distances by one matrix product. The kernel is flat at 0, so no digits are lost."""
        largest, keys = _LIMITS[precision][0], self._keys if some is None else self._keys[some]
        queries = (states @ self.metric).clamp(-largest, largest)
        squares = queries.square()
        if len(self.sizes) == 1:  # its scales are 1, so the product can be half as long
            squares, keys = squares.sum(dim=1, keepdim=True), keys[:, queries.shape[1] - 1 :]
        rows = torch.cat([squares, queries, torch.ones_like(queries[:, :1])], dim=1)
        return rows.to(precision) @ keys.to(precision).T


class _Matern(torch.autograd.Function):
    """Of a squared distance, which it overwrites. By autograd the slope at 0 would be 0 / 0."""

    @staticmethod
    def forward(ctx: Any, squared: Tensor) -> Tensor:
        radius = squared.clamp_(0, _LIMITS[squared.dtype][1] ** 2).sqrt_()
        falling = radius.neg().exp_()
        ctx.mark_dirty(squared)
        ctx.save_for_backward(falling)
        return torch.addcmul(falling, falling, radius, out=squared)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> Tensor:
        falling: Tensor = ctx.saved_tensors[0]
        return (falling * slopes[0]).mul_(-0.5)


def spread_out(points: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Indices drawn in proportion to their squared distance from those drawn before (k-means++).

    Uniform draws crowd where a policy lingers, and miss the rare states where values change.
    """
    luck = torch.from_numpy(rng.exponential(size=len(points))).to(points)
    norms = points.square().sum(dim=1)
    closest, drawn = torch.full_like(norms, float(norms.max()) * 4 + 1), []
    for first in range(0, count := min(count, len(points)), _AT_ONCE):
        odds = closest / luck.roll(int(rng.integers(len(luck))))
        new = odds.topk(min(_AT_ONCE, count - first)).indices
        squared = torch.addmm(norms[new, None], points[new], points.T, alpha=-2).amin(dim=0) + norms
        closest = torch.minimum(closest, squared.clamp_(min=0))
        closest[new] = -1
        drawn.append(new)
    return torch.cat(drawn)
