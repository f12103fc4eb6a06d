"""How well per-step advantages find the bad steps in demonstrations of MetaWorld's pick-place."""

import argparse

import numpy as np
from scipy.stats import rankdata

import tdformer
from benchmarks.cache import Arrays, cached
from benchmarks.suite import embedded
from benchmarks.tables import print_header, print_row
from tdformer.tasks.metaworld import MetaWorld

GAMMA, EPISODES, LONGEST, NOISE = 0.98, 100, 200, 0.1
BURST_CHANCE, BURST_STEPS = 0.03, (4, 12)


def demonstrations(domain: str, seed: int) -> Arrays:
    """The script with slight noise, and bursts of random moves, which are `bad`. Success pays 1."""
    world, rng, rows = MetaWorld(f"{domain}-v3", None), np.random.default_rng(seed), []
    for _ in range(EPISODES):
        state, left = world.reset(int(rng.integers(2**31))), 0
        for step in range(LONGEST):
            left = left or (rng.random() < BURST_CHANCE) * int(rng.integers(*BURST_STEPS))
            intended = np.clip(world.script(state[None])[0] + NOISE * rng.normal(size=4), -1, 1)
            action = rng.uniform(-1, 1, 4) if left else intended
            after, *_, info = world.env.step(action)
            won = bool(info["success"])
            rows.append((state, action, 1.0 * won, after, won, step == LONGEST - 1, left > 0))
            state, left = after, max(left - 1, 0)
            if won:
                break
    names = "observations actions rewards next_observations terminals timeouts bad".split()  # noqa: SIM905
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def through_embedding(log: Arrays) -> Arrays:
    mean, spread = log["observations"].mean(axis=0), log["observations"].std(axis=0) + 1e-6
    names = ("observations", "next_observations")
    return log | {name: embedded((log[name] - mean) / spread, 384) for name in names}


def auc(scores: np.ndarray, bad: np.ndarray) -> float:
    """The chance that a bad step scores below a good one."""
    return float((rankdata(-scores)[bad].mean() - (bad.sum() + 1) / 2) / (~bad).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--domain", default="pick-place")
    parser.add_argument("--seeds", type=int, default=6)
    arguments = parser.parse_args()
    print_header("State", "Seed", "Bad steps", "AUC of `advantage`", "AUC of `td_error`")
    for name, shown in (("39 numbers", dict), ("384-wide embedding", through_embedding)):
        for seed in range(arguments.seeds):
            key = f"demonstrations-{arguments.domain}-{seed}"
            log = shown(cached(key, lambda seed=seed: demonstrations(arguments.domain, seed)))
            bad = log.pop("bad")
            rows = tdformer.row_values(tdformer.evaluate(log, GAMMA), log)
            found = (f"{auc(rows[x], bad):.3f}" for x in ("advantage", "td_error"))
            print_row(name, seed, f"{bad.mean():.0%}", *found)


if __name__ == "__main__":
    main()
