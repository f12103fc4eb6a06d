"""Tables in text, such as CSV files, with the layout and the decimal mark taken from the file."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tdformer.logs.columns.spelling import are_labels, marks_shown
from tdformer.logs.columns.table import Block, Columns, Spelling, canonical
from tdformer.logs.formats.layout import Layout, find_layout
from tdformer.logs.formats.tables import table_columns
from tdformer.logs.limits import LONGEST_LINE
from tdformer.logs.notes import Note
from tdformer.support.messages import InputError, option, quoted

_RECURRING_ROWS = 3000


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
    layout = find_layout(place, content, spelling.names, separator)
    spelling = replace(spelling, decimal=spelling.decimal or _decimal(place, layout))

    parse = partial(_parsed, layout=layout, spelling=spelling)
    texts = [name for name in layout.names if canonical(name) in spelling.ids]
    body = layout.delimited(content[layout.start :])
    table = parse(body, texts=texts)
    if suspects := _may_be_labels(table):
        spelled = parse(body, texts=suspects, only=suspects)
        labels = [
            x for x in suspects if are_labels([*filter(None, spelled[x].unique().to_pylist())])
        ]
        table = parse(body, texts=texts + labels) if labels else table
    # Text stays text, although later cells may look like numbers.
    texts = [x.name for x in table.schema if pa.types.is_string(x.type)]
    block, before = _block(place, table, spelling, 0), len(table)
    block.columns.aliases = layout.aliases
    if layout.title:
        block.columns.notes.insert(0, Note("title", (quoted(layout.title),)))
    yield block
    for content in filter(bytes.strip, contents):
        table = parse(layout.delimited(content), texts=texts)
        yield _block(place, table, spelling, before)
        before += len(table)


def _parsed(
    content: bytes,
    layout: Layout,
    spelling: Spelling,
    texts: list[str],
    only: list[str] | None = None,
) -> pa.Table:
    return pyarrow.csv.read_csv(
        pa.BufferReader(content or b"\n"),
        pyarrow.csv.ReadOptions(block_size=2 * LONGEST_LINE, column_names=layout.names),
        pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: (
                "error" if row.text.strip(" \t" + layout.delimiter) else "skip"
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


def _decimal(place: str, layout: Layout) -> str | None:
    """Return the decimal mark.

    It is None if the file does not say, which leaves it to each column.
    """
    cells = (cell.strip() for row in layout.rows for cell in row)
    needed, undecided = marks_shown(islice(cells, 20_000))
    if len(needed) == 1:
        return needed.pop()
    if not needed and undecided and layout.separator == ";" and len(layout.names) > 1:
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
