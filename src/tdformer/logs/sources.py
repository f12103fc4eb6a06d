"""Open a file, a data frame or a mapping as `Columns`."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from tdformer._files import existing_file
from tdformer._messages import InputError, printable
from tdformer.logs.columns import Columns
from tdformer.logs.delimited import read_delimited

_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")
_READ_ERRORS = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, pa.ArrowException)


def is_named(source: object) -> bool:
    """Whether `open_columns` takes it, as opposed to a bare array."""
    return isinstance(source, str | os.PathLike | Mapping) or any(
        hasattr(source, attribute) for attribute in ("columns", "column_names")
    )


@contextmanager
def open_columns(source: Any) -> Iterator[Columns]:
    if isinstance(source, str | os.PathLike):
        with _open_file(existing_file(source)) as columns:
            yield columns
    elif isinstance(source, Mapping):
        arrays = dict(_flatten(source))
        yield Columns("the arrays", list(arrays), arrays.__getitem__)
    elif hasattr(source, "iloc") and hasattr(source, "columns"):
        yield _pandas_columns(source)
    elif is_named(source) and hasattr(source, "__arrow_c_stream__"):
        yield _table_columns("the table", pa.table(source), first_row=0)
    else:
        raise InputError(
            f"Cannot read a {type(source).__name__}. Give a path, a DataFrame, or a mapping of "
            "arrays such as {'observations': ..., 'rewards': ..., 'terminals': ...}."
        )


def _flatten(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _pandas_columns(frame: Any) -> Columns:
    # Column by column, so that an unused column of odd objects does no harm.
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    names = [str(name) for name in frame.columns]
    return Columns("the table", names, lambda name: pa.array(frame.iloc[:, names.index(name)]))


def _table_columns(place: str, table: pa.Table, first_row: int = 1) -> Columns:
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return Columns(place, table.column_names, table.column, first_row)


@contextmanager
def _open_file(path: Path) -> Iterator[Columns]:
    place, suffix = printable(path), path.suffix.lower()
    if suffix in _PICKLE_SUFFIXES:
        raise InputError(
            f"{place} is a pickle, which runs code when opened. Export its arrays with "
            "numpy.savez, or as CSV or Parquet."
        )
    if path.stat().st_size == 0:
        raise InputError(f"{place} is empty. Give a file with a header and one row per step.")
    try:
        if suffix in (".csv", ".tsv", ".txt"):
            yield _table_columns(place, read_delimited(path))
        elif suffix in (".parquet", ".pq"):
            with pyarrow.parquet.ParquetFile(path) as parquet:
                yield _table_columns(place, parquet.read())
        elif suffix == ".npy":
            with path.open("rb") as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
            yield Columns(place, ["observations"], lambda _: array)
        elif suffix == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                yield Columns(place, archive.files, archive.__getitem__)
        elif suffix in (".h5", ".hdf5", ".hdf"):
            with h5py.File(path, "r") as hdf5:
                yield Columns(place, _dataset_names(hdf5), lambda name: hdf5[name][()])
        else:
            raise InputError(
                f"The format of {place} is not known from its ending. Give a .csv, .parquet, "
                ".npz, .h5 or .hdf5 file."
            )
    except InputError:
        raise
    except _READ_ERRORS as error:
        raise InputError(
            f"Cannot read {place} as a {suffix} file: {printable(error)[:300]}. Check that it is "
            "complete and, if it is text, that its first line is the header and that every row "
            "has as many cells."
        ) from error


def _dataset_names(file: h5py.File) -> list[str]:
    """The arrays that the file itself holds. Links to other files are not followed."""
    names: list[str] = []

    def visit(name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and item.ndim and not (item.external or item.is_virtual):
            names.append(name)

    file.visititems(visit)
    return names
