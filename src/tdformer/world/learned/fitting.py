"""From logged steps to a learned model: the closed form and the networks compete for its moves."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from tdformer.networks.training import Trainer
from tdformer.support.parallel import both, on_one_thread
from tdformer.support.progress import working
from tdformer.world.learned.amounts import Payments
from tdformer.world.learned.endings import Endings
from tdformer.world.learned.examples import Effort, Teacher
from tdformer.world.learned.inputs import Inputs, Lags, with_move
from tdformer.world.learned.material import Material
from tdformer.world.learned.model import LearnedModel
from tdformer.world.learned.moves import Noise, Outputs, noise_rows
from tdformer.world.learned.neural import NeuralMoves
from tdformer.world.learned.residuals import Residuals
from tdformer.world.learned.scales import with_scales
from tdformer.world.learned.searching import MOST_INPUTS, Search

_LEAST_PROMISE = 0.05  # of the closed form's loss, for networks to be trained at all
_MOST_WORSE = 0.1  # the share by which the forecasts of networks that win may be worse
_TRIAL = Effort(moves=(400, 400), others=400)
_LEAST_LAG_SHARE = 0.25  # of a trial's errors, that lags must explain for networks to read them
_NETWORK_LAGS = 8  # of the states, at most; networks overfit more
_SEARCH_STREAM, _NOISE_STREAM = 23, 9


@dataclass(frozen=True, eq=False)
class Entrants:
    """Entrants compete for the moves: a `closed` form, networks that read some inputs, or both."""

    closed: LearnedModel | None
    network_inputs: Inputs | None

    @property
    def favourite(self) -> Inputs:
        """Return what the likely winner reads. Networks enter only if they promise to win."""
        if self.network_inputs:
            return self.network_inputs
        assert self.closed
        return self.closed.inputs


@dataclass(frozen=True, eq=False)
class Fitting:
    """A fitting has two stages: it finds the `entrants`, and then trains the `model`.

    Both are the same however many threads there are.
    """

    material: Material
    trainer: Trainer
    effort: Effort

    @cached_property
    def entrants(self) -> Entrants:
        with on_one_thread():
            if inputs := self._inputs_of_earlier_networks():
                return Entrants(closed=None, network_inputs=inputs)
            return self._entrants(self.material.inputs)

    def model(self) -> LearnedModel:
        with on_one_thread():
            first = self._winner(self.entrants)
            if self._inputs_of_earlier_networks() or not self._needs_last_action(first):
                return first
            if first.is_closed_form:
                return self._winner(self._entrants(replace(self.material.inputs, recalls=True)))
            recalling = replace(first.inputs, recalls=True)
            return self._winner(Entrants(closed=None, network_inputs=recalling))

    def _needs_last_action(self, model: LearnedModel) -> bool:
        if self.material.spaces.lags is not None or model.inputs.recalls:
            return False
        if self.material.is_large and not model.is_closed_form:  # its trial has settled that
            return False
        return Residuals.of(model, self.material, self.trainer).go_with_last_action()

    def _entrants(self, inputs: Inputs) -> Entrants:
        material = self.material
        if not material.suits_closed_form(MOST_INPUTS):
            return Entrants(closed=None, network_inputs=self._network_inputs(inputs, None))
        with working("Fitting the dynamics in closed form", self.trainer.progress):
            search = Search(
                material, inputs, material.spaces.lags, self.trainer.rng(_SEARCH_STREAM)
            )
            closed = with_scales(search.best(), material)
        promise = NeuralMoves(material).promise(closed, replace(self.trainer, earlier={}))
        if promise < _LEAST_PROMISE:
            return Entrants(closed, network_inputs=None)
        return Entrants(closed, self._network_inputs(inputs, closed))

    def _winner(self, entrants: Entrants) -> LearnedModel:
        """Fit a whole model. Meanwhile the amounts are learned, for the likely winner."""
        favourite = entrants.favourite
        members = self.material.members if entrants.network_inputs else self.material.spaces.folds
        moves, ongoing = both(
            partial(self._best_moves, entrants),
            partial(self._ongoing_payments, favourite, self._teacher(members)),
            self.trainer.device,
        )
        fits_the_winner = (moves.inputs.recalls, moves.members) == (favourite.recalls, members)
        return self._completed(moves, ongoing if fits_the_winner else None)

    def _best_moves(self, entrants: Entrants) -> LearnedModel:
        material, closed = self.material, entrants.closed
        if entrants.network_inputs is None:
            assert closed
            return closed
        teacher = self._teacher(material.members)
        networks = NeuralMoves(material).trained(entrants.network_inputs, teacher)
        if closed is None:
            return networks
        return networks if self._beats(networks, closed) else closed

    def _beats(self, networks: LearnedModel, closed: LearnedModel) -> bool:
        """Values rest on predictions, so a better account of the noise cannot make up for those.

        Worse forecasts alone do not count against networks. Where motion is chaotic, a model that
        soon falls back on the mean forecasts best, and says little of a policy.
        """
        material, folds = self.material, networks.members
        if material.usual_error(networks) > material.usual_error(closed):
            own, rival = (material.forecast_losses(x, folds).mean() for x in (networks, closed))
            if own - rival > _MOST_WORSE:
                return False
        return material.loss(networks, folds) < material.loss(closed, folds)

    def _network_inputs(self, inputs: Inputs, closed: LearnedModel | None) -> Inputs:
        """Return what the networks are to read.

        A linear model gains from lags wherever the dynamics bend. So networks take its lags only if
        those also explain what briefly trained networks miss.
        """
        material, told = self.material, self.material.spaces.lags
        if told is not None:
            return replace(inputs, lags=told).with_changes_of(material.steps, torch.arange(0))
        lags = closed.inputs.lags if closed else Lags()
        if not (lags or material.is_large):
            return inputs
        teacher = Teacher(replace(self.trainer, earlier={}), material.members, _TRIAL)
        trial = self._with_noise(NeuralMoves(material).trained(inputs, teacher))
        if closed and lags:
            lagged = replace(
                closed.inputs, lags=replace(lags, states=min(lags.states, _NETWORK_LAGS))
            )
            share = Residuals.of(trial, material, self.trainer).share_explained_by(lagged)
            if share > _LEAST_LAG_SHARE:
                return lagged
        if not material.is_large:
            return inputs
        residuals = Residuals.of(self._completed(trial, teacher=teacher), material, self.trainer)
        return replace(inputs, recalls=inputs.recalls or residuals.go_with_last_action())

    def _inputs_of_earlier_networks(self) -> Inputs | None:
        """Return what earlier networks read, if training is to go on from them."""
        earlier = self.trainer.earlier.get("dynamics")
        if not earlier:
            return None
        plain = self.material.inputs
        choices = [plain, replace(plain, recalls=True)]
        return next((inputs for inputs in choices if inputs.width == earlier.inputs), None)

    def _completed(
        self, model: LearnedModel, ongoing: Payments | None = None, teacher: Teacher | None = None
    ) -> LearnedModel:
        """Add the noise, the endings and the amounts to a model that has only its moves."""
        teacher = teacher or self._teacher(model.members)
        with_endings = partial(self._with_endings, self._with_noise(model), teacher)
        if ongoing:
            model = with_endings()
        else:
            paying = partial(self._ongoing_payments, model.inputs, teacher)
            model, ongoing = both(with_endings, paying, teacher.device)
        formulas, terms = self.material.spaces.formulas, self.material.terms
        return replace(model, ongoing=ongoing, formulas=formulas, terms=terms, script=None)

    def _with_noise(self, model: LearnedModel) -> LearnedModel:
        material, weights = self.material, self.material.steps.weights
        rng, rows = self.trainer.rng(_NOISE_STREAM), self.material.going_on
        rows = rows[noise_rows(len(rows), None if weights is None else weights[rows], rng)]
        outputs = model.moves.predictor(model.inputs.of_steps(material.steps, rows)).cpu()
        noise = Noise.fit(material.columns, outputs, *material.observations_at(rows), rng)
        return replace(model, moves=replace(model.moves, noise=noise))

    def _ongoing_payments(self, inputs: Inputs, teacher: Teacher) -> Payments:
        material, steps, rows = self.material, self.material.steps, self.material.going_on
        examples = material.examples(replace(inputs, lags=Lags()), rows)
        move = material.columns.move(*material.observations_at(rows))
        examples = examples.with_inputs(with_move(examples.inputs, move))
        amounts = material.learned_amounts[rows] * ~steps.terminated[rows, None]
        return Payments.fit("", examples, amounts, teacher)

    def _with_endings(self, model: LearnedModel, teacher: Teacher) -> LearnedModel:
        material, terminated = self.material, self.material.steps.terminated
        rows = torch.arange(len(terminated) if terminated.any() else 0)
        examples = material.examples(model.inputs, rows)
        endings = Endings()
        if len(rows):
            mean_outputs = model.moves.predictor(examples.inputs).mean(dim=0).cpu()
            outputs = Outputs.split(mean_outputs, material.columns)
            recent = examples.inputs[:, : model.inputs.recent_width]
            examples = examples.with_inputs(with_move(recent, outputs.location))
            expected = model.expected_states(outputs, material.steps.states)
            endings = Endings.fit(examples, expected, terminated, teacher)
        last = terminated.nonzero()[:, 0]
        final = Payments.fit("last ", examples[last], material.learned_amounts[last], teacher)
        return replace(model, endings=endings, final=final)

    def _teacher(self, members: int) -> Teacher:
        return Teacher(self.trainer, members, self.effort)
