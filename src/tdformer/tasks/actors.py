"""From a policy and a level of noise to the actions that a simulator takes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from tdformer._checks import require
from tdformer._messages import InputError, option
from tdformer.policies.calling import UserPolicy, as_numbers, as_probabilities, wrong_shape
from tdformer.policies.memory import Memory
from tdformer.policies.onnx import is_onnx
from tdformer.tasks.simulators import Observation, Simulator

Policy = Callable[..., Any] | str | None


class Actor:
    """Noise is Gaussian on continuous actions, and otherwise the chance of a random action."""

    def __init__(self, simulator: Simulator, policy: Policy, noise: float) -> None:
        self._space: Any = simulator.env.action_space
        self._noise, self._continuous = noise, isinstance(self._space, spaces.Box)
        kinds = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
        if not isinstance(self._space, kinds):
            raise InputError(
                f"Actions in a {type(self._space).__name__} space cannot be logged. Wrap the task "
                "so that an action is a number or an array."
            )
        require(option("noise"), noise, self._continuous or noise <= 1, "a chance from 0 to 1")
        if policy is None or (isinstance(policy, str) and not is_onnx(policy)):
            own = {None: simulator.script, "random": None}
            own |= {"scripted": simulator.script} if simulator.script else {}
            remedy = "'random', a function or, for MetaWorld, 'scripted'"
            require(option("policy"), policy, policy in own, remedy)
            policy = own[policy]
        self._policy = None if policy is None else UserPolicy(policy)
        self.has_memory = bool(self._policy and self._policy.has_memory)
        self.seed(0)

    def seed(self, seed: int) -> None:
        """Start an episode, with no memory."""
        # Not the seed itself, from which the task draws too.
        self._rng = np.random.default_rng([seed, 1])
        self._space.seed(int(self._rng.integers(2**63)))
        self._memory: Memory | None = None

    def __call__(self, observation: Observation) -> Any:
        space, rng = self._space, self._rng
        if self._policy is None:
            return space.sample()
        explores = not self._continuous and rng.random() < self._noise
        if self.has_memory or not explores:
            output, self._memory = self._policy.step(observation[None], self._memory, rng)
        if explores:
            return space.sample()
        output = self._policy.as_array(output, rng)
        if isinstance(space, spaces.Discrete):
            return self._allowed(self._one_of_many(output))
        width = int(np.prod(space.shape))
        if output.size != width or output.shape[:1] != (1,):
            raise wrong_shape(output, 1, f"(N, {width})")
        action = as_numbers(output).reshape(space.shape)
        if not self._continuous:
            return self._allowed(action)
        noisy = action.clip(space.low, space.high) + self._noise * rng.normal(size=space.shape)
        return noisy.clip(space.low, space.high).astype(space.dtype)

    def _one_of_many(self, output: NDArray[Any]) -> NDArray[Any]:
        count = int(self._space.n)
        if output.shape == (1, count) and count > 1:
            return np.array(
                self._space.start + self._rng.choice(count, p=as_probabilities(output)[0])
            )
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
