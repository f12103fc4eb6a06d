"""Gymnasium's spaces become columns, each of which is a number or one of several labels."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from tdformer.control.agent.stored_spaces import check_keys
from tdformer.policies.flattening import flat, parts_of, width_of
from tdformer.support.messages import InputError, printable

Role = Literal["observation", "action"]

_MOST_COLUMNS = {"observation": 500, "action": 40}
_SIMPLE_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Column(NamedTuple):
    """A column has that many `labels`, from `low` upward. With none it is a number."""

    name: str
    low: float
    high: float
    labels: int = 0


def columns_of(space: Any, role: Role) -> tuple[Column, ...]:
    """Return the columns of a space that the agent can read, or refuse it."""
    _check_readable(space, role)
    check_width(width_of(space), role)
    return tuple(_columns(space, name=role, role=role))


def bounds_of(columns: tuple[Column, ...]) -> tuple[Tensor, Tensor]:
    low, high = torch.tensor([(x.low, x.high) for x in columns], dtype=torch.float64).T
    return low, high


def check_width(count: int, role: Role) -> None:
    most = _MOST_COLUMNS[role]
    if not 0 < count <= most:
        raise InputError(
            f"The {role} has {count:,} numbers or labels, and the agent takes 1 to {most}. Wrap "
            "the task so that it shows those that matter."
        )


def _check_readable(space: Any, role: Role) -> None:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        check_keys(space)
        for part in parts_of(space).values():
            _check_readable(part, role)
    elif isinstance(space, spaces.Box) and len(space.shape) > 1 and space.dtype == np.uint8:
        raise InputError(
            f"The {role} is an image, and the agent reads only a few numbers. Wrap the task so "
            "that it shows positions and speeds, or a short embedding."
        )
    elif not isinstance(space, _SIMPLE_SPACES):
        raise InputError(
            f"The agent cannot read an {role} space of type {type(space).__name__}. Give Box, "
            "Discrete, MultiDiscrete or MultiBinary, or a Tuple or Dict of those."
        )


def _columns(space: Any, name: str, role: Role) -> Iterator[Column]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in parts_of(space).items():
            yield from _columns(part, f"{name}.{key}", role)
        return
    lows, highs = _bounds(space)
    # A box of whole observations holds counts or places, whose order matters.
    has_labels = not isinstance(space, spaces.Box) or (role == "action" and lows.dtype.kind != "f")
    bounds = zip(lows.ravel().tolist(), highs.ravel().tolist(), strict=True)
    for i, (low, high) in enumerate(bounds):
        yield Column(
            name=f"{name}[{i}]" if lows.ndim else name,
            low=float(low),
            high=float(high),
            labels=int(high - low + 1) if has_labels else 0,
        )


def _bounds(space: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the lowest and the highest member of a simple space."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, int), np.ones(space.shape, int)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    low = np.asarray(space.start, np.int64)  # the space's own type may overflow
    return low, np.asarray(low + np.asarray(counts, np.int64) - 1)


def cells_of(member: Any, space: Any = None) -> NDArray[np.float64]:
    """Return one observation, action or reward as a new array of numbers, (d,)."""
    try:
        return flat(member, space).astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"A {type(member).__name__} is no member of the agent's spaces. Give what the task "
            "gives. Its reset returns an observation and a dict, and only the first is wanted."
        ) from error


def member_of(space: Any, cells: Iterator[float]) -> Any:
    """Return the member of a space that has those columns."""
    if isinstance(space, spaces.Dict):
        return {key: member_of(part, cells) for key, part in parts_of(space).items()}
    if isinstance(space, spaces.Tuple):
        return tuple(member_of(part, cells) for part in space.spaces)
    if isinstance(space, spaces.Discrete):
        return int(next(cells))
    numbers = np.fromiter(cells, np.float64, count=math.prod(space.shape))
    return numbers.astype(space.dtype).reshape(space.shape)


def checked(rows: NDArray[Any], columns: tuple[Column, ...], noun: str) -> NDArray[np.float64]:
    """Return a copy of rows (N, d) that fit the columns, or refuse them by that noun.

    Numbers may leave their bounds, as some simulators' do. Labels may not.
    """
    if rows.shape[1] != len(columns):
        raise InputError(
            f"The {noun} has {rows.shape[1]} numbers, and the agent's space has {len(columns)}. "
            "Give one of that space."
        )
    rows = rows.astype(np.float64)
    low, high, labels = np.array([(x.low, x.high, x.labels) for x in columns]).T
    is_label = (rows == np.round(rows)) & (low <= rows) & (rows <= high)
    is_sound = np.where(labels > 0, is_label, np.isfinite(rows))
    if is_sound.all():
        return rows

    row, place = np.argwhere(~is_sound)[0]
    column = columns[place]
    wanted = "a finite number"
    if column.labels:
        wanted = f"a whole number from {column.low:g} to {column.high:g}"
    raise InputError(
        f"The {noun} has {rows[row, place]:g} as {printable(column.name)}. Give {wanted}."
    )


def as_points(columns: tuple[Column, ...], rows: Tensor) -> Tensor:
    """Return observations (N, d) with each label made one-hot. A missing one stays NaN."""
    if not any(column.labels for column in columns):
        return rows
    parts = []
    for column, cells in zip(columns, rows.split(1, dim=1), strict=True):
        if column.labels:
            one_hot = (cells - column.low == torch.arange(column.labels)).to(cells.dtype)
            cells = one_hot.masked_fill(cells.isnan(), torch.nan)
        parts.append(cells)
    return torch.cat(parts, dim=1)


def from_points(columns: tuple[Column, ...], points: Tensor) -> Tensor:
    """Undo `as_points`, with the likeliest labels. Any further columns are dropped."""
    widths = point_widths(columns)
    parts = points[:, : sum(widths)].split(widths, dim=1)
    cells = [
        column.low + part.argmax(dim=1).double() if column.labels else part[:, 0]
        for column, part in zip(columns, parts, strict=True)
    ]
    return torch.column_stack(cells)


def point_widths(columns: tuple[Column, ...]) -> list[int]:
    return [column.labels or 1 for column in columns]
