"""`Agent` and `load_agent`."""

import math
import os
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray

from tdformer.control.agent.experience import Experience
from tdformer.control.agent.learners import KernelLearner, Learner
from tdformer.control.agent.names import Names, as_rows
from tdformer.control.agent.spaces import (
    Actions,
    checked,
    columns_of,
    described,
    flat,
    restored,
    shaped,
)
from tdformer.control.agent.table import TableLearner
from tdformer.control.agent.tuning import TUNING
from tdformer.logs.loading import as_scan, load
from tdformer.logs.trajectories import Trajectories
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
        self._spaces = (observation_space, action_space)
        self._gamma = gamma
        self._seed = int(seed)
        self._columns = columns_of(observation_space, "observation")
        self._actions = Actions(columns_of(action_space, "action"))
        self._experience = Experience(self._columns, self._actions)
        kind = TableLearner if TableLearner.suits(self._columns, self._actions) else KernelLearner
        self._learner: Learner = kind(self._experience, float(gamma), self._seed)
        self._rng = np.random.default_rng(seed)
        self._inputs: tuple[Any, ...] = ()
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
        cells = flat(observation)
        rows = torch.from_numpy(checked(cells[None], self._columns, "observation"))
        self._acted_on = observation, cells
        chosen = self._learner.explore(rows, self._rng) if explore else self._learner.exploit(rows)
        return shaped(self._spaces[1], iter(self._actions.decoded(chosen)[0].tolist()))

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
        paid = flat(reward)
        require("The reward", reward, paid.size == 1 and math.isfinite(paid[0]), "a finite number")
        now, after = (
            checked(flat(x)[None], self._columns, "observation")[0]
            for x in (observation, next_observation)
        )
        # A task that changes its observation in place has by now made it the next one.
        if self._acted_on and self._acted_on[0] is observation and np.array_equal(now, after):
            now = self._acted_on[1]
        taken = checked(flat(action)[None], self._actions.columns, "action")[0]
        flags = bool(terminated), bool(truncated)
        self._experience.extend(np.concatenate([now, taken, paid, after, flags])[None])
        self._acted_on = None
        self._learner.update()

    def learn(self, env: Any, steps: int, *, progress: bool = False) -> list[float]:
        """Reset the task, and explore it for that many steps.

        Returns:
            The undiscounted return of each episode that ended, exploration included.
        """
        require_whole(option("steps"), steps)
        self._check_task(env)
        returns = list[float]()
        total = 0.0
        observation = env.reset(seed=int(self._rng.integers(2**31)))[0]
        with progress_bar("Learning", steps, progress) as advance:
            for _ in range(steps):
                action = self.act(observation)
                before, taken = flat(observation), flat(action)  # a task may change both in place
                observation, reward, terminated, truncated, _ = env.step(action)
                self.observe(before, taken, reward, observation, terminated, truncated)
                total += float(flat(reward)[0])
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
            self._learner.settle(least_new=TUNING.least_steps)
        finally:
            self._write(path)

    def __call__(self, observations: Any) -> NDArray[Any]:
        """The best actions as its log holds them: (N,) for one label, and otherwise (N, k)."""
        rows = checked(as_rows(observations, self._names), self._columns, "observation")
        parts = torch.from_numpy(rows).split(_STATES_AT_ONCE)
        found = self._actions.decoded(torch.cat([self._learner.exploit(x) for x in parts])).numpy()
        return found[:, 0].astype(int) if self._has_one_label else found

    def __repr__(self) -> str:
        return f"Agent(steps={len(self._experience)}, gamma={self._gamma})"

    def _write(self, path: str | os.PathLike[str]) -> None:
        """Save it as it is, with no more planning."""
        learner, tensors = self._learner.stored()
        description = {
            "spaces": [described(space) for space in self._spaces],
            "gamma": float(self._gamma),
            "seed": self._seed,
            "generator": self._rng.bit_generator.state,
            "learner": learner,
            "names": self._names and asdict(self._names),
        }
        steps = {"steps": torch.from_numpy(self._experience.table)}
        AGENT.write(path, description, steps | prefixed("learner.", tensors), self._inputs)

    def _arrays(self) -> dict[str, NDArray[Any]]:
        """Return its steps in the D4RL layout."""
        arrays = self._experience.arrays()
        if self._has_one_label:
            arrays["actions"] = arrays["actions"][:, 0].astype(int)
        return arrays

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
        observed = columns_of(env.observation_space, "observation")
        acted = columns_of(env.action_space, "action")
        if (observed, acted) != (self._columns, self._actions.columns):
            raise InputError(
                "The task's spaces are not those that the agent was made for. Make an agent from "
                "env.observation_space and env.action_space."
            )

    @property
    def _has_one_label(self) -> bool:
        return len(self._actions.columns) == 1 and self._actions.columns[0].labels > 0

    def _start_from(self, log: Trajectories) -> None:
        """A cut-off row with no next state teaches nothing. The row before takes its flag."""
        if log.actions is None or log.actions.dtype.kind not in "biuf":
            raise InputError(
                "The log has no actions as numbers. Give those of the action space, and name their "
                f"columns with {option('action')}."
            )
        order = list(range(len(log.state_names)))
        if self._names and len(order) == len(self._columns):
            order = self._names.places_in(log.state_names) or order
        states = checked(log.observations[:, order], self._columns, "log's observation")
        taken = checked(log.actions.reshape(len(log), -1), self._actions.columns, "log's action")
        after = log.next_observations[:, order]
        ends = log.terminated
        is_known = ~np.isnan(after).any(axis=1)
        checked(after[is_known], self._columns, "log's next observation")
        cuts = log.truncated | np.roll(~(is_known | ends), -1)
        rows = np.column_stack([states, taken, log._to_maximise().rewards, after, ends, cuts])
        self._experience.extend(rows[is_known | ends])
        self._inputs = log._origin.files
        self._names = Names.of_log(log, order)
        self._learner.update()


def load_agent(path: str | os.PathLike[str]) -> Agent:
    """Read what `Agent.save` wrote. It goes on exactly as the original would have."""
    stored, tensors = AGENT.read(path)
    agent = Agent(*map(restored, stored["spaces"]), gamma=stored["gamma"], seed=stored["seed"])
    agent._rng.bit_generator.state = stored["generator"]
    if names := stored.get("names"):
        agent._names = Names(**names)
    agent._experience.extend(tensors["steps"].numpy())
    agent._learner.restore(stored["learner"], under("learner.", tensors))
    return agent
