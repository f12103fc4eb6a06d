"""The worst share α of a policy's returns: their quantile q, and their mean.

That mean is the largest value of q − E[(q − X)₊] / α, which the quantile attains (Rockafellar and
Uryasev, 2000). So it is a mean of terms like any other estimate, and an error in q hardly moves it.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from tdformer.evaluation.infer.caveats import with_new
from tdformer.evaluation.infer.evidence import Evidence
from tdformer.evaluation.infer.intervals import Estimate
from tdformer.evaluation.infer.verdict import status_of
from tdformer.evaluation.infer.wording import worded
from tdformer.evaluation.scores import Distribution, Terms, beyond_chance, events_unseen
from tdformer.logs.columns import Floats
from tdformer.settings.thresholds import FEW_GROUPS, PRICE, ROUNDING
from tdformer.support.messages import Caveat

_ROLLOUT_SHAPE = 0.1  # of a tail's distance from the mean, which rollouts may get wrong
_MOST_OF_TAIL = 0.5  # a doubt about more than this share of the tail is warned of
_MOSTLY_TO_COME = 0.5  # of a return: cut-offs that leave more are warned of
_MOST_TO_COME = 0.95  # a cap on that share, which keeps the allowance for it finite
_LEVEL_OF_UNSEEN = 0.95  # for the warning by the rule of three, whatever the interval's level


@dataclass(frozen=True)
class Risk:
    """A risk is what `Result.risk` returns. Its figures are None if the log gives no distribution.

    Attributes:
        quantile: the return that parts the worst `share` of episodes from the rest.
        tail_mean: the mean return of that share, which is also known as CVaR.
        interval: (low, high) for `tail_mean`.
        source: "episodes" if the returns are logged ones, and "rollouts" if they are imagined.
    """

    share: float
    quantile: float | None
    tail_mean: float | None
    interval: tuple[float, float] | None
    warnings: list[Caveat]
    source: str | None = None

    @property
    def status(self) -> Literal["ok", "doubtful", "failed"]:
        return status_of(self.tail_mean, self.warnings)

    def to_dict(self) -> dict[str, Any]:
        interval = self.interval and list(self.interval)
        return {"status": self.status} | asdict(self) | {"interval": interval}


def risk_of(
    every: Sequence[Evidence], share: float, is_cost: bool, confidence: float
) -> tuple[Risk, Distribution | None]:
    """Return the risk, and the distribution that it is from.

    Rollouts assume more than logged episodes, and answer only if they agree and are much narrower.
    """
    if not every:
        return _no_figures(share, [worded("no_distribution")]), None
    risks = [_lower_tail(x.negated() if is_cost else x, share, confidence) for x in every]
    trusted = [
        risk.interval
        for risk in risks
        if risk.source == "episodes" and risk.interval and not risk.warnings
    ]
    chosen = min(range(len(risks)), key=lambda index: _drawbacks(risks[index], trusted))
    risk = _negated(risks[chosen]) if is_cost else risks[chosen]
    return risk, every[chosen].distribution


def _drawbacks(risk: Risk, trusted: Sequence[tuple[float, float]]) -> tuple[bool, bool, float]:
    """Return what counts against a risk, from the gravest down, given the `trusted` intervals."""
    low, high = risk.interval or (-math.inf, math.inf)
    disagrees = any(high < their_low or their_high < low for their_low, their_high in trusted)
    is_thin = any(caveat.code == "thin_tail" for caveat in risk.warnings)
    price = PRICE if risk.source == "rollouts" else 1
    return disagrees or is_thin, bool(risk.warnings), (high - low) * price


def _negated(risk: Risk) -> Risk:
    if risk.interval is None or risk.quantile is None or risk.tail_mean is None:
        return risk
    low, high = risk.interval
    # Subtracting from zero keeps −0.0 out of the answer.
    interval = 0 - high, 0 - low
    return replace(
        risk, quantile=0 - risk.quantile, tail_mean=0 - risk.tail_mean, interval=interval
    )


def _no_figures(share: float, warnings: list[Caveat], source: str | None = None) -> Risk:
    return Risk(
        share, quantile=None, tail_mean=None, interval=None, warnings=warnings, source=source
    )


def _lower_tail(known: Evidence, share: float, confidence: float) -> Risk:
    distribution = known.distribution
    quantile = distribution.quantile(share)
    tail = Estimate.of(_tail_terms(distribution, quantile, share))
    if distribution.is_imagined:
        source = "rollouts"
        below, above = _sides_by_rollouts(known, tail, share, confidence)
        caveats = _about_rollouts(known, share, width=below + above)
    else:
        source = "episodes"
        below, above = _sides_by_episodes(known, tail, share, confidence)
        caveats = _about_episodes(distribution, share)

    lowest, highest = known.bounds
    tail_mean = min(max(tail.value, lowest), highest)
    # The worst returns are no better than all of them.
    ceiling = max(min(highest, known.value + known.sides[1]), tail_mean)
    low = float(max(tail_mean - below, lowest))
    high = float(min(tail_mean + above, ceiling))
    if not math.isfinite(low + high):
        return _no_figures(share, [worded("undetermined"), *known.caveats], source)
    return Risk(
        share,
        quantile=quantile,
        tail_mean=tail_mean,
        interval=(low, high),
        warnings=with_new(caveats, known.caveats),
        source=source,
    )


def _tail_terms(distribution: Distribution, quantile: float, share: float) -> Terms:
    shortfalls = (quantile - distribution.returns).clip(min=0)
    return _terms(distribution, quantile - shortfalls / share)


def _terms(distribution: Distribution, figures: Floats) -> Terms:
    """Return the terms of the weighted mean of a figure for each episode."""
    weights = distribution.weights / distribution.weights.mean()
    return Terms(distribution.units, distribution.episodes, counts=weights, sums=weights * figures)


def _sides_by_episodes(
    known: Evidence, tail: Estimate, share: float, confidence: float
) -> tuple[float, float]:
    """Return how far the interval of the tail's mean reaches, for weighted episodes."""
    distribution = known.distribution
    mean = Estimate.of(_terms(distribution, distribution.returns))
    effective = _effective_units(distribution)

    # A cut-off return has the mean of what follows and lacks its spread, so the tail is too near.
    to_come = _share_to_come(distribution)
    lean = (tail.value - mean.value) * ((1 - to_come**2) ** -0.5 - 1)
    gap = beyond_chance(known.value - mean.value, float(np.linalg.norm(mean.errors)))
    bias = {"gap": np.array([gap]), "cut-offs": np.array([to_come * max(known.sides)])}

    # Episodes too rare to have been seen may be as bad as the worst that was.
    unseen_share = min(events_unseen(confidence) / effective / share, 1)
    worst = distribution.returns[distribution.weights > 0].min()
    unseen = unseen_share * (tail.value - worst), 0.0

    def sides_of(estimate: Estimate) -> tuple[float, float]:
        return replace(estimate, bias=bias, unseen=unseen, lean=lean).sides(confidence)

    # The true quantile may be another, which matters where returns recur.
    two_errors = 2 * (share * (1 - share) / effective) ** 0.5
    candidates = [tail]
    for other_share in (max(share - two_errors, 0), min(share + two_errors, 1)):
        other_quantile = distribution.quantile(other_share)
        candidates.append(Estimate.of(_tail_terms(distribution, other_quantile, share)))
    high = max(candidate.value + sides_of(candidate)[1] for candidate in candidates)
    return sides_of(tail)[0], high - tail.value


def _about_episodes(distribution: Distribution, share: float) -> list[Caveat]:
    caveats = []
    in_tail = _effective_units(distribution) * share
    if in_tail < FEW_GROUPS * (1 - ROUNDING):
        caveats.append(worded("thin_tail", percent=100 * share, count=in_tail))
    to_come = _share_to_come(distribution)
    if to_come > _MOSTLY_TO_COME:
        caveats.append(worded("cut_off_early/tail", share=to_come))
    return caveats


def _effective_units(distribution: Distribution) -> float:
    """Return Kish's number. Weights that average less than 1 have missed episodes, and lower it."""
    mean_weight = distribution.weights.mean()
    _, unit = np.unique(distribution.units, return_inverse=True)
    by_unit = np.bincount(unit, distribution.weights / mean_weight)
    return float(by_unit.sum() ** 2 / (by_unit @ by_unit) * min(mean_weight, 1) ** 2)


def _share_to_come(distribution: Distribution) -> float:
    """Return the root-mean-square discount at which episodes were cut off."""
    mean_square = np.average(distribution.left**2, weights=distribution.weights)
    return min(math.sqrt(mean_square), _MOST_TO_COME)


def _sides_by_rollouts(
    known: Evidence, tail: Estimate, share: float, confidence: float
) -> tuple[float, float]:
    """Return how far the interval of the tail's mean reaches, for imagined returns.

    The model is taken to be worth as many real episodes as would give the value its interval. Those
    would give the tail's mean a wider one, by the ratio of the two terms' spreads.
    """
    distribution = known.distribution
    of_mean = _terms(distribution, distribution.returns)
    of_tail = _tail_terms(distribution, distribution.quantile(share), share)
    ratio = max(_spread(of_tail) / _spread(of_mean), 1) if _spread(of_mean) else 1

    # Only the mean was checked on real transitions, and the shape around it was not.
    shape = _ROLLOUT_SHAPE * (of_mean.mean - tail.value)
    bias = {"shape": np.array([shape]), "gap": np.array([known.value - of_mean.mean])}
    own_below, own_above = replace(tail, bias=bias).sides(confidence)
    below = math.hypot(own_below, ratio * known.sides[0])
    above = math.hypot(own_above, ratio * known.sides[1])

    down_to_worst = max(tail.value - known.own_range[0], 0)
    return below + _uncovered_in_tail(known, share) * down_to_worst, above


def _about_rollouts(known: Evidence, share: float, width: float) -> list[Caveat]:
    caveats = []
    unseen_chance = events_unseen(_LEVEL_OF_UNSEEN) / known.groups
    if unseen_chance > _MOST_OF_TAIL * share:
        caveats.append(worded("thin_tail", percent=100 * share, count=known.groups * share))
    uncovered = _uncovered_in_tail(known, share)
    if uncovered > _MOST_OF_TAIL:
        caveats.append(worded("poor_coverage/tail", share=uncovered))
    low, high = (known.negated() if known.is_negated else known).own_range
    if width > high - low > 0:
        caveats.append(worded("wide_interval", low=low, high=high))
    return caveats


def _uncovered_in_tail(known: Evidence, share: float) -> float:
    """What the log does not cover may all be among the worst."""
    return min(known.uncovered / share, 1)


def _spread(terms: Terms) -> float:
    return float(np.linalg.norm(terms.sums - terms.mean * terms.counts))
