"""Seconds for a whole evaluation of 10,000 transitions, beside the MLP's 20,000 steps."""

import time
import warnings
from collections.abc import Callable

import torch

import tdformer
from benchmarks.baselines import MLP_CHECKPOINTS, td_mlp
from benchmarks.suite import REPORTED, Case, available
from benchmarks.tables import print_header, print_row

QUERIES = 300
TIMED_STEPS = 2000  # of the MLP, whose steps all cost the same


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def time_tdformer(case: Case) -> float:
    log = case.log(seed=0)
    queries = log["observations"][:QUERIES]
    return seconds(lambda: tdformer.evaluate(log, case.gamma).predict(queries))


def time_mlp(case: Case, threads: int) -> float:
    log = case.log(seed=0)
    queries = log["observations"][:QUERIES]
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    elapsed = seconds(lambda: td_mlp(log, case.gamma, queries, seed=0, checkpoints=(TIMED_STEPS,)))
    torch.set_num_threads(usual)
    return elapsed * MLP_CHECKPOINTS[-1] / TIMED_STEPS


def main() -> None:
    warnings.filterwarnings("ignore", ".*do not occur in the log")
    cases = [case for case in REPORTED if case.transitions == 10_000 and available(case.task)]
    # These first runs also pay for imports. A small network can be quicker on one thread.
    time_tdformer(cases[0])
    time_mlp(cases[0], threads=1)
    threads = min((torch.get_num_threads(), 1), key=lambda count: time_mlp(cases[0], count))
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; the MLP on {threads}\n")
    print_header("Log", "tdformer (s)", "MLP (s)", "times faster")
    for case in cases:
        ours, theirs = time_tdformer(case), time_mlp(case, threads)
        print_row(case.name, f"{ours:.2f}", f"{theirs:.1f}", f"{theirs / ours:.1f}")


if __name__ == "__main__":
    main()
