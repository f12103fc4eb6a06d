"""From one score, and the gaps that should be 0 if it is sound, to an answer and its warnings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from tdformer._messages import Caveat
from tdformer.evaluation.core.tuning import TUNING, Tuning
from tdformer.evaluation.infer.intervals import Estimate
from tdformer.evaluation.infer.wording import about_a_guess, worded
from tdformer.evaluation.scores import Diagnostics, Score, beyond_chance, events_unseen
from tdformer.logs.columns import Floats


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
    tuning: Tuning = TUNING

    def span(self, state_values: Floats) -> float:
        """Return the span of the possible values.

        With gamma = 1 the rewards may set no limit, and the fitted values stand in.
        """
        span = self.bounds[1] - self.bounds[0]
        return span if math.isfinite(span) else 2 * float(np.abs(state_values).max())

    def is_wild(self, state_values: Floats, usual: Floats) -> bool:
        """Tell whether many values are far outside the bounds, or else the `usual` values."""
        span, tuning = self.span(usual), self.tuning
        reach, slack = tuning.wild_reach * span, tuning.wild_slack * span + self.noise
        low, high = np.nan_to_num(self.bounds, neginf=-reach, posinf=reach)
        inside = (state_values >= low - slack) & (state_values <= high + slack)
        return bool(1 - inside.mean() > tuning.notable)


class Gap(NamedTuple):
    """A gap is how far something else says that the answer is too low, with the warning for that.

    One to another estimator has that one's `name`, and the interval to hold if the two disagree.
    One to a cruder estimator `only_warns`, and is no measure of the answer's bias.
    """

    code: str
    estimate: Estimate
    name: str = ""
    held: tuple[float, float] | None = None
    only_warns: bool = False


@dataclass(frozen=True)
class Verdict:
    """A failed one has no value. The `estimate` is what differences from it are made of.

    Attributes:
        is_refuted: something in the log speaks against what the estimator assumes.
        is_sound: any warnings are only about the values of single states.
    """

    caveats: list[Caveat]
    value: float | None = None
    interval: tuple[float, float] | None = None
    estimate: Estimate | None = None
    is_refuted: bool = False
    is_sound: bool = False


def status_of(value: float | None, caveats: list[Caveat]) -> Literal["ok", "doubtful", "failed"]:
    return "failed" if value is None else "doubtful" if caveats else "ok"


def judge(score: Score, facts: Facts, others: Sequence[Gap] = ()) -> Verdict:
    tuning, found, (lowest, highest) = facts.tuning, score.diagnostics, facts.bounds
    gaps = [*(Gap(code, Estimate.of(x)) for code, x in score.checks.items()), *others]
    estimate = _with_what_is_not_shown(Estimate.scored(score), found, facts)
    caveats = _about_the_log(estimate, facts) + _about_the_support(found, tuning)
    doubts = _about_the_assumptions(found, facts)

    # The largest gap is bias as far as it is beyond chance. One that is sure, and larger than the
    # interval allowed for, is warned of.
    matters = min(estimate.sides(tuning.suspect))
    shown, held = 0.0, list[float]()
    for code, gap, name, theirs, only_warns in gaps:
        size = max(abs(gap.value) - facts.noise, 0)
        is_warned = size > max(gap.allowed(tuning.reject), matters)
        if is_warned and code not in (x.code for x in doubts):
            other, reach = estimate.value + gap.value, gap.allowed(facts.confidence)
            low, high = theirs or (other - reach, other + reach)
            doubts.append(worded(code, name=repr(name), value=other, low=low, high=high))
        if is_warned and theirs:
            held += theirs
        elif not only_warns:
            shown = max(shown, beyond_chance(size, gap.allowed(tuning.suspect)))
    estimate = replace(estimate, bias=estimate.bias | {f"gap of {id(score)}": np.array([shown])})

    raw = estimate.value if score.exact is None else score.exact
    value, overshoot = min(max(raw, lowest), highest), max(lowest - raw, raw - highest)
    below, above = estimate.sides(facts.confidence)
    # What the log does not show may hold a termination, which is worth 0.
    may_end = any(estimate.unknown) or facts.tail_steps * facts.tail_share
    floor, ceiling = (min(lowest, 0.0), max(highest, 0.0)) if may_end else facts.bounds
    low = max(min(estimate.value - below, value, *held), floor)
    high = min(max(estimate.value + above, value, *held), ceiling)
    caveats, asides = caveats + doubts, _about_the_predictions(found, facts)
    figures = {"value": raw, "low": lowest, "high": highest}
    slack = tuning.overshoot * facts.span(found.state_values) + facts.noise
    for code, fails in (
        ("undetermined", math.isnan(below + above) or not math.isfinite(raw + low + high)),
        ("impossible_value", overshoot > max(below, above) + slack),
        ("diverged", facts.is_wild(found.state_values, found.state_values)),
    ):
        if fails:
            return Verdict([worded(code, **figures), *caveats, *asides])
    beyond = (x for x in found.shifts if abs(x.size) > (below, above)[x.size > 0] + facts.noise)
    caveats += [about_a_guess(x, value) for x in islice(beyond, 1)]
    if overshoot > facts.noise:
        caveats.append(worded("clipped_value", **figures))
    own = facts.own_range[1] - facts.own_range[0]
    most = min(
        tuning.matters * (highest - lowest), own if found.uncovered is not None else math.inf
    )
    if high - low > most + facts.noise and highest > lowest:
        caveats.append(worded("wide_interval", low=facts.own_range[0], high=facts.own_range[1]))
    # A difference from it is of the value as reported, and allows for all that was added here.
    estimate = replace(estimate, value=value).widened(value - below - low, high - value - above)
    return Verdict(caveats + asides, value, (low, high), estimate, bool(doubts), not caveats)


def _with_what_is_not_shown(estimate: Estimate, found: Diagnostics, facts: Facts) -> Estimate:
    """Widen the estimate for what the log does not show.

    The share that the log does not show may be worth anything in the range of its own values.
    """
    tuning, value = facts.tuning, estimate.value
    share = max(found.uncovered or 0, found.unfamiliar * (found.unfamiliar > tuning.notable))
    low, high = facts.own_range
    below, above = (share and share * max(x, (high - low) / 2) for x in (value - low, high - value))
    # Where the log never goes on, or nothing ever changes, what follows may be nothing, or double.
    cut_off = max(found.unsupported, facts.tail_share * facts.is_constant)
    if cut_off > tuning.unsupported:
        tail = np.quantile(np.abs(found.state_values.clip(*facts.bounds)), 1 - tuning.notable)
        below, above = (max(x, cut_off * float(tail)) for x in (below, above))
    # If no episode terminates, terminations may only be rare. They would take from what follows.
    odds = events_unseen(facts.confidence) * facts.tail_steps
    lost = facts.tail_share * value * odds / (1 + odds)
    unseen = max(estimate.unseen[0], lost), max(estimate.unseen[1], -lost)
    return replace(estimate, unseen=unseen, unknown=(below, above))


def _about_the_log(estimate: Estimate, facts: Facts) -> list[Caveat]:
    groups, tuning, caveats = facts.groups, facts.tuning, []
    sampled = max(Estimate(0, estimate.units, estimate.errors).sides(facts.confidence))
    few = min(tuning.few_dominant_units, tuning.notable * groups)
    if groups < tuning.few_groups:
        units = f"{'episode' if groups == facts.episodes else 'group'}{'s' * (groups > 1)}"
        where = "segment" if facts.is_segment else "log"
        caveats.append(
            worded("few_episodes", where=where, count=groups, units=units, least=tuning.few_groups)
        )
    elif sampled > max(estimate.bound, facts.noise) and estimate.dominant_units() < few:
        caveats.append(worded("rare_outcomes"))
    elif (
        groups < events_unseen(0.95) / tuning.notable
        and max(sampled, estimate.bound) <= facts.noise
    ):
        caveats.append(worded("no_variation", count=facts.episodes))
    if facts.bounds == (0, 0):
        caveats.append(worded("zero_rewards"))
    elif facts.is_constant and facts.tail_share > tuning.unsupported:
        caveats.append(worded("constant_rewards"))
    return caveats


def _about_the_support(found: Diagnostics, tuning: Tuning) -> list[Caveat]:
    shares = (
        ("unfamiliar_start_states", found.unfamiliar, tuning.notable),
        ("cut_off_early", found.unsupported, max(tuning.unsupported, found.unfamiliar + 1e-9)),
        ("poor_coverage", found.uncovered or 0, tuning.notable),
    )
    return [worded(code, share=share) for code, share, most in shares if share > most]


def _about_the_assumptions(found: Diagnostics, facts: Facts) -> list[Caveat]:
    caveats = []
    if found.history_gain > facts.tuning.notable and _rests_on_states(found, facts):
        caveats.append(worded("history_would_help", share=found.history_gain))
    if (ratio := found.mean_ratio) is not None:
        cause = ", or the policy takes actions that the logging policy never did" * (ratio < 1)
        caveats.append(
            worded("implausible_propensities", name=facts.propensities, value=ratio, cause=cause)
        )
    return caveats


def _rests_on_states(found: Diagnostics, facts: Facts) -> bool:
    """Tell whether a value rests on state values.

    The logging policy's does so only after cut-offs.
    """
    return found.uncovered is not None or facts.tail_share > facts.tuning.notable


def _about_the_predictions(found: Diagnostics, facts: Facts) -> list[Caveat]:
    tuning, caveats = facts.tuning, []
    if found.history_gain > tuning.notable and not _rests_on_states(found, facts):
        caveats.append(worded("history_would_help", share=found.history_gain))
    if facts.lacks_step:
        return caveats
    if found.returns_gap > tuning.notable:
        caveats.append(worded("returns_disagree/states"))
    if found.held_out_r2 is not None and not found.held_out_r2 > tuning.poor_fit:
        caveats.append(worded("poor_fit", value=found.held_out_r2))
    return caveats
