"""A result beside the rows of a log."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tdformer._messages import InputError
from tdformer.evaluation.api.result import Result
from tdformer.evaluation.checks.held_out import Explanation
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.targets import as_target
from tdformer.evaluation.estimators.td import TD
from tdformer.logs.columns import Floats, Integers
from tdformer.logs.piece import ACTIONS, Piece
from tdformer.logs.streaming.opening import read_whole
from tdformer.logs.streaming.pieces import MemoryPieces


def row_values(result: Result, log: Any) -> dict[str, NDArray[Any]]:
    """`row`, `episode`, `step`, `value`, `td_error` and `advantage`, in the source's order.

    The TD error is r + γ V(s') − V(s), and NaN where the next state is unknown. The advantage is
    that of the logged action, and NaN if the log has none.
    """
    pieces = log_of(result, log)
    rows, origin = pieces.whole(), pieces.origin
    now, after = (state_values(result, x) for x in (rows.states, np.nan_to_num(rows.next_states)))
    errors = rows.rewards + result.gamma * np.where(rows.terminated, 0, after) - now
    # With a horizon, the next state has one step less to go than these values assume.
    known = rows.has_outcome & (result.horizon is None)
    columns = {
        "row": origin.rows,
        "episode": origin.episodes,
        "step": origin.steps,
        "value": now,
        "td_error": np.where(known, errors, np.nan),
        "advantage": _advantages(result, pieces, rows, now),
    }
    return {name: column[np.argsort(origin.rows)] for name, column in columns.items()}


def log_of(result: Result, log: Any) -> MemoryPieces:
    """With the result's history, and checked to have its states."""
    pieces = read_whole(log, result.history, sizes=result._tuning.sizes)
    if result._function is not None:
        theirs, ours = (
            [(f.name, f.width, f.categories) for f in schema.fields]
            for schema in (pieces.schema, result._function.schema)
        )
        if theirs != ours:
            raise InputError(
                "The log's states are not the result's. Give the log as it was evaluated."
            )
    return pieces


def state_values(result: Result, states: Floats) -> Floats:
    """At states that are already encoded."""
    return result._require_function().values(torch.from_numpy(states)).numpy()


def explanation_of(result: Result, pieces: MemoryPieces) -> tuple[Explanation, Integers] | None:
    """That of the result's own fit, with the places of its rows in the log. None if it has none.

    An updated result, or one from an earlier release, has the log summed with its features.
    """
    rows, found = pieces.whole(), result._explanation

    def places(explanation: Explanation) -> Integers:
        order = np.argsort(rows.row)
        place = rows.row[order].searchsorted(explanation.rows.numpy())
        return np.take(order, place, mode="clip")

    if found and np.array_equal(rows.rewards[places(found)], found.rewards.numpy()):
        return found, places(found)
    if result._statistics and (found := result._on(pieces, result._settings())._explanation):
        return found, places(found)
    return None


def _advantages(result: Result, pieces: MemoryPieces, rows: Piece, values: Floats) -> Floats:
    if ACTIONS not in rows.columns:
        return np.full(len(rows), np.nan)
    states, taken, function = (
        torch.from_numpy(rows.states),
        rows.columns[ACTIONS],
        result._require_function(),
    )
    if critic := function.critic.of_actions:
        return np.asarray(critic.q(states, taken).clamp(*function.bounds).numpy() - values)

    # The logging policy's Q is that of the policy that repeats the logged actions.
    log = Log(pieces, result._settings(), with_actions=True)
    ((estimate,),) = TD()(log, [as_target(ACTIONS, log)])
    critic = estimate.critic.of_actions if estimate.critic else None
    assert critic
    return (critic.q(states, taken) - critic.usual_values(states, log.tuning)).numpy()
