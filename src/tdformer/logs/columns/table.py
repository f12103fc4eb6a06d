"""Named arrays from any source, read on demand and checked cell by cell."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property, lru_cache, reduce
from itertools import islice
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.columns.conversion import (
    PER_SECOND,
    SECONDS,
    NoValuesError,
    as_array,
    date_unit,
    is_image,
    iso_seconds,
    nanoseconds,
    span_unit,
)
from tdformer.logs.columns.daylight import without_shifts
from tdformer.logs.columns.libraries import NEGATED_FLAGS
from tdformer.logs.columns.spelling import (
    DATE_ORDERS,
    are_labels,
    currencies,
    marks_shown,
    parse_date,
    parse_number,
)
from tdformer.logs.limits import MOST_COLUMNS, check_columns
from tdformer.logs.notes import Note
from tdformer.support.messages import InputError, listed, option, printable, quoted

_TRUE = ("true", "t", "yes", "y", "1", "1.0", "1,0", "wahr", "vrai")
_FALSE = ("false", "f", "no", "n", "0", "0.0", "0,0", "falsch", "faux")
_EMPTY = ("", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "null", "NULL")
# These also match what Python cannot parse: "1,5" and "12%", and then "1 200" and "[0.1 0.2]".
_NUMBER = re.compile(
    r"(\((?=[$€£¥₹]))?[$€£¥₹+\-−]* ?[.,]?\d[\d.,']*([eE][+\-]?\d+)?( ?[%$€£])?(?(1)\))"
)
_NUMBERS = re.compile(r"[\[($€£¥₹+\-−\s]*[.,]?\d[\d\s.,'eE+\-−]*[%\])$€£]*")
_DATE = re.compile(r"^\d{1,4}([-./])(\d\d?|[A-Za-z]{3})\1\d{2,4}\b")
# Sums of squares of anything smaller stay finite in float64.
_LARGEST = 1e100


@lru_cache(maxsize=4 * MOST_COLUMNS)
def canonical(name: str) -> str:
    """Return a name without regard to letter case and separators."""
    return re.sub(r"[\s\-._/]+", "_", name.strip().lower())


@dataclass(frozen=True)
class Spelling:
    """A spelling is what the user or the file has settled of how numbers and dates are written.

    Columns whose `canonical` name is among the `ids` are never read as floats. A span of time
    in the column of the `duration` is read in seconds. The `names` stand in for a header.
    """

    decimal: str | None = None
    date_order: str | None = None
    ids: frozenset[str] = frozenset()
    duration: str | None = None
    names: tuple[str, ...] = ()


def check_names(place: str, names: Sequence[str], count: int) -> None:
    if len(names) != count:
        raise InputError(
            f"There are {count} columns in {place}, and {len(names)} in {option('names')}. Give "
            "one name for each."
        )


class ObjectsError(InputError):
    """A column holds objects, or lists of them, so it cannot be part of a state."""


class Key(str):
    """A key is the name of an id that is made of several columns, its `parts`."""

    parts: Sequence[str]

    @classmethod
    def of(cls, parts: Sequence[str]) -> "Key":
        key = cls(" and ".join(parts))
        key.parts = parts
        return key


NO_STATE = "(none)"  # the name of the state where a log has none


class Blank(str):
    """A blank is the name of a column of zeros, as long as the column `like`.

    It stands in for a state or a reward that a log lacks, or for a reward that a formula gives
    once the rows are read.
    """

    like: str

    @classmethod
    def of(cls, name: str, like: str) -> "Blank":
        blank = cls(name)
        blank.like = like
        return blank


@dataclass
class Columns:
    """`Columns` have one row per step. Each is a vector, or a matrix if its cells are vectors.

    `place` names the source in messages. They count rows from `first_row`, with `rows_before` these
    in earlier blocks, unless `locate` names rows. `files` gives the file of each row, if there are
    several, and `files_are_apart` says that no episode goes on from one into the next.
    """

    place: str
    names: Sequence[str]
    fetch: Callable[[str], Any]
    first_row: int = 0
    notes: list[Note] = field(default_factory=list)
    spelling: Spelling = Spelling()
    locate: Callable[[int], str] | None = None
    files: Callable[[], Integers] | None = None
    files_are_apart: bool = False
    rows_before: int = 0
    source_rows: Integers | None = None  # if some were left out
    aliases: dict[str, str] = field(default_factory=dict)  # further names that a user may give
    date_units: dict[str, str | None] = field(default_factory=dict)  # of those that were read
    images: set[str] = field(default_factory=set)  # likewise
    offered: str | None = None  # the list of actions, if an action's number is its place in one
    _arrays: dict[str, NDArray[Any]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        check_columns(self.place, len(self.names))

    def select(self, rows: Integers, changes: dict[str, NDArray[Any]]) -> "Columns":
        """Return some rows, with some columns added or replaced."""
        files = self.files
        return replace(
            self,
            names=[*self.names, *(name for name in changes if name not in self.names)],
            fetch=lambda name: changes[name] if name in changes else self.array(name)[rows],
            locate=lambda index: self.row(rows[index]),
            files=None if files is None else lambda: files()[rows],
            source_rows=rows if self.source_rows is None else self.source_rows[rows],
        )

    def take_kind(self, name: str, part: "Columns") -> None:
        """Note what a `part` of these rows has found that column to hold."""
        self.date_units[name] = part.date_units.get(name)
        self.images |= part.images & {name}

    def find(self, name: str, remedy: str) -> str:
        """Return the column that a user means by `name`."""
        if (name := self.aliases.get(name, name)) in self._counts:
            return name
        if name == NO_STATE:
            return Blank.of(name, like=self.names[0])
        alike = [known for known in self.names if canonical(known) == canonical(name)]
        if len(alike) != 1:
            close = get_close_matches(name, self.names, n=1)
            hint = f" (did you mean {quoted(close[0])}?)" if close else ""
            cause = f"there is no column {quoted(name)}{hint}"
            self.refuse(cause, f"{remedy}: {listed(self.names)}")
        return alike[0]

    def fields_of(self, name: str) -> list[str]:
        """Return that column, or else those of the nested object of that name."""
        if name in self._counts:
            return [name]
        nested = re.compile(rf"{re.escape(name)}[./].+", re.IGNORECASE)
        same = [known for known in self.names if canonical(known) == canonical(name)]
        return same if len(same) == 1 else list(filter(nested.fullmatch, self.names))

    def refuse(self, cause: str, remedy: str) -> NoReturn:
        raise InputError(f"In {self.place}, {cause}. {remedy}.")

    def row(self, index: int) -> str:
        if self.locate:
            return self.locate(index)
        return f"row {self.rows_before + index + self.first_row} (counting from {self.first_row})"

    def array(self, name: str) -> NDArray[Any]:
        """Return a column as numbers, booleans or text. Missing cells are NaN or empty text."""
        if isinstance(name, Blank) and name not in self._counts:
            return np.zeros(len(self.array(name.like)))
        if name not in self._arrays:
            if self._counts[name] > 1:
                self.refuse(f"several columns are called {quoted(name)}", "Rename all but one")
            is_joined = isinstance(name, Key) and name not in self._counts
            array = self._joined(name) if is_joined else self._convert(name)  # type: ignore[arg-type]
            for other, known in islice(self._arrays.items(), 1):
                if len(known) != len(array):
                    self.refuse(
                        f"{quoted(name)} has {len(array)} rows but {quoted(other)} has "
                        f"{len(known)}",
                        "Give every array the same length, with one row per step",
                    )
            self._arrays[name] = array
        return self._arrays[name]

    def is_text(self, name: str) -> bool:
        """Tell whether a column holds labels, as opposed to numbers with some bad cells."""
        array = self.array(name)
        if array.dtype.kind != "U":
            return False
        sample = [cell for cell in array.ravel()[:: array.size // 1000 + 1] if cell]
        # Cells such as "(0, 1)" and "19-40" are labels if they recur, and else badly written data.
        recur = 3 * len(set(sample)) <= len(sample)
        if are_labels([x for x in np.unique(array).tolist() if x] if recur else sample):
            return True
        pattern = _NUMBER if recur else _NUMBERS
        return 2 * sum(bool(pattern.fullmatch(cell)) for cell in sample) < len(sample)

    def numbers(self, name: str, needed: Flags | bool = True, of_state: bool = False) -> Floats:
        """Return a column as finite floats. Rows that are not `needed` may hold anything."""
        array = self.array(name)
        if array.dtype.kind == "U":
            cells, inverse = np.unique(array, return_inverse=True)
            if len(signs := currencies(cells.tolist())) > 1:
                self.refuse(f"{quoted(name)} has amounts in {listed(signs)}", "Convert them to one")
            mark = self.spelling.decimal or self._decimal_mark(name, cells.tolist())
            values = np.array([parse_number(cell, mark) for cell in cells.tolist()])[inverse]
        else:
            values = array.astype(np.float64)
        bad = (~(np.abs(values) < _LARGEST).T & np.transpose(needed)).T
        self._require(name, bad, "a finite number such as 1.5", of_state)
        return values

    def amounts(self, name: str, needed: Flags | bool = True) -> Floats:
        """Read numbers, or yes and no as 1 and 0. A cell that is not `needed` may be NaN."""
        if not self.is_text(name):
            return self.numbers(name, needed)
        lowered = np.char.lower(self.array(name))
        true, false = np.isin(lowered, _TRUE), np.isin(lowered, _FALSE)
        self._require(name, (~(true | false).T & needed).T, "a number, or yes or no")
        return np.where(true | false, true, np.nan)

    def moments(self, name: str, needed: Flags | bool = True) -> Floats:
        """Return numbers, dates or times, as numbers in the same order."""
        array = self.single(name, self.array(name))
        if array.dtype.kind == "U":
            return self._written_moments(name, needed)
        # A float would lose hundreds of nanoseconds.
        is_fine = array.dtype.kind in "iu" and np.abs(array).max(initial=0) > 2**53
        moments: NDArray[Any] = array.astype(np.int64) if is_fine else self.numbers(name, needed)
        per_second = PER_SECOND.get(self.date_units.get(name) or "")
        return without_shifts(moments, per_second) if per_second else moments

    def holds_dates(self, name: str) -> bool:
        """Tell whether a column has dates, to judge by its first cell."""
        first = self.array(name)[:1]
        if first.dtype.kind != "U" or first.shape != (1,):
            return self.date_units.get(name) not in (None, SECONDS)
        return bool(_DATE.search(first[0]))

    def _written_moments(self, name: str, needed: Flags | bool) -> Floats:
        cells, inverse = np.unique(self.array(name), return_inverse=True)
        if (exact := nanoseconds(cells.tolist())) is not None:
            return without_shifts(exact[inverse], PER_SECOND["ns"])
        if (seconds := iso_seconds(cells.tolist())) is not None:
            return without_shifts(seconds[inverse], 1)
        orders = [self.spelling.date_order] if self.spelling.date_order else DATE_ORDERS
        readings = [np.array([parse_date(c, order) for c in cells.tolist()]) for order in orders]
        best, *others = sorted(readings, key=_misfit)
        if np.isnan(best).all():
            return self.numbers(name, needed)
        for other in others:
            if (
                np.isnan(other).sum() == np.isnan(best).sum()
                and (other.argsort() != best.argsort()).any()
            ):
                self.refuse(
                    f"the dates in {quoted(name)}, such as "
                    f"{quoted(cells[np.argmax(other != best)])}, may have the day or the month "
                    "first",
                    f"Set {option('date_order')} to 'dmy' or 'mdy'",
                )
        self._require(name, np.isnan(best[inverse]) & needed, "a date such as 2024-01-31")
        return without_shifts(best[inverse], 1)

    def missing(self, name: str) -> Flags:
        """Return the rows with an empty cell, or one that says so."""
        empty = self.empty_cells(name)
        return np.asarray(empty if empty.ndim == 1 else empty.any(axis=1))

    def empty_cells(self, name: str) -> Flags:
        array = self.array(name)
        return np.asarray(np.isin(array, _EMPTY) if array.dtype.kind == "U" else np.isnan(array))

    def flags(self, name: str, needed: Flags | bool = True) -> Flags:
        """Flag the rows where a column marks an end or a start.

        If nothing says false, an empty cell does.
        """
        array = self.single(name, self.array(name))
        if array.dtype.kind == "U":
            lowered = np.char.lower(array)
            true, false = np.isin(lowered, _TRUE), np.isin(lowered, _FALSE)
        else:
            true, false = array == 1, array == 0
        if canonical(name) in NEGATED_FLAGS:
            true, false = false, true | (array.dtype.kind == "f" and array > 0)
        elif not false.any():
            false = self.missing(name)
        self._require(name, ~(true | false) & needed, "true or false (1 or 0)")
        return true

    def labels(
        self, name: str, needed: Flags | bool = True, of_state: bool = False
    ) -> NDArray[Any]:
        """Return ids of any type, none of them missing."""
        array = self.array(name)
        missing = array == "" if array.dtype.kind == "U" else ~np.isfinite(array)
        self._require(name, (missing.T & np.transpose(needed)).T, "a value", of_state)
        return array

    def single(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        if array.ndim > 1:
            self.refuse(
                f"{quoted(name)} has {array.shape[1]} values in each row", "Give one value per step"
            )
        return array

    @cached_property
    def _counts(self) -> Counter[str]:
        return Counter(self.names)

    def _joined(self, key: Key) -> NDArray[Any]:
        """Join the parts of a key. It is empty where any part is."""
        parts = [self.single(name, self.array(name)) for name in key.parts]
        texts = (np.char.replace(part.astype(str), "/", "//") for part in parts)
        joined = reduce(lambda left, right: np.char.add(np.char.add(left, " / "), right), texts)
        return np.where(np.any([self.missing(name) for name in key.parts], axis=0), "", joined)

    def _require(self, name: str, bad: Flags, expected: str, of_state: bool = False) -> None:
        if not bad.any():
            return
        index = tuple(np.argwhere(bad)[0])
        cell = self.array(name)[index]
        entry = f", entry {index[1]}," if len(index) > 1 else ""
        found = "empty or NaN" if str(cell) in ("", "nan") else quoted(cell)
        others = f", one of {bad.sum():,} bad cells" if bad.sum() > 1 else ""
        carry = "missing='carry' (--missing carry)"
        remedy = f"Put {expected} there, or remove that episode"
        if str(cell) in _EMPTY:
            if of_state:
                remedy += f". {carry} takes the episode's last known value"
            remedy += f". {option('skip_incomplete')} leaves out episodes with empty cells"
        elif of_state:  # historians write such words as "Bad Input", and have only one episode
            remedy += f". If the reading is missing, empty the cell and give {carry}"
        self.refuse(
            f"column {quoted(name)}{entry} is {found} in {self.row(index[0])}{others}", remedy
        )

    def _decimal_mark(self, name: str, cells: list[str]) -> str:
        needed, undecided = marks_shown(cells)
        if undecided and "," in undecided and not needed:
            self.refuse(
                f"{quoted(undecided)} in column {quoted(name)} may have a decimal comma or a "
                "thousands separator",
                f"Give the decimal mark, '.' or ',', with {option('decimal')}",
            )
        return "," if needed == {","} else "."

    def _convert(self, name: str) -> NDArray[Any]:
        try:
            array = as_array(data := self.fetch(name))
            self.date_units[name] = date_unit(data) or self.date_units.get(name)
            if canonical(name) == self.spelling.duration and (unit := span_unit(data)):
                array, self.date_units[name] = array / PER_SECOND[unit], SECONDS
        except (InputError, MemoryError):
            raise
        except NoValuesError as error:
            raise ObjectsError(
                f"In {self.place}, column {quoted(name)} holds {error}. Leave it out, or give it "
                "a number, a text or a vector of one fixed length in every row."
            ) from error
        except Exception as error:  # each library has errors of its own for a damaged file
            self.refuse(
                f"column {quoted(name)} cannot be read ({printable(error)[:300]})",
                "Check that the file is complete. Give it a number, a text or a vector of one "
                "fixed length in every row",
            )
        if array.ndim == 0:
            self.refuse(f"{quoted(name)} is a single value", "Give an array with one row per step")
        width = int(np.prod(array.shape[1:]))
        if array.dtype.kind != "U" and is_image(array.shape[1:], array[:1]):
            self.images.add(name)
        if width == 0:
            self.refuse(f"the rows of {quoted(name)} are empty", "Give at least one value per step")
        return array.reshape(len(array), width) if width > 1 else array.reshape(len(array))


def _misfit(dates: Floats) -> tuple[int, float]:
    """Rank a reading of dates by the cells that it fails on, and then by the time that it spans."""
    known = dates[~np.isnan(dates)]
    return len(dates) - len(known), float(np.ptp(known)) if len(known) else 0.0


class Block(NamedTuple):
    """A block is consecutive rows of a file.

    Its columns may be read only when they are asked for.
    """

    rows: int
    columns: Columns
