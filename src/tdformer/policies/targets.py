"""The policy to be valued: the one that made the log, a function, or columns of the log."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer.policies.calling import UserPolicy, one_blas_thread
from tdformer.policies.distributions import log_density
from tdformer.policies.memory import Memory
from tdformer.policies.onnx import is_onnx
from tdformer.settings.arguments import Settings
from tdformer.support.cluster import sendable
from tdformer.support.messages import InputError, listed, option, quoted
from tdformer.support.rows import distinct
from tdformer.td.context import slices
from tdformer.transitions.actions import ActionSpace, Decisions
from tdformer.transitions.batch import Batch
from tdformer.transitions.log import Log, spaced
from tdformer.transitions.outputs import wrong_shape

_OBSERVATIONS_IN_A_CALL = 4096  # a network's hidden layers then stay in the cache
_WORK_OF_A_CALL = 200_000  # in multiplications, which take as long
_COPIES, _CALLS = 4, 200  # show a coin that decides in 3% of the calls, and that its rows share it
_PROBE_DRAWS = 8  # leave a third of a random policy's spread in its mean action
_PROBE_STREAM = 2


class Target(ABC):
    """A target is a policy as the estimators ask it.

    Attributes:
        columns: those of the log that it reads.
        work: what one of its actions costs beyond a small network's, in multiplications.
        draws: how often it is sampled in each state of a table.
    """

    on_policy = False
    has_density = False
    has_memory = False
    work = 0
    draws = math.inf
    columns: Sequence[str] = ()

    @property
    def noise(self) -> str:
        """Return the name of this policy's own draws, as a source of error."""
        return f"draws of {id(self)}"

    @property
    def needs_rows(self) -> bool:
        """Tell whether the policy's action at a token depends on more than the token's state."""
        return bool(self.columns) or self.has_memory

    def remembered(self, batch: Batch) -> Decisions:
        """Return the policy's decisions at each token, made once for as long as the batch lasts."""
        if batch not in self._decisions:
            self._decisions[batch] = self.decide(batch)
        return self._decisions[batch]

    def closely(self, batch: Batch, probes: Tensor) -> Decisions:
        """Return its decisions at a batch's few `probes`, with fresh draws of a random policy."""
        if batch not in self._close_decisions:
            self._close_decisions[batch] = self._probed(batch.states[probes])
        return self._close_decisions[batch]

    def _probed(self, states: Tensor) -> Decisions:
        return self.at(states, _PROBE_STREAM)

    def forget(self) -> None:
        """Free the decisions of a policy that has been valued."""
        self._decisions.clear()
        self._close_decisions.clear()

    @cached_property
    def _decisions(self) -> WeakKeyDictionary[Batch, Decisions]:
        return WeakKeyDictionary()

    @cached_property
    def _close_decisions(self) -> WeakKeyDictionary[Batch, Decisions]:
        return WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        """A worker is sent the policy without its decisions."""
        return {k: x for k, x in vars(self).items() if not isinstance(x, WeakKeyDictionary)}

    def decide(self, batch: Batch) -> Decisions:
        """Return the policy's decisions at each token.

        Where it reads columns that a token lacks, they mean nothing.
        """
        return self.at(batch.states, int(batch.row.min()), as_rows=True)

    @abstractmethod
    def at(self, states: Tensor, stream: int = 0, as_rows: bool = False) -> Decisions:
        """Return the policy's decisions at those states.

        A random one draws from that `stream`, and less often if they come `as_rows` of a log, which
        are many.
        """

    def act(self, states: Tensor, rng: np.random.Generator, uniform: Tensor) -> Tensor:
        """Return one action in each state, if it can be rolled out.

        `uniform` picks among chances.
        """
        raise NotImplementedError

    def step(
        self, states: Tensor, memory: Memory | None, rng: np.random.Generator, uniform: Tensor
    ) -> tuple[Tensor, Memory | None]:
        """Return what `act` does, and what the policy then remembers."""
        return self.act(states, rng, uniform), None

    def again(self, batch: Batch, tokens: Tensor, first: Decisions) -> Decisions:
        """Return a second draw at those tokens, beside the `first` at all of them."""
        return first[tokens] if self.columns else self.at(batch.states[tokens], 1, as_rows=True)

    def after(self, batch: Batch, states: Tensor) -> Decisions:
        """Decide at states that follow the batch's tokens, one for each in turn and over again."""
        return self.at(states, int(batch.row.min()), as_rows=True)

    def log_density(self, batch: Batch) -> Tensor:
        """Return that of each token's continuous action, if the policy `has_density`."""
        raise NotImplementedError


class LoggingPolicy(Target):
    """The logging policy's actions are already in the transitions, so to TD it has only one."""

    on_policy = True

    def at(self, states: Tensor, stream: int = 0, as_rows: bool = False) -> Decisions:
        return Decisions(states.new_ones(1, 1), None, torch.zeros(len(states), dtype=torch.int64))


class ColumnPolicy(Target):
    def __init__(self, names: Sequence[str], actions: ActionSpace) -> None:
        self.columns = names
        self._actions = actions

    def decide(self, batch: Batch) -> Decisions:
        return self._actions.decisions(column_values(batch, self.columns), len(batch))

    def at(self, states: Tensor, stream: int = 0, as_rows: bool = False) -> Decisions:
        raise InputError(
            f"Columns do not say what the policy does at {option('start_states')}. Give the "
            "policy as a function."
        )


class FunctionPolicy(Target):
    """A function that takes `rng`, or ever answers differently, is sampled and averaged.

    Its draws are independent from row to row, so that their noise shows in the TD errors. One that
    tosses a single coin for all the rows of a call is therefore asked a row at a time.
    """

    def __init__(
        self, policy: UserPolicy, probe: NDArray[Any], log: Log, settings: Settings, is_table: bool
    ) -> None:
        assert log.actions
        self._schema = log.schema
        self._settings = settings
        self._actions = log.actions
        is_random, self._shares_coins = self._tosses(policy, probe)
        self.has_density = policy.has_density(probe, settings.rng())
        self._policy = sendable(policy, "The policy")
        self._density = self.has_density and sendable(policy.log_density, "The policy")
        self._total = settings.tuning.least_draws * (is_random or policy.takes_rng)
        if self._shares_coins or policy.asks_by_row:
            self._total = self._total // _COPIES
            self.work = _WORK_OF_A_CALL
        # Of discrete actions only the chances are needed, so equal states can share them.
        self._shares_states = is_table or bool(log.actions.labels and not self._total)
        self._rows = len(log.survey.states) if self._shares_states else log.totals.rows
        self.draws = math.ceil(self._total / self._rows) or math.inf

    def act(self, states: Tensor, rng: np.random.Generator, uniform: Tensor) -> Tensor:
        return self._actions.drawn(self._ask(self._schema.as_logged(states.numpy()), rng), uniform)

    def log_density(self, batch: Batch) -> Tensor:
        assert self._density
        states = batch.states
        actions = batch.actions
        rng = self._settings.rng(1)
        parts = []
        for rows in slices(0, len(states), _OBSERVATIONS_IN_A_CALL):
            observations = self._schema.as_logged(states[rows].numpy())
            parts.append(self._density(observations, actions[rows].numpy(), rng))
        return torch.from_numpy(np.concatenate(parts))

    def at(self, states: Tensor, stream: int = 0, as_rows: bool = False) -> Decisions:
        return self._averaged(states, stream, self._total, among=self._rows * as_rows)

    def _probed(self, states: Tensor) -> Decisions:
        return self._averaged(states, _PROBE_STREAM, min(self._total, _PROBE_DRAWS * len(states)))

    def _averaged(self, states: Tensor, stream: int, total: int, among: int = 0) -> Decisions:
        """Share a `total` of draws between the states, which may be `among` so many others."""
        # The same draws for every policy, which makes their differences less noisy.
        rng = self._settings.rng(1, stream)
        index = torch.arange(len(states))
        read = states[:, : self._schema.width * self._schema.history]  # without any clocks
        entries, index = distinct(read) if self._shares_states else (index, index)
        observations = self._schema.as_logged(states[entries].numpy())
        count = math.ceil(total / max(len(entries), among)) or 1
        means = []
        draws = []
        for start in range(0, len(entries), size := max(_OBSERVATIONS_IN_A_CALL // count, 1)):
            repeated = observations[start : start + size].repeat(count, axis=0)
            with one_blas_thread():
                made = self._actions.decisions(self._ask(repeated, rng), len(repeated))
            means.append(made.mean.unflatten(0, (-1, count)).mean(dim=1))
            if made.draws is not None:
                draws.append(made.draws[::count].clone())
        return Decisions(torch.cat(means), torch.cat(draws) if draws else None, index)

    def _ask(self, observations: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
        if not self._shares_coins:
            output: NDArray[Any] = self._policy(observations, rng)
            return output
        return np.concatenate([self._policy(row[None], rng) for row in observations])

    def _tosses(self, policy: UserPolicy, probe: NDArray[Any]) -> tuple[bool, bool]:
        """Tell whether the policy is random, and whether a state's copies vary together."""
        rng = self._settings.rng()

        def deviations(rows: NDArray[Any], calls: int) -> Tensor:
            outputs = [policy(rows, rng).copy() for _ in range(calls)]
            if all(np.array_equal(x, outputs[0]) for x in outputs):
                outputs = outputs[:1]  # to read each would take longer than the calls
            means = torch.stack([self._actions.mean_actions(x, len(rows)) for x in outputs])
            return means - means[0]

        varies = deviations(probe, _COPIES).any(dim=0).any(dim=1).numpy()
        found = deviations(probe[[int(varies.argmax())] * _COPIES], _CALLS)
        found -= found.mean(dim=0)
        # Independent rows give a ratio of 1, and it is 2.5 if they share a coin but no action.
        ratio = found.sum(dim=1).square().sum() / found.square().sum()
        return bool(varies.any() or found.any()), bool(ratio > 1.5)


class MemoryPolicy(Target):
    """A policy with memory follows each run of logged steps in a batch, from the run's first.

    It gets one draw at each, since its memory may hold what it drew. Weights read only runs that
    start with their episode. A later run only serves the checks, and follows some first state.
    """

    has_memory = True

    def __init__(self, policy: UserPolicy, log: Log, settings: Settings) -> None:
        assert log.actions
        self._schema = log.schema
        self._settings = settings
        self._actions = log.actions
        starts = log.schema.as_logged(log.firsts.states[log.firsts.starts.token][:_CALLS].numpy())
        self._actions.decisions(policy(starts, settings.rng()), len(starts))
        self._start = starts[:1]
        self.has_density = policy.has_density(starts, settings.rng())
        self.work = _WORK_OF_A_CALL * policy.asks_by_row
        self._step = sendable(policy.step, "The policy")

    def decide(self, batch: Batch) -> Decisions:
        return self._decided(batch, int(batch.row.min()))

    def again(self, batch: Batch, tokens: Tensor, first: Decisions) -> Decisions:
        return self._decided(batch, int(batch.row.min()) + 1)[tokens]

    def at(self, states: Tensor, stream: int = 0, as_rows: bool = False) -> Decisions:
        """The states are the first of their episodes."""
        return self._actions.decisions(
            self._ask(states, None, self._settings.rng(1, stream))[0], len(states)
        )

    def step(
        self, states: Tensor, memory: Memory | None, rng: np.random.Generator, uniform: Tensor
    ) -> tuple[Tensor, Memory | None]:
        output, memory = self._ask(states, memory, rng)
        return self._actions.drawn(output, uniform), memory

    def after(self, batch: Batch, states: Tensor) -> Decisions:
        entry, steps = self._along(batch, int(batch.row.min()))
        rng = self._settings.rng(2)
        found = []
        copies = torch.arange(0, len(states), len(batch))[:, None]
        for tokens, _, memory in steps:
            later = (copies + tokens).flatten()
            own = np.tile(np.arange(len(tokens)), len(copies))
            found.append((later, self._ask(states[later], memory and memory[own], rng)[0]))
        return self._joined(found, (copies + entry).flatten())

    def log_density(self, batch: Batch) -> Tensor:
        entry, steps = self._along(batch, int(batch.row.min()))
        logs = torch.zeros_like(batch.rewards)
        for tokens, output, _ in steps:
            logs[tokens] = torch.from_numpy(log_density(output, batch.actions[tokens].numpy()))
        return logs[entry]

    def _decided(self, batch: Batch, stream: int) -> Decisions:
        entry, steps = self._along(batch, stream)
        rng = self._settings.rng(2, stream)
        return self._joined(
            [(x, UserPolicy.as_array(output, rng)) for x, output, _ in steps], entry
        )

    def _joined(self, found: list[tuple[Tensor, NDArray[Any]]], entry: Tensor) -> Decisions:
        """Join the outputs at some tokens, and give each token that of its `entry`."""
        for tokens, output in (x for x in found if x[1].shape[:1] != x[0].shape):
            raise wrong_shape(output, len(tokens), "a row for each")
        tokens = torch.cat([x for x, _ in found])
        outputs = np.concatenate([x for _, x in found])
        place = torch.zeros_like(entry).index_copy_(0, tokens, torch.arange(len(tokens)))
        return self._actions.decisions(outputs, len(tokens))[place[entry]]

    def _along(
        self, batch: Batch, stream: int
    ) -> tuple[Tensor, Iterator[tuple[Tensor, Any, Memory | None]]]:
        """Return each token's entry, and the policy's output and memory at one step after another.

        Where a run was cut in two, the state is there twice, and its source is the entry of both.
        """
        order = torch.from_numpy(np.lexsort((~batch.is_source, batch.step, batch.episode)))
        is_same = batch.episode[order] == batch.episode[order].roll(1)
        gaps = (batch.step[order] - batch.step[order].roll(1)).where(is_same, -1)
        gaps[0] = -1
        own = order[gaps != 0]
        entry = torch.empty_like(order).index_copy_(0, order, own[(gaps != 0).cumsum(0) - 1])
        firsts = (gaps[gaps != 0] != 1).nonzero()[:, 0]
        lengths = firsts.diff(append=torch.tensor([len(own)]))

        def steps(runs: Tensor, is_later: bool) -> Iterator[tuple[Tensor, Any, Memory | None]]:
            rng = self._settings.rng(1, stream)
            memory = None
            if is_later and len(runs):
                memory = self._step(self._start.repeat(len(runs), axis=0), None, rng)[1]
            with one_blas_thread():
                for step in range(int(lengths.max())):
                    if not len(stays := (lengths[runs] > step).nonzero()[:, 0]):
                        break
                    runs = runs[stays]
                    memory = memory and memory[stays.numpy()]
                    tokens = own[firsts[runs] + step]
                    observations = self._schema.as_logged(batch.states[tokens].numpy())
                    output, memory = self._step(observations, memory, rng)
                    yield tokens, output, memory

        is_later = batch.step[own[firsts]] > 0
        return entry, chain(*(steps((is_later == x).nonzero()[:, 0], x) for x in (False, True)))

    def _ask(
        self, states: Tensor, memory: Memory | None, rng: np.random.Generator
    ) -> tuple[NDArray[Any], Memory | None]:
        output, memory = self._step(self._schema.as_logged(states.numpy()), memory, rng)
        return UserPolicy.as_array(output, rng), memory


def as_target(policy: Any, log: Log, settings: Settings, is_table: bool) -> Target:
    """The policy is tried on some rows, so that a fault shows before the work."""
    if policy is None:
        return LoggingPolicy()
    assert log.actions
    if columns := column_names(policy):
        target = ColumnPolicy(columns, log.actions)
        target.remembered(log.pool)
        return target
    starts = log.firsts.states[log.firsts.starts.token]
    pool = log.pool.states
    kinds = [x[distinct(x)[0]] for x in (starts, pool)]
    states = torch.cat([x[spaced(len(x))] for x in kinds])
    probe = log.schema.as_logged(states.repeat(max(_CALLS // len(states), 1), 1).numpy())
    names = log.schema.names[: log.schema.width]
    width = log.schema.width
    amounts = None if log.actions.labels else log.pool.actions[log.pool.sources].numpy()
    own = UserPolicy(policy, names, probe, width - log.schema.as_loaded.width, actions=amounts)
    if own.has_memory:
        return MemoryPolicy(own, log, settings)
    return FunctionPolicy(own, probe, log, settings, is_table)


def column_names(policy: Any) -> list[str]:
    """Return the columns that hold the policy, or none if it is given in another way."""
    names = [policy] if isinstance(policy, str) and not is_onnx(policy) else policy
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
