"""`load`: from a file, a table or arrays to `Trajectories`."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tdformer._messages import Caveat, InputError, option, quoted
from tdformer.logs.columns import Columns, Flags, Floats, Spelling
from tdformer.logs.episodes import Ends, EpisodeSplitter, check_unused_rewards, positions
from tdformer.logs.final_rows import fold_final_rows
from tdformer.logs.incomplete import skip_episodes
from tdformer.logs.ordering import order_rows
from tdformer.logs.roles import Names, Roles, assign_roles
from tdformer.logs.sources import open_columns
from tdformer.logs.spelling import DATE_ORDERS, MARKS, lookalikes
from tdformer.logs.states import StateSchema
from tdformer.logs.trajectories import Origin, Trajectories

ActionType = Literal["discrete", "continuous"]


def load(
    source: Any,
    *,
    state: str | Sequence[str] | None = None,
    action: str | Sequence[str] | None = None,
    reward: str | None = None,
    episode: str | None = None,
    step: str | None = None,
    next_state: str | Sequence[str] | None = None,
    terminated: str | None = None,
    truncated: str | None = None,
    group: str | None = None,
    action_type: ActionType | None = None,
    ends: Ends | None = None,
    time_limit: int | None = None,
    keep: str | Sequence[str] | None = None,
    reward_on: Literal["leaving", "arriving"] = "leaving",
    skip_incomplete: bool = False,
    decimal: Literal[".", ","] | None = None,
    date_order: Literal["dmy", "mdy"] | None = None,
    sheet: str | None = None,
) -> Trajectories:
    """Read a log with one row per step. Columns that are not named are found by their usual names.

    Args:
        source: a file, folder, glob or list of paths; a local Minari id; a data frame, a mapping
            of arrays, or a Stable-Baselines3 replay buffer.
        state: the state's columns.
        action: the action's columns. A log needs none.
        reward: the reward earned on leaving the row's state.
        episode: the episode's id.
        step: orders the rows of an episode.
        next_state: the next state's columns. By default it is the episode's next row.
        terminated: true where the episode ended by itself, so that nothing more is earned.
        truncated: true where the episode was cut off.
        group: the independent unit for intervals, such as a patient. By default the episode.
        action_type: by default integers and text are discrete.
        ends: how every episode ends, whatever the flags say.
        time_limit: episodes of at least this many steps were cut off, whatever the flags say.
        keep: further columns to hold in `columns`, for a policy or segments. They are never
            guessed to be part of the state.
        reward_on: "arriving" if a row holds the reward for reaching its state, one row late.
        skip_incomplete: leave out the episodes that have an empty cell, with a warning.
        decimal, date_order: for numbers such as 1,234 and dates such as 01/02/2024.
        sheet: of a workbook that has several.

    Raises:
        InputError: the log cannot be read. The message names the place and the remedy.
    """
    _check_choice("action_type", action_type, ("discrete", "continuous"))
    _check_choice("ends", ends, ("terminated", "truncated"))
    _check_choice("reward_on", reward_on, ("leaving", "arriving"))
    _check_choice("decimal", decimal, MARKS)
    _check_choice("date_order", date_order, DATE_ORDERS)
    if time_limit is not None and (
        isinstance(time_limit, bool) or not isinstance(time_limit, Integral) or time_limit < 1
    ):
        raise InputError(f"{option('time_limit')} is {time_limit!r}. Give a positive whole number.")
    given: dict[str, Names] = {
        "state": state,
        "action": action,
        "reward": reward,
        "episode": episode,
        "step": step,
        "next_state": next_state,
        "terminated": terminated,
        "truncated": truncated,
        "group": group,
        "keep": keep or None,
    }
    with open_columns(source, Spelling(decimal, date_order), sheet) as columns:
        caveats: list[Caveat] = []
        roles = assign_roles(columns, given, columns.assumptions)
        if not len(columns.array(roles.reward)):
            columns.refuse(
                "there are no rows: the log is empty", "Give a log with one row per step"
            )
        by_column = dict.fromkeys(columns.names, "not used") | roles.by_column()
        if skip_incomplete:
            columns = skip_episodes(columns, roles, reward_on == "arriving", caveats)
        columns, roles = fold_final_rows(columns, roles, reward_on == "arriving", caveats)
        return _assemble(columns, roles, by_column, caveats, action_type, ends, time_limit)


def load_for(source: Any, keep: Sequence[str], by: str | None, **options: Any) -> Trajectories:
    """With a policy's columns, and a column to split by, which may also be in the state."""
    log = load(source, keep=keep, **options)
    if by is None or by in log.state_names or by in log.columns:
        return log
    return replace(log, columns=load(source, keep=[*keep, by], **options).columns)


def _check_choice(keyword: str, value: str | None, choices: tuple[str, str]) -> None:
    if value is not None and value not in choices:
        raise InputError(
            f"{option(keyword)} is {quoted(value)}. Give {choices[0]!r} or {choices[1]!r}."
        )


def _assemble(
    columns: Columns,
    roles: Roles,
    by_column: dict[str, str],
    caveats: list[Caveat],
    action_type: ActionType | None,
    ends: Ends | None,
    time_limit: int | None,
) -> Trajectories:
    assumptions = columns.assumptions
    rewards = columns.single(roles.reward, columns.numbers(roles.reward))
    if not len(rewards):
        columns.refuse("no episode has more than its final row", "Log longer episodes")
    schema = StateSchema.infer(columns, roles.state, roles.next_state)
    ordering = order_rows(columns, roles, assumptions, caveats)
    splitter = EpisodeSplitter(columns, roles, ordering, assumptions, caveats)
    order = ordering.rows
    states = schema.encode(columns, roles.state)[order]

    successors, jumps = np.roll(states, -1, axis=0), np.zeros(len(states), bool)
    if roles.next_state:
        logged = schema.encode(columns, roles.next_state, needed=False)[order]
        successors, jumps = logged, _differ(logged, successors)
    last, terminated = splitter.split(jumps, ends, time_limit)
    if roles.next_state:
        # Only now is it known which rows may leave their next state empty.
        schema.encode(columns, roles.next_state, needed=~last[np.argsort(order)])
    else:
        successors[last] = np.nan
    successors[~np.isfinite(successors).all(axis=1)] = np.nan

    unused = last & ~terminated & np.isnan(successors[:, 0])
    if unused.any():
        assumptions.append(
            f"The last row of {unused.sum():,} cut-off episode{'s' * int(unused.sum() > 1)} has no "
            "next state, and counts only toward the logged return."
        )
        caveats += check_unused_rewards(rewards[order], last, unused)

    caveats += _check_labels(columns, roles)
    actions, action_labels = _read_actions(columns, roles.action, action_type)
    log = Trajectories(
        observations=states,
        actions=None if actions is None else actions[order],
        action_labels=action_labels,
        rewards=rewards[order],
        next_observations=successors,
        terminated=terminated,
        truncated=last & ~terminated,
        columns={name: columns.labels(found)[order] for name, found in roles.kept.items()},
        assumptions=tuple(assumptions),
        warnings=tuple(caveats),
        _groups=ordering.groups if roles.group else np.cumsum(last) - last,
        _jumps=jumps,
        _schema=schema,
        _origin=Origin(
            by_column,
            order if columns.source_rows is None else columns.source_rows[order],
            columns.array(roles.episode)[order] if roles.episode else np.cumsum(last) - last,
            columns.array(roles.step)[order] if roles.step else positions(last),
        ),
    )
    if not log.transitions:
        columns.refuse(
            "no row has a next state or ends in a termination",
            f"Log longer episodes, or name {option('next_state')} or {option('terminated')}",
        )
    return log


def _check_labels(columns: Columns, roles: Roles) -> list[Caveat]:
    for name in filter(None, (*roles.state, *roles.action, roles.episode, roles.group)):
        if columns.is_text(name) and (pair := lookalikes(np.unique(columns.array(name)).tolist())):
            message = (
                f"Column {quoted(name)} has both {quoted(pair[0])} and {quoted(pair[1])}, which "
                "were taken as different. If they are one, spell them alike."
            )
            return [Caveat("lookalike_labels", message)]
    return []


def _differ(left: Floats, right: Floats) -> Flags:
    """Rows that differ by more than float32 rounding."""
    slack = 1e-6 * np.abs(right) + 1e-6 * right.std(axis=0)
    whole = (left == left.round()) & (right == right.round())
    return np.asarray((np.abs(left - right) > np.where(whole, 0, slack)).any(axis=1))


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
