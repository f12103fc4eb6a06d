"""Kernel TD as a plain loop: the reference for the transformer."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tdformer.td.kernels import Kernel


def kernel_td(
    states: Tensor,
    rewards: Tensor,
    next_states: Tensor,
    discounts: Tensor | float,
    queries: Tensor,
    *,
    kernel: Kernel,
    step_sizes: Iterable[float],
) -> Tensor:
    """Run v_{k+1}(s) = v_k(s) + α_k Σ_j δ_j κ(s_j, s) from v_0 = 0.

    Args:
        states: (n, d), which are also the kernel's centres.
        rewards: (n,).
        next_states: (n, d).
        discounts: γ, or (n,) with 0 after a termination.
        queries: (q, d).
        kernel: κ.
        step_sizes: α_k for each of L steps. The sum is not divided by n.

    Returns:
        (L + 1, q): row k is v_k at the queries.
    """
    coefficients = states.new_zeros(len(states))

    def value(points: Tensor) -> Tensor:
        return coefficients @ kernel(states, points)

    history = [value(queries)]
    for step_size in step_sizes:
        errors = rewards + discounts * value(next_states) - value(states)
        coefficients = coefficients + step_size * errors
        history.append(value(queries))
    return torch.stack(history)
