"""Distributions over MRPs. Each is also a task source for `pretrain`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tdformer.support.checks import real, require, require_whole
from tdformer.tasks.mrps import MRPs
from tdformer.td.transitions import Transitions

Floats = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class _Family(ABC):
    states: int = 10
    features: int = 4
    gamma: float = 0.9
    representable: bool = False
    unit_features: bool = False

    def __post_init__(self) -> None:
        require_whole("states", self.states, least=2)
        require_whole("features", self.features)
        require("gamma", self.gamma, 0 <= real(self.gamma) < 1, "a discount from 0 to below 1")

    def draw(self, count: int, rng: np.random.Generator) -> MRPs:
        require_whole("count", count)
        moves, start = self._moves(count, rng), _distributions(rng, count, self.states)
        features = rng.uniform(-1, 1, (count, self.states, self.features))
        if self.unit_features:
            features /= np.linalg.norm(features, axis=-1, keepdims=True)
        if self.representable:
            values = features @ rng.uniform(-1, 1, (count, self.features, 1))
            rewards = (values - self.gamma * moves @ values)[..., 0]
        else:
            rewards = rng.uniform(-1, 1, (count, self.states))
        return MRPs(features, rewards, moves, start, self.gamma)

    def __call__(self, count: int, length: int, rng: np.random.Generator) -> Transitions:
        """One trajectory from each of `count` fresh processes."""
        return self.draw(count, rng).sample(length, rng)

    @abstractmethod
    def _moves(self, count: int, rng: np.random.Generator) -> Floats: ...


@dataclass(frozen=True, kw_only=True)
class BoyanChains(_Family):
    """Randomised Boyan chains: one or two states forward, and from the last state anywhere.

    Attributes:
        states: m.
        features: d. Features and rewards are U(−1, 1).
        gamma: the discount.
        representable: set the rewards so that the values are linear in the features.
        unit_features: scale each state's features to length 1.
    """

    def _moves(self, count: int, rng: np.random.Generator) -> Floats:
        moves, early = np.zeros((count, self.states, self.states)), np.arange(self.states - 2)
        moves[:, early, early + 1] = rng.uniform(0.01, 0.99, (count, len(early)))
        moves[:, early, early + 2] = 1 - moves[:, early, early + 1]
        moves[:, -2, -1] = 1
        moves[:, -1] = _distributions(rng, count, self.states)
        return moves


@dataclass(frozen=True, kw_only=True)
class RandomMRPs(_Family):
    """Processes in which any state can follow any other. Takes the options of `BoyanChains`.

    Attributes:
        laziness: the added chance of staying put, which slows mixing by 1 / (1 − laziness).
    """

    laziness: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require("laziness", self.laziness, 0 <= real(self.laziness) < 1, "from 0 to below 1")

    def _moves(self, count: int, rng: np.random.Generator) -> Floats:
        moves = _distributions(rng, count, self.states, self.states)
        return (1 - self.laziness) * moves + self.laziness * np.eye(self.states)


def _distributions(rng: np.random.Generator, *shape: int) -> Floats:
    draws = rng.uniform(0.01, 0.99, shape)
    normalised: Floats = draws / draws.sum(axis=-1, keepdims=True)
    return normalised
