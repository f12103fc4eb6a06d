"""Open a file, a folder or an object in memory as `Columns`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any

from tdformer.logs.columns.table import Block, Columns, Spelling, check_names
from tdformer.logs.formats import arrays, folders, tables, vowpal
from tdformer.logs.formats.delimited import delimited_blocks, delimited_columns
from tdformer.logs.formats.hdf5 import hdf5_blocks, hdf5_columns
from tdformer.logs.formats.json_lines import json_columns
from tdformer.logs.formats.matlab import matlab_columns
from tdformer.logs.formats.memory import (
    are_steps,
    episode_of,
    is_table,
    memory_columns,
    record_columns,
)
from tdformer.logs.formats.parquet import parquet_blocks, parquet_columns
from tdformer.logs.formats.reagent import with_dense_features
from tdformer.logs.formats.spreadsheet import spreadsheet_columns
from tdformer.logs.formats.statistical import STATISTICAL, statistical_columns
from tdformer.logs.formats.text import COMPRESSED, read_text, text_blocks
from tdformer.logs.formats.torchrl import from_next, memmap_columns, memmap_folder
from tdformer.logs.limits import SIZES, Sizes
from tdformer.support.files import existing_file
from tdformer.support.messages import InputError, listed, printable

_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")
_DELIMITED, _JSON = (".csv", ".tsv", ".txt", ".dat"), (".jsonl", ".ndjson", ".json", ".dsjson")
_HDF5, _PARQUET = (".h5", ".hdf5", ".hdf"), (".parquet", ".pq")
_BINARY: dict[str, Callable[[Path], Columns]] = {
    **dict.fromkeys(_PARQUET, parquet_columns),
    ".arrow": tables.arrow_columns,
    ".feather": tables.arrow_columns,
    ".npz": arrays.npz_columns,
    ".npy": arrays.npy_columns,
}
_KNOWN = (*_DELIMITED, *_JSON, ".xlsx", ".mat", *_BINARY, *_HDF5, *STATISTICAL)
_PLAIN = Spelling()


def is_named(source: object) -> bool:
    """Tell whether `open_columns` takes the source, as opposed to a bare array."""
    return isinstance(source, str | os.PathLike | Mapping) or is_table(source)


def list_files(source: Any) -> folders.Listing | None:
    """List the source's files, or return None for a log in memory."""
    several = isinstance(source, list | tuple) and source and all(map(_is_path, source))
    if not (several or _is_path(source)):
        return None
    paths = [Path(path).expanduser() for path in (source if several else [source])]
    listings = []
    for path in (x for p in paths for x in ([p] if p.exists() else folders.matching(p) or [p])):
        if not path.is_dir():
            listings.append(folders.Listing([existing_file(path)], []))
            continue
        listings.append(folders.list_folder(path, _likelihood))
        if not listings[-1].paths:
            raise InputError(
                f"{printable(path)} holds no log. Give a folder of log files, or the path of one. "
                "Files that end in .txt or .npy need a glob, such as 'runs/*.txt'."
            )
    return folders.Listing(
        [path for each in listings for path in each.paths],
        [note for each in listings for note in each.notes],
        any(each.has_images for each in listings),
    )


def files_of(source: Any) -> tuple[Path, ...]:
    """Return the files that reading the source opens, wherever the working folder is later."""
    listing = list_files(source)
    return tuple(path.resolve() for path in listing.paths) if listing else ()


def place_of(source: Any) -> str:
    return printable(source) if _is_path(source) else "the files"


@contextmanager
def open_columns(
    source: Any, spelling: Spelling = _PLAIN, sheet: str | None = None
) -> Iterator[Columns]:
    if (listing := list_files(source)) is None:
        yield _in_memory(source, spelling)
        return
    with ExitStack() as stack:
        parts = [_as_usual(_open_file(path, spelling, sheet, stack)) for path in listing.paths]
        yield listing.finish(folders.joined(place_of(source), parts))


def _in_memory(source: Any, spelling: Spelling) -> Columns:
    """Return the columns of a log in memory.

    No episode goes on from one item of a list into the next.
    """
    if spelling.names and getattr(source, "ndim", 0) == 2 and not is_table(source):
        source = {"observations": source}
    if not (isinstance(source, list | tuple) and source):
        return _as_usual(_spelled(memory_columns(source), spelling))
    if are_steps(source):
        return _as_usual(_spelled(record_columns("the list", source), spelling))
    items = [
        episode_of(x, i) if isinstance(x, dict) or is_dataclass(x) else memory_columns(x)
        for i, x in enumerate(source)
    ]
    columns = folders.joined("the list", [_as_usual(_spelled(x, spelling)) for x in items])
    columns.files_are_apart = True
    return columns


def _as_usual(columns: Columns) -> Columns:
    """Undo the layouts that some libraries have in any kind of file."""
    return with_dense_features(from_next(columns))


def comes_in_blocks(path: Path) -> bool:
    return _ending(path) in _DELIMITED or can_seek(path)


def can_seek(path: Path) -> bool:
    """Tell whether a file's later rows can be read without the earlier ones."""
    return _ending(path) in (*_PARQUET, *_HDF5)


def open_blocks(
    path: Path,
    stack: ExitStack,
    spelling: Spelling = _PLAIN,
    sheet: str | None = None,
    sizes: Sizes = SIZES,
) -> Iterator[Block]:
    """Open a file as blocks, which can be read until the `stack` closes.

    One that cannot be read in blocks is a single one.
    """
    ending = _ending(path)
    if not comes_in_blocks(path):
        columns = _as_usual(_open_file(path, spelling, sheet, stack))
        yield Block(_length(columns), columns)
        return
    with _reading(path):
        if ending in _DELIMITED:
            contents = stack.enter_context(closing(text_blocks(path, sizes.text_bytes)))
            blocks = delimited_blocks(printable(path), contents, spelling)
        else:
            blocks = (hdf5_blocks if ending in _HDF5 else parquet_blocks)(path, stack, sizes)
        for rows, columns in blocks:
            columns = columns if ending in _DELIMITED else _spelled(columns, spelling)
            own = from_next(columns)
            yield Block(rows if own is columns else _length(own), with_dense_features(own))


def _length(columns: Columns) -> int:
    """Return the length of the first column that can be read. The others may not be needed."""
    for name in sorted(columns.names, key=lambda name: not name.lower().startswith("rew")):
        with suppress(InputError):
            return len(columns.array(name))
    return 0


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _ending(path: Path) -> str:
    """Return a file's ending, or that of the text inside if it is compressed."""
    inner = Path(path.stem).suffix.lower()
    compressed = path.suffix.lower() in COMPRESSED and inner in (*_DELIMITED, *_JSON)
    return inner if compressed else path.suffix.lower()


def _likelihood(path: Path) -> int:
    """Rank a file's likelihood of being a folder's log.

    Text files are more often notes, and so is JSON beside a table.
    """
    ending = _ending(path)
    lesser = {".txt": 0, ".npy": 0, ".dat": 1, ".dsjson": 1, ".mat": 2, ".json": 4}
    lesser |= dict.fromkeys(STATISTICAL, 3)
    return lesser.get(ending, 5 * (ending in _KNOWN))


def _open_file(path: Path, spelling: Spelling, sheet: str | None, stack: ExitStack) -> Columns:
    if memmap_folder(path):
        try:
            return memmap_columns(path)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"{printable(path)} as a TensorDict: {printable(error)[:300]}"
            raise InputError(f"Cannot read {cause}. Save it again.") from error
    if path.is_dir():
        return folders.minari_columns(path, lambda part: _open_file(part, spelling, sheet, stack))
    ending = _ending(path)
    with _reading(path):
        if ending in _DELIMITED:
            return delimited_columns(printable(path), read_text(path), spelling)
        if ending == ".xlsx":
            return spreadsheet_columns(path, spelling, sheet)
        if ending in _JSON:
            columns = json_columns(path, by_lines=ending != ".json")
        elif ending == ".mat":
            columns = matlab_columns(path, sheet)
        elif ending in STATISTICAL:
            columns = statistical_columns(path, sheet)
        elif ending in _HDF5:
            columns = stack.enter_context(hdf5_columns(path))
        else:
            columns = _BINARY[ending](path)
    return _spelled(columns, spelling)


def _spelled(columns: Columns, spelling: Spelling) -> Columns:
    """Apply a spelling to the columns.

    Any names in the `spelling` replace the columns' own, or split a single matrix.
    """
    columns.spelling = spelling
    if not (names := spelling.names):
        return columns
    if len(own := columns.names) == 1 and (matrix := columns.array(own[0])).ndim == 2:
        check_names(columns.place, names, matrix.shape[1])
        return replace(columns, names=names, fetch=lambda name: matrix[:, names.index(name)])
    check_names(columns.place, names, len(own))
    return replace(columns, names=names, fetch=lambda name: columns.fetch(own[names.index(name)]))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    place, ending = printable(path), _ending(path)
    if ending in _PICKLES:
        raise InputError(
            f"{place} is a pickle, which runs code when opened. Load it yourself if you trust it, "
            "and pass the arrays or the buffer to tdformer.load, or save them with numpy.savez."
        )
    if ".vw" in (ending, Path(path.stem).suffix.lower()) and ending not in _KNOWN:
        raise vowpal.text_format_error(place)
    if ending not in _KNOWN:
        raise InputError(
            f"The format of {place} is not known from its ending. Give one of "
            f"{listed(_KNOWN, len(_KNOWN))}; text may be compressed as .gz or .bz2."
        )
    if path.stat().st_size == 0:
        raise InputError(f"{place} is empty. Give a file with a header and one row per step.")
    try:
        yield
    except (InputError, MemoryError, PermissionError):
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        advice = " and that every row has as many cells as the header" * (ending in _DELIMITED)
        raise InputError(
            f"Cannot read {place} as a {ending} file: {printable(error)[:300]}. Check that it is "
            f"complete{advice}."
        ) from error
