"""The process that made a log, as far as the log shows it: its dynamics, and its logging policy."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tdformer.evaluation.fit.episodes import LoggedEpisodes
from tdformer.evaluation.fit.learning import FOR_MEMORY, Learning
from tdformer.evaluation.fit.propensities import CountedLogger, FittedLogger, Logger
from tdformer.evaluation.fit.reenactment import Reenactment, Stage
from tdformer.logs.columns import Floats, Integers
from tdformer.logs.streaming.piece import Piece
from tdformer.logs.streaming.pieces import Pieces
from tdformer.settings.thresholds import FEW_GROUPS, FOLDS, LEAST_EXAMPLES, LONG_EPISODE
from tdformer.support.hashing import below
from tdformer.transitions.batch import Batch
from tdformer.transitions.log import Passes
from tdformer.values.groundwork import Groundwork
from tdformer.world.base import Starts
from tdformer.world.learned.envelope import Envelope
from tdformer.world.learned.examples import Effort
from tdformer.world.learned.excitation import Excitation
from tdformer.world.learned.fitting import Fitting
from tdformer.world.learned.inputs import Lags
from tdformer.world.learned.material import Material, Spaces
from tdformer.world.learned.model import LearnedModel
from tdformer.world.learned.responses import dead_time, responding_columns
from tdformer.world.learned.script import nearest_rows
from tdformer.world.steps import Steps

_MOST_CELLS = 2**23  # of the states that the model is fitted to, which bounds their memory
_CHECKED_STEPS = 256  # in a row, so that the checked rows come from many episodes
_MOST_DRAWS = 8  # of the model's next state, against which a real one is set
_USUAL_DISAGREEMENT = 0.99  # the quantile of the members', on logged transitions
_NEARLY_EXACT = 0.1  # of a usual move; below this, an error may be the model's and no noise
_DRAWS_STREAM = 14


@dataclass(frozen=True, eq=False, kw_only=True)
class HeldOutSteps:
    """These are the steps from a sample's tokens, each by the member that has not seen it.

    There are several `draws` for a small log. Rows go through all the tokens for each in turn.

    Attributes:
        amounts, ongoing, ending: as in a model's `Step`.
        usual_disagreement: the members seldom disagree more than this on a logged transition.
    """

    next_states: Tensor
    amounts: Tensor
    ongoing: Tensor
    ending: Tensor
    draws: int
    usual_disagreement: float


@dataclass(frozen=True, eq=False, kw_only=True)
class LoggedStarts:
    """These are some of the log's starts, with their `rows` among the model's steps."""

    rows: Tensor
    episodes: Integers
    units: Integers
    weights: Floats

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True, eq=False)
class Process:
    """Its parts are made when they are first needed. None depends on a policy to be valued.

    `uncut` has the log's runs whole, where the `passes` have them cut into short episodes.
    """

    ground: Groundwork
    passes: Passes
    learning: Learning
    uncut: Pieces

    @cached_property
    def logger(self) -> Logger:
        log, settings = self.ground.log, self.ground.settings
        assert log.actions
        if log.actions.labels and self.ground.counts_pairs:
            return CountedLogger.fit(log.sample, len(log.actions.labels))
        if self._key not in self.learning.loggers:
            self.learning.loggers[self._key] = FittedLogger.fit(
                log.sample,
                self.ground.scaler,
                log.actions,
                self.learning.trainer(self._prefix, settings),
                steps=settings.tuning.short_training,
            )
        return self.learning.loggers[self._key]

    @property
    def has_model(self) -> bool:
        """Tell whether the model is at hand, with no training."""
        return self._key in self.learning.models

    @property
    def model(self) -> LearnedModel:
        if not self.has_model:
            self.learning.models[self._key] = self.fitting.model()
        return self.learning.models[self._key]

    @cached_property
    def fitting(self) -> Fitting:
        settings = self.ground.settings
        effort = Effort(moves=settings.tuning.training, others=settings.tuning.short_training)
        return Fitting(self.material, self.learning.trainer(self._prefix, settings), effort)

    @cached_property
    def drawing_model(self) -> LearnedModel:
        """Return the model for rollouts with drawn noise. Exogenous columns follow the log."""
        if not len(self.model.exogenous):
            return self.model
        return self.model.along(self.material.steps)

    @cached_property
    def replaying_model(self) -> LearnedModel:
        """Return the model for rollouts that meet the log's own disturbances."""
        return self.model.along(self.material.steps, replays=True)

    @cached_property
    def episodes(self) -> LoggedEpisodes:
        return LoggedEpisodes.of(self.material.steps, self.logged_starts.rows, self.ground.settings)

    @property
    def has_long_episodes(self) -> bool:
        log = self.ground.log
        is_long = log.totals.rows > LONG_EPISODE * log.totals.episodes
        return is_long and not log.is_long_run and len(self.logged_starts) >= FEW_GROUPS

    @cached_property
    def reenactment(self) -> Reenactment | None:
        """Return the backtest of the model's returns, if the log allows one.

        A plant's controller remembers its disturbances, so its actions do not suit other ones.
        """
        is_plant = self.follows_log and self.model.is_closed_form
        if is_plant or self.material.spaces.actions.labels or not self.has_long_episodes:
            return None
        assert isinstance(self.logger, FittedLogger)
        stage = Stage(
            model=self.drawing_model,
            steps=self.material.steps,
            episodes=self.episodes,
            logger=self.logger,
            settings=self.ground.settings,
        )
        return stage.reenactment(self.material.usual_error(self.model) < _NEARLY_EXACT)

    def as_reenacted(self, model: LearnedModel) -> LearnedModel:
        """Return a model with the share of its noise that gave the logged returns back."""
        return model.with_less_noise(self.reenactment.noise_share) if self.reenactment else model

    @property
    def follows_log(self) -> bool:
        """Tell whether values come from rollouts along the log, as they do for a plant."""
        return self._can_follow_log and (self.ground.log.is_long_run or self.model.reads_time)

    @property
    def is_likely_to_follow_log(self) -> bool:
        """Foretell `follows_log`, without waiting for the model's training."""
        if self.has_model or self.ground.log.is_long_run or not self._can_follow_log:
            return self.follows_log
        return bool(self.fitting.entrants.favourite.lags or len(self.material.columns.exogenous))

    @property
    def _can_follow_log(self) -> bool:
        return not self.ground.log.totals.terminates and len(self.logged_starts) > 0

    def starts_like(self, states: Tensor) -> Starts:
        """Return those starts of episodes. Exogenous columns go on as in the likest episode."""
        rows = self.logged_starts.rows
        if not (len(self.model.exogenous) and len(rows)):
            return Starts(states)
        steps = self.material.steps
        likest = nearest_rows(states, steps.states[rows], steps.states.std(dim=0, correction=0))
        return Starts(states, steps, rows[likest])

    @cached_property
    def logged_starts(self) -> LoggedStarts:
        rows = self.rows[(self.rows.step == 0) & self.rows.has_outcome]
        rows = rows[:: len(rows) // self.ground.settings.tuning.logged_starts + 1]
        layout = self.passes.layout
        return LoggedStarts(
            rows=self.material.steps.locate(torch.from_numpy(rows.row.copy())),
            episodes=rows.episode,
            units=layout.units(rows),
            weights=layout.sample_weights(rows),
        )

    @cached_property
    def excitation(self) -> Excitation | None:
        """Return how much continuous actions vary given the state."""
        return None if self.material.spaces.actions.labels else Excitation.of(self.material)

    def unseen_penalties(self, states: Tensor) -> Tensor:
        """Return what those states may cost beyond their learned reward, (N,).

        A penalty that the log never met may begin right at its envelope. It is taken to grow with
        the square of the distance, to one deviation of the reward at one width. A formula
        leaves nothing unseen.
        """
        if self.material.spaces.formulas[0]:
            return states.new_zeros(len(states))
        deviation = self.material.steps.amounts[:, 0].std(correction=0)
        return deviation * self._envelope.distance(states).square()

    @cached_property
    def _envelope(self) -> Envelope:
        material = self.material
        columns = responding_columns(material)
        return Envelope.of(material.steps.states, columns, material.columns.exogenous)

    @cached_property
    def dead_time(self) -> int | None:
        """Return the steps that pass in the model before an action has a notable effect."""
        return dead_time(self.model, self.material)

    @cached_property
    def rows(self) -> Piece:
        """Return as many of the log's rows as networks are trained on."""
        return self._cut(self._uncut_rows)

    @cached_property
    def _uncut_rows(self) -> Piece:
        most = _MOST_CELLS // len(self.ground.log.schema.names)
        passes = replace(self.passes, pieces=self.uncut)
        return passes.drawn(min(self.ground.settings.tuning.model_rows, most))

    def _cut(self, rows: Piece) -> Piece:
        cutting = self.ground.log.cutting
        return cutting(rows) if cutting else rows

    @cached_property
    def material(self) -> Material:
        log = self.ground.log
        history = self.ground.settings.history
        exogenous = self.ground.request.exogenous
        assert log.actions
        spaces = Spaces(
            schema=log.schema,
            scaler=self.ground.scaler,
            actions=log.actions,
            has_ids=log.has_ids,
            folds=FOLDS,
            exogenous=self.uncut.exogenous if exogenous is None else exogenous,
            # The state has the earlier observations of a `history` already.
            lags=None if history is None else Lags(actions=history - 1),
            formulas=tuple(map(self.uncut.formulas.get, range(log.amounts))),
        )
        return Material(self._steps_of(self._uncut_rows, self.rows), spaces)

    @cached_property
    def sampled_steps(self) -> Steps:
        """Return the steps of the log's sample."""
        if self.passes.kept is self.ground.log.sample and len(self.rows) == self.passes.pieces.rows:
            return self.material.steps
        return self._steps_of(rows := Piece.concatenate(self.ground.log.survey.sample), rows)

    @cached_property
    def checked_sample(self) -> Batch:
        """Return rows that the model is checked on. Each is unseen by some member."""
        layout = self.passes.layout
        if self.material.members == FOLDS:
            return self.ground.log.sample
        rows = self.rows[layout.folds(self.rows) < self.material.members]
        share = self.ground.settings.tuning.checked_rows / len(rows)
        return layout.batch(rows[below(layout.stretches(rows, _CHECKED_STEPS), share)])

    @cached_property
    def held_out_steps(self) -> HeldOutSteps:
        sample, log, settings = self.checked_sample, self.ground.log, self.ground.settings
        steps = self.sampled_steps if sample is log.sample else self.material.steps
        draws = min(max(settings.tuning.sample_rows // log.totals.rows, 1), _MOST_DRAWS)
        rows = steps.locate(sample.row).repeat(draws)
        model = self.model.along(steps) if len(self.model.exogenous) else self.model
        state = model.reset(Starts.logged(steps, rows), member=steps.fold[rows])
        uniform = torch.from_numpy(settings.rng(_DRAWS_STREAM).random(len(rows)))
        step = model.step(state, steps.actions[rows], uniform)
        disagreement = step.disagreement[: len(sample)][sample.is_source]
        return HeldOutSteps(
            next_states=step.next_state.observations,
            amounts=step.amounts,
            ongoing=step.ongoing,
            ending=step.ending,
            draws=draws,
            usual_disagreement=float(disagreement.quantile(_USUAL_DISAGREEMENT)),
        )

    @property
    def model_leads(self) -> bool:
        """Tell whether the model has seen about all the rows, so that TD need only check it."""
        return self.ground.log.totals.rows <= self.ground.settings.tuning.model_leads

    def beside_model(self, passes: Passes) -> Passes:
        """Return the passes for TD beside the model. Where that leads, they read its sample."""
        sample, log = self.checked_sample, self.ground.log
        passes = replace(passes, sample=sample)
        of_starts = sample.sample_weights[sample.starts.token]
        has_few_starts = of_starts.count_nonzero() < LEAST_EXAMPLES
        if sample is log.sample or has_few_starts or not self.model_leads:
            return passes
        share = len(sample.sources) / log.totals.transitions
        return replace(passes, kept=sample, episodes=float(of_starts.sum()), share=share)

    def _steps_of(self, rows: Piece, as_cut: Piece) -> Steps:
        """Return the steps of some rows, in the folds that they have once they are cut."""
        log = self.ground.log
        assert log.actions
        return Steps.of(rows.recoded(log.schema), self.passes.layout.folds(as_cut), log.actions)

    @property
    def _prefix(self) -> str:
        return FOR_MEMORY if self.ground.request.for_memory else ""

    @property
    def _key(self) -> str:
        return Learning.key(self._prefix, self.ground.log.schema)
