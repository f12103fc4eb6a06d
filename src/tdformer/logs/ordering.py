"""Put rows in order of group, episode and step."""

from dataclasses import dataclass

import numpy as np

from tdformer._messages import Caveat, option, quoted
from tdformer.logs.columns import Columns, Flags, Floats, Integers
from tdformer.logs.roles import Roles


@dataclass(frozen=True)
class Ordering:
    """Per sorted row: its index in the source, its group, and whether a new id starts there."""

    rows: Integers
    groups: Integers
    new_id: Flags


@dataclass(frozen=True)
class Habits:
    """Of a whole log: the usual advance of its step, and how it marks episodes."""

    stride: float
    numbered_once: bool
    flags_ends: bool


def order_rows(
    columns: Columns, roles: Roles, assumptions: list[str], caveats: list[Caveat]
) -> Ordering:
    steps = np.arange(len(columns.array(roles.reward)), dtype=np.float64)
    if roles.step:
        steps = columns.moments(roles.step)
    ids, groups = (_codes(columns, name, len(steps)) for name in (roles.episode, roles.group))
    files = columns.files() if columns.files else np.zeros(len(steps), np.int64)
    restarts = not roles.episode and _repeats(files, steps)
    if restarts:
        ids = np.cumsum(np.append(False, np.diff(steps) <= 0))
        assumptions.append(f"An episode starts wherever {quoted(roles.step)} restarts.")
    if columns.files:
        ids = _ids_across_files(columns, roles, ids, files, steps, assumptions)
    rows = np.lexsort((steps, ids, groups))
    new_id = np.append(True, (np.diff(ids[rows]) != 0) | (np.diff(groups[rows]) != 0))
    ordering = Ordering(rows, groups[rows], new_id)

    if roles.episode and new_id.sum() > ids.max() + 1:
        if _changes_group(columns, roles, ids, groups, steps):
            columns.refuse(
                f"{quoted(roles.group)} changes within an episode",
                f"Give {option('group')} a column that is constant in each episode, or give each "
                "episode an id of its own",
            )
        assumptions.append("The same episode id in two groups is taken as two episodes.")
    if roles.step:
        reordered = bool((np.diff(rows) < 0)[~new_id[1:]].any())
        caveats += _check_steps(columns, roles, ordering, steps[rows], restarts or reordered)
    return ordering


def _repeats(ids: Integers, steps: Floats) -> bool:
    order = np.lexsort((steps, ids))
    return bool(((np.diff(ids[order]) == 0) & (np.diff(steps[order]) == 0)).any())


def _ids_across_files(
    columns: Columns,
    roles: Roles,
    ids: Integers,
    files: Integers,
    steps: Floats,
    assumptions: list[str],
) -> Integers:
    ends = np.flatnonzero(np.diff(files))
    if not columns.files_are_apart:
        if roles.episode and roles.step and not _repeats(ids, steps):
            return ids
        habits = Habits(
            float(np.median(np.diff(steps))) if len(steps) > 1 else 1.0,
            bool(np.count_nonzero(np.diff(ids)) == ids.max() > 0),
            any(columns.flags(flag).any() for flag in roles.end_flags),
        )
        goes_on = (ids[ends] == ids[ends + 1]) & may_go_on(columns, roles, ends, steps, habits)
        assumptions += notes_on_files(goes_on)
        ends = ends[~goes_on]
    run = np.searchsorted(ends, np.arange(len(ids)))
    return np.unique(run * (ids.max() + 1) + ids, return_inverse=True)[1]


def may_go_on(
    columns: Columns, roles: Roles, ends: Integers, steps: Floats, habits: Habits
) -> Flags:
    """After the last rows of files, `ends`. An episode goes on only where the log shows it."""
    flagged = np.zeros(len(ends), bool)
    for flag in roles.end_flags:
        flagged |= columns.flags(flag, needed=False)[ends]
    goes_on = ~flagged
    if roles.step:
        goes_on &= np.isclose(steps[ends + 1] - steps[ends], habits.stride, rtol=0.01)
    elif len(roles.next_state) == len(roles.state):
        for now, after in zip(roles.state, roles.next_state, strict=True):
            same = columns.array(after)[ends] == columns.array(now)[ends + 1]
            goes_on &= same.all(axis=tuple(range(1, same.ndim)))
    elif roles.episode:  # unless the files number their episodes afresh
        goes_on &= habits.numbered_once
    else:  # if flags mark the ends, a file without one at its end was only split
        goes_on &= habits.flags_ends and not flagged.any()
    return goes_on


def notes_on_files(goes_on: Flags) -> list[str]:
    joined = f"{goes_on.sum():,} episodes go on from one file into the next."
    apart = f"No episode goes on past the end of {np.sum(~goes_on) + 1:,} of the files."
    return [joined] * bool(goes_on.any()) + [apart] * (not goes_on.all())


def _changes_group(
    columns: Columns, roles: Roles, ids: Integers, groups: Integers, steps: Floats
) -> bool:
    """Whether an id that occurs in several groups is one episode, not numbered afresh in each."""
    if roles.step:
        return len(np.unique(np.c_[ids, steps], axis=0)) == len(ids)
    goes_on = (np.diff(ids) == 0) & (np.diff(groups) != 0)
    for flag in roles.end_flags:
        goes_on &= ~columns.flags(flag)[:-1]
    return bool(goes_on.any())


def _codes(columns: Columns, name: str | None, rows: int) -> Integers:
    if name is None:
        return np.zeros(rows, np.int64)
    return np.unique(columns.single(name, columns.labels(name)), return_inverse=True)[1]


def _check_steps(
    columns: Columns, roles: Roles, ordering: Ordering, steps: Floats, decisive: bool
) -> list[Caveat]:
    """`decisive` says that the steps changed the order of rows, or cut them into episodes."""
    inner = np.flatnonzero(~ordering.new_id)
    if not inner.size:
        return []
    strides, name = steps[inner] - steps[inner - 1], quoted(roles.step)
    if (repeats := inner[strides == 0]).size:
        columns.refuse(
            f"{columns.row(ordering.rows[repeats[0]])} repeats {name} = {steps[repeats[0]]:g} "
            "within one episode",
            "Remove repeated rows, or name the columns that tell them apart with "
            f"{option('episode')} and {option('step')}",
        )
    usual = np.median(strides)
    if decisive and "step" not in roles.named and np.mean(np.abs(strides / usual - 1) < 0.01) < 0.9:
        message = (
            f"Rows were ordered by {name}, which does not advance evenly. If it is the step, say "
            f"so with {option('step')}; if not, rename it."
        )
        return [Caveat("assumed_step", message)]
    if usual == 1 and np.all(steps == steps.round()) and (gaps := inner[strides > 1]).size:
        message = (
            f"{name} skips steps in {gaps.size:,} places, first before "
            f"{columns.row(ordering.rows[gaps[0]])}. The rows around a gap were treated as "
            "consecutive; restore the missing rows or remove those episodes."
        )
        return [Caveat("missing_steps", message)]
    return []
