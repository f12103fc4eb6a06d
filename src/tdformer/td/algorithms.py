"""TD as plain loops: the references for the transformers. All start from v = 0."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tdformer.support.checks import real, require, require_whole
from tdformer.td.kernels import DotProductScore, Kernel
from tdformer.td.transitions import Transitions, as_queries, shares

StepSize = float | Sequence[float]
# From points (..., p, d) to the weight of each transition at each point, (..., p, n).
Attention = Callable[[Tensor], Tensor]

DOT_PRODUCT = DotProductScore()


def kernel_td(
    context: Transitions, queries: Any, steps: int, *, kernel: Kernel, step_size: StepSize = 1.0
) -> Tensor:
    """v(s) ← v(s) + (α/n) Σ_i κ(s_i, s) δ_i.

    Args:
        context: its states are the kernel's centres.
        queries: (..., q, d), or (q, d) for all tasks alike.
        steps: L.
        kernel: κ, from points (..., a, d) and (..., b, d) to (..., a, b).
        step_size: α, or one for each step.

    Returns:
        (L + 1, ..., q): the values at the queries after 0, 1, …, L steps.
    """
    attention = kernel_attention(context, kernel)
    sums = summed_errors(context, attention, schedule(step_size, steps))
    return _read(attention(as_queries(queries, context)), sums)


def softmax_td(
    context: Transitions,
    queries: Any,
    steps: int,
    *,
    score: Kernel = DOT_PRODUCT,
    step_size: StepSize = 1.0,
) -> Tensor:
    """v(s) ← v(s) + α Σ_i K(s_i, s) δ_i, where K(·, s) is the softmax of score(·, s).

    It can diverge: see `diagonality`. Arguments and result are as for `kernel_td`.
    """
    attention = softmax_attention(context, score)
    sums = summed_errors(context, attention, schedule(step_size, steps))
    return _read(attention(as_queries(queries, context)), sums)


def softmax_backup(
    context: Transitions, queries: Any, steps: int, *, score: Kernel = DOT_PRODUCT
) -> Tensor:
    """v(s) ← Σ_i K(s_i, s) (r_i + γ_i v(s'_i)): always a γ-contraction, but it smooths.

    Arguments and result are as for `softmax_td`.
    """
    require_whole("steps", steps, least=0)
    attention = softmax_attention(context, score)
    return _read(attention(as_queries(queries, context)), targets(context, attention, steps))


def batch_td(context: Transitions, steps: int, *, step_size: StepSize = 1.0) -> Tensor:
    """w ← w + (α/n) Σ_i δ_i s_i, for v(s) = ⟨w, s⟩. Returns every iterate, (L + 1, ..., d)."""
    iterates = [torch.zeros_like(context.states[..., 0, :])]
    for size in schedule(step_size, steps):
        iterates.append(iterates[-1] + size * mean_update(iterates[-1], context))
    return torch.stack(iterates)


def mean_update(weights: Tensor, context: Transitions) -> Tensor:
    """(1/n) Σ_i δ_i(w) s_i, for w (..., d)."""
    now, after = _apply(context.states, weights), _apply(context.next_states, weights)
    errors = context.rewards + context.discounts * after - now
    return _apply(context.states.mT, shares(context) * errors)


def kernel_attention(context: Transitions, kernel: Kernel) -> Attention:
    return lambda points: kernel(context.states, points).mT * shares(context)[..., None, :]


def softmax_attention(context: Transitions, score: Kernel) -> Attention:
    prior = context.counts.log()[..., None, :]
    return lambda points: (score(context.states, points).mT + prior).softmax(dim=-1)


def summed_errors(
    context: Transitions, attention: Attention, step_sizes: Sequence[float]
) -> Iterator[Tensor]:
    """After each step, the c for which v(s) = attention(s) · c: the sum of α δ so far."""
    change = context.discounts[..., None] * attention(context.next_states)
    change = change - attention(context.states)
    total = torch.zeros_like(context.rewards)
    yield total
    for size in step_sizes:
        total = total + size * (context.rewards + _apply(change, total))
        yield total


def targets(context: Transitions, attention: Attention, steps: int) -> Iterator[Tensor]:
    """After each backup, the c for which v(s) = attention(s) · c: the latest r + γ v(s')."""
    ahead = context.discounts[..., None] * attention(context.next_states)
    latest = torch.zeros_like(context.rewards)
    yield latest
    for _ in range(steps):
        latest = context.rewards + _apply(ahead, latest)
        yield latest


def schedule(step_size: StepSize, steps: int) -> list[float]:
    require_whole("steps", steps, least=0)
    given: Any = step_size
    sizes = list(given) if hasattr(given, "__iter__") else [given] * steps
    usable = all(math.isfinite(real(size)) for size in sizes)
    remedy = f"a finite number, or {steps} of them"
    require("step_size", step_size, usable and len(sizes) == steps, remedy)
    return [float(size) for size in sizes]


def _apply(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices @ vectors[..., None])[..., 0]


def _read(attention: Tensor, coefficients: Iterator[Tensor]) -> Tensor:
    return (attention @ torch.stack(list(coefficients), dim=-1)).movedim(-1, 0)
