"""The estimators that rest on logged propensities, and need no Markov state.

Only so many steps have enough effective episodes. The rest, like all that follows a cut-off, rests
on the critic.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tdformer._messages import Caveat, option
from tdformer.evaluation.checks.support import Support
from tdformer.evaluation.checks.verdict import judge
from tdformer.evaluation.core import intervals
from tdformer.evaluation.core.importance import StepSums, Weighting
from tdformer.evaluation.core.intervals import Interval
from tdformer.evaluation.core.log import Log, Starts
from tdformer.evaluation.estimators.estimate import Estimate
from tdformer.evaluation.features.base import Fit

NAMES = ("importance", "doubly-robust")


class Weighted(NamedTuple):
    """`check` is doubly robust over the steps that have enough effective episodes, if any has."""

    estimates: list[Estimate]
    check: Interval | None
    effective_episodes: float
    fault: Caveat | None


def by_weights(fit: Fit, tds: list[Estimate], log: Log) -> list[Weighted]:
    """For each of the log's `starts`, given TD's estimate. The fit may be to the log's sample."""
    solution = fit.solution
    if not any(solution.can_hold_out):
        solution = replace(solution, can_hold_out=log.can_hold_out)
    weighting = Weighting(log.layout, solution.design, solution.held_out, fit.target)
    sums = log.run("Weighting the episodes", weighting.sums)
    discounts = log.settings.gamma ** torch.arange(sums.steps.shape[1]).double()
    # Weights that average less than 1 have missed episodes, however even they are.
    seen = (sums.weights / sums.of_episodes[:, :1]).clamp(max=1)
    effective = (sums.weights.square() / sums.squares).nan_to_num(0)
    enough = (effective * seen.square() >= log.tuning.least_effective).cummin(dim=1).values
    counted = discounts[:, None] * torch.stack([enough | True, enough | True, enough], dim=2)
    errors = log.run("Weighing the errors", partial(weighting.errors, sums, counted))
    log.forget((fit.target, "steps"))

    found, fault = [], _fault(sums, log)
    for i, (td, starts) in enumerate(zip(tds, log.starts, strict=True)):
        episodes, first_values, tails = sums.of_episodes[i].tolist()
        shares = discounts * sums.steps[i] / (discounts @ sums.steps[i])
        beyond, inverse = float(shares[~enough[i]].sum()), 1 / sums.weights[i]
        means = (sums.terms[i] * inverse[:, None]).nan_to_num(0, 0, 0)[:, [0, 1, 1]]
        values = (counted[i] * means).sum(dim=0) + first_values / episodes * torch.tensor([0, 1, 1])
        # How much one more transition would weigh.
        heft = (counted[i] * shares[:, None] / effective[i, :, None].clamp(min=1)).sum(dim=0)
        unseen = (intervals.unseen(x, sums.surprises, log) for x in heft.tolist())
        gap = float(values[2]) - first_values / episodes
        left = [tails / episodes] * 2 + [1 - (1 - beyond) * (1 - tails / episodes)]
        *own, check = (
            _interval(value, errors.units, errors.sums[:, i, k], more, left[k], gap, td, log)
            for k, (value, more) in enumerate(zip(values.tolist(), unseen, strict=True))
        )
        size = float(1 / (shares / effective[i].clamp(min=1)).sum())
        estimates = [
            _judged(name, interval, beyond, tails / episodes, fault, td, starts, log)
            for name, interval in zip(NAMES, own, strict=True)
        ]
        found.append(Weighted(estimates, check if enough[i, 0] else None, size, fault))
    return found


def _interval(
    value: float,
    units: Tensor,
    errors: Tensor,
    unseen: tuple[float, float],
    left: float,
    gap: float,
    td: Estimate,
    log: Log,
) -> Interval:
    """`left` is the share that rests on the critic, and `gap` what the weights found it off by."""
    assert td.evidence
    critic, confidence = td.evidence.interval, log.settings.confidence
    own = Interval(value, intervals.t_half_width(errors, confidence), units, errors, unseen=unseen)
    if not left:
        return own
    # The critic is likely to be as far off in the steps that the weights do not reach.
    beyond_chance = max(gap**2 - own.half_width**2, 0) ** 0.5
    both = intervals.summed(own, critic, left, confidence)
    bias = beyond_chance * left / max(1 - left, log.tuning.least_reached)
    return replace(both, centre=value, half_width=both.half_width + bias)


def _judged(
    name: str,
    interval: Interval,
    beyond: float,
    tail_share: float,
    fault: Caveat | None,
    td: Estimate,
    starts: Starts,
    log: Log,
) -> Estimate:
    assert td.evidence
    theirs = td.evidence.support
    support = Support(theirs.unsupported, 0.0, max(beyond, tail_share * theirs.uncovered))
    evidence = replace(td.evidence, value=interval.centre, interval=interval, support=support)
    # What rests on a Markov state is no reason to doubt this value.
    values = evidence.state_values.nan_to_num(0).clamp(*log.bounds)
    verdict = judge(
        replace(evidence, state_values=values, history_gain=0.0, own_episodes=None), log, starts
    )
    verdict = replace(verdict, caveats=[*verdict.caveats, *filter(None, [fault])])
    found = replace(td, verdict=verdict, evidence=evidence, estimator=name)
    return replace(found, coverage=1 - support.uncovered)


def _fault(sums: StepSums, log: Log) -> Caveat | None:
    """Whatever the policy, the ratios of true propensities average 1 if the log covers it."""
    (count, total, squares), tuning = sums.ratios[0].tolist(), log.tuning
    mean = total / max(count, 1)
    chance = tuning.ratio_errors * math.sqrt(max(squares / max(count, 1) - mean**2, 0) / count)
    if abs(mean - 1) <= max(chance, tuning.ratio_slack):
        return None
    cause = ", or the policy takes actions that the logging policy never did" * (mean < 1)
    message = (
        f"The weights from the propensities in {log.propensities} average {mean:.3g}, where they "
        f"should average 1. So the column is not the chance of the action that was logged{cause}. "
        f"Check it, or name another with {option('propensity')}."
    )
    return Caveat("implausible_propensities", message)
