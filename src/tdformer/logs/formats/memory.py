"""Logs in memory: frames, mappings of arrays, and Stable-Baselines3's buffers."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tdformer._messages import InputError
from tdformer.logs.columns.conversion import as_arrow
from tdformer.logs.columns.table import Columns
from tdformer.logs.formats.tables import table_columns
from tdformer.logs.limits import check_nesting
from tdformer.logs.notes import Note


def is_table(source: object) -> bool:
    return any(hasattr(source, attribute) for attribute in ("columns", "column_names"))


def memory_columns(source: Any) -> Columns:
    if isinstance(source, Mapping):
        arrays = dict(flatten(source))
        return Columns("the arrays", list(arrays), arrays.__getitem__)
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return _pandas_columns(source)
    if is_table(source) and hasattr(source, "__arrow_c_stream__"):
        return table_columns("the table", pa.table(source), first_row=0)
    if all(hasattr(source, name) for name in ("observations", "dones", "timeouts", "pos", "full")):
        return _buffer_columns(source)
    raise InputError(
        f"Cannot read a {type(source).__name__}. Give a path, a DataFrame, or a mapping of "
        "arrays such as {'observations': ..., 'rewards': ..., 'terminals': ...}."
    )


def flatten(
    mapping: Mapping[Any, Any], prefix: str = "", depth: int = 0, separator: str = "/"
) -> Iterator[tuple[str, Any]]:
    check_nesting("The mapping", depth)
    for key, value in mapping.items():
        name = prefix + ("/".join(map(str, key)) if isinstance(key, tuple) else str(key))
        if isinstance(value, Mapping):
            yield from flatten(value, name + separator, depth + 1, separator)
        else:
            yield name, value


def _pandas_columns(frame: Any) -> Columns:
    # Column by column, so that an unused column of odd objects does no harm.
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    names = [str(name) for name in frame.columns]
    place = {name: i for i, name in enumerate(names)}
    return Columns("the table", names, lambda name: as_arrow(frame.iloc[:, place[name]]))


def _buffer_columns(buffer: Any) -> Columns:
    """A ring of (size, environments, ...), read from its oldest step, one environment at a time."""
    size, compact = len(buffer.dones), getattr(buffer, "optimize_memory_usage", False)
    slots = (buffer.pos + np.arange(compact, size)) % size if buffer.full else np.arange(buffer.pos)

    def rows(ring: NDArray[Any], shift: int = 0) -> NDArray[Any]:
        steps = ring[(slots + shift) % size].swapaxes(0, 1)
        return np.reshape(steps, (-1, *steps.shape[2:]))

    done, cut_off = rows(buffer.dones) != 0, rows(buffer.timeouts) != 0
    last = done | (np.arange(len(done)) % max(len(slots), 1) == len(slots) - 1)
    arrays = {
        "episode": np.cumsum(last) - last,
        "actions": rows(buffer.actions),
        "rewards": rows(buffer.rewards),
        "terminated": done & ~cut_off,
        "truncated": done & cut_off,
    }
    arrays |= {name: rows(ring) for name, ring in flatten({"observations": buffer.observations})}
    if compact:  # the reset that followed an end has overwritten its last state
        arrays["next_observations"] = np.where(done, np.nan, rows(buffer.observations, 1).T).T
    else:
        arrays |= {k: rows(x) for k, x in flatten({"next_observations": buffer.next_observations})}
    columns = Columns("the replay buffer", list(arrays), arrays.__getitem__)
    if buffer.full:
        columns.notes.append(Note("wrapped_buffer"))
    if (unscaled := _unscaled(arrays["actions"], buffer.action_space)) is not None:
        arrays["actions"] = unscaled
        columns.notes.append(Note("unscaled_actions"))
    if not getattr(buffer, "handle_timeout_termination", True):
        del arrays["truncated"]
        columns.names = list(arrays)
    return columns


def _unscaled(actions: NDArray[Any], space: Any) -> NDArray[Any] | None:
    """In the environment's units. None if they are in those already, as when filled by hand."""
    if not hasattr(space, "low") or not len(actions):
        return None
    low, high = space.low.ravel(), space.high.ravel()
    is_within = np.all((low <= actions) & (actions <= high))
    is_narrow = np.all((low >= -1) & (high <= 1))
    if np.abs(actions).max() > 1 + 1e-6 or (is_narrow and is_within) or np.isinf(high - low).any():
        return None
    return np.asarray(low + (actions + 1) / 2 * (high - low))
