"""A fit holds all that is learned from one log. Each part is made when it is first needed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from tdformer._devices import CPU, moved
from tdformer.evaluation.checks import held_out
from tdformer.evaluation.checks.support import shares_unknown
from tdformer.evaluation.core.batch import Batch
from tdformer.evaluation.core.log import Log, Passes, Request, surveyed
from tdformer.evaluation.core.lstd import Design, Solution
from tdformer.evaluation.core.settings import Settings
from tdformer.evaluation.core.sums import DenseSolution
from tdformer.evaluation.core.survey import steps_worth
from tdformer.evaluation.core.targets import LoggingPolicy, Target
from tdformer.evaluation.dynamics.model import Model, Step
from tdformer.evaluation.features.counts import StateTable, TableSolution, count, is_table
from tdformer.evaluation.features.in_context import set_without
from tdformer.evaluation.features.nystrom import Nystrom
from tdformer.evaluation.features.pairs import PairKernel, pair_kernel
from tdformer.evaluation.features.scaling import Scaler
from tdformer.evaluation.fit.amendments import Successors, step_matters
from tdformer.evaluation.fit.propensities import CountedLogger, FittedLogger, Logger
from tdformer.logs.history import with_clocks
from tdformer.logs.notes import Note
from tdformer.logs.states import STEP
from tdformer.logs.streaming.pieces import ChangedPieces, OpenedPieces
from tdformer.td.context import Context

_BORROWED = (
    "Cut-off episodes have no state after their last row, which would make terminations seem too "
    "likely. Each of those rows was given the next state of the likest other row."
)


@dataclass(frozen=True, eq=False)
class Fit:
    """No part of it depends on a policy."""

    log: Log
    passes: Passes
    settings: Settings
    request: Request
    _clocked: dict[bool, "Fit | None"] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, pieces: OpenedPieces, settings: Settings, request: Request) -> "Fit":
        log, passes = surveyed(pieces, pieces.notes, settings, request)
        if successors := Successors.if_needed(log, settings):
            notes = (*pieces.notes, Note("sentence", (_BORROWED,)))
            amended = ChangedPieces(pieces, successors, log.schema)
            log, passes = surveyed(amended, notes, settings, request)
            notes = tuple(x for x in log.totals.notes if x.kind != "no_last_state")
            log = replace(log, totals=replace(log.totals, notes=notes))
        return cls(log, passes, settings, request)

    @property
    def never_ends(self) -> bool:
        settings = self.settings
        return settings.gamma == 1 and not (settings.horizon or self.log.totals.terminates)

    @property
    def tail_share(self) -> float:
        """The mean discount at which episodes were cut off. From given states, all is unseen."""
        totals = self.log.totals
        return totals.tail_weight / totals.episodes if self.log.given is None else 1.0

    def is_table(self, on_policy: bool) -> bool:
        return is_table(self.log, on_policy, self.settings.tuning)

    def forget(self, target: Target) -> None:
        """Frees the decisions of a policy that has been valued."""
        for batch in filter(
            None, (self.log.sample, self.log.pool, self.log.firsts, self.passes.kept)
        ):
            batch.forget(target)

    def clocked(self, on_policy: bool) -> "Fit":
        """The fit whose states have the step, if that matters, and the age of carried cells."""
        return self._with_clocks(self.step_matters(on_policy))

    def step_matters(self, on_policy: bool) -> bool:
        return self._step_matters and (on_policy or self._step_matters_beside_actions)

    @cached_property
    def _step_matters(self) -> bool:
        return self._step_test(by_action=False)

    @cached_property
    def _step_matters_beside_actions(self) -> bool:
        return self._step_test(by_action=True)

    def _step_test(self, by_action: bool) -> bool:
        if not self.log.survey.steps.high:
            return False
        design = None if self.is_table(True) else self._halves[0].design
        return step_matters(self.log, design, by_action, self.settings)

    def _with_clocks(self, step: bool) -> "Fit":
        if step not in self._clocked:
            self._clocked[step] = self._fit_with_clocks(step)
        return self._clocked[step] or self

    def _fit_with_clocks(self, step: bool) -> "Fit | None":
        log, schema, request = self.log, self.log.schema, self.request
        flags = range(schema.width // 2, schema.width if schema.fields[0].usual else 0)
        clocks = (*(i for i in flags if log.totals.states.varies[i]), *[STEP] * step)
        if not (clocks and log.survey.steps.high):
            return None
        schema = replace(schema, clocks=clocks, clock_limit=int(log.survey.steps.high))
        if (given := log.given) is not None:
            given = torch.from_numpy(schema.with_clocks(given.numpy(), np.zeros(len(given), int)))
        pieces = ChangedPieces(self.passes.pieces, partial(with_clocks, schema), schema)
        request = replace(request, given=given, schema=None)
        found, passes = surveyed(pieces, (), self.settings, request)
        found = replace(found, totals=replace(found.totals, notes=log.totals.notes))
        return Fit(found, passes, self.settings, request)

    @cached_property
    def sampled_passes(self) -> Passes:
        """Passes over the sample alone, if that saves much and it has enough episodes."""
        sample, tuning = self.log.sample, self.settings.tuning
        share, episodes = (
            len(sample.sources) / self.log.totals.transitions,
            len(sample.starts.token),
        )
        if share > tuning.matters or episodes < tuning.few_groups:
            return self.passes
        return replace(self.passes, kept=sample, episodes=episodes, share=share)

    @cached_property
    def scaler(self) -> Scaler:
        return Scaler.of(self.log, self.settings.tuning)

    @cached_property
    def context(self) -> Context:
        """What the pretrained model reads. For a horizon, the discounted problem of like reach."""
        settings, tuning = self.settings, self.settings.tuning
        context = self.log.sample.thinned(tuning.context_tokens, tuning.window, settings.rng())
        return context.looking_ahead(settings.stages)

    @cached_property
    def held_out_values(self) -> Tensor:
        """The logging policy's rough value of each token of the sample, looking as far ahead.

        Neither the weights behind it nor their kernel have seen a reward of the token's fold.
        """
        sample = self.log.sample
        if self.is_table(True):
            return self._counted.held_out_values(sample)
        first, second = (x.held_out_values(sample) for x in self._halves)
        middle = sample.fold_edges[self.settings.tuning.folds // 2]
        return torch.cat([first[:middle], second[middle:]])

    @property
    def backups(self) -> Callable[[Batch], Tensor]:
        """A function that gives the logging policy's rough r + γ V(s') at each token of a batch."""
        return partial(_backups, self._halves[0].design, self._halves[0].weights[:, 0])

    @cached_property
    def encoded(self) -> Tensor:
        """The sample's states as indices into a table, or else on one scale."""
        encode = self._counted.design.encode if self.is_table(True) else self.scaler
        return encode(self.log.sample.states)

    @cached_property
    def history_gain(self) -> float:
        return held_out.history_gain(self.log, self.held_out_values, self.encoded, self.settings)

    @cached_property
    def own_range(self) -> tuple[float, float]:
        """The range of the log's own returns. A cut-off goes on with the mean reward."""
        log, sample, horizon = self.log, self.log.sample, self.settings.stages
        if not len(sources := sample.sources):
            return log.bounds
        steps = steps_worth(float(sample.discounts[sources].mean()), horizon)
        level = (sample.rewards[sources].mean() * steps).nan_to_num(0, 0, 0)
        returns = held_out.returns_from(sample, level.expand(len(sample)), horizon)
        return float(returns.min()), float(returns.max())

    @cached_property
    def shares_unknown(self) -> tuple[float, float]:
        """Of another policy's value, the shares that are unsupported and unfamiliar."""
        return shares_unknown(self.log, self.scaler, False, self.settings)

    @cached_property
    def pair_kernel(self) -> PairKernel:
        guides = [cast(Nystrom, moved(x.design, CPU)) for x in self._halves]
        return pair_kernel(self.log, guides, self.settings)

    @cached_property
    def logger(self) -> Logger:
        actions, sample = self.log.actions, self.log.sample
        assert actions
        if actions.labels and self.is_table(False):
            return CountedLogger.fit(sample, len(actions.labels), self.settings)
        return FittedLogger.fit(sample, self.scaler, actions, self.settings)

    @cached_property
    def model(self) -> Model:
        return Model.fit(self.log, self.passes, self.scaler, self.settings)

    @cached_property
    def model_steps(self) -> Step:
        """What the model makes of the sample's tokens: all in turn, and a small sample's again."""
        size, tuning = len(self.log.sample), self.settings.tuning
        draws = min(max(tuning.sample_rows // size, 1), tuning.model_draws)
        return self.model.held_out(self.log.sample, torch.arange(size).repeat(draws), self.settings)

    @cached_property
    def _counted(self) -> Solution:
        sample = self.log.sample.looking_ahead(self.settings.stages)
        sums = count([LoggingPolicy()], self.settings.stages, [sample])
        table = StateTable.scaled(sums.rows, self.log.schema)
        return TableSolution.of(table, sums.moves, None, None, self.log.can_hold_out)

    @cached_property
    def _halves(self) -> list[DenseSolution]:
        """Rough solutions, whose kernels were set without the early folds and without the late."""
        folds, given = self.settings.tuning.folds, (self.context, self.log.pool.states, self.scaler)
        halves = range(folds // 2), range(folds // 2, folds)
        return [set_without(half, *given, self.settings) for half in halves]


def _backups(design: Design, weights: Tensor, batch: Batch) -> Tensor:
    return batch.rewards + batch.discounts * design.read(batch.states, weights).roll(-1)
