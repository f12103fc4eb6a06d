"""Features from one attention read-out: a state's kernel score against each centre."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.context import CHUNK

_JITTER = 1e-7
_CACHE = 5 * 2**19  # bytes
_CENTRES_PER_DRAW = 20
# On a coordinate and on a distance, so that nothing overflows or becomes a slow subnormal.
_LIMITS = {torch.float64: (1e100, 100), torch.float32: (1e15, 30)}


@dataclass(frozen=True)
class KernelBasis:
    """φ(s) = [κ(sM, c M) for each centre c; 1], with κ the Matérn 3/2 kernel of bandwidth 1.

    `metric` is M, the key and query projection, and carries the bandwidth. Scores have the
    type `precision`, and are on the device of the centres.
    """

    metric: Tensor
    centres: Tensor
    precision: torch.dtype = torch.float64

    @classmethod
    def draw(
        cls, pool: Tensor, metric: Tensor, bandwidth: float, size: int, rng: np.random.Generator
    ) -> "KernelBasis":
        """A basis on distinct states `pool`, with `bandwidth` in root-mean-square distances."""
        keys = pool @ metric
        typical_distance = float((2 * keys.var(dim=0, correction=0).sum()).sqrt()) or 1.0
        centres = pool[spread_out(keys, size, rng)]
        return cls(metric / (bandwidth * typical_distance), centres)

    def to(self, device: torch.device, precision: torch.dtype = torch.float64) -> "KernelBasis":
        return KernelBasis(self.metric.to(device), self.centres.to(device), precision)

    @property
    def rows_in_cache(self) -> int:
        """Scores go through several cheap steps, which on a CPU wait mostly for memory."""
        row = len(self.centres) * self.precision.itemsize
        return max(_CACHE // row // 64, 1) * 64 if self.centres.is_cpu else 16 * CHUNK

    def features(self, states: Tensor) -> Tensor:
        """(n, m + 1)."""
        radius = self._radii(states)
        decay = radius.neg().exp_()
        return decay.addcmul_(decay, radius)

    def read(self, states: Tensor, weights: Tensor) -> Tensor:
        """φ(states) @ weights, in bounded memory."""
        # Filled in place: many small results between large temporaries would fragment the heap.
        values = weights.new_empty(len(states), *weights.shape[1:])
        weights = weights.to(self.centres.device)
        size = self.rows_in_cache
        for chunk, part in zip(states.split(size), values.split(size), strict=True):
            part.copy_(self.features(chunk) @ weights)
        return values

    @cached_property
    def penalty(self) -> Tensor:
        """R such that wᵀRw is the squared RKHS norm. The constant is free."""
        scores = self.features(self.centres)[:, :-1]
        scores.diagonal().add_(_JITTER)
        return torch.nn.functional.pad(scores, (0, 1, 0, 1))

    def gradients(self, states: Tensor, weights: Tensor) -> Tensor:
        """∇v at each state for v = φᵀw, (n, d)."""
        pull = self._radii(states)[:, :-1].neg().exp_().mul_(weights[:-1])
        towards_centres = pull @ self.centres - pull.sum(dim=1, keepdim=True) * states
        return towards_centres @ self.metric @ self.metric.T

    @cached_property
    def _keys(self) -> Tensor:
        keys = self.centres @ self.metric
        norms = keys.square().sum(dim=1, keepdim=True)
        rows = torch.cat([-2 * keys, torch.ones_like(norms), norms], dim=1)
        # A key of zeros is at distance 0 from every state, which makes the constant feature.
        return torch.nn.functional.pad(rows, (0, 0, 0, 1)).to(self.precision)

    def _radii(self, states: Tensor) -> Tensor:
        """All distances by one matrix product. This kernel is flat at 0, so no digits are lost."""
        largest, farthest = _LIMITS[self.precision]
        queries = (states.to(self.metric.device) @ self.metric).clamp(-largest, largest)
        norms = queries.square().sum(dim=1, keepdim=True)
        rows = torch.cat([queries, norms, torch.ones_like(norms)], dim=1).to(self.precision)
        return (rows @ self._keys.T).clamp_(0, farthest**2).sqrt_()


def distinct_rows(states: Tensor) -> Tensor:
    """In order of first appearance, which unlike sorted order does not depend on units."""
    first = np.unique(states.numpy(), axis=0, return_index=True)[1]
    return states[np.sort(first)]


def spread_out(points: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Indices drawn in proportion to their squared distance from those drawn before.

    Uniform draws crowd where a policy lingers, and miss the rare states where values change.
    """
    if len(points) <= count:
        return torch.arange(len(points))
    luck = torch.from_numpy(rng.exponential(size=len(points)))
    norms = points.square().sum(dim=1)
    nearest = torch.full_like(norms, float(norms.max()) * 4 + 1)
    drawn = []
    for _ in range(count // _CENTRES_PER_DRAW):
        new = (nearest / luck.roll(int(rng.integers(len(luck))))).topk(_CENTRES_PER_DRAW).indices
        squared = torch.addmm(norms[new, None], points[new], points.T, alpha=-2).amin(dim=0) + norms
        nearest = torch.minimum(nearest, squared.clamp_(min=0))
        nearest[new] = -1
        drawn.append(new)
    return torch.cat(drawn)
