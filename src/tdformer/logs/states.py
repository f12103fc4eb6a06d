"""How raw observations become rows of numbers, in a log and again at prediction time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer._messages import InputError, listed
from tdformer.logs.columns import Columns, Flags, Floats, canonical
from tdformer.logs.sources import is_named, open_columns

UNKNOWN_CATEGORY = -1


@dataclass(frozen=True)
class StateField:
    """One source column of the state. A label is stored as its index in `categories`."""

    name: str
    width: int
    categories: tuple[str, ...] | None = None


@dataclass(frozen=True)
class StateSchema:
    fields: tuple[StateField, ...]

    @classmethod
    def infer(cls, columns: Columns, state: list[str], next_state: list[str]) -> "StateSchema":
        fields = []
        paired = len(next_state) == len(state)
        for i, name in enumerate(state):
            array, categories = columns.array(name), None
            if columns.is_text(name) or _too_large_for_floats(array):
                labels = set(_as_text(array).ravel().tolist())
                if paired:
                    labels.update(_as_text(columns.array(next_state[i])).ravel().tolist())
                categories = tuple(sorted(labels - {""}))
            fields.append(StateField(name, _width(array), categories))
        return cls(tuple(fields))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(
            field.name if field.width == 1 else f"{field.name}[{i}]"
            for field in self.fields
            for i in range(field.width)
        )

    @property
    def category_counts(self) -> list[int]:
        """For each column of the encoded state: its number of labels, or 0 if it is numeric."""
        return [len(field.categories or ()) for field in self.fields for _ in range(field.width)]

    def encode(self, columns: Columns, names: Sequence[str], needed: Flags | bool = True) -> Floats:
        """The named columns, which stand for this schema's in order, as (rows, d)."""
        widths = [_width(columns.array(name)) for name in names]
        expected = self.names
        if sum(widths) != len(expected):
            columns.refuse(
                f"there are {sum(widths)} state columns, but the log's states have {len(expected)}",
                f"Give one row per state, with the columns {listed(expected)}",
            )
        categories = [field.categories for field in self.fields for _ in range(field.width)]
        blocks, start = [], 0
        for name, width in zip(names, widths, strict=True):
            blocks.append(_encode(columns, name, categories[start : start + width], needed))
            start += width
        return np.hstack(blocks)

    def read(self, observations: Any) -> Floats:
        """A user's states: by column name from a file, table or mapping, or else by position."""
        if not is_named(observations):
            return self._read_by_position(observations)
        with open_columns(observations) as columns:
            present = set(map(canonical, columns.names))
            wanted = [field.name for field in self.fields]
            if present.issuperset(map(canonical, self.names)):
                wanted = list(self.names)
            elif present.isdisjoint(map(canonical, wanted)) and self._may_go_by_position(columns):
                return self.encode(columns, columns.names)
            remedy = f"The states need the columns {listed(wanted)}, and these are present"
            return self.encode(columns, [columns.find(name, remedy) for name in wanted])

    def _may_go_by_position(self, columns: Columns) -> bool:
        """Whether one side has no names for its columns. A row of numbers is no header."""
        if list(columns.names) == ["observations"]:
            return True
        if columns.first_row == 0 and list(columns.names) == list(map(str, range(len(self.names)))):
            return True
        return len(self.fields) == 1 and all(
            name[:1].isalpha() and name not in (self.fields[0].categories or ())
            for name in columns.names
        )

    def _read_by_position(self, observations: Any) -> Floats:
        if hasattr(observations, "detach"):
            observations = observations.detach().cpu().numpy()
        labelled = any(self.category_counts)
        try:
            array = np.asanyarray(observations, dtype=object if labelled else None)
        except ValueError as error:
            raise InputError("The states differ in length. Give an (N, d) array.") from error
        d = len(self.names)
        if array.ndim < 2 and array.size in (0, d):
            array = array.reshape(-1, d)
        if labelled and array.ndim == 2:  # each column keeps its own type
            parts = {f"column {i}": array[:, i] for i in range(array.shape[1])}
        else:
            parts = {"observations": array}
        if array.ndim == 1 and d > 1:
            parts = {"observations": array[None]}
        columns = Columns("the given states", list(parts), parts.__getitem__)
        return self.encode(columns, columns.names)


def _width(array: NDArray[Any]) -> int:
    return 1 if array.ndim == 1 else int(array.shape[1])


def _too_large_for_floats(array: NDArray[Any]) -> bool:
    """Hashed ids, which float64 would merge."""
    return array.dtype.kind in "iu" and max(int(array.max()), -int(array.min())) > 2**53


def _as_text(array: NDArray[Any]) -> NDArray[np.str_]:
    return array.astype(str)


def _encode(
    columns: Columns, name: str, categories: list[tuple[str, ...] | None], needed: Flags | bool
) -> Floats:
    shape = (len(columns.array(name)), len(categories))
    if not any(categories):
        return columns.numbers(name, needed).reshape(shape)
    if not all(categories):
        columns.refuse("labels and numbers are mixed in one array", "Give one column for each")
    cells = _as_text(columns.labels(name, needed)).reshape(shape)
    codes = np.empty(shape)
    for i, labels in enumerate(categories):
        known = np.array(labels)
        nearest = np.searchsorted(known, cells[:, i]).clip(max=len(known) - 1)
        codes[:, i] = np.where(known[nearest] == cells[:, i], nearest, UNKNOWN_CATEGORY)
    return codes
