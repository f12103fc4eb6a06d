"""The chance that a step ends the episode, and its mean reward if it does and if it does not.

All read the move too, on which they often depend in a simple way: the one that was made if the
episode goes on, and otherwise the expected one. No value depends on a reward's other noise, but
the spread of returns does.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from tdformer.evaluation.dynamics.networks import Ensemble, Loss, Problem, Train
from tdformer.logs.columns import Floats
from tdformer.settings.tuning import Tuning


@dataclass(frozen=True)
class Limit:
    """Beyond a limit's `bound`, on the side of its `sign`, that share of steps were the last.

    Most simulators end episodes so. A network would blur the line, and bend it away from the log.
    """

    column: int
    sign: int
    bound: float
    share: float

    def passed(self, expected: Tensor) -> Tensor:
        return self.sign * expected[:, self.column] > self.bound


def limits_of(expected: Tensor, ends: Tensor, tuning: Tuning) -> list[Limit]:
    """Find limits greedily, so that each explains the most terminations that are left."""
    limits, gains = list[Limit](), torch.where(ends, 1.0, -tuning.limit_odds)
    left = torch.ones_like(ends)
    while ends[left].any() and not ends[left].all():
        # A limit that gains anything has fewer than twice the terminations beyond it.
        depth = min(2 * int(ends[left].sum()), int(left.sum()))
        sides = [(sign * expected[left].T).topk(depth) for sign in (1, -1)]
        values, order = map(torch.cat, zip(*sides, strict=True))
        scores = gains[left][order].cumsum(dim=1)[:, :-1] * (values.diff() < 0)
        if scores.max() < tuning.least_examples:
            break
        side, last = divmod(int(scores.argmax()), depth - 1)
        is_low, column = divmod(side, expected.shape[1])
        share = float(ends[left][order[side, : last + 1]].double().mean())
        limit = Limit(column, 1 - 2 * is_low, float(values[side, last : last + 2].mean()), share)
        limits.append(limit)
        left &= ~limit.passed(expected)
    return limits


@dataclass(frozen=True, eq=False)
class Endings:
    """`Endings` give the chance of a termination.

    Within all limits, the `network` adds to the log odds of a termination there.
    """

    limits: list[Limit]
    log_odds: float
    network: Ensemble | None

    @classmethod
    def fit(
        cls,
        inputs: Tensor,
        expected: Tensor,
        ends: Tensor,
        fold: Tensor,
        train: Train,
        tuning: Tuning,
    ) -> "Endings":
        limits, within = limits_of(expected, ends, tuning), torch.ones_like(ends)
        for limit in limits:
            within &= ~limit.passed(expected)
        log_odds = float(ends[within].double().mean().logit())
        if not math.isfinite(log_odds):
            return cls(limits, log_odds, None)
        # A batch would seldom hold a rare termination. Copies of them only shift the log odds.
        rows, last = within.nonzero()[:, 0], (within & ends).nonzero()[:, 0]
        copies = max(int(tuning.least_endings * len(rows) / len(last)), 1)
        rows = torch.cat([rows, last.repeat(copies - 1)])
        loss = partial(_surprise, ends[rows].float().to(inputs.device), log_odds + math.log(copies))
        network = train(_problem("endings", inputs[rows], fold[rows], loss, tuning))
        return cls(limits, log_odds, network)

    def __call__(self, inputs: Tensor, expected: Tensor, mixture: Tensor) -> Tensor:
        logits = expected.new_full((len(expected),), self.log_odds)
        if self.network:
            logits += mixed(self.network(inputs), mixture)[:, 0]
        chances = logits.sigmoid()
        for limit in reversed(self.limits):
            chances[limit.passed(expected)] = limit.share
        return chances


@dataclass(frozen=True, eq=False)
class Rewards:
    """`Rewards` give the means of some amounts, for the steps that go on or for the last."""

    mean: Tensor
    spread: Tensor
    low: Tensor
    high: Tensor
    network: Ensemble | None

    @classmethod
    def fit(
        cls, name: str, inputs: Tensor, amounts: Tensor, fold: Tensor, train: Train, tuning: Tuning
    ) -> "Rewards":
        """The network has an output for each of the `amounts`, (N, k), that varies."""
        amounts = amounts if len(amounts) else amounts.new_zeros(1, amounts.shape[1])
        (spread, mean), (low, high) = (
            torch.std_mean(amounts, 0, correction=0),
            amounts.aminmax(dim=0),
        )
        if not (varies := low < high).any():
            return cls(mean, spread, low, high, None)
        targets = ((amounts - mean) / spread)[:, varies].float().to(inputs.device)
        loss = partial(_squared_error, targets, tuning.least_error**2)
        problem = _problem(name, inputs, fold, loss, tuning, targets.shape[1])
        return cls(mean, spread, low, high, train(problem))

    def __call__(self, inputs: Tensor, mixture: Tensor) -> Tensor:
        learned = self.mean.new_zeros(len(inputs), len(self.mean))
        if self.network:
            learned[:, self.low < self.high] = mixed(self.network(inputs), mixture).double()
        return (self.mean + self.spread * learned).clamp(self.low, self.high)


@dataclass(frozen=True, eq=False)
class Scatter:
    """A scatter shows how logged `rewards` lie around their sorted held-out `means`.

    Attributes:
        has_levels: the rewards take a few values only, as clicks do, and none between.
    """

    means: Floats
    rewards: Floats
    has_levels: bool

    @classmethod
    def of(
        cls, fitted: Rewards, inputs: Tensor, rewards: Tensor, fold: Tensor, tuning: Tuning
    ) -> "Scatter":
        if not fitted.network:
            return cls(fitted.mean.numpy(), fitted.mean.numpy(), False)
        rows, members = slice(0, None, len(fold) // tuning.pool_rows + 1), fitted.network.members
        means = fitted(inputs[rows], torch.eye(members).float()[:, fold[rows] % members])[:, 0]
        order, rewards = means.argsort(), rewards[rows]
        has_levels = len(rewards.unique()) <= tuning.few_values
        return cls(means[order].numpy(), rewards[order].numpy(), has_levels)

    def drawn(self, means: Floats, rng: np.random.Generator) -> Floats:
        """Each takes the noise of a logged step with about its mean (predictive mean matching)."""
        count = len(self.means)
        first, stop = (self.means.searchsorted(means, side) for side in ("left", "right"))
        reach = math.isqrt(count) // 2
        first = (first - reach).clip(0, count - 1)
        donors = rng.integers(first, (stop + reach).clip(first + 1, count))
        shift = 0 if self.has_levels else means - self.means[donors]
        return np.asarray(self.rewards[donors] + shift).clip(self.rewards.min(), self.rewards.max())


def mixed(outputs: Tensor, mixture: Tensor) -> Tensor:
    """Return the members' outputs under each row's weights (members, N), on the CPU."""
    return (outputs.cpu() * mixture[..., None]).sum(dim=0)


def _problem(
    name: str, inputs: Tensor, fold: Tensor, loss: Loss, tuning: Tuning, outputs: int = 1
) -> Problem:
    sizes = [tuning.network_width] * 2 + [outputs]
    return Problem(name, inputs, fold, sizes, loss, tuning.short_training)


def _surprise(ends: Tensor, log_odds: float, outputs: Tensor, rows: Tensor) -> Tensor:
    """Return the log loss, in units of that at the base rate, however rare terminations are."""
    rate = 1 / (1 + math.exp(-log_odds))
    entropy = -rate * math.log(rate) - (1 - rate) * math.log1p(-rate)
    each = binary_cross_entropy_with_logits(
        outputs[..., 0] + log_odds, ends[rows], reduction="none"
    )
    return each.mean(dim=1) / entropy


def _squared_error(targets: Tensor, least: float, outputs: Tensor, rows: Tensor) -> Tensor:
    return ((outputs - targets[rows]).square().mean(dim=1) + least).log().mean(dim=1) / 2
