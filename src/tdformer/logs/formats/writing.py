"""Write arrays in the formats that `load` reads."""

import io
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import NDArray

from tdformer.support.files import writable_file, write_atomically
from tdformer.support.messages import InputError, as_cell, listed, printable

Arrays = Mapping[str, NDArray[Any]]

_KEY, _VERSION = "tdformer_log", 1


def log_destination(path: str | os.PathLike[str]) -> Path:
    target = writable_file(path)
    if target.suffix.lower() not in _WRITERS:
        raise InputError(
            f"Cannot write {printable(path)}. End its name in one of {listed(_WRITERS)}."
        )
    return target


def write_log(path: str | os.PathLike[str], arrays: Arrays, origin: Mapping[str, Any]) -> None:
    """Write a collected log.

    `origin` says how the arrays were made. It is kept with the format's version.
    """
    target, file = log_destination(path), io.BytesIO()
    _WRITERS[target.suffix.lower()](file, arrays, json.dumps({"version": _VERSION, **origin}))
    write_atomically(target, file.getvalue())


def table_destination(path: str | os.PathLike[str]) -> Path:
    target = writable_file(path)
    if target.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"Cannot write {printable(path)}. End its name in .csv or .parquet.")
    return target


def write_table(path: str | os.PathLike[str], columns: Arrays) -> None:
    """Write columns as CSV or Parquet.

    NaN becomes an empty cell. In CSV, text cannot pass for a formula.
    """
    target, file = table_destination(path), io.BytesIO()
    as_csv = target.suffix.lower() == ".csv"
    cells = {
        name: pa.array(
            list(map(as_cell, x.tolist())) if as_csv and x.dtype.kind == "U" else x,
            from_pandas=True,
        )
        for name, x in columns.items()
    }
    table = pa.table(cells, metadata={"tdformer_values": json.dumps({"version": _VERSION})})
    (pyarrow.csv.write_csv if as_csv else pyarrow.parquet.write_table)(table, file)
    write_atomically(target, file.getvalue())


def _npz(file: io.BytesIO, arrays: Arrays, about: str) -> None:
    entries: dict[str, Any] = {**arrays, _KEY: np.array(about)}
    np.savez(file, **entries)


def _hdf5(file: io.BytesIO, arrays: Arrays, about: str) -> None:
    with h5py.File(file, "w") as hdf5:
        hdf5.update(arrays)
        hdf5.attrs[_KEY] = about


def _parquet(file: io.BytesIO, arrays: Arrays, about: str) -> None:
    columns = {
        name: x if x.ndim == 1 else pa.FixedSizeListArray.from_arrays(x.ravel(), x[0].size)
        for name, x in arrays.items()
    }
    pyarrow.parquet.write_table(pa.table(columns, metadata={_KEY: about}), file)


def _csv(file: io.BytesIO, arrays: Arrays, _: str) -> None:
    """Write a log as CSV. That has no place for metadata, so the version is a column."""
    columns: dict[str, NDArray[Any]] = {}
    for name, array in arrays.items():
        # The shortest text of a float32 would be read back as another float64.
        rows = array.astype(np.float64) if array.dtype.kind == "f" else array
        cells = enumerate(rows.reshape(len(rows), -1).T)
        columns |= {name: rows} if rows.ndim == 1 else {f"{name}_{i}": x for i, x in cells}
    columns[_KEY] = np.full(len(rows), _VERSION)
    pyarrow.csv.write_csv(pa.table(columns), file)


_WRITERS: dict[str, Callable[[io.BytesIO, Arrays, str], None]] = {
    ".npz": _npz,
    ".h5": _hdf5,
    ".hdf5": _hdf5,
    ".parquet": _parquet,
    ".csv": _csv,
}
