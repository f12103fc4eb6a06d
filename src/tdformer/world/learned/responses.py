"""How a model responds to a pulse in the action, and the dead time that this shows."""

from dataclasses import replace

import torch
from torch import Tensor

from tdformer.world.learned.exogenous import copies_action
from tdformer.world.learned.material import Material
from tdformer.world.learned.model import LearnedModel
from tdformer.world.rollouts import forecast

_PULSES = 64
_MOST_PULSED = 8  # action columns, one at a time
_STEPS_PAST_THE_LAGS = 4
_NOTABLE = 0.2  # of the largest response


def dead_time(model: LearnedModel, material: Material) -> int | None:
    """Return the steps that pass before an action has a notable effect, or None if it has none.

    It is 0 if the very next observation responds. Of several actions, the quickest counts.
    """
    ahead = min(model.inputs.lags.actions + _STEPS_PAST_THE_LAGS, material.typical_run // 2)
    rows = material.forecast_starts(max(ahead, 1), range(material.spaces.folds), _PULSES)
    columns = responding_columns(material)
    if not (ahead and len(rows) and len(columns)):
        return None
    rows = _apart(rows, ahead)
    model, steps = material.following_steps(model), material.steps
    plain = forecast(model, steps, rows, ahead)
    spread = steps.states.std(dim=0, correction=0)

    delays = []
    for actions in _pulsed_actions(material, rows):
        pulsed = forecast(model, replace(steps, actions=actions), rows, ahead)
        sizes = ((pulsed - plain) / spread)[..., columns].abs().mean(dim=1).amax(dim=1)
        if sizes.max() > 0:
            delays.append(int((sizes >= _NOTABLE * sizes.max()).int().argmax()))
    return min(delays, default=None)


def responding_columns(material: Material) -> Tensor:
    """Return the learned columns, without any that only holds the last action."""
    steps, columns = material.steps, material.columns.learned.columns
    actions = material.spaces.actions.standardised(steps.actions)
    return columns[~copies_action(steps.next_states, actions)[columns]]


def _apart(rows: Tensor, ahead: int) -> Tensor:
    """Keep rows so far apart that no forecast meets the next one's pulse."""
    kept = [int(rows[0])]
    for row in rows.tolist():
        if row - kept[-1] >= ahead:
            kept.append(row)
    return torch.tensor(kept)


def _pulsed_actions(material: Material, rows: Tensor) -> list[Tensor]:
    """Return the logged actions with a pulse at those rows, once for each action column."""
    logged, labels = material.steps.actions, material.spaces.actions.labels
    if labels:
        return [logged.index_put((rows,), (logged[rows] + 1) % len(labels))]
    pulses = torch.diag(logged.std(dim=0, correction=0))
    if len(pulses) > _MOST_PULSED:  # each takes a forecast, and together they show the quickest too
        pulses = pulses.sum(dim=0, keepdim=True)
    return [logged.index_put((rows,), logged[rows] + pulse) for pulse in pulses]
