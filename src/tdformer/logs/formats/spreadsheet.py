"""Excel workbooks, read as the CSV that they would export. Formulas give their stored values."""

import csv
import io
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from tdformer.logs.columns.table import Columns, Spelling
from tdformer.logs.formats.delimited import delimited_columns
from tdformer.logs.limits import Budget
from tdformer.support.messages import InputError, listed, option, quoted


def spreadsheet_columns(path: Path, spelling: Spelling, sheet: str | None) -> Columns:
    import openpyxl

    budget = Budget(path)
    with zipfile.ZipFile(path) as archive:
        budget.spend(sum(entry.file_size for entry in archive.infolist()))
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        sheets = {each.title: each for each in book.worksheets}
        if sheet is not None and sheet not in sheets:
            raise InputError(
                f"{budget.place} has no sheet {quoted(sheet)}. Choose among {listed(sheets)}."
            )
        tables = {name: _rows(sheets[name], budget) for name in ([sheet] if sheet else sheets)}
    filled = [name for name, rows in tables.items() if len(rows) > 1]
    # A sheet of notes has one column, or no numbers.
    filled = [name for name in filled if _is_table(tables[name])] or filled
    if len(filled) > 1:
        raise InputError(
            f"{budget.place} has the sheets {listed(filled)}. Name the log's with "
            f"{option('sheet')}."
        )
    rows = tables[filled[0]] if filled else []
    width = max(map(len, rows), default=0)
    budget.spend(width * len(rows))
    csv.writer(text := io.StringIO()).writerows(row + [None] * (width - len(row)) for row in rows)
    columns = delimited_columns(
        budget.place, text.getvalue().encode(), replace(spelling, decimal="."), ","
    )
    columns.spelling = spelling  # for numbers that were typed as text
    return columns


def _is_table(rows: list[list[Any]]) -> bool:
    return any(len(row) > 1 and not all(isinstance(c, str | None) for c in row) for row in rows)


def _rows(sheet: Any, budget: Budget) -> list[list[Any]]:
    sheet.reset_dimensions()  # the declared ones may be anything
    rows = []
    for row in sheet.iter_rows(values_only=True):
        budget.spend(64 + sum(8 + len(cell) if isinstance(cell, str) else 8 for cell in row))
        rows.append(list(row))
        while rows[-1] and rows[-1][-1] is None:
            rows[-1].pop()
    while rows and not rows[-1]:
        rows.pop()
    return rows
