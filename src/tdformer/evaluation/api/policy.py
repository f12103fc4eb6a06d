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
from tdformer.evaluation.api.result import warn_of_unseen
from tdformer.evaluation.api.stored import POLICY, restore_critic, store_critic
from tdformer.evaluation.core.actions import ActionSpace
from tdformer.evaluation.core.tuning import TUNING, Tuning
from tdformer.evaluation.features.base import Critic
from tdformer.logs.states import StateSchema

MaskFunction = Callable[[NDArray[Any]], Any]


@dataclass(frozen=True, eq=False)
class Policy:
    """What `improve` returns: a deterministic function from observations to actions."""

    _schema: StateSchema = field(repr=False)
    _critic: Critic = field(repr=False)
    # For a table, each action's rank in each state; else the action taken at each logged key.
    _support: Tensor = field(repr=False)
    # True if a mask is needed, and only the caller can give it.
    _allowed: MaskFunction | NDArray[np.bool_] | bool = field(repr=False)
    _tuning: Tuning = field(default=TUNING, repr=False)

    def __call__(self, observations: Any, allowed: Any = None) -> NDArray[Any]:
        """Actions as the log holds them: (N,) if discrete, and (N, k) if continuous.

        Args:
            observations: as for `Result.predict`.
            allowed: flags (N, A) or (A,) in the order of `log.action_labels`, in place of the
                policy's own mask.
        """
        states = torch.from_numpy(self._schema.read(observations))
        warn_of_unseen(*self._critic.unseen(states))
        assert self._critic.actions
        return self._critic.actions.as_logged(self._choose(states, allowed))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically. It contains states and actions from the log."""
        fixed = (
            self._allowed.tolist() if isinstance(self._allowed, np.ndarray) else bool(self._allowed)
        )
        description, tensors = store_critic(self._schema, self._critic)
        POLICY.write(path, description | {"allowed": fixed}, tensors | {"support": self._support})

    def _choose(self, states: Tensor, allowed: Any) -> Tensor:
        """Indices of discrete actions, or continuous ones."""
        mask = self._mask(states, allowed)
        if mask is not None and not mask.any(dim=1).all():
            row = int((~mask.any(dim=1)).nonzero()[0])
            raise InputError(
                f"The mask allows no action for observation {row}. Allow at least one."
            )
        return self._critic.greedy(states, self._support, mask, self._tuning)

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
    schema, critic = restore_critic(description, tensors)
    return Policy(schema, critic, tensors["support"], mask)


def as_mask(flags: Any, count: int, actions: ActionSpace | None) -> Tensor:
    if not (actions and actions.labels):
        raise InputError("A mask needs discrete actions. Leave it out.")
    array, width = np.asarray(flags), len(actions.labels)
    if array.shape not in ((width,), (count, width)) or not np.isin(array, (0, 1)).all():
        raise InputError(
            f"The mask has shape {array.shape}. Give true or false for each of the {width} "
            f"actions, as ({width},) or (N, {width})."
        )
    return torch.from_numpy(array.astype(bool)).expand(count, -1)
