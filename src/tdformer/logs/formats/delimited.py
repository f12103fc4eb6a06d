"""CSV files, with the separator, the header's place and the decimal mark taken from the file."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tdformer._messages import InputError, option, quoted
from tdformer.logs.columns import Block, Columns, Spelling
from tdformer.logs.formats.tables import table_columns
from tdformer.logs.limits import LONGEST_LINE, check_columns
from tdformer.logs.notes import Note
from tdformer.logs.spelling import marks_shown

_SEPARATORS = ",;\t|"
_HEAD_BYTES, _HEAD_LINES = 2**21, 200
_QUOTED = re.compile(rb'"[^"]*"')
_NUMERIC = re.compile(r"[\[(+\-−]*[.,]?\d[^A-DF-Za-df-z]*|true|false", re.IGNORECASE)


def delimited_columns(
    place: str, content: bytes, spelling: Spelling, separator: str = ""
) -> Columns:
    return next(delimited_blocks(place, iter([content]), spelling, separator)).columns


def delimited_blocks(
    place: str, contents: Iterator[bytes], spelling: Spelling, separator: str = ""
) -> Iterator[Block]:
    """The first of the `contents` settles how all are read."""
    content = next(contents, b"").lstrip(b"\r\n")
    if hint := re.match(rb'"?sep=(.)"?\r?\n', content):  # Excel's own first line
        separator, content = hint[1].decode(), content[hint.end() :]
    lines = content[:_HEAD_BYTES].splitlines(keepends=True)[:_HEAD_LINES]
    if not lines:
        raise InputError(f"{place} is empty. Give a file with a header and one row per step.")
    separator = separator or _separator(lines)
    check_columns(
        place, max(_QUOTED.sub(b"", line).count(separator.encode()) for line in lines[:1]) + 1
    )
    rows = _split(lines, separator)
    skipped = _lines_above_header(rows)
    check_columns(place, len(rows[skipped][1]))
    spelling = replace(
        spelling, decimal=spelling.decimal or _decimal(place, rows[skipped + 1 :], separator)
    )

    start = sum(map(len, lines[: rows[skipped][0]]))
    table = _parsed(pa.py_buffer(content)[start:], separator, spelling, None)
    block, header, before = _block(place, table, spelling, 0), table.schema, len(table)
    if title := next((cell for _, row in rows[:skipped] for cell in row if cell.strip()), None):
        block.columns.notes.insert(0, Note("title", (quoted(title),)))
    yield block
    for content in filter(bytes.strip, contents):
        table = _parsed(pa.py_buffer(content), separator, spelling, header)
        yield _block(place, table, spelling, before)
        before += len(table)


def _parsed(
    content: pa.Buffer, separator: str, spelling: Spelling, header: pa.Schema | None
) -> pa.Table:
    """Under an earlier `header`, text stays text although these cells may look like numbers."""
    return pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(block_size=2 * LONGEST_LINE, column_names=header and header.names),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            invalid_row_handler=lambda row: (
                "error" if row.text.strip(" \t" + separator) else "skip"
            ),
        ),
        pyarrow.csv.ConvertOptions(
            decimal_point=spelling.decimal or ".",
            column_types={f.name: f.type for f in header or () if pa.types.is_string(f.type)},
        ),
    )


def _block(place: str, table: pa.Table, spelling: Spelling, before: int) -> Block:
    filled = _filled_rows(table)
    table = table.rename_columns([name.strip() for name in table.column_names])
    columns = table_columns(place, table if len(filled) == len(table) else table.take(filled))
    columns.spelling = spelling
    columns.locate = lambda i: f"row {before + filled[i] + 1} (counting from 1)"
    if len(filled) and (empty := int(filled[-1]) + 1 - len(filled)):
        columns.notes.append(Note("empty_rows", rows=empty))
    return Block(len(filled), columns)


def _separator(lines: list[bytes]) -> str:
    """The one that most lines have equally often, a header with words among them."""

    def merit(separator: str) -> tuple[bool, int, int]:
        counts = [line.count(separator.encode()) for line in bare]
        usual, lines_with_it = Counter(counts).most_common(1)[0]
        first = bare[counts.index(usual)].decode(errors="ignore").strip().split(separator)
        return usual > 0 and _is_header(first), lines_with_it * (usual > 0), usual

    # A vector as NumPy prints it may go over several lines, inside its quotes.
    bare = [line for line in _QUOTED.sub(b"q", b"".join(lines)).splitlines() if line.strip()] or [
        b""
    ]
    best = max(_SEPARATORS, key=merit)
    if merit(best)[0]:
        return best
    best = max(_SEPARATORS, key=lambda separator: bare[0].count(separator.encode()))
    # With one column, a comma can only be a decimal mark.
    return best if best.encode() in bare[0] else ";"


def _split(lines: list[bytes], separator: str) -> list[tuple[int, list[str]]]:
    """Rows, each with the number of lines before it. Long cells are cut short."""
    text = (re.sub(r'[^"\r\n,;\t|]{200,}', "0", line.decode(errors="ignore")) for line in lines)
    reader, rows, before = (
        csv.reader(io.StringIO("".join(text), newline=""), delimiter=separator),
        [],
        0,
    )
    try:
        for row in islice(reader, _HEAD_LINES):
            rows.append((before, row))
            before = reader.line_num
    except csv.Error:  # a cell beyond the csv module's limit, which Arrow can still read
        pass
    return rows or [(0, [])]


def _lines_above_header(rows: list[tuple[int, list[str]]]) -> int:
    """A title has fewer cells than the rows of data, and no numbers."""
    widths = [len(row) for _, row in rows if any(cell.strip() for cell in row)]
    usual = Counter(widths[::-1]).most_common(1)[0][0] if widths else 0
    fullest = max(sum(bool(cell.strip()) for cell in row) for _, row in rows)
    for i, (_, row) in enumerate(rows):
        if len(row) == usual and 2 * sum(bool(cell.strip()) for cell in row) > min(fullest, usual):
            return i if _is_header(row) else 0
    return 0


def _is_header(cells: list[str]) -> bool:
    words = [cell for cell in cells if cell.strip() and not _NUMERIC.fullmatch(cell.strip())]
    return 2 * len(words) > sum(bool(cell.strip()) for cell in cells)


def _decimal(place: str, rows: list[tuple[int, list[str]]], separator: str) -> str | None:
    """None if the file does not say, which leaves it to each column."""
    cells = (cell.strip() for _, row in rows for cell in row)
    needed, undecided = marks_shown(islice(cells, 20_000))
    if len(needed) == 1:
        return needed.pop()
    if not needed and undecided and separator == ";" and len(rows[0][1]) > 1:
        if "," in undecided:
            return ","
        raise InputError(
            f"In {place}, {quoted(undecided)} may have a decimal point or a thousands separator. "
            f"Give the decimal mark, '.' or ',', with {option('decimal')}."
        )
    return None


def _filled_rows(table: pa.Table) -> np.ndarray:
    filled = np.zeros(len(table), bool)
    for column in table.columns:
        text = pa.types.is_string(column.type)
        present = pc.not_equal(pc.utf8_trim_whitespace(column), "") if text else column.is_valid()
        filled |= present.fill_null(False).to_numpy()
        if filled.all():
            break
    return np.flatnonzero(filled)
