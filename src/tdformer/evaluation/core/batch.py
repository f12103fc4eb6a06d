"""A piece of a log as tokens that know their episodes."""

from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.logs.columns import Flags
from tdformer.td.context import Context


@dataclass(frozen=True)
class Returns:
    """An n-step return for each episode: earned + weight · V(token), with V at that stage.

    With a horizon, stage h is the value over h + 1 steps. `first` is the episode's first token.
    """

    earned: Tensor
    weight: Tensor
    stage: Tensor
    token: Tensor
    first: Tensor

    @classmethod
    def from_start(cls, first: Tensor, horizon: int | None) -> "Returns":
        """With n = 0."""
        ones = torch.ones(len(first), dtype=torch.float64)
        return cls(0 * ones, ones, torch.full_like(first, (horizon or 1) - 1), first, first)

    def __getitem__(self, episodes: Flags) -> "Returns":
        return Returns(*(part[torch.from_numpy(episodes)] for part in vars(self).values()))


@dataclass(frozen=True, eq=False)
class Batch(Context):
    """A context that knows where its tokens came from.

    Attributes:
        unit: each token's independent unit, as a hash.
        row: its row of the log. A final state has the row that led to it.
        columns: those that the log keeps, for each token.
        has_columns: false for a final state that is no row of the log.
        starts: the 0-step return of each episode that starts here: its first state's value.
        tails: its longest one: all that it earned, and the value of where it was cut off.
        start_sets: masks over those episodes: all of them, and then each segment.
    """

    unit: Tensor
    row: Tensor
    columns: dict[str, NDArray[Any]]
    has_columns: Flags
    starts: Returns
    tails: Returns
    start_sets: list[Flags]

    def returns(self, on_policy: bool) -> list[Returns]:
        """The means to be estimated. Logged rewards say nothing of another policy's return."""
        kinds = (self.starts, self.tails) if on_policy else (self.starts,)
        return [kind[episodes] for episodes in self.start_sets for kind in kinds]
