"""Kernel attention with several heads, each over some of the same logged states as its keys.

These are Nyström features (Williams and Seeger, 2001) of a sum of kernels. A function φ(s)ᵀw has
the squared norm wᵀKw in that sum's RKHS, with K the scores between the keys, head by head.
"""

import math
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any
from uuid import UUID, uuid4

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_JITTER = 1e-7  # keeps K regular where keys nearly coincide
_CACHE_BYTES = 2**19  # of scores, which then stay in a core's own cache through all their steps
_AT_ONCE = 20  # centres drawn together; one by one spreads them little better
# Bounds that keep all numbers from overflowing, and from becoming slow subnormal ones.
_LARGEST_COORDINATE = 1e12
_SHORTEST_DISTANCE = 1e-17
_LONGEST_DISTANCE = {torch.float64: 100, torch.float32: 30}
_LN2 = math.log(2)


@dataclass(frozen=True, eq=False)
class Heads:
    """Heads give φ(s) = [κ(|(s − c) M diag(scales_h)|) for each head h and centre c; 1].

    κ is the Matérn 3/2 kernel, (1 + r) e⁻ʳ. Head h has the first `sizes[h]` of the `centres`.

    Attributes:
        metric: M, (d, k). It is the first head's key and query projection, whose scales are 1.
        centres: (sizes[0], d).
        scales: (heads, k).
        mixture: each head's amplitude in the sum of kernels, (heads,).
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
        return cls(metric, centres, scales=ones, sizes=(len(centres),), mixture=ones[:, 0])

    @property
    def size(self) -> int:
        return sum(self.sizes) + 1

    def scores(self, states: Tensor, precision: torch.dtype = torch.float64) -> Tensor:
        """Return φ of each state, (n, size)."""
        queries = self._queries(states).to(precision)
        keys = self._keys.to(precision)
        if queries.requires_grad or keys.requires_grad:
            scores: Tensor = _Matern.apply(queries @ keys)  # type: ignore[no-untyped-call]
            return scores

        scores = queries.new_empty(len(queries), self.size)
        rows = rows_in_cache(scores)
        for part, out in zip(queries.split(rows), scores.split(rows), strict=True):
            _matern(torch.mm(part, keys, out=out))
        return scores

    def penalty(self) -> Tensor:
        """Return K, (size, size). Its last row and column are 0, since the constant is free."""
        by_head = self.scores(self.centres)[:, :-1].split(list(self.sizes), dim=1)
        blocks = []
        for scores, size, amplitude in zip(by_head, self.sizes, self.mixture, strict=True):
            jitter = _JITTER * torch.eye(size, dtype=scores.dtype, device=scores.device)
            blocks.append((scores[:size] + jitter) / amplitude)
        return pad(torch.block_diag(*blocks), (0, 1, 0, 1))

    def gradients(self, states: Tensor, weights: Tensor) -> Tensor:
        """Return the gradient of each function φᵀw with respect to sM, (functions, n, k).

        That of one score is e⁻ʳ scales² (cM − sM). `weights` are (size, functions).
        """
        squared = (self._queries(states) @ self._keys)[:, :-1]
        falling = squared.clamp(0, _LONGEST_DISTANCE[torch.float64] ** 2).sqrt_().neg_().exp_()
        by_key = weights.T[:, :-1, None]  # (functions, keys, 1)
        toward_centres = falling @ (by_key * self._weighted_places)
        by_head = falling @ (by_key * self._head_flags)
        return toward_centres - by_head @ self.scales.square() * (states @ self.metric)

    @cached_property
    def _head_flags(self) -> Tensor:
        """Return a 1 for each key at its head, (keys, heads)."""
        head = np.repeat(range(len(self.sizes)), self.sizes)
        return torch.eye(len(self.sizes)).to(self.centres)[head]

    @cached_property
    def _places(self) -> Tensor:
        """Return cM of each key, (keys, k)."""
        places = self.centres @ self.metric
        return torch.cat([places[:size] for size in self.sizes])

    @cached_property
    def _weighted_places(self) -> Tensor:
        """Return scales² cM of each key, (keys, k)."""
        return self._head_flags @ self.scales.square() * self._places

    @cached_property
    def _keys(self) -> Tensor:
        """Return columns whose products with a query are squared distances, (heads + d + 1, size).

        So one product gives all distances. The kernel is flat at 0, and no digits are lost there.
        The last column is 0, which makes the constant feature.
        """
        norms = (self._weighted_places * self._places).sum(dim=1, keepdim=True)
        cross_terms = -2 * self._weighted_places @ self.metric.T
        keys = torch.cat([self._head_flags, cross_terms, norms], dim=1)
        return pad(keys.T, (0, 1)).contiguous()

    def _queries(self, states: Tensor) -> Tensor:
        """Return the squared norm of sM in each head, then s, and then 1, (n, heads + d + 1)."""
        states = states.clamp(-_LARGEST_COORDINATE, _LARGEST_COORDINATE)
        norms = (states @ self.metric).square() @ self.scales.square().T
        return torch.cat([norms, states, torch.ones_like(norms[:, :1])], dim=1)


def rows_in_cache(matrix: Tensor) -> int:
    """Return how many rows to take through several steps at a time. On a GPU it is all."""
    if not matrix.is_cpu:
        return max(len(matrix), 1)
    row_bytes = matrix.shape[1] * matrix.element_size()
    return _CACHE_BYTES * torch.get_num_threads() // row_bytes + 1


def _matern(squared: Tensor) -> Tensor:
    """Overwrite squared distances r² with their scores (1 + r) e⁻ʳ, and return e⁻ʳ."""
    squared.clamp_(_SHORTEST_DISTANCE**2, _LONGEST_DISTANCE[squared.dtype] ** 2)
    if _has_quick_sqrt_and_exp():
        distances = squared.sqrt_()
        falling = distances.neg().exp_()
        torch.addcmul(falling, falling, distances, out=squared)
        return falling

    inverse = squared.rsqrt()
    zero = squared.new_zeros(())
    exponent = torch.addcmul(zero, squared, inverse, value=-1 / _LN2, out=squared)  # −r / ln 2
    falling = torch.exp2(exponent, out=inverse)
    torch.addcmul(falling, falling, exponent, value=-_LN2, out=squared)
    return falling


@cache
def _has_quick_sqrt_and_exp() -> bool:
    """Torch takes those two from MKL. Except on Intel's processors, rsqrt and exp2 beat them."""
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return "Intel" in capabilities.get("cpu_name", "")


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
    count = min(count, len(points))
    noise = torch.from_numpy(rng.exponential(size=len(points))).to(points)
    norms = points.square().sum(dim=1)
    closest = torch.full_like(norms, float(norms.max()) * 4 + 1)  # beyond any squared distance
    drawn = []
    for first in range(0, count, _AT_ONCE):
        # The largest of weight / exponential noise is a draw in proportion to the weights.
        odds = closest / noise.roll(int(rng.integers(len(noise))))
        new = odds.topk(min(_AT_ONCE, count - first)).indices
        squared = torch.addmm(norms[new, None], points[new], points.T, alpha=-2).amin(dim=0) + norms
        closest = torch.minimum(closest, squared.clamp_(min=0))
        closest[new] = -1
        drawn.append(new)
    return torch.cat(drawn)
