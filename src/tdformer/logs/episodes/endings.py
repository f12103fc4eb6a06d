"""Tell the episodes that terminated from those that were cut off."""

from dataclasses import dataclass

import numpy as np
from scipy.special import bdtrc

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.columns.roles import Roles
from tdformer.logs.columns.table import Columns
from tdformer.logs.episodes.boundaries import counts_off_time_limits, positions
from tdformer.logs.notes import Note
from tdformer.logs.options import ReadOptions
from tdformer.support.messages import quoted

# Natural endings often share a length below this, and time limits are rarely so short.
_SHORTEST_TIME_LIMIT = 10
_LEAST_ROWS, _JUDGED_ROWS = 100, 2**13
_UNRELATED = 0.1  # as a correlation of a column with its value in the row before


@dataclass(frozen=True)
class Excerpt:
    """An excerpt holds what the rows of one piece cannot tell of the whole log.

    Attributes:
        lengths: of the log's episodes. To tell whether they vary, three are enough: the shortest
            and the longest of all but the last episode, and then the last one.
        is_last: the log ends with these rows.
        ends_midway: their last episode goes on after them.
        judged_rows: how many to search for leaking resets. It is 0 in a pass that needs no notes.
    """

    lengths: Integers
    is_last: bool
    ends_midway: bool
    judged_rows: int


def terminations(
    columns: Columns,
    roles: Roles,
    options: ReadOptions,
    order: Integers,
    last: Flags,
    excerpt: Excerpt | None,
) -> Flags:
    """Flag those among the `last` rows of episodes after which nothing more is earned."""
    terminated, truncated, done = (
        columns.flags(name)[order] if name else np.zeros_like(last)
        for name in (roles.terminated, roles.truncated, roles.done)
    )
    if roles.terminated is None:
        terminated = done & ~truncated
    length, time_limit, notes = positions(last) + 1, options.time_limit, columns.notes

    if roles.one_step or options.reward_on == "episode":
        return last
    if options.ends is not None:
        terminated = last & (options.ends == "terminated")
    elif roles.censored and not roles.end_flags:
        terminated = last
    elif not roles.end_flags:
        lengths = excerpt.lengths if excerpt else length[last]
        terminated = last & _unflagged_ends_terminate(roles, lengths, time_limit, notes)
    elif not (roles.terminated or roles.done):
        terminated = last & ~truncated
        if not excerpt or excerpt.is_last or excerpt.ends_midway:
            terminated[-1] = False  # the log may just stop there
        if count := int(terminated.sum()):
            name = quoted(roles.truncated)
            notes.append(Note("assumed_ends/not_truncated", (name,), episodes=count))
    elif not (roles.boundary or time_limit or "terminated" in roles.named):
        name = quoted(roles.terminated or roles.done)
        if alone := len(roles.end_flags) == 1:
            notes.append(Note("one_end_flag", (name,)))
        if alone or (terminated & truncated).any():
            unflagged = length[last & ~(terminated | truncated | done)]
            notes += _check_for_time_limit(name, length[last & terminated], unflagged, length.max())
    if time_limit is not None:
        terminated = terminated & (length < time_limit)
    return terminated & last


def _unflagged_ends_terminate(
    roles: Roles, lengths: Integers, time_limit: int | None, notes: list[Note]
) -> bool:
    if len(lengths) == 1:
        notes.append(Note("one_run"))
        return False
    if time_limit is not None:
        return not counts_off_time_limits(roles)
    # The last episode may be short only because the log stops.
    terminate = len(np.unique(lengths[:-1] if len(lengths) > 2 else lengths)) > 1
    guess = "terminations, as lengths vary" if terminate else "cut-offs, as lengths are equal"
    notes.append(Note("assumed_ends/by_length", (guess,)))
    return terminate


def check_one_run(roles: Roles, options: ReadOptions, states: Floats, last: Flags) -> list[Note]:
    """Doubt a table with no sign of episodes, in which no state tells anything of the next."""
    is_bare = not (
        roles.end_flags or roles.next_state or roles.episode or roles.step or options.ends
    )
    if not is_bare or last.sum() > 1 or len(states) < _LEAST_ROWS:
        return []
    centred = (head := states[:_JUDGED_ROWS]) - head.mean(axis=0)
    lagged, squares = (centred[1:] * centred[:-1]).sum(axis=0), (centred**2).sum(axis=0)
    related = np.abs(lagged) > max(_UNRELATED, 4 / len(head) ** 0.5) * squares
    return [] if 2 * related.sum() >= np.count_nonzero(squares) > 0 else [Note("unrelated_rows")]


def _check_for_time_limit(
    name: str, lengths: Integers, unflagged: Integers, longest: int
) -> list[Note]:
    """Warn of a time limit that passes for a termination.

    A time limit that passes for a termination flags every episode that reaches it.
    """
    at_limit = int(np.sum(lengths == longest))
    just_short = int(np.sum(lengths >= longest - 3)) - at_limit
    piled_up = at_limit >= 3 + 2 * just_short or at_limit == len(lengths) > 1
    if piled_up and longest >= _SHORTEST_TIME_LIMIT:
        if (cut := int(np.sum(unflagged == longest))) > at_limit:
            return [Note("cut_in_parts", (str(longest),), episodes=cut)]
        return [Note("possible_time_limit", (name, str(longest)), episodes=at_limit)]
    return []


def check_unused_rewards(rewards: Floats, last: Flags, unused: Flags) -> list[Note]:
    """Doubt a log whose `unused` last rows hold a final score, which state values would miss."""
    changes, inner = np.abs(np.diff(rewards)), ~last[:-1]
    usual, final = changes[inner & ~unused[1:]], changes[inner & unused[1:]]
    if not (usual.size and final.size):
        return []
    threshold = 3 * np.sqrt(np.mean(usual**2))
    chance = min(1.0, (np.sum(usual > threshold) + 1) / usual.size)
    if bdtrc(np.sum(final > threshold) - 1, final.size, chance) > 1e-5:
        return []
    return [Note("unused_final_rewards/cut_off")]
