"""The values of policies that were never run, against the truth and against d3rlpy's FQE."""

import argparse
import json
import statistics
import subprocess
import tempfile
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

import tdformer
from benchmarks.cache import Arrays, cached
from benchmarks.clinic import Clinic
from benchmarks.other_policies import REPORTED, TUNING, Policy, Task, truth
from benchmarks.suite import available
from benchmarks.tables import print_header, print_row

DRAWS = 16
FQE_STEPS = 50_000


def fqe(
    log: Arrays, gamma: float, policy: Policy, python: str, steps: int = FQE_STEPS
) -> dict[str, Any]:
    """d3rlpy's `value`, its `seconds`, and those of them spent `fitting`. Ids become one-hot."""
    states, rng, count = log["observations"], np.random.default_rng(0), 0
    if log["actions"].ndim > 1:
        draws = np.stack([policy(states.copy(), rng) for _ in range(DRAWS)], axis=1)
    else:
        chosen, count = policy(states), log["actions"].max() + 1
        chances = (np.eye(count)[chosen] if chosen.ndim == 1 else chosen).cumsum(axis=1)
        draws = (chances[:, None] < rng.random((len(states), DRAWS, 1))).sum(axis=2)
    if states.dtype.kind == "i":
        log = log | {"observations": np.eye(states.max() + 1, dtype=np.float32)[states[:, 0]]}
    with tempfile.TemporaryDirectory() as folder:
        problem = Path(folder, "problem.npz")
        np.savez(problem, **log, draws=draws, action_count=count, gamma=gamma, steps=steps)
        command = [python, Path(__file__).with_name("fqe.py"), problem]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(printed.splitlines()[-1])


def task_fqe(task: Task, python: str) -> dict[str, Any]:
    """On the first log, for the task's second policy."""
    return fqe(task.log(0), task.gamma, list(task.covered.values())[1], python)


def measure(task: Task, seed: int) -> list[dict[str, Any]]:
    policies = task.covered | task.uncovered
    results = tdformer.compare(task.log(seed), task.gamma, policies).results
    true = {name: truth(task, name) for name in policies}
    spread, rows = np.ptp([value for value, _ in true.values()]), []
    for name, (value, _) in true.items():
        result = results[name]
        low, high = result.interval or (np.nan, np.nan)
        estimate = np.nan if result.value is None else result.value
        rows.append(
            {
                "truth": value,
                "estimate": estimate,
                "error": np.nan_to_num(abs(estimate - value) / spread, nan=np.inf),
                "width": (high - low) / spread,
                "inside": low <= value <= high,
                "warned": bool(result.warnings),
                "covered": name in task.covered,
            }
        )
    return rows


def accuracy(tasks: list[Task], seeds: int, python: str | None) -> None:
    everything, correlations, paired = [], [], []
    print_header(
        "Task", "Policy", "Covered", "Truth", "Estimates (! warned, ? outside the interval)", "FQE"
    )
    for task in tasks:
        runs = [measure(task, seed) for seed in range(seeds)]
        everything += [row for run in runs for row in run]
        correlations += [
            spearmanr(
                *([row[key] for row in run] for key in ("truth", "estimate")), nan_policy="omit"
            )[0]
            for run in runs
        ]
        spread = np.ptp([row["truth"] for row in runs[0]])
        for i, name in enumerate(task.covered | task.uncovered):
            (value, error), theirs = truth(task, name), ""
            if python and i == 1 and not isinstance(task, Clinic):  # FQE takes no text
                found = cached(f"fqe-{task.name}", partial(task_fqe, task, python))["value"]
                paired.append((runs[0][i]["error"], abs(found - value) / spread))
                theirs = f"{found:.4g}"
            cells = (
                f"{r['estimate']:.4g}{'!' * r['warned']}{'?' * (not r['inside'])}"
                for r in (run[i] for run in runs)
            )
            shown = f"{value:.4g}" + (f" ± {error:.2g}" if error else "")
            print_row(
                task.name,
                name,
                "yes" if name in task.covered else "no",
                shown,
                ", ".join(cells),
                theirs,
            )

    def of(key: str, **where: bool) -> list[Any]:
        return [row[key] for row in everything if all(row[k] == x for k, x in where.items())]

    print(f"\nmedian error over the spread: {np.median(of('error')):.3f}")
    print(f"mean rank correlation: {np.mean(correlations):.3f}")
    print(
        f"without a warning: {len(of('inside', warned=False))} answers, "
        f"{np.mean(of('inside', warned=False)):.1%} inside"
    )
    print(f"their median width over the spread: {np.median(of('width', warned=False)):.3f}")
    print(
        f"warned: {np.mean(of('warned', covered=True)):.1%} of covered, "
        f"{np.mean(of('warned', covered=False)):.1%} of others"
    )
    if paired:
        print(
            "median error on FQE's policies: tdformer {:.3f}, FQE {:.3f}".format(
                *np.median(paired, axis=0)
            )
        )


def speed(tasks: list[Task], python: str | None) -> None:
    print_header("Task", "One policy (s)", "Each further one (s)", "FQE (s)")
    for task in tasks:
        problem, (name, policy) = (task.log(0), task.gamma), next(iter(task.covered.items()))
        alone, one, several = (
            statistics.median(timeit.repeat(run, number=1, repeat=3))
            for run in (
                partial(tdformer.evaluate, *problem, policy=policy),
                partial(tdformer.compare, *problem, {name: policy}),
                partial(tdformer.compare, *problem, task.covered),
            )
        )
        theirs = f"{task_fqe(task, python)['seconds']:.0f}" if python else ""
        print_row(
            task.name, f"{alone:.3g}", f"{(several - one) / (len(task.covered) - 1):.2g}", theirs
        )


def improvement(tasks: list[Task], seeds: int) -> None:
    print_header("Task", "Seed", "Logging policy", "Improved policy", "Estimated gain", "Claimed")
    for task in tasks:
        before, before_error = truth(task, "logging")
        for seed in range(seeds):
            found = tdformer.improve(task.log(seed), task.gamma)
            after, error = task.value(found.policy, episodes=40)
            gain = (
                "none"
                if found.gain is None
                else "{:+.3g} ({:+.3g} to {:+.3g})".format(found.gain, *found.interval)
            )
            print_row(
                task.name,
                seed,
                f"{before:.4g} ± {before_error:.2g}",
                f"{after:.4g} ± {error:.2g}",
                gain,
                "yes" if found.better else "no",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["accuracy", "speed", "improvement"])
    parser.add_argument("--tuning", action="store_true", help="run the tuning tasks instead")
    parser.add_argument("--only", nargs="+", metavar="TASK")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--d3rlpy", metavar="PYTHON", help="an interpreter that has d3rlpy 2.8.1")
    arguments = parser.parse_args()
    makers = TUNING if arguments.tuning else REPORTED
    tasks = [makers[name]() for name in arguments.only or makers if available(name)]
    if arguments.part == "accuracy":
        accuracy(tasks, arguments.seeds, arguments.d3rlpy)
    elif arguments.part == "speed":
        speed(tasks, arguments.d3rlpy)
    else:
        improvement(tasks, arguments.seeds)


if __name__ == "__main__":
    main()
