"""From one score, and the gaps that should be 0 if it is sound, to an answer and its warnings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from tdformer.evaluation.infer.intervals import Estimate
from tdformer.evaluation.infer.wording import about_a_guess, about_a_late_effect, worded
from tdformer.evaluation.scores import MARKOV, Diagnostics, Score, beyond_chance, events_unseen
from tdformer.logs.columns import Floats
from tdformer.settings.thresholds import (
    FEW_GROUPS,
    MATTERS,
    NOTABLE,
    OVERSHOOT,
    REJECT,
    SUSPECT,
    UNSUPPORTED,
)
from tdformer.support.messages import Caveat

_LATE_SHARE = 0.03  # of an outcome's variance; misfit on Markov logs leaves half of that
_FEW_DOMINANT_UNITS = 2.5  # one or two episodes carry the variance
_POOR_FIT = -0.25  # R²; noise alone takes sound values a little below 0
_WILD_SLACK = 0.5  # of the bounds' span: a state value this far out is wild
_WILD_REACH = 10.0  # times the values' span, on a side that the rewards do not bound


@dataclass(frozen=True, kw_only=True)
class Facts:
    """Facts are all that inference knows of a log, or of a segment, beyond the scores.

    Attributes:
        groups: the independent ones among the episodes.
        bounds, own_range: the values that the rewards allow, and those of the log's own returns.
        noise: the size of the rounding errors in a value.
        tail_share: the mean discount at which episodes were cut off.
        tail_steps: if no episode terminates, the discounted steps after a cut-off, as a share of
            the logged transitions.
        is_constant: every reward is the same, and no episode terminates.
        propensities: the name of their column.
        lacks_step: the step matters, and a note says that the values of states ignore it.
    """

    episodes: int
    groups: int
    bounds: tuple[float, float]
    own_range: tuple[float, float]
    confidence: float = 0.95
    noise: float = 0.0
    tail_share: float = 0.0
    tail_steps: float = 0.0
    is_constant: bool = False
    propensities: str | None = None
    is_segment: bool = False
    lacks_step: bool = False

    def span(self, state_values: Floats) -> float:
        """Return the span of the possible values.

        With gamma = 1 the rewards may set no limit, and the fitted values stand in.
        """
        span = self.bounds[1] - self.bounds[0]
        return span if math.isfinite(span) else 2 * float(np.abs(state_values).max())

    def is_wild(self, state_values: Floats, usual: Floats) -> bool:
        """Tell whether many values are far outside the bounds, or else the `usual` values."""
        span = self.span(usual)
        reach = _WILD_REACH * span
        slack = _WILD_SLACK * span + self.noise
        low, high = np.nan_to_num(self.bounds, neginf=-reach, posinf=reach)
        inside = (state_values >= low - slack) & (state_values <= high + slack)
        return bool(1 - inside.mean() > NOTABLE)


class Gap(NamedTuple):
    """A gap is how far something else says that the answer is too low, with the warning for that.

    One to another estimator has that one's `name` and `interval`, and the range to be `held` if
    the two disagree.
    One to a cruder estimator `only_warns`, and is no measure of the answer's bias.
    """

    code: str
    estimate: Estimate
    name: str = ""
    interval: tuple[float, float] | None = None
    held: tuple[float, float] | None = None
    only_warns: bool = False


@dataclass(frozen=True)
class Verdict:
    """A failed one has no value. The `estimate` is what differences from it are made of.

    Attributes:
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
    return "failed" if value is None else "doubtful" if caveats else "ok"


def judge(score: Score, facts: Facts, others: Sequence[Gap] = ()) -> Verdict:
    """Return the score's value and interval, with the reasons to doubt them."""
    found = score.diagnostics
    estimate = _with_what_is_not_shown(Estimate.scored(score), found, facts)
    caveats = _about_the_log(estimate, facts) + _about_the_support(found)
    asides = _about_the_predictions(found, facts)

    gaps = [*(Gap(code, Estimate.of(x)) for code, x in score.checks.items()), *others]
    weighed = _weighed(gaps, estimate, facts)
    refutations = one_of_each(_about_the_assumptions(score, facts) + weighed.warnings)
    caveats += refutations
    if not needs_no_state(score, facts):
        caveats = with_new(caveats, _about_late_effects(found))
    shown = {f"gap of {id(score)}": np.array([weighed.bias])}
    estimate = replace(estimate, bias=estimate.bias | shown)

    lowest, highest = facts.bounds
    raw = estimate.value if score.exact is None else score.exact
    value = min(max(raw, lowest), highest)
    below, above = estimate.sides(facts.confidence)
    # What the log does not show may hold a termination, which is worth 0.
    may_end = any(estimate.unknown) or facts.tail_steps * facts.tail_share
    floor, ceiling = (min(lowest, 0.0), max(highest, 0.0)) if may_end else facts.bounds
    lower, higher = _other_readings(found, facts)
    low = max(min(estimate.value - below, value, *weighed.held) - lower, floor)
    high = min(max(estimate.value + above, value, *weighed.held) + higher, ceiling)

    figures = {"value": raw, "low": lowest, "high": highest}
    if failure := _failure(raw, (below, above), (low, high), found, facts):
        return Verdict([worded(failure, **figures), *caveats, *asides])
    caveats += _about_a_guess(found, value, (below, above), facts)
    if abs(raw - value) > facts.noise:
        caveats.append(worded("clipped_value", **figures))
    if _is_wide(high - low, found, facts):
        caveats.append(worded("wide_interval", low=facts.own_range[0], high=facts.own_range[1]))
    # A difference from it is of the value as reported, and allows for all that was added here.
    added = max(value - below - low, lower), max(high - value - above, higher)
    estimate = replace(estimate, value=value).widened(*added)
    return Verdict(
        caveats + asides,
        value=value,
        interval=(low, high),
        estimate=estimate,
        is_refuted=bool(refutations),
        is_sound=not caveats,
        bounds=(floor, ceiling),
    )


def one_of_each(caveats: Sequence[Caveat]) -> list[Caveat]:
    """Return the first warning with each code."""
    firsts: dict[str, Caveat] = {}
    for caveat in caveats:
        firsts.setdefault(caveat.code, caveat)
    return list(firsts.values())


def with_new(caveats: Sequence[Caveat], more: Sequence[Caveat]) -> list[Caveat]:
    """Add the warnings whose codes are not there yet."""
    known = {x.code for x in caveats}
    return [*caveats, *(x for x in more if x.code not in known)]


def needs_no_state(score: Score, facts: Facts) -> bool:
    """Tell whether a value rests on logged propensities, and mostly on logged steps."""
    return score.diagnostics.by_propensities and facts.tail_share <= MATTERS


def _other_readings(found: Diagnostics, facts: Facts) -> tuple[float, float]:
    """Return how far below and above a value the other readings of a guessed state may put it."""
    below = above = 0.0
    for shift in found.shifts:
        size = shift.terms.mean
        chance = shift.terms.half_width(facts.confidence)
        below = max(below, chance - size)
        above = max(above, chance + size)
    return below, above


def _about_a_guess(
    found: Diagnostics, value: float, sides: tuple[float, float], facts: Facts
) -> list[Caveat]:
    """Warn of a shift beyond the interval's `sides`, or else of one that decides other values."""
    for shift in found.shifts:
        size = shift.terms.mean
        if abs(size) > sides[size > 0] + facts.noise:
            return [about_a_guess(shift, value)]
    return [about_a_guess(x, value) for x in found.shifts if x.is_deciding][:1]


class _Weighed(NamedTuple):
    """What the gaps come to: `warnings`, a bound on the `bias`, and values to be `held`."""

    warnings: list[Caveat]
    bias: float
    held: list[float]


def _weighed(gaps: Sequence[Gap], estimate: Estimate, facts: Facts) -> _Weighed:
    """The largest gap is bias as far as it is beyond chance.

    One that is sure, and larger than the interval allowed for, is warned of.
    """
    allowed_for = min(estimate.sides(SUSPECT))
    warnings = list[Caveat]()
    held = list[float]()
    bias = 0.0
    for gap in gaps:
        size = max(abs(gap.estimate.value) - facts.noise, 0)
        is_warned = size > max(gap.estimate.allowed(REJECT), allowed_for)
        if is_warned:
            other = estimate.value + gap.estimate.value
            reach = gap.estimate.allowed(facts.confidence)
            low, high = gap.interval or (other - reach, other + reach)
            warnings.append(worded(gap.code, name=repr(gap.name), value=other, low=low, high=high))
        if is_warned and gap.held:
            held += gap.held
        elif not gap.only_warns:
            bias = max(bias, beyond_chance(size, gap.estimate.allowed(SUSPECT)))
    return _Weighed(warnings, bias, held)


def _failure(
    raw: float,
    sides: tuple[float, float],
    interval: tuple[float, float],
    found: Diagnostics,
    facts: Facts,
) -> str | None:
    """Return the code of the reason, if the `raw` estimate gives no answer."""
    if math.isnan(sum(sides)) or not math.isfinite(raw + sum(interval)):
        return "undetermined"
    lowest, highest = facts.bounds
    slack = OVERSHOOT * facts.span(found.state_values) + facts.noise
    if max(lowest - raw, raw - highest) > max(sides) + slack:
        return "impossible_value"
    if facts.is_wild(found.state_values, found.state_values):
        return "diverged"
    return None


def _is_wide(width: float, found: Diagnostics, facts: Facts) -> bool:
    """Set a width against what the rewards allow, and for another policy against the returns."""
    lowest, highest = facts.bounds
    most = MATTERS * (highest - lowest)
    if found.uncovered is not None:
        most = min(most, facts.own_range[1] - facts.own_range[0])
    return width > most + facts.noise and highest > lowest


def _with_what_is_not_shown(estimate: Estimate, found: Diagnostics, facts: Facts) -> Estimate:
    """Widen the estimate for what the log does not show.

    The share that the log does not show may be worth anything in the range of its own values.
    """
    value = estimate.value
    share = max(found.uncovered or 0, found.unfamiliar * (found.unfamiliar > NOTABLE))
    low, high = facts.own_range
    below, above = (share and share * max(x, (high - low) / 2) for x in (value - low, high - value))
    # Where the log never goes on, or nothing ever changes, what follows may be nothing, or double.
    cut_off = max(found.unsupported, facts.tail_share * facts.is_constant)
    if cut_off > UNSUPPORTED:
        tail = np.quantile(np.abs(found.state_values.clip(*facts.bounds)), 1 - NOTABLE)
        below, above = (max(x, cut_off * float(tail)) for x in (below, above))
    # If no episode terminates, terminations may only be rare. They would take from what follows.
    odds = events_unseen(facts.confidence) * facts.tail_steps
    lost = facts.tail_share * value * odds / (1 + odds)
    unseen = max(estimate.unseen[0], lost), max(estimate.unseen[1], -lost)
    return replace(estimate, unseen=unseen, unknown=(below, above))


def _about_the_log(estimate: Estimate, facts: Facts) -> list[Caveat]:
    groups = facts.groups
    caveats = []
    sampled = max(Estimate(0, estimate.units, estimate.errors).sides(facts.confidence))
    few = min(_FEW_DOMINANT_UNITS, NOTABLE * groups)
    if groups < FEW_GROUPS:
        units = f"{'episode' if groups == facts.episodes else 'group'}{'s' * (groups > 1)}"
        where = "segment" if facts.is_segment else "log"
        caveats.append(
            worded("few_episodes", where=where, count=groups, units=units, least=FEW_GROUPS)
        )
    elif sampled > max(estimate.bound, facts.noise) and estimate.dominant_units() < few:
        caveats.append(worded("rare_outcomes"))
    elif groups < events_unseen(0.95) / NOTABLE and max(sampled, estimate.bound) <= facts.noise:
        caveats.append(worded("no_variation", count=facts.episodes))
    if facts.bounds == (0, 0):
        caveats.append(worded("zero_rewards"))
    elif facts.is_constant and facts.tail_share > UNSUPPORTED:
        caveats.append(worded("constant_rewards"))
    return caveats


def _about_the_support(found: Diagnostics) -> list[Caveat]:
    shares = (
        ("unfamiliar_start_states", found.unfamiliar, NOTABLE),
        ("cut_off_early", found.unsupported, max(UNSUPPORTED, found.unfamiliar + 1e-9)),
        ("poor_coverage", found.uncovered or 0, NOTABLE),
    )
    return [worded(code, share=share) for code, share, most in shares if share > most]


def _about_the_assumptions(score: Score, facts: Facts) -> list[Caveat]:
    found = score.diagnostics
    caveats = []
    if score.assumes >= MARKOV:
        caveats += _about_late_effects(found)
    if found.history_gain > NOTABLE and _rests_on_states(found, facts):
        caveats.append(worded("history_would_help", share=found.history_gain))
    if (ratio := found.mean_ratio) is not None:
        cause = ", or the policy takes actions that the logging policy never did" * (ratio < 1)
        caveats.append(
            worded("implausible_propensities", name=facts.propensities, value=ratio, cause=cause)
        )
    return caveats


def _about_late_effects(found: Diagnostics) -> list[Caveat]:
    """Warn of a large one only. An imperfect fit leaves small ones in any large log."""
    if found.late_effect and found.late_effect.share > _LATE_SHARE:
        return [about_a_late_effect(found.late_effect.lag)]
    return []


def _rests_on_states(found: Diagnostics, facts: Facts) -> bool:
    """Tell whether a value rests on state values.

    The logging policy's does so only after cut-offs.
    """
    return found.uncovered is not None or facts.tail_share > NOTABLE


def _about_the_predictions(found: Diagnostics, facts: Facts) -> list[Caveat]:
    caveats = []
    if found.history_gain > NOTABLE and not _rests_on_states(found, facts):
        caveats.append(worded("history_would_help", share=found.history_gain))
    if facts.lacks_step:
        return caveats
    if found.returns_gap > NOTABLE:
        caveats.append(worded("returns_disagree/states"))
    if found.held_out_r2 is not None and not found.held_out_r2 > _POOR_FIT:
        caveats.append(worded("poor_fit", value=found.held_out_r2))
    return caveats
