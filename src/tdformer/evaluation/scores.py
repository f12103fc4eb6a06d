"""What every estimator gives, and all that inference reads. It is plain arrays."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import stdtrit

from tdformer.logs.columns import Floats, Integers

# For each source of bias by name, how far each of its independent unknowns may move an estimate.
# The length of all is the bound. Estimates that share an unknown lose it in their difference.
Bias = dict[str, Floats]

# The estimators' ranks by what they assume: true propensities; those or a sound critic; a Markov
# state, and that the fit is right between the logged states and actions.
PROPENSITIES, EITHER, MARKOV = 0, 0.1, 1
# The sources of bias that a larger log of the same kind would shrink, by how their names begin.
FADING = (
    "decay",
    "shrinkage",
    "empty cells",
    "rare pairs",
    "few weights",
    "members",
    "heavy units",
    "likeness",
)


@dataclass(frozen=True)
class Terms:
    """An estimate is Σ sums / Σ counts. Each row is a part of one episode, in an independent unit.

    `counts` are the episodes that start in a row, each by its sample weight. Where units are
    pooled, `episodes` are −1.
    """

    units: Integers
    episodes: Integers
    counts: Floats
    sums: Floats

    @property
    def mean(self) -> float:
        mean = float(self.sums.sum() / self.counts.sum()) if self.counts.any() else math.nan
        return mean if math.isfinite(mean) else math.nan

    @property
    def typical_share(self) -> float:
        """Return a typical row's share of the counts, Σ c² / (Σ c)². For n equal ones it is 1/n."""
        total = float(self.counts.sum())
        return float(self.counts @ self.counts) / total**2 if total else 1.0

    def errors(self) -> tuple[Integers, Floats]:
        """Return the distinct units, and how far each moves the mean."""
        units, unit = np.unique(self.units, return_inverse=True)
        moves = (self.sums - self.mean * self.counts) / (self.counts.sum() or 1)
        return units, np.bincount(unit, moves).astype(float)

    def by_unit(self) -> Floats:
        """Return the sum in each distinct unit."""
        return np.bincount(np.unique(self.units, return_inverse=True)[1], self.sums).astype(float)

    def half_width(self, confidence: float) -> float:
        return t_half_width(self.errors()[1], confidence)

    def at(self, value: float) -> "Terms":
        """Return the same terms, all moved alike so that their mean is the value."""
        return replace(self, sums=self.sums + (value - self.mean) * self.counts)

    def plus(self, other: "Terms", times: float = 1) -> "Terms":
        """Return these terms with `times` the other sums, which are a correction to the mean."""
        return Terms(
            np.append(self.units, other.units),
            np.append(self.episodes, other.episodes),
            np.append(self.counts, np.zeros_like(other.counts)),
            np.append(self.sums, times * self.counts.sum() * other.sums),
        )

    def zero(self) -> "Terms":
        return replace(self, sums=np.zeros_like(self.sums))

    def among(self, episodes: Integers) -> "Terms":
        rows = np.isin(self.episodes, episodes)
        return Terms(*(column[rows] for column in vars(self).values()))


@dataclass(frozen=True)
class Distribution:
    """A distribution has a policy's returns, from weighted episodes of the log or from rollouts.

    Attributes:
        episodes: the logged one that each is, or starts as. It is −1 from a given start state.
        units: the independent ones. Rollouts have their own.
        left: the discount at which each was cut off. Its return has the mean of what follows.
    """

    returns: Floats
    weights: Floats
    episodes: Integers
    units: Integers
    left: Floats
    is_imagined: bool = False

    def arrays(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}

    def quantile(self, share: float) -> float:
        kept = self.weights > 0
        returns = self.returns[kept]
        weights = self.weights[kept]
        return float(np.quantile(returns, share, weights=weights, method="inverted_cdf"))

    def among(self, episodes: Integers) -> "Distribution":
        rows = np.isin(self.episodes, episodes)
        return replace(self, **{name: x[rows] for name, x in self.arrays().items()})


# Rollouts take a moment, so a distribution is made only if it is asked for.
MakeDistribution = Callable[[], Distribution]


def _of_segment(make: MakeDistribution, episodes: Integers, mean_weight: float) -> Distribution:
    """Return a segment's returns, with sample weights that average 1 within it."""
    own = make().among(episodes)
    return replace(own, weights=own.weights / mean_weight)


@dataclass(frozen=True)
class Shift:
    """How far a value would move if those `columns` left its guessed `state`, or joined it.

    Attributes:
        terms: their mean is the size of the move.
        is_deciding: the same change moves the value of some action, so it is a doubt about the log.
    """

    columns: tuple[str, ...]
    state: tuple[str, ...]
    terms: Terms
    is_deciding: bool = False

    def among(self, episodes: Integers) -> "Shift":
        """Return a segment's shift. One with too few sampled episodes has that of the whole."""
        own = self.terms.among(episodes)
        has_interval = len(np.unique(own.units[own.counts > 0])) > 1
        return replace(self, terms=own) if has_interval else self


@dataclass(frozen=True)
class LateEffect:
    """An action has an effect `lag` steps later, beyond the state.

    It explains that `share` of some outcome's variance.
    """

    lag: int
    share: float


@dataclass(frozen=True, kw_only=True)
class Diagnostics:
    """Diagnostics are what an estimator measured of its own footing.

    The first three are shares of the value.

    Attributes:
        unsupported: resting on states or steps that the log never goes on from.
        unfamiliar: resting on given start states that are unlike any in the log.
        uncovered: resting on actions or states that the log hardly has. None for its own policy.
        history_gain: the share of the variance of returns that the step before would explain.
        returns_gap: how far TD is off the returns, in their standard deviations, if beyond chance.
        mean_ratio: that of the weights from logged propensities, if it is not 1 as it should be.
        shifts: what another reading of a guessed state would do to the value.
        late_effect: the strongest that the log shows beyond chance, whatever the policy.
        by_propensities: the score is weighted by logged ones, which the log does not refute.
        dither_needed: in each action column, where the logged actions hardly vary given the state.
        reads_past: the estimate allows for earlier steps, so it needs no Markov state.
        extrapolates: its rewards come from recovered terms, and may pass the logged ones.
        state_values: the fitted values of some logged states, before any clipping.
    """

    unsupported: float = 0.0
    unfamiliar: float = 0.0
    uncovered: float | None = None
    history_gain: float = 0.0
    returns_gap: float = 0.0
    held_out_r2: float | None = None
    mean_ratio: float | None = None
    effective_episodes: float | None = None
    dither_needed: tuple[float, ...] = ()
    reads_past: bool = False
    extrapolates: bool = False
    shifts: tuple[Shift, ...] = ()
    late_effect: LateEffect | None = None
    by_propensities: bool = False
    state_values: Floats = field(default_factory=lambda: np.zeros(1))


@dataclass(frozen=True)
class Score:
    """A score is one estimator's account of one policy.

    Attributes:
        unseen: how far three more of the log's largest surprises would lower and raise the value.
        lean: how far beyond its bound the truth may lie on one side, above if this is positive.
        checks: terms whose mean is 0 if the estimate is sound, by the warning for when it is not.
        assumes: estimators are ranked by this, from those that assume least.
        refutation: the warning for an estimator that assumes no less, and disagrees with this one.
            None if this one is only shown, and answers only if it is asked for.
        is_reserve: it refutes, but answers only if the others fail.
        exact: a value to report in place of the mean, such as a table's own.
        uncorrected: a model's value before its errors on the log were added, for ablations.
        other_reading: the score under another reading of the log, which the log cannot rule out.
            It has no say in the value, but the answer's interval holds its interval.
        outcomes: the same estimator's score of each further outcome.
        distribution: makes that of the returns, if the estimator has one.
    """

    estimator: str
    terms: Terms
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    bias: Bias = field(default_factory=dict)
    unseen: tuple[float, float] = (0.0, 0.0)
    lean: float = 0.0
    checks: dict[str, Terms] = field(default_factory=dict)
    assumes: float = 0
    refutation: str | None = "estimators_disagree"
    is_reserve: bool = False
    exact: float | None = None
    uncorrected: float | None = None
    other_reading: "Score | None" = None
    outcomes: tuple["Score", ...] = ()
    distribution: MakeDistribution | None = None

    @staticmethod
    def of_amounts(
        scores: Sequence["Score"], distribution: MakeDistribution | None = None
    ) -> "Score":
        """Join the score of the reward and those of the further outcomes."""
        return replace(scores[0], outcomes=tuple(scores[1:]), distribution=distribution)

    @property
    def by_amount(self) -> tuple["Score", ...]:
        return self, *self.outcomes

    def diagnosed(self, **changes: Any) -> "Score":
        return replace(self, diagnostics=replace(self.diagnostics, **changes))

    def each(self, change: Callable[["Score", int], "Score"]) -> "Score":
        """Change the score of every amount, given its number."""
        changed = [change(score, amount) for amount, score in enumerate(self.by_amount)]
        return Score.of_amounts(changed, self.distribution)

    def among(self, episodes: Integers) -> "Score":
        """Return the score of a segment.

        A surprise weighs more there, as each of its episodes does.
        """
        terms = self.terms.among(episodes)
        rise = terms.typical_share / self.terms.typical_share
        distribution = None
        if self.distribution and terms.counts.any():
            mean_weight = float(terms.counts.sum()) / len(episodes)
            distribution = partial(_of_segment, self.distribution, episodes, mean_weight)
        shifts = tuple(x.among(episodes) for x in self.diagnostics.shifts)
        return replace(
            self,
            terms=terms,
            diagnostics=replace(self.diagnostics, shifts=shifts),
            unseen=(rise * self.unseen[0], rise * self.unseen[1]),
            checks={code: x.among(episodes) for code, x in self.checks.items()},
            exact=None,
            other_reading=self.other_reading and self.other_reading.among(episodes),
            outcomes=tuple(x.among(episodes) for x in self.outcomes),
            distribution=distribution,
        )


def t_half_width(errors: Floats, confidence: float) -> float:
    """Return the half-width of the t-interval for a sum of independent errors."""
    if (count := len(errors)) < 2:
        return math.inf
    return float(stdtrit(count - 1, (1 + confidence) / 2) * errors.std(ddof=1) * count**0.5)


def beyond_chance(gap: float, chance: float) -> float:
    """Return the size that is left of a gap once the square of what chance allows is taken off."""
    return math.sqrt(max(gap**2 - chance**2, 0)) if math.isfinite(gap + chance) else 0.0


def events_unseen(confidence: float) -> float:
    """Return how many unseen events may be expected: 3 at 95%, hence the rule of three."""
    return -math.log1p(-confidence)
