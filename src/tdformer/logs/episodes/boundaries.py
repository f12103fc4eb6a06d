"""Where one episode ends and the next begins. Every reader, whole or streamed, asks here."""

from dataclasses import dataclass

import numpy as np

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.columns.roles import Roles
from tdformer.logs.columns.table import Columns
from tdformer.logs.notes import Note
from tdformer.support.hashing import Hashes, hash_rows, scramble
from tdformer.support.messages import quoted

_SHUFFLED = 0.25  # with jumps after more of the rows than this, they are no ends of episodes


@dataclass(frozen=True)
class Marks:
    """Marks are what ids, steps and flags say of rows that are in order. Empty cells mark nothing.

    Attributes:
        run_ends: the next row has another id, or its step restarts, or there is none.
        flagged: an end flag is set.
        last: the row is its episode's last.
        final: it only holds the state that the episode ended in.
    """

    run_ends: Flags
    flagged: Flags
    last: Flags
    final: Flags

    @classmethod
    def read(
        cls,
        columns: Columns,
        roles: Roles,
        new_run: Flags,
        order: Integers | slice = slice(None),
        arriving: bool = False,
        is_excerpt: bool = False,
    ) -> "Marks":
        """Read the marks.

        `new_run` marks the rows, in that `order`, at which ids or steps start one.
        """
        if roles.start:
            new_run = new_run | columns.flags(roles.start, needed=False)[order]
        run_ends, none = np.append(new_run[1:], True) | roles.one_step, np.zeros(len(new_run), bool)
        raised = [columns.flags(flag, needed=False)[order] for flag in roles.end_flags]
        flagged = np.logical_or.reduce([none, *raised])
        if roles.censored and not (roles.episode or roles.step):
            run_ends = run_ends | censored_rows(columns, roles)[order]
        if mark := roles.boundary or roles.final:
            marked = columns.flags(mark, needed=False)[order]
            if roles.final:
                return cls(run_ends, flagged, run_ends | marked, marked)
            last = run_ends | marked
        elif roles.leak in ("padding", "lingering"):  # rows that are left out go with the end
            last = (run_ends | flagged) & ~(flagged & np.append(flagged[1:], False))
        elif roles.leak == "lingering_to_time_out" and roles.truncated:
            last = run_ends | columns.flags(roles.truncated, needed=False)[order]
        elif roles.leak == "idle_rows":
            last = run_ends & ~flagged | np.append(False, flagged[:-1])
        elif roles.episode:  # a flag that stays on until the id changes marks one end, not several
            last = run_ends | flagged & ~np.append(flagged[1:], False)
        else:
            last = run_ends | flagged

        has_ids = bool(roles.episode or new_run[1:].any())
        if arriving:
            final = run_ends if has_ids else last
            return cls(run_ends, flagged, final, final)
        # Final rows have no reward. Their flag may be on the row before, which earned the last one.
        unpaid = columns.missing(roles.reward)[order]
        early = flagged & ~unpaid & np.append(unpaid[1:], False)
        final = run_ends if has_ids else last & ~early | np.roll(early, 1)
        # An excerpt stops anywhere.
        unpaid &= not roles.censored
        if unpaid.any() and unpaid[:-1][final[:-1]].all() and (is_excerpt or unpaid[-1]):
            return cls(run_ends, flagged, final, final)
        return cls(run_ends, flagged, last, none)


def split_episodes(
    columns: Columns,
    roles: Roles,
    new_run: Flags,
    order: Integers,
    jumps: Flags,
    time_limit: int | None,
) -> Flags:
    """Return each episode's last row.

    `jumps` marks rows whose next state is not the following row's.
    """

    def note(kind: str, marked: Flags, *subjects: str) -> None:
        if marked.any():
            example = columns.row(order[marked.argmax()])
            columns.notes.append(Note(kind, subjects, rows=int(marked.sum()), example=example))

    for flag in filter(None, (*roles.end_flags, roles.boundary, roles.start)):
        columns.flags(flag)  # refuses a bad cell
    marks = Marks.read(columns, roles, new_run, order)
    last = marks.last
    if roles.boundary:
        note("early_end_flags/ignored", marks.flagged & ~last, quoted(roles.boundary))
    elif roles.episode:
        note("early_end_flags/within_id", marks.flagged & ~marks.run_ends, quoted(roles.episode))

    unmarked = jumps & ~last
    if roles.episode:
        note("broken_episodes", unmarked)
    else:
        note("unordered_rows" if unmarked.mean() > _SHUFFLED else "jumps_end_episodes", unmarked)
        last = last | unmarked
    if time_limit is not None and counts_off_time_limits(roles):
        last = last | ((positions(last) + 1) % time_limit == 0)
    return last


def censored_rows(columns: Columns, roles: Roles) -> Flags:
    """Return the rows that are flagged so, or if the reward itself is named, that have none."""
    assert roles.censored
    if roles.censored == roles.reward:
        return columns.missing(roles.reward)
    return columns.flags(roles.censored, needed=False)


def counts_off_time_limits(roles: Roles) -> bool:
    """Tell whether a time limit is all that tells where an episode without a flag ends."""
    return not (roles.episode or roles.step or roles.boundary or roles.start or roles.final)


def row_ids(columns: Columns, roles: Roles) -> Hashes:
    """Return each row's group and episode as one hash. A row with no id takes the one before it."""
    size = len(columns.array(roles.reward))
    ids, known = np.zeros(size, np.uint64), np.ones(size, bool)
    for name in filter(None, (roles.group, roles.episode)):
        ids = scramble(ids + hash_rows(columns.single(name, columns.array(name))))
        known &= ~columns.missing(name)
    return ids[np.maximum.accumulate(np.where(known, np.arange(size), 0))]


def changes(keys: Hashes | Integers) -> Flags:
    """Return the rows whose key is not that of the row before."""
    return np.append(False, keys[1:] != keys[:-1])


def restarts(steps: Floats) -> Flags:
    """Return the rows whose step does not advance."""
    return np.append(False, np.diff(steps) <= 0)


def differ(left: Floats, right: Floats) -> Flags:
    """Return rows that differ by more than float32 rounding."""
    slack = 1e-6 * np.abs(right) + 1e-6 * right.std(axis=0)
    whole = (left == left.round()) & (right == right.round())
    return np.asarray((np.abs(left - right) > np.where(whole, 0, slack)).any(axis=1))


def continues_in_next_file(
    columns: Columns,
    roles: Roles,
    ends: Integers,
    steps: Floats,
    *,
    usual_stride: float,
    ids_are_unique: bool,
    has_flags: bool,
) -> Flags:
    """Flag the last rows of files, `ends`, whose episode goes on.

    It does only where the log shows that.

    Args:
        usual_stride: how far the step advances from row to row, in the whole log.
        ids_are_unique: the files do not number their episodes afresh.
        has_flags: an end flag is set somewhere in the log.
    """
    flagged = np.zeros(len(ends), bool)
    for flag in roles.end_flags:
        flagged |= columns.flags(flag, needed=False)[ends]
    goes_on = ~flagged
    if roles.ids_are_global:
        return np.ones(len(ends), bool)
    if roles.step:
        goes_on &= np.isclose(steps[ends + 1] - steps[ends], usual_stride, rtol=0.01)
    elif len(roles.next_state) == len(roles.state):
        for now, after in zip(roles.state, roles.next_state, strict=True):
            same = columns.array(after)[ends] == columns.array(now)[ends + 1]
            goes_on &= same.all(axis=tuple(range(1, same.ndim)))
    elif roles.episode:
        goes_on &= ids_are_unique
    elif roles.start:
        goes_on &= ~columns.flags(roles.start, needed=False)[ends + 1]
    else:  # if flags mark the ends, a file without one at its end was only split
        goes_on &= has_flags and not flagged.any()
    return goes_on


def notes_on_files(goes_on: Flags) -> list[Note]:
    joined = Note("joined_files", episodes=int(goes_on.sum()))
    apart = Note("separate_files", (f"{np.sum(~goes_on) + 1:,}",))
    return [joined] * bool(goes_on.any()) + [apart] * (not goes_on.all())


def positions(last: Flags) -> Integers:
    """Return each row's step within its episode, from the flags on the episodes' last rows."""
    rows = np.arange(len(last))
    return rows - np.maximum.accumulate(np.where(np.append(True, last[:-1]), rows, 0))


def elapsed(durations: Floats, steps: Integers) -> Floats:
    """Return the time from its episode's start to each row."""
    before = np.cumsum(durations) - durations
    return np.asarray(before - before[np.arange(len(steps)) - steps])
