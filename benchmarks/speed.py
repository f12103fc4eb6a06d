"""Seconds for a whole evaluation of 10,000 transitions, beside the MLP's 20,000 steps."""

import time
from collections.abc import Callable

import torch

import tdformer
from benchmarks.baselines import td_mlp
from benchmarks.suite import REPORTED, Case, available
from benchmarks.tables import print_header, print_row


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(case: Case) -> tuple[float, float]:
    log, queries = case.log(seed=0), case.truth()["observations"]
    return (
        seconds(lambda: tdformer.evaluate(log, case.gamma).predict(queries)),
        seconds(lambda: td_mlp(log, case.gamma, queries, seed=0)),
    )


def main() -> None:
    cases = [case for case in REPORTED if case.transitions == 10_000 and available(case.task)]
    measure(cases[0])  # so that neither is charged for imports
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print_header("Log", "tdformer (s)", "MLP (s)", "times faster")
    for case in cases:
        ours, theirs = measure(case)
        print_row(case.name, f"{ours:.2f}", f"{theirs:.1f}", f"{theirs / ours:.1f}")


if __name__ == "__main__":
    main()
