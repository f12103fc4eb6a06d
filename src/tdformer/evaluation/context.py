"""A log laid out as one sequence of tokens, split into folds for held-out checks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from tdformer._devices import CPU
from tdformer.logs.columns import Flags, Integers
from tdformer.logs.trajectories import Trajectories

FOLDS = 5
CHUNK = 512
# With fewer groups than folds, this many stretches of the log stand in for them.
_STRETCHES = 20
_SAMPLE_WINDOW = 500
_CHECKED_STATES = 2000


@dataclass(frozen=True)
class Context:
    """Token j is a state. If it is a source, it earns `rewards[j]` and leads to token j + 1.

    Where a run of transitions stops without terminating, its final state follows as a token
    that is no source, with reward and discount 0. Fold k is `fold_edges[k]:fold_edges[k + 1]`.
    The tensors are on the CPU, and the large products over them are taken on `device`.
    """

    states: Tensor
    rewards: Tensor
    discounts: Tensor
    is_source: Tensor
    fold_edges: tuple[int, ...]
    device: torch.device = CPU

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def folds(self) -> int:
        return len(self.fold_edges) - 1

    def chunks(self, fold: int, size: int = CHUNK) -> Iterator[slice]:
        first, stop = self.fold_edges[fold : fold + 2]
        for start in range(first, stop, size):
            yield slice(start, min(start + size, stop))

    def states_and_one_more(self, rows: slice) -> Tensor:
        return self.states[torch.arange(rows.start, rows.stop + 1) % len(self)]

    def some_states(self) -> Tensor:
        """Evenly spaced, and enough to check a fit's values on."""
        return self.states[:: len(self) // _CHECKED_STATES + 1]

    def stops(self, tokens: Tensor) -> Tensor:
        """Where the run through each token ends: at a termination or at a final state."""
        ends = (self.discounts == 0).nonzero()[:, 0]
        return ends[torch.searchsorted(ends, tokens)]

    def td_errors(self, values: Tensor) -> Tensor:
        return self.is_source * (self.rewards + self.discounts * values.roll(-1) - values)

    def sample(self, size: int, rng: np.random.Generator) -> "Context":
        """About `size` tokens, in windows drawn evenly from the folds."""
        if len(self) <= size:
            return self
        windows, edges = [], [0]
        for first, stop in pairwise(self.fold_edges):
            starts = rng.permutation(np.arange(first, stop, _SAMPLE_WINDOW))
            for start in starts[: max(1, size // (self.folds * _SAMPLE_WINDOW))]:
                windows.append(torch.arange(start, min(start + _SAMPLE_WINDOW, stop)))
            edges.append(sum(map(len, windows)))
        tokens = torch.cat(windows)
        keeps_successor = (tokens.roll(-1) == tokens + 1) | (self.discounts[tokens] == 0)
        is_source = self.is_source[tokens] & keeps_successor
        return Context(
            self.states[tokens],
            self.rewards[tokens] * is_source,
            self.discounts[tokens] * is_source,
            is_source,
            tuple(edges),
            self.device,
        )

    def looking_ahead(self, steps: int) -> "Context":
        """The discounted problem that looks about that far ahead."""
        return replace(self, discounts=self.discounts * max(1 - 1 / steps, 1e-6))

    def with_states(self, states: Tensor) -> "Context":
        return replace(self, states=states)


@dataclass(frozen=True)
class Layout:
    """Where a log's rows went in its context.

    Attributes:
        token: per row, the token of its state.
        unit: per token, the independent unit that it belongs to.
        units_are_groups: false if there were too few groups, so that units are stretches.
    """

    token: Tensor
    unit: Tensor
    units_are_groups: bool


def lay_out(
    log: Trajectories, gamma: float, rng: np.random.Generator, device: torch.device = CPU
) -> tuple[Context, Layout]:
    units_are_groups = int(log._groups.max()) + 1 >= FOLDS
    unit = log._groups if units_are_groups else _stretches(log)
    fold = _assign_folds(unit, rng)
    breaks = unit != np.roll(unit, -1)
    context, token, row = tokens_of(log, gamma, fold, int(fold.max()) + 1, breaks, device)
    return context, Layout(torch.from_numpy(token), torch.from_numpy(unit[row]), units_are_groups)


def tokens_of(
    log: Trajectories, gamma: float, fold: Integers, folds: int, breaks: Flags, device: torch.device
) -> tuple[Context, Integers, Integers]:
    """With each row's token, and each token's row. No run goes on after a row that `breaks`."""
    last, known = log.terminated | log.truncated, log._has_outcome
    continues = ~last & ~breaks & ~log._jumps
    adds_final_state = known & ~log.terminated & ~continues

    order = np.argsort(fold, kind="stable")
    row = np.repeat(order, 1 + adds_final_state[order])
    is_final = np.append(False, row[1:] == row[:-1])
    is_source = known[row] & ~is_final
    states = log.observations[row]
    states[is_final] = log.next_observations[row[is_final]]
    token = np.empty(len(log), np.int64)
    token[order] = np.flatnonzero(~is_final)
    context = Context(
        torch.from_numpy(states),
        torch.from_numpy(log.rewards[row] * is_source),
        torch.from_numpy(gamma * (is_source & ~log.terminated[row])),
        torch.from_numpy(is_source),
        tuple(np.searchsorted(fold[row], np.arange(folds + 1)).tolist()),
        device,
    )
    return context, token, row


def _stretches(log: Trajectories) -> Integers:
    transition: Integers = np.maximum(np.cumsum(log._has_outcome) - 1, 0)
    return transition * min(_STRETCHES, log.transitions) // log.transitions


def _assign_folds(unit: Integers, rng: np.random.Generator) -> Integers:
    """Each row's fold. Units are dealt out in order of size, so that folds are about equal."""
    sizes = np.bincount(unit)
    shuffled = rng.permutation(len(sizes))
    dealt = shuffled[np.argsort(-sizes[shuffled], kind="stable")]
    return np.argsort(dealt)[unit] % FOLDS
