"""With discrete states and actions, attention is exact: a query sees the steps of its own pair.

A layer is then the backup V(s) ← max_a mean(r + γ V(s')) over those steps. States are numbered as
they appear. An action is one number for all its columns, and a *pair* is state × actions + action.
"""

import math
from collections import Counter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.control.agent.actions import MOST_ACTIONS, Actions
from tdformer.control.agent.experience import Experience
from tdformer.control.agent.spaces import Column
from tdformer.support.storage import Description, Tensors

Floats = NDArray[np.float64]

_END = -1  # the next state of a termination
_LEAST_STEPS = 10  # between two bold plans
_MOVES_PER_STEP = 100  # kinds of transition, for each further step between them
_LAYERS = 30  # of a bold plan, which goes on from the last
_STEPS_PER_LAYERS = 100  # new ones, for as many layers again
_MOST_LAYERS = 2000
_TOLERANCE = 1e-9  # of the rewards' range; the layers stop at a smaller change


class TableLearner:
    """It tries each action of a state first, and then adds a bonus that falls with the visits.

    Both of its plans are tables of Q, (states, actions).
    """

    def __init__(self, experience: Experience, *, gamma: float) -> None:
        self._experience = experience
        self._gamma = gamma
        self._action_shape = experience.actions.labels.tolist()
        self._action_count = math.prod(self._action_shape)

        self._state_numbers: dict[bytes, int] = {}
        self._moves: Counter[tuple[int, int]] = Counter()  # from a pair to a state
        self._visits: Counter[int] = Counter()  # of each pair
        self._total_rewards: Counter[int] = Counter()  # likewise
        self._lowest_reward = 0.0  # the range includes the nothing that follows a termination
        self._highest_reward = 0.0
        self._steps_counted = 0

        self._bold = np.zeros((0, self._action_count))
        self._cautious = np.zeros((0, self._action_count))
        self._steps_behind_bold = 0
        self._steps_behind_cautious = 0

    @staticmethod
    def suits(columns: tuple[Column, ...], actions: Actions) -> bool:
        action_count = math.prod(column.labels for column in actions.columns)
        return all(column.labels for column in columns) and 0 < action_count <= MOST_ACTIONS

    def update(self) -> None:
        self._count_new_steps()
        new_steps = self._steps_counted - self._steps_behind_bold
        if new_steps >= _LEAST_STEPS + len(self._moves) // _MOVES_PER_STEP:
            layers = min(_LAYERS * (1 + new_steps // _STEPS_PER_LAYERS), _MOST_LAYERS)
            self._bold = self._bold_plan(layers)
            self._steps_behind_bold = self._steps_counted

    def explore(self, observations: Tensor, rng: np.random.Generator) -> Tensor:
        states = self._numbers_of(observations)
        q = self._looked_up(self._bold, states)
        for row, state in zip(q, states, strict=True):
            pairs = range(state * self._action_count, (state + 1) * self._action_count)
            is_untried = np.array([self._visits[pair] == 0 for pair in pairs])
            row[is_untried] = np.inf
        is_best = q == q.max(axis=1, keepdims=True)
        tie_breaks = rng.random(q.shape)
        return self._encoded((is_best + tie_breaks).argmax(axis=1))

    def settle(self, least_new: int = 1) -> None:
        if self._steps_counted >= self._steps_behind_cautious + least_new:
            self._cautious = self._cautious_plan()
            self._steps_behind_cautious = self._steps_counted

    def exploit(self, observations: Tensor) -> Tensor:
        self.settle()
        q = self._looked_up(self._cautious, self._numbers_of(observations))
        return self._encoded(q.argmax(axis=1))

    def stored(self) -> tuple[Description, Tensors]:
        steps = {"planned": self._steps_behind_bold, "settled": self._steps_behind_cautious}
        plans = {"bold": torch.from_numpy(self._bold), "cautious": torch.from_numpy(self._cautious)}
        return steps, plans

    def restore(self, description: Description, tensors: Tensors) -> None:
        self._count_new_steps()
        self._steps_behind_bold = description["planned"]
        self._steps_behind_cautious = description["settled"]
        self._bold = tensors["bold"].numpy()
        self._cautious = tensors["cautious"].numpy()

    def _count_new_steps(self) -> None:
        experience = self._experience
        steps = experience.fields(experience.table[self._steps_counted :])
        first_labels = [column.low for column in experience.actions.columns]
        for observation, action, reward, following, terminated, _ in zip(*steps, strict=True):
            taken = np.ravel_multi_index((action - first_labels).astype(int), self._action_shape)
            pair = self._numbered(observation) * self._action_count + int(taken)
            next_state = _END if terminated else self._numbered(following)
            self._moves[pair, next_state] += 1
            self._visits[pair] += 1
            self._total_rewards[pair] += reward
            self._lowest_reward = min(self._lowest_reward, reward)
            self._highest_reward = max(self._highest_reward, reward)
        self._steps_counted = len(experience)

    @property
    def _reward_range(self) -> float:
        return (self._highest_reward - self._lowest_reward) or 1.0

    def _bold_plan(self, layers: int) -> Floats:
        """An untried action is the best, and a tried one may still hide a large surprise."""
        untried = (self._highest_reward + self._reward_range) / (1 - self._gamma)
        values = np.full(len(self._state_numbers), untried)
        values[: len(self._bold)] = self._bold.max(axis=1)
        return self._backed_up(values, layers=layers, untried=untried, surprise=self._reward_range)

    def _cautious_plan(self) -> Floats:
        """An untried action is the worst."""
        untried = self._lowest_reward / (1 - self._gamma)
        values = np.zeros(len(self._state_numbers))
        return self._backed_up(values, layers=_MOST_LAYERS, untried=untried, surprise=0.0)

    def _backed_up(self, values: Floats, *, layers: int, untried: float, surprise: float) -> Floats:
        """Return Q after that many layers, starting from the values (states,).

        A pair with n visits earns a bonus of surprise / (n + 1)². One with none is worth `untried`.
        """
        pair_count = len(values) * self._action_count
        pairs, next_states = np.array(list(self._moves)).T
        counts = np.array(list(self._moves.values()))
        visits = np.bincount(pairs, weights=counts, minlength=pair_count)
        chances = counts / visits[pairs]
        total_rewards = np.zeros(pair_count)
        total_rewards[list(self._total_rewards)] = list(self._total_rewards.values())
        rewards = total_rewards / visits.clip(min=1) + surprise / (visits + 1) ** 2

        values = np.append(values, 0.0)  # at `_END`
        for _ in range(layers):
            later = np.bincount(pairs, weights=chances * values[next_states], minlength=pair_count)
            by_pair = np.where(visits > 0, rewards + self._gamma * later, untried)
            q: Floats = by_pair.reshape(-1, self._action_count)
            best = q.max(axis=1)
            if np.abs(best - values[:_END]).max() < _TOLERANCE * self._reward_range:
                break
            values[:_END] = best
        return q

    def _numbered(self, observation: Floats) -> int:
        """Return the number of a state, which gets the next one if it is new."""
        return self._state_numbers.setdefault(_key(observation), len(self._state_numbers))

    def _numbers_of(self, observations: Tensor) -> list[int]:
        """All states that were never seen get the first unused number."""
        unseen = len(self._state_numbers)
        return [self._state_numbers.get(_key(row), unseen) for row in observations.numpy()]

    def _looked_up(self, plan: Floats, states: list[int]) -> Floats:
        """Return Q, (N, actions). It is 0 in a state that is newer than the plan."""
        blank = np.zeros(self._action_count)
        return np.array([plan[state] if state < len(plan) else blank for state in states])

    def _encoded(self, actions: NDArray[np.int64]) -> Tensor:
        columns = np.unravel_index(actions, self._action_shape)
        return torch.from_numpy(np.column_stack(columns)).float()


def _key(observation: Floats) -> bytes:
    return (observation + 0.0).tobytes()  # the sum has no −0
