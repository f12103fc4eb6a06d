"""The agent's context is every step that it has seen."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.control.agent.spaces import Actions, Column, as_points


class Steps(NamedTuple):
    """Steps have states as points, and actions as the agent encodes them.

    The next state of a termination is NaN if a log did not have it.
    """

    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor
    terminated: Tensor
    is_first: Tensor


class Experience:
    """Experience is kept as it was given, in a table with room to grow."""

    def __init__(self, columns: tuple[Column, ...], actions: Actions) -> None:
        self.columns = columns
        self.actions = actions
        self._count = 0
        self._edges = np.cumsum([len(columns), len(actions.columns), 1, len(columns), 1])
        self._table = np.zeros((0, self._edges[-1] + 1))

    def __len__(self) -> int:
        return self._count

    @property
    def table(self) -> NDArray[np.float64]:
        """Each row has an observation, action, reward, next observation and the two flags."""
        return self._table[: self._count]

    def extend(self, rows: NDArray[np.float64]) -> None:
        """An episode that the new rows do not go on with counts as cut off."""
        count = self._count + len(rows)
        width, _, start, stop, _ = self._edges
        if self._count and not (last := self.table[-1])[-2:].any():
            last[-1] = not np.array_equal(last[start:stop], rows[0, :width])
        if count > len(self._table):
            self._table = np.pad(self.table, ((0, 2 * count - self._count), (0, 0)))
        self._table[self._count : count], self._count = rows, count

    def arrays(self) -> dict[str, NDArray[Any]]:
        """The arrays have the D4RL layout. An episode that is still running counts as cut off."""
        states, actions, rewards, after, ends, cuts = np.split(self.table.copy(), self._edges, 1)
        cuts[-1:] = 1
        return {
            "observations": states,
            "actions": actions,
            "rewards": rewards[:, 0],
            "next_observations": after,
            "terminals": ends[:, 0] > 0,
            "timeouts": cuts[:, 0] > ends[:, 0],
        }

    def steps(self, rows: NDArray[np.int64]) -> Steps:
        parts = map(torch.from_numpy, np.split(self.table[rows], self._edges, axis=1))
        states, actions, rewards, after, ends, _ = parts
        is_first = torch.from_numpy(self.table[rows - 1, -2:].any(axis=1) | (rows == 0))
        states, after = (as_points(self.columns, x) for x in (states, after))
        taken = self.actions.encoded(actions)
        return Steps(states, taken, rewards[:, 0], after, ends[:, 0] > 0, is_first)

    @property
    def episodes(self) -> int:
        return int(self.table[:, -2:].any(axis=1).sum())

    @property
    def longest_episode(self) -> int:
        lasts = np.flatnonzero(self.table[:, -2:].any(axis=1))
        return int(np.diff(lasts, prepend=-1, append=self._count - 1).max())
