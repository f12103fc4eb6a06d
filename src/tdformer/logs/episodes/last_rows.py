"""What an episode's end holds beyond its last step: a row with no action, and final amounts."""

from dataclasses import replace

import numpy as np

from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.logs.columns.roles import Roles
from tdformer.logs.columns.table import Columns, canonical
from tdformer.logs.notes import Note
from tdformer.logs.trajectories import Trajectories
from tdformer.support.messages import option, quoted

# Columns that no log can have.
AT_THE_END = "\0at the end "  # and then an outcome's name
_NO_ACTION, _NO_STATE = "\0no action", "\0no state"
_CHANCE = 3  # standard deviations of a count


def lacks_action(columns: Columns, roles: Roles) -> Flags:
    """Flag the rows whose every action cell is empty."""
    empty = [columns.empty_cells(name) for name in roles.action]
    if not empty:
        return np.zeros(len(columns.array(roles.reward)), bool)
    return np.asarray(np.column_stack(empty).all(axis=1))


def with_placeholders(columns: Columns, roles: Roles, carries: bool) -> Columns:
    """Mark the rows that have no action, and let them pass until the episodes' ends are known.

    Their empty state cells get a placeholder, which `without_last_rows` removes with its row.
    """
    no_action = lacks_action(columns, roles)
    if not no_action.any() or no_action.all():
        return columns
    rows = np.arange(len(no_action))
    changes = {_NO_ACTION: no_action, _NO_STATE: np.zeros_like(no_action)}
    for name in () if carries else roles.state:
        if (empty := columns.missing(name) & no_action).any():
            nearest_filled = np.maximum.accumulate(np.where(empty, empty.argmin(), rows))
            changes[name] = columns.array(name)[nearest_filled]
            changes[_NO_STATE] = changes[_NO_STATE] | empty
    return columns.select(rows, changes)


def undecided_rows(
    columns: Columns, roles: Roles, order: Integers, last: Flags, terminated: Flags, unused: Flags
) -> tuple[Columns, Flags]:
    """Accept an empty action where an episode ends before a decision, and refuse any other.

    A cut-off's last row is `unused` as a transition, so it stays, with the action before it.
    A termination's is the final state, provided that no termination has an action.

    Returns:
        Columns without empty actions, and the rows, in that `order`, that are no steps.
    """
    if _NO_ACTION not in columns.names:
        return columns, np.zeros_like(last)
    no_action, no_state = (columns.array(name)[order] for name in (_NO_ACTION, _NO_STATE))
    is_final = terminated & no_action[terminated].all()
    is_first = np.roll(last, 1)
    if (bad := no_action & (is_first | ~(unused | is_final))).any():
        columns.refuse(
            f"column {quoted(roles.action[0])} is empty or NaN in "
            f"{columns.row(order[bad.argmax()])}",
            "Put the action there, or remove that episode. Only a cut-off's last row needs none, "
            f"or that of every termination. {option('skip_incomplete')} leaves out episodes with "
            "empty cells",
        )

    counts = {
        "no_last_action": no_action & ~terminated & ~no_state,
        "no_last_reading": no_state & ~terminated,
        "no_final_action": is_final,
    }
    columns.notes += [Note(kind, episodes=int(x.sum())) for kind, x in counts.items() if x.any()]
    sources = np.where(no_action, np.roll(order, 1), order)[np.argsort(order)]
    changes = {name: columns.array(name)[sources] for name in roles.action}
    return columns.select(np.arange(len(order)), changes), is_final | no_state


def without_last_rows(
    log: Trajectories, columns: Columns, order: Integers, rows: Flags
) -> Trajectories:
    """End episodes before those last `rows`. What a final state pays goes to the step before."""
    if not rows.any():
        return log
    before = np.roll(rows, -1)

    def with_final(amounts: Floats) -> Floats:
        return amounts + np.roll(np.where(rows & log.terminated, amounts, 0), -1)

    is_unknown = np.roll(columns.array(_NO_STATE)[order], -1)
    ended = replace(
        log,
        rewards=with_final(log.rewards),
        next_observations=np.where(is_unknown[:, None], np.nan, log.next_observations),
        terminated=np.where(before, np.roll(log.terminated, -1), log.terminated),
        truncated=np.where(before, np.roll(log.truncated, -1), log.truncated),
        _outcomes={name: with_final(x) for name, x in log._outcomes.items()},
    )
    return ended._rows(~rows)


def with_final_amounts(
    columns: Columns, name: str, amounts: Floats, order: Integers, last: Flags, terminated: Flags
) -> Floats:
    """Add to each episode's last step what an outcome has in the state that the step led to.

    After a cut-off, the value of that state already counts an amount that any state may have. So
    there it is added only if it is far commoner than one step before, as a crash is. The same
    holds for a column `next_NAME`, which an array with T + 1 rows gives.
    """
    has_final_rows = AT_THE_END + name in columns.names
    following = (x for x in columns.names if canonical(x) == f"next_{canonical(name)}")
    source = AT_THE_END + name if has_final_rows else next(following, None)
    if source is None:
        return amounts
    cells = columns.single(source, columns.amounts(source, needed=False))[order]
    final = np.where(last, np.nan_to_num(cells), 0)

    certain = terminated & has_final_rows
    others = last & ~certain
    usual = np.count_nonzero(amounts[others])
    marks_the_end = np.count_nonzero(final[others]) > usual + _CHANCE * np.sqrt(usual)
    added = np.where(certain | marks_the_end, final, 0)
    if count := np.count_nonzero(added):
        columns.notes.append(Note("final_amounts", (quoted(name),), episodes=int(count)))
    if has_final_rows and (count := np.count_nonzero(final - added)):
        columns.notes.append(Note("amounts_after_cut_off", (quoted(name),), episodes=int(count)))
    return amounts + added
