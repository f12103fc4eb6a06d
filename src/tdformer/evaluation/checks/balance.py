"""The smoothing bias that is left over actions, by calibrating the weights on transitions.

True weights make the logged actions look like the policy's: for any b, Σ w_j b(s_j, a_j) equals
Σ w_j b(s_j, π). Smoothed ones lean toward the logging policy. The least change that restores the
equation, times the TD errors, is the bias (Deville and Särndal, 1992). For discrete actions b is
the policy's chance over the estimated propensity. For continuous ones it is closeness to the
policy's own action, which shows a reward that peaks there.
"""

import torch
from torch import Tensor

from tdformer.evaluation.core.actions import ContinuousActions, Decisions
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.targets import Target


def rebalancing(
    log: Log, target: Target, policy: Decisions, weights: Tensor, errors: Tensor
) -> tuple[Tensor, float]:
    """What to add to the `weights` of the sample's tokens; and a standard error, if that reaches
    beyond the logged actions."""
    sample, sizes = log.sample, weights.abs()
    if not (sizes.any() and sizes.isfinite().all() and errors.isfinite().all()):
        return torch.zeros_like(weights), 0.0
    if not isinstance(log.actions, ContinuousActions):
        chances = policy.mean
        counts = torch.bincount(sample.actions[sample.is_source], minlength=chances.shape[1])
        ratios = chances * (counts.sum() / counts).nan_to_num(posinf=0)
        logged = ratios.gather(1, sample.actions[:, None])
        missing = weights @ ((chances * ratios).sum(1, True) - logged)
        return _least_change(sizes, logged, missing), 0.0

    logged, own = _closeness(log, log.actions, target, policy, sizes)
    change = _least_change(sizes, logged, weights.sum() * own - weights @ logged)
    # This one is an extrapolation, so it counts only as far as the errors bear it out.
    by_unit = torch.bincount(sample.unit.unique(return_inverse=True)[1], change * errors)
    chance = log.tuning.correction_errors * by_unit.norm() / by_unit.sum()
    change *= float((1 - chance.square()).nan_to_num(0).clamp(min=0))
    return change, log.tuning.bias_of_peak * abs(float(change @ errors))


def _closeness(
    log: Log, actions: ContinuousActions, target: Target, policy: Decisions, sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """To a draw of the policy, at some widths: of each logged action, and on average of another."""
    sample, probes = log.sample, in_proportion(sizes, log.tuning.spacing_probes)
    again = policy[probes] if target.columns else target.at(sample.states[probes], len(sample))
    assert policy.draws is not None
    assert again.draws is not None
    drawn = policy.draws[policy.index, 0]
    logged, own = (
        (actions.standardised(these) - actions.standardised(those)).square().sum(1, True)
        for these, those in ((sample.actions, drawn), (again.draws[again.index, 0], drawn[probes]))
    )
    usual = max(float(logged[probes].median()), log.tuning.least_action_gap**2)
    widths = usual * logged.new_tensor(log.tuning.peak_widths)
    return torch.exp(-logged / widths), torch.exp(-own / widths).mean(dim=0)


def _least_change(sizes: Tensor, features: Tensor, missing: Tensor) -> Tensor:
    """In proportion to `sizes`, with a sum of 0, that adds what is `missing` of the features."""
    centred = features - sizes @ features / sizes.sum()
    spread = centred.T @ (sizes[:, None] * centred)
    slopes: Tensor = torch.linalg.pinv(spread, atol=1e-9 * float(sizes.sum())) @ missing
    return sizes * (centred @ slopes)


def in_proportion(sizes: Tensor, count: int) -> Tensor:
    """Indices, evenly spaced along the running sum."""
    return torch.searchsorted(sizes.cumsum(0) / sizes.sum(), (torch.arange(count) + 0.5) / count)
