"""What `improve` makes of the mixed logs, and how often it claims a gain where there is none."""

import argparse
import json
import subprocess
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import torch

import tdformer
from benchmarks import snapshots
from benchmarks.cache import Arrays
from benchmarks.families import no_action_matters
from benchmarks.learning import score
from benchmarks.tables import print_header, print_row

TASKS = {
    "lander-mixed": "LunarLander-v3",
    "hopper-mixed": "Hopper-v5",
    "halfcheetah-mixed": "HalfCheetah-v5",
}


def iql(log: Arrays, env: str, python: str, marks: list[float]) -> list[str]:
    """Give the return of d3rlpy's IQL after each number of CPU seconds, with its steps."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "log.npz"), **log)
        command = [python, Path(__file__).with_name("iql.py"), folder, *map(str, marks)]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        actors = [torch.jit.load(Path(folder, f"{i}.pt")) for i in range(len(marks))]
    found = (score(env, lambda x, f=f: f(torch.tensor(x).float()).detach().numpy()) for f in actors)
    steps = json.loads(printed.splitlines()[-1])
    return [f"{x:.0f} ({count:,} steps)" for x, count in zip(found, steps, strict=True)]


def mixed(names: list[str], seeds: list[int], python: str | None) -> None:
    """A logger's return is the mean of its episodes in the log, of which each has a fifth."""
    titles = ("The log's return", "Its best logger's", "Improved", "Method", "Claimed")
    peers = ("IQL, in equal time", "In ten times that") if python else ()
    print_header("Log", "Seed", *titles, "CPU seconds", "One state (ms)", *peers)
    for name in names:
        for seed in seeds:
            log, start = snapshots.MAKERS[name](seed).log, time.process_time()
            found = tdformer.improve(log, snapshots.GAMMA)
            seconds, is_last = time.process_time() - start, log["terminals"] | log["timeouts"]
            returns = np.bincount(is_last.cumsum() - is_last, log["rewards"])
            logger = (np.flatnonzero(is_last) - 1) * 5 // len(is_last)
            firsts = np.append(0, logger[:-1])  # an episode belongs to the fifth that it began in
            best = max(returns[firsts == k].mean() for k in range(5))
            module, state = found.policy.as_module(), torch.tensor(log["observations"][:1]).float()
            timer = timeit.Timer(lambda: module(state), timer=time.process_time)  # noqa: B023
            times = f"{seconds:.0f}", f"{min(timer.repeat(3, 1000)):.3f}"
            figures = (f"{x:.0f}" for x in (returns.mean(), best, score(TASKS[name], found.policy)))
            claimed, theirs = "yes" if found.better else "no", [""] * len(peers)
            if python and log["actions"].ndim > 1:  # IQL takes no discrete actions
                theirs = iql(log, TASKS[name], python, [seconds, 10 * seconds])
            print_row(name, seed, *figures, found._method, claimed, *times, *theirs)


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
    parser.add_argument("--d3rlpy", metavar="PYTHON", help="an interpreter that has d3rlpy")
    arguments = parser.parse_args()
    if arguments.part == "mixed":
        mixed(arguments.only, arguments.seeds, arguments.d3rlpy)
    else:
        no_effect(arguments.logs)


if __name__ == "__main__":
    main()
