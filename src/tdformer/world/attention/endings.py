"""Where an episode is expected to end, and what ending there pays."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tdformer.transitions.neighbours import closest
from tdformer.world.attention.kernels import some_rows
from tdformer.world.learned.endings import find_limits

_LEAST_EXAMPLES = 2  # of a limit; each costs the agent an episode
_KEYS = 150  # terminal states, and as many others in each round
_ROUNDS = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class Endings:
    """An episode ends beyond a limit in one column, or nearer to a terminal state than to others.

    Attributes:
        normals, bounds: a limit is passed where s · normal > bound. (limits, d) and (limits,).
        last: keys among the terminal states that no limit explains, (keys, d).
        others: keys among the states in which episodes went on.
        payoffs: what ending adds to the reward, at each limit and then at each of the `last`.
    """

    normals: Tensor
    bounds: Tensor
    last: Tensor
    others: Tensor
    payoffs: Tensor

    @classmethod
    def fit(
        cls, states: Tensor, terminated: Tensor, payoffs: Tensor, rng: np.random.Generator
    ) -> "Endings":
        """`states` (N, d) are those that N steps led to, with each step's flag and payoff."""
        limits = find_limits(states, terminated, least_examples=_LEAST_EXAMPLES)
        normals = states.new_zeros(len(limits), states.shape[1])
        limit_payoffs = payoffs.new_zeros(len(limits))
        is_unexplained = terminated.clone()
        for i, limit in enumerate(limits):
            is_beyond = limit.passed(states)
            normals[i, limit.column] = limit.sign
            limit_payoffs[i] = payoffs[is_unexplained & is_beyond].mean()
            is_unexplained &= ~is_beyond

        last_rows = some_rows(is_unexplained.nonzero()[:, 0], _KEYS, rng)
        endings = cls(
            normals=normals,
            bounds=states.new_tensor([limit.bound for limit in limits]),
            last=states[last_rows],
            others=states[:0],
            payoffs=torch.cat([limit_payoffs, payoffs[last_rows]]),
        )
        if len(last_rows) and not terminated.all():
            for _ in range(_ROUNDS):
                endings = endings._with_more_others(states[~terminated], rng)
        return endings

    def __call__(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the chance of ending on arrival at each state, and the payoff for that, (N,)."""
        chances = payoffs = states.new_zeros(len(states))
        if len(self.last):
            to_last, key = closest(states, self.last)
            to_others = closest(states, self.others)[0] if len(self.others) else torch.inf
            chances = 1 / (1 + (to_last / to_others) ** 3)
            payoffs = self.payoffs[len(self.bounds) + key]
        if len(self.bounds):
            excess, limit = (states @ self.normals.T - self.bounds).max(dim=1)
            is_beyond = excess > 0
            chances = chances.masked_fill(is_beyond, 1)
            payoffs = self.payoffs[limit].where(is_beyond, payoffs)
        return chances, payoffs

    def _with_more_others(self, ongoing: Tensor, rng: np.random.Generator) -> "Endings":
        """As in condensed nearest neighbours, new keys go where the rule so far is most wrong."""
        wrong_chances, _ = self(ongoing)
        odds = wrong_chances / torch.from_numpy(rng.exponential(size=len(ongoing)))
        drawn = odds.topk(min(_KEYS, len(ongoing))).indices
        return replace(self, others=torch.cat([self.others, ongoing[drawn]]))
