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
        _, first_rows = np.unique(row_keys(states), return_index=True)
        return cls(rows=states[first_rows], scale=states.new_zeros(0))

    @classmethod
    def scaled(cls, rows: Tensor, schema: StateSchema) -> "StateTable":
        """Return a table of sorted, distinct rows, with a scale unless they are ids."""
        are_labels = all(schema.category_counts)
        has_one_column = len(schema.category_counts) == schema.history
        if are_labels or (has_one_column and (rows == rows.round()).all()):
            return cls(rows=rows, scale=rows.new_zeros(0))
        varies = (rows != rows[0]).any(dim=0)
        return cls(rows=rows, scale=(1 / rows.std(dim=0, correction=0)).where(varies, 0))

    @property
    def size(self) -> int:
        return len(self.rows) + 1

    def locate(self, states: Tensor) -> Tensor:
        """Return each state's entry.

        One that the table lacks takes the nearest, unless it is an id.
        """
        keys = row_keys(states)
        other_entry = len(self.rows)
        place = np.searchsorted(self._keys, keys).clip(max=len(self.rows) - 1)
        entry = torch.from_numpy(np.where(self._keys[place] == keys, place, other_entry))
        is_absent = entry == other_entry
        if len(self.scale) and is_absent.any():
            entry[is_absent] = self._nearest(states[is_absent])
        return entry

    def unseen(self, states: Tensor) -> Tensor:
        """Flag the states that are none of the table's, beyond rounding."""
        index = self.locate(states)
        if not len(self.scale):
            return index == len(self.rows)
        gaps: Tensor = ((states - self.rows[index]) * self.scale).norm(dim=1)
        return gaps > _SAME_STATE

    def _nearest(self, states: Tensor) -> Tensor:
        first, kind = distinct(states)
        origin = self.rows[0]  # an offset that all share would cost the distances their digits
        queries = (states[first] - origin) * self.scale
        points = (self.rows - origin) * self.scale
        return nearest(queries, points, count=1, precision=torch.float64)[kind, 0]

    @cached_property
    def _keys(self) -> NDArray[np.void]:
        return row_keys(self.rows)
