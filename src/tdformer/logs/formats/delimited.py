"""CSV files, with the separator, the header's place and the decimal mark taken from the file."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import clevercsv
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tdformer._messages import InputError, option, quoted
from tdformer.logs.columns.spelling import are_labels, marks_shown
from tdformer.logs.columns.table import Block, Columns, Spelling, canonical, check_names
from tdformer.logs.formats.tables import table_columns
from tdformer.logs.limits import LONGEST_LINE, check_columns
from tdformer.logs.notes import Note

_SEPARATORS = ",;\t|"
_HEAD_BYTES, _HEAD_LINES, _SNIFFED_BYTES = 2**21, 200, 2**15
_RECURRING_ROWS = 3000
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
    if spelling.names:
        given = _header(place, spelling.names, _split(lines[:1], separator)[0][1], separator)
        content, lines = given + content, [given, *lines]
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
    parse = partial(_parsed, separator=separator, spelling=spelling)
    texts = [name for name in rows[skipped][1] if canonical(name) in spelling.ids]
    table = parse(body := pa.py_buffer(content)[start:], texts=texts)
    if suspects := _may_be_labels(table):
        spelled = parse(body, texts=suspects, only=suspects)
        labels = [
            x for x in suspects if are_labels([*filter(None, spelled[x].unique().to_pylist())])
        ]
        table = parse(body, texts=texts + labels) if labels else table
    # Text stays text, although later cells may look like numbers.
    texts, header = [x.name for x in table.schema if pa.types.is_string(x.type)], table.column_names
    block, before = _block(place, table, spelling, 0), len(table)
    if title := next((cell for _, row in rows[:skipped] for cell in row if cell.strip()), None):
        block.columns.notes.insert(0, Note("title", (quoted(title),)))
    yield block
    for content in filter(bytes.strip, contents):
        table = parse(pa.py_buffer(content), texts=texts, header=header)
        yield _block(place, table, spelling, before)
        before += len(table)


def _header(place: str, names: tuple[str, ...], first: list[str], separator: str) -> bytes:
    if not any(spare := first[len(names) :]):  # each line ends with a separator
        names = (*names, *spare)
    check_names(place, names, len(first))
    csv.writer(line := io.StringIO(), delimiter=separator).writerow(names)
    return line.getvalue().encode()


def _parsed(
    content: pa.Buffer,
    separator: str,
    spelling: Spelling,
    texts: list[str],
    header: list[str] | None = None,
    only: list[str] | None = None,
) -> pa.Table:
    return pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(block_size=2 * LONGEST_LINE, column_names=header),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            invalid_row_handler=lambda row: (
                "error" if row.text.strip(" \t" + separator) else "skip"
            ),
        ),
        pyarrow.csv.ConvertOptions(
            decimal_point=spelling.decimal or ".",
            column_types=dict.fromkeys(texts, pa.string()),
            include_columns=only,
        ),
    )


def _may_be_labels(table: pa.Table) -> list[str]:
    """Return the columns that may be labels.

    Floats that recur, or are too large to be exact, may have been spelled in more ways.
    """

    def is_suspect(column: pa.ChunkedArray) -> bool:
        first = column[:_RECURRING_ROWS].to_numpy()
        return bool(2 * len(np.unique(first)) <= len(first) or (np.abs(first) > 2**53).any())

    counts = Counter(table.column_names)
    pairs = zip(table.column_names, table.columns, strict=True)
    return [
        name
        for name, x in pairs
        if pa.types.is_floating(x.type) and counts[name] == 1 and is_suspect(x)
    ]


def _whole(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return ids as integers, where that merges none."""
    cells = pc.utf8_trim_whitespace(ids)
    if not pc.all(pc.match_substring_regex(cells, r"^(|0|-?[1-9]\d{0,17})(\.0)?$")).as_py():
        return ids
    digits = pc.replace_substring_regex(cells, r"\.0$", "")
    return pc.if_else(pc.equal(digits, ""), None, digits).cast(pa.int64())


def _block(place: str, table: pa.Table, spelling: Spelling, before: int) -> Block:
    filled = _filled_rows(table)
    table = table.rename_columns([name.strip() for name in table.column_names])
    for i, name in enumerate(table.column_names):
        if canonical(name) in spelling.ids and pa.types.is_string(table.field(i).type):
            table = table.set_column(i, name, _whole(table.column(i)))
    columns = table_columns(place, table if len(filled) == len(table) else table.take(filled))
    columns.spelling = spelling
    columns.locate = lambda i: f"row {before + filled[i] + 1} (counting from 1)"
    if len(filled) and (empty := int(filled[-1]) + 1 - len(filled)):
        columns.notes.append(Note("empty_rows", rows=empty))
    return Block(len(filled), columns)


def _separator(lines: list[bytes]) -> str:
    head = b"".join(lines)[:_SNIFFED_BYTES].decode(errors="ignore")
    dialect = clevercsv.Detector().detect(head, delimiters=list(_SEPARATORS))
    # With one column, a comma can only be a decimal mark.
    return str((dialect and dialect.delimiter) or ";")


def _split(lines: list[bytes], separator: str) -> list[tuple[int, list[str]]]:
    """Return rows, each with the number of lines before it. Long cells are cut short."""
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
    """Return the decimal mark.

    It is None if the file does not say, which leaves it to each column.
    """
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
