"""A fit holds all that is learned from one log. Each part is made when it is first needed."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Generic, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.checks.support import shares_unknown
from tdformer.evaluation.dynamics.model import Model, Step
from tdformer.evaluation.dynamics.networks import Trainer
from tdformer.evaluation.fit.amendments import StepEffect, Successors, step_effects
from tdformer.evaluation.fit.propensities import (
    CountedLogger,
    FittedLogger,
    Logger,
    refutes_propensities,
)
from tdformer.logs.columns.states import STEP
from tdformer.logs.notes import Note
from tdformer.logs.streaming.history import with_clocks
from tdformer.logs.streaming.piece import Piece
from tdformer.logs.streaming.pieces import ChangedPieces, OpenedPieces
from tdformer.policies.targets import LoggingPolicy, Target
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import CONTEXT_TOKENS, FOLDS, LEAST_EXAMPLES, WINDOW
from tdformer.support.devices import CPU, moved
from tdformer.support.hashing import below
from tdformer.td.context import Context
from tdformer.transitions import weighted
from tdformer.transitions.batch import Batch
from tdformer.transitions.log import Log, Passes, Request, surveyed
from tdformer.transitions.scaling import Scaler
from tdformer.transitions.survey import steps_worth
from tdformer.values import held_out
from tdformer.values.features.counts import StateTable, TableSolution, count, is_table
from tdformer.values.features.in_context import set_without
from tdformer.values.features.nystrom import Nystrom
from tdformer.values.features.pairs import PairKernel, pair_kernel
from tdformer.values.lstd import Design, Solution
from tdformer.values.sums import DenseSolution

_MODEL_DRAWS = 8  # of its next state, at most, against which a real one is set

_BORROWED = (
    "Cut-off episodes have no state after their last row, which would make terminations seem too "
    "likely. Each of those rows was given the next state of the likest other row."
)


_MOST_CELLS = 2**23  # of the states that the model is fitted to, which bounds their memory
_CHECKED_STEPS = 256  # in a row, so that the checked rows come from many episodes
_Made = TypeVar("_Made")


class _part(Generic[_Made]):
    """A part is a property that is made once, for a fit and for all that are asked of it."""

    def __init__(self, make: Callable[["Fit"], _Made]) -> None:
        self._make = make

    def __get__(self, fit: "Fit", _: type) -> _Made:
        return fit.kept(self._make.__name__, partial(self._make, fit))


@dataclass(frozen=True, eq=False)
class Fit:
    """A fit holds what is learned from a log. No part of it depends on a policy."""

    log: Log
    passes: Passes
    settings: Settings
    request: Request
    trainer: Trainer
    source: OpenedPieces
    parts: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        pieces: OpenedPieces,
        settings: Settings,
        request: Request,
        trainer: Trainer | None = None,
    ) -> "Fit":
        log, passes = surveyed(pieces, pieces.notes, settings, request)
        if successors := Successors.if_needed(log, settings):
            notes = (*pieces.notes, Note("sentence", (_BORROWED,)))
            amended = ChangedPieces(pieces, successors, log.schema)
            log, passes = surveyed(amended, notes, settings, request)
            notes = tuple(x for x in log.totals.notes if x.kind != "no_last_state")
            log = replace(log, totals=replace(log.totals, notes=notes))
        return cls(log, passes, settings, request, trainer or Trainer(settings), pieces)

    def asked(self, settings: Settings, given: Tensor | None, by_episode: bool) -> "Fit":
        """Return the same fit for another estimator, confidence, start states or segments."""
        layout = self.passes.layout
        layout = replace(layout, by_episode=by_episode or layout.by_episode)
        log = replace(self.log, given=given)
        passes = replace(self.passes, layout=layout)
        return replace(self, log=log, passes=passes, settings=settings)

    def prepare(self) -> None:
        """Make the parts that any other policy than the logging one will need."""
        if self.never_ends or (fit := self.clocked(False)).is_table(False):
            return
        for part in ("pair_kernel", "logger", *["model_steps"] * (not self.log.has_durations)):
            getattr(fit, part)

    def kept(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        if key not in self.parts:
            self.parts[key] = make()
        made: _Made = self.parts[key]
        return made

    @property
    def never_ends(self) -> bool:
        settings = self.settings
        return settings.gamma == 1 and not (settings.horizon or self.log.totals.terminates)

    @property
    def tail_share(self) -> float:
        """Return the mean discount at which episodes were cut off.

        From given states, all is unseen.
        """
        return self.log.totals.tail_share if self.log.given is None else 1.0

    def is_table(self, on_policy: bool) -> bool:
        may_count = on_policy or not self.request.for_memory
        return may_count and is_table(self.log, on_policy, self.settings.tuning)

    def paying(self, amount: int) -> Log:
        """Return the log with that amount in the reward's place. The reward is amount 0."""
        if not amount:
            return self.log
        return self.kept(("paying", amount), partial(self.log.of_outcome, amount, self.settings))

    def for_memory(self) -> "Fit":
        """Return the fit for policies with memory. Its states have the observation before too.

        A policy keeps a memory because one observation does not tell it enough, so neither would
        one tell the model.
        """
        history = self.log.schema.history
        given = self.log.given
        if history > 1 and not self.is_table(False):
            return self

        def make() -> Fit:
            pieces = replace(self.source, history=max(history, 2))
            request = replace(self.request, given=None, for_memory=True)
            return Fit.of(pieces, self.settings, request, replace(self.trainer, prefix="memory: "))

        found = self.kept("for memory", make)
        if given is not None and history == 1:
            given = torch.from_numpy(found.log.schema.stack(given[:, None].repeat(1, 2, 1).numpy()))
        return found.asked(self.settings, given, self.passes.layout.by_episode)

    def forget(self, target: Target) -> None:
        """Free the decisions of a policy that has been valued."""
        batches = [self.log.sample, self.log.pool, self.log.firsts, self.passes.kept]
        for batch in filter(None, [*batches, self.parts.get("_modelled", [None])[-1]]):
            batch.forget(target)
            batch.forget((target, "probes"))

    def clocked(self, on_policy: bool) -> "Fit":
        """Return the fit whose states have the step if it matters, and carried cells' ages."""
        step = any(self.step_effects(on_policy))
        given = self.log.given
        if not (found := self.kept(("clocked", step), partial(self._with_clocks, step))):
            return self
        if given is not None:
            steps = np.zeros(len(given), int)
            given = torch.from_numpy(found.log.schema.with_clocks(given.numpy(), steps))
        return found.asked(self.settings, given, self.passes.layout.by_episode)

    @property
    def design_of_states(self) -> Design | None:
        """Return rough features of the states, or None if they are the entries of a table."""
        return None if self.is_table(True) else self._halves[0].design

    def step_effects(self, on_policy: bool) -> list[StepEffect]:
        """Return the step's effect on each amount.

        For another policy it must go beyond the action's.
        """

        def test(by_action: bool) -> list[StepEffect]:
            return step_effects(self.log, self.design_of_states, by_action, self.settings)

        if not self.log.survey.steps.high:
            return [StepEffect.NONE] * self.log.amounts
        own = self.kept(("step", False), partial(test, False))
        return own if on_policy or not any(own) else self.kept(("step", True), partial(test, True))

    def _with_clocks(self, step: bool) -> "Fit | None":
        log = self.log
        schema = self.log.schema
        flags = range(schema.width // 2, schema.width if schema.fields[0].usual else 0)
        clocks = (*(i for i in flags if log.totals.states.varies[i]), *[STEP] * step)
        if not (clocks and log.survey.steps.high):
            return None
        schema = replace(schema, clocks=clocks, clock_limit=int(log.survey.steps.high))
        pieces = ChangedPieces(self.passes.pieces, partial(with_clocks, schema), schema)
        request = replace(self.request, given=None, schema=None)
        found, passes = surveyed(pieces, (), self.settings, request)
        found = replace(found, totals=replace(found.totals, notes=log.totals.notes))
        return Fit(found, passes, self.settings, request, self.trainer, self.source)

    @property
    def model_passes(self) -> Passes:
        """Return the passes for TD beside the model.

        Where the model leads, they go over its sample alone.
        """
        sample = self.model_sample
        rows = self.log.totals.transitions
        passes = replace(self.passes, sample=sample)
        weights = sample.sample_weights
        has_few = weights[sample.starts.token].count_nonzero() < LEAST_EXAMPLES
        if sample is self.log.sample or has_few or not self.model_leads:
            return passes
        episodes = float(weights[sample.starts.token].sum())
        return replace(passes, kept=sample, episodes=episodes, share=len(sample.sources) / rows)

    def drawn(self) -> Piece:
        """Draw as many of the log's rows as networks are trained on."""
        most = _MOST_CELLS // len(self.log.schema.names)
        return self.passes.drawn(min(self.settings.tuning.model_rows, most))

    @property
    def model_leads(self) -> bool:
        return self.log.totals.rows <= self.settings.tuning.model_leads

    @_part
    def scaler(self) -> Scaler:
        return Scaler.of(self.log, self.settings.tuning)

    @_part
    def context(self) -> Context:
        """Return what the pretrained model reads.

        For a horizon, it is the discounted problem of like reach.
        """
        settings = self.settings
        context = self.log.sample.thinned(CONTEXT_TOKENS, WINDOW, settings.rng())
        return context.looking_ahead(settings.stages)

    def held_out_values(self, batch: Batch) -> Tensor:
        """Return the logging policy's rough value of each token of a sample, looking as far ahead.

        Neither the weights behind it nor their kernel have seen a reward of the token's fold.
        """

        def values() -> Tensor:
            if self.is_table(True):
                return self._counted.held_out_values(batch)
            first, second = (x.held_out_values(batch) for x in self._halves)
            middle = batch.fold_edges[FOLDS // 2]
            return torch.cat([first[:middle], second[middle:]])

        return batch.remembered("held-out values", values)

    @property
    def backups(self) -> Callable[[Batch], Tensor]:
        """Return a function for the logging policy's rough r + γ V(s') at a batch's tokens."""
        return partial(_backups, self._halves[0].design, self._halves[0].weights[:, 0])

    def history_gain(self, sample: Batch, errors: Tensor | None = None) -> float:
        """Return what the last move explains of a sample's returns, or of those `errors`."""
        encode = self._counted.design.encode if self.is_table(True) else self.scaler
        given = sample, self.held_out_values(sample), encode(sample.states), self.settings
        if errors is None:
            return sample.remembered("history gain", partial(held_out.history_gain, *given))
        return held_out.history_gain(*given, errors)

    def own_range(self, amount: int) -> tuple[float, float]:
        """Return the range of the log's own returns. A cut-off goes on with the mean reward."""

        def measure() -> tuple[float, float]:
            log = self.paying(amount)
            horizon = self.settings.stages
            if not len(sources := (sample := log.sample).sources):
                return log.bounds
            steps = steps_worth(float(sample.discounts[sources].mean()), horizon)
            level = weighted.mean(sample.rewards[sources], sample.sample_weights[sources]) * steps
            level = level.nan_to_num(0, 0, 0)
            returns = held_out.returns_from(sample, level.expand(len(sample)), horizon)
            return float(returns.min()), float(returns.max())

        return (0, 1) if self.log.never_shows(amount) else self.kept(("range", amount), measure)

    @cached_property
    def shares_unknown(self) -> tuple[float, float]:
        """Return the shares of another policy's value that are unsupported and unfamiliar."""
        return shares_unknown(self.log, self.scaler, False, self.settings)

    @_part
    def pair_kernel(self) -> PairKernel:
        guides = [cast(Nystrom, moved(x.design, CPU)) for x in self._halves]
        return pair_kernel(self.log, guides, self.settings)

    @_part
    def logger(self) -> Logger:
        actions = self.log.actions
        sample = self.log.sample
        assert actions
        if actions.labels and self.is_table(False):
            return CountedLogger.fit(sample, len(actions.labels), self.settings)
        return FittedLogger.fit(sample, self.scaler, actions, self.trainer)

    @_part
    def propensities_are_refuted(self) -> bool:
        if not self.log.propensities:
            return False
        return refutes_propensities(self.logger, self.log.sample, self.settings.tuning)

    @property
    def trusts_propensities(self) -> bool:
        """Tell whether the log has propensities, and its own actions do not refute them."""
        return bool(self.log.propensities) and not self.propensities_are_refuted

    @property
    def model(self) -> Model:
        return self._modelled[0]

    @property
    def model_sample(self) -> Batch:
        """Return rows that some member of the model has not seen."""
        return self._modelled[1]

    @_part
    def model_steps(self) -> Step:
        """Return the model's step from each token of its sample, and a small log's again."""
        sample = self.model_sample
        tuning = self.settings.tuning
        draws = min(max(tuning.sample_rows // self.log.totals.rows, 1), _MODEL_DRAWS)
        return self.model.held_out(sample, torch.arange(len(sample)).repeat(draws), self.settings)

    @_part
    def _modelled(self) -> tuple[Model, Batch]:
        log = self.log
        layout = self.passes.layout
        tuning = self.settings.tuning
        rows = self.drawn()
        model = Model.fit(layout.batch(rows), log, self.scaler, self.trainer)
        if model.members == FOLDS:
            return model, log.sample
        rows = rows[layout.folds(rows) < model.members]
        checked = below(layout.stretches(rows, _CHECKED_STEPS), tuning.checked_rows / len(rows))
        return model, layout.batch(rows[checked])

    @_part
    def _counted(self) -> Solution:
        sample = self.log.sample.looking_ahead(self.settings.stages)
        sums = count([LoggingPolicy()], self.settings.stages, [sample])
        table = StateTable.scaled(sums.rows, self.log.schema)
        return TableSolution.of(table, sums.moves, None, None, self.log.can_hold_out)

    @_part
    def _halves(self) -> list[DenseSolution]:
        """Return two rough solutions, each with a kernel that was set on half of the folds."""
        folds = FOLDS
        given = (self.context, self.log.pool.states, self.scaler)
        halves = range(folds // 2), range(folds // 2, folds)
        return [set_without(half, *given, self.settings) for half in halves]


def _backups(design: Design, weights: Tensor, batch: Batch) -> Tensor:
    return batch.rewards + batch.discounts * design.read(batch.states, weights).roll(-1)
