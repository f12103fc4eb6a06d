"""One finite task as a Gymnasium environment."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from tdformer.support.checks import require
from tdformer.tasks.mdps import MDPs


class TaskEnv(gym.Env[NDArray[Any], np.int64]):
    """The task stays the same from episode to episode. `task` has its exact answers.

    An observation is a state's features. An episode is cut off at the horizon, or terminates there
    if γ is 0, as a bandit's one pull does.
    """

    def __init__(self, task: MDPs) -> None:
        self.task = task
        features = task.features[0].numpy()
        if (features == np.abs(features).round()).all():
            self._observations = features.astype(np.int64)
            self.observation_space = gym.spaces.MultiDiscrete(self._observations.max(axis=0) + 1)
        else:
            self._observations = features
            bound = np.abs(features).max()
            self.observation_space = gym.spaces.Box(-bound, bound, features.shape[1:], np.float64)
        self.action_space = gym.spaces.Discrete(task.actions)
        self._state: NDArray[np.int64] | None = None
        self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[Any], dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self.task._first_states(self.np_random)
        self._steps = 0
        return self._observations[self._state[0]].copy(), {}

    def step(self, action: np.int64) -> tuple[NDArray[Any], float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        remedy = f"a whole number from 0 to {self.task.actions - 1}"
        require("The action", action, self.action_space.contains(action), remedy)
        rewards, self._state = self.task._step(self._state, np.array([action]), self.np_random)
        self._steps += 1
        is_over = self._steps >= self.task.horizon
        terminated = is_over and self.task.gamma == 0
        observation = self._observations[self._state[0]].copy()
        return observation, float(rewards[0]), terminated, is_over and not terminated, {}
