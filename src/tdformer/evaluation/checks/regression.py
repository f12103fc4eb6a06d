"""Linear fits on a table's raw columns, which show what turns on a guessed state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns import Floats

# These bound a regression's size.
_MOST_ACTION_FEATURES = 24
_MOST_LABELS = 24  # of one column
_FEW_NUMBERS = 12  # a column with no more distinct ones is read as labels
_RANGES = 4  # of any other column of numbers

_RIDGE = 0.01  # it only keeps the equations regular


class Regression:
    """This regresses returns on any of the `blocks` of features, from one Gram matrix.

    With x a constant and the chosen blocks, the regressors are x, x times the action's match with
    the policy's, and the action itself.

    Args:
        blocks: each column's features, (rows, features).
        taken, wanted: the logged action and the policy's, embedded, (rows, features).
        returns: (rows, amounts).
        weights: the rows' sample weights.
    """

    def __init__(
        self,
        blocks: Mapping[str, Floats],
        taken: Floats,
        wanted: Floats,
        returns: Floats,
        weights: Floats,
    ) -> None:
        states = np.hstack([np.ones((len(returns), 1)), *blocks.values()])
        most_varied = np.argsort(-taken.var(axis=0))[:_MOST_ACTION_FEATURES]

        def regressors(actions: Floats) -> Floats:
            match = (wanted * actions).sum(axis=1, keepdims=True)
            return np.hstack([states, states * match, actions[:, most_varied]])

        # The column that each regressor comes from, or None for one that is always used.
        of_states = [None, *(name for name, block in blocks.items() for _ in block.T)]
        self._owners = of_states + of_states + [None] * len(most_varied)
        self._at_logged = regressors(taken)
        self._at_wanted = regressors(wanted)
        self._returns = centred(returns, weights)

        weights = weights / weights.mean()
        weighted = weights[:, None] * self._at_logged
        self._gram = weighted.T @ self._at_logged + _RIDGE * np.eye(len(self._owners))
        self._right_sides = np.column_stack([weighted.T @ self._returns, weights @ self._at_wanted])

    def terms(self, names: set[str]) -> Floats:
        """Return each row's term of the mean prediction at the policy's action, (rows, amounts).

        A term is the row's own prediction, plus its residual times its pull on all predictions.
        """
        used = np.array([owner is None or owner in names for owner in self._owners])
        solved = np.zeros_like(self._right_sides)
        solved[used] = np.linalg.solve(self._gram[np.ix_(used, used)], self._right_sides[used])
        slopes = solved[:, :-1]
        adjoint = solved[:, -1:]
        residuals = self._returns - self._at_logged @ slopes
        pulls = self._at_logged @ adjoint
        return np.asarray(self._at_wanted @ slopes + pulls * residuals)


def features_of(cells: NDArray[Any]) -> Floats:
    """Return a column's standardised features, (rows, features).

    Labels get a flag each, but for the commonest. Amounts are kept, and get flags for their ranges.
    """
    labels, index, counts = np.unique(cells, return_inverse=True, return_counts=True)
    if cells.dtype.kind == "U" or len(labels) <= _FEW_NUMBERS:
        features = index[:, None] == np.argsort(-counts)[1:_MOST_LABELS]
    else:
        known = cells[np.isfinite(cells)].astype(float)
        amounts = np.nan_to_num(cells, nan=known.mean()).clip(known.min(), known.max())
        cuts = np.unique(np.quantile(known, np.arange(1, _RANGES) / _RANGES))
        features = np.column_stack([amounts, amounts[:, None] > cuts, np.isnan(cells)])
    features = features.astype(float)
    features = features[:, np.ptp(features, axis=0) > 0]
    return np.asarray((features - features.mean(axis=0)) / features.std(axis=0))


def explained_share(features: Floats, by: Floats, weights: Floats) -> float:
    """Return the share of the first feature's variance that a weighted linear fit explains."""
    roots = np.sqrt(weights)[:, None]
    column = roots * centred(features[:, :1], weights)
    by = roots * centred(by, weights)
    fitted = by @ np.linalg.lstsq(by.T @ by, by.T @ column)[0]
    return float(np.square(fitted).sum() / max(np.square(column).sum(), 1e-9))


def centred(rows: Floats, weights: Floats) -> Floats:
    """Take the weighted mean off the rows, (N, ...)."""
    return np.asarray(rows - weights @ rows / weights.sum())
