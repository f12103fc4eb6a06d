"""The two sources of the agent's steps: a task, and a log."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray

from tdformer.control.agent.experience import Experience, Rows
from tdformer.control.agent.spaces import checked, columns_of
from tdformer.logs.trajectories import Trajectories
from tdformer.support.messages import InputError, option


def check_task(env: Any, experience: Experience) -> None:
    """Refuse a task whose steps would not fit the experience."""
    if isinstance(env, VectorEnv) or hasattr(env, "step_async"):  # as Stable-Baselines3's have
        raise InputError(
            "The task is a vector environment, and the agent takes one step at a time. Give a "
            "single one, as from gymnasium.make, and make the agent from its spaces."
        )
    if not all(hasattr(env, x) for x in ("observation_space", "action_space", "reset", "step")):
        raise InputError(
            f"A {type(env).__name__} is no Gymnasium environment. Give one, such as "
            "gymnasium.make('CartPole-v1')."
        )
    # A Dict is read by its keys, so the task's may be in another order than the agent's.
    task_columns = columns_of(env.observation_space, "observation")
    task_columns += columns_of(env.action_space, "action")
    if sorted(task_columns) != sorted(experience.columns + experience.actions.columns):
        raise InputError(
            "The task's spaces are not those that the agent was made for. Make an agent from "
            "env.observation_space and env.action_space."
        )


def steps_of(log: Trajectories, order: list[int], experience: Experience) -> NDArray[np.float64]:
    """Return the log as rows of the experience, with its state columns in that order."""
    if log.actions is None or log.actions.dtype.kind not in "biuf":
        raise InputError(
            "The log has no actions as numbers. Give those of the action space, and name their "
            f"columns with {option('action')}."
        )
    observations = checked(log.observations[:, order], experience.columns, "log's observation")
    actions = checked(log.actions.reshape(len(log), -1), experience.actions.columns, "log's action")
    next_observations = log.next_observations[:, order]
    has_next = ~np.isnan(next_observations).any(axis=1)
    checked(next_observations[has_next], experience.columns, "log's next observation")

    # A cut-off row with no next state teaches nothing. The row before takes its flag.
    is_kept = has_next | log.terminated
    steps = Rows(
        observations=observations,
        actions=actions,
        rewards=log._to_maximise().rewards,
        next_observations=next_observations,
        terminated=log.terminated,
        truncated=log.truncated | np.roll(~is_kept, -1),
    )
    table: NDArray[np.float64] = np.column_stack(steps)[is_kept]
    return table
