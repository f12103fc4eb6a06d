"""A policy that takes the best action among those that the log supports."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer._messages import InputError
from tdformer._storage import Format
from tdformer.evaluation.offpolicy.actions import DiscreteActions
from tdformer.evaluation.offpolicy.critics import KernelQ, QCritic, TableQ, describe_q, stored_q
from tdformer.evaluation.offpolicy.neighbours import Neighbours
from tdformer.logs.states import StateSchema

POLICY = Format("policy", "`tdformer improve --save` or Policy.save")

_LEAST_NEIGHBOURS = 3  # of 64, that must have taken a discrete action
_CANDIDATES = 16  # neighbours whose continuous actions are considered
_STATES_AT_ONCE = 4096

MaskFunction = Callable[[NDArray[Any]], Any]


@dataclass(frozen=True, eq=False)
class Policy:
    """What `improve` returns: a deterministic function from observations to actions."""

    _schema: StateSchema = field(repr=False)
    _critic: QCritic = field(repr=False)
    # For a table, each action's rank in each state; else the action taken at each logged key.
    _support: Tensor = field(repr=False)
    # True if a mask is needed, and only the caller can give it.
    _allowed: MaskFunction | NDArray[np.bool_] | bool = field(repr=False)

    def __call__(self, observations: Any, allowed: Any = None) -> NDArray[Any]:
        """Actions as the log holds them: (N,) if discrete, and (N, k) if continuous.

        Args:
            observations: as for `Result.predict`.
            allowed: flags (N, A) or (A,) in the order of `log.action_labels`, in place of the
                policy's own mask.
        """
        states = torch.from_numpy(self._schema.read(observations))
        mask, actions = self._mask(states, allowed), self._critic.actions
        if mask is not None and not mask.any(dim=1).all():
            row = int((~mask.any(dim=1)).nonzero()[0])
            raise InputError(
                f"The mask allows no action for observation {row}. Allow at least one."
            )
        chosen = self._choose(states, mask)
        return (
            np.array(actions.labels)[chosen.numpy()]
            if isinstance(actions, DiscreteActions)
            else chosen.numpy()
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically. It contains states and actions from the log."""
        fixed = (
            self._allowed.tolist() if isinstance(self._allowed, np.ndarray) else bool(self._allowed)
        )
        description = describe_q(self._critic) | self._schema.describe() | {"allowed": fixed}
        POLICY.write(path, description, self._critic.tensors() | {"support": self._support})

    def _choose(self, states: Tensor, mask: Tensor | None, nearest: Tensor | None = None) -> Tensor:
        """Indices of discrete actions, or continuous ones. `nearest` saves a search."""
        if isinstance(self._critic, TableQ):
            self._critic(states)  # warns of unseen states
            return _best(self._support[self._critic.values.locate(states)[0]], mask)
        parts = torch.arange(len(states)).split(_STATES_AT_ONCE)
        return torch.cat(
            [
                self._by_kernel(self._critic, states[i], _part(mask, i), _part(nearest, i))
                for i in parts
            ]
        )

    def _by_kernel(
        self, critic: KernelQ, states: Tensor, mask: Tensor | None, nearest: Tensor | None
    ) -> Tensor:
        neighbours, (_, slopes) = Neighbours(critic.keys, self._support), critic.split(states)
        nearest = neighbours.of(critic.place(states)) if nearest is None else nearest
        if isinstance(critic.actions, DiscreteActions):
            counts = neighbours.counts(nearest, critic.actions)
            return _best(ranks(slopes, counts, counts >= _LEAST_NEIGHBOURS), mask)
        candidates = self._support[nearest[:, :_CANDIDATES]]
        if not len(states):
            return self._support[:0]
        embedded = critic.actions.embed(candidates.flatten(0, 1)).unflatten(0, candidates.shape[:2])
        return candidates[
            torch.arange(len(states)), (embedded @ slopes[..., None])[..., 0].argmax(dim=1)
        ]

    def _mask(self, states: Tensor, given: Any) -> Tensor | None:
        allowed = self._allowed if given is None else given
        if allowed is False:
            return None
        if allowed is True:
            raise InputError(
                "This policy was made with a mask that it does not hold. Call it with allowed=, "
                "flags (N, A), or give load_policy the mask's function."
            )
        flags = allowed(self._schema.as_logged(states.numpy())) if callable(allowed) else allowed
        return as_mask(flags, len(states), self._critic.actions)


def load_policy(path: str | os.PathLike[str], allowed: MaskFunction | None = None) -> Policy:
    """Read what `Policy.save` wrote. A file holds no code, so give a mask's function again."""
    description, tensors = POLICY.read(path)
    stored = description["allowed"]
    mask = allowed or (stored if isinstance(stored, bool) else np.array(stored))
    return Policy(
        StateSchema.described(description), stored_q(description, tensors), tensors["support"], mask
    )


def ranks(values: Tensor, counts: Tensor, supported: Tensor) -> Tensor:
    """Supported actions rank by value, and below them the rest by how often they were taken."""
    by_value, by_count = (x.argsort(dim=1, stable=True).argsort(dim=1) for x in (values, counts))
    return torch.where(supported, values.shape[1] + by_value, by_count)


def as_mask(flags: Any, count: int, actions: object) -> Tensor:
    if not isinstance(actions, DiscreteActions):
        raise InputError("A mask needs discrete actions. Leave it out.")
    array, width = np.asarray(flags), len(actions.labels)
    if array.shape not in ((width,), (count, width)) or not np.isin(array, (0, 1)).all():
        raise InputError(
            f"The mask has shape {array.shape}. Give true or false for each of the {width} "
            f"actions, as ({width},) or (N, {width})."
        )
    return torch.from_numpy(array.astype(bool)).expand(count, -1)


def _best(ranking: Tensor, mask: Tensor | None) -> Tensor:
    return (ranking if mask is None else ranking.where(mask, -1)).argmax(dim=1)


def _part(tensor: Tensor | None, rows: Tensor) -> Tensor | None:
    return None if tensor is None else tensor[rows]
