"""Resets that leak into a log: rows that belong to no episode, and ends in the wrong place."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import bdtrc

from tdformer.logs.columns import Flags, Floats
from tdformer.logs.columns.roles import Roles
from tdformer.logs.columns.table import Columns
from tdformer.logs.episodes.boundaries import counts_off_time_limits, differ, positions
from tdformer.logs.episodes.leaps import Leaps
from tdformer.logs.episodes.ordering import Ordering
from tdformer.logs.notes import Note
from tdformer.support.messages import quoted

# Each is also the note that says how it was read. The first four leave rows out.
KINDS = (
    "padding",  # an episode's last row is repeated
    "lingering",  # a termination stays flagged for some rows
    "lingering_to_time_out",  # the run goes on after it, until a time limit
    "idle_rows",  # a row leads from each final state to the next start
    "reset_as_next_state",  # a last row's next state is the next start
    "stale_flags",  # cut-offs are flagged where there are none
)
JUDGED_ROWS = 2**15
_NEARLY_ALL, _LEAST = 0.9, 3


@dataclass(frozen=True, eq=False)
class Rows:
    """`Rows` are a log's rows in order, as they were logged.

    `logged` are the next states, if it has them.
    """

    states: Floats
    logged: Floats | None
    rewards: Floats
    terminal: Flags
    cut_off: Flags
    new_id: Flags

    @classmethod
    def of(
        cls,
        columns: Columns,
        roles: Roles,
        ordering: Ordering,
        states: Floats,
        logged: Floats | None,
    ) -> "Rows":
        terminated, truncated, done = (
            columns.flags(name)[ordering.rows] if name else np.zeros(len(states), bool)
            for name in (roles.terminated, roles.truncated, roles.done)
        )
        terminal = terminated if roles.terminated else done & ~truncated
        rewards = columns.amounts(roles.reward)[ordering.rows]
        return cls(states, logged, rewards, terminal, truncated | done & ~terminal, ordering.new_id)

    def head(self, count: int = JUDGED_ROWS) -> "Rows":
        parts = (getattr(self, name) for name in self.__dataclass_fields__)
        return Rows(*(None if x is None else x[:count] for x in parts))  # type: ignore[arg-type]

    def left_out(self, kind: str) -> Flags:
        """Return the rows that belong to no episode."""
        if kind == "padding":
            return _after(self.flagged) & self.flagged & _after(self.repeats) & ~self.new_id
        if kind == "lingering":
            return _after(self.terminal & ~self.cut_off) & self.terminal & ~self.new_id
        if kind == "lingering_to_time_out":
            steps = positions(self.cut_off | _before(self.new_id))
            seen = np.cumsum(self.terminal, dtype=np.int64) - self.terminal.astype(np.int64)
            return np.asarray(seen > seen[np.arange(len(seen)) - steps])
        idle = _after(self.flagged & self.goes_on) & (self.rewards == 0) & ~self.flagged
        return np.asarray(idle & (kind == "idle_rows"))

    @cached_property
    def flagged(self) -> Flags:
        return self.terminal | self.cut_off

    @cached_property
    def following(self) -> Floats:
        return np.roll(self.states, -1, axis=0)

    @cached_property
    def goes_on(self) -> Flags:
        """Flag the rows whose step, as far as the log says, led to the following row's state."""
        if self.logged is None:
            return np.ones(len(self.states), bool)
        return ~differ(self.logged, self.following) & np.isfinite(self.logged).all(axis=1)

    @cached_property
    def repeats(self) -> Flags:
        """The following row is the same."""
        same_pay = self.rewards == np.roll(self.rewards, -1)
        return np.asarray((self.states == self.following).all(1) & same_pay)

    @cached_property
    def leaps(self) -> Leaps:
        """Return the leaps from each row to the following one."""
        ends = self.flagged | _before(self.new_id)
        usual = ~(ends | _after(ends) | _before(ends)) & self.goes_on
        usual[-1] = False
        return Leaps(self.states, self.following, usual)


def diagnose(
    rows: Rows, columns: Columns, roles: Roles, limit: int | None, judged: int = JUDGED_ROWS
) -> str | Note | None:
    """Return the kind of leak that the log shows, or a warning if there are signs of one."""
    if roles.one_step or roles.boundary or roles.start or len(rows.states) < 2 * _LEAST:
        return None
    found = _after_terminations(rows, roles)
    return (
        found
        or _at_ends(head := rows.head(judged), roles)
        or _out_of_step(head, columns, roles, limit)
    )


def mended(rows: Rows, columns: Columns, roles: Roles, ordering: Ordering) -> tuple[Columns, Roles]:
    """Leave out the rows and flags of the `roles.leak`. The rest stay in the source's order."""
    assert roles.leak
    if roles.leak == "stale_flags":
        columns.notes.append(Note(roles.leak, (quoted(roles.truncated),)))
        return columns, replace(roles, truncated=None)
    if not (left_out := rows.left_out(roles.leak)).any():
        return columns, roles
    first = columns.row(int(ordering.rows[left_out.argmax()]))
    columns.notes.append(Note(roles.leak, rows=int(left_out.sum()), example=first))
    return columns.select(np.sort(ordering.rows[~left_out]), {}), roles


def _after_terminations(rows: Rows, roles: Roles) -> str | Note | None:
    flagged, terminal = rows.flagged, rows.terminal & ~rows.cut_off
    # An end of several steps, at once followed by another: a short episode, or none at all.
    ends = flagged & ~_after(flagged) & ~rows.new_id
    twice, starts = ends & _before(flagged), flagged & ~_before(flagged)
    twice &= ~_before(rows.new_id)  # a row with an id of its own is an episode, and no padding
    starts[-1] = False
    if _nearly_all(rows.repeats[twice], 1) and 2 * rows.repeats[starts].sum() <= starts.sum():
        return "padding" if (twice & rows.repeats).sum() + flagged.sum() > 2 * ends.sum() else None
    twice &= terminal & _before(rows.terminal & ~rows.new_id)
    if roles.episode:
        run_ends = np.append(rows.new_id[1:], True)
        stays_on = not (terminal & ~run_ends & ~_before(rows.terminal)).any()
        # A flag that is on from an episode's first row tells its outcome, and not its end.
        outcomes = terminal & rows.new_id & ~run_ends
        return "lingering" if stays_on and twice.sum() > outcomes.sum() else None
    if not terminal.any():
        return None

    leaps, gaps = rows.head().leaps, np.diff(np.flatnonzero(rows.cut_off), prepend=-1)
    judged, cut_offs = slice(JUDGED_ROWS), rows.cut_off & (np.arange(len(ends)) < len(ends) - 1)
    if len(gaps) >= _LEAST and _nearly_all(gaps == np.median(gaps)):
        # Where an episode surely starts, it rarely ends at once.
        chance = (_before(rows.terminal)[cut_offs].sum() + 1) / (cut_offs.sum() + 1)
        firsts = int((ends & terminal).sum())
        by_flags = twice.sum() > firsts / 2 and bdtrc(twice.sum() - 1, firsts, chance) < 1e-3
        by_states = leaps.seldom_at(terminal[judged]) and leaps.mostly_at(cut_offs[judged])
        if by_flags or (by_states and firsts >= _LEAST):
            return "lingering_to_time_out"
    if twice.sum() < _LEAST or leaps.mostly_at(twice[judged]) or 2 * rows.goes_on[twice].mean() < 1:
        return None
    if leaps.seldom_at(twice[judged]) and leaps.mostly_at(starts[judged]):
        return "lingering"
    is_odd = _nearly_all(twice[ends & terminal], 10) and "terminated" not in roles.named
    return (
        Note("lingering_terminals", (quoted(roles.terminated or roles.done),)) if is_odd else None
    )


def _at_ends(rows: Rows, roles: Roles) -> str | None:
    """Tell whether the reset comes in an end's own step, or in a further one."""
    ends = rows.flagged & ~_before(rows.flagged)
    ends[-2:] = False
    if not _nearly_all(rows.goes_on[ends]):
        return None
    ends &= rows.goes_on
    firsts, leaps = _after(ends), rows.leaps
    # The log's own first row is a true start, with which an idle row has nothing in common.
    if (
        _nearly_all(rows.rewards[firsts] == 0)
        and not (rows.states[firsts] == rows.states[0]).all(1).any()
    ):
        unpaid = float(np.mean(rows.rewards[~firsts] == 0))
        by_rewards = rows.rewards[0] != 0 and unpaid ** int(firsts.sum()) < 1e-3
        if rows.logged is not None and (by_rewards or leaps.mostly_at(firsts)):
            return "idle_rows"
        if leaps.seldom_at(ends) and leaps.mostly_at(firsts):
            return "idle_rows"
    if rows.logged is None:
        return None
    jumps = ~rows.goes_on & ~rows.flagged & ~_before(rows.new_id)
    if _nearly_all(rows.goes_on[rows.terminal & ~_before(rows.flagged)]) or leaps.mostly_at(ends):
        return "reset_as_next_state"
    is_stale = 2 * jumps[:-1].sum() >= ends.sum() and _may_overrule(roles)
    return "stale_flags" if is_stale else None


def _out_of_step(
    rows: Rows, columns: Columns, roles: Roles, limit: int | None
) -> str | Note | None:
    """Tell whether the resets are elsewhere than the flags say.

    Without next states, only leaps can show where the resets really are.
    """
    if rows.logged is not None or not counts_off_time_limits(roles):
        return None
    leaps, ends = rows.leaps, rows.flagged & (np.arange(len(rows.states)) < len(rows.states) - 2)
    if leaps.seldom_at(ends):
        for side, beside in (("before", _before(ends)), ("after", _after(ends))):
            if leaps.mostly_at(beside):
                return Note("misplaced_ends/beside", (side,))
    if leaps.mostly_at(rows.cut_off & ends):
        return None
    # A leap from one file to the next is at a known end, and no sign of a hidden one.
    file_ends = _before(rows.new_id)
    steps = np.where(file_ends, np.nan, positions(rows.terminal | file_ends) + 1)
    if (period := leaps.period(steps)) is None:
        return None
    unmarked = (steps % period == 0) & ~rows.flagged
    if 2 * unmarked.sum() <= (steps % period == 0).sum():
        return None
    if limit == period:
        return "stale_flags" if rows.cut_off.any() and _may_overrule(roles) else None
    example = columns.row(int(unmarked.argmax()))
    return Note("misplaced_ends/periodic", (str(period),), example=example)


def _may_overrule(roles: Roles) -> bool:
    return bool(roles.truncated and "truncated" not in roles.named and not roles.episode)


def _nearly_all(flags: Flags, least: int = _LEAST) -> bool:
    return bool(len(flags) >= least and flags.mean() >= _NEARLY_ALL)


def _after(flags: Flags) -> Flags:
    return np.append(False, flags[:-1])


def _before(flags: Flags) -> Flags:
    return np.append(flags[1:], False)
