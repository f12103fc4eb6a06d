"""A table's sums, which count the distinct transitions, and their sparse equations."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array, eye_array
from scipy.sparse.csgraph import breadth_first_order, connected_components
from scipy.sparse.linalg import SuperLU, gmres, splu
from torch import Tensor

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import ENOUGH, SMALL_TABLE
from tdformer.settings.tuning import Tuning
from tdformer.support.parallel import added
from tdformer.td.context import Context, and_one_more
from tdformer.transitions.actions import Decisions
from tdformer.transitions.batch import Batch
from tdformer.transitions.log import Log
from tdformer.transitions.table import StateTable
from tdformer.values.lstd import Design, Solution

_NEVER_HELD_OUT = -1
_CELLS_IN_A_CHUNK = 2**19
# Above this size LU factors of a random graph fill in, and iteration is tried first.
_DIRECT_SOLVE_STATES = 2000
# At γ = 1 a policy's loop would make the equations singular. This way it only has a huge value.
_BELOW_ONE = 1 - 1e-12


def is_table(log: Log, on_policy: bool, tuning: Tuning) -> bool:
    """Tell whether states, and for another policy actions, recur enough to be counted."""
    if not (on_policy or (log.actions and log.actions.labels)):
        return False
    survey = log.survey
    visits = log.totals.transitions
    label_counts = log.schema.category_counts[: log.schema.width]
    are_labels = all(label_counts)
    if not are_labels and len(survey.first_column) > max(SMALL_TABLE, visits / 2):
        return False

    states = len(survey.states)
    are_whole = not survey.fractions
    are_ids = (are_labels or (are_whole and len(label_counts) == 1)) and not log.schema.clocks
    are_few = states <= SMALL_TABLE and (are_whole or states <= visits / 2)
    recur_often = states <= min(max(1, visits / ENOUGH), tuning.pool_rows)
    return are_ids or are_few or recur_often


class Moves(NamedTuple):
    """`Moves` are the transitions between a table's states.

    The last four fields are sums over those that are alike, each under its sample weight.

    `rewards` has a column for each amount. `squares` sums the squares of the weights.
    """

    fold: Integers
    here: Integers
    action: Integers
    there: Integers
    counts: Floats
    discounts: Floats
    rewards: Floats
    squares: Floats

    def among(self, chosen: Flags) -> "Moves":
        return Moves._make(column[chosen] for column in self)

    def merged(self) -> "Moves":
        keys = np.zeros_like(self.fold)
        for column in self[:4]:
            keys = keys * (column.max(initial=0) + 2) + column
        _, first, alike = np.unique(keys, return_index=True, return_inverse=True)
        sums = (_summed(alike, column, len(first)) for column in self[4:])
        return Moves._make([*(column[first] for column in self[:4]), *sums])


def _summed(index: Integers, cells: Floats, size: int) -> Floats:
    if cells.ndim == 1:
        return np.bincount(index, cells, size).astype(float)
    return np.column_stack([_summed(index, column, size) for column in cells.T])


@dataclass(frozen=True, eq=False)
class TableSums:
    """A table's sums take memory only for the distinct transitions.

    Attributes:
        functionals: of the batches' `returns`, (states, returns, stages).
        chances: the sums of each other policy's probabilities, (states, policies, actions).
    """

    rows: Tensor
    moves: Moves
    functionals: Tensor
    chances: Tensor

    def __add__(self, other: "TableSums") -> "TableSums":
        table = StateTable.of(torch.cat([self.rows, other.rows]))
        ours = self._within(table)
        theirs = other._within(table)
        moves = Moves._make(map(np.concatenate, zip(ours.moves, theirs.moves, strict=True)))
        return TableSums(
            rows=table.rows,
            moves=moves.merged(),
            functionals=ours.functionals + theirs.functionals,
            chances=ours.chances + theirs.chances,
        )

    def kept(self) -> "TableSums":
        """Return the sums as they are kept for updates, with the moves in no fold."""
        moves = self.moves._replace(fold=np.full_like(self.moves.fold, _NEVER_HELD_OUT))
        return replace(self, moves=moves.merged())

    def policy(self, index: int) -> Floats:
        """Return π(a | s). It is 0 in the states that the log never leaves."""
        chances = self.chances[:, index]
        return (chances / chances.sum(dim=1, keepdim=True)).nan_to_num(0).numpy()

    def _within(self, table: StateTable) -> "TableSums":
        """Return the same sums, numbered as in a table that has all their states."""
        index = table.locate(self.rows)

        def spread(by_state: Tensor) -> Tensor:
            zeros = by_state.new_zeros(table.size, *by_state.shape[1:])
            return zeros.index_copy_(0, index, by_state[:-1])

        here = index.numpy()[self.moves.here]
        there = index.numpy()[self.moves.there]
        return TableSums(
            rows=table.rows,
            moves=self.moves._replace(here=here, there=there),
            functionals=spread(self.functionals),
            chances=spread(self.chances),
        )


def count(targets: Sequence[Target], horizon: int | None, batches: Iterable[Batch]) -> TableSums:
    """Count the transitions, which is a table's second pass."""
    return added(map(partial(_counted, targets, horizon), batches))


def _counted(targets: Sequence[Target], horizon: int | None, batch: Batch) -> TableSums:
    table = StateTable.of(batch.states)
    on_policy = targets[0].on_policy
    design = PairDesign(table, pairs=np.zeros(0, np.int64), width=1, horizon=horizon)
    moves = _moves_of(batch, table, on_policy)
    policies = [design.decisions(batch, target) for target in targets]

    others = [] if on_policy else policies
    chances = torch.zeros(table.size, len(others), policies[0].means.shape[1], dtype=torch.float64)
    for index, policy in enumerate(others):
        cells = (moves.here, policy.index[batch.sources].numpy())
        visits = csr_array((moves.counts, cells), (table.size, len(policy.means)))
        chances[:, index] = torch.from_numpy(visits @ policy.means.numpy())
    functionals = design.functionals(batch, policies[0], on_policy, horizon)
    return TableSums(table.rows, moves.merged(), functionals, chances)


def _moves_of(batch: Batch, table: StateTable, on_policy: bool) -> Moves:
    """Return a move for each transition. One that terminates stays where it is."""
    sources = batch.sources
    here = table.locate(batch.states)
    there = here.roll(-1).where(batch.discounts > 0, here)
    actions = torch.zeros_like(here) if on_policy else batch.actions
    weights = batch.sample_weights[sources]
    return Moves(
        fold=batch.fold_of(sources).numpy(),
        here=here[sources].numpy(),
        action=actions[sources].numpy(),
        there=there[sources].numpy(),
        counts=weights.numpy(),
        discounts=(weights * batch.discounts[sources]).numpy(),
        rewards=(weights[:, None] * batch.amounts[sources]).numpy(),
        squares=weights.square().numpy(),
    )


@dataclass(frozen=True)
class OneHot:
    """`OneHot` is a matrix of `size` columns with a 1 at each `index[j]`, or its transpose."""

    index: Tensor
    size: int
    transposed: bool = False

    @property
    def T(self) -> "OneHot":
        return replace(self, transposed=not self.transposed)

    def __matmul__(self, other: Tensor) -> Tensor:
        if not self.transposed:
            return other[self.index]
        return other.new_zeros(self.size, other.shape[1]).index_add_(0, self.index, other)


@dataclass(frozen=True, eq=False)
class PairDesign(Design):
    """This design has a feature for each entry of the table, and then for each of the `pairs`.

    A pair is state · `width` + action.
    """

    table: StateTable
    pairs: Integers
    width: int
    horizon: int | None
    is_table = True

    @property
    def size(self) -> int:
        return self.table.size + len(self.pairs)

    @property
    def chunk_rows(self) -> int:
        return _CELLS_IN_A_CHUNK // (self.horizon or 1)

    def encode(self, states: Tensor) -> Tensor:
        return self.table.locate(states)

    def of_states(self, states: Tensor, policy: Decisions | None = None) -> OneHot:
        return OneHot(self.table.locate(states), self.size)

    def of_transitions(
        self, context: Context, rows: slice, policies: Sequence[Decisions]
    ) -> tuple[OneHot, Iterator[OneHot]]:
        states = self.of_states(and_one_more(context.states, rows))
        keys = states.index[:-1] * self.width + (context.actions[rows] if self.width > 1 else 0)
        pair = self.pairs.searchsorted(keys.numpy()).clip(max=len(self.pairs) - 1)
        taken = OneHot(torch.from_numpy(pair) + self.table.size, self.size)
        return taken, iter([states] * len(policies))

    def action_values(
        self, context: Context, rows: slice, policy: Decisions, weights: Tensor, stage: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return Q and V, as a design does.

        A pair that never occurs has its state's value. A final state keeps its own.
        """
        state = self.table.locate(context.states[rows])[:, None]
        keys = (state * self.width + torch.arange(self.width)).numpy()
        pair = self.pairs.searchsorted(keys).clip(max=len(self.pairs) - 1)
        is_logged = torch.tensor(self.pairs[pair] == keys)
        index = torch.where(is_logged, torch.tensor(pair) + self.table.size, state)
        q = weights[index, :, stage[:, None]]
        v = (q * policy[rows].mean[..., None]).sum(dim=1)
        v = v.where(context.is_source[rows, None], weights[state[:, 0], :, stage])
        return q[torch.arange(len(q)), context.actions[rows]], v


class TableEquations:
    """A table's equations eliminate Q, which leaves a sparse system in V alone.

    Attributes:
        counts: of each pair, under the sample weights.
        typical_weights: the sample weight of a typical visit to each pair, Σ w² / Σ w.
        untaken: in each state, the policy's chance of an action that the log never took there.
    """

    def __init__(self, design: PairDesign, moves: Moves, policy: Floats | None) -> None:
        size = design.table.size
        count = len(design.pairs)
        state, action = np.divmod(design.pairs, design.width)
        pair = design.pairs.searchsorted(moves.here * design.width + moves.action)
        self.counts = counts = np.bincount(pair, moves.counts, count).astype(float)
        visits = np.bincount(state, counts, size).astype(float)
        chances = (counts > 0) * (1.0 if policy is None else policy[state, action])
        self.untaken = ((visits > 0) - np.bincount(state, chances, size)).clip(min=0).round(12)
        chances += self.untaken[state] * counts / _or_one(visits[state])
        self.typical_weights = _or_one(np.bincount(pair, moves.squares, count) / _or_one(counts))

        self._size = size
        self._per_visit = 1 / _or_one(counts)[:, None]
        self._policy = csr_array((chances, (state, np.arange(count))), (size, count))
        self._lookahead = csr_array((moves.discounts, (pair, moves.there)), (count, size))
        # What Q takes from V of its own stage. A pair that was held out has its state's value.
        absent = (1.0 * (counts == 0), (np.arange(count), state))
        self._from_states = csr_array(absent, (count, size))
        if design.horizon is None:
            onward = diags_array(self._per_visit[:, 0]) @ self._lookahead
            self._from_states = csr_array(self._from_states + onward)

        borrowed = _borrowed_values(visits)
        self._system = csr_array(eye_array(size) - borrowed - self._policy @ self._from_states)
        self.rewards = torch.from_numpy(_summed(size + pair, moves.rewards, size + count))

    def solve(self, right: Tensor, transposed: bool = False) -> Tensor:
        of_states, of_pairs = np.split(right.numpy(), [self._size])
        if transposed:
            states = self._solve_states(of_states + self._from_states.T @ of_pairs, True)
            pairs = self._per_visit * (of_pairs + self._policy.T @ states)
        else:
            means = self._per_visit * of_pairs
            states = self._solve_states(of_states + self._policy @ means, False)
            pairs = means + self._from_states @ states
        return torch.from_numpy(np.concatenate([states, pairs]))

    def back_up(self, weights: Tensor, transposed: bool = False) -> Tensor:
        result = torch.zeros_like(weights)
        size = self._size
        if transposed:
            result.numpy()[:size] = self._lookahead.T @ self.solve(weights, True).numpy()[size:]
            return result
        result.numpy()[size:] = self._lookahead @ weights.numpy()[:size]
        return self.solve(result)

    def _solve_states(self, right: Floats, transposed: bool) -> Floats:
        if len(right) > _DIRECT_SOLVE_STATES and right.shape[1] <= self.rewards.shape[1]:
            system = self._system.T if transposed else self._system
            jacobi = diags_array(1 / system.diagonal())
            tried = [
                gmres(system, x, rtol=1e-12, restart=50, maxiter=10, M=jacobi) for x in right.T
            ]
            if not any(failed for _, failed in tried):
                return np.column_stack([found for found, _ in tried])
        if self._factors is None:
            return np.full_like(right, np.nan)
        solve: Callable[..., Floats] = self._factors.solve  # its stub lacks `trans`
        return solve(right, trans="T" if transposed else "N")

    @cached_property
    def _factors(self) -> "SuperLU[np.float64] | None":
        try:
            return splu(self._system.tocsc())
        except RuntimeError:  # exactly singular
            return None


@dataclass(frozen=True, eq=False)
class TableSolution(Solution):
    """In a table's solution, `policy` is π(a | s), or None for the logging policy."""

    design: PairDesign
    moves: Moves
    policy: Floats | None

    @classmethod
    def of(
        cls,
        table: StateTable,
        moves: Moves,
        policy: Floats | None,
        horizon: int | None,
        can_hold_out: Sequence[bool],
    ) -> "TableSolution":
        width = 1 if policy is None else policy.shape[1]
        moves = moves._replace(action=moves.action % width)
        design = PairDesign(table, np.unique(moves.here * width + moves.action), width, horizon)
        return cls(design, horizon, can_hold_out, moves, policy)

    def equations(self, without_fold: int | None) -> TableEquations:
        moves = self.moves.among((self.moves.fold != without_fold) & (self.moves.counts > 0))
        if self.horizon is None and self.policy is None:
            # The logging policy did leave its loops, and the log was only cut off before then.
            moves = moves.among(_can_escape(moves, self.design.table.size)[moves.here])
        elif self.horizon is None and self.policy is not None:
            while (is_doubtful := _in_doubtful_loops(moves, self.policy)).any():
                moves = moves.among(~is_doubtful)
            moves = moves._replace(discounts=moves.discounts.clip(max=_BELOW_ONE * moves.counts))
        return TableEquations(self.design, moves, self.policy)

    @property
    def state_values(self) -> Tensor:
        return self.weights[: self.design.table.size, -1].clone()

    def by_state(self, by_pair: Floats) -> Tensor:
        """Arrange a figure of each pair as (states, actions), with 0 where there is no pair."""
        cells = np.bincount(self.design.pairs, by_pair, self.design.table.size * self.design.width)
        return torch.from_numpy(cells).view(-1, self.design.width)

    @property
    def effective_counts(self) -> Tensor:
        """Return how many visits of equal weight each pair's are worth, (states, actions)."""
        return self.by_state(self.whole.counts / self.whole.typical_weights)

    def q(self, amount: int = 0) -> Tensor:
        counts = self.by_state(self.whole.counts)
        weights = self.by_amount[:, amount, -1]
        q = self.by_state(weights[len(counts) :].numpy())
        visits = counts.sum(dim=1)
        usual = ((q * counts).sum(dim=1) / visits).where(visits > 0, weights[: len(counts)])
        return q.where(counts > 0, usual[:, None])


def _borrowed_values(visits: Floats) -> csr_array:
    """Return what each V takes from other states' V, (states, states).

    The last entry is the mean over all visits, and a state that is never left takes that.
    """
    size = len(visits)
    mean = size - 1
    never_left = np.flatnonzero(visits[:mean] == 0)
    rows = np.r_[never_left, np.full(size, mean)]
    columns = np.r_[np.full(len(never_left), mean), np.arange(size)]
    shares = np.r_[np.ones(len(never_left)), visits / (visits.sum() or 1)]
    return csr_array((shares, (rows, columns)), (size, size))


def _or_one(sums: Floats) -> Floats:
    return np.where(sums > 0, sums, 1.0)


def _in_doubtful_loops(moves: Moves, policy: Floats) -> Flags:
    """Flag the moves of rare pairs that shut a policy, (states, actions), in a loop without pay.

    A pair that was seen once or twice may well have a way out that the log does not show. Without
    a discount such a loop would be visited for ever, and each of its errors counted as often. So
    those pairs are taken as never seen. A loop that pays has no finite value, and is left to fail.
    """
    size, width = policy.shape
    pair = moves.here * width + moves.action
    counts = np.bincount(pair, moves.counts, size * width).reshape(size, width)
    squares = np.bincount(pair, moves.squares, size * width).reshape(size, width)
    is_rare = counts**2 < ENOUGH * squares  # by Kish's effective number
    # An action that was never taken is stood in for by all those that were.
    takes_any = ((policy > 0) & (counts == 0)).any(axis=1)
    is_followed = (policy[moves.here, moves.action] > 0) | takes_any[moves.here]
    is_followed &= moves.counts > 0

    here = moves.here[is_followed]
    there = moves.there[is_followed]
    graph = csr_array((np.ones(len(here)), (here, there)), (size, size))
    loop = connected_components(graph, connection="strong")[1]
    leaves = (loop[moves.here] != loop[moves.there]) | (moves.discounts < moves.counts)
    pays = moves.rewards[:, 0] != 0
    is_shut = ~np.isin(loop[moves.here], loop[moves.here[is_followed & (leaves | pays)]])
    return np.asarray(is_followed & is_shut & is_rare[moves.here, moves.action])


def _can_escape(moves: Moves, size: int) -> Flags:
    """Flag the states outside any undiscounted loop, in which the equations have no solution."""
    exits = np.ones(size, bool)
    exits[moves.here] = False
    exits[moves.here[moves.discounts < moves.counts]] = True
    outside = np.full(exits.sum(), size)
    edges = (np.r_[moves.there, outside], np.r_[moves.here, np.flatnonzero(exits)])
    backwards = csr_array((np.ones(len(edges[0])), edges), (size + 1, size + 1))
    reached = breadth_first_order(backwards, size, return_predecessors=False)
    return np.isin(np.arange(size), reached)
