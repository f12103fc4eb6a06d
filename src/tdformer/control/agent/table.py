"""With discrete states and actions, attention is exact: a query sees the steps of its own pair.

A layer is then the backup V(s) ← max_a mean(r + γ V(s')) over those steps. States are numbered as
they appear. An action is one number for all its columns, and a *pair* is state × actions + action.
"""

import math

import numpy as np
import torch
from torch import Tensor

from tdformer.control.agent.actions import MOST_ACTIONS, Actions
from tdformer.control.agent.experience import Experience
from tdformer.control.agent.guard import Unsafe, flags_on_arrival
from tdformer.control.agent.history import Situation
from tdformer.control.agent.learner import defers_to_baseline
from tdformer.control.agent.spaces import Column
from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.support.storage import Description, Tensors
from tdformer.world.counts import END, Counts

_Move = tuple[int, int, float, bool]  # a pair, the next state, the reward, and if that is unsafe

_LEAST_STEPS = 10  # between two bold plans
_MOVES_PER_STEP = 100  # kinds of transition, for each further step between them
_LAYERS = 30  # of a bold plan, which goes on from the last
_STEPS_PER_LAYERS = 100  # new ones, for as many layers again
_MOST_LAYERS = 2000
_TOLERANCE = 1e-9  # of the rewards' range; the layers stop at a smaller change
_UNSAFE_COST = 3  # of an unsafe step, in values of the rewards' range for ever; optimism is up to 2


class TableLearner:
    """It tries each action of a state first, and then adds a bonus that falls with the visits.

    Both of its plans are tables of Q, (states, actions).
    """

    window = 0

    def __init__(self, experience: Experience, *, unsafe: Unsafe | None, gamma: float) -> None:
        self._experience = experience
        self._unsafe = unsafe
        self._gamma = gamma
        self._action_shape = experience.actions.labels.tolist()
        self._action_count = math.prod(self._action_shape)

        self._state_numbers: dict[bytes, int] = {}
        self._tried_pairs: set[int] = set()
        self._kinds_of_move: set[tuple[int, int]] = set()
        self._new_moves: list[_Move] = []  # they join the counts when a plan needs them
        self._counts = _counted([])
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
        if new_steps >= _LEAST_STEPS + len(self._kinds_of_move) // _MOVES_PER_STEP:
            layers = min(_LAYERS * (1 + new_steps // _STEPS_PER_LAYERS), _MOST_LAYERS)
            self._bold = self._bold_plan(layers)
            self._steps_behind_bold = self._steps_counted

    def explore(self, situation: Situation, rng: np.random.Generator) -> Tensor:
        if situation.suggested is not None and defers_to_baseline(self._steps_counted, rng):
            return situation.suggested
        states = self._numbers_of(situation.observations)
        q = np.where(self._are_tried(states), self._looked_up(self._bold, states), np.inf)
        is_best = q == q.max(axis=1, keepdims=True)
        tie_breaks = rng.random(q.shape)
        return self._as_actions((is_best + tie_breaks).argmax(axis=1))

    def settle(self, least_new: int = 1) -> None:
        if self._steps_counted >= self._steps_behind_cautious + least_new:
            self._cautious = self._cautious_plan()
            self._steps_behind_cautious = self._steps_counted

    def exploit(self, situation: Situation) -> Tensor:
        """A baseline's action stays, unless it was tried in that state and another did better."""
        self.settle()
        states = self._numbers_of(situation.observations)
        q = self._looked_up(self._cautious, states)
        best = q.argmax(axis=1)
        if situation.suggested is None:
            return self._as_actions(best)
        rows = np.arange(len(states))
        suggested = self._action_numbers(situation.suggested.numpy())
        are_tried = self._are_tried(states)
        are_known = are_tried[rows, suggested] & are_tried[rows, best]
        is_beaten = are_known & (q[rows, best] > q[rows, suggested])
        return self._as_actions(np.where(is_beaten, best, suggested))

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
        actions = self._action_numbers(steps.actions)
        is_unsafe = flags_on_arrival(self._unsafe, steps.next_observations)
        for row, reward in enumerate(steps.rewards):
            state = self._numbered(steps.observations[row])
            pair = state * self._action_count + int(actions[row])
            is_last = steps.terminated[row]
            next_state = END if is_last else self._numbered(steps.next_observations[row])
            self._tried_pairs.add(pair)
            self._kinds_of_move.add((pair, next_state))
            self._new_moves.append((pair, next_state, reward, is_unsafe[row]))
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
        self._counts = counts = self._counts + _counted(self._new_moves)
        self._new_moves = []
        visits = counts.visits(pair_count)
        rewards, risks = counts.mean_amounts(pair_count).T
        unsafe_cost = _UNSAFE_COST * self._reward_range / (1 - self._gamma)
        rewards = rewards + surprise / (visits + 1) ** 2 - unsafe_cost * risks

        values = np.append(values, 0.0)  # at `END`
        for _ in range(layers):
            later = counts.expected(values[counts.next_states], pair_count)
            by_pair = np.where(visits > 0, rewards + self._gamma * later, untried)
            q: Floats = by_pair.reshape(-1, self._action_count)
            best = q.max(axis=1)
            if np.abs(best - values[:END]).max() < _TOLERANCE * self._reward_range:
                break
            values[:END] = best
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

    def _are_tried(self, states: list[int]) -> Flags:
        """Flag the actions that were taken in each of those states, (N, actions)."""
        pairs = np.array(states)[:, None] * self._action_count + np.arange(self._action_count)
        return np.array([[pair in self._tried_pairs for pair in row] for row in pairs.tolist()])

    def _action_numbers(self, actions: Floats) -> Integers:
        """Map actions (N, k) to one number each."""
        places = actions - [column.low for column in self._experience.actions.columns]
        return np.asarray(np.ravel_multi_index(tuple(places.astype(int).T), self._action_shape))

    def _as_actions(self, numbers: Integers) -> Tensor:
        places = np.column_stack(np.unravel_index(numbers, self._action_shape))
        return self._experience.actions.decoded(torch.from_numpy(places).float())


def _counted(moves: list[_Move]) -> Counts:
    table = np.array(moves, np.float64).reshape(-1, 4)
    pairs, next_states = table[:, :2].astype(np.int64).T
    return Counts(
        pairs=pairs, next_states=next_states, weights=np.ones(len(table)), amounts=table[:, 2:]
    )


def _key(observation: Floats) -> bytes:
    return (observation + 0.0).tobytes()  # the sum has no −0
