"""The states that the agent has visited: where its rollouts start, and what counts as novel."""

import numpy as np
import torch
from torch import Tensor

from tdformer.models.adaptive.heads import spread_out
from tdformer.transitions.neighbours import closest
from tdformer.world.attention.fitting import Fitted

_LANDMARKS = 300  # visited states at most, from which novelty is measured
_STATES_PER_LANDMARK = 4  # at least
_JITTER = 0.1  # of a rollout's start, in standard deviations
_ODDS_AGAINST_FIRST = 3  # that a rollout starts elsewhere than where an episode did
_USUAL_SAMPLE = 1000  # starts, on which the usual distance from the landmarks is measured
_USUAL_SHARE = 0.99  # of them are within that distance


class Visited:
    """All states are standardised. `is_first` (N,) flags the fitted steps that began an episode."""

    def __init__(self, fitted: Fitted, is_first: Tensor, rng: np.random.Generator) -> None:
        self._dynamics = fitted.dynamics
        self._states = states = fitted.steps.states
        self._first_states = states[is_first] if is_first.any() else states

        count = min(_LANDMARKS, len(states) // _STATES_PER_LANDMARK + 1)
        self._landmarks = states[spread_out(states, count, rng)]
        self._start_chances = self._chances_of_starting(is_first).numpy()

        # Visited states may lie on a lattice, and a start that is jittered off it is not novel.
        squared_gaps, _ = closest(self.starts(_USUAL_SAMPLE, rng), self._landmarks)
        self._usual_gap = squared_gaps.quantile(_USUAL_SHARE).sqrt()

    def starts(self, count: int, rng: np.random.Generator) -> Tensor:
        """Draw states near visited ones, (count, d)."""
        states = self._states[rng.choice(len(self._states), count, p=self._start_chances)]
        noise = torch.from_numpy(rng.standard_normal(states.shape, dtype=np.float32))
        return self._dynamics.within_range(states + _JITTER * noise)

    def first_states(self, count: int, rng: np.random.Generator) -> Tensor:
        """Draw states in which real episodes began, (count, d)."""
        return self._first_states[rng.integers(len(self._first_states), size=count)]

    def novelty(self, states: Tensor) -> Tensor:
        """It is 0 as near to the landmarks as starts are, and 1 at twice that distance. (N,)."""
        squared_gaps, _ = closest(states, self._landmarks)
        return (squared_gaps.sqrt() / self._usual_gap - 1).clamp(0, 1)

    def _chances_of_starting(self, is_first: Tensor) -> Tensor:
        """Rare places and first states get more than their share."""
        _, landmark = closest(self._states, self._landmarks)
        rarity = torch.bincount(landmark)[landmark].double().rsqrt()
        firsts = is_first.double()
        odds = _ODDS_AGAINST_FIRST * rarity / rarity.sum() + firsts / firsts.sum().clamp(min=1)
        return odds / odds.sum()
