"""Put rows in order, cut them into episodes, and tell terminations from time limits."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tdformer._messages import Caveat, option, quoted
from tdformer.logs.columns import Columns, Flags, Floats, Integers
from tdformer.logs.roles import Roles

Ends = Literal["terminated", "truncated"]

# Natural endings often share a length below this, and time limits are rarely so short.
_SHORTEST_TIME_LIMIT = 10


@dataclass
class EpisodeSplitter:
    """Call `order`, then `split`. What had to be assumed is added to the two lists."""

    columns: Columns
    roles: Roles
    assumptions: list[str]
    caveats: list[Caveat]
    order: Integers = field(init=False)
    _new_id: Flags = field(init=False)

    def __post_init__(self) -> None:
        self._sort_rows()

    def codes(self, name: str) -> Integers:
        labels = self.columns.single(name, self.columns.labels(name))
        return np.unique(labels, return_inverse=True)[1]

    def split(
        self, jumps: Flags, ends: Ends | None, time_limit: int | None, ends_named: bool
    ) -> tuple[Flags, Flags]:
        """Per sorted row: whether it is an episode's last, and whether the episode terminated.

        `jumps` marks rows whose logged next state is not the state of the row after them.
        """
        roles = self.roles
        terminated, truncated, done = map(
            self._flag, (roles.terminated, roles.truncated, roles.done)
        )
        if roles.terminated is None:
            terminated = done & ~truncated
        last = np.append(self._new_id[1:], True) | self._flag(roles.boundary)
        last |= self._flagged_ends(terminated | truncated | done, last)
        last |= self._unmarked_ends(jumps & ~last)
        if time_limit is not None and not (roles.episode or roles.step or roles.boundary):
            last |= (positions(last) + 1) % time_limit == 0
        length = positions(last) + 1

        single_flag = sum(map(bool, (roles.terminated, roles.truncated, roles.done))) == 1
        if ends is not None:
            terminated = last & (ends == "terminated")
        elif not (roles.terminated or roles.truncated or roles.done):
            terminated = last & self._unflagged_ends_terminate(length[last], time_limit)
        elif single_flag and not (roles.truncated or roles.boundary or ends_named or time_limit):
            self._check_for_time_limit(length[last & terminated], int(length.max()))
        if time_limit is not None:
            terminated = terminated & (length < time_limit)
        return last, terminated & last

    def _sort_rows(self) -> None:
        columns, roles = self.columns, self.roles
        rows = len(columns.array(roles.reward))
        steps = columns.single(roles.step, columns.numbers(roles.step)) if roles.step else None
        if roles.episode:
            ids = self.codes(roles.episode)
        elif steps is not None and len(np.unique(steps)) < rows:
            ids = np.cumsum(np.append(False, np.diff(steps) <= 0))
            self.assumptions.append(f"An episode starts wherever {quoted(roles.step)} restarts.")
        else:
            ids = np.zeros(rows, np.int64)
        # Episodes are often numbered afresh within each group.
        groups = self.codes(roles.group) if roles.group else np.zeros(rows, np.int64)
        position = np.arange(rows) if steps is None else steps
        self.order = np.lexsort((position, ids, groups))
        changes = (np.diff(ids[self.order]) != 0) | (np.diff(groups[self.order]) != 0)
        self._new_id = np.append(True, changes)
        if steps is not None:
            self._check_steps(steps[self.order])

    def _check_steps(self, steps: Floats) -> None:
        rows = np.flatnonzero(~self._new_id)
        strides = steps[rows] - steps[rows - 1]
        name = quoted(self.roles.step)
        if (repeats := rows[strides == 0]).size:
            self.columns.refuse(
                f"{self.columns.row(self.order[repeats[0]])} repeats {name} = "
                f"{steps[repeats[0]]:g} within one episode",
                f"Remove repeated rows, or name the columns that tell them apart with "
                f"{option('episode')} and {option('group')}",
            )
        counts_steps = rows.size and np.median(strides) == 1 and np.all(steps == steps.round())
        if counts_steps and (gaps := rows[strides > 1]).size:
            message = (
                f"{name} skips steps in {gaps.size:,} places, first before "
                f"{self.columns.row(self.order[gaps[0]])}. The rows around a gap were treated as "
                "consecutive; restore the missing rows or remove those episodes."
            )
            self.caveats.append(Caveat("missing_steps", message))

    def _flag(self, name: str | None) -> Flags:
        return self.columns.flags(name)[self.order] if name else np.zeros(len(self.order), bool)

    def _flagged_ends(self, flagged: Flags, last: Flags) -> Flags:
        """The flags that end an episode, given the `last` rows that are known without them."""
        early = flagged & ~last
        if not early.any() or not (self.roles.episode or self.roles.boundary):
            return flagged
        if self.roles.boundary:
            self.assumptions.append(
                f"Episodes end where {quoted(self.roles.boundary)} says. The end flags on "
                f"{early.sum():,} earlier rows were ignored."
            )
            return flagged & last
        # A flag that stays on until the id changes marks one end, not several.
        repeated = early & np.append(flagged[1:], False)
        message = (
            f"{early.sum():,} rows have an end flag although their {quoted(self.roles.episode)} "
            f"goes on, first {self.columns.row(self.order[early.argmax()])}. Each run of flagged "
            "rows was taken as one end, at its last row. Flag only the last row of each episode."
        )
        self.caveats.append(Caveat("early_end_flags", message))
        return np.where(repeated, False, flagged)

    def _unmarked_ends(self, jumps: Flags) -> Flags:
        if not jumps.any():
            return jumps
        found = (
            f"In {jumps.sum():,} rows, first {self.columns.row(self.order[jumps.argmax()])}, the "
            "next state is not the state of the following row"
        )
        if self.roles.episode:
            message = f"{found}. Check that the next-state columns are right and no row is missing."
            self.caveats.append(Caveat("broken_episodes", message))
            return np.zeros_like(jumps)
        if jumps.mean() > 0.25:
            message = (
                f"{found}, so the rows seem to be out of order and the start states are unknown. "
                f"Add {option('episode')} and {option('step')} columns, or give "
                f"{option('start_states')}."
            )
            self.caveats.append(Caveat("unordered_rows", message))
        else:
            self.assumptions.append(f"{found}. An episode is taken to end there.")
        return jumps

    def _unflagged_ends_terminate(self, lengths: Integers, time_limit: int | None) -> bool:
        if len(lengths) == 1:
            self.assumptions.append("No column marks an end, so the log is one run, cut off.")
            return False
        if time_limit is not None:
            return bool(self.roles.episode or self.roles.step or self.roles.boundary)
        # The last episode may be short only because the log stops.
        terminate = len(np.unique(lengths[:-1] if len(lengths) > 2 else lengths)) > 1
        guess = "terminations, as lengths vary" if terminate else "cut-offs, as lengths are equal"
        message = (
            f"No column says how episodes end; the ends were taken as {guess}. Say which with "
            f"{option('terminated')}, {option('ends')} or {option('time_limit')}."
        )
        self.caveats.append(Caveat("assumed_ends", message))
        return terminate

    def _check_for_time_limit(self, lengths: Integers, longest: int) -> None:
        name = quoted(self.roles.terminated or self.roles.done)
        self.assumptions.append(f"{name} is the only end flag, and is taken to mean termination.")
        at_limit = int(np.sum(lengths == longest))
        just_short = int(np.sum(lengths >= longest - 3)) - at_limit
        piled_up = at_limit >= 3 + 2 * just_short or at_limit == len(lengths) > 1
        if piled_up and longest >= _SHORTEST_TIME_LIMIT:
            message = (
                f"{at_limit:,} episodes end at exactly {longest:,} steps, which looks like a time "
                f"limit, but {name} was taken to mean termination. If it is one, give "
                f"time_limit={longest} (--time-limit {longest}); if not, name the column with "
                f"{option('terminated')}."
            )
            self.caveats.append(Caveat("possible_time_limit", message))


def positions(last: Flags) -> Integers:
    """Each row's step within its episode, from the flags on the episodes' last rows."""
    rows = np.arange(len(last))
    return rows - np.maximum.accumulate(np.where(np.append(True, last[:-1]), rows, 0))
