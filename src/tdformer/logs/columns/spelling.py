"""Numbers, dates and labels as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import dateutil.parser
import numpy as np

MARKS = (".", ",")
DATE_ORDERS = ("dmy", "mdy")

_SPACES = " '\u2019\xa0\u202f"
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in (MARKS, MARKS[::-1])
}
_SHORT_DATE = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d\d)(?!\d)(.*)")
_CURRENCY = "[$€£¥₹]"
_MONEY = re.compile(
    rf"(?P<open>\()?(?P<sign>[+-]?)({_CURRENCY}\s?(?P<after>[^()]+)|(?P<before>[^()]+?)\s?{_CURRENCY})"
    r"(?(open)\))"
)
_SECTION, _VERSION = re.compile(r"\d+\.[1-9]\d*"), re.compile(r"\d+(\.\d+){2,}")
_EPOCH = datetime(1970, 1, 1)


def parse_number(cell: str, mark: str) -> float:
    """Read a number with that decimal mark, and any grouping of thousands.

    Return NaN if it is none.
    """
    cell = cell.replace("−", "-")
    if money := _MONEY.fullmatch(cell):
        sign = "-" if money["open"] else money["sign"]
        cell = sign + (money["after"] or money["before"])
    if not _NUMBER[mark].fullmatch(cell):
        return np.nan
    try:
        return float(re.sub(rf"[^\d{mark}eE+-]", "", cell).replace(mark, "."))
    except ValueError:
        return np.nan


def currencies(cells: Iterable[str]) -> list[str]:
    return sorted(set(re.findall(_CURRENCY, "".join(cells))))


def are_labels(cells: Sequence[str]) -> bool:
    """Tell whether the cells only look like numbers: 1.0.3, long ids, or 1.10 beside 1.1."""
    kinds = set(cells)
    if all(cell.isdecimal() for cell in kinds):
        return any(len(cell) > 15 for cell in kinds)
    if all(map(_SECTION.fullmatch, kinds)):
        return len(set(map(float, kinds))) < len(kinds)
    dotted = [cell for cell in cells if _VERSION.fullmatch(cell)]
    return 2 * sum(bool(np.isnan(parse_number(cell, ","))) for cell in dotted) > len(cells)


def marks_shown(cells: Iterable[str]) -> tuple[set[str], str | None]:
    """Return the decimal marks that some cell needs, and a cell like 1,234 that fits both."""
    needed, undecided = set(), None
    for cell in cells:
        if len(cell) < 40 and ("." in cell or "," in cell):
            fits = [mark for mark in MARKS if not np.isnan(parse_number(cell, mark))]
            needed |= set(fits) if len(fits) == 1 else set()
            undecided = undecided or (cell if len(fits) == 2 else None)
    return needed, undecided


def lookalikes(labels: Iterable[str]) -> tuple[str, str] | None:
    """Return two words that differ only in case, spacing, a full stop or Unicode form."""
    seen: dict[str, str] = {}
    for label in labels:
        plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")
        if len(plain) > 1 and seen.setdefault(plain, label) != label:
            return seen[plain], label
    return None


def parse_date(cell: str, order: str) -> float:
    """Return a date's seconds since 1970, or NaN if it is no date or time.

    `order` settles 01/02/2024.
    """
    if short := _SHORT_DATE.fullmatch(cell):
        first, _, second, year, rest = short.groups()
        day, month = (first, second) if order == "dmy" else (second, first)
        if int(month) > 12:
            return np.nan
        cell = f"{year if len(year) == 4 else '20' + year}-{month}-{day}{rest}"
    elif len(cell) > 64 or not re.search(r"\d[:/-]\d|[A-Za-z]{3}.*\d|\d.*[A-Za-z]{3}", cell):
        return np.nan
    try:
        moment = dateutil.parser.parse(cell, default=_EPOCH, tzinfos=lambda _, offset: offset or 0)
    except (ValueError, OverflowError):
        return np.nan
    return float((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp())
