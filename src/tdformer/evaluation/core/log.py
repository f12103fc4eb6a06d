"""A surveyed log, over which estimators make their passes. A small log is one piece."""

import math
from collections.abc import Callable, Hashable, Iterable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from tdformer._cluster import cluster_threads
from tdformer._messages import InputError, option
from tdformer.evaluation.core.actions import action_space
from tdformer.evaluation.core.batch import Batch
from tdformer.evaluation.core.layout import UNPOOLED, Layout
from tdformer.evaluation.core.settings import Settings
from tdformer.evaluation.core.survey import (
    Totals,
    drawn_stretches,
    steps_worth,
    survey,
    totals_by_segment,
)
from tdformer.logs.loading import NO_TRANSITIONS
from tdformer.logs.piece import Piece
from tdformer.logs.segments import Segments
from tdformer.logs.states import StateSchema
from tdformer.logs.streaming.pieces import Pieces, one_pass
from tdformer.logs.streaming.plan import STRETCH

_Sum = TypeVar("_Sum")


@dataclass(frozen=True, eq=False)
class Starts:
    """What a value is the mean over: the first states of some episodes, or else `given` states.

    `ends` are the first and last rows of a sample of those episodes.
    """

    totals: Totals
    ends: Piece
    segment: str | None = None
    given: Tensor | None = None

    @property
    def states(self) -> Tensor:
        logged = torch.from_numpy(self.ends.states[self.ends.step == 0])
        return logged if self.given is None else self.given


class Log:
    """Making one runs the survey.

    Attributes:
        totals: with those of the `earlier` logs, if this one is added to them.
        starts: the whole log's, and then each segment's.
        can_hold_out: false for a fold that has none of the transitions, or all.
        discount: of a step of the mean duration.
        bounds: the values that the logged rewards allow.
        noise: the size of the rounding errors in a value.
        share, episodes: that of the transitions that a pass sees, and the number of each `starts`.
    """

    def __init__(
        self,
        pieces: Pieces,
        settings: Settings,
        *,
        with_actions: bool = False,
        segments: Segments | None = None,
        given: Tensor | None = None,
        schemas: tuple[StateSchema, StateSchema] | None = None,
        earlier: Totals | None = None,
        stretch: int = STRETCH,
    ) -> None:
        """With an earlier result's features, `stretch` is its own, and `schemas` are its own and
        one that admits this log too."""
        self.pieces, self.settings, self.earlier = pieces, settings, earlier
        self._schema_before, self.schema = schemas or (pieces.schema, pieces.schema)
        self.tuning = tuning = settings.tuning
        progress, before = settings.progress, earlier.rows if earlier else 0
        # A power of 2, so that it divides the lengths at which long episodes are cut into pieces.
        short = 2 ** int(math.log2(max((before + pieces.rows) // tuning.least_stretches, 1)))
        layout = Layout(settings, self.schema, before, min(short, stretch))
        work = partial(survey, layout, pieces.rows, with_actions)
        self.survey = found = one_pass("Sampling the log", work, pieces, progress)
        if not found.totals.transitions:
            raise InputError("In the log, {}. {}.".format(*NO_TRANSITIONS))
        own = replace(found.totals, notes=pieces.notes + found.totals.notes)
        own = replace(own, notes=own.notes + found.copies.notes(tuning))
        self.totals = totals = earlier + own if earlier else own

        self.discount = settings.gamma ** (totals.time / totals.timed if totals.timed else 1)
        self._check_unit_of_time()
        steps, ends = steps_worth(self.discount, settings.stages), found.ends.rows
        steps = steps if steps < math.inf else totals.rows / totals.episodes
        self.bounds = totals.value_bounds(settings.gamma, settings.stages)
        self.noise = tuning.rounding * totals.largest_reward * steps
        self.never_ends = settings.gamma == 1 and not (settings.horizon or totals.terminates)
        self.actions = action_space(found.action_labels, found.pool, settings)

        self.starts = [Starts(totals, ends, None, given)]
        if segments:
            count = partial(totals_by_segment, layout, segments)
            parts = one_pass("Counting the segments", count, pieces, progress)
            own_ends = (ends[rows] for rows in segments.masks(ends.episode))
            self.starts += map(Starts, parts, own_ends, segments.titles)

        self.share, self.episodes = 1.0, [x.totals.episodes for x in self.starts]

        # Units go round the folds in order of size, so that the folds come out about equal.
        by_group = len(totals.groups) >= tuning.folds
        sizes = found.sizes[0 if by_group else 1]
        dealt = (np.argsort(-sizes, kind="stable").argsort() % tuning.folds).astype(np.int8)
        self.can_hold_out = [0 < x < totals.transitions for x in np.bincount(dealt, sizes).tolist()]
        units = len(totals.groups) if by_group else totals.rows // layout.stretch
        modulus = UNPOOLED if units <= tuning.most_units else tuning.most_units
        layout = replace(layout, by_group=by_group, modulus=modulus, dealt=dealt)
        layout = replace(layout, stretch=stretch) if by_group else layout
        self.layout = replace(layout, actions=self.actions, segments=segments)

    @cached_property
    def sample(self) -> Batch:
        """Whole stretches, each in its own fold. Of a small log, all of it."""
        return self._drawn(self.survey.sample)

    @cached_property
    def pool(self) -> Batch:
        """Single transitions. Of a small log, all of it."""
        return self._drawn(self.survey.pool)

    @cached_property
    def sampled(self) -> "Log":
        """The same with passes over the `sample` only, if that saves much and has enough starts."""
        share = len(self.sample.sources) / self.totals.transitions
        episodes = [int(mask.sum()) for mask in self.sample.start_sets]
        if share > self.tuning.sampled_share or min(episodes) < self.tuning.few_groups:
            return self
        other = copy(self)
        other.pool, other.share, other.episodes = self.pool, share, episodes
        return other

    def stretches(self, rows: int) -> Batch:
        """About that many rows, as the `sample` has them. It takes a pass."""
        work = partial(drawn_stretches, self.layout, rows / self.pieces.rows)
        return self._drawn(one_pass("Sampling the log", work, self.pieces, self.settings.progress))

    def first_rows(self, starts: Starts) -> Batch:
        rows = starts.ends[starts.ends.step == 0]
        return self.pool.remembered(starts, lambda: self.layout.batch(rows))

    @property
    def summed_transitions(self) -> float:
        return self.share * self.totals.transitions

    @property
    def has_durations(self) -> bool:
        durations = self.totals.durations
        return bool(self.totals.timed and not durations.low == durations.high == 1)

    @property
    def propensities(self) -> str | None:
        """Their column, quoted, if the log has sound ones."""
        subjects = {note.kind: note.subjects for note in self.totals.notes}
        usable = "propensities" in subjects and "unused_propensities" not in subjects
        return subjects["propensities"][0] if usable else None

    @property
    def checked_tokens(self) -> Tensor:
        """Of the pool: evenly spaced, and enough to check a fit's values on."""
        return torch.arange(0, len(self.pool), len(self.pool) // self.tuning.checked_states + 1)

    def recoded(self, states: Tensor) -> Tensor:
        """An earlier result's, with their labels numbered as this log's are."""
        return torch.from_numpy(self.schema.recode(states.numpy(), self._schema_before))

    def run(self, title: str, work: Callable[[Iterable[Batch]], _Sum]) -> _Sum:
        """One pass. On a cluster, workers run `work` on their shares and the results are added."""
        if self.share < 1:
            return work([self.sample])
        if self.pieces.is_one_piece and not cluster_threads():
            return work([self._only_batch])
        on_pieces = partial(_on_batches, self.layout, work)
        return one_pass(title, on_pieces, self.pieces, self.settings.progress)

    def forget(self, key: Hashable) -> None:
        """Frees what the batches that are kept have remembered under it."""
        for batch in filter(None, map(vars(self).get, ("sample", "pool", "_only_batch"))):
            batch.forget(key)

    def _check_unit_of_time(self) -> None:
        settings, least = self.settings, self.tuning.negligible_discount
        is_long = self.discount < least < settings.gamma
        # `stages` drops a horizon that γ itself leaves nothing of.
        is_short = (
            settings.horizon and not settings.stages and self.discount**settings.horizon > least
        )
        if is_long or is_short:
            raise InputError(
                f"{option('gamma')} is per unit of the duration, and a step takes "
                f"{self.totals.time / self.totals.timed:.3g} of those. Give both in a "
                f"{'larger' if is_long else 'smaller'} unit, about as long as a step."
            )

    @cached_property
    def _only_batch(self) -> Batch:
        return self.layout.batch(next(iter(self.pieces)))

    def _drawn(self, parts: list[Piece]) -> Batch:
        if self.pieces.is_one_piece and len(parts[0]) == self.pieces.rows:
            return self._only_batch
        return self.layout.batch(Piece.concatenate(parts))


def _on_batches(layout: Layout, work: Callable[..., _Sum], pieces: Iterable[Piece]) -> _Sum:
    return work(map(layout.batch, pieces))
