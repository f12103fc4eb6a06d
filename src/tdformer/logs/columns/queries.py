"""A user's states, a block at a time, so that predicting needs little memory."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from tdformer.logs.columns import Floats
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.columns.table import Columns
from tdformer.logs.formats.sources import (
    comes_in_blocks,
    is_named,
    list_files,
    open_blocks,
    open_columns,
)
from tdformer.logs.limits import SIZES
from tdformer.logs.streaming.rows import stitched


def state_blocks(schema: StateSchema, observations: Any) -> Iterator[Floats]:
    """Yield what `schema.read` gives, in at least one part."""
    any_rows = False
    for columns, names in _sources(schema, observations) if schema.history == 1 else ():
        rows = len(columns.array(names[0])) if names else 0
        size = SIZES.rows_in_block(len(schema.names))
        for start in range(0, rows, size):
            any_rows = True
            block = stitched([(columns, range(start, min(start + size, rows)))])
            yield schema.encode(block.columns, names)
    if not any_rows:
        yield schema.read(observations)


def _sources(schema: StateSchema, observations: Any) -> Iterator[tuple[Columns, list[str]]]:
    if not is_named(observations):
        columns = schema.by_position(observations)
        yield columns, list(columns.names)
    elif (listing := list_files(observations)) and all(map(comes_in_blocks, listing.paths)):
        for path in listing.paths:
            with ExitStack() as stack:
                for block in open_blocks(path, stack):
                    yield block.columns, schema.names_in(block.columns)
    else:
        with open_columns(observations) as columns:
            yield columns, schema.names_in(columns)
