"""`collect`: logs and true values from simulators, on every core."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from tdformer.policies.adapters.compiled import portable
from tdformer.support.checks import real, require, require_whole
from tdformer.support.cluster import sendable, spread_over
from tdformer.support.messages import InputError, option, printable, quoted
from tdformer.support.parallel import in_parallel
from tdformer.tasks.actors import Policy
from tdformer.tasks.metaworld import MetaWorld, WithGoals, domain_name
from tdformer.tasks.rollouts import Rollouts
from tdformer.tasks.simulators import Simulator

Arrays = dict[str, NDArray[Any]]

_MOST_JOBS, _LEAST_IN_A_JOB = 50, 5


@dataclass(frozen=True)
class Collected:
    """The outcome of `collect`.

    Attributes:
        log: arrays in the D4RL layout, which `tdformer.evaluate` takes as they are.
        truth: held-out `observations`, their Monte Carlo `values` and the `standard_errors` of
            those. None unless asked for.
    """

    log: Arrays
    truth: Arrays | None


def collect(
    env: str | Callable[[], gym.Env[Any, Any]],
    policy: Policy = None,
    *,
    episodes: int = 100,
    max_steps: int | None = None,
    noise: float = 0.0,
    goal: int | None = None,
    true_values: int = 0,
    gamma: float | None = None,
    rollouts: int = 20,
    seed: int = 0,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = False,
) -> Collected:
    """Log a policy. The result depends on the seed, and not on the number of workers.

    Args:
        env: a Gymnasium id, a MetaWorld domain such as "pick-place-v3", or a function that makes
            an environment.
        policy: "random", "scripted" or a function of observations (N, d). By default MetaWorld's
            script, and random actions elsewhere.
        max_steps: where episodes are cut off. By default the task's own limit, or else 1,000.
        noise: the standard deviation added to continuous actions, or else the chance of a random
            action.
        goal: for MetaWorld, the number of one goal for all episodes. By default each has its own.
        true_values: how many held-out states to value at `gamma`, each by `rollouts` returns
            that ignore the time limit.
        workers: processes. By default one for each core.
        scheduler: in their place, the address of a Dask scheduler, or a client.
    """
    for name, count, least in (
        ("episodes", episodes, 1),
        ("max_steps", 1 if max_steps is None else max_steps, 1),
        ("true_values", true_values, 0),
        ("rollouts", rollouts, 2),
        ("seed", seed, 0),
    ):
        require_whole(option(name), count, least)
    require(option("noise"), noise, 0 <= real(noise) < np.inf, "a number that is not negative")
    if true_values:
        require(option("gamma"), gamma, 0 <= real(gamma) < 1, "the true values' discount, below 1")
    source = Rollouts(_maker(env, goal), portable(policy), noise, max_steps)
    # A fault of the task or the policy shows here, before any process starts.
    with source.opened() as (simulator, actor):
        actor(simulator.reset(0))

    def run(
        title: str, job: Callable[[list[int]], list[Any]], count: int, stream: int
    ) -> list[Any]:
        """Do the job for that many seeds, a few at a time, and return what it gives for each."""
        seeds = np.random.default_rng([seed, stream]).choice(2**31, count, replace=False)
        parts = np.array_split(seeds, min(_MOST_JOBS, max(1, count // _LEAST_IN_A_JOB)))
        job = sendable(job, "The task or the policy")
        done = in_parallel(title, job, [part.tolist() for part in parts], workers, progress)
        return [item for part in done for item in part]

    with spread_over(scheduler):
        played = run("Collecting", source.episodes, episodes, stream=0)
        log = _columns([step for episode in played for step in episode])
        if not true_values:
            return Collected(log, None)
        value = partial(source.true_values, gamma=real(gamma), rollouts=rollouts)
        truths = run("Simulating true values", value, true_values, stream=1)
        return Collected(log, _columns(truths))


def made(name: str) -> gym.Env[Any, Any]:
    """A task by its name, cut off at its own time limit, or at 1,000 steps if it has none."""
    simulator = _maker(name, None)()
    env = WithGoals(simulator) if isinstance(simulator, MetaWorld) else simulator.env
    return gym.wrappers.TimeLimit(env, simulator.time_limit)


def _columns(rows: Sequence[Any]) -> Arrays:
    """Turn named tuples into an array for each field."""
    return {name: np.array([getattr(row, name) for row in rows]) for name in rows[0]._fields}


def _maker(env: str | Callable[[], gym.Env[Any, Any]], goal: int | None) -> Callable[[], Simulator]:
    require(
        "env", env, callable(env) or isinstance(env, str), "a name, or a function that makes one"
    )
    if isinstance(env, str) and _is_metaworld(env):
        require_whole(option("goal"), 0 if goal is None else goal, least=0)
        return partial(MetaWorld, domain_name(env), goal)
    require(option("goal"), goal, goal is None, "none: only MetaWorld's goals are numbered")
    if callable(env):
        return lambda: Simulator(env())
    try:
        with gym.make(env) as probe:
            # The specification reaches other processes, where the name may not be registered.
            spec = gym.spec(probe.spec.id if probe.spec else env)
    except (gym.error.Error, ImportError, ValueError) as error:
        raise InputError(f"Cannot make the task {quoted(env)}. {printable(error)}") from error
    return lambda: Simulator(gym.make(spec))


def _is_metaworld(name: str) -> bool:
    registered = any(name in (spec.id, spec.name) for spec in gym.registry.values())
    return name.startswith("Meta-World/") or (name.islower() and not registered and ":" not in name)
