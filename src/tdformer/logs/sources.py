"""Open a file, a folder or an object in memory as `Columns`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tdformer._files import existing_file
from tdformer._messages import InputError, listed, printable
from tdformer.logs.columns import Columns, Spelling
from tdformer.logs.formats import arrays, folders, tables
from tdformer.logs.formats.delimited import delimited_columns
from tdformer.logs.formats.hdf5 import hdf5_columns
from tdformer.logs.formats.json_lines import json_columns
from tdformer.logs.formats.memory import is_table, memory_columns
from tdformer.logs.formats.spreadsheet import spreadsheet_columns
from tdformer.logs.formats.text import COMPRESSED, read_text

_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")
_DELIMITED, _JSON = (".csv", ".tsv", ".txt"), (".jsonl", ".ndjson", ".json")
_HDF5 = (".h5", ".hdf5", ".hdf")
_BINARY: dict[str, Callable[[Path], Columns]] = {
    ".parquet": tables.parquet_columns,
    ".pq": tables.parquet_columns,
    ".arrow": tables.arrow_columns,
    ".feather": tables.arrow_columns,
    ".npz": arrays.npz_columns,
    ".npy": arrays.npy_columns,
}
_KNOWN = (*_DELIMITED, *_JSON, ".xlsx", *_BINARY, *_HDF5)
_PLAIN = Spelling()


def is_named(source: object) -> bool:
    """Whether `open_columns` takes it, as opposed to a bare array."""
    return isinstance(source, str | os.PathLike | Mapping) or is_table(source)


@contextmanager
def open_columns(
    source: Any, spelling: Spelling = _PLAIN, sheet: str | None = None
) -> Iterator[Columns]:
    with ExitStack() as stack:

        def open_path(path: Path) -> Columns:
            if path.is_dir():
                return folders.folder_columns(path, open_path, _may_be_a_log)
            return _open_file(existing_file(path), spelling, sheet, stack)

        several = isinstance(source, list | tuple) and source and all(map(_is_path, source))
        if not (several or _is_path(source)):
            columns = memory_columns(source)
            columns.spelling = spelling
            yield columns
            return
        paths = [Path(path).expanduser() for path in (source if several else [source])]
        found = [
            x
            for path in paths
            for x in ([path] if path.exists() else folders.matching(path) or [path])
        ]
        yield folders.joined(
            "the files" if several else printable(source), list(map(open_path, found))
        )


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _ending(path: Path) -> str:
    """That of the text inside, if the file is compressed."""
    inner = Path(path.stem).suffix.lower()
    compressed = path.suffix.lower() in COMPRESSED and inner in (*_DELIMITED, *_JSON)
    return inner if compressed else path.suffix.lower()


def _may_be_a_log(path: Path) -> bool:
    """In a folder, text and JSON files are more often notes."""
    return _ending(path) in set(_KNOWN) - {".txt", ".json", ".npy"}


def _open_file(path: Path, spelling: Spelling, sheet: str | None, stack: ExitStack) -> Columns:
    place, ending = printable(path), _ending(path)
    if ending in _PICKLES:
        raise InputError(
            f"{place} is a pickle, which runs code when opened. Load it yourself if you trust it, "
            "and pass the arrays or the buffer to tdformer.load, or save them with numpy.savez."
        )
    if ending not in _KNOWN:
        raise InputError(
            f"The format of {place} is not known from its ending. Give one of {listed(_KNOWN)}; "
            "text may be compressed as .gz or .bz2."
        )
    if path.stat().st_size == 0:
        raise InputError(f"{place} is empty. Give a file with a header and one row per step.")
    try:
        if ending in _DELIMITED:
            return delimited_columns(place, read_text(path), spelling)
        if ending == ".xlsx":
            return spreadsheet_columns(path, spelling, sheet)
        if ending in _JSON:
            columns = json_columns(path, by_lines=ending != ".json")
        elif ending in _HDF5:
            columns = stack.enter_context(hdf5_columns(path))
        else:
            columns = _BINARY[ending](path)
    except (InputError, MemoryError, PermissionError):
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        advice = " and that every row has as many cells as the header" * (ending in _DELIMITED)
        raise InputError(
            f"Cannot read {place} as a {ending} file: {printable(error)[:300]}. Check that it is "
            f"complete{advice}."
        ) from error
    columns.spelling = spelling
    return columns
