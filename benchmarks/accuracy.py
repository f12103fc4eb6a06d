"""Error of V on unseen states, beside three baselines."""

import argparse
import warnings

import numpy as np

import tdformer
from benchmarks import baselines
from benchmarks.cache import cached
from benchmarks.suite import REPORTED, TUNING, Case, available
from benchmarks.tables import print_header, print_row


def errors(case: Case, seed: int) -> tuple[dict[str, float], tdformer.Result]:
    """Each method's root-mean-square error, over the standard deviation of the true values."""
    log, truth = case.log(seed), case.truth()
    problem = (log, case.gamma, truth["observations"])
    result = tdformer.evaluate(log, case.gamma)
    predictions = {
        "tdformer": result.predict(truth["observations"]),
        "MLP": cached(
            f"mlp-{case.name}-{seed}", lambda: {"values": baselines.td_mlp(*problem, seed)}
        )["values"],
        "LSTD": baselines.linear_lstd(*problem),
        "boosting": baselines.boosted_returns(*problem, seed),
    }
    # The minimum gives the MLP the better of its checkpoints.
    return {
        name: np.sqrt(np.mean((values - truth["values"]) ** 2, axis=-1)).min()
        / truth["values"].std()
        for name, values in predictions.items()
    }, result


def geometric_mean(values: list[float]) -> float:
    return float(np.exp(np.mean(np.log(values))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="run the tuning logs instead")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", metavar="TASK", help="run these tasks' logs")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*do not occur in the log")  # they count as errors anyway

    methods, everything, flagged = ("tdformer", "MLP", "LSTD", "boosting"), [], []
    print_header("Log", *methods, "truth's own error", "tdformer, each seed")
    for case in TUNING if arguments.tuning else REPORTED:
        if (arguments.only and case.task not in arguments.only) or not available(case.task):
            continue
        runs, results = zip(*(errors(case, seed) for seed in range(arguments.seeds)), strict=True)
        truth = case.truth()
        print_row(
            case.name,
            *(f"{geometric_mean([run[method] for run in runs]):.3f}" for method in methods),
            f"{np.sqrt(truth['variances'].mean()) / truth['values'].std():.3f}",
            ", ".join(f"{run['tdformer']:.3f}" for run in runs),
        )
        everything += runs
        flagged += [
            f"{case.name} seed {seed}: {warning.code}"
            for seed, result in enumerate(results)
            for warning in result.warnings
        ]
    print()
    for method in methods[1:]:
        ratios = [run["tdformer"] / run[method] for run in everything]
        print(f"against {method}: geometric mean {geometric_mean(ratios):.3f}")
    print("warnings:", "; ".join(flagged) or "none")


if __name__ == "__main__":
    main()
