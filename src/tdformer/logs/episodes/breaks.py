"""Breaks in a run, at which the next row is not the next step: gaps in the clock, and hangs.

A log's first rows settle what to `Watch`. All its rows then give `Signs`, at once or a window at
a time, and those decide the `Breaks`. So a streamed log is split just as a loaded one is.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.columns.roles import Roles
from tdformer.logs.columns.table import Columns
from tdformer.logs.episodes.boundaries import Marks, counts_off_time_limits
from tdformer.logs.episodes.gaps import LONG_GAP, Rhythm, times_between
from tdformer.logs.episodes.hangs import NEARBY, Sensors, Stretch, hangs_among
from tdformer.logs.episodes.leaks import JUDGED_ROWS
from tdformer.logs.episodes.ordering import order_rows
from tdformer.logs.notes import Note
from tdformer.logs.options import ReadOptions
from tdformer.logs.trajectories import FEW_RUNS, Trajectories
from tdformer.support.messages import InputError, quoted

MARGIN = NEARBY + 1  # rows on either side of a window, which its signs depend on


class Gap(NamedTuple):
    row: int  # the last before it
    strides: float
    place: str


class Edge(NamedTuple):
    """An edge is the first or the last row of a stretch of repeats. See `Stretch`."""

    row: int
    chances: Floats
    reading: int
    place: str


@dataclass
class Signs:
    """Signs are what may be breaks. Rows are counted in the order of their runs."""

    gaps: list[Gap] = field(default_factory=list)
    firsts: list[Edge] = field(default_factory=list)
    lasts: list[Edge] = field(default_factory=list)
    single_repeats: int = 0

    def extend(self, later: "Signs", offset: int) -> None:
        """Add the signs of later rows, which are counted from that `offset`."""
        self.gaps += [x._replace(row=x.row + offset) for x in later.gaps]
        self.firsts += [x._replace(row=x.row + offset) for x in later.firsts]
        self.lasts += [x._replace(row=x.row + offset) for x in later.lasts]
        self.single_repeats += later.single_repeats


class BrokenRows(NamedTuple):
    """These flags say how breaks touch each row of a table."""

    stops: Flags  # the next row is not its next step
    hung: Flags  # it only repeats an earlier row
    resumes: Flags  # it is the first after a break


@dataclass(frozen=True)
class Breaks:
    """At break i, a run stops at the row `stops[i]`. The next sound row is `restarts[i]`.

    `is_resumed[i]` says that this belongs to the same run.
    """

    stops: Integers
    restarts: Integers
    is_resumed: Flags
    notes: tuple[Note, ...]

    def among(self, start: int, stop: int) -> BrokenRows:
        rows = np.arange(start, stop)
        latest = (self.stops.searchsorted(rows) - 1).clip(min=0)
        hung = (rows > self.stops[latest]) & (rows < self.restarts[latest])
        resumes = np.isin(rows, self.restarts[self.is_resumed])
        return BrokenRows(np.isin(rows, self.stops), hung, resumes)


@dataclass(frozen=True)
class Watch:
    """A watch has the clock and the sensors in which a log's breaks would show."""

    rhythm: Rhythm | None
    sensors: Sensors

    @classmethod
    def of(cls, columns: Columns, roles: Roles, order: Integers, goes_on: Flags) -> "Watch":
        rhythm = None
        if (clock := roles.step or roles.clock or roles.timer) and not roles.duration:
            steps = times_between(columns, clock, order, goes_on)[: JUDGED_ROWS - 1]
            rhythm = Rhythm.of(clock, steps, may_restart=not (roles.step or roles.clock))
        state = [name for name in roles.state if name != clock]
        others = [*roles.action, roles.reward]
        return cls(rhythm, Sensors.of(columns, state, others, order[:JUDGED_ROWS]))

    def signs(self, columns: Columns, order: Integers, goes_on: Flags, own: slice) -> Signs:
        """Return the signs at the `own` rows. `goes_on` flags those that do not end their run."""
        found = Signs()
        is_own = np.zeros(len(order), bool)
        is_own[own] = True

        def place(row: int) -> str:
            return columns.row(int(order[row]))

        if self.rhythm:
            steps = times_between(columns, self.rhythm.column, order, goes_on)
            rows, strides = (x.tolist() for x in self.rhythm.gaps(steps))
            gaps = zip(rows, strides, strict=True)
            found.gaps = [Gap(row, length, place(row)) for row, length in gaps if is_own[row]]

        repeats = self.sensors.repeats(columns, order, goes_on)
        before, after = np.roll(repeats, 1), np.roll(repeats, -1)
        found.single_repeats = int(np.sum(is_own & repeats & ~before & ~after))

        def edges(flags: Flags, outward: Integers) -> list[Edge]:
            if not len(rows := np.flatnonzero(flags & is_own)):
                return []
            chances = self.sensors.chances(columns, order, goes_on, rows[:, None] + outward)
            readings = self.sensors.hashes(columns, order[rows]).astype(np.int64).tolist()
            return list(map(Edge, rows.tolist(), chances, readings, map(place, rows.tolist())))

        found.firsts = edges(repeats & after & ~before, -1 - np.arange(NEARBY))
        found.lasts = edges(~repeats & before & np.roll(before, 1), np.arange(NEARBY))
        return found

    def breaks(self, signs: Signs, rows: int, runs: int) -> Breaks | None:
        """Decide a whole log's breaks. Many episodes are not split for a few missing rows."""
        stretches = [
            Stretch(first.row, last.row, first.chances, last.chances, first.reading, first.place)
            for first, last in zip(signs.firsts, signs.lasts, strict=True)
        ]
        hangs = hangs_among(stretches, signs.single_repeats, rows)
        hung = {row for hang in hangs for row in range(hang.first, hang.last + 1)}
        shortest = 0 if runs < FEW_RUNS else LONG_GAP
        gaps = [gap for gap in signs.gaps if gap.strides > shortest and gap.row not in hung]

        notes = []
        if gaps and self.rhythm:
            name = quoted(self.rhythm.column)
            notes.append(Note("gaps", (name,), episodes=len(gaps), example=gaps[0].place))
        if hangs:
            repeats = len(hung) - len(hangs)
            notes.append(Note("hangs", rows=repeats, episodes=len(hangs), example=hangs[0].place))
        found = [(gap.row, gap.row + 1, True) for gap in gaps]
        found += [(hang.first, hang.last + 1, hang.is_resumed) for hang in hangs]
        if not found:
            return None
        stops, restarts, is_resumed = map(np.array, zip(*sorted(found), strict=True))
        return Breaks(stops, restarts, is_resumed, tuple(notes))


def watch_for(
    columns: Columns, roles: Roles, options: ReadOptions
) -> tuple[Watch, Integers, Flags] | None:
    """Return what to watch, with the rows' order and those that do not end their run.

    Logged next states need no watching, since each row then holds its whole step. A bad cell is
    reported when the rows are read.
    """
    has_unmarked_ends = options.time_limit and counts_off_time_limits(roles)
    has_whole_episodes = options.reward_on == "episode" or roles.censored
    if roles.next_state or roles.one_step or has_unmarked_ends or has_whole_episodes:
        return None
    with suppress(InputError):
        ordering = order_rows(columns, roles, [])
        goes_on = ~Marks.read(columns, roles, ordering.new_id, ordering.rows, options.arriving).last
        return Watch.of(columns, roles, ordering.rows, goes_on), ordering.rows, goes_on
    return None


def broken_rows(columns: Columns, roles: Roles, options: ReadOptions) -> BrokenRows | None:
    """Find the breaks of a whole log, and note them."""
    if not (watched := watch_for(columns, roles, options)):
        return None
    watch, order, goes_on = watched
    signs = watch.signs(columns, order, goes_on, slice(None))
    if not (breaks := watch.breaks(signs, len(order), runs=int(np.sum(~goes_on)))):
        return None
    columns.notes += breaks.notes
    sources = order if columns.source_rows is None else columns.source_rows[order]
    by_source = np.zeros((3, sources.max() + 1), bool)
    by_source[:, sources] = breaks.among(0, len(order))
    return BrokenRows(*by_source)


def split_at(broken: BrokenRows, log: Trajectories, arriving: bool) -> Trajectories:
    """Cut episodes off at their breaks, and leave out the rows that hung.

    If rewards are logged on `arriving`, a step across a break has its reward from the far side,
    so it is left out too.
    """
    stops, hung, resumes = (flags[log._origin.rows] for flags in broken)
    left_out = hung | (stops & arriving)
    last = log.terminated | log.truncated
    cut_off = ~last & (stops | np.roll(left_out, -1))
    episodes: Integers = np.cumsum(last | cut_off) - (last | cut_off)
    origin = replace(log._origin, runs=log.episodes)
    if "episode" not in origin.roles.values():
        origin = replace(origin, episodes=episodes)
    split = replace(
        log,
        truncated=log.truncated | cut_off,
        next_observations=np.where(stops[:, None], np.nan, log.next_observations),
        _resumes=resumes,
        _groups=episodes if origin.groups is None else log._groups,
        _origin=origin,
    )
    return split._rows(~left_out)
