"""Closed forms that share one design matrix, so that each is solved from sums alone."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tdformer.logs.trajectories import FEW_RUNS
from tdformer.settings.thresholds import LEAST_ERROR
from tdformer.world.learned.closed_form import Attention, Bends, ClosedForm, Walls, constant_outputs
from tdformer.world.learned.examples import Examples
from tdformer.world.learned.exogenous import copies_action
from tdformer.world.learned.inputs import ACTION, Inputs, Lags
from tdformer.world.learned.material import Material
from tdformer.world.learned.model import LearnedModel
from tdformer.world.learned.moves import Moves, output_widths
from tdformer.world.learned.ridge import Moments

_MOST_ROWS = 30_000
_MOST_CLIPPED = 0.25  # of the steps; to leave out more would leave an odd sample
_ROWS_PER_FREE_WEIGHT = 30
_SHORT_LOG = 2000  # rows; a smooth action has few independent values in so few
_SLIGHT_PENALTY = 1e-6  # for each row
_FORBIDDING = 1e15  # a penalty that leaves a weight at 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Form:
    """A form is a choice of features.

    Attributes:
        is_bent: it reads the squares of the actions and of the learned numbers too.
        unread: flags the columns of the state that each learned number does without,
            (numbers, columns + 1). The last, for the actions, is never set.
        is_shrunk: its penalties are chosen by cross-validation. Otherwise they are the least.
    """

    lags: Lags
    is_bent: bool
    unread: Tensor
    is_shrunk: bool = True
    attention: Attention | None = None


@dataclass(frozen=True, eq=False)
class Solved:
    """A form is solved by the `weights` without each fold, (folds, features, numbers).

    `errors` are each number's held-out root-mean-square error, in units of its usual move.
    """

    form: Form
    weights: Tensor
    errors: Tensor

    @property
    def is_inexact(self) -> Tensor:
        """Flag the numbers that have errors at all, unlike a copy of the last action."""
        return self.errors > LEAST_ERROR

    @property
    def losses(self) -> Tensor:
        return self.errors.square().add(LEAST_ERROR**2).log() / 2


@dataclass(frozen=True, eq=False)
class Design:
    """A design has all the features of the `widest` inputs, for the forms with no more lags."""

    material: Material
    widest: Inputs

    def inputs(self, form: Form) -> Inputs:
        return replace(self.widest, lags=form.lags)

    def read(self, form: Form) -> Tensor:
        """Return a form's inputs at the design's rows, (N, width)."""
        return self._examples.inputs.index_select(1, self.inputs(form).places_within(self.widest))

    def solved(self, form: Form) -> Solved:
        """Attention's weights have a penalty of their own."""
        moments = self._moments.among(self._places(form))
        is_unread = form.unread[:, self._sources(form)]
        penalties = self._linear_penalties(moments) if form.is_shrunk else moments.least_penalties()
        penalties = penalties.masked_fill(is_unread, _FORBIDDING)
        if form.attention:
            read = self.read(form)
            features = [read, self._bends(form)(read), form.attention(read)]
            moments = self._moments_of(torch.cat(features, dim=1))
            penalties = moments.best_penalties(fixed=penalties)
        weights = moments.without_each_fold(penalties)
        squares = moments.held_out_squares(weights).sum(dim=0).clamp(min=0)
        return Solved(form, weights, errors=(squares / moments.gram[:, -1, -1].sum()).sqrt())

    def pruned(self, form: Form) -> Form:
        """Find the columns that each number does without. It always reads itself and the actions.

        This matters in a closed loop. If a setpoint is read, it hides the actions that it caused,
        and their effect must be learned from the dither alone.
        """
        moments, sources = self._moments.among(self._places(form)), self._sources(form)
        numbers, unread = self.material.columns.learned.columns.tolist(), form.unread.clone()
        for target, penalties in enumerate(moments.best_penalties()):
            others = [x for x in sources.unique().tolist() if x not in (ACTION, numbers[target])]
            groups = [(sources == source).nonzero()[:, 0] for source in others]
            for group in moments.needless(penalties, target, groups):
                unread[target, others[group]] = True
        return replace(form, unread=unread)

    def model(self, solved: Solved) -> LearnedModel:
        """Return a model that has only those moves."""
        form, columns = solved.form, self.material.columns
        predictor = ClosedForm(
            weights=solved.weights,
            bends=self._bends(form),
            attention=form.attention,
            constants=constant_outputs(solved.errors, sum(output_widths(columns))),
            walls=Walls.of(columns, self.widest.scaler),
        )
        # A linear model keeps exact ties by itself, and near ones may be the logged controller's.
        columns = replace(columns, constraints=columns.constraints.without_ties())
        return self.material.bare_model(self.inputs(form), Moves(columns, predictor))

    def _linear_penalties(self, moments: Moments) -> Tensor:
        """Hardly shrink the weights, where there are rows enough.

        Shrinking costs little in forecasts of the log, but it falls on what a closed loop seldom
        excites. That is where other controllers go, and members would not show the bias.
        """
        penalties = moments.best_penalties()
        if len(self._rows) < max(_ROWS_PER_FREE_WEIGHT * penalties.shape[1], _SHORT_LOG):
            return penalties
        return penalties.clamp(max=_SLIGHT_PENALTY * float(moments.gram[:, -1, -1].sum()))

    def _bends(self, form: Form) -> Bends:
        places = self._bent(self.inputs(form), form.is_bent)
        among_widest = self._places(form)[self.inputs(form).width :] - self.widest.width
        widest = self._widest_bends
        return Bends(places, widest.low[among_widest], widest.high[among_widest])

    def _bent(self, inputs: Inputs, is_bent: bool) -> Tensor:
        """Return the places of the inputs whose squares are read: actions, and present numbers."""
        places = torch.arange(inputs.width if is_bent else 0)
        sources = inputs.sources[places]
        last_action = inputs.recent_width + inputs.lags.actions * inputs.actions.width
        is_action = (sources == ACTION) & (places < last_action)
        is_number = torch.isin(sources, self.material.columns.learned.columns)
        return places[is_action | (is_number & (places < inputs.present_width))]

    def _sources(self, form: Form) -> Tensor:
        """Return the source of each input and bend."""
        inputs = self.inputs(form)
        return torch.cat([inputs.sources, inputs.sources[self._bent(inputs, form.is_bent)]])

    def _places(self, form: Form) -> Tensor:
        """Return where a form's inputs and bends stand among the design's features."""
        inputs = self.inputs(form)
        places = inputs.places_within(self.widest)
        bent = places[self._bent(inputs, form.is_bent)]
        of_bends = self.widest.width + torch.searchsorted(self._widest_bends.places, bent)
        return torch.cat([places, of_bends])

    @cached_property
    def _widest_bends(self) -> Bends:
        return Bends.of(self._examples.inputs, self._bent(self.widest, is_bent=True))

    @cached_property
    def _rows(self) -> Tensor:
        """Return the steps to fit to.

        An episode's first ones count too, as they do in rollouts. But a few long runs began at no
        special moment, so their first steps have a past that the log does not show.
        """
        steps, rows, lags = self.material.steps, self.material.going_on, self.widest.lags
        if (steps.steps_before == 0).sum() < FEW_RUNS:
            has_past = steps.steps_before[rows] >= max(lags.states, lags.actions)
            rows = rows[has_past] if has_past.double().mean() > 0.5 else rows
        rows = rows[:: len(rows) // _MOST_ROWS + 1]
        is_clipped = self._is_clipped(rows)
        return rows[~is_clipped] if is_clipped.double().mean() <= _MOST_CLIPPED else rows

    def _is_clipped(self, rows: Tensor) -> Tensor:
        """Flag the steps that end at a wall, which hides how far they would have gone."""
        material, constraints = self.material, self.material.columns.constraints
        after = material.observations_at(rows)[1][:, material.columns.learned.columns]
        is_at_wall = (after <= constraints.low_wall) | (after >= constraints.high_wall)
        # A copy of a saturated action has walls too, but they hide nothing.
        actions = material.spaces.actions.standardised(material.steps.actions[rows])
        return (is_at_wall & ~copies_action(after, actions)).any(dim=1)

    @cached_property
    def _examples(self) -> Examples:
        return self.material.examples(self.widest, self._rows)

    @cached_property
    def _moments(self) -> Moments:
        inputs = self._examples.inputs
        return self._moments_of(torch.cat([inputs, self._widest_bends(inputs)], dim=1))

    def _moments_of(self, features: Tensor) -> Moments:
        material, examples = self.material, self._examples
        targets = material.columns.learned.standardised(*material.observations_at(self._rows))
        return Moments.of(features, targets, examples.fold, material.spaces.folds, examples.weights)
