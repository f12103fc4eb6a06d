"""Finding the columns that no action affects, such as weather, prices, setpoints and clocks."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tdformer.world.learned.ridge import Moments
from tdformer.world.steps import Steps

_LEAST_RUN = 30  # steps in a typical run; shorter ones are no stretch of time to follow
_MOST_ROWS = 20_000
_MOST_COLUMNS = 20  # among more, the linear test would miss the effect on some, such as a contact
_MOSTLY = 0.98  # a clock may skip or be reset now and then
_LEAST_CYCLES = 3
_TOLERANCE = 1e-3  # of a column's range, for the rounding of a clock in a file
_MOST_CELLS = 96  # of a clock's range, in which other columns may each have their own level
_STATE_LAGS = 4
_ACTION_LAGS = 32
_BLOCKS = 10
_SURE = 2.5  # standard errors of a held-out gain
_LEAST_GAIN = 0.02  # of the squared error; any smooth column may show a clock's shape that well
_LARGE_GAIN = 0.1  # so large a gain needs no test
_ACTION, _CLOCK = -1, -2


def exogenous_columns(steps: Steps, observed: int, actions: Tensor) -> Tensor:
    """Flag the exogenous ones among the first columns of the state, which are the `observed` ones.

    Clocks are known by their exact rule. Any other column is exogenous if neither the actions nor
    the other columns improve the held-out forecast from its own past and the clocks (Granger,
    1969). One that another exogenous column drives is missed, and is then learned as any other.

    Args:
        actions: those of the steps, standardised.
    """
    found = torch.zeros(observed, dtype=torch.bool)
    runs = int((~steps.follows).sum())
    if steps.terminated.any() or len(steps) < _LEAST_RUN * runs:
        return found
    now, after = steps.states[:_MOST_ROWS, :observed], steps.next_states[:_MOST_ROWS, :observed]
    known = steps.steps_before[:_MOST_ROWS]
    changes = (now != after).any(dim=0)
    for column in changes.nonzero()[:, 0].tolist():
        found[column] = _wraps(now[:, column], after[:, column]) or _repeats(now[:, column], known)
    # A column that adds the same at every step has an exact rule, and needs no log.
    has_rule = (after - now).std(dim=0, correction=0) <= 1e-13 * after.abs().amax(dim=0)
    undecided = changes & ~found & ~has_rule
    if not 0 < undecided.sum() <= _MOST_COLUMNS:
        return found
    forecasts = _Forecasts(
        now=steps.states[:, :observed],
        after=steps.next_states[:, :observed],
        actions=actions,
        known=steps.steps_before,
        is_clock=found,
    )
    unaffected = undecided.clone()
    for column in undecided.nonzero()[:, 0].tolist():
        unaffected[column] = not forecasts.is_helped(column)
    # Where the actions show no effect at all, the log may just be too weak to show one.
    if (undecided & ~unaffected & ~copies_action(after, actions[:_MOST_ROWS])).any():
        found |= unaffected
    return found


def _wraps(now: Tensor, after: Tensor) -> bool:
    """Tell whether a column rises by the same at every step, but for falling back from its top."""
    moves = after - now
    tick, span = moves.median(), now.max() - now.min()
    ticks = (moves - tick).abs() <= (_TOLERANCE * span).clamp(max=tick / 4)
    falls = (now >= now.max() - 1.5 * tick) & (after <= now.min() + 1.5 * tick)
    return bool(tick > 0 and falls.any() and (ticks | falls).double().mean() >= _MOSTLY)


def _repeats(cells: Tensor, known: Tensor) -> bool:
    """Tell whether a column has a period, after which it repeats itself exactly."""
    longest = min(int(known.max()), len(cells) // _LEAST_CYCLES)
    centred = (cells - cells.mean()).numpy()
    power = np.abs(np.fft.rfft(centred, 2 * len(cells))) ** 2
    products = np.fft.irfft(power)[: longest + 1] / (len(cells) - np.arange(longest + 1))
    falling = np.flatnonzero(products < 0)  # a period lies beyond the first opposite phase
    if not len(falling):
        return False
    period = int(
        falling[0] + np.argmax(products[falling[0] :] > _MOSTLY * products[falling[0] :].max())
    )
    tolerance = _TOLERANCE * (cells.max() - cells.min())
    for lag in range(period, min(period + period // 10 + 2, longest + 1)):
        is_same = ((cells[lag:] - cells[:-lag]).abs() <= tolerance)[known[lag:] >= lag]
        # A rare flag is the same nearly always, so its events must recur too.
        differs_by_chance = 1 - float(((cells - cells.median()).abs() <= tolerance).double().mean())
        if 1 - float(is_same.double().mean()) <= (1 - _MOSTLY) * differs_by_chance:
            return True
    return False


def copies_action(after: Tensor, actions: Tensor) -> Tensor:
    """Flag the columns that only hold the last action."""
    both = torch.corrcoef(torch.cat([after, actions], dim=1).T).nan_to_num(0)
    return both[: after.shape[1], after.shape[1] :].abs().amax(dim=1) > 0.999


class _Forecasts:
    """These are linear forecasts of each column's move, from the pasts of some of the columns."""

    def __init__(
        self, now: Tensor, after: Tensor, actions: Tensor, known: Tensor, is_clock: Tensor
    ) -> None:
        spread = now.std(dim=0, correction=0)
        levels = ((now - now.mean(dim=0)) / spread).nan_to_num(0, 0, 0)
        moves = ((after - now) / (after - now).std(dim=0, correction=0)).nan_to_num(0, 0, 0)
        action_lags = min(_ACTION_LAGS, int(known.max()) // 4, 128 // actions.shape[1])
        rows = (known >= max(action_lags, _STATE_LAGS)).nonzero()[:, 0]
        rows = rows[:: len(rows) // _MOST_ROWS + 1]  # from all of the log, whose parts may differ

        of_columns = [levels[rows], *(moves[rows - lag] for lag in range(1, _STATE_LAGS + 1))]
        of_actions = [actions[rows - lag] for lag in range(action_lags + 1)]
        of_clocks = [_cells(now[rows, k]) for k in is_clock.nonzero()[:, 0].tolist()]
        design = torch.cat([*of_columns, *of_actions, *of_clocks], dim=1)
        # Each input's column of the state, or else what it is.
        self._source = torch.cat(
            [
                torch.arange(now.shape[1]).repeat(len(of_columns)),
                torch.full((len(of_actions) * actions.shape[1],), _ACTION),
                torch.full((sum(x.shape[1] for x in of_clocks),), _CLOCK),
            ]
        )
        blocks = torch.arange(len(rows)) * _BLOCKS // len(rows)
        self._moments = Moments.of(design, moves[rows], blocks, _BLOCKS, weights=None)

    def is_helped(self, column: int) -> bool:
        """Tell whether a column's forecast from its own past and the clocks gains from the rest."""
        every = self._moments
        moments = Moments(every.gram, every.cross[..., [column]], every.squares[:, [column]])
        is_own = (self._source == column) | (self._source == _CLOCK)
        own, others = is_own.nonzero()[:, 0], (~is_own).nonzero()[:, 0]
        narrow, wide = moments.among(own), moments.among(torch.cat([own, others]))
        penalties = narrow.best_penalties()
        alone = narrow.held_out_squares(narrow.without_each_fold(penalties))
        helped = wide.held_out_squares(wide.without_each_fold(wide.best_penalties(penalties)))
        gains = alone - helped
        # One block far from the others can cost the wider forecast all that it gains elsewhere.
        if (gains > _LARGE_GAIN * alone + 1e-6 * moments.squares).double().mean() > 0.5:
            return True
        is_sure = gains.mean() > _SURE * gains.std() / _BLOCKS**0.5
        least = _LEAST_GAIN if is_sure else _LARGE_GAIN
        return bool(gains.sum() > least * alone.sum() + 1e-6 * moments.squares.sum())


def _cells(clock: Tensor) -> Tensor:
    """Return indicators of a clock's values, or of equal parts of them if they are many."""
    values, place = clock.unique(return_inverse=True)
    cells = min(len(values), _MOST_CELLS)
    return one_hot(place * cells // len(values), cells).double()
