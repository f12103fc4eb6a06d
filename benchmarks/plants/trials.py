"""The agent beside a plant's own controller: `python -m benchmarks.plants.trials`.

A trial has 200 steps. A score is the mean return of 100 fresh trials, in which all controllers meet
the same disturbances. "Best" is the best of the plant's hand-made controllers, with no band.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

import tdformer
from benchmarks.cache import Arrays
from benchmarks.plants.cases import shared_plant
from benchmarks.plants.generator import GeneratedPlant
from benchmarks.plants.simulation import Controller, Plant
from benchmarks.tables import print_header, print_row

STEPS = 200  # of a trial
_TESTS = 100
_TEST_SEED = 10_000


class Setup(NamedTuple):
    """What an engineer would tell the agent of a plant, and how many trials it gets."""

    plant: Plant
    max_deviation: Any
    trials: int = 20
    unsafe: Callable[[np.ndarray], np.ndarray] | None = None


def setup(name: str) -> Setup:
    """A generated plant goes by its seed."""
    if name == "reactor":
        return Setup(shared_plant(name), 0.5, trials=15, unsafe=lambda o: o[:, 0] > 340)
    if not name.isdigit():
        return Setup(shared_plant(name), 0.2 if name == "building" else 2.0)
    plant = GeneratedPlant(int(name))
    # A PI controller in velocity form adds the corrections up, so it needs a narrower band.
    share = 0.02 if plant.parts["control"] == "PI" else 0.1
    return Setup(plant, share * (plant.high - plant.low))


class PlantTrials(gym.Env):
    def __init__(self, plant: Plant) -> None:
        self.plant = plant
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(plant.names),), np.float64)
        self.action_space = gym.spaces.Box(plant.low, plant.high, dtype=np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state, self.steps = self.plant.reset(self.np_random), 0
        return self.plant.observe(self.state)[0], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = self.plant.reward(self.plant.observe(self.state), action[None])[0]
        self.state = self.plant.step(self.state, action[None], self.np_random)
        self.steps += 1
        return self.plant.observe(self.state)[0], float(reward), False, self.steps == STEPS, {}


def tested(task: Setup, policy: Callable[..., Any]) -> tuple[float, int]:
    """Return the score of a policy with memory, and the number of its unsafe steps."""
    plant, rng = task.plant, np.random.default_rng(_TEST_SEED)
    starts = [plant.reset(rng) for _ in range(_TESTS)]
    state: Arrays = {name: np.concatenate([x[name] for x in starts]) for name in starts[0]}
    total, alarms, memory = 0.0, 0, None
    for _ in range(STEPS):
        observations = plant.observe(state)
        actions, memory = policy(observations, memory)
        total += plant.reward(observations, actions).mean()
        state = plant.step(state, actions, rng)
        alarms += int(task.unsafe(plant.observe(state)).sum()) if task.unsafe else 0
    return total, alarms


def score(task: Setup, controller: Controller) -> float:
    return tested(task, lambda observations, _: (controller(observations), None))[0]


def print_run(name: str, seed: int) -> None:
    task = setup(name)
    env, start = PlantTrials(task.plant), time.process_time()
    agent = tdformer.Agent(
        env.observation_space,
        env.action_space,
        seed=seed,
        baseline=task.plant.incumbent,
        max_deviation=task.max_deviation,
        unsafe=task.unsafe,
    )
    returns = agent.learn(env, task.trials * STEPS)
    learned, alarms = tested(task, agent.with_memory)
    seconds = time.process_time() - start

    incumbent = score(task, task.plant.incumbent)
    best = max(score(task, controller) for controller in task.plant.candidates.values())
    scores = (f"{x:.4g}" for x in (incumbent, best, learned, np.mean(returns)))
    gain = f"{(learned - incumbent) / abs(incumbent):.0%}"
    alarm_counts = f"{agent.unsafe_steps}, {alarms}" if task.unsafe else ""
    print_row(name, seed, task.trials, *scores, gain, alarm_counts, f"{seconds:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plants", nargs="+", help="shared ones by name, and generated ones by seed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    scores = "Incumbent", "Best", "Agent", "While learning"
    print_header("Plant", "Seed", "Trials", *scores, "Gain", "Alarms: learning, test", "Seconds")
    for name in arguments.plants:
        for seed in arguments.seeds:
            print_run(name, seed)


if __name__ == "__main__":
    main()
