"""The agent's context is every step that it has seen."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.control.agent.actions import Actions
from tdformer.control.agent.history import History
from tdformer.control.agent.spaces import Column

Floats = NDArray[np.float64]


class Rows(NamedTuple):
    """Rows are N steps in the task's own units. Side by side, the fields make the stored table.

    Attributes:
        observations, next_observations: (N, d). That after a termination may be NaN.
        actions: (N, k).
        rewards, terminated, truncated: (N,). A flag is 0 or 1.
    """

    observations: NDArray[Any]
    actions: NDArray[Any]
    rewards: NDArray[Any]
    next_observations: NDArray[Any]
    terminated: NDArray[Any]
    truncated: NDArray[Any]

    @property
    def is_last(self) -> NDArray[Any]:
        """Flag the steps that ended an episode, in either way."""
        return (self.terminated > 0) | (self.truncated > 0)


class Experience:
    """Experience is kept as it was given, in a table with room to grow."""

    def __init__(self, columns: tuple[Column, ...], actions: Actions) -> None:
        self.columns = columns
        self.actions = actions
        self._count = 0
        self._table = np.zeros((0, 2 * len(columns) + len(actions.columns) + 3))

    def __len__(self) -> int:
        return self._count

    @property
    def table(self) -> Floats:
        """Return a row for each step, with the fields of `Rows`."""
        return self._table[: self._count]

    @property
    def episodes(self) -> int:
        """Return how many have ended."""
        return int(self.fields(self.table).is_last.sum())

    @property
    def longest_episode(self) -> int:
        last_steps = np.flatnonzero(self.fields(self.table).is_last)
        return int(np.diff(last_steps, prepend=-1, append=self._count - 1).max())

    @property
    def steps_before(self) -> NDArray[np.int64]:
        """Return the number of earlier steps in each one's episode."""
        rows = np.arange(self._count)
        firsts: NDArray[np.int64] = np.maximum.accumulate(rows * self.is_first(rows).numpy())
        return rows - firsts

    def fields(self, table: Floats) -> Rows:
        """Return views of the parts of some rows of the table."""
        width = len(self.columns)
        reward_column = width + len(self.actions.columns)
        return Rows(
            observations=table[:, :width],
            actions=table[:, width:reward_column],
            rewards=table[:, reward_column],
            next_observations=table[:, reward_column + 1 : -2],
            terminated=table[:, -2],
            truncated=table[:, -1],
        )

    def extend(self, table: Floats) -> None:
        """Add those rows. An episode that they do not go on with counts as cut off."""
        latest = self.fields(self.table[-1:])
        if self._count and not latest.is_last[0]:
            first_observation = self.fields(table).observations[0]
            latest.truncated[0] = not np.array_equal(latest.next_observations[0], first_observation)

        count = self._count + len(table)
        if count > len(self._table):
            self._table = np.pad(self.table, ((0, 2 * count - self._count), (0, 0)))
        self._table[self._count : count] = table
        self._count = count

    def cut_off(self) -> None:
        """End the episode that is running."""
        latest = self.fields(self.table[-1:])
        latest.truncated[~latest.is_last] = 1

    def running_episode(self) -> Floats:
        """Return the rows of the table that follow the last end of an episode."""
        ends = np.flatnonzero(self.fields(self.table).is_last)
        return self.table[ends[-1] + 1 :] if len(ends) else self.table

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return a copy in the D4RL layout. An episode that is still running counts as cut off."""
        steps = self.fields(self.table.copy())
        steps.truncated[-1:] = 1
        return {
            "observations": steps.observations,
            "actions": steps.actions,
            "rewards": steps.rewards,
            "next_observations": steps.next_observations,
            "terminals": steps.terminated > 0,
            "timeouts": steps.truncated > steps.terminated,
        }

    def history(self, rows: NDArray[np.int64], length: int) -> History:
        """Return that many steps before each of those, within its episode."""
        steps = self.fields(self.table)
        lags = np.arange(1, length + 1)
        known = self.steps_before[rows, None]
        earlier = rows[:, None] - np.minimum(lags, known)
        actions = np.where((lags <= known)[..., None], steps.actions[earlier], np.nan)
        return History(torch.from_numpy(steps.observations[earlier]), torch.from_numpy(actions))

    def is_first(self, rows: NDArray[np.int64]) -> Tensor:
        """Flag those of the steps that began an episode."""
        follows_an_end = self.fields(self.table).is_last[rows - 1]
        return torch.from_numpy(follows_an_end | (rows == 0))
