"""What a step pays: the reward, and any further outcomes.

Steps that go on and steps that terminate have their own networks, since a last reward is often of
another kind. The first read the move that was made, and the second the move that was expected.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tdformer.logs.columns import Floats
from tdformer.networks.ensemble import Ensemble
from tdformer.networks.losses import LogSquaredError
from tdformer.world.learned.columns import FEW_VALUES
from tdformer.world.learned.examples import Examples, Teacher
from tdformer.world.learned.inputs import mixed
from tdformer.world.learned.moves import noise_rows

_STREAM = 19


@dataclass(frozen=True, eq=False, kw_only=True)
class MeanAmounts:
    """They are the means of k amounts, in one kind of step. They stay within the logged range.

    The `network` has a standardised output for each of those that are `varying`.
    """

    mean: Tensor
    spread: Tensor
    low: Tensor
    high: Tensor
    varying: Tensor
    network: Ensemble | None

    @classmethod
    def fit(cls, name: str, examples: Examples, amounts: Tensor, teacher: Teacher) -> "MeanAmounts":
        """`amounts` are (N, k). Where there are no examples, all are 0."""
        weights = examples.weights_or_ones
        if not len(amounts):
            amounts, weights = amounts.new_zeros(1, amounts.shape[1]), weights.new_ones(1)
        shares = weights / weights.sum()
        mean = shares @ amounts
        spread = (shares @ (amounts - mean).square()).sqrt()
        low, high = amounts.aminmax(dim=0)
        varying = ((low < high) & (spread > 0)).nonzero()[:, 0]
        network = None
        if len(varying):
            targets = ((amounts - mean) / spread)[:, varying].float().to(teacher.device)
            loss = LogSquaredError(targets, scale=1 / len(varying))
            network = teacher.small_network(name, examples, loss, outputs=len(varying))
        return cls(mean=mean, spread=spread, low=low, high=high, varying=varying, network=network)

    def __call__(self, inputs: Tensor, mixture: Tensor) -> Tensor:
        """Return the mean amounts of each step, (N, k)."""
        standardised = self.mean.new_zeros(len(mixture), len(self.mean))
        if self.network:
            standardised.index_copy_(1, self.varying, mixed(self.network(inputs), mixture).double())
        return torch.addcmul(self.mean, self.spread, standardised).clamp_(self.low, self.high)


@dataclass(frozen=True, eq=False)
class Scatter:
    """A scatter shows how logged `rewards` lie around their sorted held-out `means`.

    No value depends on that, but the spread of returns does.
    """

    means: Tensor
    rewards: Tensor

    @classmethod
    def fit(
        cls, fitted: MeanAmounts, examples: Examples, rewards: Tensor, rng: np.random.Generator
    ) -> "Scatter":
        if not fitted.network:
            constant = fitted.mean.clamp(fitted.low, fitted.high)
            return cls(constant, constant)
        rows = noise_rows(len(examples), examples.weights, rng)
        members = fitted.network.members
        held_out = torch.eye(members)[examples.fold[rows] % members]
        means, order = fitted(examples.inputs[rows], held_out)[:, 0].sort()
        return cls(means, rewards[rows][order])

    def drawn(self, means: Floats, rng: np.random.Generator) -> Floats:
        """Give each the noise of a logged step with about its mean (predictive mean matching).

        Rewards that take a few values only, as clicks do, are not shifted to values between.
        """
        known, rewards = self.means.numpy(), self.rewards.numpy()
        if len(known) == 1:  # the reward is constant, or a formula gives it
            return means
        reach = math.isqrt(len(known)) // 2
        first = (known.searchsorted(means, "left") - reach).clip(0, len(known) - 1)
        stop = (known.searchsorted(means, "right") + reach).clip(first + 1, len(known))
        donors = rng.integers(first, stop)
        drawn: Floats = rewards[donors]
        if self._has_few_values:
            return drawn
        shifted: Floats = (drawn + means - known[donors]).clip(rewards.min(), rewards.max())
        return shifted

    @cached_property
    def _has_few_values(self) -> bool:
        return len(self.rewards.unique()) <= FEW_VALUES


@dataclass(frozen=True, eq=False, kw_only=True)
class Payments:
    """Payments are the amounts of one kind of step.

    Further `outcomes` have networks of their own, so that they leave the reward's as they are.
    """

    reward: MeanAmounts
    outcomes: MeanAmounts
    scatter: Scatter

    @classmethod
    def fit(cls, prefix: str, examples: Examples, amounts: Tensor, teacher: Teacher) -> "Payments":
        """The networks' names begin with the `prefix`."""
        reward = MeanAmounts.fit(f"{prefix}rewards", examples, amounts[:, :1], teacher)
        return cls(
            reward=reward,
            outcomes=MeanAmounts.fit(f"{prefix}outcomes", examples, amounts[:, 1:], teacher),
            scatter=Scatter.fit(reward, examples, amounts[:, 0], teacher.trainer.rng(_STREAM)),
        )

    def __call__(self, inputs: Tensor, mixture: Tensor) -> Tensor:
        """Return the mean amounts of each step, (N, amounts)."""
        reward = self.reward(inputs, mixture)
        if not len(self.outcomes.mean):
            return reward
        return torch.cat([reward, self.outcomes(inputs, mixture)], dim=1)

    def networks(self, prefix: str) -> dict[str, Ensemble | None]:
        return {f"{prefix}rewards": self.reward.network, f"{prefix}outcomes": self.outcomes.network}
