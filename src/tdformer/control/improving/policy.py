"""A policy that takes the best action among those that the log supports."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.control.improving.actor import Actor, Network
from tdformer.control.improving.exporting import Lookup, PolicyModule
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.results.result import warn_of_unseen
from tdformer.evaluation.results.stored import POLICY, restore_critic, store_critic
from tdformer.logs.columns.states import StateSchema
from tdformer.policies.names import by_name, places_of
from tdformer.policies.observations import Observations
from tdformer.policies.targets import Target, as_target, column_values
from tdformer.settings.tuning import TUNING, Tuning
from tdformer.support.cluster import sendable
from tdformer.support.devices import full_precision
from tdformer.support.messages import InputError, listed, option, printable
from tdformer.transitions.actions import ActionSpace, Decisions
from tdformer.transitions.batch import Batch
from tdformer.transitions.log import Log
from tdformer.values.critics.base import Critic
from tdformer.values.critics.table import Table

MaskFunction = Callable[[NDArray[Any]], Any]
_WORK_OF_A_KEY = 20  # in multiplications, as a policy looks for a state's neighbours among them


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A policy from `improve` is a deterministic function from observations to actions.

    It prints as a short rule that comes close to it.
    """

    _schema: StateSchema
    _critic: Critic | Actor
    # For a table, each action's rank in each state; for a kernel, the action taken at each key.
    _support: Tensor
    # True if a mask is needed, and only the caller can give it.
    _allowed: MaskFunction | NDArray[np.bool_] | bool
    _tuning: Tuning = TUNING
    _inputs: tuple[Path, ...] = ()
    _rule: list[str] | None = None

    def __repr__(self) -> str:
        lines = self._rule or [f"Policy of {listed(self._schema.names)}, saved without its rule"]
        return "\n".join(map(printable, lines))

    def __call__(self, observations: Any, allowed: Any = None) -> NDArray[Any]:
        """Return actions as the log holds them: (N,) if discrete, and (N, k) if continuous.

        Args:
            observations: as for `Result.predict`.
            allowed: flags (N, A) or (A,) in the order of `log.action_labels`, in place of the
                policy's own mask.
        """
        if isinstance(observations, Observations):  # as a simulator's Dict is
            observations = observations.ordered_as(self._schema.names)
        states = torch.from_numpy(self._schema.read(observations))
        warn_of_unseen(*self._critic.unseen(states))
        return self._actions.as_logged(self._choose(states, allowed))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically. It may contain states and actions from the log."""
        is_fixed = isinstance(self._allowed, np.ndarray)
        mask = np.asarray(self._allowed).tolist() if is_fixed else bool(self._allowed)
        description, tensors = store_critic(self._schema, self._critic)
        tensors["support"] = self._support
        description |= {
            "allowed": mask,
            "averaged": self._tuning.averaged_actions,
            "rule": self._rule,
        }
        POLICY.write(path, description, tensors, self._inputs)

    def as_module(self) -> PolicyModule:
        """Return a module from states (N, d) to actions, for `torch.export` or ONNX.

        It works in float32, unless its states need float64, as ids above 2**24 do. Text, in a state
        or as an action, goes by its place among the sorted labels. A mask that is a function or
        columns is a second argument, (N, A).
        """
        critic = self._critic
        body: Network | Lookup
        if isinstance(critic, Actor):
            body = Network(critic.tensors)
        elif isinstance(critic, Table):
            body = Lookup(critic.table, self._support)
        else:
            raise InputError(
                "This policy was saved by a release that made no network of it. Run improve again."
            )
        is_fixed = isinstance(self._allowed, np.ndarray)
        mask = torch.as_tensor(self._allowed) if is_fixed else bool(self._allowed)
        module = PolicyModule(schema=self._schema, body=body, actions=self._actions, mask=mask)
        return module.eval()

    @property
    def _actions(self) -> ActionSpace:
        assert self._critic.actions
        return self._critic.actions

    @full_precision()
    def _choose(self, states: Tensor, allowed: Any) -> Tensor:
        """Return places among the labels (N,), or continuous actions (N, k)."""
        mask = self._mask(states, allowed)
        if mask is not None and not mask.any(dim=1).all():
            row = int((~mask.any(dim=1)).nonzero()[0])
            raise InputError(
                f"The mask allows no action for observation {row}. Allow at least one."
            )
        if isinstance(self._critic, Actor):
            return self._critic.act(states, mask)
        return self._critic.greedy(states, self._support, mask, self._tuning)

    def _mask(self, states: Tensor, given: Any) -> Tensor | None:
        """Return flags (N, A) from the `given` mask or the policy's own, or None for no mask."""
        allowed = self._allowed if given is None else given
        if allowed is False:
            return None
        if allowed is True:
            raise InputError(
                "This policy was made with a mask that it does not hold. Call it with allowed=, "
                "flags (N, A), or give load_policy the mask's function."
            )
        if callable(allowed):
            names = self._schema.names[: self._schema.width]
            allowed = allowed(Observations.of(self._schema.as_logged(states.numpy()), names))
        return as_mask(allowed, len(states), self._actions)


class Greedy(Target):
    """This target is a `Policy` on a log whose states it reads as they are.

    Any `columns` hold its mask.
    """

    def __init__(self, policy: Policy, log: Log, columns: Sequence[str] = ()) -> None:
        assert log.actions
        self._policy = policy
        self._actions = log.actions
        self.columns = columns
        self._schema = log.schema
        self.work = _WORK_OF_A_KEY * len(policy._support)

    def decide(self, batch: Batch) -> Decisions:
        allowed = column_values(batch, self.columns) if self.columns else None
        return self._actions.always(self._choose(batch.states, allowed))

    def at(self, states: Tensor, stream: int = 0, as_rows: bool = False) -> Decisions:
        return self._actions.always(self._choose(states, None))

    def act(self, states: Tensor, rng: np.random.Generator, uniform: Tensor) -> Tensor:
        return self._choose(states, None)

    def _choose(self, states: Tensor, allowed: Any) -> Tensor:
        """The log may number its labels otherwise than the one that the policy came from."""
        policy = self._policy
        without_clocks = states[:, : len(self._schema.names)]
        recoded = torch.from_numpy(policy._schema.recode(without_clocks.numpy(), self._schema))
        logged_actions = policy._actions.as_logged(policy._choose(recoded, allowed))
        return self._actions.read(logged_actions, len(states))


def target_of(policy: Any, fit: Fit) -> Target:
    """Return a user's policy as a target.

    Other policies see the latest observation only, and one from `improve` its whole history.
    """
    log = fit.log
    if not isinstance(policy, Policy):
        return as_target(policy, log, fit.settings, fit.ground.counts_pairs)
    if policy._schema.history == 1:
        function = _on_columns_of(log.schema, policy)
        return as_target(function, log, fit.settings, fit.ground.counts_pairs)
    if policy._schema.history != log.schema.history:
        raise InputError(
            f"The policy reads the last {policy._schema.history} observations. Give that as "
            f"{option('history')}."
        )
    policy._schema.admitting(log.schema, new_labels=False)
    if callable(policy._allowed):
        policy = replace(policy, _allowed=sendable(policy._allowed, "The policy's mask"))
    return Greedy(policy, log)


def _on_columns_of(schema: StateSchema, policy: Policy) -> Callable[..., NDArray[Any]]:
    """Return the policy as a function of observations whose columns are those of `schema`."""
    names = schema.names[: schema.width]
    wanted = policy._schema.as_loaded
    if wanted.width == 1 and by_name(wanted.names, names) == (None,):
        # The policy would take a lone column under any name. This refuses all but a generic one.
        places_of(wanted.names, schema.as_loaded.names[: schema.as_loaded.width])
    return partial(_by_name, policy, names) if len(schema.fields) > 1 else policy


def _by_name(policy: Policy, names: Sequence[str], observations: Observations) -> NDArray[Any]:
    """The log's columns may be more than the policy's, or in another order."""
    return policy({name: observations[name] for name in names})


def load_policy(path: str | os.PathLike[str], allowed: MaskFunction | None = None) -> Policy:
    """Read what `Policy.save` wrote. A file holds no code, so give a mask's function again."""
    description, tensors = POLICY.read(path)
    stored = description["allowed"]
    mask = allowed or (stored if isinstance(stored, bool) else np.array(stored))
    critic: Critic | Actor
    if description["critic"] == Actor.name:
        schema = StateSchema.described(description)
        critic = Actor.restored(description, tensors)
    else:
        schema, critic = restore_critic(description, tensors)
    return Policy(
        _schema=schema,
        _critic=critic,
        _support=tensors["support"],
        _allowed=mask,
        _tuning=replace(TUNING, averaged_actions=description["averaged"]),
        _rule=description["rule"],
    )


def as_mask(flags: Any, count: int, actions: ActionSpace | None) -> Tensor:
    """Return a user's flags as a mask (count, A), or refuse them."""
    if not (actions and actions.labels):
        raise InputError("A mask needs discrete actions. Leave it out.")
    array = np.asarray(flags)
    width = len(actions.labels)
    if array.shape not in ((width,), (count, width)) or not np.isin(array, (0, 1)).all():
        raise InputError(
            f"The mask has shape {array.shape}. Give true or false for each of the {width} "
            f"actions, as ({width},) or (N, {width})."
        )
    return torch.from_numpy(array.astype(bool)).expand(count, -1)
