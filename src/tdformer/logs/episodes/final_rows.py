"""Tables in which an episode's last row only holds the state that it ended in."""

from dataclasses import replace

import numpy as np

from tdformer.logs.columns import Integers
from tdformer.logs.columns.libraries import NEGATED_FLAGS
from tdformer.logs.columns.roles import Roles
from tdformer.logs.columns.table import Columns, canonical
from tdformer.logs.episodes.boundaries import Marks
from tdformer.logs.episodes.last_rows import AT_THE_END
from tdformer.logs.episodes.ordering import order_rows
from tdformer.logs.notes import Note
from tdformer.logs.options import ReadOptions
from tdformer.support.messages import option, quoted


def fold_final_rows(columns: Columns, roles: Roles, options: ReadOptions) -> tuple[Columns, Roles]:
    """Fold in the rows that only hold a final state.

    Each becomes the next state of the row before, which also gets its end flags. Its outcomes
    are kept for `with_final_amounts`.

    They are marked by RLDS's `is_last`, by an empty reward at the end of every episode, or by the
    user's word that rewards are logged on `arriving`. If states were read after their rows'
    actions, the actions move up a row with the rewards.
    """
    arriving, acts_on_arriving = options.arriving, options.observed == "after"
    unpaid = columns.missing(roles.reward)
    if not (arriving or roles.final or unpaid.any()):
        return columns, roles
    ordering = order_rows(columns, roles, [])
    order, flags = ordering.rows, roles.end_flags
    raised = {f: columns.flags(f, needed=~unpaid)[order] for f in flags}
    marks = Marks.read(columns, roles, ordering.new_id, order, arriving)
    final, last, unpaid = marks.final, marks.run_ends, unpaid[order]
    if roles.final:
        columns.flags(roles.final)  # refuses a bad cell
    elif not arriving:
        if any(np.array_equal(unpaid, np.roll(x, 1)) for x in (last, last | marks.flagged)):
            columns.refuse(
                f"{quoted(roles.reward)} is empty in the first row of every episode",
                f"If a row holds the reward for arriving there, set {option('reward_on')} to "
                "'arriving'",
            )
        if not np.array_equal(unpaid, final):
            return columns, roles
    if roles.next_state and acts_on_arriving:
        columns.refuse(
            "there are next states, so each row already holds its whole step",
            f"Leave out {option('observed')}",
        )
    if roles.next_state:
        columns.refuse(
            "there are both next states and rows that only hold a final state",
            "Remove those rows, or the next states",
        )

    if not arriving and np.nan_to_num(columns.amounts(roles.reward, False)[order[final]]).any():
        columns.notes.append(Note("unused_final_rewards/final_rows", (quoted(roles.final),)))

    kept = np.flatnonzero(~final & ~last)
    here, ends = order[kept], final[kept + 1]
    changes = {f"next {name}": columns.array(name)[order[kept + 1]] for name in roles.state}
    following = list(changes)
    for flag, marked in raised.items():
        is_negated = canonical(flag) in NEGATED_FLAGS  # as a discount, which is the step's own
        late = ends & marked[kept + 1] & (arriving or not is_negated)
        changes[flag] = (marked[kept] | late) ^ is_negated
    if arriving:
        changes[roles.reward] = columns.array(roles.reward)[order[kept + 1]]
        # An outcome may be in the state too, where it stays in its own row.
        later = {name: f"{x} on arriving" for name, x in roles.outcomes.items()}
        changes |= {later[k]: columns.array(x)[order[kept + 1]] for k, x in roles.outcomes.items()}
        roles = replace(roles, outcomes=later)
        if acts_on_arriving:
            of_actions = filter(None, (*roles.action, roles.propensity))
            changes |= {name: columns.array(name)[order[kept + 1]] for name in of_actions}
        else:
            columns.notes += _on_first_rows(columns, roles.reward, order[np.roll(final, 1)])
    else:
        for name in roles.outcomes.values():
            in_final_row = np.isin(np.arange(len(order)), order[kept[ends] + 1])
            amounts = columns.amounts(name, in_final_row & ~columns.missing(name))
            changes[AT_THE_END + name] = np.where(
                ends, columns.single(name, amounts)[order[kept + 1]], 0
            )
    if roles.terminated or roles.done:
        has_ended = raised[roles.terminated or roles.done or ""]
        if (stepless := final & np.roll(final | last, 1) & has_ended).any():
            example = columns.row(order[stepless.argmax()])
            columns.notes.append(
                Note("skipped_episodes/no_step", episodes=int(stepless.sum()), example=example)
            )
    if roles.final:  # in RLDS, an end that is not terminal is a cut-off
        changes[roles.final] = ends
        roles = replace(roles, done=roles.final, final=None)
    if not roles.episode:
        changes["episode number"] = np.cumsum(final | last)[kept]
        roles = replace(roles, episode="episode number", start=None)
    folded = columns.select(here, changes)
    if acts_on_arriving:
        folded.notes.append(Note("states_after"))
    else:
        folded.notes.append(Note("final_rows", rows=len(order) - len(kept)))
    return folded, replace(roles, next_state=following)


def _on_first_rows(columns: Columns, reward: str, firsts: Integers) -> list[Note]:
    """Say so if a reward stands on an episode's first row, at which no step arrives."""
    count = np.count_nonzero(np.nan_to_num(columns.amounts(reward, needed=False)[firsts]))
    return [Note("first_rewards", (quoted(reward),), episodes=int(count))] if count else []
