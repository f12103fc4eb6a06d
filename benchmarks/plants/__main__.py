"""Value six controllers from one long log of each plant, against the truth and an ARX model.

Errors are mean absolute errors in the gains over the logging policy, as shares of the spread of
the true values. A large gain is over a quarter of the spread. A wrong sign is one called clear.
"""

import argparse
from itertools import chain, product

import numpy as np
from joblib import Parallel, delayed

from benchmarks.cache import Arrays
from benchmarks.large_logs import alone
from benchmarks.plants.cases import CASES
from benchmarks.plants.problems import Problem, case, generated
from benchmarks.plants.scoring import BASELINES, measured, timed_case
from benchmarks.tables import print_header, print_row

FIRST_PUBLISHED = 2000
_SHARES = {
    "Values `ok` and wrong": "wrong values",
    "Gains `ok` and wrong": "wrong gains",
    "Warned": "warned",
    "Large gains clear": "large gains found",
}


def _share(flags: np.ndarray) -> str:
    return f"{flags.mean():.1%} of {len(flags)}" if len(flags) else "none"


def print_scores(title: str, scores: list[Arrays]) -> None:
    pooled = {key: np.concatenate([x[key] for x in scores]) for key in scores[0]}
    print_row(
        title,
        f"{pooled['error'].mean():.3f}",
        *(f"{pooled[name].mean():.3f}" for name in BASELINES),
        *(_share(pooled[key]) for key in _SHARES.values()),
        pooled["wrong signs"].sum(),
        pooled["failed"].sum(),
    )


def report(problems: list[Problem], quick: bool, run: str | None, workers: int) -> None:
    print_header("Log", "tdformer", *BASELINES, *_SHARES, "Wrong signs", "Failed")
    jobs = (delayed(measured)(problem, quick, run) for problem in problems)
    scores = []
    for score in Parallel(workers, return_as="generator")(jobs):
        print_scores(problems[len(scores)].name, [score])
        scores.append(score)
    print_scores("all", scores)
    errors = np.concatenate([x["error"] for x in scores])
    print(f"\ntdformer's median error: {np.median(errors):.3f}")
    for name in BASELINES:
        others = np.concatenate([x[name] for x in scores])
        wins = np.sum(errors < others)
        print(f"{name}'s: {np.median(others):.3f}. tdformer is closer on {wins} of {len(scores)}")
    noise = max(problem.truth_noise for problem in problems)
    print(f"Largest standard error of a truth: {noise:.3f} of its spread")


def print_times(names: list[str], beside: str | None) -> None:
    """Time each `compare` in a process of its own, by default and with `quick`."""
    sources = [None, beside] if beside else [None]
    print_header("Log", "quick", *("Seconds", "Error") * len(sources))
    for name, quick in product(names, (False, True)):
        runs = [
            alone(timed_case, name, FIRST_PUBLISHED, quick, source=source) for source in sources
        ]
        print_row(name, quick, *chain(*runs))


def main() -> None:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--first", type=int, default=FIRST_PUBLISHED, help="the first seed")
    common.add_argument("--quick", action="store_true", help="compare with quick=True")
    common.add_argument("--run", help="a name under which to cache answers, and to resume")
    common.add_argument("--workers", type=int, default=-1)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plants", description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    drawn = parts.add_parser("generated", parents=[common], help="a new plant for each seed")
    drawn.add_argument("--count", type=int, default=40)
    fixed = parts.add_parser("cases", parents=[common], help=", ".join(CASES))
    fixed.add_argument("--seeds", type=int, default=3, help="how many logs of each plant")
    timed = parts.add_parser("times", help="the seconds that the cases take")
    timed.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    timed.add_argument("--beside", metavar="SRC", help="another version's source, to time too")
    arguments = parser.parse_args()
    if arguments.part == "times":
        print_times(arguments.only, arguments.beside)
        return

    first = arguments.first
    if arguments.part == "generated":
        problems = [generated(seed) for seed in range(first, first + arguments.count)]
    else:
        seeds = range(first, first + arguments.seeds)
        problems = [case(name, seed) for name in CASES for seed in seeds]
    report(problems, quick=arguments.quick, run=arguments.run, workers=arguments.workers)


if __name__ == "__main__":
    main()
