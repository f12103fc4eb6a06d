"""The model of discrete states and actions: the process that some steps' counts spell out."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.transitions.table import StateTable
from tdformer.world.base import Model, ModelState, Starts, Step
from tdformer.world.steps import Steps

END = -1  # the state after a termination


@dataclass(frozen=True, eq=False, kw_only=True)
class Counts:
    """Counts have a row for each of M moves between numbered states.

    Attributes:
        pairs: each one's state × actions + action, (M,).
        next_states: or `END`, (M,).
        weights: how often each was made, (M,).
        amounts: the weighted sums of its rewards and of any further outcomes, (M, amounts).
    """

    pairs: Integers
    next_states: Integers
    weights: Floats
    amounts: Floats

    def __add__(self, other: "Counts") -> "Counts":
        """Return the moves of both, with one row for those that are alike."""
        pairs, next_states, weights, amounts = (
            np.concatenate([getattr(self, each.name), getattr(other, each.name)])
            for each in fields(self)
        )
        keys = pairs * (next_states.max() - END + 1) + next_states
        _, first, kind = np.unique(keys, return_index=True, return_inverse=True)
        return Counts(
            pairs=pairs[first],
            next_states=next_states[first],
            weights=np.bincount(kind, weights).astype(float),
            amounts=np.column_stack([np.bincount(kind, column) for column in amounts.T]),
        )

    def visits(self, pair_count: int) -> Floats:
        """Return the weight of each pair's moves, (pair_count,)."""
        return np.bincount(self.pairs, self.weights, pair_count).astype(float)

    def mean_amounts(self, pair_count: int) -> Floats:
        """Return each pair's, (pair_count, amounts)."""
        means = self.amounts.T / self.weights
        return np.column_stack([self.expected(column, pair_count) for column in means])

    def expected(self, by_move: Floats, pair_count: int) -> Floats:
        """Return each pair's mean of something (M,). It is 0 for a pair that was never tried."""
        return np.bincount(self.pairs, self._chances * by_move, pair_count).astype(float)

    def drawn(self, first: Integers, stop: Integers, draws: Floats) -> Integers:
        """Pick a move by its weight, among those of the pairs from `first` to before `stop`.

        `draws` are uniform on [0, 1). Each range of pairs must have some weight.
        """
        low, high = self._edges(first), self._edges(stop)
        places = low + draws * (high - low)
        return self._order[self._line[1:-1].searchsorted(places, side="right")]

    def has_any(self, first: Integers, stop: Integers) -> Flags:
        """Flag the ranges of pairs that have some weight."""
        return self._edges(first) < self._edges(stop)

    def _edges(self, pairs: Integers) -> Floats:
        """Return where the moves of each pair begin on the `_line`."""
        return self._line[self._sorted_pairs.searchsorted(pairs)]

    @cached_property
    def _chances(self) -> Floats:
        chances: Floats = self.weights / self.visits(0)[self.pairs]
        return chances

    @cached_property
    def _order(self) -> Integers:
        return self.pairs.argsort(kind="stable")

    @cached_property
    def _sorted_pairs(self) -> Integers:
        return self.pairs[self._order]

    @cached_property
    def _line(self) -> Floats:
        """Return the ends of the moves' weights, laid in a line in the order of their pairs."""
        return np.append(0, self.weights[self._order].cumsum())


@dataclass(frozen=True, eq=False)
class CountedState(ModelState):
    """`entry` is each run's place in the table of states."""

    entry: Tensor


class CountedModel(Model):
    """Each of its steps is a logged one with that state and action, drawn by its weight.

    Where the log has none, it is one with that state, or else any. Those count as out of range.
    """

    def __init__(self, steps: Steps, table: StateTable, actions: int) -> None:
        self._steps = steps
        self._table = table
        self._actions = actions
        self._next_entries = table.locate(steps.next_states)
        weights = torch.ones_like(steps.durations) if steps.weights is None else steps.weights
        # Steps that are alike are kept apart, since the spread of their rewards matters.
        self._counts = Counts(
            pairs=(table.locate(steps.states) * actions + steps.actions).numpy(),
            next_states=self._next_entries.masked_fill(steps.terminated, END).numpy(),
            weights=weights.numpy(),
            amounts=(weights[:, None] * steps.amounts).numpy(),
        )

    def reset(self, starts: Starts, member: Tensor | None = None) -> CountedState:
        return CountedState(starts.states, self._table.locate(starts.states))

    def step(self, state: ModelState, actions: Tensor, draws: Tensor | None) -> Step:
        assert isinstance(state, CountedState)
        counts = self._counts
        of_state = state.entry.numpy() * self._actions
        pairs = of_state + actions.numpy()
        is_logged = counts.has_any(pairs, pairs + 1)
        choices = [is_logged, counts.has_any(of_state, of_state + self._actions)]
        every_pair = self._table.size * self._actions
        first = np.select(choices, [pairs, of_state], 0)
        stop = np.select(choices, [pairs + 1, of_state + self._actions], every_pair)
        lots = np.full(len(state), 0.5) if draws is None else draws.numpy()
        rows = torch.from_numpy(counts.drawn(first, stop, lots))

        steps = self._steps
        return Step(
            next_state=CountedState(steps.next_states[rows], self._next_entries[rows]),
            ending=steps.terminated[rows].double(),
            ongoing=steps.amounts[rows],
            final=steps.amounts[rows],
            left_range=torch.from_numpy(~is_logged),
            disagreement=torch.zeros(len(state), dtype=torch.float64),
            durations=steps.durations[rows],
        )
