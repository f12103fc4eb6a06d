"""Discrete states and actions: a policy's exact value in the process that the counts spell out.

An action that was never taken in a state gets the value of the actions that were, and a state that
the log never leaves gets the mean value. Both count as not covered.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array
from torch import Tensor

from tdformer.evaluation.anchors import Anchors
from tdformer.evaluation.context import Context
from tdformer.evaluation.critics import TableCritic
from tdformer.evaluation.fitting import TableFit
from tdformer.evaluation.fixed_point import one_step_later, solve_adjoint, solve_values
from tdformer.evaluation.memory import history_gain
from tdformer.evaluation.offpolicy.actions import Choice, DiscreteActions
from tdformer.evaluation.offpolicy.critics import TableQ
from tdformer.evaluation.offpolicy.reading import Reading
from tdformer.evaluation.tabular import SparseEquations
from tdformer.logs.columns import Floats
from tdformer.logs.states import StateSchema

# At γ = 1 a loop anywhere would make the equations singular. This way it only has a huge value.
_BELOW_ONE, _ENDLESS = 1 - 1e-12, 1e7


class TableModel:
    """All that does not depend on the policy. A *pair* is a state with an action taken in it."""

    def __init__(
        self,
        context: Context,
        taken: Tensor,
        actions: DiscreteActions,
        schema: StateSchema,
        horizon: int | None,
    ) -> None:
        self.logged = TableFit(context, schema, horizon)
        self.context, self.actions, self.horizon = self.logged.context, actions, horizon
        self.history_gain = (
            0.0 if horizon else history_gain(self.context, self.logged.held_out, True)
        )
        self.points, self.point_of_token = self.logged.critic.table.rows, self.context.states[:, 0]
        self.size, width = len(self.points) + 1, len(actions.labels)  # the last is the mean state
        self.source = context.is_source.numpy()
        index = self.point_of_token.numpy()
        keys, self.pair, self.counts = np.unique(
            (index * width + taken.numpy())[self.source], return_inverse=True, return_counts=True
        )
        self.state, self.action = np.divmod(keys, width)
        self.visits = np.bincount(self.state, self.counts, self.size)
        self.there, self.rewards = (
            np.roll(index, -1)[self.source],
            context.rewards.numpy()[self.source],
        )
        self.discounts = context.discounts.numpy()[self.source].clip(max=_BELOW_ONE)
        self.mean_rewards = np.bincount(self.pair, self.rewards) / self.counts
        shares = self.discounts / self.counts[self.pair]
        self.moves = csr_array((shares, (self.pair, self.there)), (len(keys), self.size))

        never_left, mean = np.flatnonzero(self.visits[:-1] == 0), np.full(self.size, self.size - 1)
        cells = (np.r_[never_left, mean], np.r_[mean[never_left], np.arange(self.size)])
        borrowed = np.r_[np.ones(len(never_left)), self.visits / self.visits.sum()]
        self.own = eye_array(self.size, format="csr") - csr_array(
            (borrowed, cells), (self.size,) * 2
        )

    def spread(self, by_row: Choice, token: Tensor) -> Choice:
        """From the rows of the log to its distinct states, as a mean."""
        point = self.point_of_token[token]
        sums = by_row.mean.new_zeros(len(self.points), by_row.mean.shape[1]).index_add_(
            0, point, by_row.mean
        )
        return Choice(sums / torch.bincount(point, minlength=len(sums)).clamp(min=1)[:, None])

    def unsupported_share(self, tails: Anchors) -> float:
        """A policy's own coverage counts the states that the log never leaves."""
        return 0.0

    def unfamiliar_share(self, states: Tensor) -> float:
        return self.logged.unfamiliar_share(states)


class TableSolution:
    def __init__(self, model: TableModel, choice: Choice) -> None:
        self._model, chances = model, choice.mean.numpy()[model.state, model.action]
        seen = np.bincount(model.state, chances, model.size)
        self._missing = np.where(model.visits > 0, 1 - seen, 0).clip(min=0).round(12)
        chances = chances + self._missing[model.state] * model.counts / model.visits[model.state]
        cells = (model.state, np.arange(len(chances)))
        self._policy = csr_array((chances, cells), (model.size, len(chances)))
        lookahead = csr_array(self._policy @ model.moves)
        rewards = torch.from_numpy(self._policy @ model.mean_rewards)[:, None]
        system = model.own if model.horizon else model.own - lookahead
        self._equations = SparseEquations(csr_array(system), rewards, lookahead)
        self._values = solve_values(self._equations, model.horizon)
        self._later = one_step_later(self._values, model.horizon).numpy()
        self._q = model.mean_rewards[:, None] + model.moves @ self._later

    @property
    def state_values(self) -> Tensor:
        return self._values[:, -1]

    @property
    def usual_error(self) -> float:
        """The spread of the TD errors within a pair."""
        return self._errors(-1)[1]

    @cached_property
    def critic(self) -> TableQ:
        model, q = self._model, self._q[:, -1]
        usual = np.bincount(model.state, q * model.counts, model.size) / model.visits.clip(min=1)
        usual = np.where(model.visits > 0, usual, self.state_values.numpy())
        table = usual[:, None].repeat(len(model.actions.labels), axis=1)
        table[model.state, model.action] = q
        values: TableCritic = replace(model.logged.critic, values=self.state_values.clone())
        return TableQ(values, model.actions, torch.from_numpy(table))

    def read(self, states: Tensor, choice: Choice) -> Reading:
        model, start = self._model, self._model.logged.encode(states)[:, 0]
        functional = torch.zeros_like(self._values)
        functional[:, -1] = torch.bincount(start, minlength=model.size) / len(start)
        visits = solve_adjoint(self._equations, functional).numpy()
        weights = self._policy.T @ visits / model.counts[:, None]

        effects, unseen_spread = np.zeros(len(model.pair)), np.zeros(len(model.counts))
        for stage in range(visits.shape[1]):
            errors, usual = self._errors(stage)
            effects += weights[model.pair, stage] * errors
            # A rare pair may not have shown its spread: each gets one more error of the usual size.
            unseen_spread += weights[:, stage] * usual
        per_token = np.zeros(len(model.source))
        per_token[model.source] = effects
        uncovered = float(self._missing @ visits.sum(axis=1) + visits[-1].sum())
        values = self.state_values[start]
        if float(values.abs().max()) > _ENDLESS * np.abs(model.rewards).max():
            values = values * torch.nan
        return Reading(
            values,
            torch.from_numpy(per_token),
            0.0,
            float(np.linalg.norm(unseen_spread)),
            min(uncovered, 1.0),
        )

    def _errors(self, stage: int) -> tuple[Floats, float]:
        model = self._model
        errors = model.rewards + model.discounts * self._later[model.there, stage]
        errors -= self._q[model.pair, stage]
        return errors, float(np.sqrt(errors @ errors / max(len(errors) - len(model.counts), 1)))
