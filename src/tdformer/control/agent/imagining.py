"""Imagined steps are the model's mean, plus what it missed on a real step nearby.

That brings back the noise and the impacts which a smooth fit blurs.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdformer.control.agent.attention import nearest
from tdformer.control.agent.model import Fitted
from tdformer.control.agent.spaces import Actions
from tdformer.control.agent.tuning import TUNING
from tdformer.models.adaptive.heads import spread_out


class Drawn(NamedTuple):
    """An imagined step has its reward, its next state and the chance that it ends the episode."""

    rewards: Tensor
    next_states: Tensor
    ending: Tensor


class World:
    """A world draws start states and steps from one fit, and tells how novel a state is."""

    def __init__(self, fit: Fitted, actions: Actions, rng: np.random.Generator) -> None:
        self.fit = fit
        self.model = fit.model
        self.actions = actions
        steps = fit.steps
        expected, rewards = fit.expected
        count = min(TUNING.landmarks, len(steps.states) // 4 + 1)
        self._landmarks = steps.states[spread_out(steps.states, count, rng)]
        cell = nearest(steps.states, self._landmarks)[1]
        # Rare places get more than their share of the starts, and first states a quarter.
        rarity = torch.bincount(cell)[cell].double().rsqrt()
        firsts = steps.is_first.double()
        odds = 3 * rarity / rarity.sum() + firsts / firsts.sum().clamp(min=1)
        self._odds = (odds / odds.sum()).numpy()
        # Visited states may lie on a lattice, and a start that is jittered off it is not novel.
        self._usual = nearest(self.starts(1000, rng), self._landmarks)[0].quantile(0.99).sqrt()

        order = torch.from_numpy(rng.permutation(len(cell)))
        misses = steps.next_states - expected, (steps.rewards - rewards) * ~steps.terminated
        self._keys = _pairs(steps.states, actions.basis(steps.actions))[order]
        self._misses = torch.column_stack(misses)[order]

    def starts(self, count: int, rng: np.random.Generator) -> Tensor:
        states = self.fit.steps.states[rng.choice(len(self._odds), count, p=self._odds)]
        noise = torch.from_numpy(rng.standard_normal(states.shape, dtype=np.float32))
        return self.model.within(states + TUNING.jitter * noise)

    def novelty(self, states: Tensor) -> Tensor:
        """It is 0 as near to the landmarks as start states are, and 1 at twice that distance."""
        return (nearest(states, self._landmarks)[0].sqrt() / self._usual - 1).clamp(0, 1)

    def step(
        self, states: Tensor, effects: Tensor, basis: Tensor, rng: np.random.Generator
    ) -> Drawn:
        """The real step is the nearest in a random part of all, so that it varies between calls."""
        count = min(len(self._keys) // 2 + 1, TUNING.neighbours)
        first = int(rng.integers(len(self._keys) - count + 1))
        rows = first + nearest(_pairs(states, basis), self._keys[first : first + count])[1]
        found = (basis[:, None] @ effects)[:, 0] + self._misses[rows]
        after = self.model.within(states + found[:, :-1])
        ending, payoffs = self.model.endings(after)
        return Drawn(found[:, -1] + ending * payoffs, after, ending)


def _pairs(states: Tensor, basis: Tensor) -> Tensor:
    return torch.cat([states, TUNING.action_weight * basis], dim=1)
