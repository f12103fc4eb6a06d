"""How often the 95% interval holds the true value, over fresh logs."""

import argparse
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from scipy import stats

import tdformer
from benchmarks.cache import Arrays, cached
from benchmarks.suite import available, world
from benchmarks.tables import print_header, print_row
from benchmarks.worlds import Finite, as_log

TRUTH_EPISODES = 40_000


@dataclass(frozen=True)
class Family:
    kind: str
    task: str
    episodes: int
    cut: int | None = None
    horizon: int | None = None  # undiscounted, and only for tasks that never terminate

    def truth(self) -> tuple[float, float]:
        """The policy's value and its standard error."""
        task = world(self.task)
        if isinstance(task, Finite):
            return float(task.start @ task.values), 0.0

        def simulate() -> Arrays:
            rng = np.random.default_rng(5)
            if self.horizon:
                episodes = islice(task.episodes(rng, self.horizon), TRUTH_EPISODES)
                return {"returns": np.array([sum(step[1] for step in e) for e in episodes])}
            starts = (next(task.episode(rng))[4] for _ in range(TRUTH_EPISODES))
            return {"returns": np.array([task.rollout(start, rng) for start in starts])}

        returns = cached(f"returns-{self.task}-{self.horizon}", simulate)["returns"]
        return returns.mean(), stats.sem(returns)


TUNING = [
    Family("tabular", "cliff", 40),
    Family("continuous", "cartpole", 25),
    Family("continuous", "mountaincar", 15),
    Family("cut off", "pendulum", 100, cut=20),
]
REPORTED = [
    Family("tabular", "frozenlake", 100),
    Family("tabular", "taxi", 300),
    Family("tabular", "sepsis-ids", 1000),
    Family("continuous", "wobbly-cartpole", 60),
    Family("continuous", "continuous-car", 15),
    Family("continuous", "swimmer", 15),
    Family("tabular, cut off", "frozenlake", 300, cut=40),
    Family("continuous, cut off", "wobbly-cartpole", 100, cut=25),
    Family("horizon 50", "pendulum", 60, cut=50, horizon=50),
]


def repeat(family: Family, updates: int, seed: int) -> tuple[dict[str, Any], float]:
    """The result on a fresh log, and the width of the t-interval of its logged returns."""
    task = world(family.task)
    gamma = 1.0 if family.horizon else task.gamma
    source = task.episodes(np.random.default_rng([6, seed]), family.cut)
    episodes = list(islice(source, family.episodes))
    returns = [sum(gamma**t * step[1] for t, step in enumerate(episode)) for episode in episodes]
    t_width = 2 * stats.t.ppf(0.975, len(returns) - 1) * stats.sem(returns)
    edges = np.linspace(0, len(episodes), updates + 2).astype(int)
    first, *later = (as_log(episodes[start:stop]) for start, stop in pairwise(edges))
    result = tdformer.evaluate(first, gamma, horizon=family.horizon)
    for log in later:
        result = result if result.status == "failed" else result.update(log)
    return result.to_dict(), t_width


def report(family: Family, repeats: int, updates: int) -> None:
    truth, truth_error = family.truth()
    jobs = (delayed(repeat)(family, updates, seed) for seed in range(repeats))
    results, t_widths = zip(*Parallel(-1)(jobs), strict=True)
    # A failed result counts as a miss.
    low, high = np.array([result["interval"] or (np.nan, np.nan) for result in results]).T
    complete = family.cut == family.horizon
    print_row(
        family.kind,
        family.task + (f", cut at {family.cut}" if family.cut else ""),
        family.episodes,
        f"{truth:.4g}" + (f" ± {truth_error:.2g}" if truth_error else ""),
        f"{np.mean((low <= truth) & (truth <= high)):.1%}",
        f"{np.nanmean(high - low):.3g}",
        f"{np.nanmean(high - low) / np.mean(t_widths):.2f}" if complete else "",
        f"{np.mean([bool(result['warnings']) for result in results]):.1%}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="run the tuning families instead")
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--updates", type=int, default=0, help="add the log in further parts")
    parser.add_argument("--only", nargs="+", metavar="TASK")
    arguments = parser.parse_args()
    print_header(
        "Family", "Task", "Episodes", "Truth", "Covered", "Width", "÷ t-interval", "Warned"
    )
    for family in TUNING if arguments.tuning else REPORTED:
        if available(family.task) and family.task in (arguments.only or [family.task]):
            report(family, arguments.repeats, arguments.updates)


if __name__ == "__main__":
    main()
