"""What pretraining adds: the shipped model beside the same one as built, on logs of every size."""

import argparse
import warnings
from collections import defaultdict

import numpy as np

import tdformer
from benchmarks import suite
from benchmarks.accuracy import geometric_mean
from benchmarks.suite import Case, available
from benchmarks.tables import print_header, print_row
from tdformer.models import AdaptiveTDTransformer


def error(case: Case, seed: int, weights: object) -> float:
    """A failed result scores as a constant does."""
    result, truth = tdformer.evaluate(case.log(seed), case.gamma, weights=weights), case.truth()
    if result.status == "failed":
        return 1.0
    misses = result.predict(truth["observations"]) - truth["values"]
    return float(np.sqrt(np.mean(misses**2)) / truth["values"].std())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="run the tuning logs instead")
    parser.add_argument("--weights", help="a checkpoint, in place of the shipped one")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*do not occur in the log")
    cases = suite.REPORTED + suite.SHORT_AND_WIDE
    cases = suite.TUNING + suite.TUNING_SHORT_AND_WIDE if arguments.tuning else cases

    print_header("Log", "Pretrained", "Each seed", "As built")
    ratios = defaultdict(list)
    for case in cases:
        if (
            not available(case.task) or case.truth()["observations"].ndim == 1
        ):  # a table has no model
            continue
        trained, built = (
            [error(case, seed, weights) for seed in range(arguments.seeds)]
            for weights in (arguments.weights, AdaptiveTDTransformer())
        )
        each = ", ".join(f"{x:.3f}" for x in trained)
        print_row(case.name, f"{geometric_mean(trained):.3f}", each, f"{geometric_mean(built):.3f}")
        ratios[case.transitions].append(geometric_mean(trained) / geometric_mean(built))
    print()
    for size, found in sorted(ratios.items()):
        print(f"{size:,} transitions: {geometric_mean(found):.2f} of the error as built")


if __name__ == "__main__":
    main()
