"""Logs that are stored episode by episode."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer._messages import InputError, quoted
from tdformer.logs.columns import Columns

_STATES = "observations"


def episode_columns(
    place: str, ids: Sequence[int], names: Sequence[str], read: Callable[[int, str], NDArray[Any]]
) -> Columns:
    """`read` gives one array of one episode. Observations may have T rows, or T + 1.

    A single value is an end flag, and belongs to the episode's last step.
    """
    if not ids or "rewards" not in names:
        raise InputError(f"{place} holds no episodes with rewards. Check that it is complete.")

    @cache
    def arrays(name: str) -> list[NDArray[Any]]:
        return [read(i, name) for i in ids]

    lengths = [len(np.atleast_1d(rewards)) for rewards in arrays("rewards")]
    states = [name for name in names if name.startswith(_STATES)]
    has_finals = bool(states) and len(np.atleast_1d(arrays(states[0])[0])) == lengths[0] + 1

    def fetch(name: str) -> NDArray[Any]:
        if name == "episode":
            return np.repeat(ids, lengths)
        stored, parts = name.removeprefix("next_"), []
        spare, shift = int(has_finals and stored in states), int(stored != name)
        for i, array, length in zip(ids, arrays(stored), lengths, strict=True):
            if not array.ndim:
                array = bool(array) & (np.arange(length) == length - 1)
            if len(array) != length + spare:
                raise InputError(
                    f"In {place}, episode {i} has {length} rewards and {len(array)} rows of "
                    f"{quoted(stored)}. Write the episode again, or remove it."
                )
            parts.append(array[shift : shift + length])
        return np.concatenate(parts)

    following = [f"next_{name}" for name in states if has_finals]
    columns, ends = Columns(place, ["episode", *names, *following], fetch), np.cumsum(lengths)

    def locate(row: int) -> str:
        i = int(np.searchsorted(ends, row, side="right"))
        return f"step {row - ends[i] + lengths[i]} of episode {ids[i]}"

    columns.locate = locate
    return columns
