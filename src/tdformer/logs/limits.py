"""Limits on what a file may ask for. They are far above real use, and checked before reading."""

from pathlib import Path

from tdformer._messages import InputError, printable

MOST_COLUMNS = 20_000
DEEPEST_NESTING = 32
LONGEST_LINE = 2**24
_ALLOWANCE, _EXPANSION = 2**28, 100
_BLOCK_CELLS, _BLOCK_ROWS = 2**22, 2**16


class Budget:
    """The bytes that a file's contents may take: 256 MB, and 100 times its size on disk."""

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


def block_rows(cells_per_row: int) -> int:
    """How many rows to hold at a time, of a file that is not read whole."""
    return max(1, min(_BLOCK_CELLS // max(cells_per_row, 1), _BLOCK_ROWS))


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
