"""The range that each column has kept to in a log, under each condition from outside.

A reward that has no formula is known only there. A room that was cold every night, and never at
noon, shows no penalty for being cold at noon, though both cold and noon are in the log.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tdformer.settings.thresholds import LEAST_GAP

_ROWS_IN_A_BIN = 300  # at least; a further row then falls outside of their range once in 150
_MOST_BINS = 24


@dataclass(frozen=True, eq=False)
class _Bins:
    """Bins cut one `condition` column at some `edges`. The others are (bins, columns)."""

    condition: int
    edges: Tensor
    middle: Tensor
    half_width: Tensor
    unit: Tensor

    @classmethod
    def of(cls, states: Tensor, condition: int, columns: Tensor, count: int) -> "_Bins":
        ordered = states[:, condition].sort().values
        edges = ordered[torch.arange(1, count) * len(states) // count].unique()
        edges = edges[edges > ordered[0]]  # so that no bin is empty
        cells = states[:, columns]
        index = torch.bucketize(states[:, condition].contiguous(), edges, right=True)
        in_bins = [cells[index == k] for k in range(len(edges) + 1)]
        low = torch.stack([own.amin(dim=0) for own in in_bins])
        high = torch.stack([own.amax(dim=0) for own in in_bins])
        least = LEAST_GAP * cells.std(dim=0, correction=0)
        unit = (high - low).maximum(least.where(least > 0, 1))
        return cls(condition, edges, (low + high) / 2, (high - low) / 2, unit)

    def excess(self, states: Tensor, cells: Tensor) -> Tensor:
        condition = states[:, self.condition].detach().contiguous()
        index = torch.bucketize(condition, self.edges, right=True)
        middle, half_width, unit = (
            x.index_select(0, index) for x in (self.middle, self.half_width, self.unit)
        )
        return (((cells - middle).abs() - half_width) / unit).amax(dim=1)


@dataclass(frozen=True, eq=False)
class Envelope:
    """An envelope has the range of some `columns` in each bin of each exogenous column.

    Where there is no exogenous column, it has their whole range.
    """

    columns: Tensor
    binnings: list[_Bins]

    @classmethod
    def of(cls, states: Tensor, columns: Tensor, exogenous: Tensor) -> "Envelope":
        """`states` are the logged ones, (N, d)."""
        if not len(columns):
            return cls(columns, [])
        if not len(exogenous):
            return cls(columns, [_Bins.of(states, 0, columns, count=1)])
        count = min(max(len(states) // _ROWS_IN_A_BIN, 1), _MOST_BINS)
        return cls(columns, [_Bins.of(states, k, columns, count) for k in exogenous.tolist()])

    def distance(self, states: Tensor) -> Tensor:
        """Return how far each state is outside, in widths of the range that it leaves most."""
        cells = states.index_select(1, self.columns)
        distance = states.new_zeros(len(states))
        for bins in self.binnings:
            distance = distance.maximum(bins.excess(states, cells))
        return distance
