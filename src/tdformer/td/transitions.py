"""The context that every algorithm and model reads."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer.support.messages import InputError


@dataclass(frozen=True, init=False, eq=False)
class Transitions:
    """n transitions. Leading dimensions are a batch of tasks.

    Arrays and lists become tensors: float64, unless `states` is a floating-point tensor.

    Attributes:
        states: (..., n, d).
        rewards: (..., n).
        next_states: (..., n, d).
        discounts: (..., n), with 0 after a termination. One number may be given for all.
        counts: (..., n), how many times each transition occurs; by default once. This merges
            repeats, weights a known distribution, and pads with 0.
    """

    states: Tensor
    rewards: Tensor
    next_states: Tensor
    discounts: Tensor
    counts: Tensor

    def __init__(
        self, states: Any, rewards: Any, next_states: Any, discounts: Any, counts: Any = 1.0
    ) -> None:
        states = as_floats(states)
        rewards, next_states, discounts, counts = (
            as_floats(part, like=states) for part in (rewards, next_states, discounts, counts)
        )
        shape = states.shape[:-1]
        if (
            states.ndim < 2
            or 0 in states.shape[-2:]
            or (rewards.shape, next_states.shape) != (shape, states.shape)
            or not {discounts.shape, counts.shape} <= {(), shape[-1:], shape}
        ):
            given = (tuple(x.shape) for x in (states, rewards, next_states, discounts, counts))
            raise InputError(
                f"The shapes {', '.join(map(str, given))} do not fit. Give states (..., n, d), "
                "rewards (..., n), next_states (..., n, d), and discounts and counts as a number "
                "or (..., n), with n and d at least 1."
            )
        vars(self).update(
            states=states,
            rewards=rewards,
            next_states=next_states,
            discounts=discounts.expand(shape),
            counts=counts.expand(shape),
        )

    @classmethod
    def from_path(cls, states: Any, rewards: Any, discounts: Any) -> "Transitions":
        """From the n + 1 states of one trajectory, (..., n + 1, d), and its n rewards."""
        states = torch.atleast_2d(as_floats(states))
        return cls(states[..., :-1, :], rewards, states[..., 1:, :], discounts)

    def __getitem__(self, index: Any) -> "Transitions":
        """Indexes the leading dimensions: the tasks of a batch, and then the transitions."""
        return Transitions(*(part[index] for part in vars(self).values()))

    def to(self, *target: Any) -> "Transitions":
        """On another device or in another dtype, as by `Tensor.to`."""
        return Transitions(*(part.to(*target) for part in vars(self).values()))


def as_floats(values: Any, like: Tensor | None = None) -> Tensor:
    if not isinstance(values, Tensor):
        try:
            values = torch.from_numpy(np.array(values, dtype=np.float64))
        except (TypeError, ValueError) as error:
            raise InputError(f"Give an array of numbers ({error}).") from error
    tensor: Tensor = values
    if like is not None:
        return tensor.to(like)
    return tensor if tensor.is_floating_point() else tensor.double()


def shares(context: Transitions) -> Tensor:
    """Each transition's weight in a mean: 1/n unless there are counts."""
    return context.counts / context.counts.sum(dim=-1, keepdim=True)


def as_queries(queries: Any, context: Transitions) -> Tensor:
    """(..., q, d) for every task of the context."""
    points = as_floats(queries, like=context.states)
    *batch, _, d = context.states.shape
    if points.ndim < 2 or points.shape[-1] != d or points.shape[:-2] not in ((), tuple(batch)):
        raise InputError(
            f"The queries have shape {tuple(points.shape)}, and the context's states "
            f"{tuple(context.states.shape)}. Give (..., q, {d}), or (q, {d}) for all tasks alike."
        )
    return points.expand(*batch, -1, -1)
