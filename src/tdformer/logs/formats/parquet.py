"""Parquet files. A column is read when it is asked for, so images beside a log cost nothing."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from tdformer.logs.columns.table import Block, Columns
from tdformer.logs.formats.tables import flattened
from tdformer.logs.limits import Budget, Sizes, check_columns, check_nesting


def parquet_columns(path: Path) -> Columns:
    layout = _Layout(path)

    @lru_cache(maxsize=1)
    def read(field: str) -> pa.Table:
        layout.allow(field)
        with layout.open() as file:
            return flattened(layout.place, file.read([field]))

    return Columns(layout.place, layout.names, lambda name: read(layout.homes[name])[name], 1)


def parquet_blocks(path: Path, stack: ExitStack, sizes: Sizes) -> Iterator[Block]:
    layout = _Layout(path)
    rows, size = int(layout.edges[-1]), sizes.rows_in_block(layout.cells_per_row())
    stack.callback(pa.default_memory_pool().release_unused)  # Arrow would keep it for itself
    file = stack.enter_context(layout.open())

    @cache
    def cursor(field: str) -> _Cursor:
        layout.allow(field)
        return _Cursor(file, field, layout.edges, size)

    def fetch(start: int, stop: int, name: str) -> pa.ChunkedArray:
        return flattened(layout.place, cursor(layout.homes[name]).read(start, stop))[name]

    for start in range(0, rows, size):
        stop = min(start + size, rows)
        columns = Columns(
            layout.place, layout.names, partial(fetch, start, stop), 1, rows_before=start
        )
        yield Block(stop - start, columns)


class _Layout:
    """A layout is what the footer says. A column's home is the top-level field that holds it."""

    def __init__(self, path: Path) -> None:
        self._path, self._budget = path, Budget(path)
        self.place, metadata = self._budget.place, pyarrow.parquet.read_metadata(path)
        check_columns(self.place, metadata.num_columns)
        self._metadata = metadata
        self._leaves = leaves = [metadata.schema.column(i) for i in range(metadata.num_columns)]
        check_nesting(self.place, max((x.max_definition_level // 2 for x in leaves), default=0))
        self._paths = [leaf.path for leaf in leaves]
        schema = metadata.schema.to_arrow_schema()
        homes = [(name, field.name) for field in schema for name in _leaf_names(field)]
        self.names, self.homes = [name for name, _ in homes], dict(homes)
        self._groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        self.edges = np.cumsum([0, *(group.num_rows for group in self._groups)])

    def open(self) -> pyarrow.parquet.ParquetFile:
        # Text stays a dictionary, or else one long value could be repeated without limit.
        text = [leaf.path for leaf in self._leaves if leaf.physical_type == "BYTE_ARRAY"]
        # With a small buffer, a row group is not read whole.
        return pyarrow.parquet.ParquetFile(
            self._path,
            metadata=self._metadata,
            read_dictionary=text,
            buffer_size=2**16,
            pre_buffer=False,
        )

    def allow(self, field: str) -> None:
        for i, path in enumerate(self._paths):
            if path.startswith(field) and path[len(field) : len(field) + 1] in ("", "."):
                chunks = [group.column(i) for group in self._groups]
                self._budget.spend(
                    sum(max(8 * c.num_values, c.total_uncompressed_size) for c in chunks)
                )

    def cells_per_row(self) -> int:
        cells = sum(g.column(i).num_values for g in self._groups[:1] for i in range(g.num_columns))
        return cells // max(int(self.edges[:2].max()), 1)


class _Cursor:
    """A cursor moves forward through one field, and skips row groups that are not asked for."""

    def __init__(
        self, file: pyarrow.parquet.ParquetFile, field: str, edges: np.ndarray, size: int
    ) -> None:
        self._edges, self._batches = edges, partial(_batches, file, field, edges, size)
        self._held: list[tuple[int, pa.RecordBatch]] = []
        self._coming: Iterator[tuple[int, pa.RecordBatch]] = iter(())
        self._reached = -1

    def read(self, start: int, stop: int) -> pa.Table:
        group = int(np.searchsorted(self._edges, start, side="right")) - 1
        if self._reached < self._edges[group] or start < self._held[0][0]:
            self._held, self._coming, self._reached = [], self._batches(group), 0
        while self._reached < stop:
            first, batch = next(self._coming)
            self._held = [*((a, x) for a, x in self._held if a + len(x) > start), (first, batch)]
            self._reached = first + len(batch)
        table = pa.Table.from_batches([batch for _, batch in self._held])
        return table.slice(start - self._held[0][0], stop - start)


def _batches(
    file: pyarrow.parquet.ParquetFile, field: str, edges: np.ndarray, size: int, first_group: int
) -> Iterator[tuple[int, pa.RecordBatch]]:
    for group in range(first_group, len(edges) - 1):
        row = int(edges[group])
        for batch in file.iter_batches(size, [group], [field], False):
            yield row, batch
            row += len(batch)
    raise ValueError("it has fewer rows than it declares")


def _leaf_names(field: pa.Field) -> Iterator[str]:
    if pa.types.is_struct(field.type):
        yield from (f"{field.name}.{name}" for part in field.type for name in _leaf_names(part))
    else:
        yield field.name
