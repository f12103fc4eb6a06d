"""Steps that look like a reset: the state goes where the log's other steps would not take it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import bdtrc

from tdformer.logs.columns import Flags, Floats
from tdformer.support.hashing import distinct_hashes, hash_rows, scramble

_MOST_COLUMNS, _LEAST_STEPS = 48, 30
_RECURRING = 0.2  # distinct states for each row, below which they are taken as names
_RARE = 0.05  # of the usual steps count as leaps
_MOSTLY, _SELDOM = 0.6, 0.25
_SHORTEST_PERIOD, _SUSPECTS = 10, 12


@dataclass(frozen=True, eq=False)
class Leaps:
    """`Leaps` are the steps that look like resets, beside those that are `usual`."""

    before: Floats
    after: Floats
    usual: Flags

    def mostly_at(self, rows: Flags) -> bool:
        """Tell whether most of those rows leap, and more often than chance explains."""
        count, leaps = int(rows.sum()), int(self.flags[rows].sum())
        chance = max(float(self.flags[self.usual].mean()) if self.usual.any() else 1, 0.01)
        return leaps >= _MOSTLY * count > 0 and bool(bdtrc(leaps - 1, count, chance) < 1e-3)

    def seldom_at(self, rows: Flags) -> bool:
        return bool(rows.any() and self.flags[rows].mean() <= _SELDOM)

    def period(self, steps: Floats) -> int | None:
        """Return the shortest period of those `steps` at which the whole state leaps.

        A row whose step is NaN does not count.
        """
        if self._errors is None:
            return None
        suspects = np.sort(np.argsort(-self._sizes * self.usual)[:_SUSPECTS])
        candidates = {*steps[suspects].tolist(), *np.diff(suspects).tolist()}
        errors = self._errors
        ranks = _ranks(errors)
        for period in sorted(int(x) for x in candidates if x >= _SHORTEST_PERIOD):
            rows = steps % period == 0
            rows[-1] = False
            count, chance = int(rows.sum()), max(2 / period, 0.02)
            hits = int((ranks[rows] > 1 - chance).sum())
            if hits < max(0.8 * count, 3) or bdtrc(hits - 1, count, chance) > 1e-5:
                continue
            # A clock in the state leaps too, but alone, and always from the same value.
            varies = np.ptp(self._moving[0][rows], axis=0) > 0
            far = np.median(np.abs(self._errors[rows]), axis=0) > 2
            if 2 * (far & varies).sum() >= len(far):
                return period
            # Its leaps must not pass for those of a longer period.
            errors = errors * (varies | ~far)
            ranks = _ranks(errors)
        return None

    @cached_property
    def flags(self) -> Flags:
        if self._errors is not None:
            return np.asarray(self._sizes > np.quantile(self._sizes[self.usual], 1 - _RARE))
        pairs = scramble(hash_rows(self.before)) + hash_rows(self.after)
        kind = np.unique(pairs, return_inverse=True)[1]
        return np.asarray(np.bincount(kind, self.usual)[kind] == self.usual)

    @cached_property
    def _moving(self) -> tuple[Floats, Floats]:
        moving = np.flatnonzero((self.before != self.after)[self.usual].any(axis=0))
        moving = moving[:: len(moving) // _MOST_COLUMNS + 1]
        return self.before[:, moving], self.after[:, moving]

    @cached_property
    def _errors(self) -> Floats | None:
        """Return the errors of a linear prediction of each column, in their usual size.

        It is None if states are names.
        """
        (before, after), usual = self._moving, self.usual
        is_few = usual.sum() < _LEAST_STEPS or not before.shape[1]
        if is_few or len(distinct_hashes(hash_rows(before))) < _RECURRING * len(before):
            return None
        mean, spread = (
            before.mean(axis=0),
            np.maximum(before.std(axis=0), after.std(axis=0)) + 1e-300,
        )
        inputs, outputs = (
            np.c_[(before - mean) / spread, np.ones(len(before))],
            (after - mean) / spread,
        )
        known = inputs[usual]
        system = known.T @ known + 1e-6 * len(known) * np.eye(known.shape[1])
        errors = outputs - inputs @ np.linalg.solve(system, known.T @ outputs[usual])
        return np.asarray(errors / (np.abs(errors[usual]).mean(axis=0) + 1e-4))

    @cached_property
    def _sizes(self) -> Floats:
        assert self._errors is not None
        return _sizes_of(self._errors)


def _sizes_of(errors: Floats) -> Floats:
    return np.asarray(np.log1p(errors**2).sum(axis=1))


def _ranks(errors: Floats) -> Floats:
    """Return the share of the rows whose errors are smaller."""
    return _sizes_of(errors).argsort().argsort() / len(errors)
