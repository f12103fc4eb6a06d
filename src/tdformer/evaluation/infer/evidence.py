"""What is known of the distribution of a policy's returns, from which its risk is found."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tdformer.evaluation.infer.choice import Conclusion
from tdformer.evaluation.infer.facts import Facts
from tdformer.evaluation.scores import Distribution, Score
from tdformer.support.messages import Caveat

_LUMP = 0.05  # of the rollouts: a return that so many share is exact, as 0 is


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
    is_negated: bool = False

    def negated(self) -> "Evidence":
        """Return the evidence on the opposite of each return, so that the worst costs are low."""
        return replace(
            self,
            distribution=replace(self.distribution, returns=-self.distribution.returns),
            is_negated=not self.is_negated,
            value=-self.value,
            sides=self.sides[::-1],
            bounds=[-end for end in self.bounds[::-1]],
            own_range=[-end for end in self.own_range[::-1]],
        )


def evidence_of(
    scores: Sequence[Score], conclusion: Conclusion, facts: Facts, read: Sequence[Caveat]
) -> list[Evidence]:
    """Return that of each estimator that has a distribution and was not refuted.

    `read` are the reader's warnings, which cast doubt on all.
    """
    unrefuted = (score for score in scores if score.estimator not in conclusion.refuted)
    every = (_of_score(score, conclusion, facts, read) for score in unrefuted)
    return [evidence for evidence in every if evidence]


def pooled(
    earlier: list[Evidence], later: list[Evidence], share: float, episodes: int
) -> list[Evidence]:
    """Join the logged returns of an update to the earlier ones. Either may be a sample.

    The earlier ones have that `share` of the sample weight of all the `episodes`.
    """
    if not (earlier and later):
        return []

    def reweighted(evidence: Evidence, own_share: float) -> dict[str, Any]:
        weights = evidence.distribution.weights
        scaled = weights * own_share * episodes / weights.sum()
        return evidence.distribution.arrays() | {"weights": scaled}

    old = reweighted(earlier[0], share)
    new = reweighted(later[0], 1 - share)
    both: dict[str, Any] = {name: np.concatenate([old[name], new[name]]) for name in old}
    return [replace(later[0], distribution=Distribution(**both))]


def _of_score(
    score: Score, conclusion: Conclusion, facts: Facts, read: Sequence[Caveat]
) -> Evidence | None:
    """Rollouts come with their own estimator's verdict, and logged episodes with the chosen one."""
    if score.distribution is None:
        return None
    distribution = score.distribution()
    is_imagined = distribution.is_imagined
    verdict = conclusion.verdicts[score.estimator] if is_imagined else conclusion.verdict
    is_usable = distribution.weights.sum() > 0 and np.isfinite(distribution.returns).all()
    if verdict.value is None or not verdict.interval or not is_usable:
        return None

    low, high = verdict.interval
    doubts = [] if verdict.is_sound else verdict.caveats
    return Evidence(
        distribution=_centred(distribution, verdict.value, facts) if is_imagined else distribution,
        value=verdict.value,
        sides=(verdict.value - low, high - verdict.value),
        uncovered=(score.diagnostics.uncovered or 0) if is_imagined else 0,
        caveats=[*doubts, *read],
        groups=facts.groups,
        bounds=facts.bounds,
        own_range=facts.own_range,
    )


def _centred(rollouts: Distribution, value: float, facts: Facts) -> Distribution:
    """Move rollouts to the value, which has corrections that they lack, unless returns recur."""
    returns = rollouts.returns
    has_lumps = np.unique_counts(returns).counts.max() > _LUMP * len(returns)
    shift = 0 if has_lumps else value - np.average(returns, weights=rollouts.weights)
    return replace(rollouts, returns=(returns + shift).clip(*facts.bounds))
