"""Everything that makes an estimate doubtful or void, and how the user is told."""

import math
from dataclasses import dataclass

from torch import Tensor

from tdformer._messages import Caveat, option
from tdformer.evaluation.checks.support import Support
from tdformer.evaluation.core.intervals import Interval, events_unseen
from tdformer.evaluation.core.log import Log, Starts
from tdformer.evaluation.core.survey import Totals, steps_worth
from tdformer.evaluation.core.tuning import Tuning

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
        tail_share: the mean discount at which episodes were cut off.
        history_gain: the share of the variance of returns that the step before would explain.
        returns_spread: the standard deviation of the returns from logged states.
        own_episodes: an interval from where the log follows another policy.
    """

    value: float
    interval: Interval
    state_values: Tensor
    support: Support
    tail_share: float = 0.0
    history_gain: float = 0.0
    held_out_r2: float | None = None
    returns_spread: float = 0.0
    own_episodes: tuple[float, float] | None = None

    def span(self, lowest: float, highest: float) -> float:
        """With gamma = 1 the rewards may set no limit, and the fitted values stand in."""
        if math.isfinite(highest - lowest):
            return highest - lowest
        return 2 * float(self.state_values.abs().max())


@dataclass(frozen=True)
class Verdict:
    caveats: list[Caveat]
    value: float | None = None
    interval: tuple[float, float] | None = None
    widening: float = 0.0  # of each half of the interval, for what the log does not show

    def holding(self, values: tuple[float, float], caveat: Caveat) -> "Verdict":
        """With a doubt, and an interval that reaches from the lower of them to the higher."""
        assert self.interval
        (low, high), (least, most) = self.interval, values
        widening = self.widening + max(low - least, most - high, 0)
        interval = min(low, least), max(high, most)
        return Verdict([*self.caveats, caveat], self.value, interval, widening)


def judge(evidence: Evidence, log: Log, starts: Starts) -> Verdict:
    tuning, support, interval = log.tuning, evidence.support, evidence.interval
    unchanging = not log.totals.terminates and log.totals.ongoing.low == log.totals.ongoing.high
    # If nothing ever changed, all that comes after the cut-offs is unknown.
    tail = evidence.tail_share if unchanging and evidence.tail_share > tuning.unsupported else 0.0
    caveats = _about_the_log(interval, tail, log, starts) + _about_the_fit(evidence, tuning)
    unsupported = support.unsupported * (support.unsupported > tuning.unsupported)
    unfamiliar = support.unfamiliar * (support.unfamiliar > tuning.unfamiliar)
    lowest, highest = log.bounds
    floor, ceiling, ended = lowest, highest, _lost_to_terminations(evidence, log)
    if (unknown := max(tail, unsupported, unfamiliar, support.uncovered)) or ended:
        # What the log does not show may hold a termination, which is worth 0.
        floor, ceiling = min(lowest, 0.0), max(highest, 0.0)
    widening = unknown and unknown * evidence.span(floor, ceiling)
    towards_zero = max(ended, 0), max(-ended, 0)
    below, above = (
        math.hypot(*x) + widening for x in zip(interval.sides, towards_zero, strict=True)
    )
    half_width = max(below, above)

    overshoot = max(lowest - evidence.value, evidence.value - highest)
    value = min(max(evidence.value, lowest), highest)
    low = max(min(interval.centre - below, value), floor)
    high = min(max(interval.centre + above, value), ceiling)
    allowed = f"the range that the logged rewards allow, {lowest:.4g} to {highest:.4g}"
    remedy = f"Log more and longer episodes, lower gamma, or give {option('horizon')}."
    if math.isnan(half_width) or not all(map(math.isfinite, (evidence.value, low, high))):
        message = f"The log does not determine a finite value and interval. {remedy}"
        return Verdict([Caveat("undetermined", message), *caveats])
    if overshoot > half_width + tolerated_overshoot(evidence, log):
        message = f"The estimate, {evidence.value:.4g}, is far outside {allowed}. {remedy}"
        return Verdict([Caveat("impossible_value", message), *caveats])
    if diverged(evidence.state_values, evidence, log):
        message = f"The values of many logged states are far outside {allowed}. {remedy}"
        return Verdict([Caveat("diverged", message), *caveats])
    if overshoot > log.noise:
        message = f"The estimate, {evidence.value:.6g}, was moved into {allowed}. {remedy}"
        caveats.append(Caveat("clipped_value", message))
    if high - low > tuning.wide_interval * (highest - lowest) + log.noise and highest > lowest:
        message = (
            f"The interval spans most of {allowed}, so the log says little of this value. Log more "
            "episodes, of this policy or one like it."
        )
        caveats.append(Caveat("wide_interval", message))
    verdict = Verdict(caveats, value, (low, high), widening)
    if (own := evidence.own_episodes) and (own[1] < low or high < own[0]):
        own = max(own[0], lowest), min(own[1], highest)
        message = (
            f"The logged episodes that follow this policy put its value at {own[0]:.4g} to "
            f"{own[1]:.4g}, and the interval was widened to hold that. Evaluate those episodes "
            f"alone, or check whether the state misses something ({option('history')})."
        )
        return verdict.holding(own, Caveat("own_episodes_disagree", message))
    return verdict


def _lost_to_terminations(evidence: Evidence, log: Log) -> float:
    """If none is in the log, they may only be rare. That takes from what follows the cut-offs."""
    if log.totals.terminates:
        return 0.0
    hazard = events_unseen(log.settings.confidence) / log.totals.transitions
    odds = hazard * log.discount * steps_worth(log.discount, log.settings.stages)
    return evidence.tail_share * evidence.value * odds / (1 + odds)


def tolerated_overshoot(evidence: Evidence, log: Log) -> float:
    return log.tuning.overshoot * evidence.span(*log.bounds) + log.noise


def diverged(state_values: Tensor, evidence: Evidence, log: Log) -> bool:
    # Where the rewards set no limit on one side, the fitted values do.
    (lowest, highest), span, tuning = log.bounds, evidence.span(*log.bounds), log.tuning
    slack, reach = tuning.wild_slack * span + log.noise, tuning.wild_reach * span
    low, high = -reach if math.isinf(lowest) else lowest, reach if math.isinf(highest) else highest
    inside = (state_values >= low - slack) & (state_values <= high + slack)
    return float(inside.double().mean()) < tuning.tame_share


def repeated_episodes(earlier: Totals, new: Totals, tuning: Tuning) -> list[Caveat]:
    """Short episodes of discrete states recur by chance, and then only a whole log can tell."""
    smaller, larger = sorted((earlier, new), key=lambda totals: totals.stretches)
    same = earlier.rows == new.rows > tuning.unique_rows
    shared = smaller.contents.share_also_in(larger.contents)
    distinct = len(larger.contents) >= tuning.mostly_distinct * larger.stretches
    if not ((distinct and shared > tuning.repeated) or (same and shared == 1)):
        return []
    message = (
        "Some of the added episodes seem to have been in the result already. They count twice, "
        "which makes the interval too narrow. Update the earlier result with new episodes only."
    )
    return [Caveat("repeated_episodes", message)]


def _about_the_log(interval: Interval, tail: float, log: Log, starts: Starts) -> list[Caveat]:
    groups, episodes = len(starts.totals.groups), starts.totals.episodes
    tuning, caveats = log.tuning, []
    if groups < tuning.few_groups:
        unit = "episode" if groups == episodes else "group"
        message = (
            f"The {'log' if starts.segment is None else 'segment'} has only {groups} independent "
            f"{unit}{'s' * (groups > 1)}, so the interval is rough and may be too narrow. Log at "
            f"least {tuning.few_groups}."
        )
        caveats.append(Caveat("few_episodes", message))
    elif interval.dominant_units < min(tuning.few_dominant_units, tuning.dominant_share * groups):
        message = (
            "One or two unusual episodes cause most of the uncertainty, so the interval may be "
            "too narrow. Check them for errors, or log more episodes."
        )
        caveats.append(Caveat("rare_outcomes", message))
    elif groups < tuning.enough_to_rule_out and interval.half_width <= log.noise:
        message = (
            f"All {episodes} episodes give the same value. Unless the task is deterministic, "
            "that does not rule out rarer outcomes, and the interval is too narrow. Log more."
        )
        caveats.append(Caveat("no_variation", message))
    if not log.totals.largest_reward:
        message = f"Every reward is 0, and so is every value. Check {option('reward')}."
        caveats.append(Caveat("zero_rewards", message))
    elif tail:
        message = (
            "Every reward is the same and no episode terminates, so the value only says what "
            "would be earned if that never changed, and the interval was widened for that. "
            "Log episodes until they end."
        )
        caveats.append(Caveat("constant_rewards", message))
    return caveats


def _about_the_fit(evidence: Evidence, tuning: Tuning) -> list[Caveat]:
    caveats, support, interval = [], evidence.support, evidence.interval
    if support.unfamiliar > tuning.unfamiliar:
        message = (
            f"{support.unfamiliar:.0%} of the start states are unlike any in the log, and "
            "the interval was widened for that. Check their units, or log episodes from there."
        )
        caveats.append(Caveat("unfamiliar_start_states", message))
    if support.unsupported > max(tuning.unsupported, support.unfamiliar + 1e-9):
        message = (
            "Episodes are cut off too early to determine the value: about "
            f"{support.unsupported:.0%} of it rests on states that the log never goes on "
            "from, and the interval was widened for that. Log longer episodes, lower gamma, give "
            f"{option('horizon')}, or leave a column that only counts time out of the state."
        )
        caveats.append(Caveat("cut_off_early", message))
    if support.uncovered > tuning.uncovered:
        message = (
            f"About {support.uncovered:.0%} of the value rests on actions or states that "
            "the log does not cover, and the interval was widened for that. Log episodes closer to "
            "this policy, or keep it to the logged actions."
        )
        caveats.append(Caveat("poor_coverage", message))
    if evidence.history_gain > tuning.history_gain:
        message = (
            f"The step before explains a further {evidence.history_gain:.0%} of the variance of "
            "returns, so the state seems to miss something. Add the missing column, or raise "
            f"{option('history')}."
        )
        caveats.append(Caveat("history_would_help", message))
    if interval.delayed_effects:
        message = (
            "Actions have later effects that the next state does not show, or that the fit misses, "
            "so this policy's value may be biased. Add what is missing to the state, such as a "
            f"velocity or the last action, or raise {option('history')}."
        )
        caveats.append(Caveat("delayed_effects", message))
    if interval.disagrees and interval.td_bias > tuning.notable_bias * evidence.returns_spread:
        message = (
            "The state values disagree with the logged returns by more than chance allows, so "
            "they may be biased. The value from the log's own start states rests on the returns "
            "and is not affected. Check whether the state misses something that matters, or the "
            "policy changed within the log."
        )
        caveats.append(Caveat("returns_disagree", message))
    if evidence.held_out_r2 is not None and not evidence.held_out_r2 > tuning.poor_fit:
        message = (
            f"On held-out episodes the state values predict returns worse than a constant does "
            f"(R² = {evidence.held_out_r2:.2g}), so do not rely on predictions. Log more episodes, "
            f"or check {option('state')}."
        )
        caveats.append(Caveat("poor_fit", message))
    return caveats
