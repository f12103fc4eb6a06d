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
from typing import ClassVar, Self

import torch
from torch import Tensor

from tdformer._storage import Description, Tensors
from tdformer.evaluation.checks.support import Support
from tdformer.evaluation.core.actions import (
    ActionSpace,
    best_allowed,
    randomness,
    ranks,
    stored_actions,
)
from tdformer.evaluation.core.intervals import Estimand
from tdformer.evaluation.core.log import Log, Starts
from tdformer.evaluation.core.targets import LoggingPolicy, Target
from tdformer.evaluation.core.tuning import TUNING, Tuning
from tdformer.evaluation.features.base import SUMMING, Features, Fit, pack, unpack
from tdformer.evaluation.features.counts import Moves, StateTable, TableSolution, TableSums, count


@dataclass(frozen=True, eq=False)
class Table(Features):
    """`values` has one entry for each row of the table, and then their mean."""

    name: ClassVar[str] = "tabular"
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
        return self.table.unseen(states, TUNING), outcome

    def split(self, states: Tensor) -> tuple[Tensor, Tensor]:
        index = self.table.locate(states)
        return self.values[index], self.action_values[index] - self.values[index, None]

    def greedy(
        self, states: Tensor, support: Tensor, mask: Tensor | None, tuning: Tuning
    ) -> Tensor:
        return best_allowed(support[self.table.locate(states)], mask)

    @classmethod
    def suits(cls, log: Log, on_policy: bool) -> bool:
        survey, tuning, labels = log.survey, log.tuning, log.schema.category_counts
        visits, states, whole = log.totals.transitions, len(survey.states), not survey.fractions
        if not (on_policy or (log.actions and log.actions.labels)):
            return False
        if not all(labels) and len(survey.first_column) > max(tuning.small_table, visits / 2):
            return False
        ids = all(labels) or (whole and len(labels) == log.schema.history)
        small = states <= tuning.small_table and (whole or states <= visits / 2)
        most = min(max(1, visits / tuning.visits_per_state), tuning.largest_grid)
        return ids or small or states <= most

    @classmethod
    def fit(cls, log: Log, targets: Sequence[Target], earlier: Self | None) -> list[Fit]:
        horizon, fits = log.settings.stages, list[Fit]()
        sums = log.run(SUMMING, partial(count, targets, horizon))
        if log.earlier and earlier and earlier.sums:
            sums += replace(earlier.sums, rows=log.recoded(earlier.sums.rows))
        table = StateTable.scaled(sums.rows, log.schema)
        logged = TableSolution.of(table, sums.moves, None, horizon, log.can_hold_out)
        for i, target in enumerate(targets):
            if target.on_policy:
                solution, critic = logged, cls(table, logged.state_values, sums.kept())
            else:
                # A rare pair is in no other fold, so in-sample errors stand in for held-out ones.
                never = [False] * log.tuning.folds
                solution = TableSolution.of(table, sums.moves, sums.policy(i), horizon, never)
                critic = cls(table, solution.state_values, None, log.actions, solution.q())
            pairs = (0, 0, 0, 0, 0, len(solution.design.pairs))
            functionals = torch.nn.functional.pad(sums.functionals, pairs)
            fits.append(_TableFit(log, target, solution, functionals, critic, logged))
        return fits

    def stored(self) -> tuple[Description, Tensors]:
        tensors = {"rows": self.table.rows, "scale": self.table.scale, "values": self.values}
        if sums := self.sums:
            tensors |= {f"sums.moves.{k}": torch.tensor(x) for k, x in sums.moves._asdict().items()}
            tensors |= pack(sums.functionals)
        labels = self.actions and self.actions.labels
        return {"actions": labels}, tensors | {"q": self.action_values}

    @classmethod
    def restored(cls, description: Description, tensors: Tensors) -> Self:
        table, sums = StateTable(tensors["rows"], tensors["scale"]), None
        if "sums.functionals" in tensors:
            moves = Moves._make(tensors[f"sums.moves.{name}"].numpy() for name in Moves._fields)
            sums = TableSums(table.rows, moves, unpack(tensors), torch.zeros(table.size, 0, 1))
        actions = stored_actions(labels, tensors) if (labels := description["actions"]) else None
        return cls(table, tensors["values"], sums, actions, tensors["q"])


@dataclass(frozen=True, eq=False)
class _TableFit(Fit):
    solution: TableSolution

    def support(self, starts: Starts, estimand: Estimand) -> Support:
        """The adjoint has the expected discounted visits to each state, so shares are exact."""
        table, tuning = self.solution.design.table, self.log.tuning
        visits, weights = estimand.adjoint.tensor_split([table.size])
        arrivals, unfamiliar = float(visits[-1].sum()), 0.0
        if starts.given is not None:
            unfamiliar = float(table.unseen(starts.given, tuning).double().mean())
        if self.target.on_policy:
            return Support(min(arrivals, 1.0), unfamiliar)
        untaken = float(self.solution.whole.untaken @ visits.sum(dim=1).numpy())
        by_luck, borrowed, doubt = self._empty_by_luck(visits[:-1].sum(dim=1), untaken)
        uncovered = arrivals + untaken - by_luck
        endless = abs(estimand.plain) > tuning.endless_value * self.log.totals.largest_reward
        # A rare pair may not have shown its spread, so each gets one more error of the usual size.
        error = math.hypot(float((weights @ self._usual_errors(estimand)).norm()), doubt)
        adjustment = math.nan if endless else borrowed
        return Support(0.0, unfamiliar, min(uncovered, 1.0), adjustment, error)

    def _empty_by_luck(self, visits: Tensor, untaken: float) -> tuple[float, float, float]:
        """The policy's expected steps into cells that luck left empty, the advantage that those
        borrow from its other cells, and the standard error of that."""
        solution = self.solution
        assert solution.policy is not None
        counts, policy = solution.by_state(solution.whole.counts)[:-1], solution.policy[:-1]
        rows, usual = counts.sum(dim=1, keepdim=True), counts.sum(dim=0) / counts.sum()
        others_lack = (rows * (counts == 0) + (counts == 1)) * (rows > 1)
        luck = randomness(((counts == 1) & (rows > 1)).sum(), (others_lack @ usual).sum())
        steps = visits.abs()[:, None] * torch.from_numpy(policy)
        by_luck = min(luck * float((steps * (usual > 0) * (1 - usual) ** rows).sum()), untaken)

        # An empty cell has the mean of its state's others, so that is what to compare with.
        q, known = solution.q()[:-1], steps * (counts > 0) * (counts < rows)
        gains = (q - (q * counts).sum(dim=1, keepdim=True) / rows) * rows / (rows - counts)
        if not (by_luck > 0 and known.any()):
            return 0.0, 0.0, 0.0
        gains, shares = gains.nan_to_num(0, 0, 0), known / known.sum()
        mean = float((shares * gains).sum())
        error = float((shares * (gains - mean)).norm())
        # The lending cells' errors are in the value already, so the two add up in full.
        return (
            by_luck,
            by_luck * mean,
            error * (by_luck * (by_luck + 2 * float(known.sum()))) ** 0.5,
        )

    def greedy_support(self, estimand: Estimand) -> Tensor:
        """Each action's rank in each state, by a lower bound on its value."""
        tuning, counts = self.log.tuning, self.solution.by_state(self.solution.whole.counts)
        doubt = tuning.caution * self._usual_errors(estimand)[-1] / counts.clamp(min=1).sqrt()
        # Where nothing was taken, the log's most common action ranks first.
        popularity = counts + counts.sum(dim=0) / (1 + counts.sum())
        # A rare action's value is luck, and other episodes may not show it at all.
        enough = (counts.amax(dim=1, keepdim=True) / 2).clamp(*tuning.least_visits)
        return ranks(self.solution.q() - doubt, popularity, counts >= enough)

    def _usual_errors(self, estimand: Estimand) -> Tensor:
        """The spread of the TD errors within a pair, at each stage."""
        freedom = self.log.totals.transitions - len(self.solution.design.pairs)
        return (estimand.squares / max(freedom, 1)).sqrt()


def value_iteration(log: Log) -> Iterator[Table]:
    """The logging policy's values after 0, 1, 2, … backups."""
    sums = log.run(SUMMING, partial(count, [LoggingPolicy()], None))
    table = StateTable.scaled(sums.rows, log.schema)
    solution = TableSolution.of(table, sums.moves, None, 1, ())
    weights = torch.zeros_like(solution.weights)
    while True:
        yield Table(table, weights[: table.size, 0])
        weights = solution.weights + solution.whole.back_up(weights)
