"""A result's values at each row of a log."""

import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tdformer._messages import InputError
from tdformer.evaluation.inputs import as_log
from tdformer.evaluation.offpolicy.critics import KernelQ, QCritic
from tdformer.evaluation.offpolicy.evaluator import OffPolicy
from tdformer.evaluation.offpolicy.kernel import KernelModel
from tdformer.evaluation.result import Result
from tdformer.evaluation.settings import Settings
from tdformer.logs.columns import Floats
from tdformer.logs.trajectories import Trajectories


def row_values(result: Result, log: Any) -> dict[str, NDArray[Any]]:
    """`row`, `episode`, `step`, `value`, `td_error` and `advantage`, in the source's order.

    The TD error is r + γ V(s') − V(s), and NaN where the next state is unknown. The advantage is
    that of the logged action, and NaN if the log has none.
    """
    log = log_of(result, log)
    now = state_values(result, log.observations)
    after = state_values(result, np.nan_to_num(log.next_observations))
    errors = log.rewards + result.gamma * np.where(log.terminated, 0, after) - now
    # With a horizon, the next state has one step less to go than these values assume.
    known = log._has_outcome & (result.horizon is None)
    origin = log._origin
    columns = {
        "row": origin.rows,
        "episode": origin.episodes,
        "step": origin.steps,
        "value": now,
        "td_error": np.where(known, errors, np.nan),
        "advantage": _advantages(result, log, now),
    }
    return {name: column[np.argsort(origin.rows)] for name, column in columns.items()}


def log_of(result: Result, log: Any) -> Trajectories:
    """With the result's history, and checked to have its states."""
    found = as_log(log, settings_of(result))
    if result._function is not None:
        theirs, ours = (
            [(f.name, f.width, f.categories) for f in schema.fields]
            for schema in (found._schema, result._function.schema)
        )
        if theirs != ours:
            raise InputError(
                "The log's states are not the result's. Give the log as it was evaluated."
            )
    return found


def settings_of(result: Result) -> Settings:
    return Settings(
        gamma=result.gamma,
        confidence=result.confidence,
        seed=result.seed,
        horizon=result.horizon,
        history=result.history,
    )


def state_values(result: Result, states: Floats) -> Floats:
    """At states that are already encoded."""
    function = result._require_function()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of unseen states
        return function.critic(torch.from_numpy(states)).clamp(*function.bounds).numpy()


def _advantages(result: Result, log: Trajectories, values: Floats) -> Floats:
    if log.actions is None:
        return np.full(len(log), np.nan)
    states, function = torch.from_numpy(log.observations), result._require_function()
    if isinstance(critic := function.critic, QCritic):
        base, slopes = critic.split(states)
        taken = critic.actions.embed(critic.actions.read(log.actions, len(log)))
        q = (base + (slopes * taken).sum(dim=1)).clamp(*function.bounds)
        return np.asarray(q.numpy() - values)

    # The logging policy's own Q, less its mean over the actions taken in like states.
    prepared = OffPolicy(log, settings_of(result))
    critic, model = prepared.solve_rows(log.actions).solution.critic, prepared.model
    taken, slopes = (
        prepared.actions.embed(prepared.actions.read(log.actions, len(log))),
        critic.split(states)[1],
    )
    if isinstance(model, KernelModel) and isinstance(critic, KernelQ):
        nearest = model.neighbours.of(critic.place(states)).split(4096)
        taken = taken - torch.cat([critic.choices[part].mean(dim=1) for part in nearest])
    return (slopes * taken).sum(dim=1).numpy()
