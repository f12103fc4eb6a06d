"""A model as a Gymnasium environment."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray

from tdformer.api.model.subject import Subject
from tdformer.support.devices import full_precision
from tdformer.support.messages import InputError
from tdformer.world.base import ModelState, Starts

_LONGEST_EPISODE = 1000


class ModelEnvironment(gymnasium.Env[NDArray[np.float64], Any]):
    """See `WorldModel.as_env`."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._model = subject.model
        self._sign = -1 if "cost" in subject.fit.parts.source.roles.values() else 1
        self._longest = min(int(subject.steps.steps_before.max()) + 1, _LONGEST_EPISODE)
        self._state: ModelState | None = None
        self._steps_taken = 0
        self.observation_space = Box(-np.inf, np.inf, (subject.schema.width,), np.float64)
        if labels := subject.actions.labels:
            self.action_space = Discrete(len(labels))
        else:
            low, high = subject.steps.actions.float().aminmax(dim=0)
            self.action_space = Box(low.numpy(), high.numpy())

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float64], dict[str, Any]]:
        super().reset(seed=seed)
        row = self._subject.logged_starts(1, self.np_random)
        member = torch.from_numpy(self.np_random.integers(self._model.members, size=1))
        self._state = self._model.reset(Starts.logged(self._subject.steps, row), member)
        self._steps_taken = 0
        return self._observation(self._state), {}

    def step(self, action: Any) -> tuple[NDArray[np.float64], float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset before the first step.")
        noise, lot = torch.from_numpy(self.np_random.random((2, 1)))
        with full_precision(), torch.no_grad():
            step = self._model.step(self._state, self._read(action), noise)
        terminated = bool(lot < step.ending)
        if not terminated:
            self._state = step.next_state
        self._steps_taken += 1
        amounts = step.final if terminated else step.ongoing
        reward = self._sign * float(amounts[0, 0]) if self._subject.has_reward else 0.0
        truncated = not terminated and self._steps_taken >= self._longest
        info = {"left_range": bool(step.left_range)}
        return self._observation(self._state), reward, terminated, truncated, info

    def _read(self, action: Any) -> torch.Tensor:
        if not isinstance(self.action_space, Discrete):
            return self._subject.actions.read(np.reshape(action, (1, -1)), 1)
        if not self.action_space.contains(action):
            raise InputError(f"An action is a label's place, from 0 to {self.action_space.n - 1}.")
        return torch.tensor([int(action)])

    def _observation(self, state: ModelState) -> NDArray[np.float64]:
        return state.observations[0, : self._subject.schema.width].numpy().copy()
