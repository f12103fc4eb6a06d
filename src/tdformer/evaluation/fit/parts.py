"""All that is learned from one log, whatever is asked. Each part is made when first needed."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from tdformer.evaluation.checks.delays import late_effect
from tdformer.evaluation.checks.guesses import Change, Guess
from tdformer.evaluation.fit.learning import Learning
from tdformer.evaluation.fit.occurrences import Occurrences, occurrences_in, steps_of_an_episode
from tdformer.evaluation.fit.process import Process
from tdformer.evaluation.fit.refutation import refutes_propensities
from tdformer.evaluation.fit.step_effects import StepEffect, explained, step_effects
from tdformer.evaluation.fit.successors import Successors
from tdformer.evaluation.scores import LateEffect
from tdformer.evaluation.valuation import Valuation
from tdformer.logs.columns.states import STEP
from tdformer.logs.notes import Note
from tdformer.logs.streaming.history import with_clocks
from tdformer.logs.streaming.piece import RESUMES
from tdformer.logs.streaming.pieces import ChangedPieces, OpenedPieces, Pieces
from tdformer.settings.arguments import Settings
from tdformer.transitions import weighted
from tdformer.transitions.log import Log, Passes, Request, surveyed
from tdformer.transitions.long_runs import Cutting, without_resumed_starts
from tdformer.transitions.totals import steps_worth
from tdformer.values import held_out
from tdformer.values.groundwork import Groundwork

_BORROWED = (
    "Cut-off episodes have no state after their last row, which would make terminations seem too "
    "likely. Each of those rows was given the next state of the likest other row."
)


@dataclass(frozen=True)
class Doubts:
    """Doubts are what speaks against a log's state, whichever policy is to be valued.

    Attributes:
        deciding: the changes to a guessed state that would move the value of some action.
        late_effect: the strongest effect of an action that the state does not carry.
    """

    deciding: tuple[Change, ...]
    late_effect: LateEffect | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Parts:
    """Parts are shared by all the questions about a log.

    Attributes:
        source: the log as it was read, before any amendment.
        uncut: the pieces of the `passes`, but with any long runs whole.
        inherited_doubts: those of a whole log, which this part of it may be too small to show.
        own_valuations: the logging policy's, by confidence and whether they are by episode.
    """

    log: Log
    passes: Passes
    settings: Settings
    request: Request
    source: OpenedPieces
    uncut: Pieces
    learning: Learning
    inherited_doubts: Doubts | None = None
    own_valuations: dict[tuple[float, bool], Valuation] = field(default_factory=dict)

    @classmethod
    def of(
        cls, pieces: OpenedPieces, settings: Settings, request: Request, learning: Learning
    ) -> "Parts":
        log, passes = surveyed(pieces, pieces.notes, settings, request)
        cutting = request.cutting
        if not (cutting or request.earlier):
            cutting = Cutting.if_long(log.totals, pieces.is_split, settings)
        if cutting:
            runs, notes, uncut = log.survey.totals.episodes, log.totals.notes, passes.pieces
            cut = ChangedPieces(uncut, cutting, pieces.schema)
            log, passes = surveyed(cut, (), settings, request)
            log = replace(_with_notes(log, notes), cutting=cutting, runs=runs)
        else:
            log, passes = _amended(pieces, log, passes, request)
            uncut = passes.pieces
        return cls(
            log=log,
            passes=passes,
            settings=settings,
            request=request,
            source=pieces,
            uncut=uncut,
            learning=learning,
        )

    @cached_property
    def ground(self) -> Groundwork:
        return Groundwork(self.log, self.settings, self.request)

    @cached_property
    def process(self) -> Process:
        return Process(self.ground, self.passes, self.learning, self.uncut)

    @cached_property
    def outcome_logs(self) -> list[Log]:
        """Return the log with each further outcome in the reward's place."""
        return [self.log.of_outcome(k, self.settings) for k in range(1, self.log.amounts)]

    @cached_property
    def return_ranges(self) -> list[tuple[float, float]]:
        """Return the range of the log's own returns, for each amount."""
        return [
            (0, 1) if self.log.never_shows(amount) else _range_of_returns(log, self.settings)
            for amount, log in enumerate([self.log, *self.outcome_logs])
        ]

    @cached_property
    def propensities_are_refuted(self) -> bool:
        if not self.log.propensities:
            return False
        return refutes_propensities(self.process.logger, self.log.sample)

    @cached_property
    def guess(self) -> Guess | None:
        """Return the guess of the log's state, or None if nothing about it is open."""
        values = partial(self.ground.held_out_values, self.log.sample)
        are_refuted = self.clocked(on_policy=False).propensities_are_refuted
        is_trusted = bool(self.log.propensities) and not are_refuted
        roles = self.passes.pieces.roles
        return Guess.of(self.log, roles, values, self.settings, trusts_propensities=is_trusted)

    @property
    def doubts(self) -> Doubts:
        return Doubts(self.deciding, self.late_effect)

    @cached_property
    def deciding(self) -> tuple[Change, ...]:
        if self.inherited_doubts:
            return self.inherited_doubts.deciding
        return self.guess.deciding() if self.guess else ()

    @cached_property
    def late_effect(self) -> LateEffect | None:
        if self.inherited_doubts:
            return self.inherited_doubts.late_effect
        ground = self.clocked(on_policy=False).ground
        regression = partial(explained, design=ground.rough.design)
        return late_effect(ground.log, regression, ground.counts_states)

    @cached_property
    def occurrences(self) -> list[Occurrences]:
        """Return where each further outcome occurs, which takes one pass over the log."""
        return occurrences_in(self.source, self.settings.progress)

    @cached_property
    def undiscounted(self) -> "Parts":
        """Return the parts for the same log with a discount of 1, to find the chances of events."""
        horizon = self.settings.horizon or steps_of_an_episode(self.log, self.occurrences)
        settings = replace(self.settings, gamma=1, horizon=horizon)
        return Parts.of(self.source, settings, self.request, self.learning)

    @cached_property
    def for_memory(self) -> "Parts":
        """Return the parts for policies with memory, whose states have the observation before too.

        A policy keeps a memory because one observation does not tell it enough, so neither would
        one tell the model.
        """
        pieces = replace(self.source, history=max(self.log.schema.history, 2))
        request = replace(self.request, given=None, for_memory=True)
        return Parts.of(pieces, self.settings, request, self.learning)

    def step_effects(self, on_policy: bool) -> list[StepEffect]:
        """Return the step's effect on each amount. For another policy, beyond the action's."""
        if on_policy or not any(self._step_effects):
            return self._step_effects
        return self._step_effects_beyond_actions

    def clocked(self, on_policy: bool) -> "Parts":
        """Return the parts whose states have the step if it matters, and carried cells' ages."""
        has_step = any(self.step_effects(on_policy))
        return (self._with_step_and_ages if has_step else self._with_ages) or self

    @cached_property
    def _step_effects(self) -> list[StepEffect]:
        if self.log.is_long_run or not self.log.survey.steps.high:
            return [StepEffect.NONE] * self.log.amounts
        design = self.ground.rough.design
        return step_effects(self.log, design, by_action=False, settings=self.settings)

    @cached_property
    def _step_effects_beyond_actions(self) -> list[StepEffect]:
        design = self.ground.rough.design
        return step_effects(self.log, design, by_action=True, settings=self.settings)

    @cached_property
    def _with_ages(self) -> "Parts | None":
        return self._with_clocks(self._carried_flags)

    @cached_property
    def _with_step_and_ages(self) -> "Parts | None":
        return self._with_clocks((*self._carried_flags, STEP))

    @property
    def _carried_flags(self) -> tuple[int, ...]:
        """Return the columns that flag carried cells, where any cell is carried."""
        schema = self.log.schema
        if not schema.fields[0].usual:
            return ()
        flags = range(schema.width // 2, schema.width)
        return tuple(column for column in flags if self.log.totals.states.varies[column])

    def _with_clocks(self, clocks: tuple[int, ...]) -> "Parts | None":
        last_step = int(self.log.survey.steps.high)
        if self.log.is_long_run or not (clocks and last_step):
            return None
        schema = replace(self.log.schema, clocks=clocks, clock_limit=last_step)
        pieces = ChangedPieces(self.passes.pieces, partial(with_clocks, schema), schema)
        request = replace(self.request, given=None, schema=None)
        log, passes = surveyed(pieces, (), self.settings, request)
        log = _with_notes(log, self.log.totals.notes)
        return replace(
            self, log=log, passes=passes, uncut=passes.pieces, request=request, own_valuations={}
        )


def _amended(
    pieces: OpenedPieces, log: Log, passes: Passes, request: Request
) -> tuple[Log, Passes]:
    """Survey a log of episodes again, if it would mislead as it was read."""
    settings = passes.layout.settings
    amended: Pieces = pieces
    notes = pieces.notes
    if RESUMES in log.pool.columns and not pieces.is_split:
        amended = ChangedPieces(amended, without_resumed_starts, pieces.schema)
    if successors := Successors.if_needed(log):
        amended = ChangedPieces(amended, successors, log.schema)
        notes += (Note("sentence", (_BORROWED,)),)
    if amended is pieces:
        return log, passes
    log, passes = surveyed(amended, notes, settings, request)
    if successors:
        log = _with_notes(log, tuple(x for x in log.totals.notes if x.kind != "no_last_state"))
    return log, passes


def _with_notes(log: Log, notes: tuple[Note, ...]) -> Log:
    return replace(log, totals=replace(log.totals, notes=notes))


def _range_of_returns(log: Log, settings: Settings) -> tuple[float, float]:
    """A cut-off episode goes on with the mean reward."""
    sample, sources = log.sample, log.sample.sources
    if not len(sources):
        return log.bounds
    steps = steps_worth(float(sample.discounts[sources].mean()), settings.stages)
    mean_reward = weighted.mean(sample.rewards[sources], sample.sample_weights[sources])
    level = (mean_reward * steps).nan_to_num(0, 0, 0)
    returns = held_out.returns_from(sample, level.expand(len(sample)), settings.stages)
    return float(returns.min()), float(returns.max())
