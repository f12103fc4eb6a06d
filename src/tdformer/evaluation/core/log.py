"""A surveyed log, over which estimators make their passes. A small log is one piece."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import add
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from tdformer._cluster import cluster_threads
from tdformer._messages import InputError
from tdformer._parallel import each_job
from tdformer._progress import progress_bar
from tdformer.evaluation.core.actions import action_space
from tdformer.evaluation.core.batch import Batch
from tdformer.evaluation.core.layout import UNPOOLED, Folds, Hasher, Layout, deal
from tdformer.evaluation.core.segments import Segments, first_values
from tdformer.evaluation.core.settings import Settings
from tdformer.evaluation.core.survey import Counts, Surveyor, Totals, steps_worth
from tdformer.logs.loading import NO_TRANSITIONS
from tdformer.logs.notes import joined
from tdformer.logs.piece import Piece
from tdformer.logs.states import StateSchema
from tdformer.logs.streaming.pieces import Pieces
from tdformer.logs.streaming.plan import STRETCH

_Sum = TypeVar("_Sum")

# More jobs would even out the load further, but each sends back sums of the same size.
_JOBS_PER_THREAD = 2


@dataclass(frozen=True, eq=False)
class Starts:
    """What a value is the mean over: some episodes' first states, or else `given` states.

    `firsts` and `lasts` are rows of a sample of those episodes.
    """

    counts: Counts
    firsts: Piece
    lasts: Piece
    segment: str | None = None
    given: Tensor | None = None


class Log:
    """Making one runs the survey.

    Attributes:
        totals: with those of the `earlier` logs, if this one is added to them.
        starts: the whole log's, and then each segment's.
    """

    def __init__(
        self,
        pieces: Pieces,
        settings: Settings,
        *,
        with_actions: bool = False,
        by: str | None = None,
        given: Tensor | None = None,
        schema: StateSchema | None = None,
        earlier: Totals | None = None,
        stretch: int = STRETCH,
    ) -> None:
        """`schema` and `stretch` are an earlier result's, if its features are to be used."""
        self.pieces, self.settings, self.tuning = pieces, settings, settings.tuning
        self.schema, self.earlier = schema or pieces.schema, earlier
        hasher = Hasher(settings.seed, earlier.counts.rows if earlier else 0)
        # A power of 2, so that it divides the lengths at which long episodes are cut into pieces.
        rows_each = max((hasher.rows_before + pieces.rows) // self.tuning.least_stretches, 1)
        short = min(stretch, 2 ** (rows_each.bit_length() - 1))
        surveyor = Surveyor(settings, self.schema, hasher, pieces.rows, short, with_actions)
        self.survey = found = self._over_pieces("Sampling the log", surveyor.survey)
        if not found.totals.counts.transitions:
            raise InputError("In the log, {}. {}.".format(*NO_TRANSITIONS))
        own = replace(found.totals, notes=joined(pieces.notes + found.totals.notes))
        self.totals = earlier + own if earlier else own

        whole = found.episodes
        self.starts = [Starts(self.totals.counts, whole.firsts.rows, whole.lasts.rows, None, given)]
        segments = None
        if by is not None:
            values = self._over_pieces("Finding the segments", partial(first_values, by))
            segments = Segments.of(values, by, self.tuning)
            parts = self._over_pieces("Counting them", partial(surveyor.by_segment, segments))
            for name, part in zip(segments.names, parts, strict=True):
                self.starts.append(Starts(part.counts, part.firsts.rows, part.lasts.rows, name))

        self.actions = None
        if with_actions:
            self.actions = action_space(found.action_labels, found.pool, settings)
        self.folds = self._folds(hasher, stretch, short)
        self.layout = Layout(settings, self.schema, self.folds, self.actions, segments)

    @property
    def never_ends(self) -> bool:
        settings = self.settings
        return settings.gamma == 1 and settings.horizon is None and not self.totals.rewards.final

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The values that the logged rewards allow."""
        return self.totals.rewards.value_bounds(self.settings.gamma, self.settings.stages)

    @cached_property
    def noise(self) -> float:
        """The size of the rounding errors in a value."""
        steps, counts = steps_worth(self.settings.gamma, self.settings.stages), self.totals.counts
        steps = steps if steps < math.inf else counts.rows / counts.episodes
        return self.tuning.rounding * self.totals.rewards.largest * steps

    @cached_property
    def sample(self) -> Batch:
        """Whole stretches, each in its own fold. Of a small log, all of it."""
        return self._drawn(self.survey.sample)

    @cached_property
    def pool(self) -> Batch:
        """Single transitions. Of a small log, all of it."""
        return self._drawn(self.survey.pool)

    @property
    def checked_tokens(self) -> Tensor:
        """Of the pool: evenly spaced, and enough to check a fit's values on."""
        return torch.arange(0, len(self.pool), len(self.pool) // self.tuning.checked_states + 1)

    def run(self, title: str, work: Callable[[Iterable[Batch]], _Sum]) -> _Sum:
        """One pass. On a cluster, workers run `work` on their shares and the results are added."""
        if self.pieces.is_one_piece and not cluster_threads():
            return work([self._only_batch])
        return self._over_pieces(title, partial(_on_batches, self.layout, work))

    def _over_pieces(self, title: str, work: Callable[[Iterable[Piece]], _Sum]) -> _Sum:
        pieces, progress = self.pieces, self.settings.progress
        if threads := cluster_threads():
            parts: list[Pieces] = [*pieces.split(_JOBS_PER_THREAD * threads)]
            return reduce(add, each_job(title, work, parts, progress))

        with progress_bar(title, pieces.rows, progress) as advance:

            def counted() -> Iterator[Piece]:
                for piece in pieces:
                    yield piece
                    advance(len(piece))

            return work(counted())

    @cached_property
    def _only_batch(self) -> Batch:
        return self.layout.batch(next(iter(self.pieces)))

    def _drawn(self, parts: list[Piece]) -> Batch:
        if self.pieces.is_one_piece and len(parts[0]) == self.pieces.rows:
            return self._only_batch
        return self.layout.batch(Piece.concatenate(parts))

    def _folds(self, hasher: Hasher, stretch: int, short: int) -> Folds:
        tuning, counts = self.tuning, self.totals.counts
        by_group = len(counts.groups) >= tuning.folds
        units = len(counts.groups) if by_group else counts.rows // short
        sizes = self.survey.sizes[0 if by_group else 1]
        dealt = deal(sizes, tuning.folds)
        filled = np.bincount(dealt, sizes, tuning.folds)
        return Folds(
            hasher,
            by_group,
            stretch if by_group else short,
            UNPOOLED if units <= tuning.most_units else tuning.most_units,
            dealt,
            [bool(0 < size < counts.transitions) for size in filled],
        )


def _on_batches(
    layout: Layout, work: Callable[[Iterable[Batch]], _Sum], pieces: Iterable[Piece]
) -> _Sum:
    return work(map(layout.batch, pieces))
