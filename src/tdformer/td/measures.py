"""How far values or weights are from where TD would take them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tdformer.support.messages import InputError
from tdformer.td.algorithms import mean_update
from tdformer.td.transitions import Transitions, as_floats, shares


def msve(values: Any, true_values: Any, distribution: Any) -> Tensor:
    """The mean squared value error Σ_s μ(s) (v(s) − v_π(s))², over the last dimension."""
    squares = (as_floats(values) - as_floats(true_values)).square()
    return (as_floats(distribution) * squares).sum(dim=-1)


def mspbe(weights: Any, context: Transitions) -> Tensor:
    """The mean squared projected Bellman error of v(s) = ⟨w, s⟩: uᵀ C⁺ u, for w (..., d).

    u = E[δ s] and C = E[s sᵀ] are means over the context. `MRPs.known_dynamics()` makes them exact.
    """
    update = mean_update(_as_weights(weights, context), context)
    covariance = context.states.mT @ (shares(context)[..., None] * context.states)
    whitened = torch.linalg.pinv(covariance, hermitian=True) @ update[..., None]
    squares: Tensor = update * whitened[..., 0]
    return squares.sum(dim=-1)


def eun(weights: Any, context: Transitions) -> Tensor:
    """The empirical update norm ‖(1/n) Σ_i δ_i(w) s_i‖², for w (..., d)."""
    return mean_update(_as_weights(weights, context), context).square().sum(dim=-1)


def neu(
    values: Tensor, targets: Tensor, parameters: Iterable[Tensor], distribution: Any = 1.0
) -> Tensor:
    """The norm of the expected update, ‖E[(target − v) ∇_θ v]‖.

    Args:
        values: a model's outputs, with their graph.
        targets: r + γ v(s') for each, or its expectation. No gradient flows through them.
        parameters: θ.
        distribution: the weight of each value in the mean. By default they count alike.
    """
    if targets.shape != values.shape or not values.requires_grad:
        raise InputError(
            "Give values that a model computed with gradients on, and targets of the same shape."
        )
    mass = as_floats(distribution, like=values).expand_as(values)
    errors = (mass / mass.sum() * (targets - values)).detach()
    gradients = torch.autograd.grad(values, list(parameters), errors, materialize_grads=True)
    return torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()


def _as_weights(weights: Any, context: Transitions) -> Tensor:
    vectors, d = as_floats(weights, like=context.states), context.states.shape[-1]
    if vectors.shape[-1:] != (d,):
        raise InputError(f"The weights have shape {tuple(vectors.shape)}. Give (..., {d}).")
    return vectors
