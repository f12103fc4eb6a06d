"""Cut sorted rows into episodes, and tell terminations from time limits."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import bdtrc

from tdformer._messages import Caveat, option, quoted
from tdformer.logs.columns import Columns, Flags, Floats, Integers
from tdformer.logs.ordering import Ordering
from tdformer.logs.roles import Roles

Ends = Literal["terminated", "truncated"]

# Natural endings often share a length below this, and time limits are rarely so short.
_SHORTEST_TIME_LIMIT = 10


@dataclass(frozen=True)
class Excerpt:
    """What some rows cannot tell of the log that they are from.

    Attributes:
        lengths: of its episodes. Of many, the least, the most, and that of the last one will do.
        is_last: the log ends with these rows.
        ends_midway: their last episode goes on after them.
    """

    lengths: Integers
    is_last: bool
    ends_midway: bool


@dataclass
class EpisodeSplitter:
    """What had to be assumed is added to the two lists."""

    columns: Columns
    roles: Roles
    ordering: Ordering
    assumptions: list[str]
    caveats: list[Caveat]
    excerpt: Excerpt | None = None

    def split(self, jumps: Flags, ends: Ends | None, time_limit: int | None) -> tuple[Flags, Flags]:
        """Per sorted row: whether it is an episode's last, and whether the episode terminated.

        `jumps` marks rows whose logged next state is not the state of the row after them.
        """
        roles = self.roles
        terminated, truncated, done = map(
            self._flag, (roles.terminated, roles.truncated, roles.done)
        )
        if roles.terminated is None:
            terminated = done & ~truncated
        last = np.append(self.ordering.new_id[1:], True) | self._flag(roles.boundary)
        last |= self._flagged_ends(terminated | truncated | done, last)
        last |= self._unmarked_ends(jumps & ~last)
        if time_limit is not None and not (roles.episode or roles.step or roles.boundary):
            last |= (positions(last) + 1) % time_limit == 0
        length = positions(last) + 1

        if ends is not None:
            terminated = last & (ends == "terminated")
        elif not (roles.terminated or roles.truncated or roles.done):
            lengths = self.excerpt.lengths if self.excerpt else length[last]
            terminated = last & self._unflagged_ends_terminate(lengths, time_limit)
        elif not (roles.terminated or roles.done):
            terminated = self._ends_that_are_no_cut_offs(last & ~truncated)
        elif not (roles.boundary or time_limit or "terminated" in roles.named):
            name = quoted(roles.terminated or roles.done)
            alone = not (roles.truncated or (roles.terminated and roles.done))
            if alone:
                self.assumptions.append(
                    f"{name} is the only end flag, and is read as termination. If episodes also "
                    f"had a time limit, give it with {option('time_limit')}."
                )
            if alone or (terminated & truncated).any():
                self._check_for_time_limit(name, length[last & terminated], int(length.max()))
        if time_limit is not None:
            terminated = terminated & (length < time_limit)
        return last, terminated & last

    def _first(self, marked: Flags) -> str:
        return self.columns.row(self.ordering.rows[marked.argmax()])

    def _flag(self, name: str | None) -> Flags:
        return (
            self.columns.flags(name)[self.ordering.rows]
            if name
            else np.zeros(len(self.ordering.rows), bool)
        )

    def _flagged_ends(self, flagged: Flags, last: Flags) -> Flags:
        """The flags that end an episode, given the `last` rows that are known without them."""
        early = flagged & ~last
        if not early.any() or not (self.roles.episode or self.roles.boundary):
            return flagged
        if self.roles.boundary:
            message = (
                f"Episodes end where {quoted(self.roles.boundary)} says, so the end flags on "
                f"{early.sum():,} earlier rows were ignored, first {self._first(early)}. Flag only "
                "the last row of each episode."
            )
            self.caveats.append(Caveat("early_end_flags", message))
            return flagged & last
        # A flag that stays on until the id changes marks one end, not several.
        repeated = early & np.append(flagged[1:], False)
        message = (
            f"{early.sum():,} rows have an end flag although their {quoted(self.roles.episode)} "
            f"goes on, first {self._first(early)}. Each run of flagged "
            "rows was taken as one end, at its last row. Flag only the last row of each episode."
        )
        self.caveats.append(Caveat("early_end_flags", message))
        return np.where(repeated, False, flagged)

    def _unmarked_ends(self, jumps: Flags) -> Flags:
        if not jumps.any():
            return jumps
        found = (
            f"In {jumps.sum():,} rows, first {self._first(jumps)}, the "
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

    def _ends_that_are_no_cut_offs(self, ends: Flags) -> Flags:
        if not self.excerpt or self.excerpt.is_last or self.excerpt.ends_midway:
            ends[-1] = False  # the log may just stop there
        if ends.any():
            message = (
                f"{ends.sum():,} episodes end without {quoted(self.roles.truncated)}, and no "
                "column marks terminations, so they were taken as terminated. Name one with "
                f"{option('terminated')}, or give {option('ends')}."
            )
            self.caveats.append(Caveat("assumed_ends", message))
        return ends

    def _check_for_time_limit(self, name: str, lengths: Integers, longest: int) -> None:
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


def check_unused_rewards(rewards: Floats, last: Flags, unused: Flags) -> list[Caveat]:
    """Doubt a log whose `unused` last rows hold a final score, which state values would miss."""
    changes, inner = np.abs(np.diff(rewards)), ~last[:-1]
    usual, final = changes[inner & ~unused[1:]], changes[inner & unused[1:]]
    if not (usual.size and final.size):
        return []
    threshold = 3 * np.sqrt(np.mean(usual**2))
    chance = min(1.0, (np.sum(usual > threshold) + 1) / usual.size)
    if bdtrc(np.sum(final > threshold) - 1, final.size, chance) > 1e-5:
        return []
    message = (
        "The rewards on the last rows of cut-off episodes are unlike the others, and state values "
        "leave them out because those rows have no next state. If they are a final score, give "
        "ends='terminated' (--ends terminated) and put the step in the state."
    )
    return [Caveat("unused_final_rewards", message)]


def positions(last: Flags) -> Integers:
    """Each row's step within its episode, from the flags on the episodes' last rows."""
    rows = np.arange(len(last))
    return rows - np.maximum.accumulate(np.where(np.append(True, last[:-1]), rows, 0))
