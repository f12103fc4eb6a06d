"""How raw observations become rows of numbers, in a log and again at prediction time."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from statistics import median, mode
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.columns.table import NO_STATE, Columns, canonical
from tdformer.logs.formats.sources import is_named, open_columns
from tdformer.support.messages import InputError, listed, option

UNKNOWN_CATEGORY = STEP = -1
_JOINED_ROWS, _FIRST_ROWS = 1024, 2**13


@dataclass(frozen=True)
class StateField:
    """A field is one source column of the state. A label is stored as its index in `categories`."""

    name: str
    width: int
    categories: tuple[str, ...] | None = None
    whole: bool = False  # it was logged as integers
    usual: tuple[Any, ...] | None = None  # stands in for each empty entry, if those are allowed
    commonest: str | None = None  # of text that was added to the log's own state, and comes last

    @classmethod
    def added(cls, name: str, counts: Counter[str]) -> "StateField":
        labels = tuple(sorted(counts))
        return cls(name, 1, labels, commonest=max(labels, key=counts.__getitem__))


@dataclass(frozen=True)
class StateSchema:
    """A schema says how columns make a state.

    With a `history` of k, a state is the latest observation and then k − 1 looks back.

    If cells may be empty, the second half of the `fields` flags those of the first.

    An estimator may add `clocks` as last columns. Each counts the steps in a row for which the flag
    in its column has been up, to at most `clock_limit`. That of `STEP` counts from the start.
    """

    fields: tuple[StateField, ...]
    history: int = 1
    clocks: tuple[int, ...] = ()
    clock_limit: int = 0

    @classmethod
    def described(cls, description: dict[str, Any]) -> "StateSchema":
        fields = (
            StateField(
                f["name"],
                f["width"],
                f["categories"] and tuple(f["categories"]),
                f.get("whole", False),
                f.get("usual") and tuple(f["usual"]),
                f.get("commonest"),
            )
            for f in description["state"]
        )
        return cls(tuple(fields), description.get("history", 1))

    def describe(self) -> dict[str, Any]:
        return {"state": [asdict(field) for field in self.fields], "history": self.history}

    @classmethod
    def infer(
        cls, columns: Columns, state: list[str], next_state: list[str], carries: bool = False
    ) -> "StateSchema":
        fields = []
        paired = len(next_state) == len(state)
        for i, name in enumerate(state):
            array, categories = columns.array(name), None
            if columns.is_text(name) or _too_large_for_floats(array):
                labels = set(_as_text(array).ravel().tolist())
                if paired:
                    labels.update(_as_text(columns.array(next_state[i])).ravel().tolist())
                categories = tuple(sorted(labels - {""}))
            usual = _usual(columns, name, categories is not None) if carries else None
            whole = array.dtype.kind in "iu"
            fields.append(StateField(name, _width(array), categories, whole, usual))
        flags = [StateField(f"{field.name} missing", field.width) for field in fields * carries]
        return cls((*fields, *flags))

    @property
    def logged(self) -> tuple[StateField, ...]:
        """Return the fields that are columns of the log."""
        return self.fields[: len(self.fields) // 2] if self.fields[0].usual else self.fields

    @cached_property
    def as_loaded(self) -> "StateSchema":
        """Return the schema without any text that was added for other policies."""
        fields = tuple(field for field in self.fields if field.commonest is None)
        return self if fields == self.fields else replace(self, fields=fields)

    @cached_property
    def names(self) -> tuple[str, ...]:
        latest = [
            field.name if field.width == 1 else f"{field.name}[{i}]"
            for field in self.fields
            for i in range(field.width)
        ]
        earlier = (f"{name} ({k} back)" for k in range(1, self.history) for name in latest)
        return (
            *latest,
            *earlier,
            *("step" if i == STEP else f"{latest[i]} for" for i in self.clocks),
        )

    @property
    def width(self) -> int:
        """Return the width of one observation."""
        return sum(field.width for field in self.fields)

    @property
    def category_counts(self) -> list[int]:
        """Return each encoded column's number of labels, or 0 if it is numeric."""
        counts = [len(labels or ()) for labels in self._categories]
        return counts * self.history + [0] * len(self.clocks)

    @cached_property
    def _categories(self) -> list[tuple[str, ...] | None]:
        return [field.categories for field in self.fields for _ in range(field.width)]

    def labels_at(self, place: int) -> tuple[str, ...] | None:
        """Return the labels of a column of one encoded observation, or None if it is numeric."""
        return self._categories[place]

    def admitting(self, other: "StateSchema", new_labels: bool) -> "StateSchema":
        """Return a schema for the states of another log too.

        Its labels join these, or else become unknown.
        """

        def kinds(schema: StateSchema) -> list[str]:
            labelled = zip(schema.names, schema.category_counts, strict=True)
            return [canonical(name) + " (text)" * bool(count) for name, count in labelled]

        if kinds(self) != kinds(other):
            raise InputError(
                f"The log's state is {listed(kinds(other))}, but the earlier one's is "
                f"{listed(kinds(self))}. Name those columns with {option('state')}."
            )
        if not (new_labels and any(self.category_counts)):
            return self
        fields = [
            replace(
                f, categories=f.categories and tuple(sorted({*f.categories, *(g.categories or ())}))
            )
            for f, g in zip(self.fields, other.fields, strict=True)
        ]
        return replace(self, fields=tuple(fields))

    def recode(self, states: Floats, source: "StateSchema") -> Floats:
        """Recode states that a schema with other labels encoded."""
        states = states.copy()
        pairs = zip(self._categories, source._categories, strict=True)
        for i, (ours, theirs) in enumerate(list(pairs) * self.history):
            if ours and theirs and ours != theirs:
                place = {label: code for code, label in enumerate(ours)}
                codes = [
                    *(place.get(label, UNKNOWN_CATEGORY) for label in theirs),
                    UNKNOWN_CATEGORY,
                ]
                known = ~np.isnan(states[:, i])
                states[known, i] = np.array(codes)[states[known, i].astype(int)]
        return states

    def stack(self, frames: Floats) -> Floats:
        """Return states from encoded observations (N, history, d), with the latest last.

        An earlier number is kept as its change, which standardising then makes visible.
        """
        frames = frames[:, ::-1]
        labelled = [labels is not None for labels in self._categories]
        earlier = np.where(labelled, frames[:, 1:], frames[:, :-1] - frames[:, 1:])
        return np.concatenate([frames[:, :1], earlier], axis=1).reshape(
            len(frames), frames.shape[1] * self.width
        )

    def advanced(self, states: Floats, observations: Floats) -> Floats:
        """Return the states one step later, when those encoded observations have been made."""
        states, clocks = np.split(states, [self.width * self.history], axis=1)
        parts = [observations]
        if self.history > 1:
            newest = self.stack(np.stack([states[:, : self.width], observations], axis=1))
            parts = [newest, states[:, self.width : -self.width]]
        return np.concatenate([*parts, self.ticked(clocks, observations)], axis=1)

    def ticked(self, clocks: Floats, observations: Floats) -> Floats:
        """Return the clocks one step later, when those encoded observations have been made."""
        running = (np.array(self.clocks) == STEP) | (observations[:, list(self.clocks)] > 0)
        return np.asarray(np.minimum((clocks + 1) * running, self.clock_limit))

    def with_clocks(self, states: Floats, steps: Integers) -> Floats:
        """Add clocks to states. Rows follow each other wherever their `steps` do."""
        rows, clocks = np.arange(len(steps))[:, None], np.array(self.clocks, int)
        before = np.maximum.accumulate(rows * (np.diff(steps, prepend=-2) != 1)[:, None] - 1)
        down = np.maximum.accumulate(np.where(states[:, clocks] > 0, before, rows))
        counts = np.where(clocks == STEP, steps[:, None], rows - down)
        return np.hstack([states, counts.clip(max=self.clock_limit)])

    def as_logged(self, states: Floats) -> NDArray[Any]:
        """Return the latest observations for a user's function: labels as text, ids whole."""
        latest = states[:, : len(self._categories)]
        if not any(self._categories):
            return (
                latest.astype(np.int64) if self.fields[0].whole and latest.shape[1] == 1 else latest
            )
        cells = latest.astype(object)
        if self.as_loaded.width == 1 < self.width:
            cells[:, :1] = self.as_loaded.as_logged(states)
        for i, labels in enumerate(self._categories):
            if labels:
                cells[:, i] = np.array(labels, dtype=object)[latest[:, i].astype(int)]
        return cells

    def column(self, states: Floats, index: int) -> NDArray[Any]:
        """Return one column of encoded states, with labels as text."""
        labels = (self._categories * self.history)[index]
        return np.array(labels)[states[:, index].astype(int)] if labels else states[:, index]

    def table(self, states: Floats) -> dict[str, NDArray[Any]]:
        """Return every `column`, by its name."""
        return {name: self.column(states, i) for i, name in enumerate(self.names)}

    def encode(self, columns: Columns, names: Sequence[str], needed: Flags | bool = True) -> Floats:
        """Encode the named columns, which stand for this schema's in order, as (rows, d)."""
        widths = [_width(columns.array(name)) for name in names]
        expected, usual = self.names, [x for field in self.fields for x in field.usual or ()]
        if self.as_loaded is not self and sum(widths) == self.as_loaded.width:
            return self._with_commonest(self.as_loaded.encode(columns, names, needed))
        if usual and sum(widths) == len(usual):
            return self._with_flags(columns, names, usual)
        if usual and sum(widths) == len(expected) and needed is True:
            return self._with_own_flags(columns, names, usual)
        if sum(widths) != len(expected):
            columns.refuse(
                f"there are {sum(widths)} state columns, but the log's states have {len(expected)}",
                f"Give one row per state, with the columns {listed(expected)}",
            )
        categories = self._categories
        blocks, start = [], 0
        for name, width in zip(names, widths, strict=True):
            blocks.append(_encode(columns, name, categories[start : start + width], needed))
            start += width
        # Narrow columns are joined a few rows at a time, which keeps the writes in the cache.
        states = np.empty((len(blocks[0]), len(expected)))
        for first in range(0, len(states), _JOINED_ROWS):
            rows = slice(first, first + _JOINED_ROWS)
            np.concatenate([block[rows] for block in blocks], axis=1, out=states[rows])
        return states

    def _with_commonest(self, states: Floats) -> Floats:
        added = self.fields[len(self.as_loaded.fields) :]
        warnings.warn(
            f"The states lack {listed(x.name for x in added)}, so each was given the commonest "
            f"label, {listed(x.commonest for x in added)}.",
            stacklevel=4,
        )
        codes = [(x.categories or ()).index(x.commonest) for x in added]
        return np.hstack([states, np.tile(codes, (len(states), 1))])

    def _with_flags(self, columns: Columns, names: Sequence[str], usual: list[Any]) -> Floats:
        empty = [columns.empty_cells(name) for name in names]
        ends, arrays = np.cumsum([_width(x) for x in empty]), {}
        for name, cells, stop in zip(names, empty, ends, strict=True):
            own, stand_in = columns.array(name), np.array(usual[stop - _width(cells) : stop])
            own = _as_text(own) if stand_in.dtype.kind == "U" else columns.numbers(name, ~cells)
            arrays[name] = np.where(cells, stand_in, own)
        arrays["\0flags"] = np.column_stack(empty)
        return self._plain.encode(replace(columns, names=[*arrays], fetch=arrays.get), [*arrays])

    def _with_own_flags(self, columns: Columns, names: Sequence[str], usual: list[Any]) -> Floats:
        """A cell may be empty although its flag is not set."""
        arrays = [columns.array(name).reshape(len(columns.array(name)), -1) for name in names]
        entries = dict(zip(self.names, (x for array in arrays for x in array.T), strict=True))
        apart = replace(columns, names=self.names, fetch=entries.get)
        states = self._with_flags(apart, self.names[: len(usual)], usual)
        flags = np.column_stack([apart.numbers(name) for name in self.names[len(usual) :]])
        states[:, len(usual) :] = np.maximum(states[:, len(usual) :], flags)
        return states

    @cached_property
    def _plain(self) -> "StateSchema":
        """Return the same columns, of which none may be empty."""
        return replace(self, fields=tuple(replace(x, usual=None) for x in self.fields))

    def read(self, observations: Any) -> Floats:
        """Read a user's states, by name from a file, table or mapping, or else by position."""
        if self.history > 1:
            return self._read_frames(observations)
        if not is_named(observations):
            columns = self.by_position(observations)
            return self.encode(columns, columns.names)
        with open_columns(observations) as columns:
            return self.encode(columns, self.names_in(columns))

    def names_in(self, columns: Columns) -> list[str]:
        """Return the columns of a user's table that hold the state."""
        present = set(map(canonical, columns.names))
        wanted = [field.name for field in self.logged]
        if self.as_loaded is not self and not present.issuperset(map(canonical, wanted)):
            return self.as_loaded.names_in(columns)
        if present.issuperset(map(canonical, self.names)):
            wanted = list(self.names)
        elif present.isdisjoint(map(canonical, wanted)) and self._may_go_by_position(columns):
            return list(columns.names)
        remedy = f"The states need the columns {listed(wanted)}, and these are present"
        return [columns.find(name, remedy) for name in wanted]

    def read_first(self, observations: Any) -> Floats:
        """Return states at which episodes start, from one observation each."""
        latest = replace(self, history=1).read(observations)
        return self.stack(latest[:, None].repeat(self.history, axis=1))

    def _read_frames(self, observations: Any) -> Floats:
        single, d = replace(self, history=1), len(self._categories)
        if is_named(observations):
            with open_columns(observations) as columns:
                bare = list(columns.names) == ["observations"]
                observations = columns.array("observations") if bare else []
        frames = np.asarray(observations, dtype=object if any(self._categories) else None)
        if self.fields[0].usual and math.prod(frames.shape[1:]) == self.history * d // 2:
            return self.stack(self._carried(frames.reshape(len(frames), self.history, d // 2)))
        if frames.shape[1:] not in ((self.history, d), (self.history * d,)):
            raise InputError(
                f"A state is the last {self.history} observations. Give an array "
                f"(N, {self.history}, {d}), with the latest last."
            )
        return self.stack(single.read(frames.reshape(-1, d)).reshape(-1, self.history, d))

    def _carried(self, frames: NDArray[Any]) -> Floats:
        """Encode frames that lack the flags. An empty cell takes the last known value in them."""
        count, steps, d = frames.shape
        encoded = replace(self, history=1).read(frames.reshape(-1, d)).reshape(count, steps, 2 * d)
        for k in range(1, steps):
            is_empty = encoded[:, k, d:] > 0
            encoded[:, k, :d][is_empty] = encoded[:, k - 1, :d][is_empty]
        return encoded

    def _may_go_by_position(self, columns: Columns) -> bool:
        """Tell whether one side has no names for its columns. A row of numbers is no header."""
        if self.names[0] == NO_STATE:  # no column stands for it
            return False
        if list(columns.names) == ["observations"]:
            return True
        if columns.first_row == 0 and list(columns.names) == list(map(str, range(len(self.names)))):
            return True
        return len(self.fields) == 1 and all(
            name[:1].isalpha() and name not in (self.fields[0].categories or ())
            for name in columns.names
        )

    def by_position(self, observations: Any) -> Columns:
        if hasattr(observations, "detach"):
            observations = observations.detach().cpu().numpy()
        labelled = any(self.category_counts)
        try:
            if self.as_loaded is not self and np.asarray(observations).dtype.kind in "biuf":
                return self.as_loaded.by_position(observations)
            array = np.asanyarray(observations, dtype=object if labelled else None)
        except ValueError as error:
            raise InputError("The states differ in length. Give an (N, d) array.") from error
        d = len(self.names)
        d = d // 2 if self.fields[0].usual and array.shape[-1:] != (d,) else d
        if array.ndim < 2 and array.size in (0, d):
            array = array.reshape(-1, d)
        if labelled and array.ndim == 2:  # each column keeps its own type
            parts = {f"column {i}": array[:, i] for i in range(array.shape[1])}
        else:
            parts = {"observations": array}
        if array.ndim == 1 and d > 1:
            parts = {"observations": array[None]}
        return Columns("the given states", list(parts), parts.__getitem__)


def as_labels(cells: NDArray[Any]) -> NDArray[np.str_]:
    """Return cells as text, among which being empty is a label of its own."""
    text = _as_text(cells)
    return np.where((cells != cells) | (text == ""), "(empty)", text)


def _width(array: NDArray[Any]) -> int:
    return 1 if array.ndim == 1 else int(array.shape[1])


def _usual(columns: Columns, name: str, is_label: bool) -> tuple[Any, ...]:
    """Return each entry's median or commonest label, among its first cells that are not empty."""
    empty = columns.empty_cells(name)
    cells = _as_text(columns.array(name)) if is_label else columns.numbers(name, ~empty)
    found = []
    for entry, blank in zip(*(x.reshape(len(x), -1).T for x in (cells, empty)), strict=True):
        known = entry[:_FIRST_ROWS][~blank[:_FIRST_ROWS]].tolist() or entry[~blank][:1].tolist()
        found.append((mode if is_label else median)(known or [0.0]))
    return tuple(found)


def _too_large_for_floats(array: NDArray[Any]) -> bool:
    """Tell whether these are hashed ids, which float64 would merge."""
    return array.dtype.kind in "iu" and max(int(array.max()), -int(array.min())) > 2**53


def _as_text(array: NDArray[Any]) -> NDArray[np.str_]:
    return array.astype(str)


def _encode(
    columns: Columns, name: str, categories: list[tuple[str, ...] | None], needed: Flags | bool
) -> Floats:
    shape = (len(columns.array(name)), len(categories))
    if not any(categories):
        return columns.numbers(name, needed, of_state=True).reshape(shape)
    if not all(categories):
        columns.refuse("labels and numbers are mixed in one array", "Give one column for each")
    cells = _as_text(columns.labels(name, needed, of_state=True)).reshape(shape)
    codes = np.empty(shape)
    for i, labels in enumerate(categories):
        known = np.array(labels)
        nearest = np.searchsorted(known, cells[:, i]).clip(max=len(known) - 1)
        codes[:, i] = np.where(known[nearest] == cells[:, i], nearest, UNKNOWN_CATEGORY)
    return codes
