"""Stretches in which a logger hung and wrote its last row again, while the process ran on.

A row may also repeat because the process does. So a stretch counts as a hang only if a measured
column was on the move right up to it and moves on right after it, by steps so far above the
column's resolution that as many repeats cannot be chance.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.columns.table import Columns
from tdformer.support.hashing import Hashes, hash_rows, scramble

NEARBY = 3  # steps on either side of a stretch, which show how fast a column moves
_LEAST_VALUES = 30  # a column with fewer has levels, and is no measurement
_MOST_SENSORS, _TICKING_ROWS = 16, 1024
_RESTING_SHARE = 0.05  # of the stretches; fewer may share a reading by chance
_FLOAT32 = 1e-7
_FALSE_ALARMS = 1e-3  # in a log


@dataclass(frozen=True)
class Sensors:
    """Sensors are the measured state columns, each with the least step that it can show."""

    resolutions: dict[str, float]
    repeated: tuple[str, ...]  # all the columns that a hung logger would repeat

    @classmethod
    def of(cls, columns: Columns, state: list[str], others: list[str], rows: Integers) -> "Sensors":
        resolutions = {}
        state = [name for name in state if not _ticks(columns, name, rows)]
        for name in state[:_MOST_SENSORS]:
            if columns.array(name).dtype.kind in "biu" or columns.is_text(name):
                continue
            values = np.unique(_readings(columns, name)[rows])
            if len(values := values[np.isfinite(values)]) >= _LEAST_VALUES:
                resolutions[name] = max(np.diff(values).min(), _FLOAT32 * values.std())
        return cls(resolutions, (*resolutions, *state, *others))

    def repeats(self, columns: Columns, order: Integers, goes_on: Flags) -> Flags:
        """Flag the rows, in that `order`, that the next row of their run repeats."""
        same = goes_on & bool(self.resolutions)
        for name in self.repeated:
            if not same.any():
                break
            cells = columns.array(name)[order].reshape(len(order), -1)
            same[:-1] &= (cells[1:] == cells[:-1]).all(axis=1)
        return same

    def chances(self, columns: Columns, order: Integers, goes_on: Flags, steps: Integers) -> Floats:
        """Return each sensor's chance of showing no change, if it moves as in the steps nearby.

        Args:
            steps: (stretches, NEARBY), each from that row to the next, and the nearest first.

        Returns:
            (stretches, sensors), NaN where the run has no such step.
        """
        within = steps.clip(0, len(order) - 1)
        is_known = np.logical_and.accumulate((steps == within) & goes_on[within], axis=1)
        chances = []
        for name, resolution in self.resolutions.items():
            readings = _readings(columns, name)[order]
            moves = np.nan_to_num(np.abs(np.diff(readings, append=0)))[within]
            # A step that the run lacks counts as the nearest one.
            typical = np.median(np.where(is_known, moves, moves[:, :1]), axis=1)
            speed = np.minimum(moves[:, 0], typical)
            chances.append(resolution / np.maximum(speed, resolution))
        return np.where(is_known[:, :1], np.column_stack(chances), np.nan)

    def hashes(self, columns: Columns, rows: Integers) -> Hashes:
        cells = (hash_rows(columns.array(name)[rows]) for name in self.repeated)
        return reduce(lambda so_far, more: scramble(so_far) + more, cells)


@dataclass(frozen=True)
class Stretch:
    """The rows from `first` to `last` are the same.

    Attributes:
        before, after: each sensor's chance of a repeat, by its steps there. NaN at a run's edge.
        reading: a hash of the row.
    """

    first: int
    last: int
    before: Floats
    after: Floats
    reading: int
    place: str

    @property
    def is_resumed(self) -> bool:
        return not np.isnan(self.after[0])


def hangs_among(stretches: list[Stretch], single_repeats: int, rows: int) -> list[Stretch]:
    """Pick the hangs from a log's stretches of two or more repeats.

    `single_repeats` counts those of one, which show how often the process itself stands still.
    """
    readings, counts = np.unique([x.reading for x in stretches], return_counts=True)
    # A process rests at the same values again and again, as at a limit. A logger hangs anywhere.
    resting_places = set(readings[counts > max(1, _RESTING_SHARE * len(stretches))].tolist())
    own_chance = _chance_of_standing(stretches, single_repeats, rows)

    def is_beyond_chance(stretch: Stretch) -> bool:
        by_sensors = np.nan_to_num(np.fmax(stretch.before, stretch.after), nan=1).prod()
        chance = max(float(by_sensors), own_chance)
        return rows * chance ** (stretch.last - stretch.first) < _FALSE_ALARMS

    found = [x for x in stretches if x.reading not in resting_places and is_beyond_chance(x)]
    # At a run's edge, a process may be waiting to start or have stopped for good.
    is_shown = any(x.is_resumed and not np.isnan(x.before[0]) for x in found)
    return found if is_shown else []


def _chance_of_standing(stretches: list[Stretch], single_repeats: int, rows: int) -> float:
    """Return the chance that the process itself repeats a row.

    If it does so with chance p at every step, a share 1 - p of all stretches have one repeat. With
    far fewer of those, the longer ones are not the process's own, and are not counted.
    """
    moves = rows - single_repeats - sum(x.last - x.first for x in stretches)
    stops = single_repeats + len(stretches)
    expected_singles = stops * (1 - stops / moves)
    return (stops if 2 * single_repeats >= expected_singles else single_repeats) / moves


def _ticks(columns: Columns, name: str, rows: Integers) -> bool:
    """Tell whether a column counts time, as the hour of the day does, even while a logger hangs."""
    if columns.array(name).ndim > 1 or columns.is_text(name):
        return False
    steps = np.diff(_readings(columns, name)[rows[:_TICKING_ROWS]])
    if not len(steps) or not (stride := np.median(steps)) > 0:
        return False
    return bool(np.mean(np.abs(steps / stride - 1) < 0.01) > 0.8)


def _readings(columns: Columns, name: str) -> Floats:
    """Return a column's numbers, or those of a vector's first entry."""
    numbers = columns.numbers(name, needed=False)
    return numbers if numbers.ndim == 1 else numbers[:, 0]
