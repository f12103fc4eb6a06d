"""Whether each row's state was read after that row's action, though the user has not said so.

A state goes with its own row's action in either case: through feedback if it was read before, and
through the action's effect if after. Two linear fits tell these apart.

- Feedback acts on the reading itself. An effect is on its change, so that the action then also
  goes with the reading before, with the opposite sign.
- If the state was read before, the action's effect shows in some later row, whatever the dead
  time, and feedback opposes it. If after, earlier actions either add little once the row's own
  is known, or move the state the same way as that does.
"""

import numpy as np

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.episodes.boundaries import positions
from tdformer.logs.notes import Note
from tdformer.logs.trajectories import Trajectories
from tdformer.support.messages import quoted

_JUDGED_ROWS, _MOST_COLUMNS, _MOST_LAGS = 2**13, 16, 12
_ROWS_PER_TERM = 5
_BEYOND_CHANCE, _SUSPICIOUS = 4.5, 3.2  # standard errors
_CLEAR = 0.3  # as a partial correlation
_EXACT, _OFTEN_HELD = 0.02, 0.3  # shares of the variance, and of the rows
_RIDGE = 1e-9


def check_timing(log: Trajectories) -> list[Note]:
    """Warn if a state column answers its own row's action, as feedback would not."""
    numeric = np.flatnonzero(np.equal(log._schema.category_counts, 0))
    actions = _as_numbers(log)
    if actions is None or not 0 < len(numeric) <= _MOST_COLUMNS - actions.shape[1]:
        return []
    states = _standardised(log.observations[:_JUDGED_ROWS, numeric])
    steps = positions((log.terminated | log.truncated)[:_JUDGED_ROWS])
    lags = int(np.clip(np.median(steps), 1, _MOST_LAGS))
    rows = np.flatnonzero(steps >= lags)
    if len(rows) < _ROWS_PER_TERM * (lags + 1) * (states.shape[1] + actions.shape[1]):
        return []

    suspects = _follows_change(states, actions, rows)
    if suspects.any():
        suspects &= _is_an_effect(states, actions, rows, lags)
    if not suspects.any():
        return []
    name = log.state_names[numeric[suspects.any(axis=0).argmax()]]
    return [Note("observed_after", (quoted(name),))]


def _follows_change(states: Floats, actions: Floats, rows: Integers) -> Flags:
    """Flag, (k, d), the actions that go with a column's reading and against the one before."""
    d = states.shape[1]
    _, scores = _fit(np.hstack([states[rows], states[rows - 1], actions[rows - 1]]), actions[rows])
    now, before = scores[:d].T, scores[d : 2 * d].T
    clear = max(_BEYOND_CHANCE, _CLEAR * len(rows) ** 0.5)
    return np.asarray((np.minimum(np.abs(now), np.abs(before)) > clear) & (now * before < 0))


def _is_an_effect(states: Floats, actions: Floats, rows: Integers, lags: int) -> Flags:
    """Flag, (k, d), where a column goes with its row's action, and earlier actions bear it out."""
    k, d = actions.shape[1], states.shape[1]
    past = np.hstack([x[rows - lag] for x in (actions, states) for lag in range(1, lags + 1)])
    if _is_a_control_law(np.hstack([states[rows], past]), past, actions[rows]):
        return np.zeros((k, d), bool)

    effects, scores = _fit(np.hstack([actions[rows], past]), states[rows])
    own, is_clear = effects[:k], np.abs(scores[:k]) > _CLEAR * len(rows) ** 0.5
    earlier, earlier_scores = (x[k : (lags + 1) * k].reshape(lags, k, d) for x in (effects, scores))
    # A noisy sensor leaves an echo of the effect in later rows: weaker, and of the same sign.
    is_echo = (earlier * own > 0) & (np.abs(earlier) < np.abs(own))
    acts_later = ((np.abs(earlier_scores) > _BEYOND_CHANCE) & ~is_echo).any()

    # Without the row's own action: above 0 where an earlier one moves the column the same way.
    agreement = _fit(past, states[rows])[1][: lags * k].reshape(lags, k, d) * np.sign(own)
    is_opposed = (agreement < -_SUSPICIOUS).any(axis=0)
    return np.asarray(is_clear & ((agreement[0] > _BEYOND_CHANCE) | ~(acts_later | is_opposed)))


def _is_a_control_law(with_state: Floats, past: Floats, actions: Floats) -> bool:
    """Tell whether a row's state all but fixes what the past leaves open of its action.

    A controller that does not explore gives that. So does a plant without noise, and it is told
    apart only if its actions are often held.
    """
    if np.mean((actions[1:] == actions[:-1]).all(axis=1)) > _OFTEN_HELD:
        return False
    left, before = ((actions - x @ _fit(x, actions)[0]).var(axis=0) for x in (with_state, past))
    return bool((left < _EXACT * before + _RIDGE).any())


def _as_numbers(log: Trajectories) -> Floats | None:
    """Return the first rows' actions, (rows, k), unless they are labels with no order."""
    if log.actions is None or not len(log):
        return None
    actions = log.actions[:_JUDGED_ROWS]
    if actions.dtype.kind == "U":
        if len(log.action_labels or ()) != 2:
            return None
        actions = actions == actions[0]
    return _standardised(actions.reshape(len(actions), -1).astype(np.float64))


def _standardised(columns: Floats) -> Floats:
    spread = columns.std(axis=0)
    return np.asarray((columns - columns.mean(axis=0)) / np.where(spread > 0, spread, 1))


def _fit(terms: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Return least-squares coefficients, (terms, targets), and each over its standard error."""
    terms, targets = terms - terms.mean(axis=0), targets - targets.mean(axis=0)
    rows, count = terms.shape
    inverse = np.linalg.inv(terms.T @ terms + _RIDGE * rows * np.eye(count))
    coefficients = inverse @ (terms.T @ targets)
    variances = np.sum((targets - terms @ coefficients) ** 2, axis=0) / (rows - count) + _RIDGE
    return coefficients, coefficients / np.sqrt(np.outer(np.abs(inverse.diagonal()), variances))
