"""What a trial or a cohort records of a whole episode: censoring, one outcome, and a weight."""

from dataclasses import replace

import numpy as np

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.columns.libraries import NEGATED_FLAGS
from tdformer.logs.columns.roles import Roles
from tdformer.logs.columns.table import Columns, canonical
from tdformer.logs.episodes.boundaries import censored_rows, positions
from tdformer.logs.episodes.ordering import order_rows
from tdformer.logs.notes import Note
from tdformer.logs.options import ReadOptions
from tdformer.support.messages import option, quoted

UNSEEN = "\0unseen"  # the column that flags the rows whose own outcome is unknown
_CUT = "\0censored"
_LEAST_EPISODES = 10  # fewer may each have a steady reward by chance


def cut_at_censoring(columns: Columns, roles: Roles, carries: bool) -> tuple[Columns, Roles]:
    """End each episode at its first censored row, of which only the state is used.

    If even that state is missing, the episode is cut off after the row before.
    """
    if not roles.censored:
        return columns, roles
    ordering = order_rows(columns, roles, [])
    order, marked = ordering.rows, censored_rows(columns, roles)[ordering.rows]
    first = ordering.new_id | roles.one_step
    if not (roles.episode or roles.step):  # only flags tell episodes apart
        ends = [marked, *(columns.flags(flag, False)[order] for flag in roles.end_flags)]
        first = first | np.roll(np.any(ends, axis=0), 1)
    before: Integers = np.cumsum(marked) - marked
    kept = before == before[np.arange(len(order)) - positions(np.roll(first, -1))]
    stateless = np.any([columns.missing(name)[order] for name in roles.state], axis=0)
    lost = kept & marked & stateless & ~first & (not carries)
    cut, kept = marked | np.roll(lost, -1), kept & ~lost

    place = np.argsort(order)
    rows, seen = np.flatnonzero(kept[place]), (kept & ~marked)[place]
    if not seen.any():
        columns.refuse("every episode is censored at once", f"Check {option('censored')}")
    if roles.censored != roles.reward:
        columns.flags(roles.censored, kept[place])  # refuses a bad cell
    rewards = columns.amounts(roles.reward, seen & ~columns.missing(roles.reward))
    changes = {_CUT: cut[place], UNSEEN: ~seen, roles.reward: np.where(seen, rewards.T, 0).T}
    for flag in roles.end_flags:
        changes[flag] = (columns.flags(flag, seen) & seen) ^ (canonical(flag) in NEGATED_FLAGS)
    for name in roles.action:  # that of a censored row is never used, so any will do
        unused = columns.missing(name) & ~seen
        changes[name] = columns.array(name)[np.where(unused, seen.argmax(), np.arange(len(seen)))]
    found = columns.select(rows, {name: cells[rows] for name, cells in changes.items()})
    count = int(np.sum(cut & kept))
    found.notes += [Note("censored", (quoted(roles.censored),), episodes=count)] * bool(count)
    return found, replace(roles, censored=_CUT)


def require_rewards(columns: Columns, roles: Roles) -> None:
    """Refuse an empty reward. Leaving its episode out is no remedy, since that biases a risk."""
    if (empty := columns.missing(roles.reward)).any():
        others = f", one of {empty.sum():,} bad cells" * bool(empty.sum() > 1)
        columns.refuse(
            f"column {quoted(roles.reward)} is empty or NaN in {columns.row(int(empty.argmax()))}"
            + others,
            "Put the reward there. If it was never seen, as when a patient is lost to follow-up, "
            f"give {option('censored')} a column that flags such rows, or the reward's own name",
        )


def paid(columns: Columns, name: str, options: ReadOptions, order: Integers, last: Flags) -> Floats:
    """Return what each row earns of the reward or of an outcome, in that `order`.

    An episode's one outcome is paid at its end, and a column that only looks like one is warned of.
    """
    seen = ~columns.flags(UNSEEN) if UNSEEN in columns.names else np.ones_like(last)
    rewards = np.where(seen, columns.single(name, columns.amounts(name, seen)), 0)[order]
    seen = seen[order]
    goes_on = ~last & np.roll(seen, -1)
    differs = goes_on & (rewards != np.roll(rewards, -1))
    if options.reward_on == "episode":
        if differs.any():
            columns.refuse(
                f"{quoted(name)} changes within an episode, after "
                f"{columns.row(order[differs.argmax()])}",
                f"Give each row its episode's one outcome, or leave out {option('reward_on')}",
            )
        return np.where(last, rewards, 0)
    of_episodes = rewards[goes_on & (positions(last) == 0)]
    is_repeated = len(of_episodes) >= _LEAST_EPISODES and not differs.any() and np.ptp(of_episodes)
    if is_repeated and options.reward_on != "step":
        columns.notes.append(Note("repeated_outcome", (quoted(name),)))
    return rewards


def episode_weights(columns: Columns, roles: Roles, order: Integers, last: Flags) -> Floats | None:
    """Return each row's episode's weight, in that `order`."""
    if not (name := roles.weight):
        return None
    weights = columns.single(name, columns.numbers(name))[order]
    faults = {
        "is negative in": weights < 0,
        "changes after": ~last & (weights != np.roll(weights, -1)),
    }
    for fault, rows in faults.items():
        if rows.any():
            place = columns.row(order[rows.argmax()])
            columns.refuse(
                f"the weight {quoted(name)} {fault} {place}",
                f"Give {option('weight')} one weight of 0 or more for each whole episode",
            )
    columns.notes.append(Note("weights", (quoted(name),)))
    return weights
