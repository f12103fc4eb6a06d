"""What `improve` makes of mixed, random and plants' logs, and how often it claims a false gain."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

import tdformer
from benchmarks import snapshots
from benchmarks.cache import Arrays, cached
from benchmarks.families import no_action_matters
from benchmarks.learning import score
from benchmarks.plants.cases import CASES
from benchmarks.plants.problems import case
from benchmarks.plants.simulation import GAMMA, replicate_values
from benchmarks.tables import print_header, print_row

TASKS = {
    "lander-mixed": "LunarLander-v3",
    "hopper-mixed": "Hopper-v5",
    "halfcheetah-mixed": "HalfCheetah-v5",
}
RANDOM_TASK = "HalfCheetah-v5"
RANDOM_STEPS = 20_000
IQL_SECONDS = (200, 2000)
_ABOUT_THE_GAIN = ("Method", "Estimated gain", "Claimed", "CPU seconds")


def _return_of(env: str, policy: Callable[[np.ndarray], np.ndarray]) -> float:
    return score(env, lambda observations, _: (policy(observations), None))


def iql(names: list[str], seeds: list[int], python: str) -> None:
    """The first mark is about the time that `improve` takes. IQL takes no discrete actions."""
    print_header("Log", "Seed", *(f"Return after {x:,} CPU seconds" for x in IQL_SECONDS))
    for name, seed in product(names, seeds):
        if snapshots.MAKERS[name](seed).log["actions"].ndim > 1:
            found = cached(f"iql-{name}-{seed}", partial(_by_iql, name, seed, python))
            pairs = zip(found["returns"], found["steps"], strict=True)
            print_row(name, seed, *(f"{earned:.0f} ({steps:,} steps)" for earned, steps in pairs))


def _by_iql(name: str, seed: int, python: str) -> Arrays:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "log.npz"), **snapshots.MAKERS[name](seed).log)
        command = [python, Path(__file__).with_name("iql.py"), folder, *map(str, IQL_SECONDS)]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        actors = [torch.jit.load(Path(folder, f"{i}.pt")) for i in range(len(IQL_SECONDS))]

    def act(actor: torch.nn.Module, observations: np.ndarray) -> np.ndarray:
        return actor(torch.tensor(observations).float()).detach().numpy()

    returns = [_return_of(TASKS[name], partial(act, actor)) for actor in actors]
    return {"returns": np.array(returns), "steps": np.array(json.loads(printed.splitlines()[-1]))}


def mixed(names: list[str], seeds: list[int]) -> None:
    returns = "The log's return", "Its best logger's", "Improved"
    print_header("Log", "Seed", *returns, *_ABOUT_THE_GAIN, "One state (ms)")
    for name, seed in product(names, seeds):
        log = snapshots.MAKERS[name](seed).log
        found, cells = _timed(log, snapshots.GAMMA)
        figures = *_logged_returns(log), _return_of(TASKS[name], found.policy)
        answer = partial(found.policy.as_module(), torch.tensor(log["observations"][:1]).float())
        milliseconds = min(timeit.repeat(answer, timer=time.process_time, repeat=3, number=1000))
        print_row(name, seed, *(f"{x:.0f}" for x in figures), *cells, f"{milliseconds:.3f}")


def _logged_returns(log: Arrays) -> tuple[float, float]:
    """Return the mean of all episodes, and that of the best of the five loggers."""
    is_last = log["terminals"] | log["timeouts"]
    returns = np.bincount(is_last.cumsum() - is_last, log["rewards"])
    logger = (np.flatnonzero(is_last) - 1) * 5 // len(is_last)
    firsts = np.append(0, logger[:-1])  # an episode belongs to the fifth that it began in
    return returns.mean(), max(returns[firsts == k].mean() for k in range(5))


def random_steps(env_id: str, steps: int, seed: int) -> Arrays:
    env = gym.make(env_id)
    rng = np.random.default_rng(seed)
    observation, _ = env.reset(seed=seed)
    rows = []
    for _ in range(steps):
        action = rng.uniform(env.action_space.low, env.action_space.high)
        after, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, after, terminated, truncated))
        observation = env.reset()[0] if terminated or truncated else after
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def from_random(seeds: list[int]) -> None:
    print_header("Seed", "The log's return", "Improved", *_ABOUT_THE_GAIN)
    for seed in seeds:
        log = random_steps(RANDOM_TASK, RANDOM_STEPS, seed)
        found, cells = _timed(log, snapshots.GAMMA)
        logged = log["rewards"].sum() / log["timeouts"].sum()
        print_row(seed, f"{logged:.0f}", f"{_return_of(RANDOM_TASK, found.policy):.0f}", *cells)


def plants(names: list[str], seeds: list[int]) -> None:
    """Values are discounted, from states all along the log, with the same noise."""
    print_header("Log", "The log's value", "Improved", *_ABOUT_THE_GAIN)
    for problem in (case(name, seed) for name in names for seed in seeds):
        plant = problem.plant
        found, cells = _timed(tdformer.load(problem.table, state=problem.state), GAMMA)
        policies = [(plant.incumbent, plant.dither), (found.policy, 0 * plant.dither)]
        values = [replicate_values(plant, *x, problem.states, [problem.seed]) for x in policies]
        print_row(problem.name, *(f"{x.mean():.2f}" for x in values), *cells)


def _timed(log: object, gamma: float) -> tuple[tdformer.Improvement, list[str]]:
    """Return the improvement, and the cells of `_ABOUT_THE_GAIN`."""
    improve = tdformer.improve  # which imports it
    start = time.process_time()
    found = improve(log, gamma)
    seconds = time.process_time() - start
    gain = "{:+.3g} ({:+.3g} to {:+.3g})".format(found.gain, *found.interval)
    return found, [found._method, gain, "yes" if found.better else "no", f"{seconds:.0f}"]


def no_effect(logs: int) -> None:
    """The state is blurred, so that it is no table and all candidates compete."""
    claims = 0
    for seed in range(logs):
        log = no_action_matters(rng := np.random.default_rng(seed))
        log["state"] = log["state"] + rng.normal(0, 0.1, log["state"].shape)
        claims += tdformer.improve(log, 0.9).better
    print(f"A gain was claimed in {claims} of {logs} logs where no action matters.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["mixed", "iql", "random", "plants", "no-effect"])
    parser.add_argument("--only", nargs="+", choices=[*TASKS, *CASES])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--logs", type=int, default=40)
    parser.add_argument(
        "--d3rlpy", metavar="PYTHON", default=sys.executable, help="an interpreter that has d3rlpy"
    )
    arguments = parser.parse_args()
    if arguments.part == "mixed":
        mixed(arguments.only or list(TASKS), arguments.seeds)
    elif arguments.part == "iql":
        iql(arguments.only or list(TASKS), arguments.seeds, arguments.d3rlpy)
    elif arguments.part == "random":
        from_random(arguments.seeds)
    elif arguments.part == "plants":
        plants(arguments.only or list(CASES), arguments.seeds)
    else:
        no_effect(arguments.logs)


if __name__ == "__main__":
    main()
