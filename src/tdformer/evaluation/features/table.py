"""Discrete states: a policy's exact value in the process that the log's counts spell out.

This is LSTDQ on one-hot features. A *pair* is a state with an action that was taken in it, and the
logging policy has one action. The weights are each state's V, their mean, and each pair's Q:

    n(s, a) Q(s, a) = Σ (r + γ V(s')),    V(s) = Σ_a π(a | s) Q(s, a).

An action that was never taken in a state gets the value of those that were. A state that the log
never leaves gets the visit-weighted mean, so that adding a constant to all values is not resisted.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from tdformer.evaluation.checks.support import Support
from tdformer.evaluation.core.actions import (
    ActionSpace,
    best_allowed,
    ranks,
    stored_actions,
)
from tdformer.evaluation.core.errors import Errors
from tdformer.evaluation.core.log import Log, Starts
from tdformer.evaluation.core.targets import LoggingPolicy, Target
from tdformer.evaluation.core.tuning import TUNING, Tuning
from tdformer.evaluation.features.base import (
    SUMMING,
    ActionCritic,
    Assessment,
    Critic,
    Estimand,
    Features,
    Fit,
    Tensors,
    pack_stages,
    unpack_stages,
)
from tdformer.evaluation.features.counts import (
    Moves,
    StateTable,
    TableSolution,
    TableSums,
    count,
)
from tdformer.logs.states import StateSchema


@dataclass(frozen=True, eq=False)
class TableCritic(Critic):
    """`values` has one entry for each row of the table, and then their mean."""

    name: ClassVar[str] = "tabular"
    table: StateTable
    values: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return self.values[self.table.locate(states)]

    def unseen(self, states: Tensor) -> tuple[Tensor, str]:
        outcome = "get the nearest one's value" if len(self.table.scale) else "get the mean value"
        return self.table.unseen(states, TUNING), outcome

    def stored(self) -> tuple[dict[str, Any], Tensors]:
        return {}, {"rows": self.table.rows, "scale": self.table.scale, "values": self.values}

    @classmethod
    def restored(cls, description: dict[str, Any], tensors: Tensors) -> Critic:
        return TableCritic(StateTable(tensors["rows"], tensors["scale"]), tensors["values"])


@dataclass(frozen=True, eq=False)
class TableQ(TableCritic, ActionCritic):
    name: ClassVar[str] = "tabular-q"
    space: ActionSpace
    action_values: Tensor

    @property
    def actions(self) -> ActionSpace:
        return self.space

    def split(self, states: Tensor) -> tuple[Tensor, Tensor]:
        index = self.table.locate(states)
        return self.values[index], self.action_values[index] - self.values[index, None]

    def usual_values(self, states: Tensor, tuning: Tuning) -> Tensor:
        return self(states)

    def greedy(
        self, states: Tensor, support: Tensor, mask: Tensor | None, tuning: Tuning
    ) -> Tensor:
        return best_allowed(support[self.table.locate(states)], mask)

    def stored(self) -> tuple[dict[str, Any], Tensors]:
        return {"actions": self.space.labels}, super().stored()[1] | {"q": self.action_values}

    @classmethod
    def restored(cls, description: dict[str, Any], tensors: Tensors) -> Critic:
        table, actions = StateTable(tensors["rows"], tensors["scale"]), description["actions"]
        return cls(table, tensors["values"], stored_actions(actions, tensors), tensors["q"])


@dataclass(frozen=True, eq=False)
class Table(Features):
    """The `sums` that it keeps have the states' labels as `schema` numbers them."""

    name: ClassVar[str] = "tabular"
    takes_new_labels = True
    schema: StateSchema
    sums: TableSums | None = None

    @classmethod
    def chosen(cls, log: Log, on_policy: bool) -> Self | None:
        has_labels = on_policy or (log.actions and log.actions.labels)
        return cls(log.schema) if has_labels and _states_are_discrete(log) else None

    def fit(self, log: Log, targets: Sequence[Target]) -> list[Fit]:
        horizon, on_policy = log.settings.stages, targets[0].on_policy
        sums = log.run(SUMMING, partial(count, targets, horizon))
        if self.sums:
            rows = torch.from_numpy(log.schema.recode(self.sums.rows.numpy(), self.schema))
            sums += replace(self.sums, rows=rows)
        table = sums.table(_are_ids(sums.rows, log.schema))
        moves = sums.moves._replace(action=0 * sums.moves.action)
        logged = TableSolution(table, moves, None, horizon, log.folds.can_hold_out)
        fits = list[Fit]()
        for i, target in enumerate(targets):
            if on_policy:
                solution, kept = logged, Table(log.schema, sums.without_folds())
                critic = TableCritic(table, solution.state_values)
            else:
                # A rare pair is in no other fold, so in-sample errors stand in for held-out ones.
                never, kept = [False] * log.tuning.folds, None
                solution = TableSolution(table, sums.moves, sums.policy(i), horizon, never)
                assert log.actions
                critic = TableQ(table, solution.state_values, log.actions, solution.action_values())
            spare = solution.design.size - len(sums.functionals)
            functionals = torch.nn.functional.pad(sums.functionals, (0, 0, 0, 0, 0, spare))
            fits.append(_TableFit(log, target, solution, functionals, critic, logged, kept))
        return fits

    def without_sums(self) -> Self:
        return replace(self, sums=None)

    def stored(self) -> tuple[dict[str, Any], Tensors]:
        sums = self.sums
        assert sums
        moves = {f"moves.{name}": torch.from_numpy(x) for name, x in sums.moves._asdict().items()}
        return {}, moves | {"seen": sums.seen} | pack_stages(sums.functionals)

    @classmethod
    def restored(cls, description: dict[str, Any], tensors: Tensors) -> Self:
        moves = Moves._make(tensors[f"moves.{name}"].numpy() for name in Moves._fields)
        seen = tensors["seen"]
        sums = TableSums(
            tensors["rows"], moves, seen, unpack_stages(tensors), seen.new_zeros(len(seen), 0, 1)
        )
        return cls(StateSchema.described(description), sums)


@dataclass(frozen=True, eq=False)
class _TableFit(Fit):
    solution: TableSolution

    def assess(self, starts: Starts, estimand: Estimand, errors: Errors) -> Assessment:
        """The adjoint has the expected discounted visits to each state, so shares are exact."""
        table, tuning = self.solution.table, self.log.tuning
        visits, weights = estimand.adjoint.tensor_split([table.size])
        arrivals, unfamiliar = float(visits[-1].sum()), 0.0
        if starts.given is not None:
            unfamiliar = float(table.unseen(starts.given, tuning).double().mean())
        if self.target.on_policy:
            return Assessment(Support(min(arrivals, 1.0), unfamiliar))
        uncovered = arrivals + float(self.solution.whole.untaken @ visits.sum(dim=1).numpy())
        endless = abs(estimand.plain) > tuning.endless_value * self.log.totals.rewards.largest
        # A rare pair may not have shown its spread, so each gets one more error of the usual size.
        unseen_spread = float((weights @ self._usual_errors(errors)).norm())
        support = Support(0.0, unfamiliar, min(uncovered, 1.0))
        return Assessment(support, math.nan if endless else 0.0, unseen_spread)

    def greedy_support(self, errors: Errors) -> Tensor:
        """Each action's rank in each state, by a lower bound on its value."""
        tuning, counts = self.log.tuning, self.solution.by_state(self.solution.whole.counts)
        doubt = tuning.caution * self._usual_errors(errors)[-1] / counts.clamp(min=1).sqrt()
        # Where nothing was taken, the log's most common action ranks first.
        habit = counts + counts.sum(dim=0) / (1 + counts.sum())
        return ranks(self.solution.action_values() - doubt, habit, counts >= tuning.least_visits)

    def _usual_errors(self, errors: Errors) -> Tensor:
        """The spread of the TD errors within a pair, at each stage."""
        freedom = self.log.totals.counts.transitions - len(self.solution.whole.counts)
        return (errors.squares / max(freedom, 1)).sqrt()


def value_iteration(log: Log) -> Iterator[Critic]:
    """The logging policy's values after 0, 1, 2, … backups."""
    sums = log.run(SUMMING, partial(count, [LoggingPolicy()], None))
    table = sums.table(_are_ids(sums.rows, log.schema))
    solution = TableSolution(table, sums.moves, None, 1, ())
    weights = torch.zeros_like(solution.weights)
    while True:
        yield TableCritic(table, weights[: table.size, 0])
        weights = solution.weights + solution.whole.back_up(weights)


def _are_ids(states: Tensor, schema: StateSchema) -> bool:
    """Whether states are names, between which nothing can be interpolated."""
    labels = schema.category_counts
    return all(labels) or (len(labels) == schema.history and bool((states == states.round()).all()))


def _states_are_discrete(log: Log) -> bool:
    survey, tuning, labels = log.survey, log.tuning, log.schema.category_counts
    visits, states, whole = log.totals.counts.transitions, len(survey.states), not survey.fractions
    if all(labels):
        return True
    if len(survey.first_column) > max(tuning.small_table, visits / 2):
        return False
    if whole and len(labels) == log.schema.history:
        return True
    small = states <= tuning.small_table and (whole or states <= visits / 2)
    return small or states <= min(max(1, visits / tuning.visits_per_state), tuning.largest_grid)
