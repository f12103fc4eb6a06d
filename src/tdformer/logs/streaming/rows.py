"""Ranges of rows from a log's files, read going forward."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns.roles import spelling_of
from tdformer.logs.columns.table import Block, Columns
from tdformer.logs.formats.folders import check_alike, concatenated
from tdformer.logs.formats.sources import open_blocks
from tdformer.logs.limits import Sizes
from tdformer.logs.notes import Note
from tdformer.logs.options import ReadOptions
from tdformer.support.messages import InputError, printable


class Header(NamedTuple):
    """A header is what every file of a log must share with the first, which `place` names."""

    place: str
    names: Sequence[str]
    offered: str | None


@dataclass(frozen=True)
class File:
    """A file is known as it was first seen, since it is read again, perhaps elsewhere."""

    path: Path
    stamp: tuple[int, int]

    @classmethod
    def at(cls, path: Path) -> "File":
        status = path.stat()
        return cls(path.absolute(), (status.st_size, int(status.st_mtime)))

    def check(self) -> None:
        if not self.path.exists():
            raise InputError(
                f"{printable(self.path)} is gone, or a worker cannot see it. Keep the log where "
                "every machine finds it under the same path."
            )
        if File.at(self.path) != self:
            raise InputError(
                f"{printable(self.path)} changed while it was being read. Evaluate a copy, or "
                "wait until it is complete."
            )


class FileRows:
    """`FileRows` read one file, and hold only the blocks from the start of the latest range on."""

    def __init__(
        self, file: File, options: ReadOptions, sizes: Sizes, example: Header | None = None
    ) -> None:
        """The columns are spelled as in the `example`."""
        file.check()
        self._example = example
        self._stack = ExitStack()
        self._blocks = open_blocks(
            file.path, self._stack, spelling_of(options), options.sheet, sizes
        )
        self._held: list[tuple[int, Block]] = []
        self._reached = 0
        self.notes: list[Note] = []

    def read(self, start: int, stop: int) -> Block | None:
        """Read a range of rows. There are fewer at the end of the file, and None beyond it."""
        self._held = [(first, block) for first, block in self._held if first + block.rows > start]
        while self._reached < stop and (block := next(self._blocks, None)):
            if block.rows and self._reached + block.rows > start:
                self._held.append((self._reached, block))
            self._reached += block.rows
            self.notes += block.columns.notes
        ranges = [
            (block.columns, range(max(start - first, 0), min(stop - first, block.rows)))
            for first, block in self._held
            if first < stop
        ]
        if not ranges:
            return None
        block = stitched(ranges)
        if self._example:
            place, names, offered = self._example
            check_alike(Columns(place, names, block.columns.fetch, offered=offered), block.columns)
            block = Block(block.rows, replace(block.columns, names=names))
        return block

    def close(self) -> None:
        self._stack.close()


def stitched(ranges: Sequence[tuple[Columns, range]], place: str | None = None) -> Block:
    """Join those rows, one range after another. With a `place`, each range is of another file."""
    first, edges = ranges[0][0], np.cumsum([0, *(len(rows) for _, rows in ranges)])
    # If `fetch` held the columns themselves, their arrays would wait for the garbage collector.
    kinds = Columns(place or first.place, first.names, first.fetch, aliases=first.aliases)

    def fetch(name: str) -> NDArray[Any]:
        parts = [part.array(part.find(name, "It has"))[x.start : x.stop] for part, x in ranges]
        kinds.take_kind(name, first)
        return concatenated(parts)

    def locate(row: int) -> str:
        i = int(np.searchsorted(edges, row, side="right")) - 1
        part, rows = ranges[i]
        return part.row(rows[row - edges[i]]) + (f" of {part.place}" if place else "")

    columns = replace(kinds, fetch=fetch, locate=locate, offered=first.offered)
    if len({part.spelling for part, _ in ranges}) == 1:
        columns.spelling = first.spelling
    return Block(int(edges[-1]), columns)
