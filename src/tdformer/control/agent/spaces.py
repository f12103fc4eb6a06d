"""Gymnasium's spaces become columns, each of which is a number or one of several labels."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from tdformer.support.messages import InputError, listed, printable

_MOST_COLUMNS = {"observation": 500, "action": 40}
MOST_ACTIONS = 200  # labels, in all columns
_SIMPLE_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_CURVATURE = 0.3  # the prior size of a continuous action's square, beside that of the action


class Column(NamedTuple):
    """A column has that many `labels`, from `low` upward. With none it is a number."""

    name: str
    low: float
    high: float
    labels: int = 0


def columns_of(space: Any, role: str) -> tuple[Column, ...]:
    """The columns of an "observation" or an "action". A dict's parts go by their sorted keys."""
    _check_readable(space, role)
    check_width(width_of(space), role)
    return tuple(_columns(space, role, role))


def width_of(space: Any) -> int:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(width_of(part) for _, part in parts_of(space))
    return math.prod(space.shape)


def check_width(count: int, role: str) -> None:
    if not 0 < count <= (most := _MOST_COLUMNS[role]):
        raise InputError(
            f"The {role} has {count:,} numbers or labels, and the agent takes 1 to {most}. Wrap "
            "the task so that it shows those that matter."
        )


def _check_readable(space: Any, role: str) -> None:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for _, part in parts_of(space):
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


def _columns(space: Any, name: str, role: str) -> Iterator[Column]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in parts_of(space):
            yield from _columns(part, f"{name}.{key}", role)
        return
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.zeros(space.shape, int), np.ones(space.shape, int)
    else:
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        low = np.asarray(space.start, np.int64)  # the space's own type may overflow
        high = np.asarray(low + np.asarray(counts, np.int64) - 1)
    # A box of whole observations holds counts or places, whose order matters.
    is_label = not isinstance(space, spaces.Box) or (role == "action" and low.dtype.kind != "f")
    for i, ends in enumerate(zip(low.ravel().tolist(), high.ravel().tolist(), strict=True)):
        labels = int(ends[1] - ends[0] + 1) if is_label else 0
        yield Column(f"{name}[{i}]" if low.ndim else name, float(ends[0]), float(ends[1]), labels)


def parts_of(space: Any) -> list[tuple[Any, Any]]:
    """The keys and the parts of a Dict or a Tuple, in the order of their columns."""
    if not isinstance(space, spaces.Dict):
        return list(enumerate(space.spaces))
    try:
        json.dumps([_plain(key) for key in space.spaces])  # or else it could not be saved
        return sorted(space.spaces.items())
    except TypeError as error:
        raise InputError(
            f"The agent cannot sort and save the keys {listed(space.spaces)} of a Dict. Give keys "
            "that are all text."
        ) from error


def _plain(key: Any) -> Any:
    return key.item() if isinstance(key, np.generic) else key


def flat(value: Any) -> NDArray[np.float64]:
    """The columns of one observation or action, as a new array."""
    if isinstance(value, Mapping) and value:
        value = tuple(value[key] for key in sorted(value))
    if isinstance(value, tuple | list) and value:
        return np.concatenate([flat(part) for part in value])
    try:
        return np.array(value, dtype=np.float64).ravel()
    except (TypeError, ValueError) as error:
        raise InputError(
            f"A {type(value).__name__} is no member of the agent's spaces. Give what the task "
            "gives. Its reset returns an observation and a dict, and only the first is wanted."
        ) from error


def checked(rows: NDArray[Any], columns: tuple[Column, ...], role: str) -> NDArray[np.float64]:
    """Numbers may leave their bounds, as some simulators' do. Labels may not."""
    if rows.shape[1] != len(columns):
        raise InputError(
            f"The {role} has {rows.shape[1]} numbers, and the agent's space has {len(columns)}. "
            "Give one of that space."
        )
    low, high, labels = np.array([x[1:] for x in columns]).T
    is_label = (rows == np.round(rows + 0.0)) & (low <= rows) & (rows <= high)
    if not (is_sound := np.where(labels > 0, is_label, np.isfinite(rows))).all():
        row, column = np.argwhere(~is_sound)[0]
        wanted = f"a whole number from {low[column]:g} to {high[column]:g}"
        raise InputError(
            f"The {role} has {rows[row, column]:g} as {printable(columns[column].name)}. Give "
            f"{wanted if labels[column] else 'a finite number'}."
        )
    return rows.astype(np.float64)


def shaped(space: Any, cells: Iterator[float]) -> Any:
    """The member of a space that has those columns."""
    if isinstance(space, spaces.Dict):
        return {key: shaped(part, cells) for key, part in parts_of(space)}
    if isinstance(space, spaces.Tuple):
        return tuple(shaped(part, cells) for part in space.spaces)
    if isinstance(space, spaces.Discrete):
        return int(next(cells))
    numbers = np.fromiter(cells, np.float64, math.prod(space.shape))
    return numbers.astype(space.dtype).reshape(space.shape)


def described(space: Any) -> Any:
    """A space as JSON. Bounds are written as text, since they may be infinite."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = [[_plain(key), described(part)] for key, part in parts_of(space)]
        return ["Dict" if isinstance(space, spaces.Dict) else "Tuple", parts]
    if isinstance(space, spaces.Box):
        bounds = (x.astype(np.float64).astype(str).tolist() for x in (space.low, space.high))
        return ["Box", *bounds, str(space.dtype)]
    if isinstance(space, spaces.Discrete):
        return ["Discrete", int(space.n), int(space.start)]
    if isinstance(space, spaces.MultiDiscrete):
        return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist(), str(space.dtype)]
    return ["MultiBinary", list(space.shape)]


def restored(description: Any) -> spaces.Space[Any]:
    match description:
        case ["Dict", parts]:
            return spaces.Dict({_as_key(key): restored(part) for key, part in parts})
        case ["Tuple", parts]:
            return spaces.Tuple(restored(part) for _, part in parts)
        case ["Box", low, high, dtype]:
            return spaces.Box(_as_bounds(low, dtype), _as_bounds(high, dtype), dtype=dtype)
        case ["Discrete", n, start]:
            return spaces.Discrete(n, start=start)
        case ["MultiDiscrete", counts, start]:
            return spaces.MultiDiscrete(counts, start=start)
        case ["MultiDiscrete", counts, start, dtype]:
            return spaces.MultiDiscrete(counts, dtype=dtype, start=start)
        case ["MultiBinary", shape]:
            return spaces.MultiBinary(shape)
    # A Tuple or a Dict may be stored under the name of a subclass. Only a Tuple counts its parts.
    parts = description[1]
    is_tuple = [key for key, _ in parts] == list(range(len(parts)))
    return restored(["Tuple" if is_tuple else "Dict", parts])


def _as_key(key: Any) -> Any:
    """JSON makes a list of a tuple."""
    return tuple(map(_as_key, key)) if isinstance(key, list) else key


def _as_bounds(texts: Any, dtype: str) -> NDArray[Any]:
    bounds = np.array(texts, np.float64)
    if np.dtype(dtype).kind not in "iu":
        return bounds.astype(dtype)
    # As a float, the largest 64-bit integer is rounded up to one that its type cannot hold.
    largest = np.iinfo(dtype).max
    whole = [min(int(bound), largest) for bound in bounds.ravel().tolist()]
    return np.array(whole, dtype).reshape(bounds.shape)


def as_points(columns: tuple[Column, ...], rows: Tensor) -> Tensor:
    """Observations (N, d) with each label made one-hot. A missing one stays NaN."""
    if not any(x.labels for x in columns):
        return rows
    parts = [
        (cells - x.low == torch.arange(x.labels)) + 0 * cells if x.labels else cells
        for x, cells in zip(columns, rows.split(1, dim=1), strict=True)
    ]
    return torch.cat(parts, dim=1)


@dataclass(frozen=True)
class Actions:
    """Inside the agent, a label is its index and a number runs from −1 to 1."""

    columns: tuple[Column, ...]

    def __post_init__(self) -> None:
        if not all(np.isfinite(x.high - x.low) for x in self.columns):
            raise InputError(
                "The action has no bounds, so the agent cannot know what to try. Give a Box with "
                "finite ones."
            )
        if (labels := sum(x.labels for x in self.columns)) > MOST_ACTIONS:
            raise InputError(
                f"There are {labels:,} discrete actions, and the agent takes {MOST_ACTIONS}. Give "
                "them as a MultiDiscrete of their parts, or as a Box of floats."
            )

    def encoded(self, actions: Tensor) -> Tensor:
        origin, unit = self._units
        return ((actions - origin) / unit.where(unit > 0, 1)).float()

    def decoded(self, actions: Tensor) -> Tensor:
        origin, unit = self._units
        low, high = torch.tensor([x[1:3] for x in self.columns], dtype=torch.float64).T
        return (origin + unit * actions).clamp(low, high)

    def random(self, count: int, rng: np.random.Generator) -> Tensor:
        draws = torch.from_numpy(rng.random((count, len(self.columns))))
        labels = self.labels
        return (draws * labels).floor().where(labels > 0, 2 * draws - 1).float()

    def basis(self, actions: Tensor) -> Tensor:
        """The functions of an action in which the model is linear, (N, p), starting with 1."""
        parts = [actions.new_ones(len(actions), 1)]
        for column, cells in zip(self.columns, actions.T, strict=True):
            if column.labels:
                parts.append(_contrasts(column.labels).float()[cells.long()])
            else:
                parts.append(torch.column_stack([cells, _CURVATURE * (cells.square() - 0.5)]))
        return torch.cat(parts, dim=1)

    @cached_property
    def probes(self) -> Tensor:
        """The basis at an action of zeros, and then with each other level of one column."""
        rows = [torch.zeros(1, len(self.columns))]
        for unit, column in zip(torch.eye(len(self.columns)), self.columns, strict=True):
            levels = torch.arange(1, column.labels) if column.labels else torch.tensor([-1, 1])
            rows.append(levels[:, None] * unit)
        return self.basis(torch.cat(rows).float())

    def best(self, values: Tensor) -> Tensor:
        """Each column's best label, or the peak of its parabola, from values at the `probes`."""
        sizes = [x.labels - 1 if x.labels else 2 for x in self.columns]
        chosen = []
        gains = (values[:, 1:] - values[:, :1]).split(sizes, dim=1)
        for column, gain in zip(self.columns, gains, strict=True):
            if column.labels:
                chosen.append(pad(gain, (1, 0)).argmax(dim=1).float())
            else:
                bend = (-2 * gain.sum(dim=1)).clamp(min=1e-30)
                chosen.append(((gain[:, 1] - gain[:, 0]) / bend).clamp(-1, 1))
        return torch.column_stack(chosen)

    @cached_property
    def labels(self) -> Tensor:
        return torch.tensor([x.labels for x in self.columns])

    @cached_property
    def _units(self) -> tuple[Tensor, Tensor]:
        pairs = [
            (x.low, 1) if x.labels else ((x.low + x.high) / 2, (x.high - x.low) / 2)
            for x in self.columns
        ]
        origin, unit = torch.tensor(pairs, dtype=torch.float64).T
        return origin, unit


@cache
def _contrasts(labels: int) -> Tensor:
    """Helmert's contrasts put all labels equally far apart, in one column less."""
    order = torch.arange(1, labels)
    rows = torch.arange(labels)[:, None]
    return ((rows < order).float() - order * (rows == order)) * (2 / (order * (order + 1))).sqrt()
