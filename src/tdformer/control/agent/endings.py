"""Where the agent expects an episode to end, and what ending there pays."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tdformer.control.agent.attention import nearest, some
from tdformer.control.agent.tuning import TUNING
from tdformer.world.learned.endings import find_limits

_LEAST_EXAMPLES = 2  # each costs the agent an episode
_ROUNDS = 3


@dataclass(frozen=True, eq=False)
class Endings:
    """An episode ends beyond a limit in one column, or nearer to a terminal state than to others.

    Attributes:
        normals, bounds: a limit is passed where s · normal > bound.
        last, others: keys among the terminal states that no limit explains, and among the rest.
        payoffs: what ending adds to the reward, at each limit and then at each of the `last`.
    """

    normals: Tensor
    bounds: Tensor
    last: Tensor
    others: Tensor
    payoffs: Tensor

    @classmethod
    def fit(
        cls, states: Tensor, ends: Tensor, payoffs: Tensor, rng: np.random.Generator
    ) -> "Endings":
        limits = find_limits(states, ends, least_examples=_LEAST_EXAMPLES)
        left = ends.clone()
        paid = []
        normals = states.new_zeros(len(limits), states.shape[1])
        for limit, normal in zip(limits, normals, strict=True):
            normal[limit.column] = limit.sign
            paid.append(payoffs[left & limit.passed(states)].mean()[None])
            left &= ~limit.passed(states)
        bounds = states.new_tensor([x.bound for x in limits])
        last = some(left.nonzero()[:, 0], TUNING.ending_keys, rng)
        others = states[~ends]
        found = cls(normals, bounds, states[last], others[:0], torch.cat([*paid, payoffs[last]]))
        for _ in range(_ROUNDS if len(last) and len(others) else 0):
            # As in condensed nearest neighbours, keys go where the rule so far is most wrong.
            odds = found(others)[0] / torch.from_numpy(rng.exponential(size=len(others)))
            new = others[odds.topk(min(TUNING.ending_keys, len(others))).indices]
            found = replace(found, others=torch.cat([found.others, new]))
        return found

    def __call__(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The chance of ending on arrival at each state, and the payoff for that."""
        chances = payoffs = states.new_zeros(len(states))
        if len(self.last):
            gaps, index = nearest(states, self.last)
            others = nearest(states, self.others)[0] if len(self.others) else torch.inf
            chances = 1 / (1 + (gaps / others) ** 3)
            payoffs = self.payoffs[len(self.bounds) + index]
        if len(self.bounds):
            beyond, index = (states @ self.normals.T - self.bounds).max(dim=1)
            chances = chances.masked_fill(beyond > 0, 1)
            payoffs = self.payoffs[index].where(beyond > 0, payoffs)
        return chances, payoffs
