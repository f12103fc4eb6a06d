"""MetaWorld v3 on MuJoCo, with its scripted policies. This needs the `metaworld` extra."""

import copy
import difflib
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from tdformer.support.messages import InputError, listed, printable, quoted
from tdformer.tasks.simulators import Observation, Simulator

# All that a step reads from earlier steps, outside MuJoCo's own state.
_MEMORY = ("_prev_obs", "_target_to_obj_init")


def domain_name(name: str) -> str:
    """MetaWorld's own name for `pick-place`, `pick-place-v3` or `Meta-World/pick-place-v3`."""
    try:
        from metaworld.policies import ENV_POLICY_MAP
    except ImportError as error:
        raise InputError(
            f"{quoted(name)} is no Gymnasium task, and MetaWorld cannot be imported "
            f"({printable(error)}). Install it with `pip install '.[metaworld]'` in tdformer's "
            "folder, or with `pip install metaworld`."
        ) from error
    full = name.removeprefix("Meta-World/").removesuffix("-v3") + "-v3"
    if full not in ENV_POLICY_MAP:
        close = difflib.get_close_matches(full, ENV_POLICY_MAP) or ["pick-place-v3"]
        raise InputError(
            f"{quoted(name)} is no Gymnasium or MetaWorld task. Give a name such as 'CartPole-v1' "
            f"or {listed(close)}."
        )
    return full


class MetaWorld(Simulator):
    """`goal` numbers one placement of the goal and the objects. Otherwise episodes draw one."""

    def __init__(self, domain: str, goal: int | None) -> None:
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE
        from metaworld.policies import ENV_POLICY_MAP

        with warnings.catch_warnings(action="ignore"):
            self._world = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{domain}-goal-observable"](seed=0)
        super().__init__(self._world)
        self._goal, self._policy, self.script = goal, ENV_POLICY_MAP[domain](), self._scripted
        self.time_limit, self._world.max_path_length = self._world.max_path_length, math.inf
        self._world._freeze_rand_vec, self._world.seeded_rand_vec = False, True

    def reset(self, seed: int) -> Observation:
        self._world.seed(seed if self._goal is None else self._goal)
        return super().reset(seed)

    def way_back(
        self, seed: int, actions: Sequence[Any], observation: Observation
    ) -> Callable[[int], None]:
        """Replays once, and from then on restores MuJoCo's state. The dynamics are not random."""
        import mujoco

        super().way_back(seed, actions, observation)(0)
        model, data, parts = (
            self._world.model,
            self._world.data,
            mujoco.mjtState.mjSTATE_INTEGRATION,
        )
        state = np.empty(mujoco.mj_stateSize(model, parts))
        mujoco.mj_getState(model, data, state, parts)
        memory = copy.deepcopy({k: v for k, v in vars(self._world).items() if k in _MEMORY})

        def restore(_: int) -> None:
            mujoco.mj_setState(model, data, state, parts)
            vars(self._world).update(copy.deepcopy(memory))

        return restore

    def _scripted(self, observations: Observation) -> Any:
        # The scripts warn of actions beyond the limits, which are clipped anyway.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return [self._policy.get_action(observation) for observation in observations]


class WithGoals(gym.Env[Any, Any]):
    """A domain as a Gymnasium task, whose seed draws the goals. MetaWorld's own ignores it."""

    def __init__(self, domain: MetaWorld) -> None:
        self._domain = domain
        self.observation_space = domain.env.observation_space
        self.action_space = domain.env.action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        return self._domain.reset(int(self.np_random.integers(2**31))), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        return *self._domain.step(action), {}
