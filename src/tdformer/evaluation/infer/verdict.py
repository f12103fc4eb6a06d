"""From one score, and the gaps that should be 0 if it is sound, to an answer and its warnings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from tdformer.evaluation.infer.caveats import (
    about_late_effects,
    about_the_assumptions,
    about_the_log,
    about_the_predictions,
    about_the_support,
    is_wide,
    needs_no_state,
    one_of_each,
    with_new,
)
from tdformer.evaluation.infer.facts import Facts
from tdformer.evaluation.infer.intervals import Estimate
from tdformer.evaluation.infer.wording import about_a_guess, worded
from tdformer.evaluation.scores import Diagnostics, Score, beyond_chance, events_unseen
from tdformer.settings.thresholds import (
    NOTABLE,
    OVERSHOOT,
    REJECT,
    SUSPECT,
    UNSUPPORTED,
)
from tdformer.support.messages import Caveat

_LARGE_VALUE = 0.95  # the quantile of the state values' sizes that stands for the largest


class Gap(NamedTuple):
    """A gap is how far something else says that the answer is too low, with the warning for that.

    Attributes:
        code: that of the warning.
        name, interval: those of the other estimator, if the gap is to one.
        held: the range that the answer's interval must hold if the two disagree.
        only_warns: the other estimator is cruder, so the gap is no measure of the answer's bias.
    """

    code: str
    estimate: Estimate
    name: str = ""
    interval: tuple[float, float] | None = None
    held: tuple[float, float] | None = None
    only_warns: bool = False


@dataclass(frozen=True)
class Verdict:
    """A verdict is one estimator's answer, with the reasons to doubt it.

    Attributes:
        value, interval: None if it failed.
        estimate: what differences from other values are made of.
        is_refuted: something in the log speaks against what the estimator assumes.
        is_sound: any warnings are only about the values of single states.
        bounds: the least and the most that the value can be.
    """

    caveats: list[Caveat]
    value: float | None = None
    interval: tuple[float, float] | None = None
    estimate: Estimate | None = None
    is_refuted: bool = False
    is_sound: bool = False
    bounds: tuple[float, float] = (-math.inf, math.inf)


def status_of(value: float | None, caveats: list[Caveat]) -> Literal["ok", "doubtful", "failed"]:
    if value is None:
        return "failed"
    return "doubtful" if caveats else "ok"


def judge(score: Score, facts: Facts, others: Sequence[Gap] = ()) -> Verdict:
    """Return the score's value and interval, with the reasons to doubt them.

    Args:
        others: its gaps to other estimators. They are weighed together with its own checks.
    """
    diagnostics = score.diagnostics
    if diagnostics.extrapolates:
        facts = replace(facts, bounds=(-math.inf, math.inf))
    estimate = _with_what_is_not_shown(Estimate.scored(score), diagnostics, facts)
    checks = [Gap(code, Estimate.of(terms)) for code, terms in score.checks.items()]
    gaps = _weighed([*checks, *others], estimate, facts)

    # `doubts` concern the value, and `asides` only the values of single states.
    refutations = one_of_each(about_the_assumptions(score, facts) + gaps.warnings)
    doubts = about_the_log(estimate, facts) + about_the_support(diagnostics) + refutations
    if not needs_no_state(score, facts):
        doubts = with_new(doubts, about_late_effects(diagnostics))
    asides = about_the_predictions(diagnostics, facts)

    # The source of this bias has a name of its own, so it cancels in no difference.
    shown_bias = {f"gap of {id(score)}": np.array([gaps.bias])}
    estimate = replace(estimate, bias=estimate.bias | shown_bias)
    answer = _answer(score, estimate, gaps.held, facts)
    if failure := _failure(answer, diagnostics, facts):
        return Verdict([failure, *doubts, *asides])

    doubts += _about_the_answer(answer, diagnostics, facts)
    return Verdict(
        doubts + asides,
        value=answer.value,
        interval=answer.interval,
        estimate=replace(estimate, value=answer.value).widened(*answer.added),
        is_refuted=bool(refutations),
        is_sound=not doubts,
        bounds=answer.bounds,
    )


def holding(verdict: Verdict, reading: Score, confidence: float) -> Verdict:
    """Widen a verdict to hold the interval of another reading of the log. Its value stays."""
    if verdict.interval is None or verdict.estimate is None:
        return verdict
    theirs = Estimate.scored(reading)
    if math.isnan(theirs.value):
        return verdict
    below, above = theirs.sides(confidence)
    if not math.isfinite(below + above):  # it has too few units for an interval
        below = above = 0.0

    own_low, own_high = verdict.interval
    floor, ceiling = verdict.bounds
    low = max(min(own_low, theirs.value - below), floor)
    high = min(max(own_high, theirs.value + above), ceiling)
    estimate = verdict.estimate.widened(own_low - low, high - own_high)
    return replace(verdict, interval=(low, high), estimate=estimate)


class _Weighed(NamedTuple):
    """What the gaps come to: `warnings`, a bound on the `bias`, and values to be `held`."""

    warnings: list[Caveat]
    bias: float
    held: list[float]


def _weighed(gaps: Sequence[Gap], estimate: Estimate, facts: Facts) -> _Weighed:
    """Warn of each gap that is sure, and larger than the interval has allowed for.

    If such a gap has a range to be held, the interval takes that in. Of the other gaps, the largest
    counts as bias, as far as it is beyond chance.
    """
    allowed_for = min(estimate.sides(SUSPECT))
    warnings: list[Caveat] = []
    held: list[float] = []
    bias = 0.0
    for gap in gaps:
        size = max(abs(gap.estimate.value) - facts.noise, 0)
        is_warned = size > max(gap.estimate.allowed(REJECT), allowed_for)
        if is_warned:
            warnings.append(_about_a_gap(gap, estimate.value, facts))
        if is_warned and gap.held:
            held += gap.held
        elif not gap.only_warns:
            bias = max(bias, beyond_chance(size, gap.estimate.allowed(SUSPECT)))
    return _Weighed(warnings, bias, held)


def _with_what_is_not_shown(estimate: Estimate, diagnostics: Diagnostics, facts: Facts) -> Estimate:
    """Widen the estimate for what the log does not cover, and for terminations it may lack."""
    cut_off = _reach_of_cut_offs(diagnostics, facts)
    below, above = _reach_of_uncovered(estimate.value, diagnostics, facts)
    unknown = max(below, cut_off), max(above, cut_off)

    # If no episode terminates, terminations may only be rare. They would take from what follows.
    odds = events_unseen(facts.confidence) * facts.tail_steps
    lost = facts.tail_share * estimate.value * odds / (1 + odds)
    unseen = max(estimate.unseen[0], lost), max(estimate.unseen[1], -lost)
    return replace(estimate, unseen=unseen, unknown=unknown)


def _reach_of_uncovered(
    value: float, diagnostics: Diagnostics, facts: Facts
) -> tuple[float, float]:
    """Return how far below and above the value its uncovered share may put it.

    That share may be worth any of the log's own returns, or half of their range more or less.
    """
    share = diagnostics.uncovered or 0.0
    if diagnostics.unfamiliar > NOTABLE:
        share = max(share, diagnostics.unfamiliar)
    if not share:
        return 0.0, 0.0
    low, high = facts.own_range
    half_range = (high - low) / 2
    return share * max(value - low, half_range), share * max(high - value, half_range)


def _reach_of_cut_offs(diagnostics: Diagnostics, facts: Facts) -> float:
    """Return how far the value may be off either way, for what follows the cut-offs.

    Where the log never goes on, or nothing ever changes, that may be worth nothing, or double.
    """
    share = diagnostics.unsupported
    if facts.is_constant:
        share = max(share, facts.tail_share)
    if not share > UNSUPPORTED:
        return 0.0
    sizes = np.abs(diagnostics.state_values.clip(*facts.bounds))
    return share * float(np.quantile(sizes, _LARGE_VALUE))


@dataclass(frozen=True, kw_only=True)
class _Answer:
    """An answer is a value and its interval. Each pair is for below and for above.

    Attributes:
        raw: the value before it was moved into what the rewards allow.
        sides: how far the estimate's own interval reaches.
        added: how much further the `interval` reaches. A difference must allow for that too.
        bounds: the least and the most that the value can be.
    """

    raw: float
    value: float
    interval: tuple[float, float]
    sides: tuple[float, float]
    added: tuple[float, float]
    bounds: tuple[float, float]


def _answer(score: Score, estimate: Estimate, held: Sequence[float], facts: Facts) -> _Answer:
    """Make the interval from the estimate's own, in three steps.

    It takes in the reported value and those to be `held`, grows by what other readings of a guessed
    state would do, and is cut to the possible values.
    """
    lowest, highest = facts.bounds
    raw = estimate.value if score.exact is None else score.exact
    value = min(max(raw, lowest), highest)

    below, above = estimate.sides(facts.confidence)
    low = min(estimate.value - below, value, *held)
    high = max(estimate.value + above, value, *held)
    shift_down, shift_up = _other_readings(score.diagnostics, facts)
    floor, ceiling = _possible_values(estimate, facts)
    low = max(low - shift_down, floor)
    high = min(high + shift_up, ceiling)
    return _Answer(
        raw=raw,
        value=value,
        interval=(low, high),
        sides=(below, above),
        added=(max(value - below - low, shift_down), max(high - value - above, shift_up)),
        bounds=(floor, ceiling),
    )


def _possible_values(estimate: Estimate, facts: Facts) -> tuple[float, float]:
    """What the log does not show may hold a termination, after which the value is 0."""
    lowest, highest = facts.bounds
    may_terminate = any(estimate.unknown) or facts.tail_steps * facts.tail_share
    return (min(lowest, 0.0), max(highest, 0.0)) if may_terminate else (lowest, highest)


def _other_readings(diagnostics: Diagnostics, facts: Facts) -> tuple[float, float]:
    """Return how far below and above a value the other readings of a guessed state may put it."""
    below = above = 0.0
    for shift in diagnostics.shifts:
        size = shift.terms.mean
        chance = shift.terms.half_width(facts.confidence)
        below = max(below, chance - size)
        above = max(above, chance + size)
    return below, above


def _failure(answer: _Answer, diagnostics: Diagnostics, facts: Facts) -> Caveat | None:
    """Return the reason, if the estimate gives no answer."""
    if math.isnan(sum(answer.sides)) or not math.isfinite(answer.raw + sum(answer.interval)):
        return worded("undetermined")
    lowest, highest = facts.bounds
    state_values = diagnostics.state_values
    overshoot = max(lowest - answer.raw, answer.raw - highest)
    slack = OVERSHOOT * facts.span(state_values) + facts.noise
    if overshoot > max(answer.sides) + slack:
        return worded("impossible_value", value=answer.raw, low=lowest, high=highest)
    if facts.is_wild(state_values, usual=state_values):
        return worded("diverged", low=lowest, high=highest)
    return None


def _about_the_answer(answer: _Answer, diagnostics: Diagnostics, facts: Facts) -> list[Caveat]:
    caveats = _about_a_guess(answer, diagnostics, facts)
    if abs(answer.raw - answer.value) > facts.noise:
        lowest, highest = facts.bounds
        caveats.append(worded("clipped_value", value=answer.raw, low=lowest, high=highest))
    if is_wide(answer.interval, diagnostics, facts):
        caveats.append(worded("wide_interval", low=facts.own_range[0], high=facts.own_range[1]))
    return caveats


def _about_a_guess(answer: _Answer, diagnostics: Diagnostics, facts: Facts) -> list[Caveat]:
    """Warn of a shift beyond the estimate's own interval, or else of one that decides others."""
    below, above = answer.sides
    for shift in diagnostics.shifts:
        size = shift.terms.mean
        if abs(size) > (above if size > 0 else below) + facts.noise:
            return [about_a_guess(shift, answer.value)]
    for shift in diagnostics.shifts:
        if shift.is_deciding:
            return [about_a_guess(shift, answer.value)]
    return []


def _about_a_gap(gap: Gap, value: float, facts: Facts) -> Caveat:
    other_value = value + gap.estimate.value
    reach = gap.estimate.allowed(facts.confidence)
    low, high = gap.interval or (other_value - reach, other_value + reach)
    return worded(gap.code, name=repr(gap.name), value=other_value, low=low, high=high)
