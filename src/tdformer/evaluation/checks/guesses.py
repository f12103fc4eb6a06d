"""How far another policy's value would move if a guessed state had other columns.

A guessed column may follow the action, and one that was left out may have driven it. No log can
say which, so this only measures what is at stake. With each choice of columns x, it regresses the
logging policy's r + γ V(s') on x, the action, and x times the action's match with the policy's.
The mean prediction at the policy's action, times the number of steps, moves as the value does.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import dropwhile
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor

from tdformer.evaluation.core.batch import Batch
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.settings import Settings
from tdformer.evaluation.core.survey import episode_worth
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.core.tuning import Tuning
from tdformer.evaluation.scores import Shift, t_half_width
from tdformer.logs.columns import Floats
from tdformer.logs.streaming.piece import LOG_PROPENSITIES, SPARE

_MOST_COLUMNS, _MOST_LABELS, _RANGES = 24, 12, 4  # these bound the regressions' size
_VALUE = "\0value"
_REPEATS = 0.9  # the share of a column's variance that shows it to be the action in other units


def shifts(
    log: Log,
    roles: Mapping[str, str],
    target: Target,
    values: Callable[[], Tensor],
    settings: Settings,
) -> Iterator[Shift]:
    """Yield those beyond chance. `values` gives the logging policy's, of the sample's tokens."""
    sample, tuning, tokens = log.sample, settings.tuning, log.sample.sources.numpy()
    spare = {k.removeprefix(SPARE): x for k, x in sample.columns.items() if k.startswith(SPARE)}
    is_guessed = any(note.kind == "guessed_state" for note in log.totals.notes)
    if not (log.actions and (spare or is_guessed)) or len(tokens) < tuning.enough:
        return
    state, table = tuple(x.name for x in log.schema.logged), log.schema.table(sample.states.numpy())
    cells = {x: table[x] for x in state if x in table} | {
        k: spare[k] for k in spare if k not in state
    }
    blocks = {name: _features(x[tokens]) for name, x in cells.items()}
    wanted = target.remembered(sample).mean[tokens].numpy()
    taken = log.actions.embed(sample.actions[tokens]).numpy()

    # Only a column that goes with the action can matter.
    ties = _ties(blocks, taken, wanted, log)
    closest = sorted(ties, key=lambda name: -ties[name])[:_MOST_COLUMNS]
    tests = sum(x.shape[1] for x in blocks.values()) or 1
    sure = {x for x in closest if ties[x] > -ndtri((1 - tuning.reject) / 2 / tests)}
    tied = [x for x in blocks if x in closest and ties[x] > ndtri((1 + tuning.suspect) / 2)]
    own = {name: x for name, x in blocks.items() if name in state and name in closest}
    later = list(dropwhile(lambda name: roles[name] != "action", roles))
    suspects = _may_follow(own, later, taken, sample, tuning) * is_guessed
    left_out = [x for x in tied if x not in state]
    changes = [[x for x in suspects if x in among] for among in (later, tied if sure else ())]
    changes += [*([x] for x in suspects if x in sure), *([x] for x in left_out), left_out]
    if not any(changes):
        return

    rough = values().numpy()
    outcome = (sample.rewards.numpy() + sample.discounts.numpy() * np.roll(rough, -1))[tokens]
    # Beside the state's own value, a spare column cannot stand in for that value's curvature.
    more = {x: blocks[x] for x in left_out} | {_VALUE: _features(rough[tokens])[:, :1]}
    regression = _Regression(own | more, taken, wanted, outcome)
    unit = np.unique(sample.unit[tokens], return_inverse=True)[1]
    steps = episode_worth(log.totals, log.discount, settings.stages)
    for names in dict.fromkeys(map(tuple, filter(None, changes))):
        now = [*own, *[_VALUE] * (names[0] not in own and steps > 1)]
        moves = regression.terms(set(now) ^ set(names)) - regression.terms(set(now))
        level = tuning.suspect if names[0] in own and sure & set(names) else tuning.reject
        errors = np.bincount(unit, moves - moves.mean()) / len(moves)
        if abs(moves.mean()) > t_half_width(errors, level):
            yield Shift(names, state, steps * float(moves.mean()))


def _ties(
    blocks: Mapping[str, Floats], taken: Floats, wanted: Floats, log: Log
) -> dict[str, float]:
    """Return each column's largest t, of its covariances with whether the policy was followed.

    Under logged propensities, no column that was known before the action has any.
    """
    match = (wanted * taken).sum(axis=1)
    surprise = match - wanted @ taken.mean(axis=0)
    if log.propensities and log.actions and log.actions.labels:
        chances = np.exp(log.sample.columns[LOG_PROPENSITIES][log.sample.sources])
        surprise = np.nan_to_num(match / chances, nan=1)
    found = {}
    for name, features in blocks.items():
        products = features * (surprise - surprise.mean())[:, None]
        spreads = np.linalg.norm(products, axis=0).clip(min=1e-9)
        found[name] = float(np.abs(products.sum(axis=0) / spreads).max(initial=0))
    return found


def _may_follow(
    state: Mapping[str, Floats], later: list[str], taken: Floats, sample: Batch, tuning: Tuning
) -> list[str]:
    """Return the columns that may have been measured after the action.

    In episodes of one step any column may. In longer ones, the step before explains a state.

    There a suspect is explained better by its own row's action, and either stands `later` in the
    table than that, or all but repeats it.
    """
    tokens = sample.sources.numpy()
    if len(rows := np.flatnonzero(sample.discounts.numpy()[tokens - 1] > 0)) < tuning.enough:
        return list(state)
    before = np.hstack([*state.values(), taken])[rows - 1]
    return [
        name
        for name, x in state.items()
        if _explained(x[rows], taken[rows])
        > max(_explained(x[rows], before), _REPEATS * (name not in later))
    ]


class _Regression:
    """This regresses the outcome on any of the `blocks` of features, from one Gram matrix."""

    def __init__(
        self, blocks: Mapping[str, Floats], taken: Floats, wanted: Floats, outcome: Floats
    ) -> None:
        self._owners = np.array(["", *(name for name, x in blocks.items() for _ in x.T)], object)
        states = np.hstack([np.ones((len(outcome), 1)), *blocks.values()])
        common = np.argsort(-taken.var(axis=0))[:_MOST_COLUMNS]
        self._logged, self._wanted = (
            np.hstack([states, states * (wanted * x).sum(axis=1)[:, None], x[:, common]])
            for x in (taken, wanted)
        )
        self._gram = self._logged.T @ self._logged + np.eye(self._logged.shape[1]) / 100
        self._outcome = outcome - outcome.mean()

    def terms(self, names: set[str]) -> Floats:
        """Return each row's term of the mean prediction at the policy's action."""
        used = np.ones(len(self._gram), bool)
        used[: 2 * len(self._owners)] = [x in ("", *names) for x in self._owners] * 2
        sides = np.column_stack([self._outcome @ self._logged, self._wanted.mean(axis=0)])
        solved = np.zeros_like(sides)
        solved[used] = np.linalg.solve(self._gram[np.ix_(used, used)], sides[used])
        fitted, adjoint = (self._logged @ solved).T
        return np.asarray(
            self._wanted @ solved[:, 0] + len(fitted) * adjoint * (self._outcome - fitted)
        )


def _features(cells: NDArray[Any]) -> Floats:
    """Flag a column's commonest labels, or standardise its amounts and flag their ranges."""
    labels, index, counts = np.unique(cells, return_inverse=True, return_counts=True)
    if cells.dtype.kind == "U" or len(labels) <= _MOST_LABELS:
        columns = index[:, None] == np.argsort(-counts)[1 : 2 * _MOST_LABELS]
    else:
        known = cells[np.isfinite(cells)].astype(float)
        amounts = np.nan_to_num(cells, nan=known.mean()).clip(known.min(), known.max())
        cuts = np.unique(np.quantile(known, np.arange(1, _RANGES) / _RANGES))
        columns = np.column_stack([amounts, amounts[:, None] > cuts, np.isnan(cells)])
    varied = columns[:, np.ptp(columns * 1.0, axis=0) > 0] * 1.0
    return np.asarray((varied - varied.mean(axis=0)) / varied.std(axis=0))


def _explained(features: Floats, by: Floats) -> float:
    """Return the share of the first feature's variance that a linear fit explains."""
    column, by = features[:, :1] - features[:, :1].mean(axis=0), by - by.mean(axis=0)
    fitted = by @ np.linalg.lstsq(by.T @ by, by.T @ column)[0]
    return float(np.square(fitted).sum() / max(np.square(column).sum(), 1e-9))
