"""The files of Stata, SPSS, SAS and R, which the `stats` extra reads."""

import warnings
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from tdformer.logs.columns.table import Columns
from tdformer.logs.formats.memory import pandas_columns
from tdformer.support.messages import InputError, listed, option, printable

_READSTAT = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".sas7bdat": "sas7bdat", ".xpt": "xport"}
_R = {".rds": "rds", ".rda": "rda", ".rdata": "rda"}
STATISTICAL = (*_READSTAT, *_R)

Attributes = Mapping[str, Any]


def statistical_columns(path: Path, sheet: str | None) -> Columns:
    """Read Stata, SPSS, SAS or R. A labelled number stays its code, and a factor is its label."""
    place, ending = printable(path), path.suffix.lower()
    try:
        library = import_module("rdata" if ending in _R else "pyreadstat")
    except ImportError as error:
        raise InputError(
            f"Reading {place} needs {error.name}. In tdformer's folder, run: pip install '.[stats]'"
        ) from error
    read = getattr(library, f"read_{(_READSTAT | _R)[ending]}")
    with warnings.catch_warnings(action="ignore"):  # rdata warns of each class that it lacks
        if ending in _R:
            classes = {**library.conversion.DEFAULT_CLASS_MAP, **_R_CLASSES}
            frame = _only_frame(place, read(path, constructor_dict=classes), sheet)
        else:
            frame, _ = read(path)
    return pandas_columns(frame, place, first_row=1)


def _only_frame(place: str, found: Any, sheet: str | None) -> Any:
    objects = found if isinstance(found, Mapping) else {sheet: found}
    frames = {name: x for name, x in objects.items() if hasattr(x, "iloc")}
    if not frames:
        raise InputError(f"{place} holds no data frame. In R, save as.data.frame() of the log.")
    if sheet not in frames and (sheet or len(frames) > 1):
        raise InputError(
            f"{place} has the data frames {listed(frames)}. Name the log's with {option('sheet')}."
        )
    return frames[sheet] if sheet else next(iter(frames.values()))


def _integer64(doubles: Any, attributes: Attributes) -> Any:
    """bit64 keeps each integer in the bits of a double. The least one is NA."""
    integers = np.ascontiguousarray(doubles, np.float64).view(np.int64)
    is_missing = integers == np.iinfo(np.int64).min
    return import_module("pandas").arrays.IntegerArray(integers, is_missing)


def _without_missing_codes(codes: Any, attributes: Attributes) -> Any:
    """haven keeps SPSS's codes for a missing value in the cells, and lists them beside those."""
    codes = np.asanyarray(codes)
    is_missing = np.isin(codes, attributes.get("na_values", []))
    if "na_range" in attributes:
        low, high = np.asarray(attributes["na_range"])
        is_missing |= np.ma.filled((low <= codes) & (codes <= high), True)
    if not is_missing.any():
        return codes
    if codes.dtype.kind in "OU":
        return np.where(is_missing, "", codes)
    return np.where(is_missing | np.ma.getmaskarray(codes), np.nan, codes)


def _data_frame(columns: Any, attributes: Attributes) -> Any:
    if isinstance(columns, Mapping):
        columns = dict(part for name, x in columns.items() for part in _vectors(str(name), x))
    return import_module("rdata.conversion").dataframe_constructor(columns, attributes)


def _vectors(name: str, column: Any) -> Iterator[tuple[str, Any]]:
    """Split a column that is a matrix or a frame, and name its parts as R prints them."""
    if hasattr(column, "coords"):  # with names for its rows or columns, it comes from xarray
        labels = column.coords.get(column.dims[-1]) if column.ndim == 2 else None
        column = column.to_numpy()
    else:
        labels = None

    if hasattr(column, "columns"):
        yield from ((f"{name}.{part}", cells.array) for part, cells in column.items())
    elif getattr(column, "ndim", 1) == 1:
        yield name, column
    elif (matrix := column.reshape(len(column), -1)).shape[1] == 1:  # as scale() returns
        yield name, matrix[:, 0]
    else:
        parts = range(1, matrix.shape[1] + 1) if labels is None else labels.to_numpy()
        yield from ((f"{name}.{part}", matrix[:, i]) for i, part in enumerate(parts))


_R_CLASSES = {
    "integer64": _integer64,
    "haven_labelled_spss": _without_missing_codes,
    "labelled_spss": _without_missing_codes,
    "data.frame": _data_frame,
}
