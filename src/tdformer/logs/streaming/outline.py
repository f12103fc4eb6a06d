"""One look through a file's ids, steps and flags, for where it can be cut."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns import Flags, Integers
from tdformer.logs.columns.roles import Roles
from tdformer.logs.columns.states import StateSchema, as_labels
from tdformer.logs.columns.table import Columns, Spelling
from tdformer.logs.episodes.boundaries import Marks, changes, differ, restarts, row_ids
from tdformer.logs.episodes.breaks import MARGIN, Signs, Watch
from tdformer.logs.episodes.gaps import times_between
from tdformer.logs.formats.folders import concatenated
from tdformer.logs.formulas.formula import Formula
from tdformer.logs.limits import Sizes
from tdformer.logs.notes import Note, joined
from tdformer.logs.options import ReadOptions
from tdformer.logs.streaming.rows import File, FileRows, Header
from tdformer.support.hashing import Hashes, hash_rows

_WATCHED = 2**16
_BEHIND = 2  # rows that decide whether an episode starts


@dataclass(frozen=True)
class Reader:
    """A reader holds what the first rows and the user's options have settled for the log."""

    place: str
    example: Header
    roles: Roles
    options: ReadOptions
    schema: StateSchema
    sizes: Sizes
    window: int
    notes: tuple[Note, ...]
    formulas: dict[int, Formula]
    watch: Watch | None


@dataclass
class Outline:
    """An outline says where one file can be cut. Rows are counted within the file.

    Attributes:
        starts: rows at which an episode surely starts: the first and last in each window.
        lengths: the least and the most, of the episodes between two such starts.
        edges: the first and the last row, of the columns that tell if an episode goes on.
        runs: (id, first step) of each run of one id, as hashes. Of many, those of the lowest ids.
        steps: the lowest hashes of its steps, if it has no ids.
        spare: how often each label occurs, of the text that joins the state of other policies.
        signs: of gaps in its clock and of hangs.
        is_unsorted: a clock goes back within one id, so that those cannot be trusted.
        goes_back: a step does not advance, within one id.
    """

    rows: int = 0
    episodes: int = 1
    starts: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    edges: dict[str, NDArray[Any]] = field(default_factory=dict)
    spelling: Spelling = field(default_factory=Spelling)
    runs: Hashes = field(default_factory=lambda: np.empty((0, 2), np.uint64))
    first_run: Hashes | None = None
    steps: Hashes = field(default_factory=lambda: np.empty((0, 1), np.uint64))
    strides: list[float] = field(default_factory=list)
    signs: Signs = field(default_factory=Signs)
    is_unsorted: bool = False
    goes_back: bool = False
    has_flags: bool = False
    labels: dict[str, set[str]] = field(default_factory=dict)
    spare: dict[str, Counter[str]] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()


def outline_file(reader: Reader, file: File) -> Outline:
    found = Outline()
    with closing(FileRows(file, reader.options, reader.sizes, reader.example)) as rows:
        for start in count(0, reader.window):
            if reader.watch:
                _add_signs(found, reader, reader.watch, rows, start)
            first = max(start - _BEHIND, 0)
            block = rows.read(first, start + reader.window + 1)
            if block is None or first + block.rows <= start:
                break
            own = slice(start - first, min(start - first + reader.window, block.rows))
            _add_window(found, reader, block.columns, own)
        found.notes = joined(rows.notes)
    return found


def watched(hashes: Hashes) -> Hashes:
    """Return the rows that are lowest in the first column.

    Equal ones are all kept, or all dropped.
    """
    return hashes[np.argsort(hashes[:, 0], kind="stable")[:_WATCHED]]


def has_repeats(hashes: Hashes) -> bool:
    return len(np.unique(hashes, axis=0)) < len(hashes)


def _add_window(found: Outline, reader: Reader, columns: Columns, own: slice) -> None:
    """Add a window of rows to the outline.

    `own` leaves out the rows that the windows before and after also hold.
    """
    roles, offset = reader.roles, found.rows - own.start
    _add_edges(found, reader, columns, own)
    _add_labels(found, reader, columns)
    for name in roles.labels:
        found.spare.setdefault(name, Counter()).update(as_labels(columns.array(name)[own]).tolist())

    size = len(columns.array(roles.reward))
    new_id = changes(ids := row_ids(columns, roles))
    steps = columns.moments(roles.step, needed=False) if roles.step else np.zeros(size)
    back = restarts(steps) & ~new_id & bool(roles.step)
    arriving = reader.options.arriving
    marks = Marks.read(columns, roles, new_id | back, arriving=arriving, is_excerpt=True)
    starts = np.append(False, marks.last[:-1])
    if roles.next_state and not (roles.episode or roles.leak or starts[own].any()):
        starts = _jumps(columns, roles)
    for name in filter(None, (roles.episode, roles.group)):
        # A row with no id spoils the episodes on both sides, so they stay together.
        nameless = columns.missing(name)
        starts &= ~(nameless | np.append(False, nameless[:-1]))
    _add_starts(found, np.flatnonzero(starts[own]) + own.start + offset)

    new_id[0] = not found.rows
    runs = np.column_stack([ids, hash_rows(steps)])[own][new_id[own]]
    found.first_run = runs[0] if found.first_run is None else found.first_run
    found.runs = watched(np.concatenate([found.runs, runs]))
    if roles.step and not roles.episode:
        found.steps = watched(np.concatenate([found.steps, hash_rows(steps[own])[:, None]]))
    if size > 1:
        found.strides.append(float(np.median(np.diff(steps))))
    found.goes_back |= bool(back[own].any()) or _clock_goes_back(columns, roles)
    found.has_flags |= bool(marks.flagged.any())
    found.rows = offset + own.stop


def _add_signs(found: Outline, reader: Reader, watch: Watch, rows: FileRows, start: int) -> None:
    """Add the signs of breaks in the window that begins at the row `start`."""
    first, roles = max(start - MARGIN, 0), reader.roles
    if not (block := rows.read(first, start + reader.window + MARGIN)):
        return
    columns, own = block.columns, slice(start - first, start - first + reader.window)
    new_run = changes(row_ids(columns, roles))
    if roles.step:
        new_run |= restarts(columns.moments(roles.step, needed=False))
    marks = Marks.read(columns, roles, new_run, arriving=reader.options.arriving, is_excerpt=True)
    order, goes_on = np.arange(block.rows), ~marks.last
    found.signs.extend(watch.signs(columns, order, goes_on, own), first)
    if roles.clock and watch.rhythm:
        found.is_unsorted |= bool((times_between(columns, roles.clock, order, goes_on) < 0).any())


def _clock_goes_back(columns: Columns, roles: Roles) -> bool:
    """Tell whether a clock runs backward, in a log without ids.

    Without ids, it may move a row anywhere. With them, each piece puts its own in order.
    """
    if not roles.clock or roles.episode:
        return False
    return bool((np.diff(columns.moments(roles.clock, needed=False)) < 0).any())


def _jumps(columns: Columns, roles: Roles) -> Flags:
    schema = StateSchema.infer(columns, roles.state, roles.next_state)
    now = schema.encode(columns, roles.state, needed=False)
    after = schema.encode(columns, roles.next_state, needed=False)
    return np.append(False, differ(after[:-1], now[1:]))


def _add_starts(found: Outline, starts: Integers) -> None:
    if not len(starts):
        return
    lengths = [*found.lengths, *np.diff([*found.starts[-1:], *starts]).tolist()]
    found.lengths = [min(lengths), max(lengths)] if lengths else []
    found.starts += sorted({int(starts[0]), int(starts[-1])})
    found.episodes += len(starts)


def _add_edges(found: Outline, reader: Reader, columns: Columns, own: slice) -> None:
    roles, found.spelling = reader.roles, columns.spelling
    names = [roles.reward, roles.episode, roles.group, roles.step, roles.start, *roles.end_flags]
    if roles.next_state and not roles.step:
        names += [*roles.state, *roles.next_state]
    for name in filter(None, names):
        array = columns.array(name)
        first = found.edges.get(name, array)[:1]
        found.edges[name] = concatenated([first, array[own][-1:]])


def _add_labels(found: Outline, reader: Reader, columns: Columns) -> None:
    roles = reader.roles
    paired = roles.next_state if len(roles.next_state) == len(roles.state) else roles.state
    for state, following in zip(reader.schema.logged, paired, strict=True):
        for name in {state.name, following} if state.categories is not None else ():
            cells = np.unique(columns.array(name)).astype(str)
            found.labels.setdefault(state.name, set()).update(cells.tolist())
