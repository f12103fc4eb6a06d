"""A result beside the rows of a log."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tdformer.api.evaluator import Evaluator
from tdformer.evaluation.results.result import Result
from tdformer.logs.columns import Floats
from tdformer.logs.streaming.opening import read_whole
from tdformer.logs.streaming.piece import ACTIONS, Piece
from tdformer.logs.streaming.pieces import MemoryPieces
from tdformer.support.messages import InputError
from tdformer.transitions.layout import whole_returns
from tdformer.values.held_out import Explanation, row_print


def row_values(result: Result, log: Any) -> dict[str, NDArray[Any]]:
    """Return `row`, `episode`, `step`, `value`, `td_error` and `advantage`, in the source's order.

    The TD error is r + γ V(s') − V(s), and NaN where the next state is unknown. The advantage is
    how much better than usual the logged action was, and NaN if the log has none.
    """
    columns = _by_row(result, log_of(result, log))
    return {name: column[np.argsort(columns["row"])] for name, column in columns.items()}


def episode_values(result: Result, log: Any) -> dict[str, NDArray[Any]]:
    """Return each episode's start value, return, surprise, mean advantage and worst step.

    The return is discounted, and completed by V at a cut-off. The surprise is that less the start
    value. The worst step is the one with the lowest advantage, or without actions the worst
    TD error.
    """
    pieces = log_of(result, log)
    rows = pieces.whole()
    columns = _by_row(result, pieces)
    firsts = np.flatnonzero(rows.step == 0)
    whole = whole_returns(rows, result._settings())
    last = rows[whole.token.numpy()]
    ends = np.where(last.has_outcome[:, None], np.nan_to_num(last.next_states), last.states)
    left = ((whole.stage + 1) / (result._settings().stages or 1)).numpy()
    returns = whole.earned[:, 0].numpy() + whole.weight.numpy() * left * state_values(result, ends)
    steps = np.diff(firsts, append=len(rows))
    start = columns["value"][firsts]
    scores = columns["advantage"] if ACTIONS in rows.columns else result._sign * columns["td_error"]
    return {
        "episode": columns["episode"][firsts],
        "steps": steps,
        "start_value": start,
        "return": returns,
        "surprise": returns - start,
        "mean_advantage": np.add.reduceat(columns["advantage"], firsts) / steps,
        "worst_step": columns["step"][np.lexsort((scores, np.cumsum(rows.step == 0)))[firsts]],
    }


def _by_row(result: Result, pieces: MemoryPieces) -> dict[str, NDArray[Any]]:
    """Return each row's figures, in the order of the episodes and their steps."""
    rows = pieces.whole()
    origin = pieces.origin
    now, after = (state_values(result, x) for x in (rows.states, np.nan_to_num(rows.next_states)))
    errors = rows.rewards + result.gamma**rows.duration * np.where(rows.terminated, 0, after) - now
    # With a horizon, the next state has one step less to go than these values assume.
    known = rows.has_outcome & (result.horizon is None)
    return {
        "row": origin.rows,
        "episode": origin.episodes,
        "step": origin.steps,
        "value": now,
        "td_error": np.where(known, errors, np.nan),
        "advantage": result._sign * _advantages(result, rows, now),
    }


def log_of(result: Result, log: Any) -> MemoryPieces:
    """Read a log with the result's history, and check that it has the result's states."""
    log = log._whole().log if isinstance(log, Evaluator) else log
    pieces = read_whole(log, result.history, sizes=result._tuning.sizes)
    if result._function is not None:
        if (own := result._function.schema).as_loaded is not own:
            pieces = pieces.for_policies()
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
    """Return the result's values at states that are already encoded."""
    return result._require_function().values(torch.from_numpy(states)).numpy()


def explanation_of(result: Result, pieces: MemoryPieces) -> Explanation | None:
    """Return the explanation of the result's own fit, or None.

    Its rows are places in the sorted log.

    The log is summed with the result's features if it is not the one that they were fitted to, or
    if the result was updated or comes from an earlier release.
    """
    rows = pieces.whole()
    found = result._explanation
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


def _advantages(result: Result, rows: Piece, values: Floats) -> Floats:
    if ACTIONS not in rows.columns:
        return np.full(len(rows), np.nan)
    states = torch.from_numpy(rows.states)
    taken = rows.columns[ACTIONS]
    if (critic := (function := result._require_function()).critic).actions:
        return np.asarray(critic.q(states, taken).clamp(*function.bounds).numpy() - values)
    # These rows may not be those that the result saw, and a table takes them all in a moment.
    most = result._tuning.sample_rows if critic.kernel or not rows.action_labels else len(rows)
    episodes = np.unique(rows.episode)
    order = result._settings().rng().permutation(len(episodes))[episodes.searchsorted(rows.episode)]
    found = result._fitted_to(rows[np.sort(order.argsort(kind="stable")[:most])])
    q = torch.from_numpy(values) + found(states, found.actions.read(taken, len(rows)))
    return np.asarray(q.clamp(*function.bounds).numpy() - values)
