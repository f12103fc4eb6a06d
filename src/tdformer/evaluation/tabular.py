"""Exact values of the Markov chain that a log of discrete states spells out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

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
# Above this size LU factors of a random graph fill in, and iteration is tried first.
_DIRECT_SOLVE_STATES = 2000


def are_ids(states: Tensor, schema: StateSchema) -> bool:
    """Whether states are names, between which nothing can be interpolated."""
    labels = schema.category_counts
    return all(labels) or (len(labels) == schema.history and bool((states == states.round()).all()))


def is_discrete(context: Context, schema: StateSchema) -> bool:
    if all(schema.category_counts):
        return True
    sources = context.states[context.is_source]
    visits = len(sources)
    if len(sources[:, 0].unique()) > max(_SMALL_TABLE, visits / 2):
        return False
    if are_ids(context.states, schema):
        return True
    distinct = len(np.unique(sources.numpy(), axis=0))
    whole = bool((sources == sources.round()).all())
    small = distinct <= _SMALL_TABLE and (whole or distinct <= visits / 2)
    return small or distinct <= max(1, visits / _VISITS_PER_ROW)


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


class TableSpace:
    """One-hot features. The context's states are indices into a table, as one column.

    A state that the log never leaves from takes the visit-weighted mean value, which is the
    extra, last feature. So adding a constant to all values is not resisted.
    """

    trace = 0.0

    def __init__(self, context: Context, states: int, horizon: bool) -> None:
        self._context, self._size, self._horizon = context, states + 1, horizon

    def equations(self, without_fold: int | None = None) -> "SparseEquations":
        context, size = self._context, self._size
        used = context.is_source.numpy().copy()
        if without_fold is not None:
            used[slice(*context.fold_edges[without_fold : without_fold + 2])] = False
        index = context.states[:, 0].numpy()
        here, there = index[used], np.roll(index, -1)[used]
        discounts, rewards = context.discounts.numpy()[used], context.rewards.numpy()[used]
        if not self._horizon:
            escapes = _can_escape(here, there, discounts, size)[here]
            here, there, discounts, rewards = (
                x[escapes] for x in (here, there, discounts, rewards)
            )

        visits = np.bincount(here, minlength=size).astype(float)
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

    def read(self, states: Tensor, weights: Tensor) -> Tensor:
        return weights[states[:, 0]]

    def pool(self, states: Tensor, coefficients: Tensor) -> Tensor:
        total = coefficients.new_zeros(self._size, coefficients.shape[1])
        return total.index_add_(0, states[:, 0], coefficients)


def _can_escape(here: Integers, there: Integers, discounts: Floats, size: int) -> Flags:
    """False for states caught in an undiscounted loop, whose equations have no solution."""
    exits = np.ones(size, bool)
    exits[here] = False
    exits[here[discounts < 1]] = True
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
