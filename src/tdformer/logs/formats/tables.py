"""Arrow's tables, in memory and in files."""

from pathlib import Path

import pyarrow as pa

from tdformer.logs.columns.table import Columns
from tdformer.logs.limits import Budget, check_nesting


def table_columns(place: str, table: pa.Table, first_row: int = 1) -> Columns:
    table = flattened(place, table)
    return Columns(place, table.column_names, table.column, first_row)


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


def flattened(place: str, table: pa.Table) -> pa.Table:
    depth = 0
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        check_nesting(place, depth := depth + 1)
        table = table.flatten()
    return table
