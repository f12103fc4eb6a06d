"""How a table is laid out in text: what parts its cells, and what stands above its rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import clevercsv

from tdformer.logs.columns.table import check_names
from tdformer.logs.formats.vowpal import refuse_text_format
from tdformer.logs.limits import check_columns
from tdformer.support.messages import InputError

SPACES = " "  # as a separator, any run of spaces and tabs
_SEPARATORS = ",;\t|"
_HEAD_BYTES, _HEAD_LINES, _SNIFFED_SIZE, _JUDGED_LINES = 2**21, 200, 2**15, 20
_QUOTED = re.compile(r'"[^"]*"')
_NUMERIC = re.compile(r"[\[(+\-−]*[.,]?\d[^A-DF-Za-df-z]*|true|false", re.IGNORECASE)
_PLAIN_NUMBER = re.compile(r"[+-]?\d+(,\d+)?([eE][+-]?\d+)?")
# NumPy's mark and MATLAB's. Columns called "#", "# of visits" or "% done" are no comments,
# nor are a spreadsheet's errors.
_COMMENT = re.compile(r'"?(#+(?!N/A|[A-Z/0]+[!?]| of |\d)(?![,;\t|"])|%%|% (?![^,;\t|]*[,;\t|]))')
_SPACED_CELL = re.compile(rb'(?:"[^"]*")+|\S+')
_LINE = re.compile(rb"[^\r\n]*(\r\n?|\n)|[^\r\n]+")


class Row(NamedTuple):
    lines_before: int
    cells: list[str]


@dataclass(frozen=True)
class Layout:
    """A layout is what the first lines of a file settle.

    Attributes:
        names: those of the columns.
        start: the number of bytes before the first row of data.
        rows: the first rows of data, with long cells cut short.
        title: the first words of what was passed over above them.
        aliases: the first name as it is written, if a comment's mark was taken off it.
    """

    separator: str
    names: list[str]
    start: int
    rows: list[list[str]]
    title: str | None
    aliases: dict[str, str]

    @property
    def delimiter(self) -> str:
        return "\t" if self.separator == SPACES else self.separator

    def delimited(self, content: bytes) -> bytes:
        """Return rows of data with one `delimiter` between their cells."""
        starts_with_numbers = self.rows and _has_numbers(self.rows[0][:1])
        if starts_with_numbers:
            content = _without_footer(content)
        if self.separator != SPACES:
            return content
        split = _SPACED_CELL.findall if b'"' in content else bytes.split
        return b"\n".join(b"\t".join(split(line)) for line in content.splitlines())


def find_layout(place: str, content: bytes, given: Sequence[str], separator: str = "") -> Layout:
    """Find the layout of `content`. The `given` names stand in for a header."""
    lines = _first_lines(content)
    if not any(line.strip() for line in lines):
        raise InputError(f"{place} is empty. Give a file with a header and one row per step.")
    refuse_text_format(place, lines)
    separator = separator or _separator(lines)
    check_columns(place, _width(lines[0], separator))

    rows = _split(lines, separator)
    first = _first_of_table(rows, lines)
    check_columns(place, len(rows[first].cells))
    if given:
        header, names = None, _given_names(place, given, rows[first].cells)
    else:
        header, names = _header(rows, lines, first, separator)
    data = first + 1 if header == first else first

    aliases = {}
    is_commented = header is not None and _COMMENT.match(lines[rows[header].lines_before])
    if is_commented and (mark := _COMMENT.match(written := names[0].strip())):
        names[0] = written[mark.end() :].strip()
        aliases[written] = names[0]
    above = rows[: first if header is None else header]
    title = next((lines[row.lines_before] for row in above if _filled(row.cells)), None)
    lines_above = rows[data].lines_before if data < len(rows) else len(lines)
    return Layout(
        separator=separator,
        names=names,
        start=sum(len(line.encode()) for line in lines[:lines_above]),
        rows=[row.cells for row in rows[data:]],
        title=title and title.strip(' \r\n"' + separator),
        aliases=aliases,
    )


def _without_footer(content: bytes) -> bytes:
    while True:
        start = content.rfind(b"\n", 0, len(content) - 1) + 1
        if not content.startswith(b"# ", start):
            return content
        content = content[:start]


def _first_lines(content: bytes) -> list[str]:
    """Return whole lines, so that no character is cut in two."""
    lines: list[str] = []
    for line in islice(_LINE.finditer(content), _HEAD_LINES):
        lines.append(line[0].decode())
        if line.end() > _HEAD_BYTES and len(lines) > 1:
            break
    return lines


def _separator(lines: list[str]) -> str:
    table = [line for line in lines if line.strip() and not _COMMENT.match(line)] or lines
    if _are_spaced(table[-_JUDGED_LINES:]):
        return SPACES
    head = "".join(table)[:_SNIFFED_SIZE]
    dialect = clevercsv.Detector().detect(head, delimiters=list(_SEPARATORS))
    # With one column, a comma can only be a decimal mark.
    return str((dialect and dialect.delimiter) or ";")


def _are_spaced(lines: list[str]) -> bool:
    """Tell whether most lines have several words, and no other separator between those."""
    bare = [_QUOTED.sub("0", line) for line in lines]

    def is_spaced(line: str) -> bool:
        words = line.split()
        # Among numbers alone, a comma is a decimal mark.
        is_unmarked = not re.search("[,;|]", line) or all(map(_PLAIN_NUMBER.fullmatch, words))
        return len(words) > 1 and is_unmarked

    # Tabs that only align the cells come in varying numbers, between equally many words.
    tabs = Counter(line.count("\t") for line in bare)
    only_align = len(tabs) > 1 and len({len(line.split()) for line in bare}) == 1
    if tabs.most_common(1)[0][0] and not only_align:
        return False
    return 2 * sum(map(is_spaced, bare)) > len(bare)


def _width(line: str, separator: str) -> int:
    return len(_QUOTED.sub("text", line).split(None if separator == SPACES else separator))


def _split(lines: list[str], separator: str, shortened: bool = True) -> list[Row]:
    if shortened:
        lines = [re.sub(r'[^"\r\n,;\t| ]{200,}', "0", line) for line in lines]
    if separator == SPACES:
        lines = [re.sub(r"\s+", " ", line).strip() + "\n" for line in lines]
    reader = csv.reader(io.StringIO("".join(lines), newline=""), delimiter=separator)
    rows, before = [], 0
    try:
        for cells in islice(reader, _HEAD_LINES):
            rows.append(Row(before, cells))
            before = reader.line_num
    except csv.Error:  # a cell beyond the csv module's limit, which Arrow can still read
        rows.append(Row(before, rows[-1].cells if rows else []))
    return rows or [Row(0, [])]


def _first_of_table(rows: list[Row], lines: list[str]) -> int:
    """Return the first row below any comments and titles, which have fewer cells than the rest."""
    plain = [i for i, row in enumerate(rows) if not _COMMENT.match(lines[row.lines_before])]
    plain = [i for i in plain if _filled(rows[i].cells)]
    if not plain:
        return 0
    usual = Counter(len(rows[i].cells) for i in reversed(plain)).most_common(1)[0][0]
    fullest = min(usual, max(len(_filled(rows[i].cells)) for i in plain))
    is_full = (i for i in plain if len(rows[i].cells) == usual)
    first = next((i for i in is_full if 2 * len(_filled(rows[i].cells)) > fullest), plain[0])
    if _is_header(rows[first].cells):
        return first

    # Above rows of data, a sparse row may be data too, or a header with many unnamed columns.
    def is_title(cells: list[str]) -> bool:
        is_alone = len(_filled(cells)) == 1 and bool(cells[0].strip())
        return _is_header(cells) and (is_alone or len(cells) != usual)

    return next(i for i in plain if i == first or not is_title(rows[i].cells))


def _header(rows: list[Row], lines: list[str], first: int, separator: str) -> tuple[int, list[str]]:
    """Return the header's row and its names.

    It is the table's first row, unless that is data and the line above names the columns.
    """
    cells = rows[first].cells
    above = [i for i in range(first) if _filled(rows[i].cells)]
    is_above_numbers = any(_has_numbers(row.cells) for row in rows[first + 1 :])
    if above and (_has_numbers(cells) or not is_above_numbers):
        row = rows[above[-1]]
        line = lines[row.lines_before]
        if _COMMENT.match(line) and separator != SPACES and len(row.cells) == len(cells):
            return above[-1], row.cells
        if names := _fitted(row.cells, line, rows[first:]):
            return above[-1], names
    end = rows[first + 1].lines_before if first + 1 < len(rows) else len(lines)
    in_full = _split(lines[rows[first].lines_before : end], separator, shortened=False)
    return first, in_full[0].cells or [""]


def _fitted(cells: list[str], line: str, data: list[Row]) -> list[str] | None:
    """Return a name for each column of the `data`, from a line that is split in another way."""
    width = len(data[0].cells)
    if mark := _COMMENT.match(line):  # NumPy writes its header as given, whatever the separator
        for between in (r"\s*[,;\t|]\s*", r"\s+"):
            if len(names := re.split(between, line[mark.end() :].strip())) == width:
                return names
        return None
    if len(cells) != width - 1 or len(cells) < 2:
        return None
    data = [row for row in data if len(row.cells) == width]
    if not any(row.cells[-1].strip() for row in data):  # each row ends with a separator
        return [*cells, ""]
    # R's write.table and pandas' to_string give the rows' numbers no name.
    numbers = [row.cells[0] for row in data]
    are_numbered = all(map(str.isdecimal, numbers)) and len(set(numbers)) == len(numbers)
    return ["", *cells] if are_numbered and line.startswith(('"', " ")) else None


def _given_names(place: str, given: Sequence[str], first: list[str]) -> list[str]:
    spare = first[len(given) :]
    names = [*given] if _filled(spare) else [*given, *spare]  # a line may end with a separator
    check_names(place, names, len(first))
    return names


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _has_numbers(cells: list[str]) -> bool:
    return any(map(_NUMERIC.fullmatch, _filled(cells)))


def _is_header(cells: list[str]) -> bool:
    words = [cell for cell in _filled(cells) if not _NUMERIC.fullmatch(cell)]
    return 2 * len(words) > len(_filled(cells))
