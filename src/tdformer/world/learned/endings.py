"""The chance that a step terminates its episode."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tdformer.networks.ensemble import Ensemble
from tdformer.networks.losses import RareEventLoss
from tdformer.settings.thresholds import LEAST_EXAMPLES
from tdformer.world.learned.examples import Examples, Teacher
from tdformer.world.learned.inputs import mixed

_LIMIT_ODDS = 4.0  # terminations for each step that goes on beyond a limit, at least
_LEAST_ODDS_IN_TRAINING = 0.15  # of a termination; a batch would seldom hold a rarer one


@dataclass(frozen=True)
class Limit:
    """A limit is passed where `sign` times a `column` is above the `bound`.

    That `share` of the steps there terminated. Most simulators end episodes so. A network would
    blur the line, and bend it away from the log.
    """

    column: int
    sign: int
    bound: float
    share: float

    def passed(self, states: Tensor) -> Tensor:
        return self.sign * states[:, self.column] > self.bound


def find_limits(
    states: Tensor,
    terminated: Tensor,
    weights: Tensor | None = None,
    least_examples: int = LEAST_EXAMPLES,
) -> list[Limit]:
    """Find limits greedily, so that each explains the most terminations that are left.

    `states` are those that the steps led to, (N, d).
    """
    limits = []
    weights = torch.ones(len(states), dtype=torch.float64) if weights is None else weights
    while terminated.any() and not terminated.all():
        limit = _best_limit(states, terminated, weights, least_examples)
        if limit is None:
            break
        limits.append(limit)
        within = ~limit.passed(states)
        states, terminated, weights = states[within], terminated[within], weights[within]
    return limits


def _best_limit(
    states: Tensor, terminated: Tensor, weights: Tensor, least_examples: int
) -> Limit | None:
    # A limit that gains anything has fewer than twice the terminations beyond it.
    depth = min(2 * int(terminated.sum()), len(states))
    # A side is a column or its negative. `values` and `order` are (sides, depth), from the extreme.
    values, order = torch.cat([states.T, -states.T]).topk(depth)
    gains = torch.where(terminated, 1.0, -_LIMIT_ODDS)[order].cumsum(dim=1)[:, :-1]
    gains *= values.diff() < 0  # no line runs between equal values
    if gains.max() < least_examples:
        return None
    side, last = divmod(int(gains.argmax()), depth - 1)
    is_negated, column = divmod(side, states.shape[1])
    beyond = order[side, : last + 1]
    return Limit(
        column=column,
        sign=-1 if is_negated else 1,
        bound=float(values[side, last : last + 2].mean()),
        share=_share(terminated[beyond], weights[beyond]),
    )


@dataclass(frozen=True, eq=False)
class Endings:
    """Within all `limits`, the `network` adds to the `log_odds` of a termination there.

    The network reads the expected move, and the limits the state that this leads to. Without a
    network, either all steps within the limits terminate, or none does.
    """

    limits: tuple[Limit, ...] = ()
    log_odds: float = -math.inf
    network: Ensemble | None = None

    @classmethod
    def fit(
        cls, examples: Examples, expected: Tensor, terminated: Tensor, teacher: Teacher
    ) -> "Endings":
        limits = tuple(find_limits(expected, terminated, examples.weights))
        within = torch.ones_like(terminated)
        for limit in limits:
            within &= ~limit.passed(expected)
        examples, terminated = examples[within], terminated[within]
        weights = examples.weights_or_ones
        share = _share(terminated, weights)
        if not 0 < share < 1:
            return cls(limits, math.inf if share == 1 else -math.inf)

        # Drawing terminations more often only shifts their log odds.
        log_odds = math.log(share / (1 - share))
        boost = max(int(_LEAST_ODDS_IN_TRAINING / share), 1)
        if boost > 1:
            examples = examples.with_weights(weights * torch.where(terminated, boost, 1))
        loss = RareEventLoss(terminated.float().to(teacher.device), log_odds + math.log(boost))
        return cls(limits, log_odds, teacher.small_network("endings", examples, loss, outputs=1))

    @property
    def can_end(self) -> bool:
        return bool(self.limits) or self.log_odds > -math.inf

    def __call__(self, inputs: Tensor, expected: Tensor, mixture: Tensor) -> Tensor:
        """Return the chance that each step terminates, (N,)."""
        logits = expected.new_full((len(expected),), self.log_odds)
        if self.network:
            logits += mixed(self.network(inputs), mixture)[:, 0]
        chances = logits.sigmoid_()
        for limit in reversed(self.limits):  # the first that is passed decides
            chances = chances.masked_fill(limit.passed(expected), limit.share)
        return chances


def _share(flags: Tensor, weights: Tensor) -> float:
    return float(weights[flags].sum() / weights.sum())
