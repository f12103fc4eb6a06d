"""HDF5 files: flat as in D4RL and d3rlpy 1, or by episode as in Minari and d3rlpy 2."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from tdformer._messages import InputError, listed, quoted
from tdformer.logs.columns import Columns
from tdformer.logs.formats.episodic import episode_columns
from tdformer.logs.limits import Budget, check_nesting

# Each gives the episode's number, and the parts of the array's name.
_MINARI = re.compile(r"episode_(?P<id>\d+)/(?P<name>(?!infos).+)(?P<part>)")
_D3RLPY = re.compile(
    r"(?P<name>observations|actions|rewards|terminated)_(?P<id>\d+)(?P<part>_\d+|)"
)


@contextmanager
def hdf5_columns(path: Path) -> Iterator[Columns]:
    budget = Budget(path)
    with h5py.File(path, "r") as file:
        shapes = _shapes(file, budget.place)

        def read(name: str) -> NDArray[Any]:
            dataset = file[name]
            cells = max(
                math.prod(max(size, 1) for size in shapes[name]), math.prod(dataset.chunks or ())
            )
            budget.spend(cells * max(dataset.dtype.itemsize, 8))
            return np.asarray(dataset[()])

        pattern = _D3RLPY if "num_episodes" in shapes else _MINARI
        found = [match for match in map(pattern.fullmatch, shapes) if match]
        if not found:
            yield Columns(budget.place, [name for name, shape in shapes.items() if shape], read)
            return
        homes = {(int(m["id"]), m["name"] + m["part"]): m.string for m in found}

        def read_episode(episode: int, name: str) -> NDArray[Any]:
            if (episode, name) not in homes:
                raise InputError(
                    f"In {budget.place}, episode {episode} has no {quoted(name)}. Write it again."
                )
            return read(homes[episode, name])

        examples = {name: home for (_, name), home in homes.items()}
        images = [name for name, home in examples.items() if _is_image(file[home])]
        names = sorted(set(examples) - set(images))
        columns = episode_columns(budget.place, sorted({i for i, _ in homes}), names, read_episode)
        if images:
            columns.assumptions.append(f"Left out, as images: {listed(images)}.")
        yield columns


def _shapes(file: h5py.File, place: str) -> dict[str, tuple[int, ...]]:
    """Of the arrays that the file itself holds. Links to other files are not followed."""
    shapes = {}

    def visit(name: str, item: object) -> None:
        check_nesting(place, name.count("/"))
        if isinstance(item, h5py.Dataset) and not (item.external or item.is_virtual):
            shapes[name] = item.shape or ()

    file.visititems(visit)
    return shapes


def _is_image(dataset: h5py.Dataset) -> bool:
    """Raw frames, or the bytes of JPEG files."""
    raw = dataset.dtype == np.uint8 and math.prod(dataset.shape[1:]) > 512
    return raw or h5py.check_vlen_dtype(dataset.dtype) == np.uint8
