"""Which estimator answers for a policy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tdformer.evaluation.infer.facts import Facts
from tdformer.evaluation.infer.intervals import Estimate
from tdformer.evaluation.infer.verdict import Gap, Verdict, holding, judge
from tdformer.evaluation.infer.wording import worded
from tdformer.evaluation.scores import MARKOV, Score
from tdformer.settings.thresholds import NOTABLE, PRICE, REJECT
from tdformer.support.messages import Caveat

_MOSTLY_UNREACHED = 0.5  # of a value: weights that leave more to a critic answer only at a pinch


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
    alone = {score.estimator: judge(score, facts) for score in scores}
    gaps = {score.estimator: _gaps(score, scores, alone, facts.confidence) for score in scores}
    verdicts = dict(alone)
    for score in scores:
        if gaps[score.estimator]:
            verdicts[score.estimator] = judge(score, facts, gaps[score.estimator])

    ranked = sorted(scores, key=lambda x: _drawbacks(x, verdicts[x.estimator], facts, asked))
    chosen, *rest = ranked
    # Another reading widens all intervals alike, so it must have no part in the choice.
    for score in scores:
        if score.other_reading:
            own = verdicts[score.estimator]
            verdicts[score.estimator] = holding(own, score.other_reading, facts.confidence)

    verdict = verdicts[chosen.estimator]
    if chosen.diagnostics.mean_ratio is None:
        faults = _faults_of_propensities([alone[score.estimator] for score in rest])
        verdict = replace(verdict, caveats=verdict.caveats + faults[:1])
    return Conclusion(
        verdict=verdict,
        score=chosen,
        answers={name: Answer(own.value, own.interval) for name, own in alone.items()},
        ranking=tuple(score.estimator for score in ranked),
        refuted=tuple(x.estimator for x in rest if _refutes(chosen, gaps[x.estimator], facts)),
        verdicts=verdicts,
    )


class _Drawbacks(NamedTuple):
    """These count against an estimator, from the gravest down. The one with the least answers."""

    was_not_asked_for: bool
    has_no_say: bool
    has_failed: bool
    is_reserve: bool
    is_mostly_unreached: bool
    is_refuted_or_unreached: bool
    priced_width: float


def _drawbacks(score: Score, verdict: Verdict, facts: Facts, asked: str) -> _Drawbacks:
    width = sum(verdict.estimate.sides(facts.confidence)) if verdict.estimate else math.inf
    # Weights that do not reach a step leave it to a critic, which assumes more.
    unreached = (score.diagnostics.uncovered or 0) if score.assumes < MARKOV else 0
    return _Drawbacks(
        was_not_asked_for=score.estimator != asked,
        has_no_say=score.refutation is None,
        has_failed=verdict.value is None,
        is_reserve=score.is_reserve,
        is_mostly_unreached=unreached > _MOSTLY_UNREACHED,
        is_refuted_or_unreached=verdict.is_refuted or unreached > NOTABLE,
        priced_width=width * PRICE**score.assumes,
    )


def _gaps(
    score: Score, scores: Sequence[Score], alone: Mapping[str, Verdict], confidence: float
) -> list[Gap]:
    """Return the score's gap to each other estimator that may refute it.

    If they disagree, the answer must hold the value of an equal, and the whole interval of one
    that assumes less.
    """
    gaps = []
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
            code=other.refutation,
            estimate=theirs - Estimate.scored(score),
            name=other.estimator,
            interval=interval,
            held=held,
            only_warns=other.is_reserve,
        )
        gaps.append(gap)
    return gaps


def _refutes(chosen: Score, gaps: Sequence[Gap], facts: Facts) -> bool:
    """Tell whether another estimator's `gaps` have one to the chosen that is beyond chance."""
    to_chosen = (gap.estimate for gap in gaps if gap.name == chosen.estimator)
    return any(abs(gap.value) > gap.allowed(REJECT) + facts.noise for gap in to_chosen)


def _faults_of_propensities(verdicts: Sequence[Verdict]) -> list[Caveat]:
    """Return the warnings of wrong propensities, which are worth knowing whoever answers."""
    caveats = (caveat for verdict in verdicts for caveat in verdict.caveats)
    return [caveat for caveat in caveats if caveat.code == "implausible_propensities"]
