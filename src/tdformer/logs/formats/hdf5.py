"""HDF5 files: flat as in D4RL and d3rlpy 1, or by episode as in Minari, d3rlpy 2 and robomimic."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns.conversion import is_image
from tdformer.logs.columns.table import Block, Columns
from tdformer.logs.formats import tianshou
from tdformer.logs.formats.episodic import episode_columns, in_order
from tdformer.logs.limits import Budget, Sizes, check_nesting
from tdformer.logs.notes import Note
from tdformer.support.messages import InputError, listed, quoted

_MOST_BYTES = 4096  # in a row of a state
_JPEG = b"\xff\xd8\xff\xe0\x00\x10JFIF"
# Each gives the episode's number, and the parts of the array's name.
_MINARI = re.compile(r"episode_(?P<id>\d+)/(?P<name>(?!infos).+)(?P<part>)")
_ROBOMIMIC = re.compile(r"data/demo_(?P<id>\d+)/(?P<name>.+)(?P<part>)")
_D3RLPY = re.compile(
    r"(?P<name>observations|actions|rewards|terminated)_(?P<id>\d+)(?P<part>_\d+|)"
)


@contextmanager
def hdf5_columns(path: Path) -> Iterator[Columns]:
    with h5py.File(path, "r") as file:
        arrays = _Arrays(file, Budget(path))
        if arrays.is_tianshou:
            yield arrays.of_rings()
        elif arrays.homes:
            yield arrays.of_episodes(arrays.episodes)
        else:
            yield Columns(arrays.place, arrays.flat_names, arrays.read)


def hdf5_blocks(path: Path, stack: ExitStack, sizes: Sizes) -> Iterator[Block]:
    arrays = _Arrays(stack.enter_context(h5py.File(path, "r")), Budget(path))
    if arrays.is_tianshou:
        columns = arrays.of_rings()
        return iter([Block(len(columns.array("episode")), columns)])
    return arrays.blocks_of_episodes(sizes) if arrays.homes else arrays.flat_blocks(sizes)


class _Arrays:
    def __init__(self, file: h5py.File, budget: Budget) -> None:
        self._file, self._budget, self.place = file, budget, budget.place
        self._shapes, self._allowed = _shapes(file, self.place), set[str]()
        self.flat_names = [name for name, shape in self._shapes.items() if shape]
        self.is_tianshou = {"_meta/rew", "_meta/done", "last_index"} <= self._shapes.keys()
        pattern = _D3RLPY if "num_episodes" in self._shapes else _MINARI
        pattern = _ROBOMIMIC if any(map(_ROBOMIMIC.fullmatch, self._shapes)) else pattern
        self._id_name = "demo" if pattern is _ROBOMIMIC else "episode"
        found = [match for match in map(pattern.fullmatch, self._shapes) if match]
        self.homes = {(int(m["id"]), m["name"] + m["part"]): m.string for m in found}
        self.episodes = sorted({i for i, _ in self.homes})
        self._examples = {name: home for (_, name), home in self.homes.items()}
        self._images = [name for name, home in self._examples.items() if _is_image(file[home])]
        if all(x in self._images for x in self._examples if x.startswith("obs")):
            # A grid of amounts is the state if nothing else is.
            self._images = [x for x in self._images if file[self._examples[x]].dtype.kind != "f"]
        self._names = in_order(set(self._examples) - set(self._images))

    def read(self, name: str, rows: slice | tuple[()] = ()) -> NDArray[Any]:
        dataset = self._file[name]
        if name not in self._allowed:
            cells = math.prod(max(size, 1) for size in self._shapes[name])
            cells = max(cells, math.prod(dataset.chunks or ()))
            self._budget.spend(cells * max(dataset.dtype.itemsize, 8))
            self._allowed.add(name)
        return np.asarray(dataset[rows])

    def of_episodes(self, episodes: list[int]) -> Columns:
        def read(episode: int, name: str) -> NDArray[Any]:
            if (episode, name) not in self.homes:
                raise InputError(
                    f"In {self.place}, episode {episode} has no {quoted(name)}. Write it again."
                )
            return self.read(self.homes[episode, name])

        columns = episode_columns(self.place, episodes, self._names, read, self._id_name)
        if self._images:
            columns.notes.append(Note("images", (listed(self._images),)))
        return columns

    def of_rings(self) -> Columns:
        file, names = self._file, tianshou.COUNTERS
        counters: dict[str, Any] = {x: self.read(x) for x in names if x in self._shapes}
        for name, cells in counters.items():
            if file[name].attrs.get("__data_type__") == "int64":
                counters[name] = tianshou.saved_counter(cells.tobytes())
        counters |= {x: file.attrs[x] for x in names if x in file.attrs}
        own = [x for x in self.flat_names if x.startswith("_meta/")]
        plain = [x for x in own if file[x].attrs.get("__data_type__") in ("ndarray", "Tensor")]
        keys = in_order(x.removeprefix("_meta/") for x in plain)
        return tianshou.ring_columns(self.place, counters, keys, lambda x: self.read(f"_meta/{x}"))

    def blocks_of_episodes(self, sizes: Sizes) -> Iterator[Block]:
        size = self._block_rows(sizes, [self._examples[name] for name in self._names])
        lengths = np.array(
            [
                (*self._shapes.get(self.homes.get((i, "rewards"), ""), ()), 1)[0]
                for i in self.episodes
            ]
        )
        cuts = np.flatnonzero(np.diff((lengths.cumsum() - lengths) // size)) + 1
        for episodes, rows in zip(
            np.split(np.array(self.episodes), cuts), np.split(lengths, cuts), strict=True
        ):
            yield Block(int(rows.sum()), self.of_episodes(episodes.tolist()))

    def flat_blocks(self, sizes: Sizes) -> Iterator[Block]:
        """Yield blocks of the file's flat arrays.

        Arrays of another length than most, such as a policy's weights, cannot be columns.
        """
        lengths = Counter(self._shapes[name][0] for name in self.flat_names)
        rows = (*self._shapes.get("rewards", ()), *dict(lengths.most_common(1)), 0)[0]

        def fetch(part: slice, name: str) -> NDArray[Any]:
            if self._shapes[name][0] != rows:
                raise InputError(
                    f"In {self.place}, {quoted(name)} has {self._shapes[name][0]} rows but others "
                    f"have {rows}. Give every array the same length, with one row per step."
                )
            return self.read(name, part)

        if len(batch := self._shapes.get("next/reward", ())[:-1]) > 1:  # TorchRL's environments
            yield Block(math.prod(batch), Columns(self.place, self.flat_names, self.read))
            return
        size = self._block_rows(sizes, [x for x in self.flat_names if not _is_image(self._file[x])])
        for start in range(0, rows, size):
            part = slice(start, min(start + size, rows))
            columns = Columns(self.place, self.flat_names, partial(fetch, part), rows_before=start)
            yield Block(part.stop - start, columns)

    def _block_rows(self, sizes: Sizes, names: list[str]) -> int:
        return sizes.rows_in_block(sum(math.prod(self._shapes[name][1:]) for name in names))


def _shapes(file: h5py.File, place: str) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the arrays that the file itself holds.

    Links to other files are not followed.
    """
    shapes = {}

    def visit(name: str, item: object) -> None:
        check_nesting(place, name.count("/"))
        if isinstance(item, h5py.Dataset) and not (item.external or item.is_virtual):
            shapes[name] = item.shape or ()

    file.visititems(visit)
    return shapes


def _is_image(dataset: h5py.Dataset) -> bool:
    """Tell whether a dataset holds raw frames, or the bytes of JPEG files."""
    if dataset.dtype.kind not in "biuf":
        return bool(h5py.check_vlen_dtype(dataset.dtype) == np.uint8)
    frame = (dataset.shape or ())[1:]
    if math.prod(frame) > _MOST_BYTES:
        return dataset.dtype == np.uint8 or len(frame) > 1
    if len(frame) == 1 and dataset.dtype == np.uint8:  # files that are equally long
        return bool(dataset[:1].tobytes().startswith(_JPEG))
    return len(frame) > 1 and is_image(frame, dataset[:1])
