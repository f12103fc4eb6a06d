"""tdformer's and ARX's answers to a problem, and how they stand against the truth.

Values are rewards, in the order of `Problem.policies`. A gain is a candidate's value less the
logging policy's, and the spread is the range of the true values.
"""

import time
from typing import Any

import numpy as np

import tdformer
from benchmarks.cache import Arrays, cached
from benchmarks.plants.arx import arx_values
from benchmarks.plants.problems import Problem, case
from benchmarks.plants.simulation import GAMMA

BASELINES = {"ARX": False, "Informed ARX": True}  # whether each is informed
_LARGE_GAIN = 0.25  # of the spread


def tdformer_answers(problem: Problem, **options: Any) -> Arrays:
    """Compare the controllers with only the state named. `options` go to `compare`."""
    table = problem.table
    load, compare = tdformer.load, tdformer.compare  # which imports them
    began = time.perf_counter()
    log = load(table, state=problem.state)
    comparison = compare(log, GAMMA, problem.controllers, **options)
    return answers_of(problem, comparison, seconds=time.perf_counter() - began)


def answers_of(problem: Problem, comparison: tdformer.Comparison, seconds: float = 0.0) -> Arrays:
    """Return a comparison as arrays, with NaN for whatever failed."""
    sign = -1 if problem.plant.is_cost else 1
    results = [comparison.results[name] for name in problem.policies]
    values = np.array([np.nan if x.value is None else x.value for x in results])
    intervals = np.array([x.interval or (np.nan, np.nan) for x in results])
    pairs = [{x.policy, x.other} for x in comparison.differences]
    gains = [
        comparison.difference(name) if {name, "logged"} in pairs else None
        for name in problem.controllers
    ]
    gain_intervals = np.array([x.interval if x else (np.nan, np.nan) for x in gains])
    return {
        "values": sign * values,
        "intervals": np.sort(sign * intervals),
        "ok": np.array([x.status == "ok" for x in results]),
        "gain intervals": np.sort(sign * gain_intervals),
        "clear": np.array([x is not None and x.clear for x in gains]),
        "codes": np.array([" ".join(w.code for w in x.warnings) for x in results]),
        "seconds": np.array(seconds),
    }


def arx_answers(problem: Problem, informed: bool = False) -> Arrays:
    def work() -> Arrays:
        observations, actions = problem.observations, problem.actions
        began = time.perf_counter()
        values = arx_values(problem.plant, observations, actions, informed)
        return {"values": values, "seconds": np.array(time.perf_counter() - began)}

    kind = "informed-arx" if informed else "arx"
    return cached(f"plants-{kind}-{problem.name}", work)


def gains_of(values: np.ndarray) -> np.ndarray:
    return values[1:] - values[0]


def gain_error(values: np.ndarray, truth: np.ndarray) -> float:
    """Return the mean absolute error in the gains over the spread. A failed gain is taken as 0."""
    gains = gains_of(values)
    gains[np.isnan(gains)] = 0
    return float(np.abs(gains - gains_of(truth)).mean() / np.ptp(truth))


def _misses(intervals: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return ~((intervals[:, 0] <= truth) & (truth <= intervals[:, 1]))


def score(answers: Arrays, truth: np.ndarray) -> Arrays:
    """Return the `error` of one log, and flags for its values and gains.

    Wrong means that the interval misses the truth. A gain is `ok` if both of its values are.
    """
    ok, clear = answers["ok"], answers["clear"]
    true_gains = gains_of(truth)
    has_right_sign = gains_of(answers["values"]) * true_gains > 0
    is_large = np.abs(true_gains) > _LARGE_GAIN * np.ptp(truth)
    return {
        "error": np.array([gain_error(answers["values"], truth)]),
        "wrong values": ok & _misses(answers["intervals"], truth),
        "wrong gains": ok[0] & ok[1:] & _misses(answers["gain intervals"], true_gains),
        "warned": ~ok,
        "failed": np.isnan(answers["values"]),
        "large gains found": (clear & has_right_sign)[is_large],
        "wrong signs": clear & ~has_right_sign,
    }


def measured(problem: Problem, quick: bool = False, run: str | None = None) -> Arrays:
    """Return tdformer's `score`, with both ARX errors. A named run caches tdformer's answers."""

    def work() -> Arrays:
        return tdformer_answers(problem, quick=quick)

    mode = "quick" if quick else "full"
    answers = cached(f"plants-run-{run}-{mode}-{problem.name}", work) if run else work()
    scores = score(answers, problem.truth)
    for name, informed in BASELINES.items():
        values = arx_answers(problem, informed)["values"]
        scores[name] = np.array([gain_error(values, problem.truth)])
    return scores


def timed_case(name: str, seed: int, quick: bool) -> list[str]:
    """Return the seconds and the error of one case, as the cells of a table."""
    problem = case(name, seed)
    answers = tdformer_answers(problem, quick=quick)
    return [f"{answers['seconds']:.1f}", f"{gain_error(answers['values'], problem.truth):.3f}"]
