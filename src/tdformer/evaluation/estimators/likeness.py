"""Which logged episodes a policy could have made, judged by its own draws at their states.

If it made a step, the logged action a and a draw x are exchangeable. So any f(a) − f(x) is as often
positive as negative, and Σ u / √Σ u² over such differences u has tails no heavier than a normal's
(Efron, 1969). That needs no density, and holds for a policy that is not random too.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor
from torch.nn.functional import pad

from tdformer.evaluation.fit.episodes import LoggedEpisodes
from tdformer.logs.columns import Flags
from tdformer.policies.calling import one_blas_thread
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import ENOUGH, FEW_GROUPS, LEAST_ERROR, REJECT
from tdformer.transitions.actions import ActionSpace
from tdformer.world.steps import Steps

_OPENING = 10  # steps, in which little has yet happened
_ROWS_OF_ALL = 3000
_ROWS_OF_THE_LIKEST = 10_000
_LIKEST_SHARE = 0.2
_UNLIKE = 2.5  # standard errors; a look then drops under 1% of a policy's own episodes
_DRAWS = 3  # one to set against the logged action, and the mean of the others to measure from
_MOST_PARTING = 0.1  # of the like episodes: so many others may begin alike and then part


@dataclass(frozen=True, eq=False)
class _Differences:
    """These set logged actions against the policy's draws, at some `places` in some `episodes`.

    Attributes:
        logged, drawn: each action less the mean of further draws, standardised, (rows, k).
    """

    places: Tensor
    episodes: Tensor
    logged: Tensor
    drawn: Tensor

    @cached_property
    def _squares(self) -> Tensor:
        """Return both mean squares, (2, rows). Below a floor, they are a file's rounding."""
        both = torch.stack([self.logged, self.drawn])
        return both.square().mean(dim=2).clamp(min=LEAST_ERROR**2)

    @property
    def log_ratios(self) -> Tensor:
        """These show a policy that differs everywhere, however its spread varies with the state."""
        return (self._squares[0] / self._squares[1]).log()

    @property
    def excesses(self) -> Tensor:
        """These show one that differs seldom, but by much."""
        return self._squares[0] - self._squares[1]

    @property
    def shifts(self) -> Tensor:
        """These show a slight shift, (rows, k)."""
        return self.logged * (self._squares > LEAST_ERROR**2).any(dim=0)[:, None]

    def __getitem__(self, kept: Tensor) -> "_Differences":
        return _Differences(*(getattr(self, name)[kept] for name in self.__match_args__))

    def __add__(self, other: "_Differences") -> "_Differences":
        pairs = ([getattr(x, name) for x in (self, other)] for name in self.__match_args__)
        return _Differences(*map(torch.cat, pairs))

    def standard_errors(self, count: int) -> Tensor:
        """Return how unlike the policy each of that many episodes is, in standard errors."""
        sums = torch.bincount(self.episodes, self.log_ratios, count)
        squares = torch.bincount(self.episodes, self.log_ratios.square(), count)
        return (sums / squares.sqrt()).nan_to_num(0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Likeness:
    """It reads the openings of some `episodes`, then steps of all, and then more of the likest."""

    steps: Steps
    episodes: LoggedEpisodes
    actions: ActionSpace
    target: Target
    rng: np.random.Generator

    @cached_property
    def own(self) -> Flags | None:
        """Flag the episodes that cannot be told from the policy's, if those are a fair sample."""
        opening, further = self._first_look
        seen = opening + further
        at_opening = opening.standard_errors(self._count)
        is_own = (at_opening < _UNLIKE) & (seen.standard_errors(self._count) < _UNLIKE)
        if is_own.sum() < FEW_GROUPS:
            return None
        seen += self._differences(self._unread(is_own, seen, _ROWS_OF_THE_LIKEST))
        is_own &= seen.standard_errors(self._count) < _UNLIKE
        is_fair = is_own.sum() >= FEW_GROUPS and self._is_fair(is_own, at_opening)
        return is_own.numpy() if is_fair and self._are_alike(seen[is_own[seen.episodes]]) else None

    @property
    def likest(self) -> Flags:
        """Flag the policy's own episodes, or else the share of all that is most like them."""
        if self.own is not None:
            return self.own
        opening, further = self._first_look
        seen = opening + further
        sums = torch.bincount(seen.episodes, seen.log_ratios)
        order = (sums / torch.bincount(seen.episodes)).abs().argsort(stable=True)
        # The share is one of steps, since a poor logger's episodes are many and short.
        lengths = self.episodes.lengths[order.numpy()]
        count = (lengths.cumsum() < _LIKEST_SHARE * lengths.sum()).sum()
        return np.isin(np.arange(self._count), order[: max(count, ENOUGH)].numpy())

    @property
    def _count(self) -> int:
        return len(self.episodes.firsts)

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """Return the episode and the step of every place, which is a step of the episodes."""
        lengths = torch.from_numpy(self.episodes.lengths)
        episode = torch.repeat_interleave(lengths)
        return episode, torch.arange(len(episode)) - (lengths.cumsum(dim=0) - lengths)[episode]

    @cached_property
    def _first_look(self) -> tuple[_Differences, _Differences]:
        _, step = self._places
        opening = self._differences((step < _OPENING).nonzero()[:, 0])
        every = torch.ones(self._count, dtype=torch.bool)
        return opening, self._differences(self._unread(every, opening, _ROWS_OF_ALL))

    def _unread(self, is_wanted: Tensor, seen: _Differences, most: int) -> Tensor:
        """Draw up to so many places of the flagged episodes, which have not been `seen`."""
        episode, _ = self._places
        places = is_wanted[episode].index_fill(0, seen.places, False).nonzero()[:, 0]
        return places[self.rng.permutation(len(places))[:most]]

    def _states_at(self, places: Tensor) -> Tensor:
        return self.steps.states[self._rows_at(places)]

    def _rows_at(self, places: Tensor) -> Tensor:
        episode, step = self._places
        return self.episodes.firsts[episode[places]] + step[places]

    def _differences(self, places: Tensor) -> _Differences:
        episodes = self._places[0][places]
        logged = self.actions.standardised(self.steps.actions[self._rows_at(places)])
        if not len(places):
            return _Differences(places, episodes, logged, logged)
        drawn, *others = (self._drawn(self._states_at(places)) for _ in range(_DRAWS))
        centre = torch.stack(others).mean(dim=0)
        return _Differences(places, episodes, logged - centre, drawn - centre)

    def _drawn(self, states: Tensor) -> Tensor:
        uniform = torch.from_numpy(self.rng.random(len(states)))
        with one_blas_thread():
            return self.actions.standardised(self.target.act(states, self.rng, uniform))

    def _is_fair(self, is_own: Tensor, at_opening: Tensor) -> bool:
        """Tell whether the like episodes were set apart before anything happened in them.

        A policy may differ from the logger only in some states. The like episodes are then those
        that started elsewhere, or kept away from there by luck.
        """
        # Of those that begin alike and part later, half score below 0 at first, or all exactly 0.
        parting = (1 - at_opening[~is_own].sign()).sum()
        if parting > _MOST_PARTING * is_own.sum():
            return False
        starts = self.steps.states[self.episodes.firsts]
        sides = is_own.double() - is_own.double().mean()
        return not _any_is_sure(sides[:, None], starts - starts.mean(dim=0))

    def _are_alike(self, own: _Differences) -> bool:
        """Test all their steps together, which shows far smaller differences."""
        sizes = torch.column_stack([own.log_ratios, own.excesses])
        states = self._states_at(own.places)
        by_episode = 1 / torch.bincount(own.episodes)[own.episodes, None].double()
        return not (
            _any_is_sure(sizes, pad(by_episode, (1, 0), value=1))
            or _any_is_sure(own.shifts, torch.ones_like(by_episode))
            or _any_is_sure(own.shifts, states - states.mean(dim=0))
        )


def _any_is_sure(left: Tensor, right: Tensor) -> bool:
    """Tell whether the sum of products of any two columns is beyond chance. Both are (N, ...)."""
    errors = ((left.T @ right) / (left.square().T @ right.square()).sqrt()).nan_to_num(0)
    return bool(errors.abs().max() > -ndtri((1 - REJECT) / 2 / errors.numel()))
