"""An agent that knows what its columns are called finds them in a table by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from tdformer.logs.formats.sources import is_named, open_columns
from tdformer.logs.trajectories import Trajectories
from tdformer.policies.flattening import entries_of, names_of
from tdformer.policies.names import by_name, is_bare, places_of
from tdformer.policies.observations import Observations
from tdformer.support.messages import InputError, listed, quoted

Table = dict[str, NDArray[Any]]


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
        return cls(list(names_of(space)), labels={}, are_required=False)

    @classmethod
    def of_log(cls, log: Trajectories, order: Sequence[int]) -> "Names":
        """Take the names of the log's state columns, in that order."""
        names = log.state_names
        categories = zip(names, log._schema._categories, strict=True)
        labels = {name: list(texts) for name, texts in categories if texts}
        return cls([names[i] for i in order], labels, are_required=True)

    def places_in(self, names: Sequence[str]) -> list[int] | None:
        """Return where each column is among those names, or None if they must go by position."""
        if len(names) == len(self.columns) == 1:
            return [0]
        if self.are_required:
            return places_of(self.columns, names)
        if is_bare(names) and set(names) != set(self.columns):  # a key 0 is not `observations[0]`
            return None
        places = [x for x in by_name(tuple(self.columns), tuple(names)) if x is not None]
        return places if len(set(places)) == len(self.columns) else None

    def as_numbers(self, name: str, cells: NDArray[Any]) -> NDArray[Any]:
        """Return a column with any text replaced by the numbers that stand for it."""
        if name not in self.labels or cells.dtype.kind in "biuf":
            return cells
        codes = {label: code for code, label in enumerate(self.labels[name])}
        texts = cells.tolist()
        unknown = [text for text in texts if text not in codes]
        if unknown:
            raise InputError(
                f"The agent has never seen {quoted(unknown[0])} as {quoted(name)}. Give one of "
                f"{listed(codes)}."
            )
        return np.array([codes[text] for text in texts])


def as_rows(observations: Any, names: Names | None) -> NDArray[np.float64]:
    """Return observations as numbers (N, d), by name where both sides have names."""
    if names:
        observations = _in_order_of(names, observations)
    remedy = "Give an array of numbers (N, d), with a row for each observation."
    try:
        rows = np.array(observations, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The observations are not all numbers. {remedy}") from error
    if not (rows.ndim and rows.size):
        raise InputError(f"There are no rows of observations. {remedy}")
    return rows.reshape(len(rows), -1)


def _in_order_of(names: Names, observations: Any) -> Any:
    """Return the named columns of a table. What goes by position is returned as it is."""
    table = _as_table(observations)
    places = names.places_in(list(table)) if table else None
    if places is None:
        return observations
    cells = list(table.values())
    matches = zip(names.columns, places, strict=True)
    return np.column_stack([names.as_numbers(name, cells[place]) for name, place in matches])


def _as_table(observations: Any) -> Table:
    """Return each single column by its name. A plain array has none."""
    if isinstance(observations, Observations):
        return {name: observations[name] for name in observations._names}
    table: Table = {}
    if is_named(observations):
        with open_columns(observations) as columns:
            for name in columns.names:
                array = columns.array(name)
                entries = [array] if array.ndim == 1 else list(array.T)
                table |= dict(zip(entries_of(name, len(entries)), entries, strict=True))
    return table
