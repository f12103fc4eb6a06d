"""`Agent` and `load_agent`."""

import math
import os
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray

from tdformer.control.agent.actions import Actions
from tdformer.control.agent.experience import Experience, Rows
from tdformer.control.agent.learners import LEAST_STEPS, KernelLearner, Learner
from tdformer.control.agent.names import Names, as_rows
from tdformer.control.agent.spaces import cells_of, checked, columns_of, member_of
from tdformer.control.agent.stored_spaces import described, restored
from tdformer.control.agent.table import TableLearner
from tdformer.logs.loading import as_scan, load
from tdformer.logs.trajectories import Trajectories
from tdformer.policies.names import is_bare
from tdformer.support.checks import real, require, require_whole
from tdformer.support.files import writable_file
from tdformer.support.messages import InputError, option
from tdformer.support.progress import progress_bar
from tdformer.support.storage import Format, prefixed, under

AGENT = Format("agent", "`tdformer learn --save` or Agent.save")
_STATES_AT_ONCE = 512


class Agent:
    """An agent learns a task from its own steps, which are its context. It takes no gradient step.

    Called on observations (N, d), it gives its best actions, so `compare` takes it as a policy.
    If it knows its columns' names, from a log or a Dict space, a table's are matched to those.

    Args:
        observation_space, action_space: Gymnasium's. Boxes of actions must be bounded.
        gamma: the discount, below 1.
        log: experience to start from, as for `evaluate`. Its columns are in the spaces' order.
        seed: the same seed and steps give the same actions.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        gamma: float = 0.99,
        log: Any = None,
        seed: int = 0,
    ) -> None:
        require(option("gamma"), gamma, 0 <= real(gamma) < 1, "a discount from 0 to below 1")
        require_whole(option("seed"), seed, least=0)
        self._observation_space = observation_space
        self._action_space = action_space
        self._gamma = gamma
        self._seed = int(seed)
        self._columns = columns_of(observation_space, "observation")
        self._actions = Actions(columns_of(action_space, "action"))
        self._experience = Experience(self._columns, self._actions)
        self._learner: Learner
        if TableLearner.suits(self._columns, self._actions):
            self._learner = TableLearner(self._experience, gamma=float(gamma))
        else:
            self._learner = KernelLearner(self._experience, gamma=float(gamma), seed=self._seed)
        self._rng = np.random.default_rng(seed)
        self._inputs: tuple[Any, ...] = ()  # the files of its log, which `save` must not replace
        self._names = Names.of_space(observation_space)
        # What `act` was last given, and a copy of its columns at that time.
        self._acted_on: tuple[Any, NDArray[np.float64]] | None = None
        if log is not None:
            self._start_from(log if isinstance(log, Trajectories) else as_scan(log).load())

    def act(self, observation: Any, explore: bool = True) -> Any:
        """One action, as a member of the action space.

        Without exploring it is deterministic. The first such call after new steps plans for a few
        seconds.
        """
        row = self._observation_row(observation)
        self._acted_on = (observation, row.copy())
        if explore:
            encoded = self._learner.explore(torch.from_numpy(row), self._rng)
        else:
            encoded = self._learner.exploit(torch.from_numpy(row))
        cells = self._actions.decoded(encoded)[0].tolist()
        return member_of(self._action_space, iter(cells))

    def observe(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        terminated: bool,
        truncated: bool,
    ) -> None:
        """Add a step to the context. Now and then this plans afresh, for a second or so."""
        rewards = cells_of(reward)
        is_one_number = rewards.size == 1 and math.isfinite(rewards[0])
        require("The reward", reward, is_one_number, "a finite number")
        before = self._observation_row(observation)
        after = self._observation_row(next_observation)
        # A task that changes its observation in place has by now made it the next one.
        if self._acted_on and self._acted_on[0] is observation and np.array_equal(before, after):
            before = self._acted_on[1]
        taken = cells_of(action, self._action_space)[None]
        step = Rows(
            observations=before,
            actions=checked(taken, self._actions.columns, "action"),
            rewards=rewards,
            next_observations=after,
            terminated=np.array([bool(terminated)]),
            truncated=np.array([bool(truncated)]),
        )
        self._experience.extend(np.column_stack(step))
        self._acted_on = None
        self._learner.update()

    def learn(self, env: Any, steps: int, *, progress: bool = False) -> list[float]:
        """Reset the task, and explore it for that many steps.

        Returns:
            The undiscounted return of each episode that ended, exploration included.
        """
        require_whole(option("steps"), steps)
        self._check_task(env)
        returns: list[float] = []
        total = 0.0
        observation = env.reset(seed=int(self._rng.integers(2**31)))[0]
        with progress_bar("Learning", steps, progress) as advance:
            for _ in range(steps):
                action = self.act(observation)
                # These are copies, since a task may change both in place.
                before = cells_of(observation, self._observation_space)
                taken = cells_of(action, self._action_space)
                observation, reward, terminated, truncated, _ = env.step(action)
                self.observe(before, taken, reward, observation, terminated, truncated)
                total += float(cells_of(reward)[0])
                advance(1)
                if terminated or truncated:
                    returns.append(total)
                    observation = env.reset()[0]
                    total = 0.0
        return returns

    @property
    def log(self) -> Trajectories:
        """The log has every step of the context. An unfinished episode counts as cut off."""
        if not len(self._experience):
            raise InputError("The agent has seen no step yet. Call learn or observe first.")
        return load(self._arrays(), action_type="discrete" if self._has_one_label else "continuous")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically. It contains every step seen, and no code."""
        writable_file(path, self._inputs, AGENT.noun)
        try:
            # A loaded agent then seldom has to plan, and saving after every step stays quick.
            self._learner.settle(least_new=LEAST_STEPS)
        finally:
            self._write(path)

    def __call__(self, observations: Any) -> NDArray[Any]:
        """The best actions as its log holds them: (N,) for one label, and otherwise (N, k)."""
        rows = checked(as_rows(observations, self._names), self._columns, "observation")
        parts = torch.from_numpy(rows).split(_STATES_AT_ONCE)
        encoded = torch.cat([self._learner.exploit(part) for part in parts])
        return self._as_logged(self._actions.decoded(encoded).numpy())

    def __repr__(self) -> str:
        return f"Agent(steps={len(self._experience)}, gamma={self._gamma})"

    def _write(self, path: str | os.PathLike[str]) -> None:
        """Save it as it is, with no more planning."""
        learner, tensors = self._learner.stored()
        description = {
            "spaces": [described(self._observation_space), described(self._action_space)],
            "gamma": float(self._gamma),
            "seed": self._seed,
            "generator": self._rng.bit_generator.state,
            "learner": learner,
            "names": asdict(self._names) if self._names else None,
        }
        steps = {"steps": torch.from_numpy(self._experience.table)}
        AGENT.write(path, description, steps | prefixed("learner.", tensors), self._inputs)

    def _arrays(self) -> dict[str, NDArray[Any]]:
        """Return its steps in the D4RL layout."""
        arrays = self._experience.arrays()
        return arrays | {"actions": self._as_logged(arrays["actions"])}

    def _as_logged(self, actions: NDArray[Any]) -> NDArray[Any]:
        return actions[:, 0].astype(int) if self._has_one_label else actions

    def _observation_row(self, observation: Any) -> NDArray[np.float64]:
        """Return one observation as a checked copy, (1, d)."""
        cells = cells_of(observation, self._observation_space)
        return checked(cells[None], self._columns, "observation")

    def _check_task(self, env: Any) -> None:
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
        if sorted(task_columns) != sorted(self._columns + self._actions.columns):
            raise InputError(
                "The task's spaces are not those that the agent was made for. Make an agent from "
                "env.observation_space and env.action_space."
            )

    @property
    def _has_one_label(self) -> bool:
        return len(self._actions.columns) == 1 and self._actions.columns[0].labels > 0

    def _start_from(self, log: Trajectories) -> None:
        order = list(range(len(log.state_names)))
        if self._names and len(order) == len(self._columns):
            order = self._names.places_in(log.state_names) or order
        self._experience.extend(self._steps_of(log, order))
        self._inputs = log._origin.files
        if not (self._names and is_bare(log.state_names)):  # a Dict's keys say more than numbers
            self._names = Names.of_log(log, order)
        self._learner.update()

    def _steps_of(self, log: Trajectories, order: list[int]) -> NDArray[np.float64]:
        """Return the log as rows of the experience, with its state columns in that order."""
        if log.actions is None or log.actions.dtype.kind not in "biuf":
            raise InputError(
                "The log has no actions as numbers. Give those of the action space, and name their "
                f"columns with {option('action')}."
            )
        observations = checked(log.observations[:, order], self._columns, "log's observation")
        actions = checked(log.actions.reshape(len(log), -1), self._actions.columns, "log's action")
        next_observations = log.next_observations[:, order]
        has_next = ~np.isnan(next_observations).any(axis=1)
        checked(next_observations[has_next], self._columns, "log's next observation")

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


def load_agent(path: str | os.PathLike[str]) -> Agent:
    """Read what `Agent.save` wrote. It goes on exactly as the original would have."""
    stored, tensors = AGENT.read(path)
    observation_space, action_space = map(restored, stored["spaces"])
    agent = Agent(observation_space, action_space, gamma=stored["gamma"], seed=stored["seed"])
    agent._rng.bit_generator.state = stored["generator"]
    if names := stored.get("names"):
        agent._names = Names(**names)
    agent._experience.extend(tensors["steps"].numpy())
    agent._learner.restore(stored["learner"], under("learner.", tensors))
    return agent
