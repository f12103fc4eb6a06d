"""Distributions over tasks with actions. Each is a source for `pretrain` and for `play`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from tdformer.support.checks import require, require_whole
from tdformer.tasks.environments import TaskEnv
from tdformer.tasks.mdps import Actor, MDPs, check_process
from tdformer.tasks.teachers import ReplayingQLearning, ThompsonSampling
from tdformer.td.transitions import Transitions

_ROOM_MOVES = ((1, 0), (-1, 0), (0, 1), (0, -1), (0, 0))


class ControlSource(ABC):
    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator) -> MDPs:
        """Return `count` fresh tasks."""

    @abstractmethod
    def _teacher(self, tasks: MDPs, rng: np.random.Generator) -> Actor:
        """Return an ordinary learner for those tasks, which knows nothing of them yet."""

    def __call__(self, count: int, length: int, rng: np.random.Generator) -> Transitions:
        """Return steps at random in each of `count` fresh tasks."""
        return self.draw(count, rng).sample(length, rng)

    def histories(self, count: int, length: int, rng: np.random.Generator) -> Transitions:
        """Return the teacher's first steps in each of `count` fresh tasks."""
        tasks = self.draw(count, rng)
        return tasks._along(tasks._walk(self._teacher(tasks, rng), length, rng))

    def as_env(self, seed: int = 0) -> TaskEnv:
        """Return the one task that the seed draws, as a Gymnasium environment."""
        require_whole("seed", seed, least=0)
        return TaskEnv(self.draw(1, np.random.default_rng(seed)))


@dataclass(frozen=True, kw_only=True)
class RandomMDPs(ControlSource):
    """Processes in which each action leads from a state to a few random ones.

    Features and mean rewards are U(−1, 1), and an episode starts in any state.

    Attributes:
        branching: how many next states a state and action can have.
        noise: the standard deviation of a reward.
    """

    states: int = 10
    actions: int = 3
    features: int = 8
    branching: int = 2
    gamma: float = 0.9
    horizon: int = 20
    noise: float = 0.0

    def __post_init__(self) -> None:
        for name in ("states", "actions", "features", "branching"):
            require_whole(name, getattr(self, name))
        remedy = f"at most the {self.states} states"
        require("branching", self.branching, self.branching <= self.states, remedy)
        check_process(self.gamma, self.horizon, self.noise)

    def draw(self, count: int, rng: np.random.Generator) -> MDPs:
        require_whole("count", count)
        pairs = (count, self.states, self.actions)
        moves = np.zeros((*pairs, self.states))
        moves[..., : self.branching] = rng.dirichlet(np.ones(self.branching), pairs)
        return MDPs(
            features=rng.uniform(-1, 1, (count, self.states, self.features)),
            rewards=rng.uniform(-1, 1, pairs),
            moves=rng.permuted(moves, axis=-1),
            start=np.full((1, self.states), 1 / self.states),
            gamma=self.gamma,
            horizon=self.horizon,
            noise=self.noise,
        )

    def _teacher(self, tasks: MDPs, rng: np.random.Generator) -> Actor:
        return ReplayingQLearning(tasks, rng, optimism=1 / (1 - self.gamma))


@dataclass(frozen=True, kw_only=True)
class Bandits(ControlSource):
    """Gaussian bandits whose arms have means from U(0, 1). An episode is one pull.

    The one state has the one feature 0, and γ is 0.
    """

    arms: int = 5
    noise: float = 0.3

    def __post_init__(self) -> None:
        require_whole("arms", self.arms)
        check_process(gamma=0, horizon=1, noise=self.noise)

    def draw(self, count: int, rng: np.random.Generator) -> MDPs:
        require_whole("count", count)
        return MDPs(
            features=np.zeros((1, 1, 1)),
            rewards=rng.random((count, 1, self.arms)),
            moves=np.ones((1, 1, self.arms, 1)),
            start=np.ones((1, 1)),
            gamma=0,
            horizon=1,
            noise=self.noise,
        )

    def __call__(self, count: int, length: int, rng: np.random.Generator) -> Transitions:
        """Each task favours some arms at random, so that contexts are as uneven as a learner's."""
        tasks = self.draw(count, rng)
        return tasks.sample(length, rng, policy=rng.dirichlet(np.ones(self.arms), (count, 1)))

    def _teacher(self, tasks: MDPs, rng: np.random.Generator) -> Actor:
        return ThompsonSampling(tasks, rng)


@dataclass(frozen=True, kw_only=True)
class Darkroom(ControlSource):
    """A square room with a hidden goal. Each step that ends on the goal pays 1.

    A state's features are its coordinates (x, y), and an episode starts at (0, 0). The actions
    add 1 to x, take 1 from x, add 1 to y, take 1 from y, and stay. A wall stops a move.

    Attributes:
        goals: the cells (x, y) from which the goal is drawn. By default all of them.
    """

    size: int = 10
    horizon: int = 100
    gamma: float = 0.9
    goals: Sequence[tuple[int, int]] | None = None

    def __post_init__(self) -> None:
        require_whole("size", self.size)
        check_process(self.gamma, self.horizon, noise=0)
        if self.goals is not None:
            cells = np.array(self.goals, dtype=object)
            are_cells = cells.shape[1:] == (2,) and np.isin(cells, range(self.size)).all()
            remedy = f"pairs (x, y) of whole numbers from 0 to {self.size - 1}"
            require("goals", self.goals, bool(are_cells) and len(cells) > 0, remedy)

    def draw(self, count: int, rng: np.random.Generator) -> MDPs:
        require_whole("count", count)
        cells = np.indices((self.size, self.size)).reshape(2, -1).T
        reached = (cells[:, None] + _ROOM_MOVES).clip(0, self.size - 1)
        goals = rng.choice(cells if self.goals is None else np.array(self.goals), count)
        return MDPs(
            features=cells[None],
            rewards=(reached == goals[:, None, None]).all(axis=-1),
            moves=(reached[None, :, :, None] == cells).all(axis=-1),
            start=(cells[None] == 0).all(axis=-1),
            gamma=self.gamma,
            horizon=self.horizon,
        )

    def __call__(self, count: int, length: int, rng: np.random.Generator) -> Transitions:
        """These episodes start anywhere, since a random walk from the corner sees little."""
        anywhere = torch.full((1, self.size**2), 1 / self.size**2, dtype=torch.float64)
        return replace(self.draw(count, rng), start=anywhere).sample(length, rng)

    def _teacher(self, tasks: MDPs, rng: np.random.Generator) -> Actor:
        # Less than staying on the goal is worth, and more than stepping on and off it.
        staying, stepping = 1 / (1 - self.gamma), 1 / (1 - self.gamma**2)
        return ReplayingQLearning(tasks, rng, optimism=(staying + stepping) / 2)
