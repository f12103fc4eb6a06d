"""The estimators that rest on logged propensities, and need no Markov state.

Only so many steps have enough effective episodes, and the rest count as not covered. What follows a
cut-off rests on the critic.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tdformer._messages import Caveat, option
from tdformer.evaluation.checks.support import Support
from tdformer.evaluation.checks.verdict import Evidence, judge
from tdformer.evaluation.core import intervals
from tdformer.evaluation.core.importance import StepSums, Weighting
from tdformer.evaluation.core.intervals import Interval
from tdformer.evaluation.core.log import Log, Starts
from tdformer.evaluation.core.survey import steps_worth
from tdformer.evaluation.estimators.estimate import Estimate
from tdformer.evaluation.features.base import Fit

NAMES = ("importance", "doubly-robust")


class Weighted(NamedTuple):
    """`check` is what to test another estimator against, where these two may be too rough."""

    estimates: list[Estimate]
    check: Interval | None
    effective_episodes: float
    fault: Caveat | None


def by_weights(fit: Fit, tds: list[Estimate], log: Log) -> list[Weighted]:
    """For each of the log's `starts`, given TD's estimate. The fit may be to the log's sample."""
    solution = fit.solution
    if not any(solution.can_hold_out):
        solution = replace(solution, can_hold_out=log.can_hold_out)
    weighting = Weighting(log.layout, solution.design, solution.held_out, fit.target, log.discount)
    sums = log.run("Weighting the episodes", weighting.sums)
    reaches = [_Reach.of(sums, i, log) for i in range(len(tds))]
    counted = torch.stack([reach.counted for reach in reaches])
    errors = log.run("Weighing the errors", partial(weighting.errors, sums, counted))
    log.forget((fit.target, "steps"))

    found, fault = [], _fault(sums, log)
    for i, (td, reach, starts) in enumerate(zip(tds, reaches, log.starts, strict=True)):
        base = float(sums.of_episodes[i, 1] / sums.of_episodes[i, 0])
        means = (sums.terms[i] / sums.weights[i, :, None]).nan_to_num(0, 0, 0)[:, [0, 1, 1]]
        plain, robust, gap = (reach.counted * means).sum(dim=0).tolist()
        # One more episode would weigh 1 / effective at a step.
        weights = (reach.shares / reach.effective) @ reach.counted
        unseen = [intervals.unseen(weight, sums.surprises, log) for weight in weights.tolist()]
        own, estimates = errors.sums[:, i], []
        for k, value in enumerate((plain, base + robust)):
            interval = _sampled(value, errors.units, own[:, k], unseen[k], log)
            interval = _with_tails(interval, reach.tail_share, gap, td, log)
            estimates.append(_judged(NAMES[k], interval, reach, fault, td, starts, log))

        # Beyond the reach of whole paths, single steps from every state test the critic.
        _, total, squares, weighted = sums.ratios[i].tolist()
        check, left = None, 1 - (1 - reach.beyond) * (1 - reach.tail_share)
        if total**2 > log.tuning.least_effective * squares:
            value, rest = base + gap + left * reach.steps * weighted / total, left * reach.steps
            check = _sampled(value, errors.units, own[:, 2] + rest * own[:, 3], unseen[2], log)
            check = intervals.widened(check, left and left * td.reach)
        found.append(Weighted(estimates, check, reach.size, fault))
    return found


@dataclass(frozen=True)
class _Reach:
    """How far the weights carry, from some starts.

    Attributes:
        counted: (steps, 3), γᵗ for each estimate. The last stops where too few episodes count.
        shares: each step's part in the logged episodes' discounted length.
        effective: the number of episodes that count at each step (Kish's), at least 1.
        beyond: the share of the steps that have too few.
        steps: the discounted length of an episode, were it not cut off.
    """

    counted: Tensor
    shares: Tensor
    effective: Tensor
    beyond: float
    tail_share: float
    steps: float

    @classmethod
    def of(cls, sums: StepSums, i: int, log: Log) -> "_Reach":
        episodes, _, tails = sums.of_episodes[i].tolist()
        discounts = log.discount ** torch.arange(sums.steps.shape[1]).double()
        effective = (sums.weights[i].square() / sums.squares[i]).nan_to_num(0).clamp(min=1)
        # Weights that average less than 1 have missed episodes, however even they are.
        seen = (sums.weights[i] / episodes).clamp(max=1)
        enough = (effective * seen.square() >= log.tuning.least_effective).cummin(dim=0).values
        counted = torch.stack([discounts, discounts, discounts * enough], dim=1)
        length = float(discounts @ sums.steps[i])
        shares = (discounts * sums.steps[i] / length).nan_to_num(0)
        steps = min(
            length / max(episodes - tails, 1), steps_worth(log.discount, log.settings.stages)
        )
        return cls(
            counted, shares, effective, float(shares[~enough].sum()), tails / episodes, steps
        )

    @property
    def size(self) -> float:
        return float(1 / (self.shares / self.effective).sum())


def _sampled(
    value: float, units: Tensor, errors: Tensor, unseen: tuple[float, float], log: Log
) -> Interval:
    half_width = intervals.t_half_width(errors, log.settings.confidence)
    return Interval(value, half_width, units, errors, unseen=unseen)


def _with_tails(own: Interval, share: float, gap: float, td: Estimate, log: Log) -> Interval:
    """After a cut-off the critic is likely to be as far off as the weights found it before."""
    assert td.evidence
    if not share:
        return own
    both = intervals.summed(own, td.evidence.interval, share, log.settings.confidence)
    beyond_chance = max(gap**2 - own.half_width**2, 0) ** 0.5
    bias = beyond_chance * share / max(1 - share, log.tuning.least_reached)
    return replace(both, centre=own.centre, half_width=both.half_width + bias)


def _judged(
    name: str,
    interval: Interval,
    reach: _Reach,
    fault: Caveat | None,
    td: Estimate,
    starts: Starts,
    log: Log,
) -> Estimate:
    """What rests on a Markov state is no reason to doubt this value, except after cut-offs."""
    assert td.evidence
    theirs, values = td.evidence.support, td.evidence.state_values.nan_to_num(0).clamp(*log.bounds)
    support = Support(
        theirs.unsupported, 0.0, max(reach.beyond, reach.tail_share * theirs.uncovered)
    )
    gain = td.evidence.history_gain * reach.tail_share
    evidence = Evidence(interval.centre, interval, values, support, reach.tail_share, gain)
    verdict = judge(evidence, log, starts)
    verdict = replace(verdict, caveats=[*verdict.caveats, *filter(None, [fault])])
    found = replace(td, verdict=verdict, evidence=evidence, estimator=name)
    return replace(found, coverage=1 - support.uncovered)


def _fault(sums: StepSums, log: Log) -> Caveat | None:
    """Whatever the policy, the ratios of true propensities average 1 if the log covers it."""
    (count, total, squares, _), tuning = sums.ratios[0].tolist(), log.tuning
    mean = total / max(count, 1)
    chance = tuning.ratio_errors * math.sqrt(
        max(squares / max(count, 1) - mean**2, 0) / max(count, 1)
    )
    if abs(mean - 1) <= max(chance, tuning.ratio_slack):
        return None
    cause = ", or the policy takes actions that the logging policy never did" * (mean < 1)
    message = (
        f"The weights from the propensities in {log.propensities} average {mean:.3g}, where they "
        f"should average 1. So the column is not the chance of the action that was logged{cause}. "
        f"Check it, or name another with {option('propensity')}."
    )
    return Caveat("implausible_propensities", message)
