"""A piece of a log as tokens that know their episodes."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.logs.columns import Flags
from tdformer.td.context import Context


@dataclass(frozen=True)
class Returns:
    """`Returns` hold each episode's n-step return, earned + weight · V(token), at a stage.

    With a horizon, stage h is the value over h + 1 steps. `first` is the episode's first token.
    `earned` has a column for each amount, or a single one that stands for all.
    """

    earned: Tensor
    weight: Tensor
    stage: Tensor
    token: Tensor
    first: Tensor

    @classmethod
    def from_start(cls, first: Tensor, horizon: int | None) -> "Returns":
        """Return the 0-step returns, which are the values of the first tokens."""
        return cls(
            earned=torch.zeros(len(first), 1, dtype=torch.float64),
            weight=torch.ones(len(first), dtype=torch.float64),
            stage=torch.full_like(first, (horizon or 1) - 1),
            token=first,
            first=first,
        )


@dataclass(frozen=True, eq=False)
class Batch(Context):
    """A batch is a context that knows where its tokens came from.

    Attributes:
        amounts: the reward and then each further outcome, (tokens, amounts).
        unit: each token's independent unit, as a hash.
        episode: the row of its episode's first step.
        row: its row of the log. A final state has the row that led to it.
        columns: those that the log keeps, for each token.
        has_columns: false for a final state that is no row of the log.
        starts: the 0-step return of each episode that starts here: its first state's value.
        tails: its longest one: all that it earned, and the value of where it was cut off.
    """

    amounts: Tensor
    unit: Tensor
    episode: Tensor
    step: Tensor
    row: Tensor
    columns: dict[str, NDArray[Any]]
    has_columns: Flags
    starts: Returns
    tails: Returns

    def returns(self, on_policy: bool) -> list[Returns]:
        """Return the means to be estimated.

        Logged rewards say nothing of another policy's return.
        """
        return [self.starts, self.tails] if on_policy else [self.starts]


@dataclass(frozen=True)
class Episodes:
    """`Episodes` hold whole episodes' returns. Those with the lowest `lots` stand for a large log.

    Attributes:
        weights: their sample weights, times any importance weights.
        left: the discount at which each was cut off. Its return has the mean of what follows.
    """

    lots: Tensor
    episodes: Tensor
    units: Tensor
    returns: Tensor
    weights: Tensor
    left: Tensor
    most: int

    def __add__(self, other: "Episodes") -> "Episodes":
        theirs = other._columns()
        both = {name: torch.cat([ours, theirs[name]]) for name, ours in self._columns().items()}
        return Episodes(**both, most=self.most).drawn()

    def drawn(self) -> "Episodes":
        """Keep at most `most` episodes, those with the lowest lots."""
        kept = self.lots.argsort(stable=True)[: self.most]
        columns = {name: column[kept] for name, column in self._columns().items()}
        return Episodes(**columns, most=self.most)

    def _columns(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}


@dataclass(frozen=True)
class UnitSums:
    """Each row of `sums` belongs to one of the `units`, which are hashes modulo `modulus`.

    A row is of one of the `episodes`. Without those, it is of its whole unit, which bounds memory.
    """

    modulus: int
    units: Tensor
    sums: Tensor
    episodes: Tensor | None = None

    def __add__(self, other: "UnitSums") -> "UnitSums":
        units = torch.cat([self.units, other.units])
        sums = torch.cat([self.sums, other.sums])
        both = UnitSums(min(self.modulus, other.modulus), units, sums)
        if self.episodes is None or other.episodes is None:
            return both.pooled()
        return replace(both, episodes=torch.cat([self.episodes, other.episodes]))

    def pooled(self) -> "UnitSums":
        """Return the sums with one row for each unit."""
        units, row = (self.units % self.modulus).unique(return_inverse=True)
        sums = self.sums.new_zeros(len(units), *self.sums.shape[1:]).index_add_(0, row, self.sums)
        return UnitSums(self.modulus, units, sums)
