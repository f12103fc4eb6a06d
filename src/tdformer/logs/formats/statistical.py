"""The files of Stata, SPSS, SAS and R, which the `stats` extra reads."""

import warnings
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from tdformer._messages import InputError, listed, option, printable
from tdformer.logs.columns.table import Columns
from tdformer.logs.formats.memory import pandas_columns

_READSTAT = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".sas7bdat": "sas7bdat", ".xpt": "xport"}
_R = {".rds": "rds", ".rda": "rda", ".rdata": "rda"}
STATISTICAL = (*_READSTAT, *_R)


def statistical_columns(path: Path, sheet: str | None) -> Columns:
    """Read Stata, SPSS, SAS or R. A labelled number stays its code, and a factor is its label."""
    place, ending = printable(path), path.suffix.lower()
    try:
        library = import_module("rdata" if ending in _R else "pyreadstat")
    except ImportError as error:
        raise InputError(
            f"Reading {place} needs {error.name}. In tdformer's folder, run: pip install '.[stats]'"
        ) from error
    with warnings.catch_warnings(action="ignore"):  # rdata warns of each class that it lacks
        found = getattr(library, f"read_{(_READSTAT | _R)[ending]}")(path)
    frame = _only_frame(place, found, sheet) if ending in _R else found[0]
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
