"""The search for a closed form: the columns that it reads, its lags, and any attention."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tdformer.world.learned.closed_form import Attention
from tdformer.world.learned.designs import Design, Form, Solved
from tdformer.world.learned.inputs import SLOW_SCALES, Inputs, Lags
from tdformer.world.learned.material import Material
from tdformer.world.learned.model import LearnedModel

MOST_INPUTS = 320
_WINDOWS = (0, 1, 2, 4, 8, 16, 32)  # of lags
_MOST_PRUNED = 32  # columns of a state
# These are shares of the held-out error.
_CHARGE = 0.0001  # for each lag
_LEAST_LAG_GAIN = 0.01  # for any lags at all
_LEAST_BEND_GAIN = 0.001
_LEAST_ATTENTION_GAIN = 0.02
_SAME_FIT = 1e-4  # one that is no further from another is not worth a forecast
_SLIGHT_LOSS = 0.05  # in one step, which forecasts may outweigh
_LEAST_FORECAST_GAIN = 0.01
_FORECAST_CAUTION = 0.1
_ONE_STEP_WEIGHT = 2
_KEYS = 120
_REACHES = (1.0, 3.0)


@dataclass(frozen=True, eq=False)
class Search:
    """A search fits closed forms to some `material`.

    Attributes:
        inputs: all but the lags.
        lags: those to use, or None if they are to be found.
    """

    material: Material
    inputs: Inputs
    lags: Lags | None
    rng: np.random.Generator

    def best(self) -> LearnedModel:
        """Return the best closed form, as a model that has only its moves."""
        design, form = self._pruned()
        if self.lags is None:
            form = self._with_best_lags(design, form)
        linear = design.solved(form)
        if form.is_bent:
            straight = design.solved(replace(form, is_bent=False))
            if self._loss(straight.losses) < self._loss(linear.losses) + _LEAST_BEND_GAIN:
                linear = straight
        linear = self._with_slight_effects(design, linear)
        if self.material.is_large:  # networks have rows enough to take any bend better
            return design.model(linear)
        return self._with_any_attention(design, linear)

    def errors_by_lags(self) -> dict[Lags, Tensor]:
        """Return each number's held-out error under each window, with and without its actions."""
        design, form = self._pruned()
        windows = [x for x in _WINDOWS if x <= form.lags.states]
        choices = [Lags(states=x, actions=actions) for x in windows for actions in (0, x)]
        return {lags: design.solved(replace(form, lags=lags)).errors for lags in choices}

    def _pruned(self) -> tuple[Design, Form]:
        """Return a design with lags of just the columns that are read, and its widest form."""
        # A column that is exact holds only what the lags of others do.
        lagged = torch.cat([self._inexact_columns, self.material.columns.exogenous])
        design = self._design(lagged)
        is_bent = self.inputs.actions.labels is None
        form = replace(self._plain_form, lags=design.widest.lags, is_bent=is_bent)
        if len(self.material.spaces.schema.names) > _MOST_PRUNED:
            return design, form
        form = design.pruned(form)
        is_read = ~form.unread[self._is_inexact].all(dim=0)[lagged]
        if not is_read.all():
            design = self._design(lagged[is_read])
        return design, replace(form, lags=design.widest.lags)

    def _with_best_lags(self, design: Design, form: Form) -> Form:
        """Choose by one step's held-out error.

        Under feedback, the logged actions give away the disturbances to come. Forecasts along them
        then favour too few lags. For the same reason there are never fewer lags of the states than
        of the actions, which would stand in for them.
        """

        def charged(lags: Lags) -> float:
            loss = self._loss(design.solved(replace(form, lags=lags)).losses)
            count = lags.states + lags.actions + lags.slow
            return loss + _CHARGE * count + _LEAST_LAG_GAIN * bool(lags)

        most = form.lags
        windows = [Lags(x, x, most.slow) for x in _WINDOWS if x <= most.states]
        lags = min(windows, key=charged)
        return replace(form, lags=min([Lags(), replace(lags, slow=0), lags], key=charged))

    def _with_slight_effects(self, design: Design, linear: Solved) -> Solved:
        """Put back what one step's error was too coarse to ask for, if forecasts gain by it.

        A slow mode, a weak coupling or a level's pull on itself is lost in the noise of one step,
        but adds up over many. Exogenous columns that were pruned stay so, and no lag is dropped.
        """
        form = linear.form
        unread = form.unread.index_fill(1, self._inexact_columns, False)
        fuller = [replace(form, unread=unread, is_shrunk=False)]
        slow = design.widest.lags.slow
        if self.lags is None and form.lags and form.lags.slow < slow:
            fuller.append(replace(form, lags=replace(form.lags, slow=slow)))

        charges = {linear: 0.0}
        for solved in map(design.solved, fuller):
            lost = self._loss(solved.losses - linear.losses)
            if abs(lost) > _SAME_FIT and lost < _SLIGHT_LOSS:
                charges[solved] = _LEAST_FORECAST_GAIN + max(lost, 0)

        def charged(solved: Solved) -> float:
            return self._loss(self.material.forecast_losses(design.model(solved))) + charges[solved]

        return min(charges, key=charged) if len(charges) > 1 else linear

    def _with_any_attention(self, design: Design, linear: Solved) -> LearnedModel:
        """Attention must gain both in one step's error and in forecasts of many steps.

        Lags may only have stood in for a bend that attention can take. They are then dropped, if
        forecasts gain by far more than one step loses.
        """
        plain = design.model(linear)
        attending = self._attending(design, linear)
        if self._loss(linear.losses - attending.losses) < _LEAST_ATTENTION_GAIN:
            return plain
        charges = {plain: 0.0, design.model(attending): 0.0}
        if self.lags is None and linear.form.lags:
            present = self._attending(design, design.solved(replace(linear.form, lags=Lags())))
            lost = max(self._loss(present.losses - linear.losses), 0)
            charges[design.model(present)] = _FORECAST_CAUTION + _ONE_STEP_WEIGHT * lost
        return min(charges, key=lambda x: self._loss(self.material.forecast_losses(x)) + charges[x])

    def _attending(self, design: Design, linear: Solved) -> Solved:
        """Return a linear form with the head of attention that suits it best."""
        read = design.read(linear.form)
        heads = [
            Attention.over(read, places, _KEYS, reach, self.rng)
            for places in self._attended(design.inputs(linear.form), linear)
            for reach in _REACHES
        ]
        solved = [design.solved(replace(linear.form, attention=head)) for head in heads]
        return min(solved, key=lambda x: self._loss(x.losses))

    def _attended(self, inputs: Inputs, linear: Solved) -> list[Tensor]:
        """Return the choices of the inputs that attention reads, each as their places.

        It reads the present, with or without the columns that no linear part needs, and the
        earlier action that has the largest weights, which is the one after the dead time.
        """
        present, width = torch.arange(inputs.present_width), inputs.actions.width
        delayed = present[:0]
        if lags := inputs.lags.actions:
            weights = linear.weights.mean(dim=0)[inputs.recent_width :][: lags * width]
            lag = int(weights[:, self._is_inexact].square().reshape(lags, -1).sum(dim=1).argmax())
            delayed = inputs.recent_width + lag * width + torch.arange(width)
        is_needless = linear.form.unread[self._is_inexact].all(dim=0)[inputs.sources[present]]
        choices = [present, present[~is_needless]] if is_needless.any() else [present]
        return [torch.cat([places, delayed]) for places in choices if len(places)]

    def _design(self, lagged: Tensor) -> Design:
        """Return the design with the most lags of those columns that the log has room for."""
        inputs = self.inputs.with_changes_of(self.material.steps, lagged)
        if self.lags is not None:
            return Design(self.material, replace(inputs, lags=self.lags))
        room = min(MOST_INPUTS, len(self.material.going_on) // 10) - inputs.width
        longest = self.material.typical_run // 4
        lag_width = replace(inputs, lags=Lags(1, 1)).width - inputs.width
        has_slow = SLOW_SCALES[-1] <= longest and len(SLOW_SCALES) * lag_width <= room / 2
        slow = len(SLOW_SCALES) if has_slow else 0
        windows = [x for x in _WINDOWS if x <= longest and (x + slow) * lag_width <= room]
        window = max(windows, default=0)
        return Design(self.material, replace(inputs, lags=Lags(window, window, slow)))

    def _loss(self, by_number: Tensor) -> float:
        return float(by_number.sum()) / max(int(self._is_inexact.sum()), 1)

    @cached_property
    def _plain_form(self) -> Form:
        shape = len(self.material.columns.learned), len(self.material.spaces.schema.names) + 1
        return Form(lags=Lags(), is_bent=False, unread=torch.zeros(shape, dtype=torch.bool))

    @property
    def _inexact_columns(self) -> Tensor:
        return self.material.columns.learned.columns[self._is_inexact]

    @cached_property
    def _is_inexact(self) -> Tensor:
        """Flag the learned numbers that the present alone does not tell exactly."""
        return Design(self.material, self.inputs).solved(self._plain_form).is_inexact
