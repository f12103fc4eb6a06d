"""From a policy and a level of noise to the actions that a simulator takes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from tdformer.policies.calling import UserPolicy
from tdformer.policies.memory import Memory
from tdformer.policies.onnx import is_onnx
from tdformer.support.checks import require
from tdformer.support.messages import InputError, option
from tdformer.tasks.simulators import Observation, Simulator
from tdformer.transitions.outputs import as_numbers, as_probabilities, wrong_shape

Policy = Callable[..., Any] | str | None


_ACTION_SPACES = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


class Actor:
    """Noise is Gaussian on continuous actions, and otherwise the chance of a random action."""

    def __init__(self, simulator: Simulator, policy: Policy, noise: float) -> None:
        self._space: Any = simulator.env.action_space
        self._noise = noise
        self._is_continuous = isinstance(self._space, spaces.Box)
        if not isinstance(self._space, _ACTION_SPACES):
            raise InputError(
                f"Actions in a {type(self._space).__name__} space cannot be logged. Wrap the task "
                "so that an action is a number or an array."
            )
        require(option("noise"), noise, self._is_continuous or noise <= 1, "a chance from 0 to 1")
        self._policy = _user_policy(policy, simulator)
        self.has_memory = self._policy is not None and self._policy.has_memory
        self.seed(0)

    def seed(self, seed: int) -> None:
        """Start an episode, with no memory."""
        # Not the seed itself, from which the task draws too.
        self._rng = np.random.default_rng([seed, 1])
        self._space.seed(int(self._rng.integers(2**63)))
        self._memory: Memory | None = None

    def __call__(self, observation: Observation) -> Any:
        if self._policy is None:
            return self._space.sample()
        explores = not self._is_continuous and self._rng.random() < self._noise
        if self.has_memory or not explores:  # a memory must see every step
            output, self._memory = self._policy.step(observation[None], self._memory, self._rng)
        if explores:
            return self._space.sample()
        return self._as_action(self._policy.as_array(output, self._rng))

    def _as_action(self, output: NDArray[Any]) -> Any:
        """Turn the policy's output for one row into a member of the action space."""
        space = self._space
        if isinstance(space, spaces.Discrete):
            return self._allowed(self._one_of_many(output))
        width = int(np.prod(space.shape))
        if output.size != width or output.shape[:1] != (1,):
            raise wrong_shape(output, 1, f"(N, {width})")
        action = as_numbers(output).reshape(space.shape)
        if not self._is_continuous:
            return self._allowed(action)
        noise = self._noise * self._rng.normal(size=space.shape)
        noisy = action.clip(space.low, space.high) + noise
        return noisy.clip(space.low, space.high).astype(space.dtype)

    def _one_of_many(self, output: NDArray[Any]) -> NDArray[Any]:
        count = int(self._space.n)
        if output.shape == (1, count) and count > 1:
            choice = self._rng.choice(count, p=as_probabilities(output)[0])
            return np.array(self._space.start + choice)
        if output.shape not in ((1,), (1, 1)):
            raise wrong_shape(output, 1, f"actions (N,) or probabilities (N, {count})")
        return as_numbers(output).reshape(())

    def _allowed(self, action: NDArray[Any]) -> Any:
        whole = action.astype(self._space.dtype)[()]
        if (whole != action).any() or not self._space.contains(whole):
            raise InputError(
                f"The policy returned the action {action}, which the task does not have. Return "
                f"one of {self._space}."
            )
        return whole


def _user_policy(policy: Policy, simulator: Simulator) -> UserPolicy | None:
    """Return None for random actions."""
    if policy is None or (isinstance(policy, str) and not is_onnx(policy)):
        by_word = {None: simulator.script, "random": None}
        if simulator.script:
            by_word["scripted"] = simulator.script
        remedy = "'random', a function or, for MetaWorld, 'scripted'"
        require(option("policy"), policy, policy in by_word, remedy)
        policy = by_word[policy]
    if policy is None:
        return None
    space = simulator.env.action_space
    bounds = None
    if isinstance(space, spaces.Box):
        bounds = (space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64))
    return UserPolicy(policy, simulator.names, bounds=bounds)
