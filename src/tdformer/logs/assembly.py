"""From columns whose roles are known to `Trajectories`."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns import Flags, Floats
from tdformer.logs.columns.actions import read_actions
from tdformer.logs.columns.conversion import SECONDS
from tdformer.logs.columns.exogenous import exogenous_places
from tdformer.logs.columns.outliers import far_cells
from tdformer.logs.columns.propensities import log_propensities, of_logged_actions
from tdformer.logs.columns.roles import FOR_POLICIES, Roles
from tdformer.logs.columns.spelling import lookalikes
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.columns.table import Columns
from tdformer.logs.episodes import last_rows, leaks
from tdformer.logs.episodes.boundaries import differ, positions, split_episodes
from tdformer.logs.episodes.breaks import BrokenRows, broken_rows, split_at
from tdformer.logs.episodes.endings import (
    Excerpt,
    check_one_run,
    check_unused_rewards,
    terminations,
)
from tdformer.logs.episodes.final_rows import fold_final_rows
from tdformer.logs.episodes.follow_up import (
    UNSEEN,
    cut_at_censoring,
    episode_weights,
    paid,
    require_rewards,
)
from tdformer.logs.episodes.incomplete import carry_forward, skip_episodes
from tdformer.logs.episodes.ordering import Ordering, order_rows
from tdformer.logs.episodes.timing import check_timing
from tdformer.logs.formulas.amounts import bound_formulas, unseen_labels, with_amounts
from tdformer.logs.notes import Note
from tdformer.logs.options import ReadOptions
from tdformer.logs.trajectories import Origin, Trajectories
from tdformer.support.messages import InputError, option, quoted


def assemble(
    columns: Columns,
    roles: Roles,
    options: ReadOptions,
    schema: StateSchema | None = None,
    excerpt: Excerpt | None = None,
    broken: BrokenRows | None = None,
) -> Trajectories:
    """Make trajectories from columns.

    If the rows are only an `excerpt` of a log, the `schema` is that of the whole, and so is
    the choice of the rows that are `broken`.
    """
    by_column = dict.fromkeys(columns.names, "not used") | roles.by_column()
    by_column |= dict.fromkeys(roles.labels, FOR_POLICIES)
    had_blanks = any(columns.missing(name).any() for name in roles.action)
    columns, roles = cut_at_censoring(columns, roles, options.carries)
    if options.skip_incomplete:
        columns = skip_episodes(columns, roles, options)
    if not excerpt:
        broken = broken_rows(columns, roles, options)
    is_timed_by_rows = not (roles.next_state or roles.one_step or options.observed == "after")
    columns, roles = fold_final_rows(columns, roles, options)
    require_rewards(columns, roles)
    columns = last_rows.with_placeholders(columns, roles, options.carries)
    if not len(columns.single(roles.reward, columns.amounts(roles.reward))):
        columns.refuse("no episode has more than its final row", "Log longer episodes")
    schema = schema or StateSchema.infer(columns, roles.state, roles.next_state, options.carries)
    exogenous_places(schema, options.exogenous)  # refuses a name that is not in the state
    formulas = bound_formulas(columns, roles, options, schema)
    columns, roles, ordering, rows = _without_leaks(
        columns, roles, options, schema, excerpt, stops=broken.stops if broken else None
    )
    order, states, logged = ordering.rows, rows.states, rows.logged
    if not excerpt or excerpt.judged_rows:
        columns.notes += far_cells(columns, schema, states, order)

    jumps = np.zeros(len(states), bool) if logged is None else differ(logged, rows.following)
    last = split_episodes(columns, roles, ordering.new_id, order, jumps, options.time_limit)
    terminated = terminations(columns, roles, options, order, last, excerpt)
    unseen = columns.flags(UNSEEN)[order] if roles.censored else np.zeros_like(last)
    if roles.censored:
        terminated = terminated & ~columns.flags(roles.censored)[order]
    rewards = paid(columns, roles.reward, options, order, last)
    outcomes = {k: paid(columns, x, options, order, last) for k, x in roles.outcomes.items()}
    if options.reward_on != "episode":
        for outcome, column in roles.outcomes.items():
            outcomes[outcome] = last_rows.with_final_amounts(
                columns, column, outcomes[outcome], order, last, terminated
            )
    weights = episode_weights(columns, roles, order, last)
    columns.notes += check_one_run(roles, options, states, last)
    if logged is not None:
        # Only now is it known which rows may leave their next state empty.
        schema.encode(columns, roles.next_state, needed=~last[np.argsort(order)])
    if options.carries:
        states, logged = carry_forward(states, logged, last, columns.notes)
    successors = np.roll(states, -1, axis=0) if logged is None else logged
    unknown = last & (logged is None)
    if roles.leak == "reset_as_next_state" and (unknown := last & ~terminated).any():
        columns.notes.append(Note(roles.leak, episodes=int(unknown.sum())))
    durations = _durations(columns, roles, last[np.argsort(order)])
    unknown |= np.isnan(durations := durations[order]) & ~terminated
    successors[unknown | unseen | ~np.isfinite(successors).all(axis=1)] = np.nan

    unused = last & ~terminated & np.isnan(successors[:, 0])
    columns, no_steps = last_rows.undecided_rows(columns, roles, order, last, terminated, unused)
    needed = ~(unused | no_steps)[np.argsort(order)]
    unused &= ~unseen
    unused[-1] &= not (excerpt and excerpt.ends_midway)
    if unused.any():
        columns.notes.append(Note("no_last_state", episodes=int(unused.sum())))
        columns.notes += check_unused_rewards(rewards, last, unused)
        for outcome, amounts in outcomes.items():
            if check_unused_rewards(amounts, last, unused):
                columns.notes.append(Note("unused_final_rewards/outcome", (quoted(outcome),)))

    columns.notes += _check_labels(columns, roles)
    actions, action_labels = read_actions(
        columns, roles.action, options.action_type, had_blanks, excerpt is not None
    )
    propensities = _propensities(columns, roles, options, needed, action_labels is not None)
    log = Trajectories(
        observations=states,
        actions=None if actions is None else actions[order],
        action_labels=action_labels,
        rewards=rewards,
        next_observations=successors,
        terminated=terminated,
        truncated=last & ~terminated,
        columns={k: columns.labels(x, not options.carries)[order] for k, x in roles.kept.items()},
        _notes=tuple(columns.notes),
        _log_propensities=None if propensities is None else propensities[order],
        _outcomes=outcomes,
        _weights=weights,
        _censored=unseen if roles.censored else None,
        _spare={name: _spare(columns, name, len(order))[order] for name in roles.spare},
        _durations=np.nan_to_num(durations),
        _groups=ordering.groups if roles.group else np.cumsum(last) - last,
        _jumps=jumps,
        _schema=schema,
        _origin=Origin(
            by_column,
            options.given(),
            order if columns.source_rows is None else columns.source_rows[order],
            columns.array(roles.episode)[order] if roles.episode else np.cumsum(last) - last,
            columns.array(name)[order] if (name := roles.step or roles.clock) else positions(last),
            columns.array(roles.group)[order] if roles.group else None,
            columns.date_units,
            formulas=formulas,
        ),
    )
    log = last_rows.without_last_rows(log, columns, order, no_steps)
    log = with_amounts(log, columns, order[~no_steps])
    if broken:
        log = split_at(broken, log, options.arriving)
    notes = [] if excerpt else unseen_labels(log)
    if is_timed_by_rows and (not excerpt or excerpt.judged_rows == leaks.JUDGED_ROWS):
        notes += check_timing(log)
    return replace(log, _notes=(*log._notes, *notes))


def sorted_rows(
    columns: Columns,
    roles: Roles,
    schema: StateSchema,
    notes: list[Note],
    stops: Flags | None = None,
) -> tuple[Ordering, leaks.Rows]:
    ordering, logged = order_rows(columns, roles, notes, stops), None
    states = schema.encode(columns, roles.state)[ordering.rows]
    if roles.next_state:
        logged = schema.encode(columns, roles.next_state, needed=False)[ordering.rows]
    return ordering, leaks.Rows.of(columns, roles, ordering, states, logged)


def _without_leaks(
    columns: Columns,
    roles: Roles,
    options: ReadOptions,
    schema: StateSchema,
    excerpt: Excerpt | None,
    stops: Flags | None,
) -> tuple[Columns, Roles, Ordering, leaks.Rows]:
    """Mend any resets that leak into the rows.

    A streamed log was cut by what its first rows showed, so a later leak is only warned of.
    """
    ordering, rows = sorted_rows(columns, roles, schema, notes := list[Note](), stops)
    found: str | Note | None = roles.leak
    if not found and (judged := excerpt.judged_rows if excerpt else leaks.JUDGED_ROWS):
        found = leaks.diagnose(rows, columns, roles, options.time_limit, judged)
    if isinstance(found, Note):
        columns.notes.append(found)
    elif found and excerpt and not roles.leak:
        columns.notes.append(Note("late_leak", example=columns.row(0)))
    elif found:
        columns, roles = leaks.mended(rows, columns, replace(roles, leak=found), ordering)
        ordering, rows = sorted_rows(columns, roles, schema, notes := list[Note](), stops)
        roles = replace(roles, leak=found if found == "reset_as_next_state" else None)
    columns.notes += notes
    return columns, roles, ordering, rows


def _propensities(
    columns: Columns, roles: Roles, options: ReadOptions, needed: Flags, is_discrete: bool
) -> Floats | None:
    if not (name := roles.propensity) or not roles.action:
        return None
    if (treatment := options.propensity_of) is None:
        return log_propensities(columns, name, "propensity" in roles.named, needed, is_discrete)
    return of_logged_actions(columns, name, roles.action[0], treatment, roles.unavailable, needed)


def _spare(columns: Columns, name: str, rows: int) -> NDArray[Any]:
    """Read a spare column.

    Nothing rests on a spare column, so a part of it that cannot be read counts as empty.
    """
    with suppress(InputError):
        is_text = columns.is_text(name)
        return columns.single(
            name, columns.array(name) if is_text else columns.numbers(name, False)
        )
    return np.full(rows, np.nan)


def _durations(columns: Columns, roles: Roles, last: Flags) -> Floats:
    """Return the durations, in the rows' own order. An episode's last may be unknown."""
    if not (name := roles.duration):
        return np.ones(len(last))
    durations = columns.single(name, columns.numbers(name, ~(last & columns.missing(name))))
    remedy = f"Give {option('duration')} the time from each row to the next, such as in days"
    if (unit := columns.date_units.get(name)) == SECONDS:
        columns.notes.append(Note("duration_in_seconds", (quoted(name),)))
    elif unit:
        columns.refuse(f"{quoted(name)} holds dates", remedy)
    if (negative := durations < 0).any():
        columns.refuse(
            f"{quoted(name)} is negative in {columns.row(int(negative.argmax()))}",
            remedy,
        )
    return durations


def _check_labels(columns: Columns, roles: Roles) -> list[Note]:
    for name in filter(None, (*roles.state, *roles.action, roles.episode, roles.group)):
        if columns.is_text(name) and (pair := lookalikes(np.unique(columns.array(name)).tolist())):
            return [Note("lookalike_labels", tuple(map(quoted, (name, *pair))))]
    return []
