"""With discrete states and actions, attention is exact: a query sees the steps of its own pair.

A layer is then the backup V(s) ← max_a mean(r + γ V(s')) over those steps.
"""

import math
from collections import Counter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.control.agent.experience import Experience
from tdformer.control.agent.spaces import MOST_ACTIONS, Actions, Column
from tdformer.control.agent.tuning import TUNING
from tdformer.support.storage import Description, Tensors

Floats = NDArray[np.float64]
_END = -1  # the next state of a termination


class TableLearner:
    """It tries each action of a state first, and then adds a bonus that falls with the visits."""

    def __init__(self, experience: Experience, gamma: float, seed: int) -> None:
        self._experience = experience
        self._gamma = gamma
        self._shape = experience.actions.labels.tolist()
        self._width = math.prod(self._shape)
        self._states: dict[bytes, int] = {}
        self._moves: Counter[tuple[int, int]] = Counter()  # from a pair to a state
        self._visits: Counter[int] = Counter()
        self._earned: Counter[int] = Counter()
        self._range = (0.0, 0.0)  # of the rewards, with the nothing that follows a termination
        self._read = self._planned = self._settled = 0
        self._bold = self._cautious = np.zeros((0, self._width))

    @staticmethod
    def suits(columns: tuple[Column, ...], actions: Actions) -> bool:
        joint = math.prod(x.labels for x in actions.columns)
        return all(x.labels for x in columns) and 0 < joint <= MOST_ACTIONS

    def update(self) -> None:
        self._count()
        if self._read >= self._planned + TUNING.table_steps + len(self._moves) // 100:
            layers = TUNING.table_layers * (1 + (self._read - self._planned) // 100)
            self._bold = self._backed_up(self._bold, min(layers, TUNING.final_layers), True)
            self._planned = self._read

    def explore(self, observations: Tensor, rng: np.random.Generator) -> Tensor:
        worth = self._rows(self._bold, observations)
        for row, state in zip(worth, self._found(observations), strict=True):
            tried = [self._visits[state * self._width + a] > 0 for a in range(self._width)]
            row[~np.array(tried)] = np.inf
        is_best = worth == worth.max(axis=1, keepdims=True)
        return self._encoded((is_best + rng.random(worth.shape)).argmax(axis=1))

    def settle(self, least_new: int = 1) -> None:
        if self._read >= self._settled + least_new:
            self._cautious = self._backed_up(self._bold[:0], TUNING.final_layers, False)
            self._settled = self._read

    def exploit(self, observations: Tensor) -> Tensor:
        self.settle()
        return self._encoded(self._rows(self._cautious, observations).argmax(axis=1))

    def stored(self) -> tuple[Description, Tensors]:
        tables = {"bold": self._bold, "cautious": self._cautious}
        steps = {"planned": self._planned, "settled": self._settled}
        return steps, {name: torch.from_numpy(x) for name, x in tables.items()}

    def restore(self, description: Description, tensors: Tensors) -> None:
        self._count()
        self._planned = description["planned"]
        self._settled = description["settled"]
        self._bold = tensors["bold"].numpy()
        self._cautious = tensors["cautious"].numpy()

    def _count(self) -> None:
        states = self._states
        width = len(self._experience.columns)
        origin = [x.low for x in self._experience.actions.columns]
        for row in self._experience.table[self._read :] + 0.0:  # which has no −0
            now, action, reward, after = np.split(row[:-2], [width, -width - 1, -width])
            taken = int(np.ravel_multi_index((action - origin).astype(int), self._shape))
            pair = states.setdefault(now.tobytes(), len(states)) * self._width + taken
            later = _END if row[-2] else states.setdefault(after.tobytes(), len(states))
            self._moves[pair, later] += 1
            self._visits[pair] += 1
            self._earned[pair] += reward[0]
            self._range = min(self._range[0], reward[0]), max(self._range[1], reward[0])
        self._read = len(self._experience)

    def _backed_up(self, earlier: Floats, layers: int, is_bold: bool) -> Floats:
        """Q after that many layers. An untried action is the best if bold, and else the worst."""
        size = len(self._states) * self._width
        low, high = self._range
        pair, later = np.array(list(self._moves)).T
        counts = np.array(list(self._moves.values()))
        visits = np.bincount(pair, counts, size)
        earned = np.zeros(size)
        earned[list(self._earned)] = list(self._earned.values())
        chances = counts / visits[pair]
        scale = (high - low) or 1.0
        # One surprise, as large as any so far, may be hidden among a pair's visits.
        bonus = is_bold * scale / (visits + 1) ** 2
        rewards = earned / visits.clip(min=1) + bonus
        untried = (high + scale if is_bold else low) / (1 - self._gamma)
        values = np.full(len(self._states) + 1, untried * is_bold)
        values[: len(earlier)] = earlier.max(axis=1)
        values[_END] = 0
        for _ in range(layers):
            worth = rewards + self._gamma * np.bincount(pair, chances * values[later], size)
            table: Floats = np.where(visits > 0, worth, untried).reshape(-1, self._width)
            if np.abs(table.max(axis=1) - values[:-1]).max() < 1e-9 * scale:
                break
            values[:-1] = table.max(axis=1)
        return table

    def _found(self, observations: Tensor) -> list[int]:
        unseen = len(self._states)
        return [self._states.get(row.tobytes(), unseen) for row in observations.numpy() + 0.0]

    def _rows(self, table: Floats, observations: Tensor) -> Floats:
        blank = np.zeros(self._width)
        return np.array([table[i] if i < len(table) else blank for i in self._found(observations)])

    def _encoded(self, joint: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(np.column_stack(np.unravel_index(joint, self._shape))).float()
