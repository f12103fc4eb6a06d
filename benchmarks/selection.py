"""Choosing among snapshots of a neural policy from one log: errors, picks, intervals and time."""

import argparse
import time
from functools import partial
from typing import Any

import numpy as np
from scipy.stats import spearmanr

import tdformer
from benchmarks.cache import Arrays, cached
from benchmarks.large_logs import alone, peak_gigabytes
from benchmarks.off_policy import FQE_STEPS, fqe
from benchmarks.snapshots import GAMMA, MAKERS, SINGLE_LOGGER
from benchmarks.tables import print_header, print_row


def answers(name: str, seed: int, options: dict[str, Any]) -> Arrays:
    """`clear` has the sign of each clear difference, row less column. `best` is a true value."""
    problem = MAKERS[name](seed)
    found = tdformer.compare(
        problem.log, GAMMA, problem.policies, horizon=problem.horizon, **options
    )
    names, known = list(problem.policies), {k: x[0] for k, x in problem.truth.items()}
    results, clear = [found.results[name] for name in names], np.zeros((len(names),) * 2)
    for x in found.differences:
        if x.clear and "logged" not in (x.policy, x.other):
            clear[names.index(x.policy), names.index(x.other)] = 1
    return {
        "truth": np.array([known[name] for name in names]),
        "value": np.array([-np.inf if x.value is None else x.value for x in results]),
        "interval": np.array([x.interval or (-np.inf, np.inf) for x in results]),
        "ok": np.array([x.status == "ok" for x in results]),
        "clear": clear - clear.T,
        # The logging policy is worth about what its episodes earned.
        "best": np.array(known.get(str(found.best), found.results["logged"].value)),
        "top": np.array(known.get(next(iter(found.results)), found.results["logged"].value)),
    }


def scores(found: Arrays) -> dict[str, Any]:
    """All are shares of the spread of the true values. A failed answer has an infinite error."""
    true, values, (low, high) = found["truth"], found["value"], found["interval"].T
    spread, gaps = np.ptp(true), true[:, None] - true
    return {
        "error": np.mean(abs(values - true)) / spread,
        "rank": spearmanr(values, true)[0],
        "regret": (true.max() - found["best"]) / spread,
        "regret of the top": (true.max() - found.get("top", true[values.argmax()])) / spread,
        "inside": ((low <= true) & (true <= high))[found["ok"]],
        "widths": (high - low) / spread,
        "far and clear": found["clear"][gaps > spread / 4] > 0,
        "wrong sign": found["clear"][gaps > 0] < 0,
    }


def print_scores(name: str, seed: object, runs: list[dict[str, Any]]) -> None:
    means = (np.mean([x[key] for x in runs]) for key in list(runs[0])[:4])
    inside, widths, *pairs = (np.concatenate([x[key] for x in runs]) for key in list(runs[0])[4:])
    print_row(
        name,
        seed,
        *(f"{mean:.{digits}f}" for mean, digits in zip(means, (3, 2, 3, 3), strict=True)),
        f"{len(inside)} of {len(widths)}",
        inside.sum(),
        f"{np.median(widths):.2f}",
        *(f"{x.sum()} of {len(x)}" for x in pairs),
    )


def remembered(name: str, seed: int, options: dict[str, Any], run: str | None) -> Arrays:
    work, label = partial(answers, name, seed, options), "-".join(map(str, options.values()))
    return cached(f"selection-{run}-{name}-{seed}-{label}", work) if run else work()


def accuracy(names: list[str], seeds: list[int], options: dict[str, Any], run: str | None) -> None:
    titles = ("Error", "Rank", "Regret of `best`", "Of the top value", "No warning", "Inside")
    print_header("Log", "Seed", *titles, "Width", "Far pairs that are clear", "Wrong sign")
    every = {}
    for name in names:
        for seed in seeds:
            every[name, seed] = remembered(name, seed, options, run)
            print_scores(name, seed, [scores(every[name, seed])])
    print_totals(every)


def print_totals(every: dict[tuple[str, int], Arrays]) -> None:
    """Misses and errors are shares of the spread of the true values."""
    misses = []
    for found in every.values():
        true, (low, high) = found["truth"], found["interval"].T
        misses += [*(np.maximum(low - true, true - high) / np.ptp(true))[found["ok"]]]
    missed = [x for x in misses if x > 0]
    print(f"\n{len(missed)} of {len(misses)} `ok` intervals miss,", end=" ")
    print(f"by at most {max(missed, default=0):.3f}.")
    for (name, seed), found in every.items():
        if name.endswith("-single") and not name.startswith("lander"):
            error = abs(found["value"] - found["truth"])[SINGLE_LOGGER] / np.ptp(found["truth"])
            print(f"The policy that made {name}, seed {seed}, is off by {error:.3f}.")


def repeatability(names: list[str], seed: int, options: dict[str, Any], run: str | None) -> None:
    """How far the values from one log move with the seed of the fit."""
    print_header("Log", "Seed", "Mean difference between two fits, over the spread")
    for name in names:
        one, other = (remembered(name, seed, options | x, run) for x in ({}, {"seed": 1}))
        print_row(
            name, seed, f"{np.mean(abs(one['value'] - other['value'])) / np.ptp(one['truth']):.3f}"
        )


def timed(name: str) -> tuple[float, float]:
    problem, compare = MAKERS[name](0), tdformer.compare
    start = time.perf_counter()
    compare(problem.log, GAMMA, problem.policies, horizon=problem.horizon)
    return time.perf_counter() - start, peak_gigabytes()


def speed(names: list[str], python: str | None, steps: int) -> None:
    """FQE's steps cost the same for any policy, so two are timed, and scaled up to all."""
    print_header("Log", "Policies", "Seconds", "Peak (GB)", "FQE, each (s)", "Ratio")
    for name in names:
        problem, theirs = MAKERS[name](0), ["", ""]
        (seconds, peak), count = alone(timed, name), len(problem.policies)
        if python:
            two = list(problem.policies.values())[-2:]
            runs = [fqe(problem.log, GAMMA, policy, python, steps) for policy in two]
            each = [run["seconds"] + (FQE_STEPS / steps - 1) * run["fitting"] for run in runs]
            theirs = [", ".join(f"{x:.0f}" for x in each), f"{count * np.mean(each) / seconds:.0f}"]
        print_row(name, count, f"{seconds:.1f}", f"{peak:.2f}", *theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["accuracy", "repeatability", "speed"])
    parser.add_argument("--only", nargs="+", choices=MAKERS, default=list(MAKERS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--run", help="a name under which to cache answers, and to resume")
    parser.add_argument("--estimator", default="auto")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--d3rlpy", metavar="PYTHON", help="an interpreter that has d3rlpy 2.8.1")
    parser.add_argument("--fqe-steps", type=int, default=FQE_STEPS, help="to time, and scale up")
    arguments = parser.parse_args()
    options = {"estimator": arguments.estimator} | ({"quick": True} if arguments.quick else {})
    if arguments.part == "accuracy":
        accuracy(arguments.only, arguments.seeds, options, arguments.run)
    elif arguments.part == "repeatability":
        repeatability(arguments.only, arguments.seeds[0], options, arguments.run)
    else:
        speed(arguments.only, arguments.d3rlpy, arguments.fqe_steps)


if __name__ == "__main__":
    main()
