"""The logged steps, prepared once for every kind of model that is tried on them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.logs.columns.states import StateSchema
from tdformer.logs.formulas.formula import Formula
from tdformer.settings.thresholds import LEAST_ERROR
from tdformer.support.devices import CPU
from tdformer.transitions.actions import ActionSpace
from tdformer.transitions.scaling import Scaler
from tdformer.world.base import Starts
from tdformer.world.learned.columns import Columns, idle_columns
from tdformer.world.learned.examples import Examples
from tdformer.world.learned.exogenous import exogenous_columns
from tdformer.world.learned.inputs import Inputs, Lags
from tdformer.world.learned.model import LearnedModel
from tdformer.world.learned.moves import MoveLoss, Moves
from tdformer.world.learned.recovering import recovered
from tdformer.world.learned.script import Script
from tdformer.world.learned.terms import Terms, readings_of
from tdformer.world.rollouts import forecast
from tdformer.world.steps import Steps

WIDE_FROM = 300_000  # predicted cells, which pay for hidden layers of twice the width
LARGE_FROM = 20_000  # steps
_MEMBERS_IF_LARGE = 2  # in the same time, five are less accurate
_LEAST_ROWS_PER_INPUT = 10
_SCORED_ROWS = 5000
_FORECAST_STEPS = 64  # a model that is slightly unstable shows it only late
_FORECASTS = 300
_SHORT_RUN = 50  # steps; in longer runs, the first is too rare to matter


@dataclass(frozen=True, eq=False, kw_only=True)
class Spaces:
    """Spaces say what a log's states and actions are.

    Attributes:
        has_ids: an observation is one small whole number, and so may be a name.
        folds: how many there are.
        exogenous: the places of those columns of an observation. None if they are to be found.
        lags: those that the moves read. None if they are to be found.
        formulas: for each amount, its formula, or None if it is to be learned.
    """

    schema: StateSchema
    scaler: Scaler
    actions: ActionSpace
    has_ids: bool
    folds: int
    exogenous: tuple[int, ...] | None = None
    lags: Lags | None = None
    formulas: tuple[Formula | None, ...] = ()


@dataclass(frozen=True, eq=False)
class Material:
    """Material is some logged `steps`, with what all kinds of model need to know of them."""

    steps: Steps
    spaces: Spaces

    @cached_property
    def is_large(self) -> bool:
        """A small log is short of rows, and a large one of time."""
        rows = len(self.steps)
        has_every_fold = len(self.steps.fold.unique()) == self.spaces.folds
        cells = rows * int((~self._is_idle).sum())
        return rows > LARGE_FROM and cells >= WIDE_FROM and has_every_fold

    @property
    def members(self) -> int:
        """Return how many members an ensemble of networks gets. If large, fewer get more steps."""
        return _MEMBERS_IF_LARGE if self.is_large else self.spaces.folds

    def suits_closed_form(self, most_inputs: int) -> bool:
        """Tell whether there are numbers to predict, and enough steps for each input's weight.

        Where episodes terminate, values hang on rare states near an end. Only networks show by
        their disagreement that the log does not cover those.
        """
        if self.steps.terminated.any():
            return False
        width = self.inputs.width
        has_rows = len(self.going_on) >= _LEAST_ROWS_PER_INPUT * (width + 1)
        has_folds = len(self.steps.fold[self.going_on].unique()) > 1
        return len(self.columns.learned) > 0 and width <= most_inputs and has_rows and has_folds

    @cached_property
    def learned_amounts(self) -> Tensor:
        """Return each step's amounts, with 0 for any that a formula or terms give."""
        amounts = self.steps.amounts.clone()
        amounts[:, [k for k, formula in enumerate(self.spaces.formulas) if formula]] = 0
        amounts[:, [k for k, terms in enumerate(self.terms) if terms]] = 0
        return amounts

    @cached_property
    def terms(self) -> tuple[Terms | None, ...]:
        """Return the terms of each amount that has no formula, where they can be recovered.

        Steps that terminate pay by another rule, so a log that has any is left to the networks.
        """
        steps, formulas = self.steps, self.spaces.formulas
        if steps.terminated.any() or self.spaces.has_ids:
            return ()
        recalling = Inputs(self.spaces.scaler, self.spaces.actions, recalls=True)
        past = recalling.pasts_at(Starts.logged(steps, torch.arange(len(steps))))
        width = self.spaces.schema.width
        now, after = steps.states[:, :width], steps.next_states[:, :width]
        changes = recalling.action_changes(steps.actions, past)
        # A run's first step has no action before it.
        rows = steps.follows if self.typical_run > _SHORT_RUN else slice(None)

        # The next observation is much like this one, and would lead the first search astray.
        present = readings_of(now, steps.actions, torch.zeros_like(after), changes)[rows]
        every = readings_of(now, steps.actions, after, changes)[rows]

        def found_for(amounts: Tensor) -> Terms | None:
            first = recovered(present, amounts[rows], comparable=self._logged_readings)
            return first or recovered(every, amounts[rows], comparable=self._logged_readings)

        pairs = zip_longest(formulas, steps.amounts.T)
        return tuple(None if formula else found_for(amounts) for formula, amounts in pairs)

    @property
    def _logged_readings(self) -> int:
        return 2 * self.spaces.schema.width + self.steps.actions[0].numel()

    @cached_property
    def going_on(self) -> Tensor:
        """Return the steps that moves are learned from.

        If none goes on, the next state does not matter, and all teach that it stays as it is.
        """
        terminated = self.steps.terminated
        return (~terminated | terminated.all()).nonzero()[:, 0]

    @cached_property
    def observations(self) -> tuple[Tensor, Tensor]:
        """Return the latest observations before and after every step, in warped columns."""
        width = self.spaces.schema.width
        warp = self.spaces.scaler.warp.among_first(width)
        return warp(self.steps.states[:, :width]), warp(self.steps.next_states[:, :width])

    def observations_at(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        now, after = self.observations
        return now[rows], after[rows]

    @cached_property
    def columns(self) -> Columns:
        weights = self.steps.weights
        return Columns.fit(
            *self.observations_at(self.going_on),
            weights=None if weights is None else weights[self.going_on],
            are_names=[count > 0 or self.spaces.has_ids for count in self._label_counts],
            is_idle=self._is_idle,
            is_exogenous=self._is_exogenous,
            carries=bool(self.spaces.schema.fields[0].usual),
        )

    @cached_property
    def inputs(self) -> Inputs:
        """Return the inputs that read nothing of earlier steps, unless an amount's terms do."""
        schema, scaler = self.spaces.schema, self.spaces.scaler
        is_unread = pad(self._is_idle.repeat(schema.history), (0, len(schema.clocks)))
        recalls = any(x and x.reads_any_from(self._logged_readings) for x in self.terms)
        return Inputs(scaler[~is_unread[scaler.column]], self.spaces.actions, recalls=recalls)

    def examples(self, inputs: Inputs, rows: Tensor) -> Examples:
        steps = self.steps
        weights = None if steps.weights is None else steps.weights[rows]
        return Examples(inputs.of_steps(steps, rows), steps.fold[rows], weights)

    def bare_model(self, inputs: Inputs, moves: Moves) -> LearnedModel:
        """Return a model that has only those moves, and follows these steps."""
        low, high = self._range
        return LearnedModel(
            schema=self.spaces.schema,
            inputs=inputs,
            moves=moves,
            low=low,
            high=high,
            transitions=len(self.steps),
            script=self._script,
        )

    def following_steps(self, model: LearnedModel) -> LearnedModel:
        """Return a model that takes exogenous values from these steps, within their runs."""
        return replace(model, script=self._script)

    def forecast_starts(self, ahead: int, folds: range, count: int) -> Tensor:
        """Return up to that many evenly spaced steps of those folds, with `ahead` steps to go."""
        steps = self.steps
        is_long = steps.steps_after >= ahead - 1
        is_long &= ~steps.terminated[(torch.arange(len(steps)) + ahead - 1) % len(steps)]
        rows = (is_long & (steps.fold >= folds.start) & (steps.fold < folds.stop)).nonzero()[:, 0]
        return rows[torch.linspace(0, len(rows) - 1, min(count, len(rows))).long()]

    def forecast_errors(
        self, model: LearnedModel, rows: Tensor, ahead: int, member: Tensor
    ) -> Tensor:
        """Return the errors of the learned numbers along the logged actions, (ahead, N, numbers).

        Their unit is a column's usual move.
        """
        imagined = forecast(model, self.steps, rows, ahead, member)
        learned = self.columns.learned
        real = self.observations[1][rows + torch.arange(ahead)[:, None]]
        errors = model.latest(imagined.flatten(0, 1)).view(real.shape) - real
        return errors[..., learned.columns] / learned.spread

    def usual_error(self, model: LearnedModel) -> float:
        """Return the mean of the learned numbers' median errors in one step, in usual moves."""
        rows = self.forecast_starts(1, range(model.members), _FORECASTS)
        if not (len(rows) and len(self.columns.learned)):
            return math.inf
        errors = self.forecast_errors(self.following_steps(model), rows, 1, self.steps.fold[rows])
        return float(errors[0].abs().median(dim=0).values.mean())

    def loss(self, model: LearnedModel, folds: int) -> float:
        """Return a model's held-out loss on that many folds, by which kinds of model compete.

        It adds the loss of forecasts over many steps to that of one step. Only the second shows
        whether the model knows how much noise there is, and what changes a label.
        """
        rows = self.going_on[self.steps.fold[self.going_on] < folds]
        rows = rows[:: len(rows) // _SCORED_ROWS + 1]
        every = torch.arange(len(rows))
        outputs = model.moves.predictor(model.inputs.of_steps(self.steps, rows)).cpu()
        held_out = outputs[self.steps.fold[rows], every]
        of_one_step = MoveLoss(self.columns, *self.observations_at(rows), CPU)(
            held_out[None], every[None]
        )
        of_forecasts = self.forecast_losses(model, folds).sum() / len(self.columns.learned) ** 0.5
        return float(of_one_step + of_forecasts)

    def forecast_losses(self, model: LearnedModel, folds: int | None = None) -> Tensor:
        """Return the logarithm of each number's held-out forecast error, over 1, 2, 4, … steps."""
        ahead = self._steps_ahead
        rows = self.forecast_starts(ahead, range(folds or model.members), _FORECASTS)
        if not (len(rows) and len(self.columns.learned)):
            return torch.zeros(len(self.columns.learned), dtype=torch.float64)
        errors = self.forecast_errors(model, rows, ahead, self.steps.fold[rows])
        errors = errors[2 ** torch.arange(ahead.bit_length()) - 1]
        sizes = errors.square().mean(dim=1).add(LEAST_ERROR**2).sqrt()
        return sizes.log().mean(dim=0)

    @cached_property
    def typical_run(self) -> int:
        """Return the length of the run that a typical step is in."""
        return int((self.steps.steps_before + self.steps.steps_after).median()) + 1

    @property
    def _steps_ahead(self) -> int:
        return min(max(self.typical_run // 2, 1), _FORECAST_STEPS)

    @cached_property
    def _range(self) -> tuple[Tensor, Tensor]:
        low, high = torch.cat(self.observations).aminmax(dim=0)
        return low, high

    @cached_property
    def _script(self) -> Script:
        """Return a script for forecasts, which never go past the end of a run."""
        following = torch.arange(1, len(self.steps) + 1) % len(self.steps)
        return Script(following=following, exogenous=self.observations[1][:, self._is_exogenous])

    @cached_property
    def _label_counts(self) -> list[int]:
        schema = self.spaces.schema
        return schema.category_counts[: schema.width]

    @cached_property
    def _is_idle(self) -> Tensor:
        steps = self.steps
        actions = self.spaces.actions.standardised(steps.actions)
        outcomes = torch.column_stack([steps.amounts, steps.terminated])
        is_number = torch.tensor(self._label_counts) == 0
        return is_number & idle_columns(*self.observations, actions, outcomes)

    @cached_property
    def _is_exogenous(self) -> Tensor:
        width, named = self.spaces.schema.width, self.spaces.exogenous
        if named is not None:
            return torch.isin(torch.arange(width), torch.tensor(named, dtype=torch.int64))
        return exogenous_columns(
            self.steps, width, self.spaces.actions.standardised(self.steps.actions)
        )
