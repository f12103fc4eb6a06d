"""The agent's actions: how they are encoded, drawn and chosen."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.control.agent.spaces import Column, bounds_of
from tdformer.support.messages import InputError
from tdformer.world.attention.basis import ActionBasis

MOST_ACTIONS = 200  # labels, in all columns


@dataclass(frozen=True)
class Actions:
    """Actions are (N, k). Once encoded, a label is its place, and a number runs from −1 to 1."""

    columns: tuple[Column, ...]

    def __post_init__(self) -> None:
        if not all(math.isfinite(column.high - column.low) for column in self.columns):
            raise InputError(
                "The action has no bounds, so the agent cannot know what to try. Give a Box with "
                "finite ones."
            )
        labels = sum(column.labels for column in self.columns)
        if labels > MOST_ACTIONS:
            raise InputError(
                f"There are {labels:,} discrete actions, and the agent takes {MOST_ACTIONS}. Give "
                "them as a MultiDiscrete of their parts, or as a Box of floats."
            )

    @cached_property
    def labels(self) -> Tensor:
        """Return how many each column has, or 0 for a number, (k,)."""
        return torch.tensor(self.basis.labels)

    @property
    def are_numbers(self) -> bool:
        return not any(column.labels for column in self.columns)

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        return bounds_of(self.columns)

    @cached_property
    def basis(self) -> ActionBasis:
        return ActionBasis(tuple(column.labels for column in self.columns))

    @cached_property
    def probes(self) -> Tensor:
        """Return the basis of the A actions from whose values `best` chooses, (A, basis).

        The first is all zeros. Each of the rest has another level in one column.
        """
        probes = [torch.zeros(1, len(self.columns))]
        for direction, column in zip(torch.eye(len(self.columns)), self.columns, strict=True):
            probes.append(torch.tensor(_other_levels(column))[:, None] * direction)
        return self.basis(torch.cat(probes).float())

    def encoded(self, actions: Tensor) -> Tensor:
        origin, unit = self._scaling
        return ((actions - origin) / unit.where(unit > 0, 1)).float()

    def decoded(self, actions: Tensor) -> Tensor:
        origin, unit = self._scaling
        return (origin + unit * actions).clamp(*self.bounds)

    def random(self, count: int, rng: np.random.Generator) -> Tensor:
        """Draw encoded actions uniformly."""
        draws = torch.from_numpy(rng.random((count, len(self.columns))))
        as_labels = (draws * self.labels).floor()
        as_numbers = 2 * draws - 1
        return as_labels.where(self.labels > 0, as_numbers).float()

    def best(self, values: Tensor) -> Tensor:
        """Choose each column by itself, from the values (N, A) of the `probes`."""
        gains = values[:, 1:] - values[:, :1]
        by_column = gains.split([len(_other_levels(column)) for column in self.columns], dim=1)
        chosen = [
            _best_label(own_gains) if column.labels else _peak(own_gains)
            for column, own_gains in zip(self.columns, by_column, strict=True)
        ]
        return torch.column_stack(chosen)

    @cached_property
    def _scaling(self) -> tuple[Tensor, Tensor]:
        """Return the action that is encoded as 0, and the change that is encoded as 1."""
        low, high = self.bounds
        is_number = self.labels == 0
        return ((low + high) / 2).where(is_number, low), ((high - low) / 2).where(is_number, 1)


def _other_levels(column: Column) -> list[int]:
    return list(range(1, column.labels)) if column.labels else [-1, 1]


def _best_label(gains: Tensor) -> Tensor:
    """`gains` (N, labels − 1) are those of the other labels over the first."""
    return pad(gains, (1, 0)).argmax(dim=1).float()


def _peak(gains: Tensor) -> Tensor:
    """Return where a parabola is highest on [−1, 1], from its gains (N, 2) at the ends over 0."""
    bend = (-2 * gains.sum(dim=1)).clamp(min=1e-30)  # one that bends up peaks at an end
    return ((gains[:, 1] - gains[:, 0]) / bend).clamp(-1, 1)
