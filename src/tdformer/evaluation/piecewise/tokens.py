"""A piece as tokens. Units and folds come from hashes, so where the log was cut does not matter."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from tdformer._hashing import Hashes, hash_rows, scramble
from tdformer.evaluation.anchors import Anchors, episode_starts, episode_tails
from tdformer.evaluation.context import FOLDS, Layout, tokens_of
from tdformer.evaluation.settings import Settings
from tdformer.logs.columns import Integers
from tdformer.logs.episodes import positions
from tdformer.logs.states import StateSchema
from tdformer.logs.streaming.pieces import Piece
from tdformer.logs.streaming.plan import STRETCH

# More groups than this share units. A unit is then a batch of them, and as independent.
UNITS = 2**14
_GROUPS_TO_FILL_FOLDS = 30


@dataclass(frozen=True)
class Dealer:
    """`rows_before` are those of earlier logs, and `groups` counts theirs too."""

    settings: Settings
    schema: StateSchema
    rows_before: int
    groups: int = 0

    @property
    def units_are_groups(self) -> bool:
        return self.groups >= FOLDS

    def folds(self, group: Hashes, stretch: Hashes) -> Integers:
        return _unit(group if self.groups >= _GROUPS_TO_FILL_FOLDS else stretch) % FOLDS

    def units(self, group: Hashes, stretch: Hashes) -> Integers:
        return _unit(group if self.units_are_groups else stretch)


def _unit(hashes: Hashes) -> Integers:
    return (hashes % np.uint64(UNITS)).astype(np.int64)


class Tokens:
    """Per row, hashes of its `group`, of its `stretch` of an episode, and of its `own`."""

    def __init__(self, piece: Piece, dealer: Dealer) -> None:
        log, settings = piece.log, dealer.settings
        if log._schema != dealer.schema:
            now, after = (
                dealer.schema.recode(states, log._schema)
                for states in (log.observations, log.next_observations)
            )
            log = replace(log, observations=now, next_observations=after)
        self.log, self._settings, self._starts_here = log, settings, not piece.steps_before

        within = positions(log.terminated | log.truncated)
        self.step = within + piece.steps_before
        first_rows = log._origin.rows[np.arange(len(log)) - within]
        episode = first_rows - piece.steps_before + dealer.rows_before
        names = log._origin.groups
        self.group = scramble(episode if names is None else hash_rows(names), settings.seed)
        self.stretch = scramble(episode + self.step // STRETCH * STRETCH, settings.seed)
        self.own = scramble(episode + self.step, settings.seed + 1)

        fold, breaks = dealer.folds(self.group, self.stretch), (self.step + 1) % STRETCH == 0
        self.context, token, self.row = tokens_of(
            log, settings.gamma, fold, FOLDS, breaks, settings.device
        )
        unit = torch.from_numpy(dealer.units(self.group, self.stretch)[self.row])
        self.layout = Layout(torch.from_numpy(token), unit, dealer.units_are_groups)

    @cached_property
    def starts(self) -> Anchors:
        found = episode_starts(self.log, self.context, self.layout, self._settings.stages)
        return self._if_started_here(found)

    @cached_property
    def tails(self) -> Anchors:
        gamma, horizon = self._settings.gamma, self._settings.stages
        found = episode_tails(self.log, self.context, self.layout, gamma, horizon)
        return self._if_started_here(found)

    def _if_started_here(self, anchors: Anchors) -> Anchors:
        return anchors.among(None if self._starts_here else torch.zeros(1, dtype=torch.bool))
