"""Which estimator answers for a policy, and which policy is best."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tdformer.evaluation.infer.facts import Facts
from tdformer.evaluation.infer.intervals import Estimate
from tdformer.evaluation.infer.verdict import Gap, Verdict, judge
from tdformer.evaluation.infer.wording import worded
from tdformer.evaluation.scores import MARKOV, Score
from tdformer.settings.thresholds import MATTERS, NOTABLE, PRICE, REJECT


class Answer(NamedTuple):
    """An answer is one estimator's value and interval. Both are None if it failed."""

    value: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Conclusion:
    """A conclusion is the verdict on the chosen `score`.

    Attributes:
        answers: each estimator's own, before it was set against the others.
        ranking: the estimators' names, from the chosen one down.
        refuted: those that the chosen one refutes.
        verdicts: each estimator's, once it was set against the others.
    """

    verdict: Verdict
    score: Score | None = None
    answers: dict[str, Answer] = field(default_factory=dict)
    ranking: tuple[str, ...] = ()
    refuted: tuple[str, ...] = ()
    verdicts: dict[str, Verdict] = field(default_factory=dict)


def conclude(scores: Sequence[Score], facts: Facts, asked: str = "auto") -> Conclusion:
    """Each estimator is tested, by paired differences, against all that assume no more than it.

    Of those that pass, one that assumes more answers only if it is narrower by the price of that
    (Lepski's method; Su, Srinath and Krishnamurthy, 2020). Width alone says nothing of bias.
    """
    if not scores:
        return Conclusion(Verdict([worded("no_terminations")]))
    alone = {x.estimator: judge(x, facts) for x in scores}
    gaps = {x.estimator: _gaps(x, scores, alone, facts.confidence) for x in scores}
    verdicts = {
        k.estimator: judge(k, facts, x) if (x := gaps[k.estimator]) else alone[k.estimator]
        for k in scores
    }

    def cost(score: Score) -> tuple[float, ...]:
        verdict = verdicts[score.estimator]
        sides = verdict.estimate.sides(facts.confidence) if verdict.estimate else (math.inf,)
        # Weights that do not reach a step leave it to a critic, which assumes more.
        short = (score.diagnostics.uncovered or 0) * (score.assumes < MARKOV)
        return (
            score.estimator != asked,
            score.refutation is None,
            verdict.value is None,
            score.is_reserve,
            short > MATTERS,
            verdict.is_refuted or short > NOTABLE,
            sum(sides) * PRICE**score.assumes,
        )

    chosen, *rest = ranked = sorted(scores, key=cost)
    verdict = verdicts[chosen.estimator]
    faults = [
        x
        for other in rest
        for x in alone[other.estimator].caveats
        if x.code == "implausible_propensities"
    ]
    if chosen.diagnostics.mean_ratio is None:
        verdict = replace(verdict, caveats=verdict.caveats + faults[:1])
    refuted = tuple(
        x.estimator
        for x in rest
        for gap in gaps[x.estimator]
        if gap.name == chosen.estimator
        and abs(gap.estimate.value) > gap.estimate.allowed(REJECT) + facts.noise
    )
    answers = {name: Answer(x.value, x.interval) for name, x in alone.items()}
    ranking = tuple(x.estimator for x in ranked)
    return Conclusion(verdict, chosen, answers, ranking, refuted, verdicts)


def _gaps(
    score: Score, scores: Sequence[Score], alone: Mapping[str, Verdict], confidence: float
) -> list[Gap]:
    """Return the score's gap to each other estimator that may refute it.

    If they disagree, the answer must hold the value of an equal, and the whole interval of one
    that assumes less.
    """
    found = []
    for other in scores:
        interval = alone[other.estimator].interval
        if other is score or other.assumes > score.assumes or not (other.refutation and interval):
            continue
        theirs = Estimate.scored(other)
        held = theirs.value, theirs.value
        if other.assumes < score.assumes:
            below, above = theirs.sides(confidence)
            interval = held = theirs.value - below, theirs.value + above
        gap = Gap(
            other.refutation,
            theirs - Estimate.scored(score),
            name=other.estimator,
            interval=interval,
            held=held,
            only_warns=other.is_reserve,
        )
        found.append(gap)
    return found
