"""A table of the distinct states."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.logs.columns.states import StateSchema
from tdformer.support.rows import distinct, row_keys
from tdformer.transitions.neighbours import nearest

_SAME_STATE = 1e-4  # in standard deviations; rounding to float32 moves a state less


@dataclass(frozen=True, eq=False)
class StateTable:
    """A state table has distinct states in sorted order, and one more entry for any other.

    `scale` makes columns comparable, to find the nearest row. It is empty if states are ids.
    """

    rows: Tensor
    scale: Tensor

    @classmethod
    def of(cls, states: Tensor) -> "StateTable":
        return cls(states[np.unique(row_keys(states), return_index=True)[1]], states.new_zeros(0))

    @classmethod
    def scaled(cls, rows: Tensor, schema: StateSchema) -> "StateTable":
        labels = schema.category_counts
        varies = (rows != rows[0]).any(dim=0)
        are_ids = all(labels) or (len(labels) == schema.history and (rows == rows.round()).all())
        scale = (1 / rows.std(dim=0, correction=0)).where(varies, 0)
        return cls(rows, scale[:0] if are_ids else scale)

    @property
    def size(self) -> int:
        return len(self.rows) + 1

    def locate(self, states: Tensor) -> Tensor:
        """Return each state's entry.

        One that the table lacks takes the nearest, unless it is an id.
        """
        wanted = row_keys(states)
        other = len(self.rows)
        place = np.searchsorted(self._keys, wanted).clip(max=other - 1)
        index = torch.from_numpy(np.where(self._keys[place] == wanted, place, other))
        if len(self.scale) and (absent := index == other).any():
            first, kind = distinct(states[absent])
            origin = self.rows[0]
            queries, rows = ((x - origin) * self.scale for x in (states[absent][first], self.rows))
            index[absent] = nearest(queries, rows, 1, torch.float64)[kind, 0]
        return index

    def unseen(self, states: Tensor) -> Tensor:
        index = self.locate(states)
        if not len(self.scale):
            return index == len(self.rows)
        gaps: Tensor = ((states - self.rows[index]) * self.scale).norm(dim=1)
        return gaps > _SAME_STATE

    @cached_property
    def _keys(self) -> NDArray[np.void]:
        return row_keys(self.rows)
