"""Going on despite empty cells: without their episodes, or with the last known values."""

import numpy as np

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.columns.roles import Roles
from tdformer.logs.columns.table import Columns
from tdformer.logs.episodes.boundaries import Marks, changes, restarts, row_ids
from tdformer.logs.episodes.last_rows import lacks_action
from tdformer.logs.notes import Note
from tdformer.logs.options import ReadOptions

_ALWAYS_NEEDED = ("state", "episode", "step", "group")
_AT_AN_END = ("next state", "duration")


def skip_episodes(columns: Columns, roles: Roles, options: ReadOptions) -> Columns:
    """Leave out the episodes with empty cells.

    Whole ones go, since a gap would pair rows that are not consecutive.
    """
    episode = _episodes(columns, roles, arriving := options.arriving)
    last: Flags = np.append(changes(episode)[1:], True)
    # Some cells are empty by design: next states at an end, and all but the state in a final row.
    has_finals = bool(roles.final or arriving or columns.missing(roles.reward)[last].all())
    no_action = lacks_action(columns, roles)
    is_one_in_each = (np.bincount(episode, no_action) == 1).all()  # which is then its last row
    empty = np.zeros(len(last), bool)
    for name, role in roles.by_column().items():
        excused = last & (role in _AT_AN_END or (has_finals and role not in _ALWAYS_NEEDED))
        if name not in columns.names or role == "time":  # a formula, or nothing that is needed
            continue
        is_sparse = (
            name in roles.end_flags and (columns.flags(name, False) | columns.missing(name)).all()
        )
        if is_sparse or name == roles.clock or (options.carries and role.endswith("state")):
            continue
        if arriving and (name == roles.reward or role == "outcome"):
            excused = np.roll(last, 1)
        if options.observed == "after" and role in ("action", "propensity"):
            excused = np.roll(last, 1)
        elif role in ("state", "action", "propensity") and is_one_in_each:
            excused = excused | no_action
        if role in ("propensity", "outcome") and roles.censored:
            excused = excused | columns.flags(roles.censored)
        if role != "propensity" or role in roles.named:
            empty |= columns.missing(name) & ~excused
    if not empty.any():
        return columns
    # A row with no id may belong to the episode before it or to the one after.
    nameless = columns.missing(roles.episode) if roles.episode else np.zeros_like(empty)
    spoiled = np.isin(episode, episode[empty | np.append(False, nameless[:-1])])
    first = columns.row(int(empty.argmax()))
    if spoiled.all():
        columns.refuse(f"every episode has an empty cell, first in {first}", "Fill them in")
    rows, episodes = int(spoiled.sum()), len(np.unique(episode[spoiled]))
    columns.notes.append(Note("skipped_episodes", rows=rows, episodes=episodes, example=first))
    return columns.select(np.flatnonzero(~spoiled), {})


def carry_forward(
    states: Floats, logged: Floats | None, last: Flags, notes: list[Note]
) -> tuple[Floats, Floats | None]:
    """Fill empty cells with the last known value.

    The second half of a state flags the empty cells of the first, which hold a usual value.
    """
    values, flags = np.split(states, 2, axis=1)
    rows, known = np.arange(len(last))[:, None], (flags == 0) | np.roll(last, 1)[:, None]
    values = np.take_along_axis(values, np.maximum.accumulate(rows * known), axis=0)
    notes += [Note("carried", rows=int(flags.any(axis=1).sum()))] * bool(flags.any())
    if logged is not None:
        after, unseen = np.split(logged, 2, axis=1)
        logged = np.hstack([np.where(unseen, values, after), unseen])
        logged[last & unseen.all(axis=1)] = np.nan
    return np.hstack([values, flags]), logged


def _episodes(columns: Columns, roles: Roles, arriving: bool) -> Integers:
    """Number each row's episode.

    The rows cannot be sorted yet, since their steps may be among the empty cells.
    """
    ids = row_ids(columns, roles)
    if roles.episode:
        return np.unique(ids, return_inverse=True)[1]
    steps = columns.moments(roles.step, needed=False) if roles.step else np.arange(len(ids) * 1.0)
    last = Marks.read(columns, roles, restarts(steps), arriving=arriving).last
    if columns.files:
        last = last | np.roll(changes(columns.files()), -1)
    return np.asarray(np.cumsum(last) - last)
