"""Gradients for the two parts of a learned model's step that NumPy works out.

Those are formulas, and the shift of a state's history. All else in a step is made of torch's
operations, so a policy can be trained through it. Neither part costs more if no gradient is wanted.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.logs.columns.states import StateSchema
from tdformer.logs.formulas.formula import Formula

_NUDGE = 0.01  # of a column's size: wide enough that some runs feel a threshold


def advanced(schema: StateSchema, states: Tensor, observations: Tensor) -> Tensor:
    """Return the states one step later, when those observations have been made."""
    exact = torch.from_numpy(
        schema.advanced(states.numpy(force=True), observations.numpy(force=True))
    )
    if not observations.requires_grad:
        return exact
    width = schema.width
    framed = width * schema.history
    frames = torch.cat([observations, observations - states[:, :width], states[:, width:]], dim=1)
    return _with_gradient_of(pad(frames[:, :framed], (0, len(schema.clocks))), exact)


def formula_with_slopes(
    formula: Formula, schema: StateSchema, states: Tensor, actions: Tensor, sizes: Tensor
) -> Tensor:
    """Return a formula's amounts, (N,), with gradients by central differences.

    Args:
        actions: continuous ones, (N, k).
        sizes: the extent of each column of an observation, and then of an action, (d + k,).
    """
    width = schema.width
    cells = torch.cat([states[:, :width], actions], dim=1)

    def amounts_at(shift: Tensor | float) -> Tensor:
        shifted = (cells.detach() + shift).numpy()
        return torch.tensor(formula.of(schema, shifted[:, :width], shifted[:, width:]))

    slopes = torch.zeros_like(cells)
    nudges = torch.diag(_NUDGE * sizes)
    for read in formula.inputs:
        column = read.place + width * read.is_action
        if read.is_action or not schema.labels_at(column):
            nudge = nudges[column]
            slopes[:, column] = (amounts_at(nudge) - amounts_at(-nudge)) / (2 * nudge[column])
    linear = (cells * slopes.nan_to_num(0, 0, 0)).sum(dim=1)
    return _with_gradient_of(linear, amounts_at(0.0))


def _with_gradient_of(surrogate: Tensor, values: Tensor) -> Tensor:
    return values + (surrogate - surrogate.detach())
