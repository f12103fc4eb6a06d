"""Logs in memory: frames, mappings of arrays, lists of episodes, and replay buffers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tdformer.logs.columns.conversion import as_arrow
from tdformer.logs.columns.libraries import COSTS, REWARDS
from tdformer.logs.columns.table import Columns, canonical
from tdformer.logs.formats import tianshou
from tdformer.logs.formats.episodic import in_order
from tdformer.logs.formats.tables import table_columns
from tdformer.logs.formats.torchrl import from_oldest
from tdformer.logs.limits import check_nesting
from tdformer.logs.notes import Note
from tdformer.support.messages import InputError

_BUFFER = "the replay buffer"


def is_table(source: object) -> bool:
    return any(hasattr(source, attribute) for attribute in ("columns", "column_names"))


def memory_columns(source: Any) -> Columns:
    if isinstance(source, Mapping):
        arrays = dict(flatten(source))
        return Columns("the arrays", list(arrays), arrays.__getitem__)
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return pandas_columns(source)
    if is_table(source) and hasattr(source, "__arrow_c_stream__"):
        return table_columns("the table", pa.table(source), first_row=0)
    if all(hasattr(source, name) for name in ("observations", "dones", "timeouts", "pos", "full")):
        return _buffer_columns(source)
    if hasattr(source, "_meta") and hasattr(source, "last_index"):
        arrays = dict(flatten(_as_mapping(source._meta)))
        counters = {name: x for name, x in vars(source).items() if name in tianshou.COUNTERS}
        return tianshou.ring_columns(_BUFFER, counters, in_order(arrays), arrays.__getitem__)
    if hasattr(source, "_storage") and hasattr(source, "_writer"):  # TorchRL
        every, cursor = source[:], getattr(source._writer, "_cursor", 0)
        arrays, (*batch, steps) = dict(flatten(every)), every.shape
        return from_oldest(_BUFFER, list(arrays), arrays.__getitem__, len(batch), steps, cursor)
    raise InputError(
        f"Cannot read a {type(source).__name__}. Give a path, a DataFrame, a list of episodes, or "
        "a mapping of arrays such as {'observations': ..., 'rewards': ..., 'terminals': ...}."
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


def _as_mapping(batch: Any) -> dict[str, Any]:
    return {key: _as_mapping(x) if hasattr(x, "items") else x for key, x in batch.items()}


def episode_of(episode: Any, number: int) -> Columns:
    """Read one of a list of episodes. Its observations may have one more row than its rewards.

    A single value holds for every step, but an end flag only for the last.
    """
    arrays = dict(flatten(vars(episode) if is_dataclass(episode) else episode))
    lengths = {name: len(x) for name, x in arrays.items() if _is_sequence(x)}
    steps = min(filter(None, lengths.values()), default=1)
    for name, cells in list(arrays.items()):
        if isinstance(cells, bool | np.bool_):
            arrays[name] = cells & (np.arange(steps) == steps - 1)
        elif name not in lengths:
            arrays[name] = [cells] * steps
        elif lengths[name] == steps + 1:
            arrays[name], arrays[f"next_{name}"] = cells[:-1], cells[1:]
    return Columns(f"episode {number} of the list", list(arrays), arrays.__getitem__)


def are_steps(records: Sequence[Any]) -> bool:
    """Tell whether the records are mappings with one reward each, as opposed to whole episodes."""
    if not all(isinstance(record, Mapping) for record in records):
        return False
    cells = dict(flatten(records[0]))
    rewards = [x for name, x in cells.items() if canonical(name) in REWARDS + COSTS]
    return not all(map(_is_sequence, rewards or cells.values()))


def _is_sequence(cells: Any) -> bool:
    return isinstance(cells, list | tuple) or bool(getattr(cells, "shape", ()))


def record_columns(place: str, records: Sequence[Any], first_row: int = 0) -> Columns:
    """Read a mapping for each step. Nested names are joined with a full stop."""
    rows = [dict(flatten(x, separator=".")) if isinstance(x, Mapping) else {} for x in records]
    names = list(dict.fromkeys(name for row in rows for name in row))
    return Columns(place, names, lambda x: as_arrow([row.get(x) for row in rows]), first_row)


def pandas_columns(frame: Any, place: str = "the table", first_row: int = 0) -> Columns:
    # Column by column, so that an unused column of odd objects does no harm.
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    readers: list[tuple[str, Callable[[], Any]]] = []
    for name, cells in frame.items():
        if cells.dtype == object and len(cells) and isinstance(cells.iloc[0], Mapping):
            nested = record_columns(place, cells.tolist())
            readers += [(f"{name}.{x}", partial(nested.fetch, x)) for x in nested.names]
        else:
            readers.append((str(name), partial(as_arrow, cells)))
    by_name = dict(readers)
    return Columns(place, [name for name, _ in readers], lambda x: by_name[x](), first_row)


def _buffer_columns(buffer: Any) -> Columns:
    """Read a ring of (size, environments, ...) from its oldest step, one environment at a time."""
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
    columns = Columns(_BUFFER, list(arrays), arrays.__getitem__)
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
    """Return actions in the environment's units, or None if they are in those already."""
    if not hasattr(space, "low") or not len(actions):
        return None
    low, high = space.low.ravel(), space.high.ravel()
    is_within = np.all((low <= actions) & (actions <= high))
    is_narrow = np.all((low >= -1) & (high <= 1))
    if np.abs(actions).max() > 1 + 1e-6 or (is_narrow and is_within) or np.isinf(high - low).any():
        return None
    return np.asarray(low + (actions + 1) / 2 * (high - low))
