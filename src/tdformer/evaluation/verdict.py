"""Everything that makes an estimate doubtful or void, and how the user is told."""

import math
from dataclasses import dataclass

from torch import Tensor

from tdformer._messages import Caveat, option
from tdformer.evaluation.census import Census
from tdformer.evaluation.interval import Margin

_FEW_GROUPS = 10
_ENOUGH_TO_RULE_OUT = 60  # an outcome with a chance of 5% then shows in 95% of logs
_UNSUPPORTED = 0.02
_UNFAMILIAR = 0.05
_UNCOVERED = 0.05
_HISTORY_GAIN = 0.05
# With many episodes or like starts, any bias is beyond chance. It matters from this share of the
# returns' spread.
_NOTABLE_BIAS = 0.05
_POOR_FIT = -0.25
_FEW_DOMINANT_UNITS = 2.5

NO_TERMINATIONS = Caveat(
    "no_terminations",
    "No episode in the log terminates, so with gamma = 1 the return has no end. Give a gamma "
    f"below 1, or a number of steps with {option('horizon')}.",
)


@dataclass(frozen=True)
class Evidence:
    """What is known about an estimate.

    Attributes:
        value: before any clipping.
        state_values: the fitted values of logged states, before any clipping.
        bounds: what the logged rewards allow.
        noise: the size of rounding errors.
        tail_share: the mean discount at which episodes were cut off.
        unsupported_share: of the value, resting on states that the log never leaves from.
        unfamiliar_share: of the user's start states, unlike any in the log.
        history_gain: the share of the variance of returns that the step before would explain.
        uncovered_share: of another policy's future, that the log does not cover.
        delayed_effects: its actions go with later TD errors.
        returns_spread: the standard deviation of the returns from logged states.
    """

    value: float
    margin: Margin
    state_values: Tensor
    bounds: tuple[float, float]
    noise: float
    held_out_r2: float | None
    tail_share: float
    unsupported_share: float
    unfamiliar_share: float
    history_gain: float
    uncovered_share: float = 0.0
    delayed_effects: bool = False
    returns_spread: float = 0.0


@dataclass(frozen=True)
class Verdict:
    caveats: list[Caveat]
    value: float | None = None
    interval: tuple[float, float] | None = None
    widening: float = 0.0  # of each half of the interval, for what the log does not show


def judge(log: Census, evidence: Evidence) -> Verdict:
    caveats = _about_the_log(log, evidence) + _about_the_fit(evidence)
    margin, (lowest, highest) = evidence.margin, evidence.bounds
    half_width, floor, ceiling = margin.half_width, lowest, highest
    if unknown := _unknown_share(log, evidence):
        # What the log does not show may hold a termination, which is worth 0.
        floor, ceiling = min(lowest, 0.0), max(highest, 0.0)
        half_width += unknown * _span(floor, ceiling, evidence)

    overshoot = max(lowest - evidence.value, evidence.value - highest)
    value = min(max(evidence.value, lowest), highest)
    low = max(min(margin.centre - half_width, value), floor)
    high = min(max(margin.centre + half_width, value), ceiling)
    allowed = f"the range that the logged rewards allow, {lowest:.4g} to {highest:.4g}"
    remedy = f"Log more and longer episodes, lower gamma, or give {option('horizon')}."
    if math.isnan(half_width) or not all(map(math.isfinite, (evidence.value, low, high))):
        message = f"The log does not determine a finite value and interval. {remedy}"
        return Verdict([Caveat("undetermined", message), *caveats])
    if overshoot > half_width + 0.01 * value_span(evidence) + evidence.noise:
        message = f"The estimate, {evidence.value:.4g}, is far outside {allowed}. {remedy}"
        return Verdict([Caveat("impossible_value", message), *caveats])
    if diverged(evidence.state_values, evidence):
        message = f"The values of many logged states are far outside {allowed}. {remedy}"
        return Verdict([Caveat("diverged", message), *caveats])
    if overshoot > evidence.noise:
        message = f"The estimate, {evidence.value:.6g}, was moved into {allowed}. {remedy}"
        caveats.append(Caveat("clipped_value", message))
    return Verdict(caveats, value, (low, high), half_width - margin.half_width)


def _never_changes(log: Census) -> bool:
    return not log.final and log.ongoing[0] == log.ongoing[1]


def _unknown_share(log: Census, evidence: Evidence) -> float:
    return max(
        evidence.tail_share * (evidence.tail_share > _UNSUPPORTED and _never_changes(log)),
        evidence.unsupported_share * (evidence.unsupported_share > _UNSUPPORTED),
        evidence.unfamiliar_share * (evidence.unfamiliar_share > _UNFAMILIAR),
        evidence.uncovered_share,
    )


def _span(lowest: float, highest: float, evidence: Evidence) -> float:
    """With gamma = 1 the rewards may set no limit, and the fitted values stand in."""
    if math.isfinite(highest - lowest):
        return highest - lowest
    return 2 * float(evidence.state_values.abs().max())


def value_span(evidence: Evidence) -> float:
    return _span(*evidence.bounds, evidence)


def diverged(state_values: Tensor, evidence: Evidence) -> bool:
    # Where the rewards set no limit on one side, the fitted values do.
    lowest, highest = evidence.bounds
    slack, reach = 0.5 * value_span(evidence) + evidence.noise, 10 * value_span(evidence)
    low, high = (
        (-reach if math.isinf(lowest) else lowest),
        (reach if math.isinf(highest) else highest),
    )
    inside = (state_values >= low - slack) & (state_values <= high + slack)
    return float(inside.double().mean()) < 0.95


def _about_the_log(log: Census, evidence: Evidence) -> list[Caveat]:
    caveats, groups = [], log.groups
    if groups < _FEW_GROUPS:
        unit = "episode" if groups == log.episodes else "group"
        message = (
            f"The {'segment' if log.is_segment else 'log'} has only {groups} independent "
            f"{unit}{'s' * (groups > 1)}, so the interval is rough and may be too narrow. Log at "
            f"least {_FEW_GROUPS}."
        )
        caveats.append(Caveat("few_episodes", message))
    elif evidence.margin.dominant_units < min(_FEW_DOMINANT_UNITS, groups / 20):
        message = (
            "One or two unusual episodes cause most of the uncertainty, so the interval may be "
            "too narrow. Check them for errors, or log more episodes."
        )
        caveats.append(Caveat("rare_outcomes", message))
    elif groups < _ENOUGH_TO_RULE_OUT and evidence.margin.half_width <= evidence.noise:
        message = (
            f"All {log.episodes} episodes give the same value. Unless the task is deterministic, "
            "that does not rule out rarer outcomes, and the interval is too narrow. Log more."
        )
        caveats.append(Caveat("no_variation", message))
    if not log.largest_reward:
        message = f"Every reward is 0, and so is every value. Check {option('reward')}."
        caveats.append(Caveat("zero_rewards", message))
    elif _never_changes(log) and evidence.tail_share > _UNSUPPORTED:
        message = (
            "Every reward is the same and no episode terminates, so the value only says what "
            "would be earned if that never changed, and the interval was widened for that. "
            "Log episodes until they end."
        )
        caveats.append(Caveat("constant_rewards", message))
    return caveats


def _about_the_fit(evidence: Evidence) -> list[Caveat]:
    caveats = []
    if evidence.unfamiliar_share > _UNFAMILIAR:
        message = (
            f"{evidence.unfamiliar_share:.0%} of the start states are unlike any in the log, and "
            "the interval was widened for that. Check their units, or log episodes from there."
        )
        caveats.append(Caveat("unfamiliar_start_states", message))
    if evidence.unsupported_share > max(_UNSUPPORTED, evidence.unfamiliar_share + 1e-9):
        message = (
            "Episodes are cut off too early to determine the value: about "
            f"{evidence.unsupported_share:.0%} of it rests on states that the log never goes on "
            "from, and the interval was widened for that. Log longer episodes, lower gamma, give "
            f"{option('horizon')}, or leave a column that only counts time out of the state."
        )
        caveats.append(Caveat("cut_off_early", message))
    if evidence.uncovered_share > _UNCOVERED:
        message = (
            f"About {evidence.uncovered_share:.0%} of the value rests on actions or states that "
            "the log does not cover, and the interval was widened for that. Log episodes closer to "
            "this policy, or keep it to the logged actions."
        )
        caveats.append(Caveat("poor_coverage", message))
    if evidence.history_gain > _HISTORY_GAIN:
        message = (
            f"The step before explains a further {evidence.history_gain:.0%} of the variance of "
            "returns, so the state seems to miss something. Add the missing column, or raise "
            f"{option('history')}."
        )
        caveats.append(Caveat("history_would_help", message))
    if evidence.delayed_effects:
        message = (
            "Actions have later effects that the next state does not show, or that the fit misses, "
            "so this policy's value may be biased. Add what is missing to the state, such as a "
            f"velocity or the last action, or raise {option('history')}."
        )
        caveats.append(Caveat("delayed_effects", message))
    margin = evidence.margin
    if margin.disagrees and margin.td_bias > _NOTABLE_BIAS * evidence.returns_spread:
        message = (
            "The state values disagree with the logged returns by more than chance allows, so "
            "they may be biased. The value from the log's own start states rests on the returns "
            "and is not affected. Check whether the state misses something that matters, or the "
            "policy changed within the log."
        )
        caveats.append(Caveat("returns_disagree", message))
    if evidence.held_out_r2 is not None and not evidence.held_out_r2 > _POOR_FIT:
        message = (
            f"On held-out episodes the state values predict returns worse than a constant does "
            f"(R² = {evidence.held_out_r2:.2g}), so do not rely on predictions. Log more episodes, "
            f"or check {option('state')}."
        )
        caveats.append(Caveat("poor_fit", message))
    return caveats
