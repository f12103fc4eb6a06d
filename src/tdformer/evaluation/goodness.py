"""A measure of fit that needs no ground truth."""

import torch
from torch import Tensor

from tdformer.evaluation.cross_fit import Fitted
from tdformer.td.scan import discounted_returns


def held_out_r2(fit: Fitted, returns: Tensor, noise: float) -> float | None:
    """The share of the variance of returns that held-out values explain. None if none varies."""
    deviations = returns - returns.mean()
    if fit.context.folds < 2 or not deviations.abs().max() > noise:
        return None
    errors = returns - fit.held_out[fit.context.is_source]
    return 1 - float(errors.square().sum() / deviations.square().sum())


def realised_returns(fit: Fitted, gamma: float) -> Tensor:
    """From each source. One that was cut off is completed by its final state's held-out value."""
    context, stages = fit.context, fit.horizon or 1
    token = context.is_source.nonzero()[:, 0]
    stop = context.stops(token)
    if fit.horizon is not None:
        stop = torch.minimum(stop, token + fit.horizon)
    steps = stop - token
    reach = gamma ** steps.double()
    past_horizon = steps >= (fit.horizon or torch.inf)
    to_go = discounted_returns(context.rewards, context.discounts)
    returns = to_go[token] - past_horizon * reach * to_go[stop]

    cut = ~context.is_source[stop] & ~past_horizon
    tail_stage = (stages - 1 - steps[cut]).clamp(min=0)
    # Many tokens share one final state.
    pairs, shared = (stop[cut] * stages + tail_stage).unique(return_inverse=True)
    returns[cut] += reach[cut] * fit.held_out_values(pairs // stages, pairs % stages)[shared]
    return returns
