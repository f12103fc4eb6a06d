"""Arrow's formats: tables in memory, Parquet and Arrow files."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from tdformer.logs.columns import Columns
from tdformer.logs.limits import Budget, check_columns, check_nesting


def table_columns(place: str, table: pa.Table, first_row: int = 1) -> Columns:
    table = _flattened(place, table)
    return Columns(place, table.column_names, table.column, first_row)


def parquet_columns(path: Path) -> Columns:
    """A column is read when it is asked for, so that images beside a log cost nothing."""
    budget, metadata = Budget(path), pyarrow.parquet.read_metadata(path)
    check_columns(budget.place, metadata.num_columns)
    leaves = [metadata.schema.column(i) for i in range(metadata.num_columns)]
    check_nesting(budget.place, max((leaf.max_definition_level // 2 for leaf in leaves), default=0))
    schema = metadata.schema.to_arrow_schema()
    homes = [(name, field.name) for field in schema for name in _leaf_names(field)]
    groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
    # Text stays a dictionary, or else one long value could be repeated without limit.
    text = [leaf.path for leaf in leaves if leaf.physical_type == "BYTE_ARRAY"]

    @lru_cache(maxsize=1)
    def read(field: str) -> pa.Table:
        for i, leaf in enumerate(leaves):
            if leaf.path == field or leaf.path.startswith(f"{field}."):
                chunks = [group.column(i) for group in groups]
                budget.spend(sum(max(8 * c.num_values, c.total_uncompressed_size) for c in chunks))
        with pyarrow.parquet.ParquetFile(path, metadata=metadata, read_dictionary=text) as file:
            return _flattened(budget.place, file.read([field]))

    field_of = dict(homes)
    names = [name for name, _ in homes]
    return Columns(budget.place, names, lambda name: read(field_of[name]).column(name), 1)


def arrow_columns(path: Path) -> Columns:
    budget, batches = Budget(path), []
    with pa.OSFile(str(path)) as file:
        reader = pa.ipc.open_file(file)
        for i in range(reader.num_record_batches):
            batches.append(reader.get_batch(i))
            budget.spend(max(batches[-1].nbytes, batches[-1].num_rows))
    table = pa.Table.from_batches(batches, reader.schema)
    table.validate(full=True)
    return table_columns(budget.place, table)


def _flattened(place: str, table: pa.Table) -> pa.Table:
    depth = 0
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        check_nesting(place, depth := depth + 1)
        table = table.flatten()
    return table


def _leaf_names(field: pa.Field) -> Iterator[str]:
    if pa.types.is_struct(field.type):
        yield from (f"{field.name}.{name}" for part in field.type for name in _leaf_names(part))
    else:
        yield field.name
