"""The model of discrete states and actions: the process that the log's counts spell out."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.transitions.table import StateTable
from tdformer.world.base import Model, ModelState, Starts, Step
from tdformer.world.steps import Steps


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
        pairs, self._order = (table.locate(steps.states) * actions + steps.actions).sort(
            stable=True
        )
        # On a line of their weights, the steps of pair p lie between edges p and p + 1.
        weights = torch.ones_like(steps.durations) if steps.weights is None else steps.weights
        self._line = pad(weights[self._order].cumsum(dim=0), (1, 0))
        self._edges = self._line[torch.searchsorted(pairs, torch.arange(table.size * actions + 1))]

    def reset(self, starts: Starts, member: Tensor | None = None) -> CountedState:
        return CountedState(starts.states, self._table.locate(starts.states))

    def step(self, state: ModelState, actions: Tensor, draws: Tensor | None) -> Step:
        assert isinstance(state, CountedState)
        first_pair = state.entry * self._actions
        of_pair = self._span(first_pair + actions, pairs=1)
        of_state = self._span(first_pair, pairs=self._actions)
        is_logged = of_pair[0] < of_pair[1]
        low, high = of_pair.where(
            is_logged, of_state.where(of_state[0] < of_state[1], self._line[[0, -1], None])
        )
        places = low.lerp(high, 0.5 if draws is None else draws)
        rows = self._order[torch.searchsorted(self._line[1:-1], places, right=True)]

        steps = self._steps
        return Step(
            next_state=CountedState(steps.next_states[rows], self._next_entries[rows]),
            ending=steps.terminated[rows].double(),
            ongoing=steps.amounts[rows],
            final=steps.amounts[rows],
            left_range=~is_logged,
            disagreement=torch.zeros_like(places),
            durations=steps.durations[rows],
        )

    def _span(self, first: Tensor, pairs: int) -> Tensor:
        """Return where that many pairs from the `first` begin and end on the line, (2, N)."""
        return torch.stack([self._edges[first], self._edges[first + pairs]])
