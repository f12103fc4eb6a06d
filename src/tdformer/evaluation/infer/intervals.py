"""The one interval, for a value and for any difference of values.

On each side it reaches

    √(max(t·se + skew, unseen)² + bias²) + lean + unknown,

with t·se the t-interval of the independent units' errors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import ndtri

from tdformer.evaluation.scores import Bias, Score, Terms, t_half_width
from tdformer.logs.columns import Floats, Integers

_DRAWS = 20_000  # put a critical value within about 0.01
_BOUND_LEVEL = 0.95  # where a bias counts as noise, its bound is a limit at this level


@dataclass(frozen=True)
class Estimate:
    """An estimate is a value with all that may move it. Each pair is for below and for above.

    Attributes:
        units, errors: how far each independent unit moves it.
        unseen: for surprises too rare to have been seen.
        lean: a bias whose sign is known, which counts on that side alone.
        unknown: for the share of it that the log does not show at all.
    """

    value: float
    units: Integers
    errors: Floats
    bias: Bias = field(default_factory=dict)
    unseen: tuple[float, float] = (0.0, 0.0)
    lean: float = 0.0
    unknown: tuple[float, float] = (0.0, 0.0)

    @classmethod
    def of(cls, terms: Terms) -> "Estimate":
        return cls(terms.mean, *terms.errors())

    @classmethod
    def scored(cls, score: Score) -> "Estimate":
        return cls(score.terms.mean, *score.terms.errors(), score.bias, score.unseen, score.lean)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Return the difference, in which shared errors and shared bias cancel."""
        units, unit = np.unique(np.append(self.units, other.units), return_inverse=True)
        errors = np.bincount(unit, np.append(self.errors, -other.errors)).astype(float)
        rows = _aligned([self.bias, other.bias])
        unseen, unknown = (
            (combined(ours[0], theirs[1]), combined(ours[1], theirs[0]))
            for combined, ours, theirs in (
                (math.hypot, self.unseen, other.unseen),
                (np.add, self.unknown, other.unknown),
            )
        )
        bias = {name: x[0] - x[1] for name, x in rows.items()}
        value = self.value - other.value
        lean = self.lean - other.lean
        return Estimate(value, units, errors, bias, unseen, lean, unknown)

    def widened(self, below: float, above: float) -> "Estimate":
        unknown = self.unknown[0] + max(below, 0), self.unknown[1] + max(above, 0)
        return replace(self, unknown=unknown)

    @property
    def bound(self) -> float:
        """Return the bound on the estimate's bias."""
        return math.hypot(*(float(np.linalg.norm(x)) for x in self.bias.values()))

    @property
    def deviation(self) -> float:
        """Return how far a new log's estimate may stray. A bias moves it as well as widening it."""
        bias = self.bound / _normal_quantile(_BOUND_LEVEL)
        return math.hypot(float(np.linalg.norm(self.errors)), bias)

    def sides(self, confidence: float, stretch: float = 1) -> tuple[float, float]:
        """Return how far the interval reaches below and above. One of many has a `stretch`."""
        sampled = t_half_width(self.errors, confidence)
        z = _normal_quantile(confidence)
        # A long tail on one side makes the estimate fall short of it (Johnson, 1978).
        centred = self.errors - self.errors.mean()
        scaled = centred / (largest := np.abs(centred).max() or 1)
        skew = (2 * z**2 + 1) / 6 * largest * (scaled**3).sum() / max(scaled @ scaled, 1)
        below, above = (
            float(np.hypot(np.maximum(stretch * sampled + max(side * skew, 0), rare), self.bound))
            + float(max(side * self.lean, 0) + more)
            for side, rare, more in zip((-1, 1), self.unseen, self.unknown, strict=True)
        )
        return below, above

    def allowed(self, confidence: float) -> float:
        """Return how far from 0 the estimate may be, on its own side, if its true value is 0."""
        return self.sides(confidence)[self.value < 0]

    def dominant_units(self) -> float:
        """Return about how many units carry the variance, by Kish's effective size."""
        squares = np.square(self.errors / (np.abs(self.errors).max() or math.nan))
        return float(np.nan_to_num(squares.sum() ** 2 / (squares @ squares), nan=math.inf))


def stretches(estimates: Sequence[Estimate], confidence: float) -> tuple[float, Floats]:
    """Return how much wider than one alone the intervals of differences must be to hold together.

    The first is for all pairs. The others are for each estimate's comparisons with the best of the
    rest (Hsu, 1984). Both come from the largest t under the estimates' own correlation.
    """
    units = np.unique(np.concatenate([x.units for x in estimates]))
    z = _normal_quantile(confidence)
    errors = [np.bincount(units.searchsorted(x.units), x.errors, len(units)) for x in estimates]
    bounds = _aligned([x.bias for x in estimates]).values()
    bias = [x / _normal_quantile(_BOUND_LEVEL) for x in bounds]
    loadings = np.nan_to_num(np.hstack([np.stack(errors), *bias]), posinf=0, neginf=0)
    loadings -= loadings.mean(axis=0)  # what all share does not count, and would drown the rest
    variances, directions = np.linalg.eigh(loadings @ loadings.T)
    root = directions * np.sqrt(variances.clip(min=0))
    draws = np.random.default_rng(0).normal(size=(_DRAWS, len(root))) @ root.T
    spreads = np.linalg.norm(root[:, None] - root, axis=2)
    spreads[spreads <= 1e-6 * spreads.max()] = math.inf  # equal policies have no difference to test
    largest = np.stack([((draws - draws[:, [i]]) / x).max(axis=1) for i, x in enumerate(spreads)])
    every = np.quantile(largest.max(axis=0), confidence) / z if len(root) > 2 else 1
    return max(float(every), 1), np.quantile(largest, confidence, axis=1) / z


def _aligned(every: Sequence[Bias]) -> dict[str, Floats]:
    """Return, for each source of bias, a row for each estimate."""
    rows = {}
    for name in dict.fromkeys(name for bias in every for name in bias):
        own = [bias.get(name, np.zeros(0)) for bias in every]
        rows[name] = np.stack([np.pad(x, (0, max(map(len, own)) - len(x))) for x in own])
    return rows


def _normal_quantile(confidence: float) -> float:
    return float(ndtri((1 + confidence) / 2))
