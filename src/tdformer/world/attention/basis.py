"""The functions of an action in which the model is linear."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

_CURVATURE = 0.3  # the prior size of a continuous action's square, beside that of the action


@dataclass(frozen=True)
class ActionBasis:
    """The basis ψ(a) is 1, and then a few functions of each column of the action.

    A column of labels holds their places, and gets contrasts between them. A number runs from −1
    to 1, and gets itself and its square. So the effects of the columns add up.

    Attributes:
        labels: how many each column has, or 0 if it is a number.
    """

    labels: tuple[int, ...]

    def __call__(self, actions: Tensor) -> Tensor:
        """Map actions (N, k) to (N, basis)."""
        parts = [actions.new_ones(len(actions), 1)]
        for labels, cells in zip(self.labels, actions.T, strict=True):
            if labels:
                parts.append(_contrasts(labels)[cells.long()])
            else:
                parts.append(torch.column_stack([cells, _CURVATURE * (cells.square() - 0.5)]))
        return torch.cat(parts, dim=1)


@cache
def _contrasts(labels: int) -> Tensor:
    """Return Helmert's contrasts, (labels, labels − 1). They put all labels equally far apart."""
    label = torch.arange(labels)[:, None]
    contrast = torch.arange(1, labels)
    unscaled = (label < contrast).float() - contrast * (label == contrast)
    return (unscaled * (2 / (contrast * (contrast + 1))).sqrt()).float()
