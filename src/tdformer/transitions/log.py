"""What the survey found of a log, and the means to make further passes over it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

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
from tdformer.transitions.long_runs import Cutting
from tdformer.transitions.layout import UNPOOLED, Layout
from tdformer.transitions.survey import (
    Range,
    Survey,
    Totals,
    drawn_stretches,
    steps_worth,
    survey,
)

_Sum = TypeVar("_Sum")


@dataclass(frozen=True, kw_only=True)
class Request:
    """A request says what a survey must provide for, beyond the logging policy's own value.

    Attributes:
        given: the states to average over, in place of the episodes' first.
        earlier: the totals of the logs that this one is added to.
        dealt: as in the layout of a fit to this log's first groups, which then keep their folds.
        schema, stretch: those of an earlier result whose features are used. The schema admits
            this log's labels too.
        weight_unit: that of the earlier logs, so that all sample weights are on one scale.
        cutting: that of an earlier log or of a whole one, which this one gets too.
        for_memory: policies with memory are to be valued, which only a learned model rolls out.
    """

    with_actions: bool = False
    given: Tensor | None = None
    earlier: Totals | None = None
    dealt: tuple[int, ...] = ()
    schema: StateSchema | None = None
    stretch: int = STRETCH
    weight_unit: float | None = None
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
        sample = replace(self.sample, rewards=self.sample.amounts[:, amount])
        survey = replace(self.survey, totals=totals)
        scales = _scales(totals, self.discount, settings)
        return replace(self, survey=survey, totals=totals, sample=sample, **scales)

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
        is_one = self.schema.width == 1 and self.schema.fields[0].whole
        is_few = 2 < len(self.survey.first_column) <= SMALL_TABLE
        return is_one and is_few and bool(self.totals.states.low[0] >= 0)

    @property
    def propensities(self) -> str | None:
        """Return the column of the logged propensities, quoted, if the log has sound ones."""
        subjects = {note.kind: note.subjects for note in self.totals.notes}
        usable = "propensities" in subjects and "unused_propensities" not in subjects
        return subjects["propensities"][0] if usable else None


@dataclass(frozen=True, eq=False)
class Passes:
    """Passes go over the stretches that make up that `share` of the pieces.

    A batch that is `kept` has all of those. What is solved on them is checked on the `sample`.
    `episodes` is the sum of the sample weights of those that start in them.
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
    earlier = request.earlier
    schema = request.schema or pieces.schema
    before = earlier.rows if earlier else 0
    # A power of 2, so that it divides the lengths at which long episodes are cut into pieces.
    short = 2 ** int(math.log2(max((before + pieces.rows) // BLOCKS, 1)))
    weight_unit = request.weight_unit or mean_weight(pieces, settings.progress)
    layout = Layout(settings, schema, before, min(short, request.stretch), weight_unit=weight_unit)
    work = partial(survey, layout, pieces.rows, request.with_actions)
    found = one_pass("Sampling the log", work, pieces, settings.progress)
    if not found.totals.transitions:
        raise InputError("In the log, {}. {}.".format(*NO_TRANSITIONS))
    own = replace(found.totals, notes=notes + found.totals.notes + found.copies.notes())
    totals = earlier + own if earlier else own
    discount = _discount_of_a_step(totals, settings)

    # Units go round the folds in order of size, so that the folds come out about equal.
    by_group = len(totals.groups) >= FOLDS
    sizes = found.sizes[0 if by_group else 1]
    dealt = (np.argsort(-sizes, kind="stable").argsort() % FOLDS).astype(np.int8)
    units = len(totals.groups) if by_group else totals.rows // layout.stretch
    layout = replace(
        layout,
        stretch=request.stretch if by_group else layout.stretch,
        by_group=by_group,
        modulus=UNPOOLED if units <= MOST_UNITS else MOST_UNITS,
        dealt=dealt,
        actions=action_space(found.action_labels, found.pool, settings),
        by_episode=own.episodes <= MOST_UNITS,
    )
    if request.dealt and by_group:
        layout = replace(layout, dealt=(dealt := np.array(request.dealt, np.int8)))
    kept = layout.batch(next(iter(pieces))) if pieces.is_one_piece else None
    sample, pool = (
        kept
        if kept is not None and len(x[0]) == pieces.rows
        else layout.batch(Piece.concatenate(x))
        for x in (found.sample, found.pool)
    )
    firsts = found.ends.rows[found.ends.rows.step == 0]
    log = Log(
        schema=schema,
        survey=found,
        totals=totals,
        actions=layout.actions,
        given=request.given,
        sample=sample,
        pool=pool,
        firsts=sample if len(sample.starts.token) >= len(firsts) else layout.batch(firsts),
        can_hold_out=[
            0 < x < totals.transitions for x in np.bincount(dealt, sizes, FOLDS).tolist()
        ],
        discount=discount,
        is_cost="cost" in pieces.roles.values(),
        outcomes=tuple(found.pool[0].outcomes),
        **_scales(totals, discount, settings),
    )
    return log, Passes(pieces.checked(), layout, kept, sample, totals.weights.episodes)


def spaced(count: int) -> Tensor:
    """Return indices that are evenly spaced among that many, and enough to check a fit on."""
    return torch.arange(0, count, count // PROBES + 1)


def _scales(totals: Totals, discount: float, settings: Settings) -> dict[str, Any]:
    steps = steps_worth(discount, settings.stages)
    steps = steps if steps < math.inf else totals.rows / totals.episodes
    noise = ROUNDING * totals.largest_reward * steps
    return {"bounds": totals.value_bounds(settings.gamma, settings.stages), "noise": noise}


def _discount_of_a_step(totals: Totals, settings: Settings) -> float:
    duration = totals.time / totals.timed if totals.timed else 1
    least = NEGLIGIBLE_DISCOUNT
    discount: float = settings.gamma**duration
    is_long = discount < least < settings.gamma
    # `stages` drops a horizon that γ itself leaves nothing of.
    if is_long or (settings.horizon and not settings.stages and discount**settings.horizon > least):
        raise InputError(
            f"{option('gamma')} is per unit of the duration, and a step takes {duration:.3g} of "
            f"those. Give both in a {'larger' if is_long else 'smaller'} unit, about as long as a "
            "step."
        )
    return discount


def _on_batches(
    layout: Layout, share: float, work: Callable[..., _Sum], pieces: Iterable[Piece]
) -> _Sum:
    if share < 1:
        pieces = filter(len, (drawn_stretches(layout, share, [x])[0] for x in pieces))
    return work(map(layout.batch, pieces))
