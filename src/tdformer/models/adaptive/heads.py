"""Kernel attention with several heads, each over some of the same logged states as its keys.

These are Nyström features (Williams and Seeger, 2001) of a sum of kernels. A function φ(s)ᵀw has
the squared norm wᵀKw in that sum's RKHS, with K the scores between the keys, head by head.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from uuid import UUID, uuid4

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_JITTER = 1e-7  # keeps K regular where keys nearly coincide
_CACHE_BYTES = 2**19  # of scores, which then stay in a core's own cache through all their steps
_AT_ONCE = 20  # centres drawn together; one by one spreads them little better
# On a coordinate and on a distance, so that nothing overflows or becomes a slow subnormal.
_FARTHEST, _NEAREST, _LONGEST = 1e12, 1e-17, {torch.float64: 100, torch.float32: 30}
_LN2 = math.log(2)


@dataclass(frozen=True, eq=False)
class Heads:
    """Heads give φ(s) = [κ(|(s − c) M diag(scales_h)|) for each head h and centre c; 1].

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

    def scores(self, states: Tensor, precision: torch.dtype = torch.float64) -> Tensor:
        """Return φ of each state, (n, size)."""
        queries, keys = self._queries(states).to(precision), self._keys.to(precision)
        if queries.requires_grad or keys.requires_grad:
            scores: Tensor = _Matern.apply(queries @ keys)  # type: ignore[no-untyped-call]
            return scores
        scores = queries.new_empty(len(queries), self.size)
        rows = _CACHE_BYTES * torch.get_num_threads() // (self.size * precision.itemsize) + 1
        rows = rows if scores.is_cpu else max(len(scores), 1)
        for part, out in zip(queries.split(rows), scores.split(rows), strict=True):
            _matern(torch.mm(part, keys, out=out))
        return scores

    def penalty(self) -> Tensor:
        """Return K, with a row and a column of zeros, since the constant is free."""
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
        """Return the gradient of each function φᵀw with respect to sM, (functions, n, k)."""
        pull = (self._queries(states) @ self._keys).clamp_(0, 1e4).sqrt_().neg_().exp_()[:, :-1]
        flags, places = self._flags, self._places
        both = torch.cat([flags, flags @ self.scales.square() * places], dim=1)
        by_head, products = (pull @ (weights.T[:, :-1, None] * both)).tensor_split(
            [flags.shape[1]], 2
        )
        return products - by_head @ self.scales.square() * (states @ self.metric)

    @cached_property
    def _flags(self) -> Tensor:
        """Each key has a row, which flags its head."""
        head = np.repeat(range(len(self.sizes)), self.sizes)
        return torch.eye(len(self.sizes)).to(self.centres)[head]

    @cached_property
    def _places(self) -> Tensor:
        places = self.centres @ self.metric
        return torch.cat([places[:size] for size in self.sizes])

    @cached_property
    def _keys(self) -> Tensor:
        """Each column meets a query in a squared distance. Zeros make the constant feature.

        So one product gives all distances. The kernel is flat at 0, and no digits are lost there.
        """
        weighted = self._flags @ self.scales.square() * self._places
        norms = (weighted * self._places).sum(dim=1, keepdim=True)
        keys = torch.cat([self._flags, -2 * weighted @ self.metric.T, norms], dim=1)
        return pad(keys.T, (0, 1)).contiguous()

    def _queries(self, states: Tensor) -> Tensor:
        """A query has the squared norm of sM in each head, then s, and then 1."""
        states = states.clamp(-_FARTHEST, _FARTHEST)
        norms = (states @ self.metric).square() @ self.scales.square().T
        return torch.cat([norms, states, torch.ones_like(norms[:, :1])], dim=1)


def _matern(squared: Tensor) -> Tensor:
    """Overwrite squared distances with their scores, and return e⁻ʳ."""
    inverse = squared.clamp_(_NEAREST**2, _LONGEST[squared.dtype] ** 2).rsqrt()
    # These are quicker than sqrt and exp. The exponent is −r / ln 2.
    exponent = torch.addcmul(squared.new_zeros(()), squared, inverse, value=-1 / _LN2, out=squared)
    falling = torch.exp2(exponent, out=inverse)
    torch.addcmul(falling, falling, exponent, value=-_LN2, out=squared)
    return falling


class _Matern(torch.autograd.Function):
    """The kernel needs a gradient of its own, since autograd's slope at 0 would be 0 / 0."""

    @staticmethod
    def forward(ctx: Any, squared: Tensor) -> Tensor:
        ctx.mark_dirty(squared)
        ctx.save_for_backward(_matern(squared))
        return squared

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> Tensor:
        falling: Tensor = ctx.saved_tensors[0]
        return (falling * slopes[0]).mul_(-0.5)


def with_bandwidth(metric: Tensor, pool: Tensor, bandwidth: float) -> Tensor:
    """Scale the metric so that `bandwidth` root-mean-square distances of the pool become 1."""
    typical = float((2 * (pool @ metric).var(dim=0, correction=0).sum()).sqrt()) or 1.0
    return metric / (bandwidth * typical)


def spread_out(points: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Draw indices in proportion to their squared distance from those before (k-means++).

    Uniform draws crowd where a policy lingers, and miss the rare states where values change.
    """
    draws = torch.from_numpy(rng.exponential(size=len(points))).to(points)
    norms = points.square().sum(dim=1)
    closest, drawn = torch.full_like(norms, float(norms.max()) * 4 + 1), []
    for first in range(0, count := min(count, len(points)), _AT_ONCE):
        odds = closest / draws.roll(int(rng.integers(len(draws))))
        new = odds.topk(min(_AT_ONCE, count - first)).indices
        squared = torch.addmm(norms[new, None], points[new], points.T, alpha=-2).amin(dim=0) + norms
        closest = torch.minimum(closest, squared.clamp_(min=0))
        closest[new] = -1
        drawn.append(new)
    return torch.cat(drawn)
