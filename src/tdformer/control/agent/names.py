"""An agent that knows what its columns are called finds them in a table by name."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from tdformer.control.agent.spaces import parts_of, width_of
from tdformer.logs.columns.table import canonical
from tdformer.logs.formats.sources import is_named, open_columns
from tdformer.logs.trajectories import Trajectories
from tdformer.policies.observations import Observations
from tdformer.support.messages import InputError, listed, option, quoted

Table = dict[str, NDArray[Any]]

# Such a name gives only a column's place, as in `observations[3]` or `obs_3`.
_PLACE = re.compile(r"(obs|observations?|states?|column)?(_?\d*|\[\d+\])")


@dataclass(frozen=True)
class Names:
    """The names of an observation's columns, in the order of its space.

    Attributes:
        labels: for each column that a log had as text, the labels that its numbers stand for.
        are_required: a table with other names is refused. That is so for the names of a log. The
            keys of a Dict space need not be any log's names.
    """

    columns: list[str]
    labels: dict[str, list[str]]
    are_required: bool

    @classmethod
    def of_space(cls, space: Any) -> "Names | None":
        if not isinstance(space, spaces.Dict):
            return None
        return cls(list(_keys(space)), labels={}, are_required=False)

    @classmethod
    def of_log(cls, log: Trajectories, order: Sequence[int]) -> "Names":
        """Take the names of the log's state columns, in that order."""
        names = log.state_names
        categories = zip(names, log._schema._categories, strict=True)
        labels = {name: list(own) for name, own in categories if own}
        return cls([names[i] for i in order], labels, are_required=True)

    def places_in(self, names: Sequence[str]) -> list[int] | None:
        """Return where each column is among those names, or None if they must go by position."""
        for spelled in (str, canonical):  # the exact name comes first, since `V` may not be `v`
            places = {spelled(name): i for i, name in enumerate(names)}
            if all(spelled(name) in places for name in self.columns):
                return [places[spelled(name)] for name in self.columns]
        is_one_column = len(names) == len(self.columns) == 1
        if not self.are_required or is_one_column or _are_places(names, self.columns):
            return None
        raise InputError(
            f"The agent reads the columns {listed(self.columns)}, and was given {listed(names)}. "
            f"Give those, and in a log name them with {option('state')}."
        )

    def as_numbers(self, name: str, cells: NDArray[Any]) -> NDArray[Any]:
        if name not in self.labels or cells.dtype.kind in "biuf":
            return cells
        codes = {label: code for code, label in enumerate(self.labels[name])}
        for unknown in set(cells.tolist()) - set(codes):
            raise InputError(
                f"The agent has never seen {quoted(unknown)} as {quoted(name)}. Give one of "
                f"{listed(codes)}."
            )
        return np.array([codes[label] for label in cells.tolist()])


def as_rows(observations: Any, names: Names | None) -> NDArray[np.float64]:
    """Return observations as numbers (N, d), by name where both sides have names."""
    table = _as_table(observations) if names else None
    if names and table and (places := names.places_in(list(table))) is not None:
        cells = list(table.values())
        found = zip(names.columns, places, strict=True)
        observations = np.column_stack([names.as_numbers(name, cells[i]) for name, i in found])
    remedy = "Give an array of numbers (N, d), with a row for each observation."
    try:
        rows = np.array(observations, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The observations are not all numbers. {remedy}") from error
    if not (rows.ndim and rows.size):
        raise InputError(f"There are no rows of observations. {remedy}")
    return rows.reshape(len(rows), -1)


def _as_table(observations: Any) -> Table | None:
    """Return each single column by its name, or None for a plain array."""
    if isinstance(observations, Observations):
        return {name: observations[name] for name in observations._names}
    if not is_named(observations):
        return None
    table: Table = {}
    with open_columns(observations) as columns:
        for name in columns.names:
            array = columns.array(name)
            entries = [array] if array.ndim == 1 else list(array.T)
            table |= dict(zip(_entries(name, len(entries)), entries, strict=True))
    return table


def _keys(space: Any, above: str = "") -> Iterator[str]:
    for key, part in parts_of(space):
        if isinstance(part, spaces.Dict):
            yield from _keys(part, f"{above}{key}.")
        else:
            yield from _entries(f"{above}{key}", width_of(part))


def _entries(name: str, width: int) -> list[str]:
    return [name] if width == 1 else [f"{name}[{i}]" for i in range(width)]


def _are_places(first: Sequence[str], second: Sequence[str]) -> bool:
    """Tell whether one side only numbers its columns, so that there are no names to match."""
    sides = [set(map(canonical, names)) for names in (first, second)]
    is_numbered = any(all(map(_PLACE.fullmatch, side)) for side in sides)
    return is_numbered and sides[0].isdisjoint(sides[1])
