"""Whether the step within an episode matters beyond the state.

Both the step and the outcomes are regressed on the state, and the covariance of the two residuals
is tested (Shah and Peters, 2020).
"""

from enum import IntEnum

import torch
from torch import Tensor

from tdformer.evaluation.scores import t_half_width
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import REJECT, ROUNDING
from tdformer.td.context import slices
from tdformer.transitions import weighted
from tdformer.transitions.log import Log
from tdformer.values.lstd import Design

_ROWS_AT_ONCE = 4096

# The ways in which an outcome may go with the step. The last two show an effect that lasts.
_PATTERNS = ("trend", "first step", "last step", "late trend")
_LASTING_PATTERNS = [_PATTERNS.index("last step"), _PATTERNS.index("late trend")]


class StepEffect(IntEnum):
    """A step effect says whether the step matters beyond the state.

    An effect that is only `EARLY` has faded before the log's cut-offs.
    """

    NONE = 0
    EARLY = 1
    LASTING = 2


def step_effects(
    log: Log, design: Design | None, by_action: bool, settings: Settings
) -> list[StepEffect]:
    """Tell for each amount whether it, or terminations, go with the step beyond the state.

    Args:
        design: gives the states' features. Without one, states are names.
        by_action: the action explains outcomes too, as it must for another policy.
    """
    sample = log.sample
    tokens = sample.sources
    no_effects = [StepEffect.NONE] * log.amounts
    if len(tokens) < 2 or not settings.gamma:
        return no_effects

    weights = sample.sample_weights[tokens]
    patterns = _patterns(sample.step[tokens].double(), log.survey.steps.high, weights)
    terminates = sample.discounts[tokens] == 0
    columns = torch.column_stack([patterns, sample.amounts[tokens], terminates])
    columns -= weighted.mean(columns, weights)
    _, unit = sample.unit[tokens].unique(return_inverse=True)
    covariances, is_related = _covariances(columns, weights, unit)
    if not is_related.any():
        return no_effects

    taken = columns.new_zeros(len(tokens), 0)
    if by_action and log.actions:
        taken = log.actions.embed(sample.actions[tokens])
    residuals = columns - explained(sample.states[tokens], taken, columns, weights, design)
    unexplained, is_still_related = _covariances(residuals, weights, unit)
    # An imperfect fit leaves a little of any trend that the state carries.
    is_large = unexplained / covariances > settings.tuning.unexplained_trend
    shown = is_related & is_still_related & is_large

    # Terminations are too few to show that their trend has stopped, and they change every sum.
    if shown[:, -1].any():
        return [StepEffect.LASTING] * log.amounts
    return [_effect(shown[:, amount]) for amount in range(log.amounts)]


def explained(
    states: Tensor, taken: Tensor, columns: Tensor, weights: Tensor, design: Design | None
) -> Tensor:
    """Regress the columns on the states and on what was `taken`, and return the fitted columns.

    With a `design` the states enter by its features. Without one, each state has a mean of its own,
    or each pair of a state and an action if those are whole numbers.
    """
    if design is not None:
        chunks = slices(0, len(states), _ROWS_AT_ONCE)
        scores = torch.cat([design.of_states(states[rows]).cpu() for rows in chunks])
        return _least_squares(torch.cat([scores, taken], dim=1), columns, weights)

    are_labels = bool((taken == taken.round()).all())
    names = torch.cat([states, taken], dim=1) if are_labels else states
    _, cell = names.unique(dim=0, return_inverse=True)
    departures = taken - _cell_means(taken, cell, weights)
    return _cell_means(columns, cell, weights) + _least_squares(departures, columns, weights)


def _patterns(step: Tensor, last: Tensor, weights: Tensor) -> Tensor:
    """Return the `_PATTERNS` at those steps, (rows, patterns)."""
    is_late = step > last / 3
    late_trend = (step - 2 * last / 3) * is_late
    late_trend -= is_late * weighted.mean(late_trend, weights * is_late)
    return torch.column_stack([step, step == 0, step == last, late_trend])


def _covariances(columns: Tensor, weights: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
    """Return the summed product of each pattern and outcome, and whether it is beyond chance.

    The centred `columns` are the patterns and then the outcomes. Both are (patterns, outcomes).
    """
    patterns, outcomes = columns.tensor_split([len(_PATTERNS)], dim=1)
    products = weights[:, None] * (patterns[:, :, None] * outcomes[:, None]).flatten(1)
    by_unit = products.new_zeros(int(unit.max()) + 1, products.shape[1])
    by_unit.index_add_(0, unit, products)
    sums = by_unit.sum(dim=0)
    chance = torch.tensor([t_half_width(errors.numpy(), REJECT) for errors in by_unit.T])
    is_sure = sums.abs() > chance + ROUNDING * products.abs().sum(dim=0)
    return sums.view(len(_PATTERNS), -1), is_sure.view(len(_PATTERNS), -1)


def _effect(shown: Tensor) -> StepEffect:
    """Name the effect on an amount, from flags for the patterns that it shows."""
    if shown[_LASTING_PATTERNS].any():
        return StepEffect.LASTING
    return StepEffect.EARLY if shown.any() else StepEffect.NONE


def _cell_means(columns: Tensor, cell: Tensor, weights: Tensor) -> Tensor:
    """Return for each row the weighted mean of the rows in its cell."""
    sums = torch.zeros_like(columns).index_add_(0, cell, weights[:, None] * columns)
    return (sums[cell] / torch.bincount(cell, weights)[cell, None]).nan_to_num(0)


def _least_squares(features: Tensor, columns: Tensor, weights: Tensor) -> Tensor:
    weighted_features = weights[:, None] * features
    gram = weighted_features.T @ features
    gram.diagonal().mul_(1 + 1e-9).add_(1e-9)  # features may repeat each other, or be 0
    fitted: Tensor = features @ torch.linalg.solve(gram, weighted_features.T @ columns)
    return fitted
