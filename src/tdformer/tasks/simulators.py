"""A Gymnasium task with flat observations, no time limit, and a way back to an earlier state."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from tdformer.policies.flattening import flat, names_of
from tdformer.support.messages import InputError

Observation = NDArray[Any]

_DEFAULT_TIME_LIMIT = 1000


class Simulator:
    """`script` is the task's own policy, if it has one."""

    script: Callable[[Observation], Any] | None = None

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        if not isinstance(env, gym.Env):
            raise InputError(f"The task's function made a {type(env).__name__}. Make a gym.Env.")
        self.env, limits = env, []
        while isinstance(env, gym.Wrapper):
            if isinstance(env, gym.wrappers.TimeLimit):
                # The collector cuts episodes off itself, since true values must look further.
                limits.append(env._max_episode_steps)
                vars(env)["_max_episode_steps"] = math.inf
            env = env.env
        self.time_limit: int = min(limits, default=_DEFAULT_TIME_LIMIT)

    @property
    def names(self) -> tuple[str, ...]:
        """Return the names of an observation's columns. Only those of a Dict have any."""
        is_named = isinstance(self._space, gym.spaces.Dict)
        return tuple(names_of(self._space)) if is_named else ()

    @cached_property
    def _space(self) -> Any:
        return getattr(self.env, "observation_space", None)

    def reset(self, seed: int) -> Observation:
        return _flat(self.env.reset(seed=seed)[0], self._space)

    def step(self, action: Any) -> tuple[Observation, float, bool, bool]:
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return _flat(observation, self._space), float(reward), bool(terminated), bool(truncated)

    def way_back(
        self, seed: int, actions: Sequence[Any], observation: Observation
    ) -> Callable[[int], None]:
        """A function that returns to where those actions led, and seeds what happens next.

        It replays them: copies of many environments silently lose their state.
        """

        def replay(future_seed: int) -> None:
            reached = self.reset(seed)
            for action in actions:
                reached = self.step(action)[0]
            if not np.allclose(reached, observation, rtol=1e-6, atol=1e-6):
                raise InputError(
                    "The same seed and actions lead this task to different states, so true values "
                    "cannot be simulated. Draw all of its randomness from self.np_random."
                )
            self.env.unwrapped.np_random = np.random.default_rng(future_seed)

        return replay


def _flat(observation: Any, space: Any) -> Observation:
    cells = flat(observation, space)
    if cells.dtype.kind not in "biuf":
        raise InputError(
            "The task's observations are not numbers. Wrap it so that they are, for example with "
            "gymnasium.wrappers.FilterObservation."
        )
    return cells
