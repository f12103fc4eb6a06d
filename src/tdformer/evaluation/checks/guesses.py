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

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from tdformer.evaluation.checks.regression import Regression, centred, explained_share, features_of
from tdformer.evaluation.scores import Shift, Terms
from tdformer.logs.columns import Floats, Integers
from tdformer.logs.streaming.piece import LOG_PROPENSITIES, SPARE
from tdformer.policies.targets import Target
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import ENOUGH, MATTERS, NEGLIGIBLE, REJECT, SUSPECT
from tdformer.td.scan import discounted_returns
from tdformer.transitions import weighted
from tdformer.transitions.log import Log
from tdformer.transitions.totals import episode_worth

# Columns that would all leave the state, or all join it.
Change = tuple[str, ...]

_MOST_COLUMNS = 24  # those that go most with the action; it bounds the regression's size
_MOST_PROBES = 6  # constant policies, on which a change is tried
_VALUE = "\0value"  # the name of the logging policy's value, as a further column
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


@dataclass(frozen=True)
class _Ties:
    """These are the columns that go with whether a policy was followed.

    Attributes:
        closest: those that do so most, in the table's order. No others are looked at.
        likely, sure: those of them that do so beyond chance, at a lenient and at a strict level.
    """

    closest: list[str]
    likely: list[str]
    sure: set[str]


@dataclass(frozen=True, eq=False, kw_only=True)
class Guess:
    """A guess has what the log's sample shows of the columns that may belong in the state.

    Attributes:
        state: the columns that were taken.
        blocks: the features of those and of the spare ones, each (rows, features).
        later: the columns that stand after the action in the table.
        is_guessed: the taken ones are open to doubt too, and not only the spare ones.
        trusts_propensities: the log has some, and its actions do not refute them.
        values: gives the logging policy's, of the sample's tokens.
    """

    log: Log
    settings: Settings
    state: tuple[str, ...]
    blocks: Mapping[str, Floats]
    later: list[str]
    is_guessed: bool
    trusts_propensities: bool
    values: Callable[[], Tensor]

    @classmethod
    def of(
        cls,
        log: Log,
        roles: Mapping[str, str],
        values: Callable[[], Tensor],
        settings: Settings,
        trusts_propensities: bool,
    ) -> "Guess | None":
        """Return None if the state was named, or the sample is too small to tell anything."""
        sample = log.sample
        tokens = sample.sources.numpy()
        spare = {
            name.removeprefix(SPARE): cells
            for name, cells in sample.columns.items()
            if name.startswith(SPARE)
        }
        is_guessed = any(note.kind == "guessed_state" for note in log.totals.notes)
        rows_that_count = sample.sample_weights[sample.sources].count_nonzero()
        if not (log.actions and (spare or is_guessed)) or rows_that_count < ENOUGH:
            return None

        state = tuple(column.name for column in log.schema.logged)
        table = log.schema.table(sample.states.numpy())
        columns = {name: table[name] for name in state if name in table}
        columns |= {name: cells for name, cells in spare.items() if name not in state}
        return cls(
            log=log,
            settings=settings,
            state=state,
            blocks={name: features_of(cells[tokens]) for name, cells in columns.items()},
            later=list(dropwhile(lambda name: roles[name] != "action", roles)),
            is_guessed=is_guessed,
            trusts_propensities=trusts_propensities,
            values=values,
        )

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
        weights = torch.from_numpy(self._weights)
        if actions.labels:
            probes = torch.bincount(taken, weights).argsort(descending=True, stable=True)
        else:
            mean = weighted.mean(taken, weights)
            deviations = torch.diag(weighted.variance(taken, weights).sqrt())
            probes = torch.stack([mean - deviations, mean + deviations], dim=1).flatten(0, 1)
        return actions.embed(probes[:_MOST_PROBES]).numpy()

    def _moves(self, wanted: Floats, known: Sequence[Change] = ()) -> dict[Change, list[_Move]]:
        """Return each amount's move under each plausible change, and under the `known` ones.

        Args:
            wanted: the policy's embedded action in each row.
        """
        ties = self._ties(wanted)
        changes = dict.fromkeys([*self._plausible(ties), *known])
        if not changes:
            return {}

        changed = {name for change in changes for name in change}
        blocks = {
            name: features
            for name, features in self.blocks.items()
            if name in changed or (name in self.state and name in ties.closest)
        }
        state = {name for name in blocks if name in self.state}
        regression = self._regression(blocks, wanted)

        moves = {}
        for change in changes:
            leaves_state = change[0] in self.state
            # Beside the state's own value, a spare column cannot stand in for its curvature.
            needs_value = not leaves_state and self._steps > 1
            columns = state | {_VALUE} if needs_value else state
            before = regression.terms(columns)
            after = regression.terms(columns ^ set(change))
            level = SUSPECT if leaves_state and ties.sure & set(change) else REJECT
            moves[change] = [
                self._move(before[:, amount], after[:, amount], level)
                for amount in range(self.log.amounts)
            ]
        return moves

    def _regression(self, blocks: Mapping[str, Floats], wanted: Floats) -> Regression:
        values = self.values().numpy()
        return Regression(
            blocks={**blocks, _VALUE: features_of(values[self._tokens])[:, :1]},
            taken=self._taken,
            wanted=wanted,
            returns=self._returns(values),
            weights=self._weights,
        )

    def _ties(self, wanted: Floats) -> _Ties:
        """Find the columns that go with whether the policy was followed."""
        followed = self._followed(wanted)
        t = {name: _largest_t(x, followed, self._weights) for name, x in self.blocks.items()}
        strongest = sorted(t, key=lambda name: -t[name])[:_MOST_COLUMNS]
        closest = [name for name in self.blocks if name in strongest]
        tests = sum(features.shape[1] for features in self.blocks.values()) or 1
        likely_from = ndtri((1 + SUSPECT) / 2)
        sure_from = -ndtri((1 - REJECT) / 2 / tests)
        return _Ties(
            closest=closest,
            likely=[name for name in closest if t[name] > likely_from],
            sure={name for name in closest if t[name] > sure_from},
        )

    def _followed(self, wanted: Floats) -> Floats:
        """Return how much better than expected each row's action matches the policy's.

        Under true propensities, no column that was known before the action goes with this.
        """
        assert self.log.actions
        match = (wanted * self._taken).sum(axis=1)
        if self.trusts_propensities and self.log.actions.labels:
            propensities = np.exp(self.log.sample.columns[LOG_PROPENSITIES][self._tokens])
            return np.asarray(np.nan_to_num(match / propensities, nan=1))
        usual_action = np.average(self._taken, axis=0, weights=self._weights)
        return np.asarray(match - wanted @ usual_action)

    def _plausible(self, ties: _Ties) -> list[Change]:
        """List the changes to try. Only a column that goes with the action can matter."""
        own = [name for name in ties.closest if name in self.state]
        suspects = self._may_follow_action(own) if self.is_guessed and own else []
        left_out = [name for name in ties.likely if name not in self.state]

        changes = [[name for name in suspects if name in self.later]]
        if ties.sure:
            changes.append([name for name in suspects if name in ties.likely])
        changes += [[name] for name in suspects if name in ties.sure]
        changes += [[name] for name in left_out]
        changes.append(left_out)
        return [tuple(change) for change in changes if change]

    def _may_follow_action(self, names: list[str]) -> list[str]:
        """Return those of the state's columns that may have been measured after the action.

        In episodes of one step any column may. In longer ones, the step before explains a state.
        There a suspect is explained better by its own row's action, and either stands later in the
        table than the action, or all but repeats it.
        """
        has_step_before = self.log.sample.discounts.numpy()[self._tokens - 1] > 0
        rows = np.flatnonzero(has_step_before & (self._weights > 0))
        if len(rows) < ENOUGH:
            return names
        weights = self._weights[rows]
        step_before = np.hstack([*(self.blocks[name] for name in names), self._taken])[rows - 1]

        def is_suspect(name: str) -> bool:
            features = self.blocks[name][rows]
            by_action = explained_share(features, by=self._taken[rows], weights=weights)
            by_step_before = explained_share(features, by=step_before, weights=weights)
            return by_action > by_step_before and (name in self.later or by_action > _REPEATS)

        return [name for name in names if is_suspect(name)]

    def _move(self, before: Floats, after: Floats, level: float) -> _Move:
        """Judge a move, from each row's term of the mean prediction before and after a change."""
        terms = self._as_terms(after - before)
        noise = self._as_terms(before).half_width(SUSPECT)
        spread = float(np.sqrt(np.cov(after, aweights=self._weights, ddof=0)))
        least = max(MATTERS * noise, NEGLIGIBLE * self._steps * spread)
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


def _largest_t(features: Floats, column: Floats, weights: Floats) -> float:
    """Return the largest t of the features' weighted covariances with a column."""
    features = centred(features, weights)
    column = centred(column, weights)
    products = features * (weights * column)[:, None]
    standard_errors = np.linalg.norm(products, axis=0).clip(min=1e-9)
    return float(np.abs(products.sum(axis=0) / standard_errors).max(initial=0))
