"""Weights for the episodes of a wide table that were lost between two stages.

Such an episode has no later step at which to be censored. Censoring its last one would leave that
step with too few of its kind, such as responders. So the episodes with its history stand in for it,
by the inverse of their chance of being followed up.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns import Flags, Floats
from tdformer.logs.columns.table import Columns
from tdformer.logs.notes import Note
from tdformer.support.messages import quoted

Stage = Mapping[str, list[str]]

_MOST_LEVELS = 20  # a column of numbers with more is an amount
_ROWS_IN_A_CELL = 20  # on average, for each combination of levels to get a chance of its own
_PENALTY = 0.01  # only keeps the fit finite where nobody is lost
_LEAST_CHANCE = 0.05  # of follow-up, below which too few are left to stand in


def follow_up_weights(
    wide: Columns, stages: Sequence[Stage], reached: Flags, censored: Flags, sampled: Floats
) -> Floats | None:
    """Return a factor for each episode's weight, or None if none is needed.

    Args:
        reached: (episodes, stages), true where the stage has an action.
        censored: (episodes,), true where the outcome was never seen.
        sampled: (episodes,), the sampling weights.
    """
    last_stage = len(stages) - 1 - reached[:, ::-1].argmax(axis=1)
    factors = np.ones(len(reached))
    history: list[str] = []
    for k, stage in enumerate(stages[:-1]):
        history += [*stage.get("state", ()), *stage["action"]]
        stops = last_stage == k
        lost = censored & stops
        after = [*stage.get("reward", ()), *stages[k + 1].get("state", ())]
        known = [x for x in after if x not in history and not wide.missing(x)[lost].all()]
        is_seen = reached[:, k] & bool(known)
        for name in known:
            is_seen = is_seen & ~wide.missing(name)
        history += stage.get("reward", ())

        # With nothing known of it, an episode may have dropped out, or have needed no more action.
        unexplained = lost & ~is_seen
        is_ambiguous = (stops & ~censored & ~is_seen).any() and (censored & (last_stage > k)).any()
        if unexplained.any() and is_ambiguous:
            wide.notes.append(_doubt("unexplained", wide, stages[k + 1], unexplained))
        if not (lost & is_seen).any():
            continue

        names = list(dict.fromkeys([*history, *known]))
        chances = _chances_of_follow_up(wide, names, is_seen, ~lost, sampled)
        factors[is_seen] *= np.where(lost, 0, 1 / chances)[is_seen]
        wide.notes.append(Note("lost_between_stages", episodes=int(np.sum(lost & is_seen))))
        if (alone := lost & is_seen & (chances < _LEAST_CHANCE)).any():
            wide.notes.append(_doubt("no_peers", wide, stages[k + 1], alone))
    return None if (factors == 1).all() else factors


def _doubt(kind: str, wide: Columns, stage: Stage, rows: Flags) -> Note:
    return Note(
        f"uneven_censoring/{kind}",
        (quoted(stage["action"][0]),),
        episodes=int(rows.sum()),
        example=wide.row(int(rows.argmax())),
    )


def _chances_of_follow_up(
    wide: Columns, names: Sequence[str], at_risk: Flags, followed: Flags, sampled: Floats
) -> Floats:
    """Fit a logistic regression on those columns, among the episodes `at_risk`."""
    from scipy import sparse
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import OneHotEncoder

    chances = np.ones(len(at_risk))
    if not followed[at_risk].any():
        return np.where(at_risk, _LEAST_CHANCE / 2, chances)
    levels, amounts = _predictors(wide, names, at_risk)
    cells = np.unique(levels, axis=0, return_inverse=True)[1].ravel()
    if _ROWS_IN_A_CELL * cells.max() < len(cells):
        levels = np.column_stack([levels, cells])
    inputs = sparse.hstack([OneHotEncoder().fit_transform(levels), sparse.csr_array(amounts)])
    model = LogisticRegression(C=1 / _PENALTY, solver="newton-cg", tol=1e-7, max_iter=1000)
    model.fit(inputs, followed[at_risk], sample_weight=sampled[at_risk] / sampled[at_risk].mean())
    chances[at_risk] = model.predict_proba(inputs)[:, 1]
    return chances


def _predictors(wide: Columns, names: Sequence[str], rows: Flags) -> tuple[NDArray[Any], Floats]:
    """Return codes for the columns that have few values, and the others standardised."""
    levels, amounts = [], [np.zeros(int(rows.sum()))]
    for name in names:
        is_text = wide.is_text(name)
        cells = (wide.array(name) if is_text else wide.numbers(name, needed=False))[rows]
        for column in cells.reshape(len(cells), -1).T:
            kinds, codes = np.unique(column, return_inverse=True)
            if is_text or len(kinds) <= _MOST_LEVELS:
                levels.append(codes)
            else:
                levels.append(np.isnan(column).astype(np.int64))
                amounts.append(np.nan_to_num((column - np.nanmean(column)) / np.nanstd(column)))
    return np.column_stack(levels), np.column_stack(amounts)
