"""A policy in a simulator: its episodes, and the true values of its states."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tdformer.support.messages import InputError, option
from tdformer.tasks.actors import Actor, Policy
from tdformer.tasks.simulators import Observation, Simulator

_NEGLIGIBLE = 1e-3  # the discount at which a rollout stops


class Step(NamedTuple):
    observations: Observation
    actions: Any
    rewards: float
    next_observations: Observation
    terminals: bool
    timeouts: bool


class TrueValue(NamedTuple):
    observations: Observation
    values: float
    standard_errors: float


@dataclass(frozen=True)
class Rollouts:
    """Each method makes a simulator of its own, so that it gives the same in any process."""

    make: Callable[[], Simulator]
    policy: Policy
    noise: float
    max_steps: int | None

    def episodes(self, seeds: Sequence[int]) -> list[list[Step]]:
        with self.opened() as (simulator, actor):
            return [self._episode(simulator, actor, seed) for seed in seeds]

    def true_values(self, seeds: Sequence[int], gamma: float, rollouts: int) -> list[TrueValue]:
        """Of one state for each seed, drawn evenly from the steps of fresh episodes."""
        rng, found = np.random.default_rng(seeds), []
        with self.opened() as (simulator, actor):
            if actor.has_memory:
                raise InputError(
                    "The policy has a memory, so a state alone has no true value under it. Leave "
                    f"out {option('true_values')}."
                )
            episodes = {seed: self._episode(simulator, actor, seed) for seed in seeds[::2]}
            places = [(seed, t) for seed, steps in episodes.items() for t in range(len(steps))]
            for place in rng.integers(len(places), size=len(seeds)):
                seed, t = places[place]
                state, actions = (
                    episodes[seed][t].observations,
                    [s.actions for s in episodes[seed][:t]],
                )
                go_back, returns = simulator.way_back(seed, actions, state), []
                for future in rng.integers(2**31, size=rollouts).tolist():
                    go_back(future)
                    actor.seed(future)
                    returns.append(_discounted_return(simulator, actor, state, gamma))
                error = np.std(returns, ddof=1) / math.sqrt(rollouts)
                found.append(TrueValue(state, float(np.mean(returns)), float(error)))
        return found

    @contextmanager
    def opened(self) -> Iterator[tuple[Simulator, Actor]]:
        simulator = self.make()
        try:
            yield simulator, Actor(simulator, self.policy, self.noise)
        finally:
            simulator.env.close()

    def _episode(self, simulator: Simulator, actor: Actor, seed: int) -> list[Step]:
        state, limit = simulator.reset(seed), self.max_steps or simulator.time_limit
        actor.seed(seed)
        steps: list[Step] = []
        while not (steps and (steps[-1].terminals or steps[-1].timeouts)):
            after, reward, terminated, truncated = simulator.step(action := actor(state))
            cut_off = (truncated or len(steps) + 1 == limit) and not terminated
            steps.append(Step(state, action, reward, after, terminated, cut_off))
            state = after
        return steps


def _discounted_return(
    simulator: Simulator, actor: Actor, state: Observation, gamma: float
) -> float:
    total, weight = 0.0, 1.0
    while weight > _NEGLIGIBLE:
        state, reward, terminated, truncated = simulator.step(actor(state))
        total, weight = total + weight * reward, weight * gamma * (not terminated)
        if truncated and weight > _NEGLIGIBLE:
            raise InputError(
                "The task cuts its own episodes off, so true values cannot be simulated. Leave "
                "the time limit to gymnasium.wrappers.TimeLimit."
            )
    return total
