"""Going on without the episodes that have empty cells."""

import numpy as np

from tdformer._messages import Caveat
from tdformer.logs.columns import Columns, Flags, Integers
from tdformer.logs.roles import Roles

_ALWAYS_NEEDED = ("state", "episode", "step", "group")


def skip_episodes(columns: Columns, roles: Roles, arriving: bool, caveats: list[Caveat]) -> Columns:
    """Whole episodes go, since a gap would pair rows that are not consecutive."""
    episode = _episodes(columns, roles)
    last: Flags = np.append(episode[1:] != episode[:-1], True)
    # Some cells are empty by design: next states at an end, and all but the state in a final row.
    has_finals = bool(roles.final or arriving or columns.missing(roles.reward)[last].all())
    empty = np.zeros(len(last), bool)
    for name, role in roles.by_column().items():
        excused = last & (role == "next state" or (has_finals and role not in _ALWAYS_NEEDED))
        if arriving and name == roles.reward:
            excused = np.roll(last, 1)
        empty |= columns.missing(name) & ~excused
    if not empty.any():
        return columns
    # A row with no id may belong to the episode before it or to the one after.
    nameless = columns.missing(roles.episode) if roles.episode else np.zeros_like(empty)
    spoiled = np.isin(episode, episode[empty | np.append(False, nameless[:-1])])
    first = columns.row(int(empty.argmax()))
    if spoiled.all():
        columns.refuse(f"every episode has an empty cell, first in {first}", "Fill them in")
    message = (
        f"{len(np.unique(episode[spoiled])):,} episodes ({spoiled.sum():,} rows) were left out for "
        f"their empty cells, first in {first}. If they are unlike the others, the answer is biased."
    )
    caveats.append(Caveat("skipped_episodes", message))
    return columns.select(np.flatnonzero(~spoiled), {})


def _episodes(columns: Columns, roles: Roles) -> Integers:
    rows = np.arange(len(columns.array(roles.reward)))
    if roles.episode:
        named = np.maximum.accumulate(np.where(columns.missing(roles.episode), 0, rows))
        return np.unique(columns.array(roles.episode)[named], return_inverse=True)[1]
    last = np.zeros(len(rows), bool)
    boundary = roles.boundary or roles.final
    for flag in [boundary] if boundary else roles.end_flags:
        last |= columns.flags(flag, needed=~columns.missing(flag))
    if roles.step:
        last[:-1] |= np.diff(columns.moments(roles.step, needed=False)) <= 0
    if columns.files:
        last[:-1] |= np.diff(columns.files()) != 0
    return np.asarray(np.cumsum(last) - last)
