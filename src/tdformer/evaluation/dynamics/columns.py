"""The kinds of column in an observation, and what can be known of them without a network."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tdformer.settings.tuning import Tuning
from tdformer.transitions.survey import Range


@dataclass(frozen=True, eq=False)
class Numbers:
    """`Numbers` are columns that move to slope · now + offset + spread · a network's output.

    A column that this explains exactly, such as a constant or a clock, has a spread of 0.
    """

    columns: Tensor
    slope: Tensor
    offset: Tensor
    spread: Tensor
    whole: Tensor

    @classmethod
    def of(cls, columns: Tensor, now: Tensor, after: Tensor, least: float) -> "Numbers":
        """Fit the columns' linear part. A slope that is within `least` of 1 is taken as 1."""
        now, after = now[:, columns], after[:, columns]
        centred, change = now - now.mean(dim=0), after - now
        slope = ((centred * change).sum(dim=0) / centred.square().sum(dim=0)).nan_to_num(0, 0, 0)
        slope = 1 + slope * (slope.abs() > least)
        rest = after - slope * now
        offset = rest.mean(dim=0)
        spread = (rest - offset).square().mean(dim=0).sqrt()
        spread *= spread > 1e-13 * after.abs().amax(dim=0)
        return cls(columns, slope, offset, spread, (after == after.round()).all(dim=0))

    def __getitem__(self, kept: Tensor) -> "Numbers":
        return Numbers(*(part[kept] for part in vars(self).values()))

    def standardised(self, now: Tensor, after: Tensor) -> Tensor:
        return (
            ((after[:, self.columns] - self.restored(now, 0)) / self.spread)
            .nan_to_num(0, 0, 0)
            .float()
        )

    def restored(self, now: Tensor, standardised: Tensor | float) -> Tensor:
        return self.slope * now[:, self.columns] + self.offset + self.spread * standardised


@dataclass(frozen=True, eq=False)
class Ties:
    """Ties are sums of columns that hardly vary, as in an embedding or a repeated sensor.

    The networks learn nothing along them, so errors there would pile up. They are kept in range.
    """

    columns: Tensor
    read: Tensor
    write: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, columns: Tensor, states: Tensor, tuning: Tuning) -> "Ties":
        states = states[:, columns]
        centred = states - states.mean(dim=0)
        spread = centred.square().mean(dim=0).sqrt()
        scaled = centred / (spread := spread.where(spread > 0, 1))
        variances, directions = torch.linalg.eigh(scaled.T @ scaled / len(states))
        thin = directions[
            :, (variances < tuning.tie * variances[-1:]) & (len(states) > len(columns))
        ]
        read = thin / spread[:, None]
        return cls(columns, read, thin.T * spread, *(states @ read).aminmax(dim=0))

    def restore(self, states: Tensor) -> None:
        sums = states[:, self.columns] @ self.read
        states[:, self.columns] += (sums.clamp(self.low, self.high) - sums) @ self.write


@dataclass(frozen=True, eq=False)
class Labels:
    """`Labels` are a column of few `values`.

    The networks add to the `logits` of the counted changes.
    """

    column: int
    values: Tensor
    logits: Tensor

    @classmethod
    def of(cls, column: int, values: Tensor, now: Tensor, after: Tensor) -> "Labels":
        size = len(values)
        blank = cls(column, values, values)
        pairs = blank.index(now) * size + blank.index(after)
        counts = torch.bincount(pairs, minlength=size**2).view(size, size)
        return replace(blank, logits=(counts + 0.1 / size).log().float())

    def index(self, states: Tensor) -> Tensor:
        between = (self.values[:-1] + self.values[1:]) / 2
        return torch.searchsorted(between, states[:, self.column].contiguous())


def walls_of(states: Tensor, tuning: Tuning) -> Range:
    """Return the values at which columns are clipped.

    An extreme value that recurs exactly is where a column is clipped. Others are no limit.
    """
    low, high = (
        x.where((states == x).sum(dim=0) >= tuning.least_examples, sign * torch.inf)
        for x, sign in zip(states.aminmax(dim=0), (-1, 1), strict=True)
    )
    return Range(low, high)


def linked_columns(
    now: Tensor, after: Tensor, actions: Tensor, outcomes: Tensor, tuning: Tuning
) -> Tensor:
    """Flag the columns that go with anything but their own last value. The others are *idle*.

    Hundreds of idle ones would drown the few that matter. Sizes are correlated too, which shows an
    even effect, or one that depends on the action.
    """
    width = now.shape[1]
    news = Numbers.of(torch.arange(width), now, after, 0).standardised(now, after)
    causes, effects = (_with_sizes(torch.cat(x, dim=1)) for x in ([now, actions], [news, outcomes]))
    linked = correlations(causes, effects).abs() > tuning.link_errors / len(now) ** 0.5
    as_cause, as_effect = (linked.any(dim=dim).view(2, -1).any(dim=0)[:width] for dim in (1, 0))
    return torch.logical_or(as_cause, as_effect)


def correlations(these: Tensor, those: Tensor) -> Tensor:
    """Return the correlation of each of these columns with each of those.

    A constant one has none.
    """
    left, right = (normalize(x - x.mean(dim=0), dim=0).float() for x in (these, those))
    return left.T @ right


def _with_sizes(columns: Tensor) -> Tensor:
    return torch.cat([columns, (columns - columns.mean(dim=0)).abs()], dim=1)
