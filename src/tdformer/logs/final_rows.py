"""Tables in which an episode's last row only holds the state that it ended in."""

from dataclasses import replace

import numpy as np

from tdformer._messages import Caveat, option, quoted
from tdformer.logs.columns import Columns, Flags
from tdformer.logs.ordering import order_rows
from tdformer.logs.roles import Roles


def fold_final_rows(
    columns: Columns, roles: Roles, arriving: bool, caveats: list[Caveat]
) -> tuple[Columns, Roles]:
    """Each such row becomes the next state of the row before, which also gets its end flags.

    They are marked by RLDS's `is_last`, by an empty reward at the end of every episode, or by the
    user's word that rewards are logged on `arriving`.
    """
    unpaid = columns.missing(roles.reward)
    if not (arriving or roles.final or unpaid.any()):
        return columns, roles
    ordering = order_rows(columns, roles, [], [])
    order, flags = ordering.rows, roles.end_flags
    raised = {f: columns.flags(f, needed=~unpaid)[order] for f in flags}
    flagged, unpaid = np.any([np.zeros(len(order), bool), *raised.values()], axis=0), unpaid[order]
    last: Flags = np.append(ordering.new_id[1:], True)
    has_ids = bool(roles.episode or ordering.new_id[1:].any())
    if roles.final:
        final = columns.flags(roles.final)[order]
    elif arriving:
        final = last | (flagged & ~has_ids)
    else:
        final = last if has_ids else last | flagged & unpaid | np.roll(flagged & ~unpaid, 1)
        if np.array_equal(unpaid, np.roll(last if has_ids else last | flagged, 1)):
            columns.refuse(
                f"{quoted(roles.reward)} is empty in the first row of every episode",
                f"If a row holds the reward for arriving there, set {option('reward_on')} to "
                "'arriving'",
            )
        if not np.array_equal(unpaid, final):
            return columns, roles
    if roles.next_state:
        columns.refuse(
            "there are both next states and rows that only hold a final state",
            "Remove those rows, or the next states",
        )

    if not arriving and np.nan_to_num(columns.numbers(roles.reward, False)[order[final]]).any():
        message = (
            f"The {quoted(roles.final)} rows only hold a final state, so their rewards were left "
            f"out. If a row has the reward for arriving there, set {option('reward_on')} to "
            "'arriving'."
        )
        caveats.append(Caveat("unused_final_rewards", message))

    kept = np.flatnonzero(~final & ~last)
    here, ends = order[kept], final[kept + 1]
    changes = {f"next {name}": columns.array(name)[order[kept + 1]] for name in roles.state}
    following = list(changes)
    changes |= {f: raised[f][kept] | (ends & raised[f][kept + 1]) for f in flags}
    if arriving:
        changes[roles.reward] = columns.array(roles.reward)[order[kept + 1]]
    if roles.final:  # in RLDS, an end that is not terminal is a cut-off
        changes[roles.final] = ends
        roles = replace(roles, done=roles.final)
    if not roles.episode:
        changes["episode number"] = np.cumsum(final | last)[kept]
        roles = replace(roles, episode="episode number")
    folded = columns.select(here, changes)
    folded.assumptions.append(
        f"{len(order) - len(kept):,} rows only hold the last state of an episode."
    )
    return folded, replace(roles, next_state=following)
