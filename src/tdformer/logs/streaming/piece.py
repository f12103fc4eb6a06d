"""Some rows of a log, in the form in which estimators read them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.episodes.boundaries import elapsed, positions
from tdformer.logs.notes import Note
from tdformer.logs.trajectories import Trajectories
from tdformer.support.hashing import Hashes, hash_rows

# Keys among a piece's columns, which no column of a log can have.
ACTIONS, LOG_PROPENSITIES = "\0actions", "\0propensities"
WEIGHTS, CENSORED = "\0weights", "\0censored"
RESUMES = "\0resumes"  # if the log was split: the row is a start only since a break precedes it
SPARE, OUTCOME = "\0spare ", "\0outcome "  # and then the column's name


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
        duration, elapsed: the time that it takes, and that since then, in the discount's units.
        group: a hash of its independent unit. None if that is the episode.
        columns: the kept columns, and those under the keys above.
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
    duration: Floats
    elapsed: Floats
    group: Hashes | None
    columns: dict[str, NDArray[Any]]
    next_columns: dict[str, NDArray[Any]]
    schema: StateSchema
    action_labels: tuple[Any, ...] | None
    notes: tuple[Note, ...]

    @classmethod
    def of(cls, log: Trajectories, row: Integers, steps_before: int = 0) -> "Piece":
        """Make a piece of a log.

        With `steps_before`, the log is a later part of one long episode.
        """
        last, groups = log.terminated | log.truncated, log._origin.groups
        within = positions(last)
        own = {ACTIONS: log.actions, LOG_PROPENSITIES: log._log_propensities}
        own |= {WEIGHTS: log._weights, CENSORED: log._censored, RESUMES: log._resumes}
        own |= {SPARE + name: cells for name, cells in log._spare.items()}
        own |= {OUTCOME + name: cells for name, cells in log._outcomes.items()}
        columns = dict(log.columns) | {key: x for key, x in own.items() if x is not None}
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
            log._durations,
            elapsed(log._durations, within) + steps_before,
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

        return Piece(**joined([piece._parts() for piece in pieces]))

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, rows: Flags | Integers | slice) -> "Piece":
        def cut(part: Any) -> Any:
            if isinstance(part, dict):
                return {name: cut(each) for name, each in part.items()}
            return part[rows] if isinstance(part, np.ndarray) else part

        return Piece(**cut(self._parts()))

    @property
    def has_outcome(self) -> Flags:
        """Flag all rows but the last of each cut-off episode that has no state after it."""
        return self.terminated | ~np.isnan(self.next_states[:, 0])

    @property
    def lacks_next_state(self) -> Flags:
        """Return the rows whose reward is known, and not the state that followed."""
        return np.asarray(~self.has_outcome & ~self.columns.get(CENSORED, np.False_))

    @property
    def is_followed(self) -> Flags:
        """Return the rows whose episode goes on in the piece's next row."""
        follows = (np.diff(self.episode) == 0) & (np.diff(self.step) == 1)
        return np.asarray(~self.last & np.append(follows, False)[: len(self)])

    @property
    def final_states(self) -> Floats:
        """Return the next states that are not also the state of a row."""
        return self.next_states[(self.last | self.jumps) & self.has_outcome & ~self.terminated]

    @cached_property
    def state_hashes(self) -> Hashes:
        return hash_rows(self.states) if len(self) else np.zeros(0, np.uint64)

    @property
    def outcomes(self) -> dict[str, Floats]:
        named = self.columns.items()
        return {key.removeprefix(OUTCOME): x for key, x in named if key.startswith(OUTCOME)}

    @property
    def amounts(self) -> Floats:
        """Each row has its reward and then its further outcomes, (rows, amounts)."""
        return np.column_stack([self.rewards, *self.outcomes.values()])

    def discounted(self, gamma: float, horizon: int | None) -> Floats:
        """Return each row's part in its episode's sum of each of the `amounts`."""
        counted = gamma**self.elapsed * (self.step < (horizon or np.inf))
        return np.asarray(self.amounts * counted[:, None])

    def _parts(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def recoded(self, schema: StateSchema) -> "Piece":
        """Return the piece with the codes that another schema gives its labels."""
        if schema == self.schema:
            return self
        now, after = (schema.recode(x, self.schema) for x in (self.states, self.next_states))
        return replace(self, states=now, next_states=after, schema=schema)


@dataclass(frozen=True)
class Drawn:
    """`Drawn` has the rows with the lowest hashes, which are the same sample on any machine."""

    hashes: Hashes
    rows: Piece
    most: int

    @classmethod
    def of(cls, hashes: Hashes, rows: Piece, among: Integers, most: int) -> "Drawn":
        chosen = among[np.argsort(hashes[among], kind="stable")[:most]]
        return cls(hashes[chosen], rows[chosen], most)

    def __add__(self, other: "Drawn") -> "Drawn":
        hashes, rows = np.r_[self.hashes, other.hashes], Piece.concatenate([self.rows, other.rows])
        return self.of(hashes, rows, np.arange(len(hashes)), self.most)
