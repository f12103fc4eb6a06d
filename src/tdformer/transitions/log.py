"""What the survey found of a log, and the means to make further passes over it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from tdformer.logs.columns import Integers
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.loading import NO_TRANSITIONS
from tdformer.logs.notes import Note
from tdformer.logs.streaming.piece import Piece
from tdformer.logs.streaming.pieces import Pieces, one_pass
from tdformer.logs.streaming.plan import STRETCH
from tdformer.logs.streaming.segments import mean_weight
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import (
    BLOCKS,
    FOLDS,
    MOST_UNITS,
    NEGLIGIBLE_DISCOUNT,
    PROBES,
    ROUNDING,
    SMALL_TABLE,
)
from tdformer.support.cluster import cluster_threads
from tdformer.support.messages import InputError, option
from tdformer.transitions import weighted
from tdformer.transitions.actions import ActionSpace, action_space
from tdformer.transitions.batch import Batch
from tdformer.transitions.layout import UNPOOLED, Layout
from tdformer.transitions.long_runs import Cutting
from tdformer.transitions.survey import Survey, drawn_stretches, survey
from tdformer.transitions.totals import Range, Totals, steps_worth

_Sum = TypeVar("_Sum")


@dataclass(frozen=True, kw_only=True)
class Request:
    """A request says what a survey must provide for, beyond the logging policy's own value.

    Attributes:
        with_actions: another policy is to be valued, so the actions are read.
        given: the states to average over, in place of the episodes' first.
        earlier: the totals of the logs that this one is added to.
        dealt: as in the layout of a fit to this log's first groups, which then keep their folds.
        schema, stretch: those of an earlier result whose features are used. The schema admits
            this log's labels too.
        weight_unit: that of the earlier logs, so that all sample weights are on one scale.
        cutting: that of an earlier log or of a whole one, which this one gets too.
        exogenous: the places of those columns, as a whole log shows them.
        for_memory: policies with memory are to be valued, which only a learned model rolls out.
    """

    with_actions: bool = False
    given: Tensor | None = None
    earlier: Totals | None = None
    dealt: tuple[int, ...] = ()
    schema: StateSchema | None = None
    stretch: int = STRETCH
    weight_unit: float | None = None
    exogenous: tuple[int, ...] | None = None
    for_memory: bool = False
    cutting: Cutting | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Log:
    """A surveyed log is plain data, of a size that does not grow with it.

    Attributes:
        totals: with those of any earlier logs.
        sample: whole stretches of episodes. Of a small log, it is all of it, and so is the pool.
        pool: single transitions.
        firsts: a batch with the first states of as many episodes as are at hand.
        can_hold_out: false for a fold that has none of the transitions, or all.
        discount: that of a step of the mean duration.
        bounds: the values that the logged rewards allow.
        noise: the size of the rounding errors in a value.
        is_cost: lower is better.
        outcomes: the names of the amounts after the reward.
        cutting, runs: if the episodes are cut from long runs, how, and from how many.
    """

    schema: StateSchema
    survey: Survey
    totals: Totals
    actions: ActionSpace | None
    given: Tensor | None
    sample: Batch
    pool: Batch
    firsts: Batch
    can_hold_out: list[bool]
    discount: float
    bounds: tuple[float, float]
    noise: float
    is_cost: bool
    outcomes: tuple[str, ...]
    cutting: Cutting | None = None
    runs: int = 0

    def of_outcome(self, amount: int, settings: Settings) -> "Log":
        """Return the log with that amount in the reward's place, in its totals and its sample.

        An outcome that is 0 throughout may only be rare, so it is taken for a flag that can be 1.
        """
        totals = self.totals.of_outcome(amount)
        if self.never_shows(amount):
            flag = Range.of(np.arange(2.0))
            final = flag if totals.terminates else totals.final
            totals = replace(totals, ongoing=flag, final=final)
        return replace(
            self,
            survey=replace(self.survey, totals=totals),
            totals=totals,
            sample=replace(self.sample, rewards=self.sample.amounts[:, amount]),
            bounds=totals.value_bounds(settings.gamma, settings.stages),
            noise=_rounding_noise(totals, self.discount, settings),
        )

    def start_tokens(self) -> Tensor:
        """Return tokens of `firsts` to play episodes out from, each of which counts alike."""
        tokens = self.firsts.starts.token
        return weighted.in_proportion(self.firsts, tokens, len(tokens))

    def never_shows(self, amount: int) -> bool:
        """Tell whether the amount is a further outcome that is 0 throughout."""
        return bool(amount) and not self.totals.of_outcome(amount).largest_reward

    @property
    def is_long_run(self) -> bool:
        return self.cutting is not None

    @property
    def amounts(self) -> int:
        return 1 + len(self.outcomes)

    @property
    def has_durations(self) -> bool:
        durations = self.totals.durations
        return bool(self.totals.timed and not durations.low == durations.high == 1)

    @property
    def has_ids(self) -> bool:
        """Tell whether an observation is one small whole number, and so may be a name."""
        is_one_whole_number = self.schema.width == 1 and self.schema.fields[0].whole
        has_few_values = 2 < len(self.survey.first_column) <= SMALL_TABLE
        return is_one_whole_number and has_few_values and bool(self.totals.states.low[0] >= 0)

    @property
    def propensities(self) -> str | None:
        """Return the column of the logged propensities, quoted, if the log has sound ones."""
        subjects = {note.kind: note.subjects for note in self.totals.notes}
        usable = "propensities" in subjects and "unused_propensities" not in subjects
        return subjects["propensities"][0] if usable else None


@dataclass(frozen=True, eq=False)
class Passes:
    """Passes are the means to go over a log again, batch by batch.

    Attributes:
        kept: one batch with all that a pass reads, if that fits in memory.
        sample: what is solved in these passes is checked on this batch.
        episodes: the sum of the sample weights of the episodes that start in what a pass reads.
        share: the part of the log's stretches that a pass reads.
    """

    pieces: Pieces
    layout: Layout
    kept: Batch | None
    sample: Batch
    episodes: float
    share: float = 1.0

    def run(self, title: str, work: Callable[[Iterable[Batch]], _Sum]) -> _Sum:
        """Make one pass, and return what `work` gives for its batches.

        On a cluster, workers run `work` on their shares, and the results are added.
        """
        if self.kept is not None and (self.share < 1 or not cluster_threads()):
            return work([self.kept])
        on_pieces = partial(_on_batches, self.layout, self.share, work)
        return one_pass(title, on_pieces, self.pieces, self.layout.settings.progress)

    def drawn(self, rows: int) -> Piece:
        """Draw about that many rows in whole stretches, which takes a pass."""
        work = partial(drawn_stretches, self.layout, rows / self.pieces.rows)
        parts = one_pass("Sampling the log", work, self.pieces, self.layout.settings.progress)
        return Piece.concatenate(parts)


def surveyed(
    pieces: Pieces, notes: tuple[Note, ...], settings: Settings, request: Request
) -> tuple[Log, Passes]:
    """Make the first pass. `notes` are those on the whole log."""
    layout = _layout_for_survey(pieces, settings, request)
    found = _first_pass(pieces, layout, request)
    totals = replace(found.totals, notes=notes + found.totals.notes + found.copies.notes())
    if request.earlier:
        totals = request.earlier + totals
    discount = _discount_of_a_step(totals, settings)
    layout = _settled(layout, found, totals, request)

    whole = layout.batch(next(iter(pieces))) if pieces.is_one_piece else None

    def as_batch(drawn: list[Piece]) -> Batch:
        """A draw that has every row is the whole log's batch, and shares what that remembers."""
        if whole is not None and len(drawn[0]) == pieces.rows:
            return whole
        return layout.batch(Piece.concatenate(drawn))

    sample = as_batch(found.sample)
    log = Log(
        schema=layout.schema,
        survey=found,
        totals=totals,
        actions=layout.actions,
        given=request.given,
        sample=sample,
        pool=as_batch(found.pool),
        firsts=_batch_of_starts(found, sample, layout),
        can_hold_out=_can_hold_out(found, totals, layout),
        discount=discount,
        bounds=totals.value_bounds(settings.gamma, settings.stages),
        noise=_rounding_noise(totals, discount, settings),
        is_cost="cost" in pieces.roles.values(),
        outcomes=tuple(found.pool[0].outcomes),
    )
    passes = Passes(
        pieces=pieces.checked(),
        layout=layout,
        kept=whole,
        sample=sample,
        episodes=totals.weights.episodes,
    )
    return log, passes


def spaced(count: int) -> Tensor:
    """Return indices that are evenly spaced among that many, and enough to check a fit on."""
    return torch.arange(0, count, count // PROBES + 1)


def _layout_for_survey(pieces: Pieces, settings: Settings, request: Request) -> Layout:
    """Return a layout whose stretches are short enough to be the units, should that be needed."""
    rows_before = request.earlier.rows if request.earlier else 0
    rows_in_a_block = max((rows_before + pieces.rows) // BLOCKS, 1)
    # A power of 2, so that it divides the lengths at which long episodes are cut into pieces.
    short_stretch = 2 ** int(math.log2(rows_in_a_block))
    return Layout(
        settings=settings,
        schema=request.schema or pieces.schema,
        rows_before=rows_before,
        stretch=min(short_stretch, request.stretch),
        weight_unit=request.weight_unit or mean_weight(pieces, settings.progress),
    )


def _first_pass(pieces: Pieces, layout: Layout, request: Request) -> Survey:
    work = partial(survey, layout, pieces.rows, request.with_actions)
    found = one_pass("Sampling the log", work, pieces, layout.settings.progress)
    if not found.totals.transitions:
        cause, remedy = NO_TRANSITIONS
        raise InputError(f"In the log, {cause}. {remedy}.")
    return found


def _settled(layout: Layout, found: Survey, totals: Totals, request: Request) -> Layout:
    """Complete the layout with what the survey found: the units, their folds, and the actions."""
    by_group = len(totals.groups) >= FOLDS
    if by_group:
        stretch = request.stretch
        units = len(totals.groups)
        dealt = np.array(request.dealt) if request.dealt else _dealt(found.group_sizes)
    else:
        stretch = layout.stretch
        units = totals.rows // stretch
        dealt = _dealt(found.stretch_sizes)
    return replace(
        layout,
        stretch=stretch,
        by_group=by_group,
        modulus=UNPOOLED if units <= MOST_UNITS else MOST_UNITS,
        dealt=dealt.astype(np.int8),
        actions=action_space(found.action_labels, found.pool, layout.settings),
        by_episode=found.totals.episodes <= MOST_UNITS,
    )


def _dealt(sizes: Integers) -> Integers:
    """Deal units round the folds in order of size, so that the folds come out about equal."""
    rank = np.argsort(-sizes, kind="stable").argsort()
    return rank % FOLDS


def _can_hold_out(found: Survey, totals: Totals, layout: Layout) -> list[bool]:
    assert layout.dealt is not None
    unit_sizes = found.group_sizes if layout.by_group else found.stretch_sizes
    fold_sizes = np.bincount(layout.dealt, weights=unit_sizes, minlength=FOLDS)
    return [0 < size < totals.transitions for size in fold_sizes.tolist()]


def _batch_of_starts(found: Survey, sample: Batch, layout: Layout) -> Batch:
    """Return the sample, unless the survey drew the first rows of more episodes than it has."""
    ends = found.ends.rows
    first_rows = ends[ends.step == 0]
    return sample if len(sample.starts.token) >= len(first_rows) else layout.batch(first_rows)


def _rounding_noise(totals: Totals, discount: float, settings: Settings) -> float:
    """Return how far rounding may move a value, in proportion to the largest possible one."""
    steps = steps_worth(discount, settings.stages)
    if steps == math.inf:
        steps = totals.rows / totals.episodes
    return ROUNDING * totals.largest_reward * steps


def _discount_of_a_step(totals: Totals, settings: Settings) -> float:
    """Return the discount over the mean duration, or refuse one in units far from a step."""
    duration = totals.time / totals.timed if totals.timed else 1
    discount: float = settings.gamma**duration
    is_too_long = discount < NEGLIGIBLE_DISCOUNT < settings.gamma
    # `stages` drops a horizon that γ itself leaves nothing of, though short steps may reach it.
    dropped_horizon = None if settings.stages else settings.horizon
    is_too_short = dropped_horizon is not None and discount**dropped_horizon > NEGLIGIBLE_DISCOUNT
    if is_too_long or is_too_short:
        raise InputError(
            f"{option('gamma')} is per unit of the duration, and a step takes {duration:.3g} of "
            f"those. Give both in a {'larger' if is_too_long else 'smaller'} unit, about as long "
            "as a step."
        )
    return discount


def _on_batches(
    layout: Layout, share: float, work: Callable[..., _Sum], pieces: Iterable[Piece]
) -> _Sum:
    if share < 1:
        thinned = (drawn_stretches(layout, share, [piece])[0] for piece in pieces)
        pieces = (piece for piece in thinned if len(piece))
    return work(map(layout.batch, pieces))
