"""Tasks that can write a log and give the true value of any state under the logging policy."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.cache import Arrays
from benchmarks.policies import Policy
from tdformer.tasks import Collected, collect

SEPSIS_FILE = Path(__file__).parents[2] / "shared/logs/icu_sepsis/dynamics.npz"

# (observation, reward, next observation, terminated, what restores the first observation)
Step = tuple[Any, float, Any, bool, Any]


@dataclass
class World:
    gamma: float
    time_limit: int

    def episode(self, rng: np.random.Generator) -> Iterator[Step]:
        raise NotImplementedError

    def true_value(self, snapshot: Any, rng: np.random.Generator) -> tuple[float, float]:
        """The value of a state, and the variance of that figure."""
        raise NotImplementedError

    def episodes(self, rng: np.random.Generator, cut: int | None) -> Iterator[list[Step]]:
        while True:
            yield list(islice(self.episode(rng), cut or self.time_limit))

    def log(self, transitions: int, seed: int, cut: int | None = None) -> Arrays:
        """Exactly that many transitions, so the last episode is usually cut off."""
        source = self.episodes(np.random.default_rng([1, seed]), cut)
        episodes = []
        while transitions:
            episodes.append(next(source)[:transitions])
            transitions -= len(episodes[-1])
        return as_log(episodes)

    def unseen_states(self, count: int, cut: int | None = None) -> Arrays:
        """States from fresh episodes, distributed as a log's are, with their true values."""
        rng = np.random.default_rng(2)
        steps = [step for episode in islice(self.episodes(rng, cut), count) for step in episode]
        chosen = [steps[i] for i in rng.choice(len(steps), count, replace=False)]
        values, variances = np.array([self.true_value(step[4], rng) for step in chosen]).T
        observations = np.array([step[0] for step in chosen])
        return {"observations": observations, "values": values, "variances": variances}


def as_log(episodes: list[list[Step]]) -> Arrays:
    steps = [step for episode in episodes for step in episode]
    names = ("observations", "rewards", "next_observations", "terminals")
    log = {name: np.array([step[i] for step in steps]) for i, name in enumerate(names)}
    last = np.zeros(len(steps), bool)
    last[np.cumsum([len(episode) for episode in episodes]) - 1] = True
    return log | {"timeouts": last & ~log["terminals"]}


@dataclass
class Simulated(World):
    """A Gymnasium task. Truth is the mean of rollouts that ignore the time limit."""

    name: str
    policy: Policy
    rollouts: int

    @cached_property
    def env(self) -> Any:
        return gym.make(self.name).unwrapped

    def episode(self, rng: np.random.Generator) -> Iterator[Step]:
        observation, _ = self.env.reset(seed=int(rng.integers(2**31)))
        terminated = False
        while not terminated:
            snapshot = (observation, self._physical_state())
            successor, reward, terminated, *_ = self.env.step(self.policy(observation, rng))
            yield observation, float(reward), successor, bool(terminated), snapshot
            observation = successor

    def true_value(self, snapshot: Any, rng: np.random.Generator) -> tuple[float, float]:
        returns = [self.rollout(snapshot, rng) for _ in range(self.rollouts)]
        return float(np.mean(returns)), float(np.var(returns, ddof=1) / self.rollouts)

    def rollout(self, snapshot: Any, rng: np.random.Generator) -> float:
        observation, state = snapshot
        self._restore(state)
        total = 0.0
        for t in range(math.ceil(math.log(5e-4) / math.log(self.gamma))):
            observation, reward, terminated, *_ = self.env.step(self.policy(observation, rng))
            total += self.gamma**t * reward
            if terminated:
                break
        return total

    def _physical_state(self) -> Any:
        if hasattr(self.env, "data"):
            return self.env.data.qpos.copy(), self.env.data.qvel.copy()
        return np.array(self.env.state)

    def _restore(self, state: Any) -> None:
        if hasattr(self.env, "data"):
            self.env.set_state(*state)
        else:
            self.env.reset()
            self.env.state = state.copy()


@dataclass
class Manipulation(World):
    """A MetaWorld domain under its noisy script, with a fresh goal in every episode."""

    domain: str
    noise: float

    def log(self, transitions: int, seed: int, cut: int | None = None) -> Arrays:
        episodes = transitions // (cut or self.time_limit)
        return self._collect(cut, episodes=episodes, seed=seed).log

    def unseen_states(self, count: int, cut: int | None = None) -> Arrays:
        options = {"true_values": count, "gamma": self.gamma, "rollouts": 4}
        truth = self._collect(cut, episodes=1, seed=1000, **options).truth
        return truth | {"variances": truth["standard_errors"] ** 2}

    def _collect(self, cut: int | None, **options: Any) -> Collected:
        return collect(self.domain, noise=self.noise, max_steps=cut or self.time_limit, **options)


@dataclass
class Finite(World):
    """A finite process. Truth is an exact solve.

    Outcome k of state s has probability `chance[s, k]`, leads to `successor[s, k]`, pays
    `reward[s, k]` and ends the episode if `ends[s, k]`.
    """

    start: np.ndarray
    chance: np.ndarray
    successor: np.ndarray
    reward: np.ndarray
    ends: np.ndarray
    features: np.ndarray | None = None

    @cached_property
    def values(self) -> np.ndarray:
        size = len(self.start)
        moves = np.zeros((size, size))
        np.add.at(moves, (np.arange(size)[:, None], self.successor), self.chance * ~self.ends)
        return np.linalg.solve(
            np.eye(size) - self.gamma * moves, (self.chance * self.reward).sum(axis=1)
        )

    def episode(self, rng: np.random.Generator) -> Iterator[Step]:
        shown = np.arange(len(self.start)) if self.features is None else self.features
        state, ended = rng.choice(len(self.start), p=self.start), False
        while not ended:
            k = rng.choice(self.chance.shape[1], p=self.chance[state])
            successor, ended = self.successor[state, k], bool(self.ends[state, k])
            yield shown[state], float(self.reward[state, k]), shown[successor], ended, state
            state = successor

    def true_value(self, snapshot: Any, rng: np.random.Generator) -> tuple[float, float]:
        return float(self.values[snapshot]), 0.0


def toy_text(name: str, gamma: float, epsilon: float, time_limit: int, **options: Any) -> Finite:
    """A toy-text task under its ε-greedy optimal policy."""
    env: Any = gym.make(name, **options).unwrapped
    states, actions = env.observation_space.n, env.action_space.n
    width = max(len(outcomes) for row in env.P.values() for outcomes in row.values())
    table = np.zeros((states, actions, width, 4))
    for state, row in env.P.items():
        for action, outcomes in row.items():
            table[state, action, : len(outcomes)] = outcomes
    chance, successor, reward, ends = np.moveaxis(table, -1, 0)
    successor, ends = successor.astype(int), ends.astype(bool)
    q = np.zeros((states, actions))
    for _ in range(2000):
        q = (chance * (reward + gamma * ~ends * q.max(axis=1)[successor])).sum(axis=2)
    policy = epsilon / actions + (1 - epsilon) * np.eye(actions)[q.argmax(axis=1)]
    outcomes = (
        x.reshape(states, -1) for x in (policy[..., None] * chance, successor, reward, ends)
    )
    return Finite(gamma, time_limit, env.initial_state_distrib, *outcomes)


def icu_sepsis(gamma: float, *, features: bool) -> Finite:
    """ICU-Sepsis under the clinicians' policy, showing state ids or their 47 features."""
    death, survival = 713, 714
    with np.load(SEPSIS_FILE) as mdp:
        chance = np.einsum("sa,sau->su", mdp["expert_policy"], mdp["tx_mat"])
        start, centres = mdp["d_0"], mdp["state_cluster_centers"]
    chance[death:] = np.eye(len(start))[death]
    successor = np.broadcast_to(np.arange(len(start)), chance.shape)
    return Finite(
        gamma,
        500,
        start / start.sum(),
        chance / chance.sum(axis=1, keepdims=True),
        successor,
        (successor == survival).astype(float),
        successor >= death,
        centres if features else None,
    )
