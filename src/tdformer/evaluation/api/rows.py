"""A result beside the rows of a log."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tdformer._messages import InputError
from tdformer.evaluation.api.result import Result
from tdformer.evaluation.checks.held_out import Explanation, row_print
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.targets import as_target
from tdformer.evaluation.estimators.td import td
from tdformer.logs.columns import Floats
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
    errors = rows.rewards + result.gamma**rows.duration * np.where(rows.terminated, 0, after) - now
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


def explanation_of(result: Result, pieces: MemoryPieces) -> Explanation | None:
    """That of the result's own fit, with rows as places in the sorted log. None if it has none.

    The log is summed with the result's features if it is not the one that they were fitted to, or
    if the result was updated or comes from an earlier release.
    """
    rows, found = pieces.whole(), result._explanation
    order = np.argsort(rows.row)

    def placed(found: Explanation) -> Explanation:
        surprises = found.surprises.clone()
        place = rows.row[order].searchsorted(surprises[..., 1].numpy())
        surprises[..., 1] = torch.from_numpy(np.take(order, place, mode="clip"))
        return replace(found, surprises=surprises)

    if found:
        amount, place, known = (own := placed(found)).surprises.unbind(dim=2)
        states, rewards = (torch.from_numpy(x)[place.long()] for x in (rows.states, rows.rewards))
        if ((row_print(states, rewards) == known) | (amount == 0)).all():
            return own
    found = result._on(pieces, result._settings())._explanation if result._statistics else None
    return placed(found) if found else None


def _advantages(result: Result, pieces: MemoryPieces, rows: Piece, values: Floats) -> Floats:
    if ACTIONS not in rows.columns:
        return np.full(len(rows), np.nan)
    states, taken = torch.from_numpy(rows.states), rows.columns[ACTIONS]
    if (critic := (function := result._require_function()).critic).actions:
        return np.asarray(critic.q(states, taken).clamp(*function.bounds).numpy() - values)

    # The logging policy's Q is that of the policy that repeats the logged actions.
    log = Log(pieces, result._settings(), with_actions=True)
    ((estimate,),) = td(log, [as_target(ACTIONS, log)])
    assert estimate.critic
    return (estimate.critic.q(states, taken) - estimate.critic.usual(states, log.tuning)).numpy()
