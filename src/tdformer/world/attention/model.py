"""An imagined step is the mean of the dynamics, plus what they missed on a real step nearby.

That brings back the noise and the impacts which a smooth fit blurs.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tdformer.transitions.neighbours import nearest
from tdformer.world.attention.dynamics import Prediction
from tdformer.world.attention.fitting import Fitted
from tdformer.world.base import Model, ModelState, Starts, Step

_WINDOW = 2000  # real steps at most, among which an imagined one finds its like
_ACTION_WEIGHT = 0.3  # of an action in that search, beside a standard deviation of the state


@dataclass(frozen=True, eq=False)
class AttentionState(ModelState):
    """`standardised` are the observations as the dynamics read them."""

    standardised: Tensor


class AttentionModel(Model):
    """The real steps are shuffled once, and a draw picks a window of them to search.

    So the nearest step varies between calls. If all runs have the same draw, as with
    `shared_draws`, one search serves them all, which is far quicker.
    """

    def __init__(self, fitted: Fitted, rng: np.random.Generator) -> None:
        self.dynamics = fitted.dynamics
        self._basis = fitted.basis

        steps = fitted.steps
        state_misses = steps.next_states - fitted.expected_states
        # What a last reward has beyond the expected one is the ending's payoff, and no noise.
        reward_misses = (steps.rewards - fitted.expected_rewards) * ~steps.terminated
        order = torch.from_numpy(rng.permutation(len(steps.states)))
        self._pairs = _pairs(steps.states, self._basis(steps.actions))[order]
        self._misses = torch.column_stack([state_misses, reward_misses])[order]

        self._window = min(len(order) // 2 + 1, _WINDOW)
        self._windows = len(order) - self._window + 1
        self._latest: Prediction | None = None

    def reset(self, starts: Starts, member: Tensor | None = None) -> AttentionState:
        return AttentionState(starts.states, self.dynamics.standardised(starts.states))

    def at(self, states: Tensor) -> AttentionState:
        """Begin a run at each of these standardised states, (N, d)."""
        return AttentionState(self.dynamics.as_points(states), states)

    def step(self, state: ModelState, actions: Tensor, draws: Tensor | None) -> Step:
        prediction = self.predict(state)
        basis = self._basis(actions.float().reshape(len(state), -1))
        outcomes = prediction.under(basis)
        if draws is not None:
            outcomes += self._misses[self._like_steps(_pairs(prediction.states, basis), draws)]

        unbounded = prediction.states + outcomes[:, :-1]
        next_states = self.dynamics.within_range(unbounded)
        ending, payoffs = self.dynamics.endings(next_states)
        rewards = outcomes[:, -1:].double()
        return Step(
            next_state=self.at(next_states),
            ending=ending.double(),
            ongoing=rewards,
            final=rewards + payoffs[:, None],
            left_range=(unbounded != next_states).any(dim=1),
            disagreement=rewards.new_zeros(len(state)),
        )

    def predict(self, state: ModelState) -> Prediction:
        """The latest is kept, since a policy that looks ahead asks for it just before `step`."""
        assert isinstance(state, AttentionState)
        if self._latest is None or self._latest.states is not state.standardised:
            self._latest = self.dynamics.predict(state.standardised)
        return self._latest

    def shared_draws(self, runs: int, rng: np.random.Generator) -> Tensor:
        """Return the same draw for that many runs: the middle of a random window's share."""
        draw = (int(rng.integers(self._windows)) + 0.5) / self._windows
        return torch.full((runs,), draw, dtype=torch.float64)

    def _like_steps(self, pairs: Tensor, draws: Tensor) -> Tensor:
        """Return the row of the nearest real step in each run's window, (N,)."""
        firsts = (draws.double().numpy() * self._windows).astype(np.int64)
        if (firsts == firsts[0]).all():
            return self._nearest_in_window(pairs, int(firsts[0]))
        rows = [self._nearest_in_window(pairs[i, None], first) for i, first in enumerate(firsts)]
        return torch.cat(rows)

    def _nearest_in_window(self, pairs: Tensor, first: int) -> Tensor:
        return first + nearest(pairs, self._pairs[first : first + self._window], count=1)[:, 0]


def _pairs(states: Tensor, basis: Tensor) -> Tensor:
    """Return states and actions as one vector each, for the search."""
    return torch.cat([states, _ACTION_WEIGHT * basis], dim=1)
