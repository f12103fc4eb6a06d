"""How far another policy's value would move if a guessed state had other columns.

A guessed column may follow the action, and one that was left out may have driven it. No log can
say which, so this only measures what is at stake. With each choice of columns x, it regresses the
logging policy's r + γ V(s') on x, the action, and x times the action's match with the policy's.
The mean prediction at the policy's action, times the number of steps, moves as the value does.

A change of columns that moves the value of always taking some action is a doubt about the log. It
then counts for every policy, however little it seems to move that one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor

from tdformer.evaluation.scores import Shift, Terms
from tdformer.logs.columns import Floats, Integers
from tdformer.logs.streaming.piece import LOG_PROPENSITIES, SPARE
from tdformer.policies.targets import Target
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import ENOUGH, MATTERS, NEGLIGIBLE, REJECT, SUSPECT
from tdformer.td.scan import discounted_returns
from tdformer.transitions.batch import Batch
from tdformer.transitions.log import Log
from tdformer.transitions.totals import episode_worth

# Columns that would all leave the state, or all join it.
Change = tuple[str, ...]

_MOST_COLUMNS, _MOST_LABELS, _RANGES = 24, 12, 4  # these bound the regressions' size
_MOST_PROBES = 6
_VALUE = "\0value"
_REPEATS = 0.9  # the share of a column's variance that shows it to be the action in other units


@dataclass(frozen=True)
class _Move:
    """How far a change moves one amount's value.

    Attributes:
        is_sure: it is beyond chance.
        matters: it is large beside the noise of the value itself.
    """

    terms: Terms
    is_sure: bool
    matters: bool


@dataclass(frozen=True, eq=False)
class Guess:
    """A guess has what the log's sample shows of the columns that may belong in the state.

    Attributes:
        state: the columns that were taken.
        blocks: the features of those and of the spare ones, each (rows, features).
        later: the columns that stand after the action in the table.
        is_guessed: the taken ones are open to doubt too, and not only the spare ones.
        values: gives the logging policy's, of the sample's tokens.
    """

    log: Log
    settings: Settings
    state: tuple[str, ...]
    blocks: Mapping[str, Floats]
    later: list[str]
    is_guessed: bool
    values: Callable[[], Tensor]

    @classmethod
    def of(
        cls, log: Log, roles: Mapping[str, str], values: Callable[[], Tensor], settings: Settings
    ) -> "Guess | None":
        """Return None if the state was named, or the sample is too small to tell anything."""
        sample = log.sample
        tokens = sample.sources.numpy()
        spare = {k.removeprefix(SPARE): x for k, x in sample.columns.items() if k.startswith(SPARE)}
        is_guessed = any(note.kind == "guessed_state" for note in log.totals.notes)
        if not (log.actions and (spare or is_guessed)) or len(tokens) < ENOUGH:
            return None
        state = tuple(x.name for x in log.schema.logged)
        table = log.schema.table(sample.states.numpy())
        cells = {name: table[name] for name in state if name in table}
        cells |= {name: x for name, x in spare.items() if name not in state}
        blocks = {name: _features(x[tokens]) for name, x in cells.items()}
        later = list(dropwhile(lambda name: roles[name] != "action", roles))
        return cls(log, settings, state, blocks, later, is_guessed, values)

    def deciding(self) -> tuple[Change, ...]:
        """Return the changes that matter to the value of always taking one action."""
        found = []
        for probe in self._probes():
            wanted = np.broadcast_to(probe, self._taken.shape)
            for change, moves in self._moves(wanted).items():
                if any(x.is_sure and x.matters for x in moves):
                    found.append(change)
        return tuple(dict.fromkeys(found))

    def shifts(self, target: Target, deciding: Sequence[Change]) -> list[tuple[Shift, ...]]:
        """Return each amount's shifts: those beyond chance, and those of the `deciding` changes."""
        wanted = target.remembered(self.log.sample).mean[self._tokens].numpy()
        every = self._moves(wanted, deciding)
        return [
            tuple(
                Shift(change, self.state, moves[amount].terms, is_deciding=change in deciding)
                for change, moves in every.items()
                if moves[amount].is_sure or change in deciding
            )
            for amount in range(self.log.amounts)
        ]

    def _probes(self) -> Floats:
        """Return some actions, embedded: the commonest labels, or low and high amounts."""
        actions = self.log.actions
        assert actions
        taken = self.log.sample.actions[self._tokens]
        if actions.labels:
            probes = torch.bincount(taken).argsort(descending=True, stable=True)
        else:
            mean = taken.mean(dim=0)
            deviations = torch.diag(taken.std(dim=0))
            probes = torch.stack([mean - deviations, mean + deviations], dim=1).flatten(0, 1)
        return actions.embed(probes[:_MOST_PROBES]).numpy()

    def _moves(self, wanted: Floats, known: Sequence[Change] = ()) -> dict[Change, list[_Move]]:
        """Return each amount's move under each plausible change, and under the `known` ones.

        Args:
            wanted: the policy's embedded action in each row.
        """
        ties = _ties(self.blocks, self._taken, wanted, self.log)
        closest = sorted(ties, key=lambda name: -ties[name])[:_MOST_COLUMNS]
        tests = sum(x.shape[1] for x in self.blocks.values()) or 1
        surely_tied = {x for x in closest if ties[x] > -ndtri((1 - REJECT) / 2 / tests)}
        tied = [x for x in self.blocks if x in closest and ties[x] > ndtri((1 + SUSPECT) / 2)]
        own = [x for x in self.blocks if x in self.state and x in closest]
        changes = dict.fromkeys([*self._plausible(own, tied, surely_tied), *known])
        if not changes:
            return {}

        changed = {name for change in changes for name in change}
        blocks = {name: x for name, x in self.blocks.items() if name in own or name in changed}
        taken = {name for name in blocks if name in self.state}
        rough = self.values().numpy()
        blocks[_VALUE] = _features(rough[self._tokens])[:, :1]
        regression = _Regression(blocks, self._taken, wanted, self._returns(rough), self._weights)

        found = {}
        for change in changes:
            leaves = change[0] in self.state
            # Beside the state's own value, a spare column cannot stand in for its curvature.
            columns = taken if leaves or self._steps <= 1 else taken | {_VALUE}
            before = regression.terms(columns)
            after = regression.terms(columns ^ set(change))
            level = SUSPECT if leaves and surely_tied & set(change) else REJECT
            found[change] = [
                self._move(before[:, amount], after[:, amount], level)
                for amount in range(self.log.amounts)
            ]
        return found

    def _plausible(self, own: list[str], tied: list[str], surely_tied: set[str]) -> list[Change]:
        """List the changes to try. Only a column that goes with the action can matter.

        Args:
            own: the state's columns that go with it most.
            tied, surely_tied: the columns that do so beyond chance, at two levels.
        """
        suspects = []
        if self.is_guessed and own:
            state = {name: self.blocks[name] for name in own}
            suspects = _may_follow(state, self.later, self._taken, self.log.sample)
        left_out = [x for x in tied if x not in self.state]
        changes = [[x for x in suspects if x in self.later]]
        if surely_tied:
            changes.append([x for x in suspects if x in tied])
        changes += [[x] for x in suspects if x in surely_tied]
        changes += [[x] for x in left_out]
        changes.append(left_out)
        return [tuple(x) for x in changes if x]

    def _move(self, before: Floats, after: Floats, level: float) -> _Move:
        """Judge a move, from each row's term of the mean prediction before and after a change."""
        terms = self._as_terms(after - before)
        noise = self._as_terms(before).half_width(SUSPECT)
        least = max(MATTERS * noise, NEGLIGIBLE * self._steps * float(after.std()))
        size = abs(terms.mean)
        return _Move(terms, is_sure=size > terms.half_width(level), matters=size > least)

    def _as_terms(self, by_row: Floats) -> Terms:
        sample = self.log.sample
        return Terms(
            units=sample.unit.numpy()[self._tokens],
            episodes=sample.episode.numpy()[self._tokens],
            counts=self._weights,
            sums=self._weights * self._steps * by_row,
        )

    def _returns(self, values: Floats) -> Floats:
        """Return what follows each row, (rows, amounts).

        For the reward that is r + γ V(s'). Further outcomes have no V, and take their logged sums.
        """
        sample = self.log.sample
        backups = sample.rewards.numpy() + sample.discounts.numpy() * np.roll(values, -1)
        sums = [discounted_returns(x, sample.discounts).numpy() for x in sample.amounts.T[1:]]
        return np.column_stack([backups, *sums])[self._tokens]

    @cached_property
    def _tokens(self) -> Integers:
        return self.log.sample.sources.numpy()

    @cached_property
    def _weights(self) -> Floats:
        return self.log.sample.sample_weights.numpy()[self._tokens]

    @cached_property
    def _taken(self) -> Floats:
        """Return the embedded action of each row."""
        assert self.log.actions
        return self.log.actions.embed(self.log.sample.actions[self._tokens]).numpy()

    @cached_property
    def _steps(self) -> float:
        return episode_worth(self.log.totals, self.log.discount, self.settings.stages)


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
    state: Mapping[str, Floats], later: list[str], taken: Floats, sample: Batch
) -> list[str]:
    """Return the columns that may have been measured after the action.

    In episodes of one step any column may. In longer ones, the step before explains a state.

    There a suspect is explained better by its own row's action, and either stands `later` in the
    table than that, or all but repeats it.
    """
    tokens = sample.sources.numpy()
    if len(rows := np.flatnonzero(sample.discounts.numpy()[tokens - 1] > 0)) < ENOUGH:
        return list(state)
    before = np.hstack([*state.values(), taken])[rows - 1]
    return [
        name
        for name, x in state.items()
        if _explained(x[rows], taken[rows])
        > max(_explained(x[rows], before), _REPEATS * (name not in later))
    ]


class _Regression:
    """This regresses returns on any of the `blocks` of features, from one Gram matrix.

    Args:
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
        self._owners = ["", *(name for name, x in blocks.items() for _ in x.T)]
        states = np.hstack([np.ones((len(returns), 1)), *blocks.values()])
        common = np.argsort(-taken.var(axis=0))[:_MOST_COLUMNS]

        def features(actions: Floats) -> Floats:
            match = (wanted * actions).sum(axis=1, keepdims=True)
            return np.hstack([states, states * match, actions[:, common]])

        self._logged = features(taken)
        self._wanted = features(wanted)
        self._weights = weights / weights.mean()
        self._returns = returns - np.average(returns, axis=0, weights=weights)
        weighted = self._weights[:, None] * self._logged
        self._gram = weighted.T @ self._logged + np.eye(weighted.shape[1]) / 100
        self._right_sides = np.column_stack(
            [weighted.T @ self._returns, self._weights @ self._wanted]
        )

    def terms(self, names: set[str]) -> Floats:
        """Return each row's term of the mean prediction at the policy's action, (rows, amounts)."""
        used = np.ones(len(self._gram), bool)
        used[: 2 * len(self._owners)] = [x in ("", *names) for x in self._owners] * 2
        solved = np.zeros_like(self._right_sides)
        solved[used] = np.linalg.solve(self._gram[np.ix_(used, used)], self._right_sides[used])
        slopes = solved[:, :-1]
        adjoint = solved[:, -1:]
        residuals = self._returns - self._logged @ slopes
        return np.asarray(self._wanted @ slopes + (self._logged @ adjoint) * residuals)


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
    column = features[:, :1] - features[:, :1].mean(axis=0)
    by = by - by.mean(axis=0)
    fitted = by @ np.linalg.lstsq(by.T @ by, by.T @ column)[0]
    return float(np.square(fitted).sum() / max(np.square(column).sum(), 1e-9))
