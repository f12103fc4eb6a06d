"""Some rows of a log, in the form in which estimators read them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer._hashing import Hashes, hash_rows
from tdformer.logs.boundaries import positions
from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.notes import Note
from tdformer.logs.states import StateSchema
from tdformer.logs.trajectories import Trajectories

# The key of the logged actions among a piece's columns. No column of a log can have it.
ACTIONS = "\0actions"


@dataclass(frozen=True, eq=False)
class Piece:
    """Each row knows where it stands in the log, so any selection of rows is a piece too.

    Attributes:
        next_states: NaN where the log does not say.
        last: the row ends its episode, or as much of a long episode as was read with it.
        jumps: its next state is not the state of the following row.
        row: its number in the log, the same however the log is cut into pieces.
        episode: the `row` of its episode's first step.
        step: counted from there.
        group: a hash of its independent unit. None if that is the episode.
        columns: the kept columns, and the actions.
        next_columns: those of the following row, which mean nothing after a `last` one.
    """

    states: Floats
    next_states: Floats
    rewards: Floats
    terminated: Flags
    last: Flags
    jumps: Flags
    row: Integers
    episode: Integers
    step: Integers
    group: Hashes | None
    columns: dict[str, NDArray[Any]]
    next_columns: dict[str, NDArray[Any]]
    schema: StateSchema
    action_labels: tuple[Any, ...] | None
    notes: tuple[Note, ...]

    @classmethod
    def of(cls, log: Trajectories, row: Integers, steps_before: int = 0) -> "Piece":
        """With `steps_before`, the log is a later part of one long episode."""
        last, groups = log.terminated | log.truncated, log._origin.groups
        within = positions(last)
        columns = dict(log.columns) | ({} if log.actions is None else {ACTIONS: log.actions})
        return cls(
            log.observations,
            log.next_observations,
            log.rewards,
            log.terminated,
            last,
            log._jumps,
            row,
            row[np.arange(len(row)) - within] - steps_before,
            within + steps_before,
            None if groups is None else hash_rows(groups),
            columns,
            {name: np.roll(column, -1, axis=0) for name, column in columns.items()},
            log._schema,
            log.action_labels,
            log._notes,
        )

    @staticmethod
    def concatenate(pieces: Sequence["Piece"]) -> "Piece":
        def joined(parts: list[Any]) -> Any:
            if isinstance(parts[0], dict):
                return {name: joined([part[name] for part in parts]) for name in parts[0]}
            return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else parts[0]

        return Piece(**joined([vars(piece) for piece in pieces]))

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, rows: Flags | Integers | slice) -> "Piece":
        def cut(part: Any) -> Any:
            if isinstance(part, dict):
                return {name: cut(each) for name, each in part.items()}
            return part[rows] if isinstance(part, np.ndarray) else part

        return Piece(**cut(vars(self)))

    @property
    def has_outcome(self) -> Flags:
        """False for the last row of a cut-off episode, if the log has no state after it."""
        return self.terminated | ~np.isnan(self.next_states[:, 0])

    def recoded(self, schema: StateSchema) -> "Piece":
        """With the codes that another schema gives its labels."""
        if schema == self.schema:
            return self
        now, after = (schema.recode(x, self.schema) for x in (self.states, self.next_states))
        return replace(self, states=now, next_states=after, schema=schema)
