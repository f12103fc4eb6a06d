"""The policy to be valued: the one that made the log, a function, or columns of the log."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer._cluster import sendable
from tdformer._messages import InputError, listed, option, quoted
from tdformer._policies import UserPolicy, one_blas_thread
from tdformer._rows import distinct
from tdformer.evaluation.core.actions import ActionSpace, Decisions
from tdformer.evaluation.core.batch import Batch
from tdformer.evaluation.core.log import Log
from tdformer.td.context import slices

_OBSERVATIONS_IN_A_CALL = 4096  # a network's hidden layers then stay in the cache


class Target(ABC):
    """`columns` are those of the log that it reads. `keys` are the states that it searches."""

    on_policy = False
    has_density = False
    keys = 0
    columns: Sequence[str] = ()

    def remembered(self, batch: Batch) -> Decisions:
        return batch.remembered(self, lambda: self.decide(batch))

    def decide(self, batch: Batch) -> Decisions:
        """At each token. Where it reads columns that a token lacks, the answer means nothing."""
        return self.at(batch.states, int(batch.row.min()))

    @abstractmethod
    def at(self, states: Tensor, stream: int = 0) -> Decisions:
        """At any states. A random policy draws from that stream."""

    def act(self, states: Tensor, rng: np.random.Generator, luck: Tensor) -> Tensor:
        """One action in each state, if it can be rolled out. `luck` picks among chances."""
        raise NotImplementedError

    def log_density(self, states: Tensor, actions: Tensor) -> Tensor:
        """Of continuous actions, if it `has_density`."""
        raise NotImplementedError


class LoggingPolicy(Target):
    """Its actions are already in the logged transitions, so to TD it has only one."""

    on_policy = True

    def at(self, states: Tensor, stream: int = 0) -> Decisions:
        return Decisions(states.new_ones(1, 1), None, torch.zeros(len(states), dtype=torch.int64))


class ColumnPolicy(Target):
    def __init__(self, names: Sequence[str], actions: ActionSpace) -> None:
        self.columns, self._actions = names, actions

    def decide(self, batch: Batch) -> Decisions:
        return self._actions.decisions(column_values(batch, self.columns), len(batch))

    def at(self, states: Tensor, stream: int = 0) -> Decisions:
        raise InputError(
            f"Columns do not say what the policy does at {option('start_states')}. Give the "
            "policy as a function."
        )


class FunctionPolicy(Target):
    """A policy that takes `rng`, or answers differently twice, is sampled and averaged."""

    def __init__(self, function: Any, log: Log, actions: ActionSpace) -> None:
        self._schema, self._settings, self._actions = log.schema, log.settings, actions
        policy = UserPolicy(function, log.schema.names[: log.schema.width])
        rng, size = log.settings.rng(), log.tuning.randomness_probe
        states = log.pool.states[np.linspace(0, len(log.pool) - 1, size).astype(int)]
        probe = log.schema.as_logged(states.numpy())
        first, second = policy(probe, rng), policy(probe, rng)
        actions.decisions(first, size)
        self._random = policy.takes_rng or not np.array_equal(first, second)
        self.has_density = policy.has_density(probe, rng)
        self._policy = sendable(policy, "The policy")
        self._density = self.has_density and sendable(policy.log_density, "The policy")
        self._states = len(log.survey.states)

    def act(self, states: Tensor, rng: np.random.Generator, luck: Tensor) -> Tensor:
        return self._actions.drawn(self._policy(self._schema.as_logged(states.numpy()), rng), luck)

    def log_density(self, states: Tensor, actions: Tensor) -> Tensor:
        assert self._density
        rng, parts = self._settings.rng(1), []
        for rows in slices(0, len(states), _OBSERVATIONS_IN_A_CALL):
            observations = self._schema.as_logged(states[rows].numpy())
            parts.append(self._density(observations, actions[rows].numpy(), rng))
        return torch.from_numpy(np.concatenate(parts))

    def at(self, states: Tensor, stream: int = 0) -> Decisions:
        # The same draws for every policy, which makes their differences less noisy.
        tuning, rng = self._settings.tuning, self._settings.rng(1, stream)
        entries = index = torch.arange(len(states))
        if self._actions.labels:  # probabilities are all that is needed, so equal states share
            entries, index = distinct(states)
        observations = self._schema.as_logged(states[entries].numpy())
        count = -(-tuning.least_draws // max(len(entries), self._states)) if self._random else 1
        means, draws = [], []
        for start in range(0, len(entries), size := max(_OBSERVATIONS_IN_A_CALL // count, 1)):
            repeated = observations[start : start + size].repeat(count, axis=0)
            with one_blas_thread():
                made = self._actions.decisions(self._policy(repeated, rng), len(repeated))
            means.append(made.mean.unflatten(0, (-1, count)).mean(dim=1))
            if made.draws is not None:
                drawn = made.draws.unflatten(0, (-1, count))
                draws.append(drawn[:, : tuning.kept_draws, 0].clone())
        return Decisions(torch.cat(means), torch.cat(draws) if draws else None, index)


def as_target(policy: Any, log: Log) -> Target:
    """It is tried on a few rows, so that a fault shows before the work."""
    if policy is None:
        return LoggingPolicy()
    assert log.actions
    if not (names := column_names(policy)):
        return FunctionPolicy(policy, log, log.actions)
    target = ColumnPolicy(names, log.actions)
    target.remembered(log.pool)
    return target


def column_names(policy: Any) -> list[str]:
    """Empty, unless that is how the policy is given."""
    names = [policy] if isinstance(policy, str) else policy
    given = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return list(names) if given else []


def column_values(batch: Batch, names: Sequence[str]) -> NDArray[Any]:
    for name in names:
        if name not in batch.columns:
            raise InputError(
                f"The log keeps no column {quoted(name)}. Load it with keep=[{listed(names)}]."
            )
    parts = [batch.columns[name] for name in names]
    return parts[0] if len(parts) == 1 else np.column_stack(parts)
