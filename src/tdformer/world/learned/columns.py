"""The kinds of column in an observation, and what can be known of them without a network.

Throughout, `now` and `after` are the observations before and after some steps, (N, d).
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from tdformer.settings.thresholds import LEAST_EXAMPLES

FEW_VALUES = 8  # a column with no more is a flag or a level, and has no values between
LINK_ERRORS = 4.5  # standard errors of a correlation; chance passes that for 1% of 400 columns
_FORGETFUL = 0.3  # a column that loses less than this in a step is learned as a change
_THINNEST = 3e-3  # of the largest principal variance: a direction that only repeats others
_SCREENED_FROM = 50  # columns; the networks themselves see past fewer idle ones


@dataclass(frozen=True, eq=False)
class Numbers:
    """Numbers are `columns` that move to slope · now + offset + spread · a standardised move.

    One that the first two terms explain exactly, such as a constant or a clock, has a spread of 0.
    One that is `whole` was always a whole number.
    """

    columns: Tensor
    slope: Tensor
    offset: Tensor
    spread: Tensor
    whole: Tensor

    @classmethod
    def fit(cls, columns: Tensor, now: Tensor, after: Tensor, near_one: float = 0.0) -> "Numbers":
        """Regress each column on its own last value. A slope within `near_one` of 1 is 1."""
        now, after = now[:, columns], after[:, columns]
        centred = now - now.mean(dim=0)
        pull = (centred * (after - now)).sum(dim=0) / centred.square().sum(dim=0)
        pull = pull.nan_to_num(0, 0, 0)
        slope = 1 + pull * (pull.abs() > near_one)
        rest = after - slope * now
        offset = rest.mean(dim=0)
        spread = (rest - offset).square().mean(dim=0).sqrt()
        spread *= spread > 1e-13 * after.abs().amax(dim=0)
        return cls(columns, slope, offset, spread, whole=(after == after.round()).all(dim=0))

    def __len__(self) -> int:
        return len(self.columns)

    def standardised(self, now: Tensor, after: Tensor) -> Tensor:
        """Return the standardised moves, (N, these columns), in float32."""
        moves = (after.index_select(1, self.columns) - self._trend(now)) / self.spread
        return moves.nan_to_num_(0, 0, 0).float()

    def moved(self, now: Tensor, standardised: Tensor) -> Tensor:
        """Return these columns after those moves."""
        return self._trend(now).addcmul_(self.spread, standardised.double())

    def rounded(self, numbers: Tensor) -> Tensor:
        return numbers.round().where(self.whole, numbers) if self._has_whole else numbers

    def _trend(self, now: Tensor) -> Tensor:
        return torch.addcmul(self.offset, self.slope, now.index_select(1, self.columns))

    @cached_property
    def _has_whole(self) -> bool:
        return bool(self.whole.any())


@dataclass(frozen=True, eq=False)
class Constraints:
    """Constraints are what the logged numbers always kept to, and imagined ones are held to.

    *Ties* are sums of columns that hardly vary, as in an embedding or a repeated sensor. Nothing is
    learned along them, so errors there would pile up. *Walls* are where a column is clipped.

    Attributes:
        to_ties, from_ties: map numbers to the sums, and a change of those back.
        low_wall, high_wall: infinite where there is none.
    """

    to_ties: Tensor
    from_ties: Tensor
    low_tie: Tensor
    high_tie: Tensor
    low_wall: Tensor
    high_wall: Tensor

    @classmethod
    def fit(cls, numbers: Tensor) -> "Constraints":
        rows, width = numbers.shape
        centred = numbers - numbers.mean(dim=0)
        spread = centred.square().mean(dim=0).sqrt()
        spread = spread.where(spread > 0, 1)
        scaled = centred / spread
        variances, directions = torch.linalg.eigh(scaled.T @ scaled / rows)
        thin = directions[:, (variances < _THINNEST * variances[-1:]) & (rows > width)]
        to_ties = thin / spread[:, None]
        low_tie, high_tie = (numbers @ to_ties).aminmax(dim=0)
        low, high = numbers.aminmax(dim=0)
        return cls(
            to_ties=to_ties,
            from_ties=thin.T * spread,
            low_tie=low_tie,
            high_tie=high_tie,
            low_wall=low.where(_piles_up(low, numbers), -torch.inf),
            high_wall=high.where(_piles_up(high, numbers), torch.inf),
        )

    def without_ties(self) -> "Constraints":
        return replace(
            self,
            to_ties=self.to_ties[:, :0],
            from_ties=self.from_ties[:0],
            low_tie=self.low_tie[:0],
            high_tie=self.high_tie[:0],
        )

    def __call__(self, numbers: Tensor) -> Tensor:
        if len(self.low_tie):
            sums = numbers @ self.to_ties
            excess = sums - sums.clamp(self.low_tie, self.high_tie)
            numbers = torch.addmm(numbers, excess, self.from_ties, alpha=-1)
        return numbers.clamp(self.low_wall, self.high_wall)


def _piles_up(extreme: Tensor, numbers: Tensor) -> Tensor:
    """Flag the extremes that recur far more than the next value, as a rounded one would not."""
    gaps = (numbers - extreme).abs()
    is_next = gaps == gaps.masked_fill(gaps == 0, torch.inf).amin(dim=0)
    return (gaps == 0).sum(dim=0) >= LEAST_EXAMPLES * is_next.sum(dim=0).clamp(min=1)


@dataclass(frozen=True, eq=False)
class Labels:
    """Labels are a `column` of few sorted `values`.

    `logits[i, j]` is the logarithm of how often value i was followed by value j.
    """

    column: int
    values: Tensor
    logits: Tensor

    @classmethod
    def fit(cls, column: int, now: Tensor, after: Tensor, weights: Tensor | None) -> "Labels":
        values = _values_of(column, now, after)
        size = len(values)
        pairs = _nearest(values, now[:, column]) * size + _nearest(values, after[:, column])
        counts = torch.bincount(pairs, weights, minlength=size**2).view(size, size)
        return cls(column, values, logits=(counts + 0.1 / size).log().float())

    def __len__(self) -> int:
        return len(self.values)

    def index(self, observations: Tensor) -> Tensor:
        """Return the place of each one's label among the values, (N,)."""
        return _nearest(self.values, observations[:, self.column])

    def change(self, now: Tensor, after: Tensor) -> Tensor:
        """Return 1 for the label that was gained and −1 for the one lost, (N, values)."""
        return one_hot(self.index(after), len(self)) - one_hot(self.index(now), len(self))


def _values_of(column: int, now: Tensor, after: Tensor) -> Tensor:
    return torch.from_numpy(np.unique(torch.cat([now[:, column], after[:, column]])))


def _nearest(values: Tensor, cells: Tensor) -> Tensor:
    return torch.searchsorted((values[:-1] + values[1:]) / 2, cells.contiguous())


@dataclass(frozen=True, eq=False, kw_only=True)
class Columns:
    """Each column of an observation is of one of four kinds.

    Attributes:
        learned: the numbers whose moves are learned. The `constraints` are theirs.
        plain: the numbers that follow their own last value, exactly or with noise of their own.
        exogenous: the places of those that take their logged values.
        carries: the second half of the columns flag those of the first that keep their last value.
    """

    learned: Numbers
    constraints: Constraints
    plain: Numbers
    labels: tuple[Labels, ...]
    exogenous: Tensor
    carries: bool

    @classmethod
    def fit(
        cls,
        now: Tensor,
        after: Tensor,
        *,
        weights: Tensor | None,
        are_names: list[bool],
        is_idle: Tensor,
        is_exogenous: Tensor,
        carries: bool,
    ) -> "Columns":
        """Sort the columns. Those that `are_names` have no values between the logged ones."""
        labels, others = [], []
        for column, is_name in enumerate(are_names):
            if is_exogenous[column]:
                continue
            has_few = is_name or len(_values_of(column, now, after)) <= FEW_VALUES
            if has_few and (now[:, column] != after[:, column]).any():
                labels.append(Labels.fit(column, now, after, weights))
            else:
                others.append(column)
        numbers = torch.tensor(others, dtype=torch.int64)
        is_plain = is_idle[numbers] | (Numbers.fit(numbers, now, after).spread == 0)
        learned = numbers[~is_plain]
        return cls(
            learned=Numbers.fit(learned, now, after, near_one=_FORGETFUL),
            constraints=Constraints.fit(after[:, learned]),
            plain=Numbers.fit(numbers[is_plain], now, after),
            labels=tuple(labels),
            exogenous=is_exogenous.nonzero()[:, 0],
            carries=carries,
        )

    def move(self, now: Tensor, after: Tensor) -> Tensor:
        """Return the moves, as standardised learned numbers and then the changes of labels."""
        changes = [label.change(now, after) for label in self.labels]
        return torch.cat([self.learned.standardised(now, after), *changes], dim=1)

    def is_measured(self, after: Tensor) -> Tensor:
        """Flag the cells that were measured, and not carried forward, (N, d)."""
        measured = torch.ones(after.shape, dtype=torch.bool)
        if self.carries:
            half = after.shape[1] // 2
            measured[:, :half] = after[:, half:] <= 0
        return measured


def idle_columns(now: Tensor, after: Tensor, actions: Tensor, outcomes: Tensor) -> Tensor:
    """Flag the columns that go with nothing but their own last value, (d,).

    Hundreds of those would drown the few that matter. Sizes are correlated too, which shows an even
    effect, or one that depends on the action.
    """
    rows, width = now.shape
    if width < _SCREENED_FROM:
        return torch.zeros(width, dtype=torch.bool)
    news = Numbers.fit(torch.arange(width), now, after).standardised(now, after)
    causes = _with_sizes(torch.cat([now, actions], dim=1))
    effects = _with_sizes(torch.cat([news, outcomes], dim=1))
    linked = correlations(causes, effects).abs() > LINK_ERRORS / rows**0.5
    is_cause = linked.any(dim=1).view(2, -1).any(dim=0)[:width]
    is_effect = linked.any(dim=0).view(2, -1).any(dim=0)[:width]
    is_linked: Tensor = is_cause | is_effect
    return ~is_linked


def correlations(these: Tensor, those: Tensor) -> Tensor:
    """Return the correlation of each of these columns with each of those. A constant has none."""
    left, right = (normalize(x - x.mean(dim=0), dim=0).float() for x in (these, those))
    products: Tensor = left.T @ right
    return products


def _with_sizes(columns: Tensor) -> Tensor:
    return torch.cat([columns, (columns - columns.mean(dim=0)).abs()], dim=1)
