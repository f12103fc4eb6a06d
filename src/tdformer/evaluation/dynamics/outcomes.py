"""The chance that a step ends the episode, and its mean reward if it does and if it does not.

Both read the expected next observation too, on which they often depend in a simple way. No value
depends on how a reward varies about its mean, or on the state in which an episode ends.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.tuning import Tuning
from tdformer.evaluation.dynamics.networks import Ensemble, Loss, trained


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
        if scores.max() < tuning.least_limit:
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
        cls, inputs: Tensor, expected: Tensor, ends: Tensor, fold: Tensor, log: Log
    ) -> "Endings":
        limits, within = limits_of(expected, ends, log.tuning), torch.ones_like(ends)
        for limit in limits:
            within &= ~limit.passed(expected)
        log_odds = float(ends[within].double().mean().logit())
        if not math.isfinite(log_odds):
            return cls(limits, log_odds, None)
        loss = partial(_surprise, ends[within].float().to(inputs.device), log_odds)
        rows = within.nonzero()[:, 0]
        network = _trained("Fitting the endings", inputs[rows], fold[rows], 1, loss, log)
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
    """Each tensor has an entry for steps that go on, and one for those that end the episode."""

    mean: Tensor
    spread: Tensor
    low: Tensor
    high: Tensor
    network: Ensemble | None

    @classmethod
    def fit(
        cls, inputs: Tensor, rewards: Tensor, ends: Tensor, fold: Tensor, log: Log
    ) -> "Rewards":
        kinds = [rewards[rows] if rows.any() else rewards for rows in (~ends, ends)]
        moments = [[x.mean(), x.std(correction=0), x.min(), x.max()] for x in kinds]
        mean, spread, low, high = torch.tensor(moments, dtype=torch.float64).T
        if (low == high).all():
            return cls(mean, spread, low, high, None)
        kind = ends.long()
        targets = ((rewards - mean[kind]) / spread[kind]).where((low < high)[kind], 0).float()
        targets, kind = targets.to(inputs.device), kind.to(inputs.device)
        loss = partial(_squared_error, targets, kind, log.tuning.least_error**2)
        network = _trained("Fitting the rewards", inputs, fold, 2, loss, log)
        return cls(mean, spread, low, high, network)

    def __call__(self, inputs: Tensor, ending: Tensor, mixture: Tensor) -> Tensor:
        """The mean reward, given the chance that the step is the last."""
        learned = mixed(self.network(inputs), mixture) if self.network else ending.new_zeros(1, 2)
        going_on, last = (self.mean + self.spread * learned).clamp(self.low, self.high).T
        return torch.lerp(going_on, last, ending)


def mixed(outputs: Tensor, mixture: Tensor) -> Tensor:
    """The members' outputs under each row's weights (members, N), on the CPU."""
    return (outputs.cpu() * mixture[..., None]).sum(dim=0)


def _trained(
    title: str, inputs: Tensor, fold: Tensor, outputs: int, loss: Loss, log: Log
) -> Ensemble:
    sizes, steps = [*log.tuning.outcome_layers, outputs], log.tuning.outcome_steps
    return trained(title, inputs, fold, sizes, loss, steps, log.settings)


def _surprise(ends: Tensor, log_odds: float, outputs: Tensor, rows: Tensor) -> Tensor:
    """In units of the surprise at the base rate, however rare terminations are."""
    rate = 1 / (1 + math.exp(-log_odds))
    entropy = -rate * math.log(rate) - (1 - rate) * math.log1p(-rate)
    each = binary_cross_entropy_with_logits(
        outputs[..., 0] + log_odds, ends[rows], reduction="none"
    )
    return each.mean(dim=1) / entropy


def _squared_error(
    targets: Tensor, kind: Tensor, least: float, outputs: Tensor, rows: Tensor
) -> Tensor:
    errors = outputs.gather(2, kind[rows][..., None])[..., 0] - targets[rows]
    return (errors.square().mean(dim=1) + least).log() / 2
