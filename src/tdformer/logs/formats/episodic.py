"""Logs that are stored episode by episode."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns.table import Columns
from tdformer.logs.notes import Note
from tdformer.support.messages import InputError, quoted

_STATES = "observations"


def in_order(names: Iterable[str]) -> list[str]:
    """Sort the names, with the parts of a tuple by their numbers."""
    return sorted(
        names, key=lambda x: re.sub(r"(?<=[_.])\d+(?=[./]|$)", lambda n: n[0].zfill(9), x)
    )


def episode_columns(
    place: str,
    ids: Sequence[int],
    names: Sequence[str],
    read: Callable[[int, str], NDArray[Any]],
    id_name: str = "episode",
) -> Columns:
    """Make columns from arrays that are stored by episode.

    `read` gives one array of one episode. Observations may have T rows, or T + 1.

    A single value is an end flag, and belongs to the episode's last step.
    """
    if not ids or "rewards" not in names:
        raise InputError(f"{place} holds no episodes with rewards. Check that it is complete.")

    @cache
    def arrays(name: str) -> list[NDArray[Any]]:
        return [read(i, name) for i in ids]

    lengths = [len(np.atleast_1d(rewards)) for rewards in arrays("rewards")]
    states = [name for name in names if name.startswith(_STATES)]
    spares = [len(np.atleast_1d(x)) for name in states[:1] for x in arrays(name)] or lengths
    spares = np.subtract(spares, lengths).tolist()
    has_finals = 1 in spares

    def fetch(name: str) -> NDArray[Any]:
        if name == id_name:
            return np.repeat(ids, lengths)
        stored, parts = name.removeprefix("next_" * (name in following)), []
        spare, shift = int(has_finals and stored in states), int(stored != name)
        for i, array, length in zip(ids, arrays(stored), lengths, strict=True):
            if not array.ndim:
                array = bool(array) & (np.arange(length) == length - 1)
            if spare and len(array) == length:
                array = (
                    np.concatenate([array, np.full((1, *array.shape[1:]), np.nan)])
                    if shift
                    else array
                )
            elif len(array) != length + spare:
                raise InputError(
                    f"In {place}, episode {i} has {length} rewards and {len(array)} rows of "
                    f"{quoted(stored)}. Write the episode again, or remove it."
                )
            parts.append(array[shift : shift + length])
        return np.concatenate(parts)

    following = [f"next_{name}" for name in states if has_finals]
    columns, ends = Columns(place, [id_name, *names, *following], fetch), np.cumsum(lengths)

    def locate(row: int) -> str:
        i = int(np.searchsorted(ends, row, side="right"))
        return f"step {row - ends[i] + lengths[i]} of episode {ids[i]}"

    columns.locate = locate
    if has_finals and 0 in spares:
        first = f"episode {ids[spares.index(0)]}"
        columns.notes.append(Note("short_episodes", episodes=spares.count(0), example=first))
    return columns
