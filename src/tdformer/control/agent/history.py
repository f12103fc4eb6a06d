"""What came before the present in an episode, and all that a learner is told when it acts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

LONGEST_WINDOW = 32  # earlier steps that the agent remembers


class History(NamedTuple):
    """A history has the L earlier steps of N episodes, from the latest back, in the task's units.

    Before an episode began, the observation is taken to have been its first, and the action is NaN.

    Attributes:
        observations: (N, L, d).
        actions: (N, L, k).
    """

    observations: Tensor
    actions: Tensor

    @classmethod
    def at_start(cls, observations: Tensor, length: int, action_width: int) -> "History":
        """Return that of episodes which begin with these observations, (N, d)."""
        unknown = observations.new_full((1, 1, 1), torch.nan)
        return cls(
            observations=observations[:, None].expand(-1, length, -1),
            actions=unknown.expand(len(observations), length, action_width),
        )

    def after(self, observations: Tensor, actions: Tensor) -> "History":
        """Return the history one step later, when those actions were taken there."""
        return History(
            observations=torch.cat([observations[:, None], self.observations], dim=1)[:, :-1],
            actions=torch.cat([actions[:, None], self.actions], dim=1)[:, :-1],
        )

    def among(self, rows: Tensor | slice) -> "History":
        return History(self.observations[rows], self.actions[rows])

    def latest(self, length: int) -> "History":
        return History(self.observations[:, :length], self.actions[:, :length])


@dataclass(frozen=True, eq=False)
class Situation:
    """A situation is where N episodes stand, in the task's units.

    Attributes:
        observations: (N, d).
        suggested: the baseline's actions, (N, k). None if there is no baseline.
    """

    observations: Tensor
    history: History
    suggested: Tensor | None = None

    def __len__(self) -> int:
        return len(self.observations)

    def split(self, size: int) -> Iterator["Situation"]:
        """Yield it in parts of at most that many episodes."""
        for first in range(0, len(self), size):
            rows = slice(first, first + size)
            suggested = None if self.suggested is None else self.suggested[rows]
            yield Situation(self.observations[rows], self.history.among(rows), suggested)
