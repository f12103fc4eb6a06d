"""`Agent` and `load_agent`."""

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tdformer.control.agent.actions import Actions
from tdformer.control.agent.correcting.learner import CorrectingLearner
from tdformer.control.agent.episodes import Episodes
from tdformer.control.agent.experience import Experience, Rows
from tdformer.control.agent.guard import Band, Baseline, Unsafe, flags_on_arrival
from tdformer.control.agent.history import Situation
from tdformer.control.agent.kernel import KernelLearner
from tdformer.control.agent.learner import LEAST_STEPS, Learner
from tdformer.control.agent.names import Names, as_rows
from tdformer.control.agent.sources import check_task, steps_of
from tdformer.control.agent.spaces import cells_of, checked, columns_of, member_of
from tdformer.control.agent.stored import AGENT
from tdformer.control.agent.stored_spaces import described, restored
from tdformer.control.agent.table import TableLearner
from tdformer.logs.loading import as_scan, load
from tdformer.logs.trajectories import Trajectories
from tdformer.policies.names import is_bare
from tdformer.support.checks import real, require, require_whole
from tdformer.support.files import writable_file
from tdformer.support.messages import InputError, option, printable
from tdformer.support.progress import progress_bar
from tdformer.support.storage import prefixed, under

_STATES_AT_ONCE = 512


class _Act(NamedTuple):
    """What `act` was last `given`, and its situation, with a copy of the columns at that time."""

    given: Any
    situation: Situation


class Agent:
    """An agent learns a task from its own steps, which are its context. It takes no gradient step.

    Called on observations (N, d), it gives its best actions, so `compare` takes it as a policy.
    If it knows its columns' names, from a log or a Dict space, a table's are matched to those.

    Args:
        observation_space, action_space: Gymnasium's. Boxes of actions must be bounded.
        gamma: the discount, below 1.
        log: experience to start from, as for `evaluate`. Its columns are in the spaces' order.
        seed: the same seed and steps give the same actions.
        baseline: a policy to start from, as `compare` takes one. It is asked at imagined
            observations too, so it must keep any state in its `memory` argument.
        max_deviation: how far a continuous action may be from the baseline's, in the action's
            units. One number, or one for each column.
        unsafe: a function from observations (N, d) to flags (N,), for the states to stay out of.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        gamma: float = 0.99,
        log: Any = None,
        seed: int = 0,
        baseline: Any = None,
        max_deviation: Any = None,
        unsafe: Callable[..., Any] | None = None,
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
        self._rng = np.random.default_rng(seed)
        self._inputs: tuple[Any, ...] = ()  # the files of its log, which `save` must not replace
        self._names = Names.of_space(observation_space)
        self._unsafe_steps = 0
        if log is not None:
            self._start_from(log if isinstance(log, Trajectories) else as_scan(log).load())
        self._equip(baseline, max_deviation, unsafe)
        self._learner.update()

    def reset(self) -> None:
        """Start an episode. One that was still running counts as cut off."""
        self._experience.cut_off()
        self._episode = self._new_episodes()
        self._last_act: _Act | None = None

    def act(self, observation: Any, explore: bool = True) -> Any:
        """One action, as a member of the action space.

        Each call counts as a step of the episode. Without exploring it is deterministic, and the
        first such call after new steps plans for a few seconds.
        """
        row = torch.from_numpy(self._observation_row(observation))
        situation = self._episode.situation(row, self._rng)
        if explore:
            actions = self._learner.explore(situation, self._rng)
        else:
            actions = self._learner.exploit(situation)
        self._episode.record(situation, actions)
        self._last_act = _Act(observation, situation)
        return member_of(self._action_space, iter(actions[0].tolist()))

    def observe(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        terminated: bool,
        truncated: bool,
    ) -> None:
        """Add a step to the context. Now and then this plans afresh, for a few seconds."""
        rewards = cells_of(reward)
        is_one_number = rewards.size == 1 and math.isfinite(rewards[0])
        require("The reward", reward, is_one_number, "a finite number")
        before = self._observation_row(observation)
        after = self._observation_row(next_observation)
        acted_in = self._last_act.situation if self._last_act else None
        # A task that changes its observation in place has by now made it the next one.
        if self._last_act and self._last_act.given is observation and np.array_equal(before, after):
            before = self._last_act.situation.observations.numpy()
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
        self._unsafe_steps += int(flags_on_arrival(self._unsafe, after).sum())
        self._remember(step, acted_in)
        self._learner.update()

    def learn(self, env: Any, steps: int, *, progress: bool = False) -> list[float]:
        """Reset the task, and explore it for that many steps.

        Returns:
            The undiscounted return of each episode that ended, exploration included.
        """
        require_whole(option("steps"), steps)
        check_task(env, self._experience)
        returns: list[float] = []
        total = 0.0
        self.reset()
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
        self.reset()
        return returns

    @property
    def log(self) -> Trajectories:
        """The log has every step of the context. An unfinished episode counts as cut off."""
        if not len(self._experience):
            raise InputError("The agent has seen no step yet. Call learn or observe first.")
        return load(self._arrays(), action_type="discrete" if self._has_one_label else "continuous")

    @property
    def unsafe_steps(self) -> int:
        """So many of the steps that it observed ended in an `unsafe` state."""
        return self._unsafe_steps

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, atomically. It contains every step seen, and no code."""
        writable_file(path, self._inputs, AGENT.noun)
        try:
            # A loaded agent then seldom has to plan, and saving after every step stays quick.
            self._learner.settle(least_new=LEAST_STEPS)
        finally:
            self._write(path)

    def __call__(self, observations: Any) -> NDArray[Any]:
        """The best actions as its log holds them: (N,) for one label, and otherwise (N, k).

        Each observation is taken as the first of an episode. See `with_memory`.
        """
        _, actions = self._best_in(self._new_episodes(), observations)
        if self._needs_memory:
            warnings.warn(
                "The agent reads earlier steps, and takes each of these observations as the first "
                "of an episode. To run episodes, call with_memory, or act and reset.",
                stacklevel=2,
            )
        return self._as_logged(actions.numpy())

    def with_memory(self, observations: Any, memory: Any = None) -> tuple[NDArray[Any], Any]:
        """The best actions in N episodes side by side, and the `memory` for their next step."""
        episodes = self._new_episodes()
        if memory is not None:
            episodes.history, episodes.of_baseline = memory
        situation, actions = self._best_in(episodes, observations)
        episodes.record(situation, actions)
        return self._as_logged(actions.numpy()), (episodes.history, episodes.of_baseline)

    def __repr__(self) -> str:
        return f"Agent(steps={len(self._experience)}, gamma={self._gamma})"

    def _new_episodes(self) -> Episodes:
        return Episodes(self._baseline, action_width=len(self._actions.columns))

    def _best_in(self, episodes: Episodes, observations: Any) -> tuple[Situation, torch.Tensor]:
        rows = checked(as_rows(observations, self._names), self._columns, "observation")
        situation = episodes.situation(torch.from_numpy(rows), np.random.default_rng(self._seed))
        parts = [self._learner.exploit(part) for part in situation.split(_STATES_AT_ONCE)]
        return situation, torch.cat(parts)

    def _as_policy(self) -> Callable[..., Any]:
        """Return what `compare` and `collect` are to call. A memory is slower, so it is spared."""
        self._learner.settle()
        return self.with_memory if self._needs_memory else self

    @property
    def _needs_memory(self) -> bool:
        return bool(self._learner.window or (self._baseline and self._baseline.has_memory))

    def _equip(self, baseline: Any, max_deviation: Any, unsafe: Callable[..., Any] | None) -> None:
        """Take up the user's functions, with a learner that suits them and knows nothing yet."""
        if baseline is None and max_deviation is not None:
            raise InputError(
                f"{option('max_deviation')} is measured from a baseline's action. Give "
                f"{option('baseline')} too, or narrow the action space."
            )
        columns, actions, experience = self._columns, self._actions, self._experience
        names = self._names.columns if self._names else []
        self._baseline = None if baseline is None else Baseline(baseline, columns, names, actions)
        self._unsafe = None if unsafe is None else Unsafe(unsafe, columns, names)
        band = Band(max_deviation, actions)
        self._guard = {
            "baseline": baseline is not None,
            "max_deviation": None if max_deviation is None else band.deviation.tolist(),
            "unsafe": unsafe is not None,
        }
        self._episode = Episodes.resumed(self._baseline, experience)
        self._last_act = None

        shared: dict[str, Any] = {"unsafe": self._unsafe, "gamma": float(self._gamma)}
        self._learner: Learner
        if self._baseline and actions.are_numbers:
            self._learner = CorrectingLearner(
                experience, baseline=self._baseline, band=band, seed=self._seed, **shared
            )
        elif TableLearner.suits(columns, actions):
            self._learner = TableLearner(experience, **shared)
        else:
            self._learner = KernelLearner(
                experience, baseline=self._baseline, seed=self._seed, **shared
            )

    def _remember(self, step: Rows, acted_in: Situation | None) -> None:
        """Note a real step in the episode, whether or not `act` chose its action."""
        if step.is_last[0]:
            self.reset()
            return
        observations = torch.from_numpy(step.observations)
        if acted_in is None or not torch.equal(acted_in.observations, observations):
            acted_in = self._episode.situation(observations, self._rng)
        self._episode.record(acted_in, torch.from_numpy(step.actions))
        self._last_act = None

    def _write(self, path: str | os.PathLike[str]) -> None:
        """Save it as it is, with no more planning."""
        learner, tensors = self._learner.stored()
        description = {
            "spaces": [described(self._observation_space), described(self._action_space)],
            "gamma": float(self._gamma),
            "seed": self._seed,
            "generator": self._rng.bit_generator.state,
            "learner": learner,
            "guard": self._guard,
            "unsafe_steps": self._unsafe_steps,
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

    @property
    def _has_one_label(self) -> bool:
        return len(self._actions.columns) == 1 and self._actions.columns[0].labels > 0

    def _start_from(self, log: Trajectories) -> None:
        order = list(range(len(log.state_names)))
        if self._names and len(order) == len(self._columns):
            order = self._names.places_in(log.state_names) or order
        self._experience.extend(steps_of(log, order, self._experience))
        self._inputs = log._origin.files
        if not (self._names and is_bare(log.state_names)):  # a Dict's keys say more than numbers
            self._names = Names.of_log(log, order)
        self._experience.cut_off()


def load_agent(
    path: str | os.PathLike[str],
    *,
    baseline: Any = None,
    max_deviation: Any = None,
    unsafe: Callable[..., Any] | None = None,
) -> Agent:
    """Read what `Agent.save` wrote. It goes on exactly as the original would have.

    Args:
        baseline, unsafe: a file holds no code, so an agent that had these needs them again.
        max_deviation: by default the stored one. If an option is new, the agent plans afresh.
    """
    stored, tensors = AGENT.read(path)
    guard = stored["guard"]
    for name, function in (("baseline", baseline), ("unsafe", unsafe)):
        if guard[name] and function is None:
            raise InputError(
                f"The agent in {printable(path)} had {option(name)}, and a file holds no code. "
                "Give it again, to load_agent or beside --resume."
            )
    observation_space, action_space = map(restored, stored["spaces"])
    agent = Agent(observation_space, action_space, gamma=stored["gamma"], seed=stored["seed"])
    agent._rng.bit_generator.state = stored["generator"]
    agent._unsafe_steps = stored["unsafe_steps"]
    if names := stored.get("names"):
        agent._names = Names(**names)
    agent._experience.extend(tensors["steps"].numpy())
    agent._equip(
        baseline, guard["max_deviation"] if max_deviation is None else max_deviation, unsafe
    )
    if agent._guard == guard:
        agent._learner.restore(stored["learner"], under("learner.", tensors))
    else:
        agent._learner.update()
    return agent
