"""From raw states to columns of one scale."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor

from tdformer.logs.columns.states import UNKNOWN_CATEGORY
from tdformer.settings.thresholds import NOTABLE
from tdformer.support.messages import InputError, option, quoted
from tdformer.support.storage import Tensors, prefixed, under
from tdformer.transitions.log import Log
from tdformer.transitions.survey import Range

_HEAVY_TAILS = 0.8  # a standard deviation of this many bulks is thrice a normal one
_KNOTS = 33  # of a column's normal scores, about a quarter of a standard deviation apart

_MOST_LABELS, _MOST_COLUMNS = 500, 4096
_SCALING = ("column", "label", "mean", "spread")


@dataclass(frozen=True, eq=False)
class Warp:
    """A warp gives normal scores, for the `columns` whose variance lies in a few far cells.

    Each row of `knots` goes to 0, 1, 2, …, with straight lines between them and beyond. They are
    quantiles of the distinct values, so a frequent code such as −999 takes no more room than one.
    """

    columns: Tensor
    knots: Tensor
    whole: Tensor

    @classmethod
    def of(cls, log: Log) -> "Warp":
        ranges = log.totals.states
        states = torch.cat([log.pool.states, torch.stack([ranges.low, ranges.high])]).numpy()
        columns = []
        knots = []
        for i in np.flatnonzero(ranges.varies.numpy() & (np.array(log.schema.category_counts) < 1)):
            count = len(values := np.unique(states[:, i]))
            span = int((1 - NOTABLE) * (count - 1))
            bulk = (values[span:] - values[: count - span]).min()
            if 0 < _HEAVY_TAILS * bulk < states[:, i].std():
                ranks = ndtr(ndtri(0.5 / count) * np.linspace(1, -1, _KNOTS)) * count - 0.5
                columns.append(i)
                knots.append(np.interp(ranks, np.arange(count), values))
        whole = (states[:, columns] == states[:, columns].round()).all(axis=0)
        arrays = np.array(columns, np.int64), np.reshape(knots, (-1, _KNOTS)), whole
        return cls(*map(torch.from_numpy, arrays))

    def __call__(self, states: Tensor) -> Tensor:
        if not len(self.columns):
            return states
        cells = states[:, self.columns].T.contiguous()
        below = torch.searchsorted(self.knots[:, 1:-1].contiguous(), cells)
        low, high = self.knots.gather(1, below), self.knots.gather(1, below + 1)
        scores = below + ((cells - low) / (high - low)).nan_to_num(0, 0, 0)
        return states.index_copy(1, self.columns, scores.T)

    def undone(self, states: Tensor) -> Tensor:
        if not len(self.columns):
            return states
        scores = states[:, self.columns].T
        below = scores.floor().clamp(0, self.knots.shape[1] - 2).long()
        cells = self.knots.gather(1, below).lerp(self.knots.gather(1, below + 1), scores - below).T
        return states.index_copy(1, self.columns, cells.round().where(self.whole, cells))

    def among_first(self, width: int) -> "Warp":
        kept = self.columns < width
        return Warp(self.columns[kept], self.knots[kept], self.whole[kept])


@dataclass(frozen=True, eq=False)
class Scaler:
    """A scaler standardises numbers, drops constant columns, and gives each label an indicator.

    Output column k reads column `column[k]` of the warped states: an indicator of `label[k]` if
    that is not negative, and otherwise the number less `mean[k]`, over `spread[k]`.
    """

    column: Tensor
    label: Tensor
    mean: Tensor
    spread: Tensor
    warp: Warp

    @classmethod
    def of(cls, log: Log) -> "Scaler":
        schema = log.schema
        ranges = log.totals.states
        kept = ranges.varies if ranges.varies.any() else ranges.high > ranges.low
        kept[0] |= ~kept.any()  # a kernel needs a column, even if only the actions vary
        outputs = []
        for i, labels in enumerate(schema.category_counts):
            if labels > _MOST_LABELS:
                raise InputError(
                    f"The state column {quoted(schema.names[i])} has {labels:,} different labels, "
                    f"and beside numbers at most {_MOST_LABELS} are supported. If it is an id, "
                    f"leave it out with {option('state')}."
                )
            if kept[i]:
                outputs += [(i, label) for label in range(labels)] or [(i, -1)]
        if log.has_ids:
            outputs += [(0, int(label)) for label in log.pool.states[:, 0].unique()]
        if len(outputs) > _MOST_COLUMNS:
            raise InputError(
                f"The state has {len(outputs):,} columns, and at most {_MOST_COLUMNS:,} are "
                "supported. Log an embedding in place of images or other wide observations."
            )
        column, label = torch.tensor(outputs, dtype=torch.int64).reshape(-1, 2).T
        warp = Warp.of(log)
        states = warp(log.pool.states)
        low, high = warp(torch.stack([ranges.low, ranges.high]))
        spread, mean = torch.std_mean(states, dim=0, correction=0)
        # A column may vary only in rows that the pool lacks.
        spread = spread.where(Range(*states.aminmax(dim=0)).varies, high - low)
        return cls(column, label, mean[column], spread.where(spread > 0, 1)[column], warp)

    @classmethod
    def standardising(cls, states: Tensor) -> "Scaler":
        """Return a scaler that takes every column for a number."""
        spread, mean = torch.std_mean(states, 0, correction=0)
        column = torch.arange(states.shape[1])
        warp = Warp(column[:0].clone(), states.new_zeros(0, 2), column[:0] > 0)
        return cls(column, torch.full_like(column, -1), mean, spread.where(spread > 0, 1), warp)

    @classmethod
    def restored(cls, tensors: Tensors) -> "Scaler":
        return cls(
            **{name: tensors[name] for name in _SCALING}, warp=Warp(**under("warp.", tensors))
        )

    def tensors(self) -> Tensors:
        warp = {each.name: getattr(self.warp, each.name) for each in fields(Warp)}
        return {name: getattr(self, name) for name in _SCALING} | prefixed("warp.", warp)

    def __call__(self, states: Tensor) -> Tensor:
        scaled = (self.warp(states).index_select(1, self.column) - self.mean).div_(self.spread)
        if not self._has_labels:
            return scaled
        return scaled.where(self.label < 0, states.index_select(1, self.column) == self.label)

    def __getitem__(self, outputs: Tensor) -> "Scaler":
        return replace(self, **{name: getattr(self, name)[outputs] for name in _SCALING})

    def has_new_labels(self, states: Tensor) -> Tensor:
        labels = states[:, self.column[self.label >= 0].unique()]
        return (labels == UNKNOWN_CATEGORY).any(dim=1)

    @cached_property
    def _has_labels(self) -> bool:
        return bool((self.label >= 0).any())
