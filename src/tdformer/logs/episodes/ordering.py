"""Put rows in order of group, episode and step."""

from dataclasses import dataclass, replace

import numpy as np

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.columns.roles import Roles
from tdformer.logs.columns.table import Columns
from tdformer.logs.episodes.boundaries import (
    changes,
    continues_in_next_file,
    notes_on_files,
    restarts,
)
from tdformer.logs.episodes.clocks import clock_steps, past_midnight, uneven_gaps
from tdformer.logs.notes import Note
from tdformer.support.messages import option, quoted


@dataclass(frozen=True)
class Ordering:
    """An ordering has each sorted row's source index and group, and where a new id starts."""

    rows: Integers
    groups: Integers
    new_id: Flags


def order_rows(
    columns: Columns, roles: Roles, notes: list[Note], stops: Flags | None = None
) -> Ordering:
    """Order the rows. `stops` flags the source's rows after which a run is going to be split."""
    steps = np.arange(len(columns.array(roles.reward)), dtype=np.float64)
    ids, groups = (_codes(columns, name, len(steps)) for name in (roles.episode, roles.group))
    runs = ids + groups * (ids.max(initial=0) + 1)
    if roles.step:
        steps = past_midnight(columns, roles.step, columns.moments(roles.step), runs)
    files = columns.files() if columns.files else np.zeros(len(steps), np.int64)
    restarting = not roles.episode and _repeats(files, steps)
    if restarting:
        ids = np.cumsum(restarts(steps))
        notes.append(Note("step_restarts", (quoted(roles.step),)))
    if columns.files:
        ids = _ids_across_files(columns, roles, ids, files, steps, notes)
    if roles.clock:
        steps = clock_steps(columns, roles, ids + groups * (ids.max() + 1), notes)
    rows = np.lexsort((steps, ids, groups))
    new_id = changes(ids[rows]) | changes(groups[rows])
    new_id[0] = True
    ordering = Ordering(rows, groups[rows], new_id)

    if roles.episode and new_id.sum() > ids.max() + 1:
        if _changes_group(columns, roles, ids, groups, steps):
            columns.refuse(
                f"{quoted(roles.group)} changes within an episode",
                f"Give {option('group')} a column that is constant in each episode, or give each "
                "episode an id of its own",
            )
        notes.append(Note("ids_in_groups"))
    if roles.step:
        reordered = bool((np.diff(rows) < 0)[~new_id[1:]].any())
        checked = ordering
        if stops is not None:
            sources = rows if columns.source_rows is None else columns.source_rows[rows]
            checked = replace(ordering, new_id=new_id | np.roll(stops[sources], 1))
        notes += _check_steps(columns, roles, checked, steps[rows], restarting or reordered)
    return ordering


def _repeats(ids: Integers, steps: Floats) -> bool:
    order = np.lexsort((steps, ids))
    return bool(((np.diff(ids[order]) == 0) & (np.diff(steps[order]) == 0)).any())


def _steps_are_unique(columns: Columns, roles: Roles, ids: Integers, steps: Floats) -> bool:
    if roles.clock:
        steps = np.unique(columns.array(roles.clock), return_inverse=True)[1].astype(np.float64)
    return bool(roles.step or roles.clock) and not _repeats(ids, steps)


def _ids_across_files(
    columns: Columns,
    roles: Roles,
    ids: Integers,
    files: Integers,
    steps: Floats,
    notes: list[Note],
) -> Integers:
    ends = np.flatnonzero(np.diff(files))
    if not columns.files_are_apart:
        if roles.ids_are_global or (
            roles.episode and _steps_are_unique(columns, roles, ids, steps)
        ):
            return ids
        goes_on = (ids[ends] == ids[ends + 1]) & continues_in_next_file(
            columns,
            roles,
            ends,
            steps,
            usual_stride=float(np.median(np.diff(steps))) if len(steps) > 1 else 1.0,
            ids_are_unique=bool(np.count_nonzero(np.diff(ids)) == ids.max() > 0),
            has_flags=any(columns.flags(flag).any() for flag in roles.end_flags),
        )
        notes += notes_on_files(goes_on)
        ends = ends[~goes_on]
    run = np.searchsorted(ends, np.arange(len(ids)))
    return np.unique(run * (ids.max() + 1) + ids, return_inverse=True)[1]


def _changes_group(
    columns: Columns, roles: Roles, ids: Integers, groups: Integers, steps: Floats
) -> bool:
    """Tell whether an id in several groups is one episode, and not numbered afresh in each."""
    if roles.step:
        return not _repeats(ids, steps)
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
) -> list[Note]:
    """Return notes on the steps, or refuse repeated ones.

    `decisive` says that the steps changed the order of rows, or cut them into episodes.
    """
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
        return [Note("assumed_step", (name,))]
    if usual == 1 and np.all(steps == steps.round()) and (gaps := inner[strides > 1]).size:
        example = columns.row(ordering.rows[gaps[0]])
        return [Note("missing_steps", (name,), rows=gaps.size, example=example)]
    return [] if roles.duration else uneven_gaps(strides, str(roles.step))
