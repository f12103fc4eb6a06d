"""A learner's gradient, from samples or exactly."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdformer.reasoning.learners import Learner, PolicyGradient, Supervised
from tdformer.reasoning.model import BooleanTransformer, read
from tdformer.reasoning.task import BooleanTask, as_bits
from tdformer.support.checks import require, require_whole
from tdformer.support.messages import InputError

_MOST_ENUMERATED_BITS = 24
_CELLS_AT_ONCE = 2**18
_SETTLED = 0.45


class Gradient(NamedTuple):
    """The direction that raises the reward or lowers the loss, with the shape of the scores."""

    mean: Tensor
    standard_error: Tensor


@torch.no_grad()
def gradient(
    model: BooleanTransformer,
    task: BooleanTask,
    learner: Learner,
    samples: int | None = 50_000,
    seed: int | np.random.Generator = 0,
) -> Gradient:
    """One sample adds pull_j σ_pj (y_p − ξ_j) to entry (p, j). Memory does not grow with samples.

    Args:
        samples: of uniform inputs. None sums over every input and, for RL, every chain.
    """
    check_pair(model, task)
    require("learner", learner, isinstance(learner, Learner), "PolicyGradient() or Supervised()")
    attention = model.attention()
    first, second = torch.zeros_like(attention), torch.zeros_like(attention)
    size = torch.zeros_like(attention[0])
    for rows, weight in _batches(model, task, learner, samples, np.random.default_rng(seed)):
        means = read(attention, rows)
        pull = learner._pull(task, rows, *model.gate.chance_and_slope(means))
        weighted = pull * weight
        first += rows @ weighted.T - (weighted * means).sum(dim=1)
        size += weighted.abs().sum(dim=1)
        # Since y_p² = 1, (y_p − ξ)² = 1 + ξ² − 2 ξ y_p.
        squares = weighted.mul_(pull)
        crossed = squares * means
        second += squares.addcmul_(crossed, means).sum(dim=1) - 2 * rows @ crossed.T

    # What only rounding keeps from 0 must not become a full step under sign().
    first *= first.abs() > 1e3 * torch.finfo(first.dtype).eps * size
    if isinstance(learner, Supervised) and learner.loss_filter:
        unsettled = [level for level in task._layout.levels if not settled(attention)[level].all()]
        first[:, unsettled[0].stop if unsettled else task.k :] = 0
    variance = (second - first.square()).clamp(min=0) / samples if samples else 0 * second
    return Gradient(attention * first, attention * variance.sqrt())


@torch.no_grad()
def critical_component(model: BooleanTransformer, task: BooleanTask, sequences: Any) -> Tensor:
    """γ^p_j = (2/(k − 1)) ψ'(ξ_j) φ₂(j's children) y_p for each sequence, (n, positions, tokens).

    Over the model's own samples, E[σ_p (γ^p − Σ_q σ_q γ^q)] is the process reward's gradient.
    """
    check_pair(model, task)
    rows = as_bits(sequences, len(model.scores)).T.to(model.scores)
    _, slope = model.gate.chance_and_slope(read(model.attention(), rows))
    pull = 2 / (task.k - 1) * slope * task._labels(rows)
    return rows.T[:, :, None] * pull.T[:, None, :] * model.visible


def settled(attention: Tensor) -> Tensor:
    """The tokens that attend to just two positions, whichever those are."""
    return attention.topk(2, dim=0).values[1] >= _SETTLED


def check_pair(model: BooleanTransformer, task: BooleanTask) -> None:
    require("model", model, isinstance(model, BooleanTransformer), "a BooleanTransformer")
    require("task", task, isinstance(task, BooleanTask), "a BooleanTask")
    if model._layout != task._layout:
        raise InputError(f"The model does not fit {task}. Build it with the same d, k and shape.")


def _batches(
    model: BooleanTransformer,
    task: BooleanTask,
    learner: Learner,
    samples: int | None,
    rng: np.random.Generator,
) -> Iterator[tuple[Tensor, Tensor | float]]:
    """Sequences as (positions, n), and their weights in the mean."""
    width = max(_CELLS_AT_ONCE // len(model.scores), 1024)
    if samples is not None:
        require_whole("samples", samples, least=2)
        for start in range(0, samples, width):
            inputs = task.inputs(min(width, samples - start), rng)
            yield learner._sequences(model, task, inputs, rng).T.to(model.scores), 1 / samples
        return

    sampled = isinstance(learner, PolicyGradient)
    bits = len(model.scores) if sampled else task.d
    if bits > _MOST_ENUMERATED_BITS:
        raise InputError(
            f"An exact gradient would sum over 2^{bits} cases, and the limit is "
            f"2^{_MOST_ENUMERATED_BITS}. Give a number of samples, or a smaller d or k."
        )
    for start in range(0, 2**bits, width):
        codes = torch.arange(start, min(start + width, 2**bits))
        cases = (2 * (codes >> torch.arange(bits)[:, None] & 1) - 1).to(model.scores)
        if sampled:
            chances = 0.5 + cases[task.d :] * (model(cases.T).T - 0.5)
            yield cases, chances.prod(dim=0) / 2**task.d
        else:
            yield learner._sequences(model, task, cases.T, None).T.to(cases), 1 / 2**task.d
