"""TorchRL's layout, from any source, and the folders that its `memmap` and `dumps` write."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns.conversion import as_array
from tdformer.logs.columns.libraries import TORCHRL_OUTCOMES
from tdformer.logs.columns.table import Columns, canonical
from tdformer.logs.limits import check_nesting
from tdformer.logs.notes import Note
from tdformer.support.messages import printable, quoted


def from_next(columns: Columns) -> Columns:
    """Read TorchRL's layout.

    The outcomes under `next` answer to their plain names too. Environments come one by one.
    """
    own = {canonical(name): name for name in columns.names}
    homes = {own.get(x, x): own[f"next_{x}"] for x in TORCHRL_OUTCOMES if f"next_{x}" in own}
    has_root_flags = any(x in own and f"next_{x}" in own for x in TORCHRL_OUTCOMES[1:])
    if "next_reward" not in own or not (has_root_flags or "/" in own["next_reward"]):
        return columns
    homes |= {"episode": own["collector_traj_ids"]} if "collector_traj_ids" in own else {}
    hidden = {*homes.values(), *(own.get(x) for x in TORCHRL_OUTCOMES)}
    names = [*(name for name in columns.names if name not in hidden), *homes]

    def fetch(name: str) -> Any:
        return columns.fetch(homes.get(name, name))

    renamed = replace(columns, names=names, fetch=fetch, aliases={x: k for k, x in homes.items()})
    batch = getattr(columns.fetch(own["next_reward"]), "shape", ())[:-1]
    outcomes = (own.get(side + x) for x in TORCHRL_OUTCOMES for side in ("", "next_"))
    for name in filter(None, outcomes) if batch[1:] else ():
        if np.shape(columns.fetch(name))[: len(batch)] != batch:
            columns.refuse(
                f"{quoted(own['next_reward'])} has the shape {(*batch, 1)}, which {quoted(name)} "
                "does not share, as when each of several agents has a reward",
                "Give one reward for each step: one agent's, or the sum",
            )
    return _unbatched(renamed, tuple(batch), own.get("collector_mask")) if batch[1:] else renamed


def _unbatched(columns: Columns, batch: tuple[int, ...], mask: str | None) -> Columns:
    size = math.prod(batch)

    @cache
    def flat(name: str) -> NDArray[Any]:
        cells = as_array(columns.fetch(name))
        return cells.reshape(size, *(cells.shape[len(batch) :] or [1]))

    flags = [flat(x)[:, 0] != 0 for x in columns.names if canonical(x) in TORCHRL_OUTCOMES[1:]]
    flagged = np.any([np.zeros(size, bool), *flags], axis=0)
    # An end right after another may be padding, which an id of its own would make an episode.
    last = (flagged & ~np.roll(flagged, -1)) | (np.arange(size) % batch[-1] == batch[-1] - 1)
    valid = flat(mask)[:, 0] != 0 if mask else np.ones(size, bool)  # the rest is padding

    def fetch(name: str) -> NDArray[Any]:
        return np.asarray((flat(name) if name in columns.names else np.cumsum(last) - last)[valid])

    names = dict.fromkeys([*(name for name in columns.names if name != mask), "episode"])
    return replace(columns, names=list(names), fetch=fetch)


def memmap_folder(folder: Path) -> Path | None:
    """Return the folder of the arrays, if it is a saved TensorDict or replay buffer."""
    return next((x for x in (folder, folder / "storage") if (x / "next/meta.json").is_file()), None)


def memmap_columns(folder: Path) -> Columns:
    """Read a saved TensorDict. Only the arrays and their JSON descriptions are opened."""
    readers, filled = dict(_arrays(folder, "")), folder / "storage_metadata.json"
    if not filled.is_file():
        return Columns(printable(folder), list(readers), lambda name: np.array(readers[name]()))
    # A buffer's storage has time first and then any environments, and its length counts all cells.
    _, *environments = json.loads((folder / "meta.json").read_bytes())["shape"]
    steps = json.loads(filled.read_bytes())["len"] // math.prod(environments)
    writer = folder.parent / "writer/metadata.json"
    cursor = json.loads(writer.read_bytes()).get("cursor", 0) if writer.is_file() else 0

    def read(name: str) -> NDArray[Any]:
        return np.moveaxis(np.asarray(readers[name]())[:steps], 0, len(environments))

    return from_oldest(printable(folder), list(readers), read, len(environments), steps, cursor)


def from_oldest(
    place: str, names: list[str], read: Callable[[str], Any], axis: int, steps: int, cursor: int
) -> Columns:
    """Read a buffer whose time runs along that `axis`. Once full, it is oldest at the `cursor`."""
    columns = Columns(place, names, lambda name: np.roll(as_array(read(name)), -cursor, axis))
    columns.notes += [Note("wrapped_buffer")] * (0 < cursor < steps)
    return columns


def _arrays(folder: Path, prefix: str) -> Iterator[tuple[str, Any]]:
    check_nesting(printable(folder), prefix.count("/"))
    described = json.loads((folder / "meta.json").read_bytes())
    for path in sorted(folder.iterdir()):
        if (path / "meta.json").is_file():
            yield from _arrays(path, f"{prefix}{path.name}/")
        elif path.suffix == ".memmap" and (about := described.get(path.stem)):
            kind, shape = about["dtype"].removeprefix("torch."), tuple(about["shape"])
            yield prefix + path.stem, partial(_mapped, path, kind, shape)


def _mapped(path: Path, kind: str, shape: tuple[int, ...]) -> NDArray[Any]:
    if np.dtype(kind).kind not in "biuf":
        raise TypeError(f"its type is {kind}")
    return np.memmap(path, kind, "r", shape=shape)
