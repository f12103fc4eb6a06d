"""Losses, each with its gradient written out.

`outputs` are (members, N, outputs), and `rows` (members, N) say which rows of a problem they are
for. Most losses are logarithms of a mean error. Training then goes on while the error falls by a
share, and an output that is already small still gains from it.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tdformer.settings.thresholds import LEAST_ERROR


class Loss(Protocol):
    def __call__(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """Return each member's loss, (members,)."""

    def slopes(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """Return the gradient of each member's loss with respect to its outputs."""


def at_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Return `table[rows]` for rows (members, N), several times faster than indexing does."""
    return table.index_select(0, rows.flatten()).view(*rows.shape, *table.shape[1:])


@dataclass(frozen=True, eq=False)
class LogSquaredError:
    """It is `scale` times the sum, over outputs, of the logarithm of the root-mean-square error.

    `targets` are standardised, (rows, outputs). If it `pools_outputs`, they have one such error
    between them, so that those which are hard to predict count most.
    """

    targets: Tensor
    scale: float = 1.0
    pools_outputs: bool = False

    def __call__(self, outputs: Tensor, rows: Tensor) -> Tensor:
        errors = outputs - at_rows(self.targets, rows)
        return self.scale * self._variances(errors).log().sum(dim=(1, 2)) / 2

    def slopes(self, outputs: Tensor, rows: Tensor) -> Tensor:
        errors = outputs - at_rows(self.targets, rows)
        return errors * (self.scale / rows.shape[1] / self._variances(errors))

    def _variances(self, errors: Tensor) -> Tensor:
        """Return the mean square of each output's errors, with a floor, (members, 1, outputs)."""
        variances = errors.square().mean(dim=1, keepdim=True) + LEAST_ERROR**2
        if self.pools_outputs:
            return variances.mean(dim=2, keepdim=True).expand_as(variances)
        return variances


@dataclass(frozen=True, eq=False)
class CrossEntropy:
    """It is the mean surprise at the `labels`, when the outputs are added to base `logits`.

    Attributes:
        labels: (rows,).
        logits: (labels,), or (rows, labels) where the base differs from row to row.
        floor: if it is given, the loss is the logarithm of the mean surprise plus this.
    """

    labels: Tensor
    logits: Tensor
    floor: float | None = None

    def __call__(self, outputs: Tensor, rows: Tensor) -> Tensor:
        surprise = self._mean_surprise(self._log_chances(outputs, rows), rows)
        return surprise if self.floor is None else (surprise + self.floor).log()

    def slopes(self, outputs: Tensor, rows: Tensor) -> Tensor:
        log_chances = self._log_chances(outputs, rows)
        every_label = torch.arange(outputs.shape[2], device=outputs.device)
        is_label = at_rows(self.labels, rows)[..., None] == every_label
        slopes = (log_chances.exp() - is_label.float()) / rows.shape[1]
        if self.floor is None:
            return slopes
        return slopes / (self._mean_surprise(log_chances, rows) + self.floor)[:, None, None]

    def _log_chances(self, outputs: Tensor, rows: Tensor) -> Tensor:
        base = self.logits if self.logits.ndim == 1 else at_rows(self.logits, rows)
        return (outputs + base).log_softmax(dim=2)

    def _mean_surprise(self, log_chances: Tensor, rows: Tensor) -> Tensor:
        return -log_chances.gather(2, at_rows(self.labels, rows)[..., None]).mean(dim=(1, 2))


@dataclass(frozen=True, eq=False)
class RareEventLoss:
    """It is the log loss of `events` (rows,), when the one output is added to `log_odds`.

    Its unit is the loss at those odds alone, so it starts at 1 however rare the events are.
    """

    events: Tensor
    log_odds: float

    def __call__(self, outputs: Tensor, rows: Tensor) -> Tensor:
        logits = outputs[..., 0] + self.log_odds
        surprises = torch.nn.functional.softplus(logits) - at_rows(self.events, rows) * logits
        return surprises.mean(dim=1) / self._entropy

    def slopes(self, outputs: Tensor, rows: Tensor) -> Tensor:
        errors = (outputs + self.log_odds).sigmoid() - at_rows(self.events, rows)[..., None]
        return errors / (rows.shape[1] * self._entropy)

    @property
    def _entropy(self) -> float:
        rate = 1 / (1 + math.exp(-self.log_odds))
        return -rate * math.log(rate) - (1 - rate) * math.log1p(-rate)
