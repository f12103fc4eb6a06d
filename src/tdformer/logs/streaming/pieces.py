"""A log as a sequence of `Trajectories`, from memory or from files."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from tdformer.logs.assembly import assemble
from tdformer.logs.columns import Columns
from tdformer.logs.episodes import Excerpt
from tdformer.logs.history import with_history
from tdformer.logs.sources import can_seek
from tdformer.logs.states import StateSchema
from tdformer.logs.streaming.notes import joined_notes
from tdformer.logs.streaming.plan import Plan, Span
from tdformer.logs.streaming.rows import FileRows, stitched
from tdformer.logs.trajectories import Trajectories

_CELLS, _LEAST_ROWS, _MOST_ROWS = 2**22, 2**13, 2**17


def piece_rows(schema: StateSchema) -> int:
    return min(max(_CELLS // len(schema.names), _LEAST_ROWS), _MOST_ROWS)


@dataclass(frozen=True)
class Piece:
    """Whole episodes or, after `steps_before`, more of an episode that an earlier piece began."""

    log: Trajectories
    steps_before: int = 0


@dataclass(frozen=True)
class MemoryPieces:
    log: Trajectories
    history: int

    @property
    def rows(self) -> int:
        return len(self.log)

    @property
    def schema(self) -> StateSchema:
        return replace(self.log._schema, history=self.history)

    @property
    def options(self) -> dict[str, Any]:
        return self.log._origin.options

    def notes(self, of_pieces: Sequence[str]) -> tuple[str, ...]:
        return self.log.assumptions

    def split(self, count: int) -> list["MemoryPieces"]:
        return [replace(self, log=log) for log in self._cut(-(-self.rows // count))]

    def __iter__(self) -> Iterator[Piece]:
        for log in self._cut(piece_rows(self.schema)):
            yield Piece(with_history(log, self.history))

    def _cut(self, size: int) -> Iterator[Trajectories]:
        stops = np.flatnonzero(self.log.terminated | self.log.truncated) + 1
        cuts = np.unique(stops[np.searchsorted(stops, [*range(size, self.rows, size), self.rows])])
        for start, stop in pairwise([0, *cuts.tolist()]):
            log = self.log._rows(slice(start, stop))
            yield replace(log, warnings=()) if start else log


@dataclass(frozen=True)
class FilePieces:
    plan: Plan
    spans: Sequence[Span]
    history: int

    @property
    def rows(self) -> int:
        return self.spans[-1].stop - self.spans[0].start

    @property
    def schema(self) -> StateSchema:
        return replace(self.plan.reader.schema, history=self.history)

    @property
    def options(self) -> dict[str, Any]:
        return self.plan.reader.options.given()

    def notes(self, of_pieces: Sequence[str]) -> tuple[str, ...]:
        return joined_notes([*self.plan.notes, *of_pieces])

    def split(self, count: int) -> list["FilePieces"]:
        """Into about equal parts. A file that cannot seek is not shared out."""
        starts = np.array([span.start for span in self.spans])
        files = np.searchsorted(self.plan.edges, starts, side="right") - 1
        seeks = np.array([can_seek(file.path) for file in self.plan.files])[files]
        allowed = np.flatnonzero(seeks | np.append(True, np.diff(files) > 0))
        share = (starts[allowed] - starts[0]) * count // self.rows
        cuts = allowed[np.unique(share, return_index=True)[1]].tolist()
        plan = replace(self.plan, spans=[])
        return [
            FilePieces(plan, self.spans[a:b], self.history)
            for a, b in pairwise([*cuts, len(self.spans)])
        ]

    def __iter__(self) -> Iterator[Piece]:
        with closing(_OpenFiles(self.plan)) as files:
            for span in self.spans:
                yield self._piece(files, span)

    def _piece(self, files: "_OpenFiles", span: Span) -> Piece:
        plan, reader = self.plan, self.plan.reader
        # A part of an episode also needs the history before it, and the next state after it.
        first = span.start - min(span.steps_before, self.history - 1)
        columns = files.read(first, span.stop + span.ends_midway)
        excerpt = Excerpt(plan.lengths, span.stop == plan.edges[-1], span.ends_midway)
        log = assemble(columns, reader.roles, reader.options, reader.schema, excerpt)
        log = with_history(log, self.history)
        rows = log._origin.rows + first
        log = replace(log, _origin=replace(log._origin, rows=rows))
        if span.steps_before or span.ends_midway:
            log = log._rows((rows >= span.start) & (rows < span.stop))
        if span.ends_midway:
            log.terminated[-1], log.truncated[-1] = False, True
        return Piece(log, span.steps_before)


Pieces = MemoryPieces | FilePieces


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
                self._open[i] = FileRows(plan.files[i], reader.options, reader.example)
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
