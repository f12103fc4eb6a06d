"""JSON Lines, or a JSON list: an object for each step or batch of steps, with any nesting."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from tdformer.logs.columns.conversion import refuse_objects
from tdformer.logs.columns.table import Columns, canonical
from tdformer.logs.formats import vowpal
from tdformer.logs.formats.memory import flatten
from tdformer.logs.formats.tables import table_columns
from tdformer.logs.formats.text import read_text
from tdformer.logs.limits import DEEPEST_NESTING, LONGEST_LINE, Budget, check_columns, check_nesting
from tdformer.support.messages import InputError, printable


def json_columns(path: Path, by_lines: bool) -> Columns:
    place, content = printable(path), read_text(path, by_lines)
    if _depth(content) > DEEPEST_NESTING:
        check_nesting(place, _depth(re.sub(rb'"(?:[^"\\]++|\\.)*+"', b"", content)))
    has_decisions = vowpal.may_hold_decisions(content)
    columns_of = _decision_columns if has_decisions else _record_columns
    if content.lstrip().startswith(b"["):
        return columns_of(place, enumerate(json.loads(content), start=1))
    with suppress(json.JSONDecodeError):  # its line is named below
        first, end = json.JSONDecoder().raw_decode(text := content.decode().strip())
        is_all, text = end == len(text), ""
        if is_all:
            return columns_of(place, enumerate(_of_a_frame(first), start=1))
        would_be_rounded = re.search(rb"[:\[,]\s*-?\d{19,}", content)  # by Arrow
        if has_decisions or would_be_rounded or _steps_in(first):
            return columns_of(place, _parsed_lines(place, content))
    # Arrow pads every field to every row, so that ever new names would take quadratic memory.
    keys = set(re.findall(rb'"([^"]{0,200})"\s*:', content))
    check_columns(place, len(keys))
    Budget(path).spend(len(keys) * content.count(b"\n"))
    options = pyarrow.json.ReadOptions(block_size=2 * LONGEST_LINE)
    try:
        return table_columns(place, pyarrow.json.read_json(pa.BufferReader(content), options))
    except pa.ArrowInvalid:  # Python's parser is slower, but takes NaN and mixed types
        return columns_of(place, _parsed_lines(place, content))


def _parsed_lines(place: str, content: bytes) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(content.splitlines(), start=1):
        try:
            yield from [(number, json.loads(line))] if line.strip() else ()
        except ValueError as error:
            raise InputError(
                f"Line {number} of {place} is not JSON ({printable(error)}). Give one complete "
                "object on each line."
            ) from error


def _decision_columns(place: str, records: Iterator[tuple[int, Any]]) -> Columns:
    found = vowpal.decisions(place, records)
    columns = _record_columns(place, enumerate(found.steps, start=1))
    return replace(columns, notes=found.notes, offered=found.offered)


def _record_columns(place: str, records: Iterator[tuple[int, Any]]) -> Columns:
    rows = []
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(f"Record {number} of {place} is no object. Give one for each step.")
        if count := _steps_in(record := _of_one_policy(record)):
            rows += _of_a_batch(dict(flatten(record, separator=".")), count)
        else:
            rows.append(dict(flatten(record, separator=".")))

    def fetch(name: str) -> pa.Array:
        cells = [row.get(name) for row in rows]
        try:
            return pa.array(cells)
        except (pa.ArrowException, OverflowError):
            refuse_objects(cells)
            return pa.array([None if cell is None else str(cell) for cell in cells])

    return Columns(place, list(dict.fromkeys(name for row in rows for name in row)), fetch, 1)


def _of_a_frame(whole: Any) -> list[Any]:
    """Return the records of one object, by columns or by rows, as pandas writes them."""
    if not isinstance(whole, dict) or not whole:
        return [whole]
    if isinstance(rows := whole.get("data"), list) and whole.keys() & {"columns", "schema"}:
        names = whole.get("columns")
        return [dict(zip(names, row, strict=True)) for row in rows] if names else rows
    if "policy_batches" in whole or not all(isinstance(part, dict) for part in whole.values()):
        return [whole]
    if all(key.isdigit() for key in whole):
        return list(whole.values())
    index = dict.fromkeys(key for column in whole.values() for key in column)
    check_columns("The object", len(whole))
    return [{name: column[key] for name, column in whole.items() if key in column} for key in index]


def _of_one_policy(record: dict[str, Any]) -> Any:
    """Unwrap a record, since RLlib wraps even one policy's batch."""
    batches = record.get("policy_batches")
    return (
        next(iter(batches.values())) if isinstance(batches, dict) and len(batches) == 1 else record
    )


def _steps_in(record: Any) -> int:
    """Count the steps of a batch, in which every number is in a list. Any other record has 0."""
    if not isinstance(record, dict) or not isinstance(record := _of_one_policy(record), dict):
        return 0
    lengths = Counter(len(x) for x in record.values() if isinstance(x, list) and x)
    rewards = [x for name, x in record.items() if canonical(name) in ("reward", "rewards")]
    if rewards and isinstance(rewards[0], list):
        # One step may have its reward in a list of one, but then not everything else.
        return len(rewards[0]) * (len(rewards[0]) > 1 or lengths.keys() == {1})
    is_batch = len(lengths) == 1 and all(isinstance(x, list | dict) for x in record.values())
    return next(iter(lengths)) if is_batch and not rewards else 0


def _of_a_batch(batch: dict[str, Any], count: int) -> list[dict[str, Any]]:
    """A single value holds for every step, but an end flag only for the last."""
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, cells in batch.items():
        if isinstance(cells, list) and len(cells) == count + 1:  # with the final observation
            for row, cell in zip(rows, cells[1:], strict=True):
                row[f"next_{name}"] = cell
        elif not isinstance(cells, list):
            cells = [False if cells is True else cells] * (count - 1) + [cells]
        for row, cell in zip(rows, cells, strict=False):
            row[name] = cell
    return rows


def _depth(content: bytes) -> int:
    brackets = np.frombuffer(
        content.translate(None, bytes(set(range(256)) - set(b"[]{}"))), np.uint8
    )
    return int(np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0))
