"""The one interval, for a value and for any difference of values.

On each side it reaches

    √(max(t·se + skew, unseen)² + bias²) + lean + unknown,

where t·se is the t-interval of the independent units' errors, skew corrects that for a long tail,
and bias is the length of all the bounds on bias. `Estimate` explains the other three terms.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import ndtri

from tdformer.evaluation.scores import Bias, Score, Terms, t_half_width
from tdformer.logs.columns import Floats, Integers

_DRAWS = 20_000  # put a critical value within about 0.01
_DRAWS_SEED = 0  # any fixed draws will do
_BOUND_LEVEL = 0.95  # where a bias counts as noise, its bound is a limit at this level


@dataclass(frozen=True)
class Estimate:
    """An estimate is a value with all that may move it. Each pair is for below and for above.

    Attributes:
        units, errors: how far each independent unit moves it.
        bias: bounds whose sign is not known, by their source.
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
        units, errors = terms.errors()
        return cls(terms.mean, units, errors)

    @classmethod
    def scored(cls, score: Score) -> "Estimate":
        return replace(cls.of(score.terms), bias=score.bias, unseen=score.unseen, lean=score.lean)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Return the difference, in which shared errors and shared bias cancel."""
        units, unit = np.unique(np.append(self.units, other.units), return_inverse=True)
        errors = np.bincount(unit, np.append(self.errors, -other.errors)).astype(float)
        biases = _aligned([self.bias, other.bias])
        # What may raise the other lowers the difference, so its two sides change places.
        return Estimate(
            value=self.value - other.value,
            units=units,
            errors=errors,
            bias={source: ours - theirs for source, (ours, theirs) in biases.items()},
            unseen=(
                math.hypot(self.unseen[0], other.unseen[1]),
                math.hypot(self.unseen[1], other.unseen[0]),
            ),
            lean=self.lean - other.lean,
            unknown=(self.unknown[0] + other.unknown[1], self.unknown[1] + other.unknown[0]),
        )

    def widened(self, below: float, above: float) -> "Estimate":
        unknown = self.unknown[0] + max(below, 0), self.unknown[1] + max(above, 0)
        return replace(self, unknown=unknown)

    @property
    def bound(self) -> float:
        """Return the bound on the estimate's bias."""
        return math.hypot(*(float(np.linalg.norm(x)) for x in self.bias.values()))

    @property
    def deviation(self) -> float:
        """Return how far a new log's estimate may stray. All that widens its interval moves it."""
        return sum(self.sides(_BOUND_LEVEL)) / 2 / _normal_quantile(_BOUND_LEVEL)

    def sides(self, confidence: float, stretch: float = 1) -> tuple[float, float]:
        """Return how far the interval reaches below and above. One of many has a `stretch`."""
        sampled = stretch * t_half_width(self.errors, confidence)
        skew = _skew(self.errors, confidence)
        bound = self.bound

        def side(sign: int, unseen: float, unknown: float) -> float:
            noise = np.maximum(sampled + max(sign * skew, 0), unseen)
            return float(np.hypot(noise, bound)) + float(max(sign * self.lean, 0) + unknown)

        below = side(-1, self.unseen[0], self.unknown[0])
        above = side(+1, self.unseen[1], self.unknown[1])
        return below, above

    def allowed(self, confidence: float) -> float:
        """Return how far from 0 the estimate may be, on its own side, if its true value is 0."""
        below, above = self.sides(confidence)
        return above if self.value < 0 else below

    def dominant_units(self) -> float:
        """Return about how many units carry the variance, by Kish's effective size."""
        squares = np.square(self.errors / (np.abs(self.errors).max() or math.nan))
        return float(np.nan_to_num(squares.sum() ** 2 / (squares @ squares), nan=math.inf))


def stretches(estimates: Sequence[Estimate], confidence: float) -> tuple[float, Floats]:
    """Return how much wider than one alone the intervals of differences must be to hold together.

    The first is for all pairs. The others are for each estimate's comparisons with the best of the
    rest (Hsu, 1984). Both come from the largest t under the estimates' own correlation.
    """
    root = _root_of_covariance(estimates)
    count = len(estimates)
    draws = np.random.default_rng(_DRAWS_SEED).normal(size=(_DRAWS, count)) @ root.T
    spreads = np.linalg.norm(root[:, None] - root, axis=2)  # of each pair's difference
    spreads[spreads <= 1e-6 * spreads.max()] = math.inf  # equal policies have no difference to test
    # For each estimate and draw, the largest t by which any other exceeds it.
    largest_t = np.stack([((draws - draws[:, [i]]) / spreads[i]).max(axis=1) for i in range(count)])

    z = _normal_quantile(confidence)
    of_all_pairs = np.quantile(largest_t.max(axis=0), confidence) / z if count > 2 else 1
    to_best = np.quantile(largest_t, confidence, axis=1) / z
    return max(float(of_all_pairs), 1), to_best


def _root_of_covariance(estimates: Sequence[Estimate]) -> Floats:
    """Return R such that R Rᵀ is the estimates' covariance, with their biases taken for noise."""
    units = np.unique(np.concatenate([x.units for x in estimates]))
    errors = [np.bincount(units.searchsorted(x.units), x.errors, len(units)) for x in estimates]
    bounds = _aligned([x.bias for x in estimates]).values()
    biases = [bound / _normal_quantile(_BOUND_LEVEL) for bound in bounds]
    # How far each independent unknown moves each estimate, (estimates, unknowns).
    loadings = np.nan_to_num(np.hstack([np.stack(errors), *biases]), posinf=0, neginf=0)
    loadings -= loadings.mean(axis=0)  # what all share does not count, and would drown the rest
    variances, directions = np.linalg.eigh(loadings @ loadings.T)
    return np.asarray(directions * np.sqrt(variances.clip(min=0)))


def _skew(errors: Floats, confidence: float) -> float:
    """Return how much further the interval must reach toward a long tail (Johnson, 1978).

    An estimate tends to fall short on that side. This is (2 z² + 1) / 6 · Σ e³ / Σ e², for the
    centred errors e and the normal quantile z.
    """
    z = _normal_quantile(confidence)
    centred = errors - errors.mean()
    largest = np.abs(centred).max() or 1
    scaled = centred / largest  # so that no cube overflows
    return float((2 * z**2 + 1) / 6 * largest * (scaled**3).sum() / max(scaled @ scaled, 1))


def _aligned(biases: Sequence[Bias]) -> dict[str, Floats]:
    """Return, for each source of bias, a row for each estimate. Zeros fill what one lacks."""
    aligned = {}
    for source in dict.fromkeys(source for bias in biases for source in bias):
        rows = [bias.get(source, np.zeros(0)) for bias in biases]
        width = max(len(row) for row in rows)
        aligned[source] = np.stack([np.pad(row, (0, width - len(row))) for row in rows])
    return aligned


def _normal_quantile(confidence: float) -> float:
    return float(ndtri((1 + confidence) / 2))
