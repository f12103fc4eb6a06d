"""Updates, and the record of what they did."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdformer.reasoning.gradients import Gradient, check_pair, gradient, settled
from tdformer.reasoning.learners import Learner
from tdformer.reasoning.model import BooleanTransformer
from tdformer.reasoning.task import BooleanTask
from tdformer.support.checks import real, require, require_positive, require_whole

_EXERCISES_PER_CASE = 32


@dataclass(frozen=True)
class SignUpdate:
    """W += η sign(gradient), with a guard against noise, which sign() would turn into full steps.

    Attributes:
        step_size: η. ½ ln(d/ε) leaves an attention error of ε after one update.
        significance: a column moves only if an entry is this many standard errors above 0. Then
            such entries go up and all others down. 0 is the paper's plain sign.
    """

    step_size: float = 3.0
    significance: float = 4.5

    def __post_init__(self) -> None:
        require_positive("step_size", self.step_size)
        require(
            "significance", self.significance, 0 <= real(self.significance) < math.inf, "0 or more"
        )

    def _change(self, found: Gradient) -> Tensor:
        if not self.significance:
            return self.step_size * found.mean.sign()
        rises = found.mean > self.significance * found.standard_error
        return self.step_size * (2 * rises.to(found.mean) - 1) * rises.any(dim=0)


class History(NamedTuple):
    """Before the first update, and after each.

    Attributes:
        attention: (updates + 1, positions, tokens).
        child_attention: (updates + 1, tokens), on the lesser of each token's true children.
        accuracy: (updates + 1,), of the whole chain on `task.exercises`.
    """

    attention: Tensor
    child_attention: Tensor
    accuracy: Tensor


Optimiser = Callable[[Iterable[Tensor]], torch.optim.Optimizer]
_SIGN_UPDATE = SignUpdate()


@torch.no_grad()
def train(
    model: BooleanTransformer,
    task: BooleanTask,
    learner: Learner,
    *,
    updates: int = 1,
    samples: int | None = 200_000,
    rule: SignUpdate | Optimiser = _SIGN_UPDATE,
    freeze: bool = True,
    seed: int = 0,
) -> History:
    """Train the model in place.

    Args:
        samples: fresh ones for each update. None for exact gradients, where d is small.
        rule: a `SignUpdate`, or a function from parameters to a torch optimiser.
        freeze: leave a token alone once each of its two largest weights is at least 0.45.
    """
    check_pair(model, task)
    require_whole("updates", updates, least=0)
    require_whole("seed", seed, least=0)
    usable = isinstance(rule, SignUpdate) or callable(rule)
    require("rule", rule, usable, "SignUpdate(), or a function that makes an optimiser")
    stepper = rule if isinstance(rule, SignUpdate) else rule(model.parameters())
    rng = np.random.default_rng([seed, 1])
    exercises = task.exercises(4 * (task.k - 1) * _EXERCISES_PER_CASE, np.random.default_rng(0))
    attention, accuracy = [], []
    for update in range(updates + 1):
        attention.append(model.attention())
        accuracy.append(task.accuracy(model.generate(exercises)))
        if update < updates:
            frozen = settled(attention[-1]) & freeze
            _update(model, stepper, gradient(model, task, learner, samples, rng), frozen)
    record = torch.stack(attention).cpu()
    return History(
        record, task.child_attention(record), torch.tensor(accuracy, dtype=torch.float64)
    )


def _update(
    model: BooleanTransformer,
    stepper: SignUpdate | torch.optim.Optimizer,
    found: Gradient,
    frozen: Tensor,
) -> None:
    before = model.scores.clone()
    if isinstance(stepper, SignUpdate):
        model.scores.add_(stepper._change(found))
    else:
        model.scores.grad = -found.mean
        stepper.step()
    model.scores.copy_(before.where(frozen | ~model.visible, model.scores))
