"""A fitted model with its log, and other logs as that model reads them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.fit.fit import Fit
from tdformer.logs import keeping
from tdformer.logs.columns.states import UNKNOWN_CATEGORY, StateSchema
from tdformer.logs.joining import action_names
from tdformer.logs.streaming.history import with_clocks
from tdformer.logs.streaming.piece import Piece
from tdformer.logs.streaming.pieces import MemoryPieces
from tdformer.logs.trajectories import Trajectories
from tdformer.support.messages import InputError, listed, option, quoted
from tdformer.transitions.actions import ActionSpace
from tdformer.transitions.table import StateTable
from tdformer.world.base import Model
from tdformer.world.counts import CountedModel
from tdformer.world.learned.model import LearnedModel
from tdformer.world.steps import Steps
from tdformer.world.tracks import Column, columns_of


@dataclass(frozen=True, eq=False)
class Subject:
    """The subject of simulations and backtests. `whole` gives the fit's log, in memory."""

    fit: Fit
    whole: Callable[[], MemoryPieces]

    @property
    def learned(self) -> LearnedModel | None:
        """Return the learned model. Discrete states and actions have none, but are counted."""
        return None if self.fit.ground.counts_pairs else self.fit.process.model

    @cached_property
    def model(self) -> Model:
        """Return the model to run. Any exogenous columns follow its own log."""
        if self.learned:
            return self.fit.process.drawing_model.in_doubt()
        return self.counts_of(self.steps)

    def counts_of(self, steps: Steps) -> CountedModel:
        table = StateTable.scaled(StateTable.of(steps.states).rows, self.schema)
        return CountedModel(steps, table, self.actions.width)

    @cached_property
    def columns(self) -> list[Column]:
        """Return the columns of an observation, and then those of an action."""
        return columns_of(self.schema, self.actions, self.fit.parts.source.roles)

    @property
    def steps(self) -> Steps:
        """Return the steps that the model was fitted to."""
        return self.fit.process.material.steps

    @property
    def schema(self) -> StateSchema:
        return self.fit.log.schema

    @property
    def names(self) -> tuple[str, ...]:
        """Return the columns of one observation."""
        return self.schema.names[: self.schema.width]

    @property
    def actions(self) -> ActionSpace:
        return self.fit.process.material.spaces.actions

    @property
    def exogenous(self) -> Tensor:
        """Return the places of the exogenous columns in an observation."""
        return self.learned.exogenous if self.learned else torch.arange(0)

    @property
    def has_reward(self) -> bool:
        return self.fit.parts.source.has_reward

    def logged_starts(self, count: int, rng: np.random.Generator) -> Tensor:
        """Draw rows of the steps at which episodes start. In a long run they are all along it."""
        starts = self.fit.process.logged_starts
        if not len(starts):
            return torch.from_numpy(rng.choice(len(self.steps), count))
        chances = starts.weights / starts.weights.sum()
        return starts.rows[rng.choice(len(starts), count, p=chances)]

    def steps_of(self, log: Any) -> Steps:
        """Return the steps of another log, which is read as the model's own was."""
        return self._as_steps(self._rows_of(log))

    def steps_up_to_end_of(self, log: Any) -> Steps:
        """Return the steps of a log's last episode, and last a stand-in for its last row's."""
        rows = self._rows_of(log)
        rows = rows[rows.episode == rows.episode[-1]]
        next_states = np.vstack([rows.next_states[:-1], rows.states[-1:]])
        return self._as_steps(replace(rows, next_states=next_states))

    def _rows_of(self, log: Any) -> Piece:
        own = self.whole()
        other = keeping.read_like(own, log)
        own.log._schema.admitting(other._schema, new_labels=True)  # it refuses other columns
        _require_same_actions(own.log, other)
        pieces = replace(own, log=other, added=())
        added = {field.name for field in own.added}
        fields = tuple(field for field in pieces.for_policies().added if field.name in added)
        rows = replace(pieces, added=fields).whole()
        rows = rows.recoded(replace(self.schema, clocks=(), clock_limit=0))
        for place, name in enumerate(self.names):
            if self.schema.labels_at(place) and (rows.states[:, place] == UNKNOWN_CATEGORY).any():
                raise InputError(
                    f"In this log, {quoted(name)} has a label that the model has never seen. Leave "
                    "out those episodes, or fit the model to a log that has it."
                )
        return with_clocks(self.schema, rows) if self.schema.clocks else rows

    def _as_steps(self, rows: Piece) -> Steps:
        return Steps.of(rows, np.zeros(len(rows), np.int8), self.actions)


def _require_same_actions(own: Trajectories, other: Trajectories) -> None:
    """Several action columns must have the same names, in the same order."""

    def columns_of(log: Trajectories) -> list[str]:
        named = log._origin.options.get("action")
        return action_names(log) if named is None or isinstance(named, str) else list(named)

    wanted = columns_of(own)
    if other.actions is None or (len(wanted) > 1 and columns_of(other) != wanted):
        raise InputError(
            f"The model needs a log with the actions {listed(wanted)}, in that order. Name them "
            f"with {option('action')}."
        )
