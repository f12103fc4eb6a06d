"""Finite Markov decision processes in batches, with exact optimal values and exact regret."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.support.checks import real, require, require_whole
from tdformer.support.messages import InputError
from tdformer.td.transitions import Transitions, as_floats

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]


class Walk(NamedTuple):
    """The steps taken in each task, (T, n). States are indices."""

    states: Indices
    actions: Indices
    rewards: Floats
    next_states: Indices

    def part(self, steps: slice) -> "Walk":
        return Walk._make(field[:, steps] for field in self)


# From the steps so far and each task's present state, (T,), to its action, (T,).
Actor = Callable[[Walk, Indices], Indices]


@dataclass(frozen=True, init=False, eq=False)
class MDPs:
    """T processes of m states and A actions each, as float64 tensors on the CPU.

    `features`, `moves` and `start` may have 1 in place of T, if all tasks share them.

    Attributes:
        features: (T, m, d).
        rewards: (T, m, A), the mean reward of each action in each state.
        moves: (T, m, A, m), the chance of each next state.
        start: (T, m), the distribution of an episode's first state.
        gamma: the discount, below 1.
        horizon: the steps after which an episode is cut off, and the next one starts.
        noise: the standard deviation of a reward.
    """

    features: Tensor
    rewards: Tensor
    moves: Tensor
    start: Tensor
    gamma: float
    horizon: int
    noise: float

    def __init__(
        self,
        features: Any,
        rewards: Any,
        moves: Any,
        start: Any,
        gamma: float,
        horizon: int,
        noise: float = 0.0,
    ) -> None:
        check_process(gamma, horizon, noise)
        given = {"features": features, "rewards": rewards, "moves": moves, "start": start}
        parts = {name: as_floats(part).double().cpu() for name, part in given.items()}
        _check_arrays(**parts)
        vars(self).update(parts, gamma=float(gamma), horizon=int(horizon), noise=float(noise))

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def actions(self) -> int:
        return self.rewards.shape[-1]

    @cached_property
    def optimal_values(self) -> Tensor:
        """Q*, (T, m, A), by policy iteration. It is discounted, and knows of no horizon."""
        best = self.rewards.argmax(dim=-1)
        while True:
            values = self.action_values(torch.eye(self.actions, dtype=torch.float64)[best])
            highest, better = values.max(dim=-1)
            gain = highest - values.gather(-1, best[..., None])[..., 0]
            improves = gain > 1e-12 * values.abs().max()
            if not improves.any():
                return values
            best = better.where(improves, best)

    def action_values(self, policy: Any) -> Tensor:
        """Q_π, (T, m, A), for the chances of the actions: (A,), (m, A) or (T, m, A)."""
        chances = self._as_policy(policy)
        moves = torch.einsum("tsa,tsan->tsn", chances, self.moves).numpy()
        rewards = (chances * self.rewards).sum(dim=-1, keepdim=True).numpy()
        values = np.linalg.solve(np.eye(moves.shape[-1]) - self.gamma * moves, rewards)
        return self.rewards + self.gamma * self._expected(torch.from_numpy(values[..., 0]))

    def sample(self, length: int, rng: np.random.Generator, policy: Any = None) -> Transitions:
        """Return `length` steps of each task, by a fixed policy: by default the uniform one."""
        return self._along(self._walk(self._acting_by(policy, rng), length, rng))

    def known_dynamics(self) -> Transitions:
        """Return every possible transition once, with its mean reward and its chance as count."""
        state, action, after = self.moves.any(dim=0).nonzero().T
        features = self.features.expand(len(self), -1, -1)
        return Transitions(
            states=features[:, state],
            rewards=self.rewards[:, state, action],
            next_states=features[:, after],
            discounts=self.gamma,
            counts=self.moves[:, state, action, after].expand(len(self), -1),
            actions=action.expand(len(self), -1),
        )

    def _acting_by(self, policy: Any, rng: np.random.Generator) -> Actor:
        uniform = torch.full((self.actions,), 1 / self.actions, dtype=torch.float64)
        chances = self._as_policy(uniform if policy is None else policy).numpy()
        tasks = np.arange(len(self))
        return lambda _, states: _drawn(chances[tasks, states], rng)

    def _walk(self, actor: Actor, length: int, rng: np.random.Generator) -> Walk:
        """Let the actor take `length` steps in each task, one episode after another."""
        require_whole("length", length)
        shape = (len(self), length)
        states, actions, next_states = np.zeros((3, *shape), np.int64)
        walk = Walk(states, actions, np.zeros(shape), next_states)
        for t in range(length):
            starts_episode = t % self.horizon == 0
            states[:, t] = self._first_states(rng) if starts_episode else next_states[:, t - 1]
            actions[:, t] = actor(walk.part(slice(t)), states[:, t])
            walk.rewards[:, t], next_states[:, t] = self._step(states[:, t], actions[:, t], rng)
        return walk

    def _first_states(self, rng: np.random.Generator) -> Indices:
        return _drawn(self.start.expand(len(self), -1).numpy(), rng)

    def _step(
        self, states: Indices, actions: Indices, rng: np.random.Generator
    ) -> tuple[Floats, Indices]:
        """Return each task's reward and next state."""
        tasks = np.arange(len(self))
        means = self.rewards.numpy()[tasks, states, actions]
        chances = self.moves.numpy()[tasks % len(self.moves), states, actions]
        return means + self.noise * rng.normal(size=len(self)), _drawn(chances, rng)

    def _features_of(self, states: Indices) -> Tensor:
        """Return the features (T, n, d) of states (T, n)."""
        tasks = np.arange(len(self))[:, None] % len(self.features)
        return torch.from_numpy(self.features.numpy()[tasks, states])

    def _along(self, walk: Walk, *, labelled: bool = True) -> Transitions:
        """Return a walk's transitions. If `labelled`, they have their `optimal_values`."""
        tasks = np.arange(len(self))[:, None]
        return Transitions(
            states=self._features_of(walk.states),
            rewards=walk.rewards,
            next_states=self._features_of(walk.next_states),
            discounts=self.gamma,
            actions=walk.actions,
            optimal_values=self.optimal_values.numpy()[tasks, walk.states] if labelled else None,
        )

    def _regret(self, walk: Walk) -> tuple[Tensor, Tensor]:
        """Return each whole episode's regret, (T, episodes), and the best expected return, (T,).

        Returns are not discounted here. A step's regret is what its action loses against the best
        one, if the rest of the episode were played best. Their sum has the same mean as the
        return's shortfall, without the luck of the rewards and moves.
        """
        tasks = torch.arange(len(self))[:, None]
        states, actions = (
            torch.from_numpy(x).unflatten(1, (-1, self.horizon))
            for x in (walk.states, walk.actions)
        )
        best = torch.zeros_like(self.rewards[..., 0])
        regret = best.new_zeros(states.shape[:2])
        for t in reversed(range(self.horizon)):
            values = self.rewards + self._expected(best)
            best = values.amax(dim=-1)
            regret += best[tasks, states[..., t]] - values[tasks, states[..., t], actions[..., t]]
        return regret, (self.start * best).sum(dim=-1)

    def _expected(self, values: Tensor) -> Tensor:
        """From values of states, (T, m), to their mean after each state and action."""
        return torch.einsum("tsan,tn->tsa", self.moves, values)

    def _as_policy(self, policy: Any) -> Tensor:
        chances, shape = as_floats(policy, like=self.rewards), self.rewards.shape
        fits = chances.shape in (shape, shape[1:], shape[2:], (shape[0], 1, shape[2]))
        if not (fits and _are_chances(chances)):
            raise InputError(
                f"A policy of shape {tuple(chances.shape)} cannot be used. Give chances that sum "
                f"to 1 over the actions, as {tuple(shape)} or without its leading dimensions."
            )
        return chances.expand(shape)


def check_process(gamma: float, horizon: int, noise: float) -> None:
    require("gamma", gamma, 0 <= real(gamma) < 1, "a discount from 0 to below 1")
    require_whole("horizon", horizon)
    require("noise", noise, 0 <= real(noise) < math.inf, "a standard deviation of 0 or more")


def _check_arrays(features: Tensor, rewards: Tensor, moves: Tensor, start: Tensor) -> None:
    fits = features.ndim == rewards.ndim == 3 and 0 not in rewards.shape
    if fits:
        tasks, states, actions = rewards.shape
        found = (features.shape[1], moves.shape[1:], start.shape[1:])
        fits = found == (states, (states, actions, states), (states,))
        fits = fits and {len(features), len(moves), len(start)} <= {1, tasks}
    if not fits:
        shapes = ", ".join(str(tuple(x.shape)) for x in (features, rewards, moves, start))
        raise InputError(
            f"The shapes {shapes} do not fit. Give features (T, m, d), rewards (T, m, A), "
            "moves (T, m, A, m) and start (T, m)."
        )
    if not (features.isfinite().all() and rewards.isfinite().all()):
        raise InputError("The features and rewards must be finite numbers.")
    for name, chances in (("moves", moves), ("start", start)):
        if not _are_chances(chances):
            raise InputError(f"Each row of {name} must hold probabilities that sum to 1.")


def _are_chances(rows: Tensor) -> bool:
    return bool((rows >= 0).all() and ((rows.sum(dim=-1) - 1).abs() < 1e-6).all())


def _drawn(chances: Floats, rng: np.random.Generator) -> Indices:
    """Draw an index from each row."""
    sums = chances.cumsum(axis=1)
    drawn: Indices = (sums > sums[:, -1:] * rng.random((len(sums), 1))).argmax(axis=1)
    return drawn
