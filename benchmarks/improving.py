"""What `improve` makes of the mixed logs, and how often it claims a gain where there is none."""

import argparse
import time
import timeit

import numpy as np
import torch

import tdformer
from benchmarks import snapshots
from benchmarks.families import no_action_matters
from benchmarks.learning import score
from benchmarks.tables import print_header, print_row

TASKS = {
    "lander-mixed": "LunarLander-v3",
    "hopper-mixed": "Hopper-v5",
    "halfcheetah-mixed": "HalfCheetah-v5",
}


def mixed(names: list[str], seeds: list[int]) -> None:
    """A logger's return is the mean of its episodes in the log, of which each has a fifth."""
    titles = ("The log's return", "Its best logger's", "Improved", "Method", "Claimed")
    print_header("Log", "Seed", *titles, "Seconds", "One state (ms)")
    for name in names:
        for seed in seeds:
            log, start = snapshots.MAKERS[name](seed).log, time.perf_counter()
            found = tdformer.improve(log, snapshots.GAMMA)
            seconds, is_last = time.perf_counter() - start, log["terminals"] | log["timeouts"]
            returns = np.bincount(is_last.cumsum() - is_last, log["rewards"])
            logger = (np.flatnonzero(is_last) - 1) * 5 // len(is_last)
            firsts = np.append(0, logger[:-1])  # an episode belongs to the fifth that it began in
            best = max(returns[firsts == k].mean() for k in range(5))
            module, state = found.policy.as_module(), torch.tensor(log["observations"][:1]).float()
            answering = min(timeit.repeat(lambda: module(state), number=1000, repeat=3))  # noqa: B023
            figures = (f"{x:.0f}" for x in (returns.mean(), best, score(TASKS[name], found.policy)))
            claimed = "yes" if found.better else "no"
            print_row(
                name, seed, *figures, found._method, claimed, f"{seconds:.0f}", f"{answering:.3f}"
            )


def no_effect(logs: int) -> None:
    """The state is blurred, so that it is no table and all candidates compete."""
    claims = 0
    for seed in range(logs):
        log = no_action_matters(rng := np.random.default_rng(seed))
        log["state"] = log["state"] + rng.normal(0, 0.1, log["state"].shape)
        claims += tdformer.improve(log, 0.9).better
    print(f"A gain was claimed in {claims} of {logs} logs where no action matters.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["mixed", "no-effect"])
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--logs", type=int, default=40)
    arguments = parser.parse_args()
    if arguments.part == "mixed":
        mixed(arguments.only, arguments.seeds)
    else:
        no_effect(arguments.logs)


if __name__ == "__main__":
    main()
