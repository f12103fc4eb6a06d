"""Order an episode's rows by dates or times, which may tie, be empty, or restart at midnight."""

import re

import numpy as np

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.columns.roles import Roles
from tdformer.logs.columns.table import Columns
from tdformer.logs.notes import Note
from tdformer.support.messages import InputError, quoted

_TIME_OF_DAY = re.compile(r"\d{1,2}:\d\d(:\d\d(\.\d+)?)?( ?[AaPp][Mm])?")
_DAY = 86_400
_SHUFFLED = 0.3  # of the moves go against the others; in rows of random order, half do
_UNEVEN = 1.5  # the ratio of long to short gaps, from which the discount should heed them


def clock_steps(columns: Columns, roles: Roles, ids: Integers, notes: list[Note]) -> Floats:
    """Return each row's rank among those of its id.

    Only a clock that orders them all moves a row.
    """
    assert roles.clock
    name, rows = quoted(roles.clock), np.argsort(ids, kind="stable")
    as_given = np.arange(len(ids), dtype=np.float64)
    known = ~columns.missing(roles.clock)
    try:
        moments = columns.moments(roles.clock, known)
    except InputError:
        if known.all() and len(np.unique(columns.array(roles.clock))) > len(ids) / 2:
            raise
        notes.append(Note("unordered_clock/kept", (name,), example="cells that are no dates"))
        return as_given
    rows = rows[known[rows]]
    inner = np.diff(ids[rows]) == 0
    moves, places = _moves(columns, roles.clock, moments[rows], inner), rows[1:][inner]
    forward, back = int((moves > 0).sum()), int((moves < 0).sum())
    is_whole = known.all() and len(np.unique(np.c_[ids, _ranks(moments)], axis=0)) == len(ids)
    is_scattered = np.count_nonzero(np.diff(ids)) >= len(np.unique(ids)) and not columns.files

    def doubt(kind: str, odd: Flags) -> None:
        notes.append(Note(kind, (name,), example=columns.row(int(places[odd.argmax()]))))

    is_shuffled = min(forward, back) > _SHUFFLED * (forward + back)
    if forward and back and (is_shuffled or (is_scattered and back < forward)):
        if not known.all():
            doubt("unordered_clock/kept", moves < 0)
            return as_given
        if not is_whole or is_time_of_day(columns, roles.clock):
            doubt("unordered_clock/sorted", moves < 0)
        steps = np.lexsort((as_given, moments)).argsort().astype(np.float64)
    elif back > forward and not _flags_show_order(columns, roles, ids):
        steps = as_given[::-1]
        notes.append(Note("newest_first", (name,)))
        if forward or is_time_of_day(columns, roles.clock):
            doubt("unordered_clock/reversed", moves > 0)
    else:
        steps = as_given
        if back and not _flags_show_order(columns, roles, ids):
            doubt("unordered_clock/kept", moves < 0)
            return steps
    notes.append(Note("clock", (name,)))
    order = np.lexsort((steps, ids))
    order = order[known[order]]
    gaps = np.abs(_moves(columns, roles.clock, moments[order], np.diff(ids[order]) == 0))
    notes += [] if roles.duration else uneven_gaps(gaps, roles.clock)
    return steps


def past_midnight(columns: Columns, name: str, moments: Floats, ids: Integers) -> Floats:
    """Return times of day that run on into the next, if that puts every episode's rows in order."""
    if not is_time_of_day(columns, name):
        return moments
    rows = np.argsort(ids, kind="stable")
    inner = np.diff(ids[rows]) == 0
    if (_moves(columns, name, moments[rows], inner) < 0).any():
        return moments
    days = np.append(0, inner & (np.diff(moments[rows]) < 0)).cumsum()
    return np.asarray(moments + _DAY * days[rows.argsort()])


def uneven_gaps(gaps: Floats, name: str) -> list[Note]:
    if not len(gaps := gaps[gaps > 0]):
        return []
    short, long = np.quantile(gaps, [0.1, 0.9])
    return [Note("uneven_steps", (quoted(name),))] * bool(long > _UNEVEN * short)


def _moves(columns: Columns, name: str, moments: Floats, inner: Flags) -> Floats:
    """Return the time from each row to the next of its episode.

    A time of day takes the shorter way round.
    """
    moves = np.diff(moments)[inner]
    if not is_time_of_day(columns, name) or (moves >= 0).all():
        return moves
    around = (moves + _DAY / 2) % _DAY - _DAY / 2
    return around if (around >= 0).all() or (around <= 0).all() else moves


def is_time_of_day(columns: Columns, name: str) -> bool:
    first = next((cell for cell in columns.array(name)[:100].tolist() if cell), "")
    return isinstance(first, str) and bool(_TIME_OF_DAY.fullmatch(first))


def _ranks(moments: Floats) -> Integers:
    return np.unique(moments, return_inverse=True)[1]


def _flags_show_order(columns: Columns, roles: Roles, ids: Integers) -> bool:
    """Tell whether end flags stand on the last row of their id, and on no other.

    The clock may count down.
    """
    if not (roles.episode and roles.end_flags):
        return False
    rows = np.argsort(ids, kind="stable")
    flagged = np.any([columns.flags(flag, needed=False)[rows] for flag in roles.end_flags], axis=0)
    last = np.append(np.diff(ids[rows]) != 0, True)
    return bool(2 * flagged.sum() > last.sum() and not (flagged & ~last).any())
