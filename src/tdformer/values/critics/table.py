"""Discrete states: a policy's exact value in the process that the log's counts spell out.

This is LSTDQ on one-hot features. A *pair* is a state with an action that was taken in it, and the
logging policy has one action. The weights are each state's V, their mean, and each pair's Q:

    n(s, a) Q(s, a) = Σ (r + γ V(s')),    V(s) = Σ_a π(a | s) Q(s, a).

An action that was never taken in a state gets the value of those that were. A state that the log
never leaves gets the visit-weighted mean, so that adding a constant to all values is not resisted.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from tdformer.logs.columns.states import StateSchema
from tdformer.policies.targets import LoggingPolicy, Target
from tdformer.settings.thresholds import ENOUGH
from tdformer.settings.tuning import Tuning
from tdformer.support.storage import Description, Tensors
from tdformer.transitions import weighted
from tdformer.transitions.actions import ActionSpace, best_allowed, ranks, stored_actions
from tdformer.transitions.log import Log, Passes
from tdformer.transitions.table import StateTable
from tdformer.values.critics.base import SUMMING, Features, Solved, pack, unpack
from tdformer.values.features.counts import Moves, TableSolution, TableSums, count
from tdformer.values.groundwork import Groundwork

_CAUTION = 2.0  # standard errors off a table's action values, against lucky ones


@dataclass(frozen=True, eq=False)
class Table(Features):
    """A table is the critic of discrete states.

    `values` has one entry for each row of the table, and then their mean.
    """

    name: ClassVar[str] = "tabular"
    is_dense: ClassVar[bool] = False
    takes_new_labels = True
    table: StateTable
    values: Tensor
    sums: TableSums | None = None
    actions: ActionSpace | None = None
    action_values: Tensor = torch.zeros(0, dtype=torch.float64)  # noqa: RUF009
    kernel = None

    def __call__(self, states: Tensor) -> Tensor:
        return self.values[self.table.locate(states.detach())]

    def unseen(self, states: Tensor) -> tuple[Tensor, str]:
        outcome = "get the nearest one's value" if len(self.table.scale) else "get the mean value"
        return self.table.unseen(states), outcome

    def split(self, states: Tensor) -> tuple[Tensor, Tensor]:
        index = self.table.locate(states)
        return self.values[index], self.action_values[index] - self.values[index, None]

    def greedy(
        self, states: Tensor, support: Tensor, mask: Tensor | None, tuning: Tuning
    ) -> Tensor:
        return best_allowed(support[self.table.locate(states)], mask)

    @classmethod
    def suits(cls, ground: Groundwork, on_policy: bool) -> bool:
        return ground.counts_states if on_policy else ground.counts_pairs

    @classmethod
    def solve(
        cls, ground: Groundwork, passes: Passes, targets: Sequence[Target], earlier: Self | None
    ) -> list[Solved]:
        log = ground.log
        horizon = ground.settings.stages
        sums = passes.run(SUMMING, partial(count, targets, horizon))
        if ground.request.earlier and earlier and earlier.sums:
            sums += earlier.sums
        table = StateTable.scaled(sums.rows, log.schema)

        solutions: list[Solved] = []
        for index, target in enumerate(targets):
            policy = None if target.on_policy else sums.policy(index)
            solution = TableSolution.of(table, sums.moves, policy, horizon, log.can_hold_out)
            if target.on_policy:
                critic = cls(table, solution.state_values, sums=sums.kept())
            else:
                critic = cls(
                    table, solution.state_values, actions=log.actions, action_values=solution.q()
                )
            # An estimate reads only the states' values, and none of the pairs'.
            of_pairs = sums.functionals.new_zeros(
                len(solution.design.pairs), *sums.functionals.shape[1:]
            )
            functionals = torch.cat([sums.functionals, of_pairs])
            solutions.append(SolvedTable(ground, passes, target, solution, functionals, critic))
        return solutions

    def recoded(self, schema: StateSchema, own: StateSchema) -> Self:
        assert self.sums
        rows = torch.from_numpy(schema.recode(self.sums.rows.numpy(), own))
        return replace(self, sums=replace(self.sums, rows=rows))

    def stored(self) -> tuple[Description, Tensors]:
        tensors = {"rows": self.table.rows, "scale": self.table.scale, "values": self.values}
        if sums := self.sums:
            for name, column in sums.moves._asdict().items():
                tensors[f"sums.moves.{name}"] = torch.tensor(column)
            tensors |= pack(sums.functionals)
        labels = self.actions and self.actions.labels
        return {"actions": labels}, tensors | {"q": self.action_values}

    @classmethod
    def restored(cls, description: Description, tensors: Tensors) -> Self:
        table = StateTable(tensors["rows"], tensors["scale"])
        sums = None
        if "sums.functionals" in tensors:
            tensors = {"sums.moves.squares": tensors["sums.moves.counts"]} | tensors  # unweighted
            moves = Moves._make(tensors[f"sums.moves.{name}"].numpy() for name in Moves._fields)
            moves = moves._replace(rewards=moves.rewards.reshape(len(moves.here), -1))
            sums = TableSums(table.rows, moves, unpack(tensors), torch.zeros(table.size, 0, 1))
        labels = description["actions"]
        actions = stored_actions(labels, tensors) if labels else None
        return cls(table, tensors["values"], sums, actions, action_values=tensors["q"])


@dataclass(frozen=True, eq=False)
class SolvedTable(Solved):
    solution: TableSolution

    def usual_error(self, amount: int = 0) -> float:
        """Return the standard deviation of the TD errors within a pair."""
        log = self.ground.log
        freedom = max(1 - len(self.solution.design.pairs) / log.totals.transitions, 1e-9)
        sources = log.sample.sources
        squares = self.td_errors[sources, amount].square()
        variance = float(weighted.mean(squares, log.sample.sample_weights[sources]))
        return float((variance * len(sources) / max(freedom * len(sources), 1)) ** 0.5)

    def greedy_support(self) -> Tensor:
        """Return each action's rank in each state, by a lower bound on its value."""
        counts = self.solution.effective_counts
        doubt = _CAUTION * self.usual_error() / counts.clamp(min=1).sqrt()
        # Where nothing was taken, the log's most common action ranks first.
        popularity = counts + counts.sum(dim=0) / (1 + counts.sum())
        # A rare action's value is luck, and other episodes may not show it at all.
        enough = (counts.amax(dim=1, keepdim=True) / 2).clamp(2, ENOUGH)
        return ranks(self.solution.q() - doubt, popularity, counts >= enough)


def value_iteration(log: Log, passes: Passes) -> Iterator[Table]:
    """Yield the logging policy's values after 0, 1, 2, … backups."""
    sums = passes.run(SUMMING, partial(count, [LoggingPolicy()], None))
    table = StateTable.scaled(sums.rows, log.schema)
    solution = TableSolution.of(table, sums.moves, policy=None, horizon=1, can_hold_out=())
    weights = torch.zeros_like(solution.weights)
    while True:
        yield Table(table, weights[: table.size, 0])
        weights = solution.weights + solution.whole.back_up(weights)
