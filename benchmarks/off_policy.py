"""The values of policies that were never run, against the truth and against d3rlpy's FQE."""

import argparse
import json
import statistics
import subprocess
import sys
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


def measure(task: Task, seed: int) -> Arrays:
    """Each array has an entry for each policy. Errors and widths are shares of the true spread."""
    policies = task.covered | task.uncovered
    found = tdformer.compare(task.log(seed), task.gamma, policies).results
    results = [found[name] for name in policies]
    true = np.array([truth(task, name)[0] for name in policies])
    estimates = np.array([np.nan if x.value is None else x.value for x in results])
    low, high = np.array([x.interval or (np.nan, np.nan) for x in results]).T
    return {
        "truth": true,
        "estimate": estimates,
        "error": np.nan_to_num(abs(estimates - true) / np.ptp(true), nan=np.inf),
        "width": (high - low) / np.ptp(true),
        "inside": (low <= true) & (true <= high),
        "warned": np.array([bool(x.warnings) for x in results]),
        "covered": np.array([name in task.covered for name in policies]),
    }


def remembered(task: Task, seed: int, run: str | None) -> Arrays:
    work = partial(measure, task, seed)
    return cached(f"off-policy-{run}-{task.name}-{seed}", work) if run else work()


def accuracy(tasks: list[Task], seeds: int, run: str | None) -> None:
    print_header(
        "Task", "Policy", "Covered", "Truth", "Estimates (! warned, ? outside the interval)"
    )
    logs = []
    for task in tasks:
        own = [remembered(task, seed, run) for seed in range(seeds)]
        logs += own
        for i, name in enumerate(task.covered | task.uncovered):
            value, error = truth(task, name)
            shown = f"{value:.4g}" + (f" ± {error:.2g}" if error else "")
            cells = (
                f"{x['estimate'][i]:.4g}{'!' * int(x['warned'][i])}{'?' * (not x['inside'][i])}"
                for x in own
            )
            print_row(
                task.name, name, "yes" if name in task.covered else "no", shown, ", ".join(cells)
            )

    every = {key: np.concatenate([x[key] for x in logs]) for key in logs[0]}
    warned, covered = every["warned"], every["covered"]
    ranks = [spearmanr(x["truth"], x["estimate"], nan_policy="omit")[0] for x in logs]
    print_header("Measure", "Result")
    print_row("Median error", f"{np.median(every['error']):.3f}")
    print_row("Mean rank correlation", f"{np.mean(ranks):.3f}")
    print_row("Answers with no warning", f"{np.sum(~warned)} of {len(warned)}")
    print_row("Of those, inside the interval", f"{every['inside'][~warned].mean():.1%}")
    print_row("Their median width", f"{np.median(every['width'][~warned]):.3f}")
    print_row("Covered policies with a warning", f"{warned[covered].mean():.1%}")
    print_row("Other policies with a warning", f"{warned[~covered].mean():.1%}")


def beside_fqe(tasks: list[Task], python: str, run: str | None) -> None:
    """Both value each task's second policy from its first log."""
    print_header("Task", "Truth", "tdformer", "FQE", "tdformer's error", "FQE's")
    errors = []
    for task in tasks:
        if isinstance(task, Clinic):  # FQE takes no text
            continue
        ours = remembered(task, 0, run)
        theirs = float(cached(f"fqe-{task.name}", partial(task_fqe, task, python))["value"])
        true = ours["truth"][1]
        errors.append((ours["error"][1], abs(theirs - true) / np.ptp(ours["truth"])))
        values = (f"{x:.4g}" for x in (true, ours["estimate"][1], theirs))
        print_row(task.name, *values, *(f"{x:.3f}" for x in errors[-1]))
    print_row("median", "", "", "", *(f"{x:.3f}" for x in np.median(errors, axis=0)))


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
    parser.add_argument("part", choices=["accuracy", "fqe", "speed", "improvement"])
    parser.add_argument("--tuning", action="store_true", help="run the tuning tasks instead")
    parser.add_argument("--only", nargs="+", metavar="TASK")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--d3rlpy", metavar="PYTHON", help="an interpreter that has d3rlpy 2.8.1")
    parser.add_argument("--run", help="a name under which to cache answers, and to resume")
    arguments = parser.parse_args()
    makers = TUNING if arguments.tuning else REPORTED
    tasks = [makers[name]() for name in arguments.only or makers if available(name)]
    if arguments.part == "accuracy":
        accuracy(tasks, arguments.seeds, arguments.run)
    elif arguments.part == "fqe":
        beside_fqe(tasks, arguments.d3rlpy or sys.executable, arguments.run)
    elif arguments.part == "speed":
        speed(tasks, arguments.d3rlpy)
    else:
        improvement(tasks, arguments.seeds)


if __name__ == "__main__":
    main()
