"""A log made ready for any number of other policies."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor

from tdformer._messages import InputError, option
from tdformer._policies import UserPolicy
from tdformer.evaluation.anchors import episode_starts, episode_tails
from tdformer.evaluation.answer import Answer, Starts
from tdformer.evaluation.bounds import rounding_noise, value_bounds
from tdformer.evaluation.census import Census
from tdformer.evaluation.context import lay_out
from tdformer.evaluation.interval import Margin, dominant_units, t_half_width
from tdformer.evaluation.offpolicy.actions import Choice, DiscreteActions, actions_of
from tdformer.evaluation.offpolicy.asking import ask, column_names, column_values
from tdformer.evaluation.offpolicy.kernel import KernelModel
from tdformer.evaluation.offpolicy.kernel_solution import KernelSolution
from tdformer.evaluation.offpolicy.table import TableModel, TableSolution
from tdformer.evaluation.result import ValueFunction
from tdformer.evaluation.settings import Settings
from tdformer.evaluation.tabular import is_discrete
from tdformer.evaluation.verdict import Evidence, judge
from tdformer.logs.trajectories import Trajectories

_SUSPECT, _SURE = 0.95, 0.99


@dataclass(frozen=True)
class Solved:
    """`policy` is None where it is known only at the log's own states."""

    policy: UserPolicy | None
    choice: Choice
    solution: TableSolution | KernelSolution


def check_policy(log: Trajectories, policy: Any) -> None:
    """Before the work, so that a fault shows at once."""
    actions = actions_of(log, rng := np.random.default_rng(0))
    if names := column_names(policy):
        actions.choice(column_values(log, names), len(log))
    else:
        few = log._schema.as_logged(log.observations[:: len(log) // 7 + 1])
        actions.choice(UserPolicy(policy)(few, rng), len(few))


class OffPolicy:
    def __init__(self, log: Trajectories, settings: Settings) -> None:
        self._log, self._settings, schema = log, settings, log._schema
        gamma, horizon, rng = settings.gamma, settings.stages, np.random.default_rng(settings.seed)
        self._raw, self._layout = raw, layout = lay_out(log, gamma, rng, settings.device)
        census = Census.of(log, settings)
        self.actions, self._bounds = actions_of(log, rng), value_bounds(census, gamma, horizon)
        self._noise = rounding_noise(census, gamma, horizon)
        assert log.actions is not None
        logged = self.actions.read(log.actions, len(log))
        taken = logged.new_zeros(len(raw), *logged.shape[1:]).index_copy_(0, layout.token, logged)
        self.model: TableModel | KernelModel = (
            TableModel(raw, taken, self.actions, schema, horizon)
            if isinstance(self.actions, DiscreteActions) and is_discrete(raw, schema)
            else KernelModel(raw, taken, self.actions, schema, horizon, self._bounds, rng)
        )
        self._first = episode_starts(log, raw, layout, horizon)
        tails = episode_tails(log, self.model.context, layout, gamma, horizon)
        self._tail_share = float(tails.weight.mean())
        self._unsupported = self.model.unsupported_share(tails)

    def solve(self, policy: Any) -> Solved:
        if names := column_names(policy):
            return self.solve_rows(column_values(self._log, names))
        asked = UserPolicy(policy)
        return self.solve_choice(self._ask(asked, self.model.points), asked)

    def solve_rows(self, outputs: NDArray[Any]) -> Solved:
        """For a policy that is given as its output at each row of the log."""
        choice = self.model.spread(self.actions.choice(outputs, len(outputs)), self._layout.token)
        return self.solve_choice(choice)

    def solve_choice(self, choice: Choice, policy: UserPolicy | None = None) -> Solved:
        if isinstance(self.model, TableModel):
            return Solved(policy, choice, TableSolution(self.model, choice))
        return Solved(policy, choice, KernelSolution(self.model, choice))

    def at_points(self, by_row: Tensor) -> Tensor:
        return self.model.spread(Choice(by_row), self._layout.token).mean

    def answer(self, solved: Solved, starts: Starts) -> Answer:
        log, settings, units = self._log, self._settings, self._layout.unit
        first = self._first.among(starts.episodes)
        assert first.token is not None
        if starts.states is None:
            choice = solved.choice.at(self.model.point_of_token[first.token])
            reading = solved.solution.read(first.states, choice)
        elif solved.policy is None:
            raise InputError(
                f"Columns do not say what the policy does at {option('start_states')}. Give the "
                "policy as a function."
            )
        else:
            reading = solved.solution.read(starts.states, self._ask(solved.policy, starts.states))

        values, noise = reading.values, self._noise
        errors = torch.bincount(units, reading.per_token)
        if starts.states is None:
            errors.index_add_(0, units[first.token], (values - values.mean()) / len(values))
        other = float(ndtri((1 + settings.confidence) / 2)) * reading.other_error
        half_width = math.hypot(
            t_half_width(errors, settings.confidence), other, reading.correction
        )
        suspected, delayed = self._delayed_effect(reading.lagged, half_width)
        margin = Margin(
            float(values.mean()) + reading.correction,
            math.hypot(half_width, suspected),
            errors,
            dominant_units=dominant_units(errors, noise),
        )
        evidence = Evidence(
            value=margin.centre,
            margin=margin,
            state_values=solved.solution.state_values,
            bounds=self._bounds,
            noise=noise,
            held_out_r2=None,
            tail_share=self._tail_share,
            unsupported_share=self._unsupported,
            unfamiliar_share=0.0
            if starts.states is None
            else self.model.unfamiliar_share(starts.states),
            history_gain=self.model.history_gain,
            uncovered_share=reading.uncovered,
            delayed_effects=delayed,
        )
        function = ValueFunction(log._schema, solved.solution.critic, self._bounds)
        verdict = judge(Census.of(log, settings, starts.episodes), evidence)
        return Answer(verdict, function, margin, coverage=1 - reading.uncovered)

    def _delayed_effect(self, lagged: Tensor | None, half_width: float) -> tuple[float, bool]:
        """Its size if it is beyond chance, and whether it is sure and large enough to warn of."""
        if lagged is None:
            return 0.0, False
        by_unit = torch.bincount(self._layout.unit, lagged)
        size = abs(float(by_unit.sum()))
        sure = size > max(t_half_width(by_unit, _SURE), half_width / 2)
        return size * (size > t_half_width(by_unit, _SUSPECT)), sure

    def _ask(self, policy: UserPolicy, states: Tensor) -> Choice:
        # The same draws for every policy, which makes their differences less noisy.
        rng = np.random.default_rng([self._settings.seed, 1])
        return ask(policy, states, self._log._schema, self.actions, rng)
