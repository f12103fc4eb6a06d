"""Many files as one log: folders, globs, and the datasets of Minari and LeRobot."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs import notes
from tdformer.logs.columns.table import Columns, canonical
from tdformer.logs.formats import vowpal
from tdformer.logs.formats.episodic import episode_columns, in_order
from tdformer.logs.formats.torchrl import memmap_folder
from tdformer.logs.notes import Note
from tdformer.support.messages import InputError, listed, printable, quoted

Opener = Callable[[Path], Columns]


def matching(path: Path) -> list[Path]:
    """Return what a path that does not exist stands for: a local Minari id, or a glob."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    if (root / path / "data/metadata.json").is_file():
        return [root / path]
    return _in_order(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207


@dataclass(frozen=True)
class Listing:
    """A listing has a log's files in order, and what to say of the rest.

    A dataset's folder may be one.
    """

    paths: list[Path]
    notes: list[Note]
    has_images: bool = False

    def finish(self, columns: Columns) -> Columns:
        images = [name for name in columns.names if name.startswith("observation.image")]
        columns.notes += self.notes
        return _without(columns, images if self.has_images else [])


def list_folder(folder: Path, likelihood: Callable[[Path], int]) -> Listing:
    data = folder / "data" if (folder / "data").is_dir() else folder
    if (data / "metadata.json").is_file():
        if (data / "main_data.hdf5").is_file():
            return Listing([data / "main_data.hdf5"], [])
        if _minari_episodes(data):
            return Listing([data], [])
    if arrays := memmap_folder(folder):
        return Listing([arrays], [])
    if (folder / "meta/info.json").is_file():  # LeRobot
        return Listing(_in_order(data.rglob("*.parquet")), [], has_images=True)

    entries = _in_order(path for path in folder.iterdir() if not path.name.startswith((".", "~$")))
    files = [path for path in entries if path.is_file() and ".truth." not in path.name]
    if not any(map(likelihood, files)):  # RLlib writes a folder for each run of each worker
        entries = files = _in_order(folder.rglob("run-[0-9]*-[0-9]*/*.*"))
    best = max(filter(None, map(likelihood, files)), default=None)
    logs = [path for path in files if likelihood(path) == best]
    chosen = set(logs)
    others = listed((path.name for path in entries if path not in chosen), most=5)
    return Listing(logs, [Note("other_files", (others,))] if others else [])


def check_alike(first: Columns, other: Columns) -> None:
    if first.offered and other.offered and first.offered != other.offered:
        raise InputError(
            f"{other.place} offers other actions than {first.place}, or in another order, so an "
            "action's number has no fixed meaning. Give files with one fixed set."
        )
    if odd := set(map(canonical, other.names)) ^ set(map(canonical, first.names)):
        raise InputError(
            f"{first.place} and {other.place} differ in the columns {listed(sorted(odd))}. Give "
            "a glob, such as 'runs/*.csv', that matches only files of one log."
        )


def concatenated(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Join arrays, as text if any of them is."""
    if any(array.dtype.kind == "U" for array in arrays):
        arrays = [np.where(array != array, "", array.astype(str)) for array in arrays]
    return np.concatenate([array for array in arrays if len(array)] or arrays)


def joined(place: str, parts: Sequence[Columns]) -> Columns:
    first = parts[0]
    if len(parts) == 1:
        return first
    if all(part.offered for part in parts):
        parts = vowpal.with_same_columns(parts)
        first = parts[0]
    for part in parts:
        check_alike(first, part)
    lengths: list[int] = []

    def fetch(name: str) -> NDArray[Any]:
        arrays = [part.array(part.find(name, "It has")) for part in parts]
        lengths[:] = map(len, arrays)
        columns.take_kind(name, first)
        return concatenated(arrays)

    def locate(row: int) -> str:
        i = int(np.searchsorted(np.cumsum(lengths), row, side="right"))
        return f"{parts[i].row(row - sum(lengths[:i]))} of {parts[i].place}"

    said = list(notes.joined(note for part in parts for note in part.notes))
    columns = Columns(place, first.names, fetch, 1, notes=said[:5], locate=locate)
    columns.aliases = first.aliases
    if len({part.spelling for part in parts}) == 1:
        columns.spelling = first.spelling
    columns.files = lambda: np.repeat(np.arange(len(parts)), lengths)
    return columns


def minari_columns(data: Path, open_file: Opener) -> Columns:
    """Read a Minari dataset.

    In Arrow and Parquet every column has T + 1 rows, and only the observations need the last.
    """
    episodes = {i: open_file(path) for i, path in sorted(_minari_episodes(data).items())}
    first = next(iter(episodes.values()))
    names = [name for name in first.names if not name.startswith(("infos", "episode_id"))]
    images = [name for name in names if "binary" in str(getattr(first.fetch(name), "type", ""))]

    def read(episode: int, name: str) -> NDArray[Any]:
        if name not in episodes[episode].names:
            episodes[episode].refuse(f"there is no {quoted(name)}", "Write the episode again")
        array = episodes[episode].array(name)
        return array if name.startswith("observations") else array[:-1]

    kept = in_order(set(names) - set(images))
    return _without(episode_columns(printable(data), list(episodes), kept, read), images)


def _minari_episodes(data: Path) -> dict[int, Path]:
    return {int(p.parent.name): p for p in data.glob("*/part-0.*") if p.parent.name.isdigit()}


def _without(columns: Columns, images: list[str]) -> Columns:
    if images:
        columns = replace(columns, names=[name for name in columns.names if name not in images])
        columns.notes.append(Note("images", (listed(images),)))
    return columns


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """Sort paths so that run-2 comes before run-10."""
    return sorted(
        paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(30), str(path))
    )
