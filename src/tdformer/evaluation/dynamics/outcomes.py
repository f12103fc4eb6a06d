"""The chance that a step ends the episode, and its mean reward if it does and if it does not.

All read the move too, on which they often depend in a simple way: the one that was made if the
episode goes on, and otherwise the expected one. No value depends on a reward's other noise.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from tdformer.evaluation.core.tuning import Tuning
from tdformer.evaluation.dynamics.networks import Ensemble, Loss, Problem, Train


@dataclass(frozen=True)
class Limit:
    """Beyond `bound` in one column (on the side of `sign`), that share of steps were the last.

    Most simulators end episodes so. A network would blur the line, and bend it away from the log.
    """

    column: int
    sign: int
    bound: float
    share: float

    def passed(self, expected: Tensor) -> Tensor:
        return self.sign * expected[:, self.column] > self.bound


def limits_of(expected: Tensor, ends: Tensor, tuning: Tuning) -> list[Limit]:
    """Greedily, each explaining the most terminations that are left."""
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
    """Within all limits, the `network` adds to the log odds of a termination there."""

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
    """The mean reward of the steps that go on, or of those that end an episode."""

    mean: float
    spread: float
    low: float
    high: float
    network: Ensemble | None

    @classmethod
    def fit(
        cls, name: str, inputs: Tensor, rewards: Tensor, fold: Tensor, train: Train, tuning: Tuning
    ) -> "Rewards":
        rewards = rewards if len(rewards) else rewards.new_zeros(1)
        spread, mean, low, high = map(
            float, (*torch.std_mean(rewards, correction=0), *rewards.aminmax())
        )
        if low == high:
            return cls(mean, spread, low, high, None)
        targets = ((rewards - mean) / spread).float().to(inputs.device)
        loss = partial(_squared_error, targets, tuning.least_error**2)
        return cls(mean, spread, low, high, train(_problem(name, inputs, fold, loss, tuning)))

    def __call__(self, inputs: Tensor, mixture: Tensor) -> Tensor:
        learned = mixed(self.network(inputs), mixture)[:, 0] if self.network else torch.zeros(1)
        return (self.mean + self.spread * learned.double()).clamp(self.low, self.high)


def mixed(outputs: Tensor, mixture: Tensor) -> Tensor:
    """The members' outputs under each row's weights (members, N), on the CPU."""
    return (outputs.cpu() * mixture[..., None]).sum(dim=0)


def _problem(name: str, inputs: Tensor, fold: Tensor, loss: Loss, tuning: Tuning) -> Problem:
    return Problem(
        name, inputs, fold, [tuning.network_width] * 2 + [1], loss, tuning.short_training
    )


def _surprise(ends: Tensor, log_odds: float, outputs: Tensor, rows: Tensor) -> Tensor:
    """In units of the surprise at the base rate, however rare terminations are."""
    rate = 1 / (1 + math.exp(-log_odds))
    entropy = -rate * math.log(rate) - (1 - rate) * math.log1p(-rate)
    each = binary_cross_entropy_with_logits(
        outputs[..., 0] + log_odds, ends[rows], reduction="none"
    )
    return each.mean(dim=1) / entropy


def _squared_error(targets: Tensor, least: float, outputs: Tensor, rows: Tensor) -> Tensor:
    return ((outputs[..., 0] - targets[rows]).square().mean(dim=1) + least).log() / 2
