"""How much is read at a time, and limits, far above real use, on what a file may ask for."""

from dataclasses import dataclass
from pathlib import Path

from tdformer.support.messages import InputError, printable

MOST_COLUMNS = 20_000
DEEPEST_NESTING = 32
LONGEST_LINE = 2**24
_ALLOWANCE, _EXPANSION = 2**28, 100


@dataclass(frozen=True)
class Sizes:
    """Sizes say how much of a log is in memory at a time. They change no sum."""

    small_rows: int = 50_000  # a log of up to this many is one piece
    small_bytes: int = 2**22  # files this small are read whole, without a look at their episodes
    cells: int = 2**22  # in a piece, and in a block of a file
    piece_rows: tuple[int, int] = (2**13, 2**16)  # the least and the most
    block_rows: int = 2**15
    text_bytes: int = 2**23  # in a block of a text file

    def rows_in_piece(self, cells_per_row: int) -> int:
        return min(max(self.cells // cells_per_row, self.piece_rows[0]), self.piece_rows[1])

    def rows_in_block(self, cells_per_row: int) -> int:
        return max(1, min(self.cells // max(cells_per_row, 1), self.block_rows))


SIZES = Sizes()


class Budget:
    """A budget allows a file's contents 256 MB, and 100 times its size on disk."""

    def __init__(self, path: Path) -> None:
        self.place, self._size = printable(path), path.stat().st_size
        self._left = _ALLOWANCE + _EXPANSION * self._size

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise InputError(
                f"{self.place} has {self._size:,} bytes but declares far more data than that can "
                "hold, so it is probably damaged. If it is sound, save it without compression."
            )


def check_columns(place: str, count: int) -> None:
    if count > MOST_COLUMNS:
        raise InputError(
            f"{place} has over {MOST_COLUMNS:,} columns, which is the limit. Give one row per "
            "step, and leave out columns that are not needed."
        )


def check_nesting(place: str, depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise InputError(
            f"{place} nests fields more than {DEEPEST_NESTING} deep, which is the limit. Flatten "
            "it."
        )
