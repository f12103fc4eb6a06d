"""From raw states to columns of one scale."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor

from tdformer.logs.columns import Floats
from tdformer.logs.columns.states import UNKNOWN_CATEGORY
from tdformer.support.messages import InputError, option, quoted
from tdformer.support.storage import Tensors, prefixed, under
from tdformer.transitions.log import Log
from tdformer.transitions.totals import Range

_BULK = 0.95  # a column's bulk is the shortest range with this share of its distinct values
_HEAVY_TAILS = 0.8  # a standard deviation of this many bulks is thrice a normal one
_KNOTS = 33  # of a column's normal scores, about a quarter of a standard deviation apart

_MOST_LABELS = 500
_MOST_COLUMNS = 4096
_NO_LABEL = -1
_SCALING = ("column", "label", "mean", "spread")


@dataclass(frozen=True, eq=False)
class Warp:
    """A warp gives normal scores, for the `columns` whose variance lies in a few far cells.

    Each row of `knots` goes to 0, 1, 2, …, with straight lines between them and beyond. They are
    quantiles of the distinct values, so a frequent code such as −999 takes no more room than one.

    Attributes:
        columns: their places in the state, (warped,).
        knots: (warped, knots).
        whole: flags those that hold whole numbers, (warped,).
    """

    columns: Tensor
    knots: Tensor
    whole: Tensor

    @classmethod
    def of(cls, log: Log) -> "Warp":
        ranges = log.totals.states
        states = torch.cat([log.pool.states, torch.stack([ranges.low, ranges.high])]).numpy()
        is_number = np.array(log.schema.category_counts) < 1
        candidates = np.flatnonzero(ranges.varies.numpy() & is_number)
        columns = [i for i in candidates if _has_heavy_tails(states[:, i])]
        knots = [_knots(states[:, i]) for i in columns]
        whole = (states[:, columns] == states[:, columns].round()).all(axis=0)
        return cls(
            columns=torch.from_numpy(np.array(columns, np.int64)),
            knots=torch.from_numpy(np.reshape(knots, (-1, _KNOTS))),
            whole=torch.from_numpy(whole),
        )

    def __call__(self, states: Tensor) -> Tensor:
        """Replace the warped columns of the states by their scores."""
        if not len(self.columns):
            return states
        cells = states[:, self.columns].T.contiguous()
        knot_below = torch.searchsorted(self.knots[:, 1:-1].contiguous(), cells)
        low = self.knots.gather(1, knot_below)
        high = self.knots.gather(1, knot_below + 1)
        scores = knot_below + ((cells - low) / (high - low)).nan_to_num(0, 0, 0)
        return states.index_copy(1, self.columns, scores.T)

    def undone(self, states: Tensor) -> Tensor:
        """Turn the scores back into the columns' own units."""
        if not len(self.columns):
            return states
        scores = states[:, self.columns].T
        knot_below = scores.floor().clamp(0, self.knots.shape[1] - 2).long()
        low = self.knots.gather(1, knot_below)
        high = self.knots.gather(1, knot_below + 1)
        cells = low.lerp(high, scores - knot_below).T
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
        column, label = torch.tensor(_outputs(log), dtype=torch.int64).reshape(-1, 2).T
        warp = Warp.of(log)
        states = warp(log.pool.states)
        spread, mean = torch.std_mean(states, dim=0, correction=0)

        # A column may vary only in rows that the pool lacks. Its range then stands for its spread.
        in_pool = Range(low=states.amin(dim=0), high=states.amax(dim=0))
        low, high = warp(torch.stack([log.totals.states.low, log.totals.states.high]))
        spread = spread.where(in_pool.varies, high - low)
        spread = spread.where(spread > 0, 1)
        return cls(column=column, label=label, mean=mean[column], spread=spread[column], warp=warp)

    @classmethod
    def standardising(cls, states: Tensor) -> "Scaler":
        """Return a scaler that takes every column for a number."""
        spread, mean = torch.std_mean(states, dim=0, correction=0)
        column = torch.arange(states.shape[1])
        no_warp = Warp(
            columns=torch.zeros(0, dtype=torch.int64),
            knots=states.new_zeros(0, 2),
            whole=torch.zeros(0, dtype=torch.bool),
        )
        return cls(
            column=column,
            label=torch.full_like(column, _NO_LABEL),
            mean=mean,
            spread=spread.where(spread > 0, 1),
            warp=no_warp,
        )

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


def _has_heavy_tails(cells: Floats) -> bool:
    values = np.unique(cells)
    span = int(_BULK * (len(values) - 1))
    bulk = (values[span:] - values[: len(values) - span]).min()
    return bool(0 < _HEAVY_TAILS * bulk < cells.std())


def _knots(cells: Floats) -> Floats:
    """Return the quantiles of a column's distinct values at evenly spaced normal scores."""
    values = np.unique(cells)
    count = len(values)
    lowest_score = ndtri(0.5 / count)
    ranks = ndtr(lowest_score * np.linspace(1, -1, _KNOTS)) * count - 0.5
    return np.asarray(np.interp(ranks, np.arange(count), values))


def _outputs(log: Log) -> list[tuple[int, int]]:
    """List the column and the label that each output of a scaler reads."""
    ranges = log.totals.states
    is_kept = ranges.varies if ranges.varies.any() else ranges.high > ranges.low
    if not is_kept.any():
        is_kept[0] = True  # a kernel needs a column, even if only the actions vary

    outputs = []
    for column, labels in enumerate(log.schema.category_counts):
        if labels > _MOST_LABELS:
            raise InputError(
                f"The state column {quoted(log.schema.names[column])} has {labels:,} different "
                f"labels, and beside numbers at most {_MOST_LABELS} are supported. If it is an id, "
                f"leave it out with {option('state')}."
            )
        if is_kept[column] and labels:
            outputs += [(column, label) for label in range(labels)]
        elif is_kept[column]:
            outputs.append((column, _NO_LABEL))
    if log.has_ids:  # they are read both as a number and as labels
        outputs += [(0, int(label)) for label in log.pool.states[:, 0].unique()]
    if len(outputs) > _MOST_COLUMNS:
        raise InputError(
            f"The state has {len(outputs):,} columns, and at most {_MOST_COLUMNS:,} are "
            "supported. Log an embedding in place of images or other wide observations."
        )
    return outputs
