"""The linear model that a backtest is set against: ARX by least squares."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.api.model.subject import Subject
from tdformer.world.steps import Steps

ORDER = 5  # observations and actions that it reads
_MOST_CELLS = 2**22  # of its design


def linear_forecasts(
    subject: Subject, fitted_to: Tensor, steps: Steps, rows: Tensor, ahead: int
) -> Tensor:
    """Fit to some rows of the subject's steps, and forecast from `rows` of other `steps`.

    Exogenous columns take their logged values.

    Returns:
        The observations after 1 to `ahead` steps, (ahead, N, d).
    """
    weights = _weights(subject, fitted_to)
    observations, actions = _windows(subject, steps, rows)
    forecasts = []
    for step in range(ahead):
        taken = subject.actions.standardised(steps.actions[rows + step])
        actions = actions if step == 0 else _shifted_in(taken, actions)
        after = _design(observations, actions) @ weights
        after[:, subject.exogenous] = steps.next_states[rows + step][:, subject.exogenous]
        observations = _shifted_in(after, observations)
        forecasts.append(after)
    return torch.stack(forecasts)


def _weights(subject: Subject, rows: Tensor) -> Tensor:
    steps, width = subject.steps, subject.schema.width
    rows = rows[~steps.terminated[rows]]
    has_past = steps.steps_before[rows] >= ORDER - 1
    if has_past.double().mean() > 0.5:
        rows = rows[has_past]
    cells = len(rows) * ORDER * (width + subject.actions.width)
    rows = rows[:: cells // _MOST_CELLS + 1]
    design = _design(*_windows(subject, steps, rows))
    sizes = design.norm(dim=0).clamp(min=1e-300)  # so that no column's unit hides another
    weights: Tensor = torch.linalg.pinv(design / sizes) @ steps.next_states[rows, :width]
    return weights.div(sizes[:, None])


def _windows(subject: Subject, steps: Steps, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the observations and actions from each row back, (N, ORDER, columns).

    A run's first step stands in for those before it.
    """
    earlier = rows[:, None] - torch.arange(ORDER).minimum(steps.steps_before[rows, None])
    actions = subject.actions.standardised(steps.actions[earlier.flatten()])
    return steps.states[earlier, : subject.schema.width], actions.unflatten(0, earlier.shape)


def _design(observations: Tensor, actions: Tensor) -> Tensor:
    return pad(torch.cat([observations.flatten(1), actions.flatten(1)], dim=1), (0, 1), value=1)


def _shifted_in(latest: Tensor, window: Tensor) -> Tensor:
    return torch.cat([latest[:, None], window[:, :-1]], dim=1)
