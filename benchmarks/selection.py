"""Choosing among snapshots of a neural policy from one log: errors, picks, intervals and time."""

import argparse
import time
from typing import Any

import numpy as np
from scipy.stats import spearmanr

import tdformer
from benchmarks.off_policy import FQE_STEPS, fqe
from benchmarks.scale import alone, peak_gigabytes
from benchmarks.snapshots import GAMMA, TUNING, UNSEEN, Problem
from benchmarks.tables import print_header, print_row

MAKERS = TUNING | UNSEEN


def scores(problem: Problem, comparison: tdformer.Comparison) -> dict[str, Any]:
    """As shares of the spread of the true values. A failed answer has an infinite error."""
    results = [comparison.results[name] for name in problem.policies]
    true = np.array([problem.truth[name][0] for name in problem.policies])
    values = np.array([-np.inf if x.value is None else x.value for x in results])
    low, high = np.array([x.interval or (-np.inf, np.inf) for x in results]).T
    ok, spread = np.array([x.status == "ok" for x in results]), np.ptp(true)
    # `best` may be the logging policy, which is worth about what its episodes earned.
    known = {name: value for name, (value, _) in problem.truth.items()}
    picked = known.get(str(comparison.best), comparison.results["logged"].value)
    return {
        "error": np.mean(abs(values - true)) / spread,
        "rank": spearmanr(values, true)[0],
        "regret": (true.max() - picked) / spread,
        "regret of the top": (true.max() - true[values.argmax()]) / spread,
        "answers": len(results),
        "inside": ((low <= true) & (true <= high))[ok],
        "widths": (high - low)[ok] / spread,
    }


def print_scores(name: str, seed: object, runs: list[dict[str, Any]]) -> None:
    means = (np.mean([x[key] for x in runs]) for key in list(runs[0])[:4])
    inside, widths = (np.concatenate([x[key] for x in runs]) for key in ("inside", "widths"))
    print_row(
        name,
        seed,
        *(f"{mean:.{digits}f}" for mean, digits in zip(means, (3, 2, 3, 3), strict=True)),
        f"{len(inside)} of {sum(x['answers'] for x in runs)}",
        inside.sum(),
        f"{np.median(widths):.2f}" if len(widths) else "",
    )


def accuracy(names: list[str], seeds: int, estimator: str) -> None:
    titles = ("Error", "Rank", "Regret of `best`", "Of the top value", "No warning", "Inside")
    print_header("Log", "Seed", *titles, "Width")
    for name in names:
        runs = []
        for seed in range(seeds):
            problem = MAKERS[name](seed)
            found = tdformer.compare(problem.log, GAMMA, problem.policies, estimator=estimator)
            runs.append(scores(problem, found))
            print_scores(name, seed, runs[-1:])
        print_scores("", "all", runs)


def timed(name: str) -> tuple[float, float]:
    problem, compare = MAKERS[name](0), tdformer.compare
    start = time.perf_counter()
    compare(problem.log, GAMMA, problem.policies)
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
    parser.add_argument("part", choices=["accuracy", "speed"])
    parser.add_argument("--only", nargs="+", choices=MAKERS, default=list(MAKERS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--estimator", default="auto")
    parser.add_argument("--d3rlpy", metavar="PYTHON", help="an interpreter that has d3rlpy 2.8.1")
    parser.add_argument("--fqe-steps", type=int, default=FQE_STEPS, help="to time, and scale up")
    arguments = parser.parse_args()
    if arguments.part == "accuracy":
        accuracy(arguments.only, arguments.seeds, arguments.estimator)
    else:
        speed(arguments.only, arguments.d3rlpy, arguments.fqe_steps)


if __name__ == "__main__":
    main()
