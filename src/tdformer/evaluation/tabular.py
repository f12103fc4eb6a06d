"""Exact values of the Markov chain that a log of discrete states spells out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import torch
from scipy.sparse.csgraph import breadth_first_order
from torch import Tensor

from tdformer.evaluation.context import Context
from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.states import StateSchema

_SMALL_TABLE = 64
_VISITS_PER_ROW = 20
_LARGEST_GRID = 20_000  # rounded measurements recur too, in a log that is long enough
# Above this size LU factors of a random graph fill in, and iteration is tried first.
_DIRECT_SOLVE_STATES = 2000


def are_ids(states: Tensor, schema: StateSchema) -> bool:
    """Whether states are names, between which nothing can be interpolated."""
    labels = schema.category_counts
    return all(labels) or (len(labels) == schema.history and bool((states == states.round()).all()))


def is_discrete(context: Context, schema: StateSchema) -> bool:
    sources = context.states[context.is_source]
    return suits_a_table(
        schema,
        len(sources),
        lambda columns: len(np.unique(sources[:, columns].numpy(), axis=0)),
        bool((context.states == context.states.round()).all()),
    )


def suits_a_table(
    schema: StateSchema, visits: int, count_distinct: Callable[[slice], int], whole: bool
) -> bool:
    """`count_distinct` is asked about the first column, and then perhaps about all."""
    labels = schema.category_counts
    if all(labels):
        return True
    if count_distinct(slice(1)) > max(_SMALL_TABLE, visits / 2):
        return False
    if whole and len(labels) == schema.history:
        return True
    distinct = count_distinct(slice(None))
    small = distinct <= _SMALL_TABLE and (whole or distinct <= visits / 2)
    return small or distinct <= min(max(1, visits / _VISITS_PER_ROW), _LARGEST_GRID)


@dataclass(frozen=True)
class StateTable:
    """Distinct states in sorted order. Any other state has the index `len(rows)`."""

    rows: Tensor

    def index(self, states: Tensor) -> Tensor:
        wanted = _row_keys(states)
        place = np.searchsorted(self._keys, wanted).clip(max=len(self.rows) - 1)
        return torch.from_numpy(np.where(self._keys[place] == wanted, place, len(self.rows)))

    @classmethod
    def of(cls, states: Tensor) -> "StateTable":
        return cls(states[np.unique(_row_keys(states), return_index=True)[1]])

    @cached_property
    def _keys(self) -> np.ndarray[tuple[int], np.dtype[np.void]]:
        return _row_keys(self.rows)


def _row_keys(states: Tensor) -> np.ndarray[tuple[int], np.dtype[np.void]]:
    # Adding zero turns −0.0 into 0.0, so that equal rows have equal bytes.
    cells = np.ascontiguousarray(states.numpy() + 0.0)
    return cells.view(f"V{cells.shape[1] * cells.itemsize}").ravel()


class Moves(NamedTuple):
    """Transitions between a table's states. The last three are sums over those that are alike."""

    fold: Integers
    here: Integers
    there: Integers
    counts: Floats
    discounts: Floats
    rewards: Floats

    @classmethod
    def of(cls, context: Context) -> "Moves":
        """The context's states are indices into the table, as one column."""
        index, discounts = context.states[:, 0].numpy(), context.discounts.numpy()
        fold = np.repeat(np.arange(context.folds), np.diff(context.fold_edges))
        there = np.where(discounts > 0, np.roll(index, -1), index)
        every = cls(fold, index, there, np.ones(len(index)), discounts, context.rewards.numpy())
        return every.among(context.is_source.numpy())

    def among(self, chosen: Flags) -> "Moves":
        return Moves._make(column[chosen] for column in self)


class TableFeatures:
    """One-hot, for states that are indices into a table.

    A state that the log never leaves from takes the visit-weighted mean value, which is the
    extra, last feature. So adding a constant to all values is not resisted.
    """

    trace = 0.0

    def __init__(self, states: int) -> None:
        self.size = states + 1

    def read(self, states: Tensor, weights: Tensor) -> Tensor:
        return weights[states[:, 0]]

    def pool(self, states: Tensor, coefficients: Tensor) -> Tensor:
        total = coefficients.new_zeros(self.size, coefficients.shape[1])
        return total.index_add_(0, states[:, 0], coefficients)


class TableSpace(TableFeatures):
    def __init__(self, moves: Moves, states: int, horizon: bool) -> None:
        super().__init__(states)
        self._moves, self._horizon = moves, horizon

    def equations(self, without_fold: int | None = None) -> "SparseEquations":
        moves, size = self._moves, self.size
        if without_fold is not None:
            moves = moves.among(moves.fold != without_fold)
        if not self._horizon:
            leaks = moves.discounts < moves.counts
            moves = moves.among(_can_escape(moves.here, moves.there, leaks, size)[moves.here])
        _, here, there, counts, discounts, rewards = moves

        visits = np.bincount(here, counts, size).astype(float)
        unknown = np.flatnonzero(visits[:-1] == 0)
        mean = np.full(size, size - 1)
        rows = np.r_[unknown, mean]
        columns = np.r_[mean[unknown], np.arange(size)]
        shares = np.r_[np.ones(len(unknown)), visits / max(visits.sum(), 1)]
        borrowed = scipy.sparse.csr_array((shares, (rows, columns)), (size, size))
        lookahead = scipy.sparse.csr_array((discounts, (here, there)), (size, size))
        own = scipy.sparse.diags_array(visits.clip(min=1)).tocsr() - borrowed
        earned = torch.from_numpy(np.bincount(here, rewards, size).astype(float))[:, None]
        return SparseEquations(own if self._horizon else own - lookahead, earned, lookahead)


def _can_escape(here: Integers, there: Integers, leaks: Flags, size: int) -> Flags:
    """False for states caught in an undiscounted loop, whose equations have no solution."""
    exits = np.ones(size, bool)
    exits[here] = False
    exits[here[leaks]] = True
    outside = np.full(exits.sum(), size)
    edges = (np.r_[there, outside], np.r_[here, np.flatnonzero(exits)])
    backwards = scipy.sparse.csr_array((np.ones(len(edges[0])), edges), (size + 1, size + 1))
    reached = breadth_first_order(backwards, size, return_predecessors=False)
    return np.isin(np.arange(size), reached)


@dataclass(frozen=True)
class SparseEquations:
    system: scipy.sparse.csr_array
    rewards: Tensor
    lookahead: scipy.sparse.csr_array

    def solve(self, right: Tensor, transposed: bool = False) -> Tensor:
        if len(right) > _DIRECT_SOLVE_STATES and right.shape[1] == 1:
            solution = self._iterate(right.numpy()[:, 0], transposed)
            if solution is not None:
                return torch.from_numpy(solution)[:, None]
        if self._factors is None:
            return torch.full_like(right, torch.nan)
        solve: Callable[..., Floats] = self._factors.solve  # its stub lacks `trans`
        return torch.from_numpy(solve(right.numpy(), trans="T" if transposed else "N"))

    def back_up(self, weights: Tensor, transposed: bool = False) -> Tensor:
        if transposed:
            return torch.from_numpy(self.lookahead.T @ self.solve(weights, True).numpy())
        return self.solve(torch.from_numpy(self.lookahead @ weights.numpy()))

    def _iterate(self, right: Floats, transposed: bool) -> Floats | None:
        solution, failed = scipy.sparse.linalg.gmres(
            self.system.T if transposed else self.system,
            right,
            rtol=1e-12,
            restart=50,
            maxiter=10,
            M=scipy.sparse.diags_array(1 / self.system.diagonal()),
        )
        return None if failed else solution

    @cached_property
    def _factors(self) -> "scipy.sparse.linalg.SuperLU[np.float64] | None":
        try:
            return scipy.sparse.linalg.splu(self.system.tocsc())
        except RuntimeError:  # exactly singular
            return None
