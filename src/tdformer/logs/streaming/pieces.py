"""A log as a sequence of pieces, from memory or from files."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tdformer.logs.assembly import assemble
from tdformer.logs.columns import Flags, Integers
from tdformer.logs.columns.exogenous import exogenous_places
from tdformer.logs.columns.roles import FOR_POLICIES
from tdformer.logs.columns.states import StateField, StateSchema, as_labels
from tdformer.logs.columns.table import Columns
from tdformer.logs.episodes.endings import Excerpt
from tdformer.logs.episodes.leaks import JUDGED_ROWS
from tdformer.logs.formats.sources import can_seek
from tdformer.logs.formulas.formula import Formula
from tdformer.logs.limits import Sizes
from tdformer.logs.notes import Note
from tdformer.logs.streaming.history import with_history, with_labels
from tdformer.logs.streaming.piece import Piece
from tdformer.logs.streaming.plan import Plan, Span
from tdformer.logs.streaming.rows import FileRows, stitched
from tdformer.logs.trajectories import FEW_RUNS, Origin, Trajectories, has_reward
from tdformer.support.cluster import cluster_threads
from tdformer.support.parallel import added, each_job
from tdformer.support.progress import progress_bar

_Sum = TypeVar("_Sum")

# More jobs would even out the load further, but each sends back sums of the same size.
_JOBS_PER_THREAD = 2
_JUDGED_LATER = 2**13  # rows of each piece but the first; more would double the time of reading


@dataclass(frozen=True)
class MemoryPieces:
    """These are the pieces of a log in memory.

    `is_part` says that the episodes are a worker's share of a large log.

    The `added` fields are spare text columns, which `for_policies` puts in the state.
    """

    log: Trajectories
    history: int
    sizes: Sizes
    is_part: bool = False
    added: tuple[StateField, ...] = ()

    @property
    def rows(self) -> int:
        return len(self.log)

    @property
    def schema(self) -> StateSchema:
        own = self.log._schema
        return replace(own, fields=own.fields + self.added, history=self.history)

    @property
    def roles(self) -> dict[str, str]:
        """Return each column's role, in the order of the source."""
        return self.origin.roles

    def for_policies(self) -> "MemoryPieces":
        spare = {k: x for k, x in self.log._spare.items() if self.roles.get(k) == FOR_POLICIES}
        fields = (StateField.added(k, Counter(as_labels(x).tolist())) for k, x in spare.items())
        return replace(self, added=tuple(fields))

    @property
    def options(self) -> dict[str, Any]:
        return self.origin.options

    @property
    def notes(self) -> tuple[Note, ...]:
        """Return the notes on the whole log. Each piece may have more."""
        return self.log._notes

    @property
    def files(self) -> tuple[Path, ...]:
        return self.origin.files

    @property
    def has_actions(self) -> bool:
        return self.log.actions is not None

    @property
    def formulas(self) -> dict[int, Formula]:
        """Return the formulas by amount: 0 is the reward or cost, and then come the outcomes."""
        return self.origin.formulas

    @property
    def exogenous(self) -> tuple[int, ...] | None:
        """Return the named exogenous columns' places in one observation. None leaves them open."""
        return exogenous_places(self.schema, self.options.get("exogenous"))

    @property
    def has_reward(self) -> bool:
        return has_reward(self.options)

    @property
    def is_split(self) -> bool:
        """Tell whether the episodes are the parts of a few long runs, between their breaks."""
        return self.origin.runs is not None and self.origin.runs < FEW_RUNS

    @property
    def origin(self) -> Origin:
        return self.log._origin

    @property
    def groups(self) -> Integers:
        """Return each row's independent unit, numbered from 0."""
        return self.log._groups

    @property
    def is_one_piece(self) -> bool:
        return self.rows <= self.sizes.small_rows and not self.is_part

    def checked(self) -> "MemoryPieces":
        """Return the pieces for passes after the first, which need no notes."""
        return self

    def among(self, episodes: Flags | slice) -> "MemoryPieces":
        """Return the pieces of some whole episodes, given their rows."""
        return replace(self, log=self.log._rows(episodes))

    def halves(self, rng: np.random.Generator) -> list["MemoryPieces"]:
        """Split the log at random, with each independent unit in one half."""
        first = rng.permutation(int(self.groups.max()) + 1)[self.groups] % 2 == 0
        return [self.among(rows) for rows in (first, ~first)]

    def halves_in_time(self, blocks: int) -> list["MemoryPieces"]:
        """Split long runs into that many blocks of rows, which go to the halves in turn."""
        is_first = np.arange(self.rows) * blocks // self.rows % 2 == 0
        truncated = self.log.truncated | np.append(is_first[1:] != is_first[:-1], False)
        cut = replace(self, log=replace(self.log, truncated=truncated))
        return [cut.among(rows) for rows in (is_first, ~is_first)]

    def whole(self) -> Piece:
        return self._piece(self.log)

    def split(self, count: int) -> list["MemoryPieces"]:
        """Split the log into about equal parts, which have the same pieces between them."""
        if self.is_one_piece:
            return [self]
        edges = self._edges()
        cuts = edges[np.unique(np.linspace(0, len(edges) - 1, count + 1).astype(int))]
        return [replace(self.among(slice(*part)), is_part=True) for part in pairwise(cuts)]

    def __iter__(self) -> Iterator[Piece]:
        for part in pairwise(self._edges()):
            yield self._piece(self.log._rows(slice(*part)))

    def _edges(self) -> Integers:
        size = self.rows if self.is_one_piece else self.sizes.rows_in_piece(len(self.schema.names))
        stops, edges = np.flatnonzero(self.log.terminated | self.log.truncated) + 1, [0]
        while edges[-1] < self.rows:
            edges.append(stops[stops.searchsorted(min(edges[-1] + size, self.rows))])
        return np.array(edges)

    def _piece(self, log: Trajectories) -> Piece:
        # A large log's rows are numbered as in its source, as they are when it is streamed. A
        # small one's are numbered once sorted, so that their order in the source does not matter.
        rows = np.arange(len(log)) if self.is_one_piece else log._origin.rows
        return replace(
            Piece.of(with_history(with_labels(log, self.added), self.history), rows), notes=()
        )


@dataclass(frozen=True)
class FilePieces:
    plan: Plan
    spans: Sequence[Span]
    history: int
    added: tuple[StateField, ...] = ()
    is_checked: bool = False

    @property
    def rows(self) -> int:
        return self.spans[-1].stop - self.spans[0].start

    @property
    def schema(self) -> StateSchema:
        own = self.plan.reader.schema
        return replace(own, fields=own.fields + self.added, history=self.history)

    @property
    def roles(self) -> dict[str, str]:
        return (
            dict.fromkeys(self.plan.reader.example.names, "") | self.plan.reader.roles.by_column()
        )

    def for_policies(self) -> "FilePieces":
        return replace(self, added=self.plan.added)

    @property
    def options(self) -> dict[str, Any]:
        return self.plan.reader.options.given()

    @property
    def notes(self) -> tuple[Note, ...]:
        return self.plan.notes

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(file.path.resolve() for file in self.plan.files)

    @property
    def has_actions(self) -> bool:
        return bool(self.plan.reader.roles.action)

    @property
    def formulas(self) -> dict[int, Formula]:
        """Return the formulas by amount: 0 is the reward or cost, and then come the outcomes."""
        return self.plan.reader.formulas

    @property
    def exogenous(self) -> tuple[int, ...] | None:
        """Return the named exogenous columns' places in one observation. None leaves them open."""
        return exogenous_places(self.schema, self.options.get("exogenous"))

    @property
    def has_reward(self) -> bool:
        return has_reward(self.options)

    @property
    def is_split(self) -> bool:
        """Tell whether the episodes are the parts of a few long runs, between their breaks."""
        return self.plan.breaks is not None and self.plan.runs_given < FEW_RUNS

    @property
    def is_one_piece(self) -> bool:
        return False

    def checked(self) -> "FilePieces":
        return replace(self, is_checked=True)

    def split(self, count: int) -> list["FilePieces"]:
        """Split the log into about equal parts. A file that cannot seek is not shared out."""
        starts = np.array([span.start for span in self.spans])
        files = np.searchsorted(self.plan.edges, starts, side="right") - 1
        seeks = np.array([can_seek(file.path) for file in self.plan.files])[files]
        allowed = np.flatnonzero(seeks | np.append(True, np.diff(files) > 0))
        share = (starts[allowed] - starts[0]) * count // self.rows
        cuts = allowed[np.unique(share, return_index=True)[1]].tolist()
        return [replace(self, spans=self.spans[a:b]) for a, b in pairwise([*cuts, len(self.spans)])]

    def __iter__(self) -> Iterator[Piece]:
        with closing(_OpenFiles(self.plan)) as files:
            for span in self.spans:
                if len(piece := self._piece(files, span)):
                    yield piece

    def _piece(self, files: "_OpenFiles", span: Span) -> Piece:
        plan, reader = self.plan, self.plan.reader
        # A part of an episode also needs the history before it, and the next state after it.
        before = min(span.steps_before, self.history - 1)
        columns = files.read(span.start - before, span.stop + span.ends_midway)
        judged = 0 if self.is_checked else _JUDGED_LATER if span.start else JUDGED_ROWS
        excerpt = Excerpt(plan.lengths, span.stop == plan.edges[-1], span.ends_midway, judged)
        broken = plan.breaks.among(span.start - before, span.stop + 1) if plan.breaks else None
        log = assemble(columns, reader.roles, reader.options, reader.schema, excerpt, broken)
        log, rows = with_labels(log, self.added), log._origin.rows + span.start - before
        piece = Piece.of(with_history(log, self.history), rows, span.steps_before - before)
        if span.steps_before or span.ends_midway:
            piece = piece[(rows >= span.start) & (rows < span.stop)]
        if span.ends_midway and span.stop - 1 in piece.row[-1:]:
            piece.terminated[-1], piece.last[-1] = False, True
        return piece


@dataclass(frozen=True)
class ChangedPieces:
    """Each piece of the `source` goes through `change`, which gives it that `schema`."""

    source: "Pieces"
    change: Callable[[Piece], Piece]
    schema: StateSchema

    @property
    def rows(self) -> int:
        return self.source.rows

    @property
    def roles(self) -> dict[str, str]:
        return self.source.roles

    @property
    def formulas(self) -> dict[int, Formula]:
        return self.source.formulas

    @property
    def exogenous(self) -> tuple[int, ...] | None:
        return self.source.exogenous

    @property
    def has_reward(self) -> bool:
        return self.source.has_reward

    @property
    def is_split(self) -> bool:
        return self.source.is_split

    @property
    def is_one_piece(self) -> bool:
        return self.source.is_one_piece

    def checked(self) -> "ChangedPieces":
        return replace(self, source=self.source.checked())

    def split(self, count: int) -> list["ChangedPieces"]:
        return [replace(self, source=part) for part in self.source.split(count)]

    def __iter__(self) -> Iterator[Piece]:
        return map(self.change, self.source)


OpenedPieces = MemoryPieces | FilePieces
Pieces = OpenedPieces | ChangedPieces


def one_pass(
    title: str, work: Callable[[Iterable[Piece]], _Sum], pieces: Pieces, progress: bool
) -> _Sum:
    """Make one pass, here or on the cluster in use, where the workers' results are added."""
    if threads := cluster_threads():
        parts: list[Pieces] = [*pieces.split(_JOBS_PER_THREAD * threads)]
        return added(each_job(title, work, parts, progress))

    with progress_bar(title, pieces.rows, progress) as advance:

        def counted() -> Iterator[Piece]:
            for piece in pieces:
                yield piece
                advance(len(piece))

        return work(counted())


class _OpenFiles:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._open: dict[int, FileRows] = {}

    def read(self, start: int, stop: int) -> Columns:
        plan, reader = self._plan, self._plan.reader
        first, last = np.searchsorted(plan.edges, [start, stop - 1], side="right") - 1
        for passed in [i for i in self._open if i < first]:
            self._open.pop(passed).close()
        ranges = []
        for i in range(first, last + 1):
            if i not in self._open:
                self._open[i] = FileRows(
                    plan.files[i], reader.options, reader.sizes, reader.example
                )
            edge = int(plan.edges[i])
            block = self._open[i].read(max(start - edge, 0), stop - edge)
            plan.files[i].check()
            assert block is not None
            ranges.append((block.columns, range(block.rows)))
        if len(plan.files) == 1:
            return ranges[0][0]
        columns = stitched(ranges, reader.place).columns
        runs = np.repeat(plan.runs[first : last + 1], [len(rows) for _, rows in ranges])
        columns.files, columns.files_are_apart = lambda: runs, True
        return columns

    def close(self) -> None:
        for rows in self._open.values():
            rows.close()
