"""The smoothing bias that is left over actions, by calibrating the weights on transitions.

True weights make the logged actions look like the policy's: for any b, Σ w_j b(s_j, a_j) equals
Σ w_j b(s_j, π). Smoothed ones lean toward the logging policy. The least change that restores the
equation, times the TD errors, is the bias (Deville and Särndal, 1992). For discrete actions b is
the policy's chance over the estimated propensity. For continuous ones it is closeness to the
policy's own action, which shows a reward that peaks there.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tdformer.evaluation.core.actions import ContinuousActions, Decisions
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.targets import Target

# From tokens of the log's sample and other actions, to how much more the logged actions earned.
Gains = Callable[[Tensor, Tensor], Tensor]


class Balance(NamedTuple):
    """`change` is to be added to the weights. The others are for continuous actions.

    Attributes:
        error: a standard error for the correction, which reaches beyond the logged actions.
        peak: how far below and above the value may still be.
    """

    change: Tensor
    error: float = 0.0
    peak: tuple[float, float] = (0.0, 0.0)


def balance(
    log: Log, target: Target, policy: Decisions, weights: Tensor, errors: Tensor, gains: Gains
) -> Balance:
    """For `weights` and TD `errors` of the tokens of the log's sample."""
    sample, tuning, sizes = log.sample, log.tuning, weights.abs()
    if not (sizes.any() and sizes.isfinite().all() and errors.isfinite().all()):
        return Balance(torch.zeros_like(weights))
    if not isinstance(log.actions, ContinuousActions):
        chances = policy.mean
        counts = torch.bincount(sample.actions[sample.is_source], minlength=chances.shape[1])
        ratios = chances * (counts.sum() / counts).nan_to_num(posinf=0)
        logged = ratios.gather(1, sample.actions[:, None])
        missing = weights @ ((chances * ratios).sum(1, True) - logged)
        return Balance(_least_change(sizes, logged, missing))

    drawn, logged, own = _distances(log, log.actions, target, policy, sizes)
    usual = logged[in_proportion(sizes, len(own))].median().clamp(min=tuning.least_action_gap)
    widths = usual.square() * logged.new_tensor(tuning.peak_widths)
    near, wanted = (torch.exp(-x[:, None].square() / widths) for x in (logged, own))
    change = _least_change(sizes, near, weights.sum() * wanted.mean(dim=0) - weights @ near)
    # This one is an extrapolation, so it counts only as far as the errors bear it out.
    change *= _beyond_chance(change * errors, slice(None), log)
    rise = _rise(log, logged, own, lambda tokens: gains(tokens, drawn[tokens]))
    rise *= float(weights.sum())
    error = tuning.bias_of_peak * abs(float(change @ errors))
    return Balance(change, error, (max(-rise, 0.0), max(rise, 0.0)))


def _rise(log: Log, logged: Tensor, own: Tensor, gains: Callable[[Tensor], Tensor]) -> float:
    """What a step may gain, if the outcome comes to a point at the policy's action.

    A smooth fit rounds such a point off, and too few logged actions are near enough to show it. So
    the slope toward it is carried on over that last stretch.
    """
    sources, tuning = log.sample.sources, log.tuning
    order = sources[logged[sources].argsort()]
    stretch = (logged[order[int(len(order) ** 0.5) - 1]] - own).clamp(min=0).mean()
    if not (len(near := order[: int(tuning.near_actions * len(order))]) and stretch):
        return 0.0
    earned = gains(near)
    terms = _least_change(torch.ones_like(earned), logged[near, None], -earned.new_ones(1))
    slope = float(terms @ earned) * _beyond_chance(terms * (earned - earned.mean()), near, log)
    return tuning.peak_stretch * slope * float(stretch)


def _distances(
    log: Log, actions: ContinuousActions, target: Target, policy: Decisions, sizes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A draw of the policy at each token; how far the logged action is; and some further draws."""
    sample, probes = log.sample, in_proportion(sizes, log.tuning.spacing_probes)
    again = policy[probes] if target.columns else target.at(sample.states[probes], len(sample))
    assert policy.draws is not None
    assert again.draws is not None
    drawn = policy.draws[policy.index, 0]
    logged, own = (
        (actions.standardised(these) - actions.standardised(those)).norm(dim=1)
        for these, those in ((sample.actions, drawn), (again.draws[again.index, 0], drawn[probes]))
    )
    return drawn, logged, own


def _beyond_chance(terms: Tensor, tokens: Tensor | slice, log: Log) -> float:
    """The share of their sum that counts, from 0 to 1."""
    by_unit = torch.bincount(log.sample.unit[tokens].unique(return_inverse=True)[1], terms)
    chance = log.tuning.correction_errors * by_unit.norm() / by_unit.sum()
    return float((1 - chance.square()).nan_to_num(0).clamp(min=0))


def _least_change(sizes: Tensor, features: Tensor, missing: Tensor) -> Tensor:
    """In proportion to `sizes`, with a sum of 0, that adds what is `missing` of the features."""
    centred = features - sizes @ features / sizes.sum()
    spread = centred.T @ (sizes[:, None] * centred)
    slopes: Tensor = torch.linalg.pinv(spread, atol=1e-9 * float(sizes.sum())) @ missing
    return sizes * (centred @ slopes)


def in_proportion(sizes: Tensor, count: int) -> Tensor:
    """Indices, evenly spaced along the running sum."""
    return torch.searchsorted(sizes.cumsum(0) / sizes.sum(), (torch.arange(count) + 0.5) / count)
