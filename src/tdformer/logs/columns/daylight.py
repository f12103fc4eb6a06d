"""Local times without a zone, which jump by an hour twice a year."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_HOUR, _DAY = 3600, 86_400
_MONTHS = (3, 4, 9, 10, 11)
_LAST_HOUR = 4  # clocks are changed between midnight and then
_FRIDAY = 4


def without_shifts(moments: NDArray[Any], per_second: float) -> NDArray[Any]:
    """Return dates that run on evenly where the clocks were put forward or back.

    That is where a step is an hour longer or shorter than the one before, across a full hour of
    a weekend's night in spring or autumn. `per_second` is the number of the dates' units in one.
    """
    strides = np.diff(moments) / per_second
    before, excess = strides[:-1], np.diff(strides)
    is_an_hour = np.abs(np.abs(excess) - _HOUR) <= np.minimum(before / 4, 60)
    places = np.flatnonzero(is_an_hour & (before > 0) & (before <= _HOUR))
    if not places.size:
        return moments

    stride = before[places]
    earlier = moments[places + 1] / per_second
    change = np.ceil((earlier + 1) / _HOUR) * _HOUR  # the next full hour
    months = change.astype("M8[s]").astype("M8[M]").astype(int) % 12 + 1
    weekdays = (change // _DAY + 3) % 7
    is_shift = (
        (change - earlier <= 1.25 * stride)
        & (change % _DAY <= _LAST_HOUR * _HOUR)
        & np.isin(months, _MONTHS)
        & (weekdays >= _FRIDAY)
    )
    shifts = np.zeros(len(moments), np.int64)
    shifts[places[is_shift] + 2] = np.sign(excess[places[is_shift]])
    return np.asarray(moments - shifts.cumsum() * int(_HOUR * per_second))
