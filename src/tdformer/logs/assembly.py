"""From columns whose roles are known to `Trajectories`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer._messages import quoted
from tdformer.logs.boundaries import differ, positions, split_episodes
from tdformer.logs.columns import Columns
from tdformer.logs.endings import Excerpt, check_unused_rewards, terminations
from tdformer.logs.final_rows import fold_final_rows
from tdformer.logs.incomplete import skip_episodes
from tdformer.logs.notes import Note
from tdformer.logs.options import ActionType, ReadOptions
from tdformer.logs.ordering import order_rows
from tdformer.logs.outliers import far_cells
from tdformer.logs.propensities import log_propensities
from tdformer.logs.roles import Roles
from tdformer.logs.spelling import lookalikes
from tdformer.logs.states import StateSchema
from tdformer.logs.trajectories import Origin, Trajectories


def assemble(
    columns: Columns,
    roles: Roles,
    options: ReadOptions,
    schema: StateSchema | None = None,
    excerpt: Excerpt | None = None,
) -> Trajectories:
    """If the rows are only an `excerpt` of a log, the `schema` is that of the whole."""
    by_column = dict.fromkeys(columns.names, "not used") | roles.by_column()
    if options.skip_incomplete:
        columns = skip_episodes(columns, roles, options.arriving)
    columns, roles = fold_final_rows(columns, roles, options.arriving)
    rewards = columns.single(roles.reward, columns.numbers(roles.reward))
    if not len(rewards):
        columns.refuse("no episode has more than its final row", "Log longer episodes")
    schema = schema or StateSchema.infer(columns, roles.state, roles.next_state)
    ordering = order_rows(columns, roles, columns.notes)
    order = ordering.rows
    states = schema.encode(columns, roles.state)
    columns.notes += far_cells(columns, schema, states)
    states = states[order]

    successors, jumps = np.roll(states, -1, axis=0), np.zeros(len(states), bool)
    if roles.next_state:
        logged = schema.encode(columns, roles.next_state, needed=False)[order]
        successors, jumps = logged, differ(logged, successors)
    last = split_episodes(columns, roles, ordering.new_id, order, jumps, options.time_limit)
    terminated = terminations(columns, roles, options, order, last, excerpt)
    if roles.next_state:
        # Only now is it known which rows may leave their next state empty.
        schema.encode(columns, roles.next_state, needed=~last[np.argsort(order)])
    else:
        successors[last] = np.nan
    successors[~np.isfinite(successors).all(axis=1)] = np.nan

    unused = last & ~terminated & np.isnan(successors[:, 0])
    unused[-1] &= not (excerpt and excerpt.ends_midway)
    if unused.any():
        columns.notes.append(Note("no_last_state", episodes=int(unused.sum())))
        columns.notes += check_unused_rewards(rewards[order], last, unused)

    columns.notes += _check_labels(columns, roles)
    actions, action_labels = _read_actions(columns, roles.action, options.action_type)
    needed = ~(last & np.isnan(successors[:, 0]) & ~terminated)[np.argsort(order)]
    propensities = log_propensities(columns, roles, needed, action_labels is not None)
    return Trajectories(
        observations=states,
        actions=None if actions is None else actions[order],
        action_labels=action_labels,
        rewards=rewards[order],
        next_observations=successors,
        terminated=terminated,
        truncated=last & ~terminated,
        columns={name: columns.labels(found)[order] for name, found in roles.kept.items()},
        _notes=tuple(columns.notes),
        _log_propensities=None if propensities is None else propensities[order],
        _groups=ordering.groups if roles.group else np.cumsum(last) - last,
        _jumps=jumps,
        _schema=schema,
        _origin=Origin(
            by_column,
            options.given(),
            order if columns.source_rows is None else columns.source_rows[order],
            columns.array(roles.episode)[order] if roles.episode else np.cumsum(last) - last,
            columns.array(roles.step)[order] if roles.step else positions(last),
            columns.array(roles.group)[order] if roles.group else None,
        ),
    )


def _check_labels(columns: Columns, roles: Roles) -> list[Note]:
    for name in filter(None, (*roles.state, *roles.action, roles.episode, roles.group)):
        if columns.is_text(name) and (pair := lookalikes(np.unique(columns.array(name)).tolist())):
            return [Note("lookalike_labels", tuple(map(quoted, (name, *pair))))]
    return []


def _read_actions(
    columns: Columns, names: list[str], action_type: ActionType | None
) -> tuple[NDArray[Any] | None, tuple[Any, ...] | None]:
    if not names:
        return None, None
    first = columns.array(names[0])
    scalar = len(names) == 1 and first.ndim == 1
    if action_type is None:
        whole_or_text = all(
            columns.array(n).dtype.kind in "biu" or columns.is_text(n) for n in names
        )
        action_type = "discrete" if whole_or_text else "continuous"
    if action_type == "continuous":
        return np.column_stack([columns.numbers(name) for name in names]), None
    actions = np.column_stack([columns.labels(name) for name in names])
    if scalar:
        return actions[:, 0], tuple(np.unique(actions).tolist())
    return actions, tuple(map(tuple, np.unique(actions, axis=0).tolist()))
