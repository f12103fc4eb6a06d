"""How much the logged actions vary given the state. Only that variation shows their effect."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.world.learned.columns import Constraints
from tdformer.world.learned.inputs import Lags
from tdformer.world.learned.material import Material

_MOST_ROWS = 20_000  # which the action columns share
_ROWS_PER_INPUT = 20  # at least
_MOST_INPUTS = 200
_ROUNDS = 12  # of reweighting
_MEDIAN_OF_NORMAL = 0.6745  # of its size, in standard deviations
_LEAST_DITHER = 1e-6  # of an action's spread


@dataclass(frozen=True, eq=False)
class Excitation:
    """It is measured around a linear controller that reads the state and the step before.

    The fit is robust and leaves out saturated actions. So a schedule's jumps, and a valve's stops,
    do not pass for dither.

    Attributes:
        dither: the deviation of each action column around that controller, in the action's units.
        rows: how many steps show it.
    """

    dither: Tensor
    rows: int

    @classmethod
    def of(cls, material: Material) -> "Excitation":
        """The material's actions must be continuous."""
        steps, actions = material.steps, material.steps.actions
        inputs = replace(material.inputs, lags=Lags(states=1, actions=1))
        inputs = inputs.with_changes_of(steps, torch.arange(material.spaces.schema.width))
        if inputs.width > _MOST_INPUTS:
            inputs = material.inputs
        rows = steps.follows.nonzero()[:, 0] if steps.follows.any() else torch.arange(len(steps))
        most_rows = max(_MOST_ROWS // actions.shape[1], _ROWS_PER_INPUT * inputs.width)
        rows = rows[:: len(rows) // most_rows + 1]
        read = inputs.of_steps(steps, rows).double()
        of_state = len(inputs.scaler.column)
        read = pad(
            torch.cat([read[:, :of_state], read[:, inputs.present_width :]], 1), (0, 1), value=1
        )

        walls = Constraints.fit(actions)
        is_free = (actions > walls.low_wall) & (actions < walls.high_wall)
        is_free = (is_free & is_free.roll(1, dims=0))[rows]
        is_free |= is_free.sum(dim=0) < 2 * read.shape[1]  # an action that is on or off
        dither = torch.stack(
            [
                _robust_deviation(read[free], taken[free])
                for taken, free in zip(actions[rows].T, is_free.T, strict=True)
            ]
        )
        least = _LEAST_DITHER * actions.std(dim=0, correction=0).clamp(min=1e-12)
        return cls(dither.maximum(least), round(len(steps) * float(is_free.double().mean())))

    def dither_needed(self, departures: Tensor, precision: float) -> Tensor:
        """Return the dither at which a log of this size shows the effect of some `departures`.

        Those are a policy's actions less the logged ones, (N, k). Over n steps with a dither of σ,
        the effect of a departure D has a standard error of D / (σ √n) times one step's noise.
        `precision` is the most that this multiple may be.
        """
        needed: Tensor = departures.square().mean(dim=0).sqrt() / (precision * self.rows**0.5)
        return needed


def _robust_deviation(inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the deviation of the residuals of a regression with Cauchy's weights."""
    targets = targets - targets.mean()
    weights = torch.ones_like(targets)
    jitter = 1e-12 * len(inputs) * torch.eye(inputs.shape[1], dtype=torch.float64)
    for _ in range(_ROUNDS):
        weighted = inputs * weights[:, None]
        fitted = inputs @ torch.linalg.solve(weighted.T @ inputs + jitter, weighted.T @ targets)
        sizes = (targets - fitted).abs()
        deviation: Tensor = sizes.median() / _MEDIAN_OF_NORMAL
        weights = 1 / (1 + (sizes / deviation.clamp(min=1e-300)).square()).clamp(max=1e6)
    return deviation
