"""The worst share α of a policy's returns: their quantile q, and their mean.

That mean is the largest value of q − E[(q − X)₊] / α, which the quantile attains (Rockafellar and
Uryasev, 2000). So it is a mean of terms like any other estimate, and an error in q hardly moves it.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from tdformer.evaluation.infer.choice import Conclusion
from tdformer.evaluation.infer.facts import Facts
from tdformer.evaluation.infer.intervals import Estimate
from tdformer.evaluation.infer.verdict import status_of
from tdformer.evaluation.infer.wording import worded
from tdformer.evaluation.scores import Distribution, Score, Terms, beyond_chance, events_unseen
from tdformer.logs.columns import Floats
from tdformer.settings.thresholds import FEW_GROUPS, MATTERS, NOTABLE, PRICE, ROUNDING
from tdformer.support.messages import Caveat

_ROLLOUT_SHAPE = 0.1  # of a tail's distance from the mean, which rollouts may get wrong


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


@dataclass(frozen=True)
class Evidence:
    """A distribution of returns comes with the verdict on its mean.

    Attributes:
        value, sides: the policy's value, and how far its interval reaches below and above.
        uncovered: the share of that value that the log does not cover.
        groups, bounds, own_range: as in `Facts`.
    """

    distribution: Distribution
    value: float
    sides: Sequence[float]
    uncovered: float
    caveats: list[Caveat]
    groups: int
    bounds: Sequence[float]
    own_range: Sequence[float]

    def negated(self) -> "Evidence":
        own = replace(self.distribution, returns=-self.distribution.returns)
        bounds, own_range = ([-high, -low] for low, high in (self.bounds, self.own_range))
        ends: dict[str, Any] = {"sides": self.sides[::-1], "bounds": bounds, "own_range": own_range}
        return replace(self, distribution=own, value=-self.value, **ends)


def evidence_of(
    scores: Sequence[Score], conclusion: Conclusion, facts: Facts, read: Sequence[Caveat]
) -> list[Evidence]:
    """Return that of each estimator that has a distribution and was not refuted.

    `read` are the reader's warnings, which cast doubt on all.
    """
    found = []
    for score in (x for x in scores if x.distribution and x.estimator not in conclusion.refuted):
        assert score.distribution
        own = score.distribution()
        verdict = conclusion.verdicts[score.estimator] if own.is_imagined else conclusion.verdict
        if verdict.value is None or not verdict.interval or not own.weights.sum() > 0:
            continue
        if not np.isfinite(own.returns).all():
            continue
        if own.is_imagined:
            own = _centred(own, verdict.value, facts)
        low, high = verdict.interval
        value = verdict.value
        caveats = [*(() if verdict.is_sound else verdict.caveats), *read]
        uncovered = (score.diagnostics.uncovered or 0) * own.is_imagined
        about = (value - low, high - value), uncovered, caveats, facts.groups
        found.append(Evidence(own, value, *about, facts.bounds, facts.own_range))
    return found


def pooled(
    earlier: list[Evidence], later: list[Evidence], share: float, episodes: int
) -> list[Evidence]:
    """Join the logged returns of an update to the earlier ones. Either may be a sample.

    The earlier ones have that `share` of the sample weight of all the `episodes`.
    """
    if not (earlier and later):
        return []
    parts = [earlier[0].distribution.arrays(), later[0].distribution.arrays()]
    for own, part in zip(parts, (share, 1 - share), strict=True):
        own["weights"] = own["weights"] * part * episodes / own["weights"].sum()
    both: dict[str, Any] = {name: np.concatenate([x[name] for x in parts]) for name in parts[0]}
    return [replace(later[0], distribution=Distribution(**both))]


def _centred(own: Distribution, value: float, facts: Facts) -> Distribution:
    """The value has corrections that rollouts lack. Returns that recur, as 0 does, stay put."""
    is_lumpy = np.unique_counts(own.returns).counts.max() > NOTABLE * len(own.returns)
    shift = 0 if is_lumpy else value - np.average(own.returns, weights=own.weights)
    return replace(own, returns=(own.returns + shift).clip(*facts.bounds))


def risk_of(
    every: Sequence[Evidence], share: float, is_cost: bool, confidence: float
) -> tuple[Risk, Distribution | None]:
    """Return the risk, and the distribution that it is from.

    Rollouts assume more than logged episodes, and answer only if they agree and are much narrower.
    """
    if not every:
        return Risk(share, None, None, None, [worded("no_distribution")]), None
    risks = [_lower_tail(x.negated() if is_cost else x, share, confidence) for x in every]
    logged = [x.interval for x in risks if x.source == "episodes" and x.interval and not x.warnings]

    def cost(index: int) -> tuple[bool, bool, float]:
        risk = risks[index]
        low, high = risk.interval or (-math.inf, math.inf)
        disagrees = any(high < theirs[0] or theirs[1] < low for theirs in logged)
        is_thin = any(x.code == "thin_tail" for x in risk.warnings)
        price = PRICE ** (risk.source == "rollouts")
        return disagrees or is_thin, bool(risk.warnings), (high - low) * price

    risk = risks[index := min(range(len(risks)), key=cost)]
    if is_cost and risk.interval and risk.quantile is not None and risk.tail_mean is not None:
        interval = 0 - risk.interval[1], 0 - risk.interval[0]
        risk = replace(
            risk, quantile=0 - risk.quantile, tail_mean=0 - risk.tail_mean, interval=interval
        )
    return risk, every[index].distribution


def _lower_tail(known: Evidence, share: float, confidence: float) -> Risk:
    own = known.distribution
    lowest, highest = known.bounds
    quantile = own.quantile(share)
    tail = Estimate.of(_terms(own, quantile, share))
    allowing = _of_rollouts if own.is_imagined else _of_episodes
    (below, above), caveats = allowing(known, tail, share, confidence)
    value = min(max(tail.value, lowest), highest)
    # The worst returns are no better than all of them.
    ceiling = max(min(highest, known.value + known.sides[1]), value)
    low, high = max(value - below, lowest), min(value + above, ceiling)
    source = "rollouts" if own.is_imagined else "episodes"
    if not math.isfinite(low + high):
        return Risk(share, None, None, None, [worded("undetermined"), *known.caveats], source)
    caveats += [x for x in known.caveats if x.code not in (own.code for own in caveats)]
    return Risk(share, quantile, value, (float(low), float(high)), caveats, source)


def _terms(own: Distribution, quantile: float, share: float) -> Terms:
    return _weighted(own, quantile - (quantile - own.returns).clip(min=0) / share)


def _weighted(own: Distribution, figures: Floats) -> Terms:
    weights = own.weights / own.weights.mean()
    return Terms(own.units, own.episodes, weights, weights * figures)


def _of_episodes(
    known: Evidence, tail: Estimate, share: float, confidence: float
) -> tuple[tuple[float, float], list[Caveat]]:
    """Return the sides of the interval, and its warnings, for weighted episodes."""
    own = known.distribution
    mean = _weighted(known.distribution, known.distribution.returns)
    by_unit = np.bincount(np.unique(own.units, return_inverse=True)[1], mean.counts)
    # Weights that average less than 1 have missed episodes, however even they are.
    effective = by_unit.sum() ** 2 / (by_unit @ by_unit) * min(own.weights.mean(), 1) ** 2
    chance = events_unseen(confidence) / effective / share
    # A cut-off return has the mean of what follows, and lacks its spread.
    left = min(float(np.average(own.left**2, weights=own.weights)) ** 0.5, 1 - NOTABLE)
    lean = (tail.value - mean.mean) * ((1 - left**2) ** -0.5 - 1)
    gap = beyond_chance(known.value - mean.mean, float(np.linalg.norm(mean.errors()[1])))
    bias = {"gap": np.array([gap]), "cut-offs": np.array([left * max(known.sides)])}
    unseen = min(chance, 1) * (tail.value - own.returns[own.weights > 0].min()), 0.0
    # The true quantile may be another, which matters where returns recur.
    doubt = 2 * (share * (1 - share) / effective) ** 0.5
    others = (own.quantile(min(max(share + x, 0), 1)) for x in (-doubt, doubt))
    each = [tail, *(Estimate.of(_terms(own, x, share)) for x in others)]
    sides = [replace(x, bias=bias, unseen=unseen, lean=lean).sides(confidence) for x in each]
    above = max(x.value + side[1] for x, side in zip(each, sides, strict=True)) - tail.value
    caveats = []
    if effective * share < FEW_GROUPS * (1 - ROUNDING):
        caveats.append(worded("thin_tail", percent=100 * share, count=effective * share))
    if left > MATTERS:
        caveats.append(worded("cut_off_early/tail", share=left))
    return (sides[0][0], above), caveats


def _of_rollouts(
    known: Evidence, tail: Estimate, share: float, confidence: float
) -> tuple[tuple[float, float], list[Caveat]]:
    """Return the sides of the interval, and its warnings, for imagined returns.

    The model is taken to be worth as many real episodes as would give the value its interval. Those
    would give the tail's mean a wider one, by the ratio of the two terms' spreads.
    """
    own = known.distribution
    mean = _weighted(known.distribution, known.distribution.returns)
    terms = _terms(own, own.quantile(share), share)
    ours, theirs = (float(np.linalg.norm(x.sums - x.mean * x.counts)) for x in (terms, mean))
    ratio = max(ours / theirs, 1) if theirs else 1
    # Only the mean was checked on real transitions, and the shape around it was not.
    shape = _ROLLOUT_SHAPE * (mean.mean - tail.value)
    bias = {"shape": np.array([shape]), "gap": np.array([known.value - mean.mean])}
    below, above = (
        math.hypot(sampled, ratio * side)
        for sampled, side in zip(
            replace(tail, bias=bias).sides(confidence), known.sides, strict=True
        )
    )
    # What the log does not cover may all be among the worst.
    unknown = min(known.uncovered / share, 1)
    below += unknown * max(tail.value - known.own_range[0], 0)
    caveats = []
    if events_unseen(0.95) / known.groups > MATTERS * share:
        caveats.append(worded("thin_tail", percent=100 * share, count=known.groups * share))
    if unknown > MATTERS:
        caveats.append(worded("poor_coverage/tail", share=unknown))
    if below + above > known.own_range[1] - known.own_range[0] > 0:
        caveats.append(worded("wide_interval", low=known.own_range[0], high=known.own_range[1]))
    return (below, above), caveats
