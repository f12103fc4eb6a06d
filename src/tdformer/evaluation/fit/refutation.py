"""The test of logged propensities against the actions that were taken.

Let p be a row's logged propensity, and q the chance that the estimated logging policy gives its
action. If p is true, q / p averages at most 1, whatever q is and whatever else p depends on. If p
is not, and q is near the truth, the mean exceeds 1 by their χ² divergence. A mean below 1 refutes
nothing, since some actions may have been ruled out by something that the state lacks.

The test takes the state to come before the action. A column that follows the action lets q beat a
true p, and the same log could have come from a wrong p and a sound state.
"""

import math

import torch
from torch import Tensor

from tdformer.evaluation.fit.propensities import FittedLogger, Logger
from tdformer.evaluation.scores import events_unseen, t_half_width
from tdformer.logs.streaming.piece import LOG_PROPENSITIES
from tdformer.settings.thresholds import NEGLIGIBLE, REJECT, ROUNDING
from tdformer.transitions import weighted
from tdformer.transitions.actions import ContinuousActions
from tdformer.transitions.batch import Batch

_LARGEST_RATIO = 10.0  # of a fitted chance to a logged one; a few larger ones would drown the rest
_MOST_ROUNDING = 0.05  # no larger excess is put down to rounded propensities
_LEAST_VARIANCE = 1e-3  # of standardised actions in any direction, for them to have a density


def refutes_propensities(logger: Logger, batch: Batch) -> bool:
    """Tell whether the mean of q / p in the batch is above 1 beyond chance and rounding."""
    if has_outcome_in_state(batch):
        return False
    log_propensities = torch.from_numpy(batch.columns[LOG_PROPENSITIES])
    # Censored rows count too, or an action whose outcomes go missing would seem too rare.
    has_propensity = torch.from_numpy(batch.has_columns) & log_propensities.isfinite()
    tokens = has_propensity.nonzero()[:, 0]
    log_propensities = log_propensities[tokens]
    weights = batch.sample_weights[tokens]
    if not (weights.any() and _has_likelihoods(logger, batch.actions[tokens])):
        return False

    ratios = (logger.log_likelihoods(batch, tokens) - log_propensities).exp()
    ratios = ratios.clamp(max=_LARGEST_RATIO)
    excess = float(weighted.mean(ratios, weights)) - 1
    by_chance = _excess_by_chance(ratios - 1 - excess, weights, units=batch.unit[tokens])
    by_rounding = _excess_by_rounding(log_propensities.exp(), weights, actions=len(logger.usual))
    return excess > by_chance + by_rounding + NEGLIGIBLE


def has_outcome_in_state(batch: Batch) -> bool:
    """Tell whether episodes are of one step, and a column of the state repeats the reward.

    That column followed the action, so it goes with the action under true propensities too.
    """
    if batch.discounts.any() or (batch.step[batch.sources] > 0).any():
        return False
    columns = torch.column_stack([batch.rewards, batch.states])[batch.sources]
    scaled = (columns - columns.mean(dim=0)) / columns.std(dim=0, correction=0)
    correlations = scaled[:, 0] @ scaled[:, 1:] / len(scaled)
    return bool((correlations.abs() > 1 - ROUNDING**0.5).any())


def _has_likelihoods(logger: Logger, taken: Tensor) -> bool:
    """Tell whether the logger's likelihoods are on the scale of any true propensities.

    Continuous actions have no density if a column is constant or follows from the others, as where
    shares add up to 1.
    """
    if not (isinstance(logger, FittedLogger) and isinstance(logger.actions, ContinuousActions)):
        return True
    scaled = logger.actions.standardised(taken)
    covariance = scaled.T.cov(correction=0).reshape(scaled.shape[1], -1)
    return bool(torch.linalg.eigvalsh(covariance).min() > _LEAST_VARIANCE)


def _excess_by_chance(departures: Tensor, weights: Tensor, units: Tensor) -> float:
    """Return how far chance may raise the mean ratio, given each ratio's departure from it."""
    shares = weights / weights.sum()
    _, unit = units.unique(return_inverse=True)
    by_unit = torch.bincount(unit, shares * departures)
    # Each fold's q has seen the other folds' actions, which can double the variance.
    sampling_error = math.sqrt(2) * t_half_width(by_unit.numpy(), REJECT)
    unseen_low_ratios = events_unseen(REJECT) * float(shares @ shares)
    return sampling_error + unseen_low_ratios


def _excess_by_rounding(propensities: Tensor, weights: Tensor, actions: int) -> float:
    """Return the excess that rounded propensities may cause, as 0.33 for a third does.

    That shows in the mean ratio of equal chances for all of the `actions`, and is at most what the
    last decimal allows. Densities are many different numbers, whose roundings cancel.
    """
    decimals = _decimals(propensities)
    if not (actions and decimals):
        return 0.0
    mean_inverse = float(weighted.mean(1 / propensities, weights))
    shown = max(mean_inverse / actions - 1, 0)
    allowed: float = mean_inverse * 10**-decimals / 2
    return min(shown, allowed, _MOST_ROUNDING)


def _decimals(numbers: Tensor) -> int | None:
    """Return the decimals to which all the numbers were rounded, if they are at most three."""
    for decimals in (1, 2, 3):
        if numbers.allclose(numbers.round(decimals=decimals)):
            return decimals
    return None
