"""Finite Markov reward processes in batches, with exact values."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer.support.checks import real, require, require_whole
from tdformer.support.messages import InputError
from tdformer.td.transitions import Transitions, as_floats


@dataclass(frozen=True, init=False, eq=False)
class MRPs:
    """T processes of m states each, as float64 tensors on the CPU.

    Attributes:
        features: (T, m, d).
        rewards: (T, m), for leaving each state.
        moves: (T, m, m), the chance of going from a row's state to a column's.
        start: (T, m), the distribution of the first state.
        gamma: the discount, below 1.
    """

    features: Tensor
    rewards: Tensor
    moves: Tensor
    start: Tensor
    gamma: float

    def __init__(self, features: Any, rewards: Any, moves: Any, start: Any, gamma: float) -> None:
        require("gamma", gamma, 0 <= real(gamma) < 1, "a discount from 0 to below 1")
        parts = [as_floats(x).double().cpu() for x in (features, rewards, moves, start)]
        features, rewards, moves, start = parts
        shape = features.shape[:2]
        wanted = (shape, (*shape, *shape[1:]), shape)
        if features.ndim != 3 or (rewards.shape, moves.shape, start.shape) != wanted:
            raise InputError(
                f"The shapes {', '.join(str(tuple(x.shape)) for x in parts)} do not fit. Give "
                "features (T, m, d), rewards (T, m), moves (T, m, m) and start (T, m)."
            )
        for name, chances in (("moves", moves), ("start", start)):
            if not ((chances >= 0).all() and ((chances.sum(dim=-1) - 1).abs() < 1e-6).all()):
                raise InputError(f"Each row of {name} must hold probabilities that sum to 1.")
        vars(self).update(features=features, rewards=rewards, moves=moves, start=start, gamma=gamma)

    def __len__(self) -> int:
        return len(self.features)

    @cached_property
    def values(self) -> Tensor:
        """v_π = (I − γP)⁻¹ r, (T, m)."""
        return _solve(self._identity - self.gamma * self.moves, self.rewards)

    @cached_property
    def stationary(self) -> Tensor:
        """μ with μP = μ, (T, m)."""
        system = (self._identity - self.moves + 1).mT
        if (torch.linalg.matrix_rank(system) < system.shape[-1]).any():
            raise InputError(
                "A process has more than one stationary distribution. Give moves under which "
                "some state can be reached from all."
            )
        return _solve(system, torch.ones_like(self.rewards)).clamp(min=0)

    def paths(self, length: int, rng: np.random.Generator) -> Tensor:
        """The indices of the states along one trajectory of each process, (T, length + 1)."""
        require_whole("length", length)
        tasks, draws = np.arange(len(self)), rng.random((length + 1, len(self), 1))
        start, moves = (x.numpy().cumsum(axis=-1) for x in (self.start, self.moves))
        start, moves = start / start[..., -1:], moves / moves[..., -1:]
        path = np.empty((length + 1, len(self)), np.int64)
        path[0] = (start > draws[0]).argmax(axis=1)
        for t in range(length):
            path[t + 1] = (moves[tasks, path[t]] > draws[t + 1]).argmax(axis=1)
        return torch.from_numpy(path.T.copy())

    def sample(self, length: int, rng: np.random.Generator) -> Transitions:
        """One trajectory of each process: the prompt for unknown dynamics."""
        return self.along(self.paths(length, rng))

    def along(self, path: Tensor) -> Transitions:
        """The transitions of trajectories from `paths`."""
        states = self.features[torch.arange(len(self))[:, None], path]
        return Transitions.from_path(states, self.rewards.gather(1, path[:, :-1]), self.gamma)

    def known_dynamics(self) -> Transitions:
        """One transition per state, to its expected next features, counted m μ(s) times.

        Means over it are exact expectations for values that are linear in the features.
        """
        counts = self.rewards.shape[1] * self.stationary
        expected = self.moves @ self.features
        return Transitions(self.features, self.rewards, expected, self.gamma, counts)

    @property
    def _identity(self) -> Tensor:
        return torch.eye(self.rewards.shape[1], dtype=torch.float64)


def _solve(systems: Tensor, vectors: Tensor) -> Tensor:
    # By NumPy: torch's batched LU fails on large matrices once the number of threads is set.
    return torch.from_numpy(np.linalg.solve(systems.numpy(), vectors.numpy()[..., None])[..., 0])
