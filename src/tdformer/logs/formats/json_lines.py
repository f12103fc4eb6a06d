"""JSON Lines, or a JSON list of objects: one object per step, with any nesting."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from tdformer._messages import InputError, printable
from tdformer.logs.columns import Columns
from tdformer.logs.formats.memory import flatten
from tdformer.logs.formats.tables import table_columns
from tdformer.logs.formats.text import read_text
from tdformer.logs.limits import DEEPEST_NESTING, LONGEST_LINE, Budget, check_columns, check_nesting


def json_columns(path: Path, by_lines: bool) -> Columns:
    place, content = printable(path), read_text(path, by_lines)
    if _depth(content) > DEEPEST_NESTING:
        check_nesting(place, _depth(re.sub(rb'"(?:[^"\\]++|\\.)*+"', b"", content)))
    if content.lstrip().startswith(b"["):
        return _record_columns(place, enumerate(json.loads(content), start=1))
    # Arrow pads every field to every row, so that ever new names would take quadratic memory.
    keys = set(re.findall(rb'"([^"]{0,200})"\s*:', content))
    check_columns(place, len(keys))
    Budget(path).spend(len(keys) * content.count(b"\n"))
    options = pyarrow.json.ReadOptions(block_size=2 * LONGEST_LINE)
    try:
        return table_columns(place, pyarrow.json.read_json(pa.BufferReader(content), options))
    except pa.ArrowInvalid:  # Python's parser is slower, but takes NaN and mixed types
        return _record_columns(place, _parsed_lines(place, content))


def _parsed_lines(place: str, content: bytes) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(content.splitlines(), start=1):
        try:
            yield from [(number, json.loads(line))] if line.strip() else ()
        except ValueError as error:
            raise InputError(
                f"Line {number} of {place} is not JSON ({printable(error)}). Give one complete "
                "object on each line."
            ) from error


def _record_columns(place: str, records: Iterator[tuple[int, Any]]) -> Columns:
    rows = []
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(f"Record {number} of {place} is no object. Give one for each step.")
        rows.append(dict(flatten(record, separator=".")))

    def fetch(name: str) -> pa.Array:
        cells = [row.get(name) for row in rows]
        try:
            return pa.array(cells)
        except (pa.ArrowException, OverflowError):
            return pa.array([None if cell is None else str(cell) for cell in cells])

    return Columns(place, list(dict.fromkeys(name for row in rows for name in row)), fetch, 1)


def _depth(content: bytes) -> int:
    brackets = np.frombuffer(
        content.translate(None, bytes(set(range(256)) - set(b"[]{}"))), np.uint8
    )
    return int(np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0))
