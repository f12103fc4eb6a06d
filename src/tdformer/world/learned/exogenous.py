"""Finding the columns that no action affects, such as weather, prices, setpoints and clocks."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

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
_STRETCH = 100  # rows, over which an action's effect is taken to keep its sign
_SURE = 2.5  # standard errors of a held-out gain
_LEAST_GAIN = 0.02  # of the squared error; any smooth column may show a clock's shape that well
_LARGE_GAIN = 0.1  # so large a gain needs no test
_ACTION, _CLOCK, _PRODUCT = -1, -2, -3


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
        unaffected[column] = not forecasts.is_affected(column)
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
        # An action's effect may depend on the state, as a torque's on the cosine of an angle does.
        moving = levels[rows][:, moves.any(dim=0)]
        products = (moving[:, :, None] * torch.cat(of_actions[:2], dim=1)[:, None]).flatten(1)
        design = torch.cat([*of_columns, *of_actions, *of_clocks, products], dim=1)
        # Each input's column of the state, or else what it is.
        self._source = torch.cat(
            [
                torch.arange(now.shape[1]).repeat(len(of_columns)),
                torch.full((len(of_actions) * actions.shape[1],), _ACTION),
                torch.full((sum(x.shape[1] for x in of_clocks),), _CLOCK),
                torch.full((products.shape[1],), _PRODUCT),
            ]
        )
        blocks = torch.arange(len(rows)) * _BLOCKS // len(rows)
        self._moments = Moments.of(design, moves[rows], blocks, _BLOCKS, weights=None)
        self._design, self._moves, self._actions = design, moves[rows], actions[rows]

    def is_affected(self, column: int) -> bool:
        is_product = self._source == _PRODUCT
        return (
            self._is_helped(column, by=~is_product)
            or self._is_helped(column, by=is_product)
            or self._is_pushed(column)
        )

    def _is_helped(self, column: int, by: Tensor) -> bool:
        """Tell whether its forecast from its own past and the clocks gains by those inputs."""
        moments, is_own = self._moments_of(column), self._is_own(column)
        own, others = is_own.nonzero()[:, 0], (by & ~is_own).nonzero()[:, 0]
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

    def _is_pushed(self, column: int) -> bool:
        """Tell whether the actions move a column one way at some times, and another way at others.

        No one forecast gains from that, as when a machine has reversed. But the errors then go with
        the actions alike in neighbouring stretches of time.
        """
        stretches = len(self._moves) // _STRETCH
        if stretches < _BLOCKS:
            return False
        own = self._is_own(column).nonzero()[:, 0]
        narrow = self._moments_of(column).among(own)
        weights = narrow.without_each_fold(narrow.best_penalties()).mean(dim=0)
        errors = self._moves[:, [column]] - self._design[:, own] @ weights[:-1]

        def by_stretch(columns: Tensor) -> Tensor:
            parts = columns[: stretches * _STRETCH].view(stretches, _STRETCH, -1)
            return normalize(parts - parts.mean(dim=1, keepdim=True), dim=1)

        correlations = (by_stretch(errors) * by_stretch(self._actions)).sum(dim=1)
        gains = (correlations[:-1] * correlations[1:]).sum(dim=1)
        return bool(gains.mean() > max(_SURE * gains.std() / len(gains) ** 0.5, _LEAST_GAIN))

    def _moments_of(self, column: int) -> Moments:
        every = self._moments
        return Moments(every.gram, every.cross[..., [column]], every.squares[:, [column]])

    def _is_own(self, column: int) -> Tensor:
        return (self._source == column) | (self._source == _CLOCK)


def _cells(clock: Tensor) -> Tensor:
    """Return indicators of a clock's values, or of equal parts of them if they are many."""
    values, place = clock.unique(return_inverse=True)
    cells = min(len(values), _MOST_CELLS)
    return one_hot(place * cells // len(values), cells).double()
