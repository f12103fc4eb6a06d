"""Nyström features (Williams and Seeger, 2001): a state's kernel score against each of m centres.

A function φ(s)ᵀw lies in the kernel's RKHS, and its squared norm there is wᵀKw, with K the scores
between the centres. To a transformer, φ is one attention read-out with the centres as keys.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.core.actions import Decisions
from tdformer.evaluation.core.lstd import Design
from tdformer.evaluation.core.neighbours import distinct, gaps
from tdformer.evaluation.core.settings import Settings
from tdformer.evaluation.core.tuning import Tuning
from tdformer.evaluation.features.scaling import Scaler

_JITTER = 1e-7  # keeps K regular where centres nearly coincide
_CACHE_BYTES, _ROWS_ON_A_GPU = 5 * 2**19, 8192
# On a coordinate and on a distance, so that nothing overflows or becomes a slow subnormal.
_LIMITS = {torch.float64: (1e100, 100), torch.float32: (1e15, 30)}


@dataclass(frozen=True, eq=False)
class Nystrom(Design):
    """φ(s) = [κ(sM, cM) for each centre c; 1], on scaled states.

    κ is the Matérn 3/2 kernel, (1 + r) e⁻ʳ at distance r. `metric` is M, the key and query
    projection, and carries the bandwidth.
    """

    scaler: Scaler
    metric: Tensor
    centres: Tensor
    trace: float = 0.0

    @classmethod
    def drawn(
        cls, scaler: Scaler, pool: Tensor, metric: Tensor, width: float, m: int, settings: Settings
    ) -> Self:
        """From a `pool` of distinct, scaled states. All use the same draws, so that in a search
        luck does not pass for merit."""
        metric = with_bandwidth(metric, pool, width)
        centres = spread_out(pool @ metric, m, settings.tuning, settings.rng(4))
        return cls(scaler, metric, pool[centres])

    @classmethod
    def restored(cls, tensors: dict[str, Tensor], **more: Any) -> Self:
        return cls(Scaler.restored(tensors), tensors["metric"], tensors["centres"], **more)

    def tensors(self) -> dict[str, Tensor]:
        return self.scaler.tensors() | {"metric": self.metric, "centres": self.centres}

    @property
    def size(self) -> int:
        return len(self.centres) + 1

    @property
    def device(self) -> torch.device:
        return self.centres.device

    @property
    def chunk_rows(self) -> int:
        """Scores go through several cheap steps, which on a CPU wait mostly for memory."""
        in_cache = _CACHE_BYTES // (len(self.centres) * self.precision.itemsize)
        return max(in_cache // 64, 1) * 64 if self.centres.is_cpu else _ROWS_ON_A_GPU

    def encode(self, states: Tensor) -> Tensor:
        return self.scaler(states.to(self.device)).to(states.device)

    def place(self, states: Tensor) -> Tensor:
        """Where raw states lie in the metric."""
        return self.scaler(states) @ self.metric

    def is_far(self, states: Tensor, tuning: Tuning) -> Tensor:
        """Flags raw states much farther from the centres than any of those is from the others."""
        keys = self.centres @ self.metric
        reach = max(tuning.far_gap * self._widest_gap, tuning.least_far_reach)
        far = torch.ones(len(states), dtype=torch.bool)
        for rows in torch.arange(len(states)).split(_ROWS_ON_A_GPU):
            # The first centres are spread over the whole log, and settle it for most states.
            for some in (keys[: tuning.leading_centres[0]], keys):
                rows = rows[far[rows]]
                far[rows] = gaps(self.place(states[rows]), some) > reach
        return far

    @cached_property
    def _widest_gap(self) -> float:
        keys = self.centres @ self.metric
        return float(gaps(keys, keys, 2).max())

    def of_states(self, states: Tensor, policy: Decisions | None = None) -> Tensor:
        return self._scores(self.scaler(states.to(self.device)))

    def penalty(self) -> Tensor:
        """K, with a row and a column of zeros, since the constant is free."""
        scores = self._scores(self.centres)[:, :-1]
        scores.diagonal().add_(_JITTER)
        return torch.nn.functional.pad(scores, (0, 1, 0, 1))

    def gradients(self, scaled: Tensor, weights: Tensor) -> Tensor:
        """∇v at each scaled state, for v = φᵀw, (n, d)."""
        scaled = scaled.to(self.device)
        pull = self._radii(scaled)[:, :-1].neg().exp_().mul_(weights[:-1])
        towards_centres = pull @ self.centres - pull.sum(dim=1, keepdim=True) * scaled
        return (towards_centres @ self.metric @ self.metric.T).cpu()

    def _scores(self, scaled: Tensor) -> Tensor:
        radius = self._radii(scaled)
        falling = radius.neg().exp_()
        return falling.addcmul_(falling, radius)

    @cached_property
    def _keys(self) -> Tensor:
        keys = self.centres @ self.metric
        norms = keys.square().sum(dim=1, keepdim=True)
        rows = torch.cat([-2 * keys, torch.ones_like(norms), norms], dim=1)
        # A key of zeros is at distance 0 from every state, which makes the constant feature.
        return torch.nn.functional.pad(rows, (0, 0, 0, 1)).to(self.precision)

    def _radii(self, scaled: Tensor) -> Tensor:
        """All distances by one matrix product. This kernel is flat at 0, so no digits are lost."""
        largest, farthest = _LIMITS[self.precision]
        queries = (scaled @ self.metric).clamp(-largest, largest)
        norms = queries.square().sum(dim=1, keepdim=True)
        rows = torch.cat([queries, norms, torch.ones_like(norms)], dim=1).to(self.precision)
        return (rows @ self._keys.T).clamp_(0, farthest**2).sqrt_()


def with_bandwidth(metric: Tensor, pool: Tensor, bandwidth: float) -> Tensor:
    """Scaled so that `bandwidth` root-mean-square distances of the pool become 1."""
    typical = float((2 * (pool @ metric).var(dim=0, correction=0).sum()).sqrt()) or 1.0
    return metric / (bandwidth * typical)


def shuffled_distinct(scaled: Tensor, most: int, rng: np.random.Generator) -> Tensor:
    some = scaled[torch.from_numpy(rng.permutation(len(scaled))[:most])]
    return some[distinct(some)[0]]


def spread_out(points: Tensor, count: int, tuning: Tuning, rng: np.random.Generator) -> Tensor:
    """Indices drawn in proportion to their squared distance from those drawn before (k-means++).

    Uniform draws crowd where a policy lingers, and miss the rare states where values change.
    """
    if len(points) <= count:
        return torch.arange(len(points))
    luck, at_once = torch.from_numpy(rng.exponential(size=len(points))), tuning.centres_per_draw
    norms = points.square().sum(dim=1)
    closest = torch.full_like(norms, float(norms.max()) * 4 + 1)
    drawn = []
    for _ in range(count // at_once):
        new = (closest / luck.roll(int(rng.integers(len(luck))))).topk(at_once).indices
        squared = torch.addmm(norms[new, None], points[new], points.T, alpha=-2).amin(dim=0) + norms
        closest = torch.minimum(closest, squared.clamp_(min=0))
        closest[new] = -1
        drawn.append(new)
    return torch.cat(drawn)
