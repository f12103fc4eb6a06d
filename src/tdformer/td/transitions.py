"""The context that every algorithm and model reads."""

from collections.abc import Callable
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
        actions: (..., n), whole numbers from 0, or None.
        optimal_values: (..., n, A), Q* of each action in each of the `states`, or None. They are
            labels for an objective, which no model should read.
    """

    states: Tensor
    rewards: Tensor
    next_states: Tensor
    discounts: Tensor
    counts: Tensor
    # An instance holds these only if they were given, so `vars` lists just its tensors.
    actions: Tensor | None = None
    optimal_values: Tensor | None = None

    def __init__(
        self,
        states: Any,
        rewards: Any,
        next_states: Any,
        discounts: Any,
        counts: Any = 1.0,
        *,
        actions: Any = None,
        optimal_values: Any = None,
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
        if actions is not None:
            vars(self)["actions"] = _as_actions(actions, like=rewards)
        if optimal_values is not None:
            vars(self)["optimal_values"] = _as_labels(optimal_values, like=rewards)

    @classmethod
    def from_path(
        cls, states: Any, rewards: Any, discounts: Any, *, actions: Any = None
    ) -> "Transitions":
        """From the n + 1 states of one trajectory, (..., n + 1, d), and its n rewards."""
        states = torch.atleast_2d(as_floats(states))
        return cls(states[..., :-1, :], rewards, states[..., 1:, :], discounts, actions=actions)

    def __getitem__(self, index: Any) -> "Transitions":
        """Indexes the leading dimensions: the tasks of a batch, and then the transitions."""
        return each_part(self, lambda part: part[index])

    def to(self, *target: Any) -> "Transitions":
        """On another device or in another dtype, as by `Tensor.to`."""
        # The other parts follow the states.
        return Transitions(**vars(self) | {"states": self.states.to(*target)})


def each_part(context: Transitions, change: Callable[[Tensor], Tensor]) -> Transitions:
    return Transitions(**{name: change(part) for name, part in vars(context).items()})


def _as_actions(actions: Any, like: Tensor) -> Tensor:
    given = actions if isinstance(actions, Tensor) else as_floats(actions)
    is_whole = not given.is_floating_point() or bool((given % 1 == 0).all())
    if given.shape != like.shape or not is_whole:
        raise InputError(
            f"Actions of shape {tuple(given.shape)} cannot be used. Give a whole number for each "
            f"transition, {tuple(like.shape)}."
        )
    return given.to(like.device, torch.int64)


def _as_labels(optimal_values: Any, like: Tensor) -> Tensor:
    values = as_floats(optimal_values, like=like)
    if values.shape[:-1] != like.shape:
        raise InputError(
            f"The optimal values have shape {tuple(values.shape)}. Give one for each transition "
            "and action, (..., n, A)."
        )
    return values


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
