"""Whether actions have effects that come late, and that the state does not carry meanwhile.

If the state is Markov, an earlier action says nothing of a step's outcome once that step's own
state and action are known. So both the earlier action and the outcome are regressed on those, and
the covariance of the two residuals is tested (Shah and Peters, 2020).
"""

from collections.abc import Callable

import torch
from scipy.special import ndtri
from torch import Tensor

from tdformer.evaluation.scores import LateEffect
from tdformer.settings.thresholds import ENOUGH, REJECT
from tdformer.transitions.log import Log

# From states, further inputs, columns and the rows' weights, to the columns' fitted values.
Regression = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# These bound the regression's size.
_LONGEST_LAG = 16
_MOST_ROWS = 8000
_MOST_ACTIONS = 8
_MOST_COLUMNS = 128
_MOST_CROSSED = 12


def late_effect(log: Log, regression: Regression, is_table: bool) -> LateEffect | None:
    """Return the strongest such effect that is beyond chance."""
    sample = log.sample
    if log.actions is None or not log.survey.steps.high:
        return None
    tokens = sample.sources[:: len(sample.sources) // _MOST_ROWS + 1]
    weights = sample.sample_weights[tokens]
    if len(tokens) < ENOUGH or not weights.any():
        return None
    weights = weights / weights.sum()

    actions = _most_varied(log.actions.standardised(sample.actions), tokens, weights)
    earlier = _earlier_actions(log, tokens, actions)
    outcomes = _outcomes(log, tokens, weights)
    columns = torch.cat([earlier, outcomes], dim=1)
    columns = columns - weights @ columns

    inputs = log.actions.embed(sample.actions[tokens])
    has_mean_for_each_pair = is_table and log.actions.labels
    if not has_mean_for_each_pair:
        inputs = torch.cat([inputs, _linear_inputs(log, tokens, actions[tokens], weights)], dim=1)
    residuals = columns - regression(sample.states[tokens], inputs, columns, len(tokens) * weights)
    earlier, outcomes = residuals.split([earlier.shape[1], outcomes.shape[1]], dim=1)

    shares = _sure_shares(earlier, outcomes, weights).amax(dim=1)
    if not shares.max() > 0:
        return None
    return LateEffect(lag=1 + int(shares.argmax()) // actions.shape[1], share=float(shares.max()))


def _most_varied(actions: Tensor, tokens: Tensor, weights: Tensor) -> Tensor:
    """Centre the actions of all tokens, and keep the columns that vary most at those `tokens`."""
    centred = actions - weights @ actions[tokens]
    by_variance = centred[tokens].var(dim=0).argsort(descending=True)
    return centred[:, by_variance[:_MOST_ACTIONS]]


def _sure_shares(earlier: Tensor, outcomes: Tensor, weights: Tensor) -> Tensor:
    """Return the variance of each outcome that each earlier action explains, if beyond chance.

    Both are residuals. The result is (lags · actions, outcomes), with 0 for what may be chance.
    """
    weighted = weights[:, None] * earlier
    covariances = weighted.T @ outcomes
    shares = covariances.square() / (weighted * earlier).sum(dim=0)[:, None]
    standard_errors = (weighted.square().T @ outcomes.square()).sqrt()
    critical_t = -ndtri((1 - REJECT) / 2 / covariances.numel())  # Bonferroni's correction
    return shares.where(covariances.abs() > critical_t * standard_errors, 0)


def _earlier_actions(log: Log, tokens: Tensor, actions: Tensor) -> Tensor:
    """Return the actions 1, 2, … steps before, (tokens, lags · actions), or 0 where none was."""
    sample = log.sample
    by_lag = []
    for lag in range(1, min(_LONGEST_LAG, int(log.survey.steps.high)) + 1):
        before = (tokens - lag).clamp(min=0)
        is_known = (
            sample.is_source[before]
            & (sample.episode[before] == sample.episode[tokens])
            & (sample.step[before] == sample.step[tokens] - lag)
        )
        by_lag.append(actions[before] * is_known[:, None])
    return torch.cat(by_lag, dim=1)


def _outcomes(log: Log, tokens: Tensor, weights: Tensor) -> Tensor:
    """Return each step's amounts, its termination and its move, with a variance of 1 each."""
    sample = log.sample
    observations = sample.states[:, : min(log.schema.width, _MOST_COLUMNS)]
    ends = sample.discounts[tokens, None] == 0
    moves = (observations.roll(-1, 0)[tokens] - observations[tokens]) * ~ends
    return _standardised(torch.cat([sample.amounts[tokens], ends, moves], dim=1), weights)


def _linear_inputs(log: Log, tokens: Tensor, taken: Tensor, weights: Tensor) -> Tensor:
    """Return the state's columns and their products with the action, which a kernel only nears."""
    states = _standardised(log.sample.states[tokens, :_MOST_COLUMNS], weights)
    crossed = states[:, :_MOST_CROSSED, None] * taken[:, None]
    return torch.cat([states, crossed.flatten(1)], dim=1)


def _standardised(columns: Tensor, weights: Tensor) -> Tensor:
    """A column that varies only by rounding becomes 0."""
    centred = columns - weights @ columns
    deviations = (weights @ centred.square()).sqrt()
    varies = deviations > 1e-9 * columns.abs().amax(dim=0)
    return (centred / deviations).where(varies, 0)
