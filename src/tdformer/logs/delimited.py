"""CSV files, with the separator and the encoding taken from the file."""

import codecs
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

_SEPARATORS = ",;\t|"
_BLOCK_BYTES = 1 << 24


def read_delimited(path: Path) -> pa.Table:
    with path.open("rb") as file:
        head = file.read(1 << 20)
    encoding = _encoding(head)
    header, _, body = head.decode(encoding, errors="ignore").lstrip().partition("\n")
    separator = max(_SEPARATORS, key=re.sub(r'"[^"]*"', "", header).count)
    decimal_comma = separator == ";" and "," in body and not re.search(r"\d\.\d", body)
    table = pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(encoding=encoding, block_size=_BLOCK_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
        ),
        pyarrow.csv.ConvertOptions(decimal_point="," if decimal_comma else "."),
    )
    # Spreadsheets often leave rows of bare separators at the end.
    rows = len(table)
    while rows and all(column[rows - 1].as_py() in (None, "") for column in table.columns):
        rows -= 1
    return table.slice(0, rows).rename_columns([name.strip() for name in table.column_names])


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"
