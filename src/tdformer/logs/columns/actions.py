"""The logged actions, as labels or as amounts."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns.table import Columns
from tdformer.logs.notes import Note
from tdformer.logs.options import ActionType
from tdformer.support.messages import quoted

_MOST_ARMS = 10


def read_actions(
    columns: Columns,
    names: list[str],
    action_type: ActionType | None,
    had_blanks: bool,
    is_excerpt: bool,
) -> tuple[NDArray[Any] | None, tuple[Any, ...] | None]:
    """Return the actions, with their labels if they are discrete.

    Empty cells in rows that are gone turn integers to floats.
    """
    if not names:
        return None, None
    if (keys := _only_keys(columns, names)) is not None and action_type != "continuous":
        return keys, tuple(np.unique(keys).tolist())
    cells = list(map(columns.array, names))
    is_whole = all(columns.array(n).dtype.kind in "biu" or columns.is_text(n) for n in names)
    if action_type == "continuous" or not (action_type or is_whole):
        amounts = np.column_stack([columns.numbers(name) for name in names])
        were_whole = had_blanks and (amounts == amounts.round()).all()
        # Digits in quotes are names.
        were_whole |= all(x.dtype.kind == "U" and np.char.isdecimal(x).all() for x in cells)
        if not (action_type or were_whole) and _are_arms(amounts, is_excerpt):
            columns.notes.append(Note("whole_actions", (quoted(names[0]),)))
        elif action_type or not (were_whole or is_one_hot(amounts)):
            return amounts, None
        actions = amounts.astype(np.int64)
    else:
        actions = np.column_stack([columns.labels(name) for name in names])
    actions = actions[:, 0] if actions.shape[1] == 1 else actions
    return actions, sorted_labels(actions)


def action_entries(columns: Columns, names: list[str], action_type: ActionType | None) -> list[str]:
    """Return a name for each column of the actions that `read_actions` gives."""
    if action_type != "continuous" and _only_keys(columns, names) is not None:
        return ["action"]
    entries = []
    for name in names:
        cells = columns.array(name)
        entries += [name] if cells.ndim == 1 else [f"{name}[{i}]" for i in range(cells.shape[1])]
    return entries


def _are_arms(amounts: NDArray[Any], is_excerpt: bool) -> bool:
    """Tell whether one column has a few whole numbers, such as 0.0 and 1.0.

    An excerpt may have one.
    """
    if amounts.shape[1] > 1 or (amounts != amounts.round()).any() or np.abs(amounts).max() > 2**53:
        return False
    return 2 - is_excerpt <= len(np.unique(amounts)) <= _MOST_ARMS


def sorted_labels(actions: NDArray[Any]) -> tuple[Any, ...]:
    """Return the distinct actions in order.

    One-hot actions go by the place of their 1, so that each is its own list of probabilities.
    """
    kinds = np.unique(actions, axis=0 if actions.ndim > 1 else None)
    if actions.ndim == 1:
        return tuple(kinds.tolist())
    return tuple(map(tuple, (kinds[::-1] if is_one_hot(kinds) else kinds).tolist()))


def is_one_hot(actions: NDArray[Any]) -> bool:
    if actions.ndim < 2 or actions.shape[1] < 2 or actions.dtype.kind not in "biuf":
        return False
    return bool(np.isin(actions, (0, 1)).all() and (actions.sum(axis=1) == 1).all())


def _only_keys(columns: Columns, names: list[str]) -> NDArray[Any] | None:
    """Return the keys of a nested action whose one field in each row names the action."""
    fields = [re.fullmatch(r".+[./](.+)", name) for name in names]
    if len(names) < 2 or not all(fields):
        return None
    present = ~np.column_stack([columns.missing(name) for name in names])
    if (present.sum(axis=1) != 1).any():
        return None
    keys = np.array([field[1] for field in fields if field])
    labels = keys.astype(np.int64) if np.char.isdigit(keys).all() else keys
    return np.asarray(labels[present.argmax(axis=1)])
