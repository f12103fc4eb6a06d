"""Tune each plant's own controller from one long log, beside the same search in an ARX model.

A score is the true gain of the setting that was found, as a share of the truly best setting's.
Gains are over the logging policy. A false claim is a setting that was called better, and is not.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.optimize import direct, minimize

import tdformer
from benchmarks.cache import Arrays, cached
from benchmarks.large_logs import alone
from benchmarks.plants.arx import ClosedLoop
from benchmarks.plants.cases import CASES
from benchmarks.plants.problems import Problem, case, generated
from benchmarks.plants.scoring import BASELINES
from benchmarks.plants.simulation import GAMMA, Controller, replicate_values
from benchmarks.tables import print_header, print_row
from tdformer.control.tuning.family import Family, Setting

FIRST_PUBLISHED = 2020
_TRIALS_PER_PARAMETER = 13  # in a global search, and again in a local one
_POLISHED_SHARE = 0.08  # of each range: the local search's first steps
_SEARCHED_STARTS = 32  # of each replicate, in the search for the truly best setting
_ARX_START_EVERY = 80  # rows; with these steps, about the rollouts that `tune` takes
_ARX_STEPS = 150
_SEARCH_NOISE, _FINAL_NOISE = 3, 4


def best_setting(problem: Problem, value_of: Callable[[Controller], float]) -> Arrays:
    """Search the plant's ranges, on the scales that `tune` uses."""
    family = Family.checked(problem.plant.family, problem.plant.ranges)
    count = len(family.ranges)

    def loss(shares: np.ndarray) -> float:
        with np.errstate(all="ignore"):  # a loop may be unstable
            value = value_of(family.policy(family.setting_at(shares)))
        return -np.arcsinh(np.nan_to_num(value, nan=-np.inf))

    trials = _TRIALS_PER_PARAMETER * count
    rough = direct(loss, [(0, 1)] * count, maxfun=trials).x
    simplex = rough + _POLISHED_SHARE * np.eye(count + 1, count, k=-1)
    options = {"maxfev": trials, "initial_simplex": simplex}
    found = minimize(loss, rough, method="Nelder-Mead", options=options)
    return {name: np.array(x) for name, x in family.setting_at(found.x).items()}


def true_value(problem: Problem, control: Controller, noise: int, **options: int) -> float:
    calm = np.zeros_like(problem.plant.dither)
    stream = [problem.seed, noise]
    return replicate_values(problem.plant, control, calm, problem.states, stream, **options).mean()


def rival_settings(problem: Problem) -> dict[str, Setting]:
    """Return the best setting in the plant itself, and in each ARX model."""

    def in_plant() -> Arrays:
        value_of = partial(true_value, problem, noise=_SEARCH_NOISE, starts=_SEARCHED_STARTS)
        return best_setting(problem, value_of)

    def in_arx(informed: bool) -> Arrays:
        loop = ClosedLoop(problem.plant, problem.observations, problem.actions, informed)
        calm = np.zeros_like(problem.plant.dither)
        return best_setting(
            problem, partial(loop.value, dither=calm, every=_ARX_START_EVERY, steps=_ARX_STEPS)
        )

    found = {"best": cached(f"plants-tuned-truth-{problem.name}", in_plant)}
    for name, informed in BASELINES.items():
        kind = "informed-arx" if informed else "arx"
        found[name] = cached(f"plants-tuned-{kind}-{problem.name}", partial(in_arx, informed))
    return {name: {key: float(x) for key, x in own.items()} for name, own in found.items()}


def true_gains(problem: Problem, settings: dict[str, Setting]) -> dict[str, float]:
    """All meet the same noise, which is not that of the search for the best."""
    plant = problem.plant
    stream = [problem.seed, _FINAL_NOISE]
    logged = replicate_values(plant, plant.incumbent, plant.dither, problem.states, stream).mean()
    return {
        name: true_value(problem, plant.family(**setting), _FINAL_NOISE) - logged
        for name, setting in settings.items()
    }


def tuned(problem: Problem, clock: Callable[[], float]) -> tuple[tdformer.Improvement, float]:
    """Return what `tune` finds with only the state named, and its seconds by that `clock`."""
    table, plant = problem.table, problem.plant
    load, tune = tdformer.load, tdformer.tune  # which imports them
    began = clock()
    found = tune(load(table, state=problem.state), GAMMA, plant.family, plant.ranges)
    return found, clock() - began


def measured(problem: Problem) -> dict[str, float]:
    """ARX is told the reward and the exogenous columns."""
    found, seconds = tuned(problem, time.process_time)
    gains = true_gains(problem, rival_settings(problem) | {"tdformer": found.parameters})
    most = max(gains.values())
    gain = gains["tdformer"]
    low, high = found.interval or (np.nan, np.nan)
    return {
        "tdformer": gain / most,
        "If deployed as advised": found.better * gain / most,
        **{name: gains[name] / most for name in BASELINES},
        "Claimed": found.better,
        "False claim": found.better and gain <= 0,
        "Interval holds": low <= gain <= high,
        "CPU seconds": seconds,
    }


def report(problems: list[Problem]) -> None:
    rows = []
    for problem in problems:
        rows.append(measured(problem))
        if len(rows) == 1:
            print_header("Log", *rows[0])
        print_row(problem.name, *map(_cell, rows[-1].values()))
    for title, summary in (("mean", np.mean), ("median", np.median)):
        print_row(title, *(f"{summary([row[key] for row in rows]):.2f}" for key in rows[0]))


def timed_case(name: str, seed: int) -> tuple[int, str]:
    """Return how many parameters a case has, and the seconds that `tune` takes."""
    problem = case(name, seed)
    _, seconds = tuned(problem, time.perf_counter)
    return len(problem.plant.ranges), f"{seconds:.1f}"


def _cell(figure: float) -> str:
    if isinstance(figure, bool | np.bool_):
        return "yes" if figure else "no"
    return f"{figure:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plants.tuning", description=__doc__)
    parser.add_argument("part", choices=["generated", "cases", "times"])
    parser.add_argument("--first", type=int, default=FIRST_PUBLISHED, help="the first seed")
    parser.add_argument("--count", type=int, default=1, help="how many seeds")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    if arguments.part == "generated":
        report([generated(seed) for seed in seeds])
    elif arguments.part == "times":
        print_header("Log", "Parameters", "Seconds")
        for name in CASES:
            print_row(name, *alone(timed_case, name, arguments.first))
    else:
        report([case(name, seed) for name in CASES for seed in seeds])


if __name__ == "__main__":
    main()
