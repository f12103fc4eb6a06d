"""Gaps in a clock that otherwise ticks evenly."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.columns.spelling import DATE_ORDERS
from tdformer.logs.columns.table import Columns
from tdformer.logs.episodes.clocks import is_time_of_day
from tdformer.support.messages import InputError

LONG_GAP = 10  # strides; no clock's own unevenness explains this many
_LEAST_STEPS = 8
_MOST_JITTER = 0.5  # of the stride; beyond it, the steps are really uneven
_SHORTEST_GAP = 1.75  # strides, so that one missing row is a gap
_MOST_GAPS = 0.1  # of the steps; more are part of the rhythm, as weekends are among working days
_DAY = 86_400
_PERIODS = (24, 1440, _DAY)  # at which a number that tells the time of day starts again


@dataclass(frozen=True)
class Rhythm:
    """A rhythm says how a clock ticks.

    Attributes:
        stride: the usual time from one row to the next.
        longest: the most strides that a step can take and be no gap.
        may_restart: the clock does not order the rows, so a new recording may set it back.
    """

    column: str
    stride: float
    longest: float
    may_restart: bool

    @classmethod
    def of(cls, column: str, steps: Floats, may_restart: bool) -> "Rhythm | None":
        """Return the rhythm of those times between rows, or None if they have none."""
        steps = steps[np.isfinite(steps)]
        if len(steps) < _LEAST_STEPS or (stride := float(np.median(steps))) <= 0:
            return None
        jitter = float(np.quantile(np.abs(steps / stride - 1), 0.75))
        if jitter > _MOST_JITTER:
            return None
        # On a logarithmic scale, six such deviations are about seven standard ones.
        longest = max(_SHORTEST_GAP, (1 + jitter) ** 6)
        if np.mean(steps > longest * stride) > _MOST_GAPS:
            longest = max(longest, LONG_GAP)
        return cls(column, stride, longest, may_restart)

    def gaps(self, steps: Floats) -> tuple[Integers, Floats]:
        """Return which of those times between rows are gaps, and their lengths in strides."""
        strides = steps / self.stride
        for period in _PERIODS:
            around = strides + period / self.stride
            strides = np.where((strides < -1) & (np.abs(around - 1) < 0.5), around, strides)
        # A stamp that is only late, or early, is made up for by the step beside it.
        padded = np.pad(np.nan_to_num(strides, nan=1), 1, constant_values=1)
        beside = np.stack([padded[:-2], padded[2:]]) - 1
        is_gap = strides + beside.min(axis=0).clip(max=0) > self.longest
        is_restart = self.may_restart & (strides + beside.max(axis=0).clip(min=0) < -self.longest)
        places = np.flatnonzero(is_gap | is_restart)
        return places, np.where(is_restart, np.inf, strides)[places]


def times_between(columns: Columns, name: str, order: Integers, goes_on: Flags) -> Floats:
    """Return the time from each row, in that `order`, to the next of its run, or else NaN."""
    steps = np.append(np.diff(_moments(columns, name, len(order))[order]), np.nan)
    if is_time_of_day(columns, name):
        steps %= _DAY
    return np.where(goes_on, steps, np.nan)


def _moments(columns: Columns, name: str, rows: int) -> Floats:
    """Read a clock as far as it can be, since nothing else may need it.

    If the day or the month may come first, the reading with the fewest leaps is taken.
    """
    with suppress(InputError):
        return columns.moments(name, needed=False)
    readings = []
    for order in DATE_ORDERS:
        with suppress(InputError):
            settled = replace(columns, spelling=replace(columns.spelling, date_order=order))
            readings.append(settled.moments(name, needed=False))
    return min(readings, key=lambda x: np.nansum(np.abs(np.diff(x))), default=np.full(rows, np.nan))
