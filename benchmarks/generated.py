"""The judge of intervals: generated processes, each valued for its logger and two other policies.

Seeds below 2,000 are for setting constants. Published figures come from the others.
"""

import argparse
from contextlib import nullcontext
from functools import partial

import numpy as np
from joblib import Parallel, delayed

import tdformer
from benchmarks.ablation import ALLOWANCES, ablated
from benchmarks.cache import Arrays, cached
from benchmarks.processes import PARTS, Process, textbook
from benchmarks.tables import print_header, print_row

POLICIES = ("logged", "near", "far")
FIRST_PUBLISHED = 2000


def known(seed: int) -> Arrays:
    """A problem's `scale` is the spread of its true values or the deviation of one return."""

    def work() -> Arrays:
        process = Process(seed)
        log, policies = process.log(), [None, *process.policies.values()]
        truth = np.array([process.truth(policy) for policy in policies])
        returns = np.bincount(log["episode"], process.gamma ** log["step"] * log["reward"])
        usual = [textbook(process, log, policy) for policy in policies]
        ends = [
            [x.value - x.half_width, x.value + x.half_width] if x else [np.nan] * 2 for x in usual
        ]
        scale = np.full(len(truth), max(np.ptp(truth), returns.std()))
        return {"truth": truth, "scale": scale, "textbook": np.array(ends)}

    return cached(f"generated-truth-{seed}", work)


def as_logged(process: Process) -> tdformer.Trajectories:
    log = process.log()
    if process.parts["propensities"] == "missing":
        del log["propensity"]
    return tdformer.load(log)


def answers(seed: int, ablate: bool) -> Arrays:
    process = Process(seed)
    with ablated() if ablate else nullcontext({}) as more:
        found = tdformer.compare(as_logged(process), process.gamma, process.policies)
    results = [found.results[name] for name in POLICIES]
    return more | {
        "value": np.array([np.nan if x.value is None else x.value for x in results]),
        "interval": np.array([x.interval or (np.nan, np.nan) for x in results]),
        "ok": np.array([x.status == "ok" for x in results]),
        "codes": np.array([" ".join(w.code for w in x.warnings) for x in results]),
        "estimator": np.array([x.estimator for x in results]),
    }


def measured(seed: int, run: str | None, ablate: bool) -> Arrays:
    work = partial(answers, seed, ablate)
    parts = {name: np.full(len(POLICIES), x) for name, x in Process(seed).parts.items()}
    own = cached(f"generated-{run}-{seed}", work) if run else work()
    return own | known(seed) | parts | {"policy": np.array(POLICIES)}


def interval_score(interval: np.ndarray, truth: np.ndarray, alpha: float = 0.05) -> np.ndarray:
    """The width, plus 2/α times any miss (Gneiting and Raftery, 2007)."""
    low, high = interval.T
    return high - low + 2 / alpha * np.maximum(np.maximum(low - truth, truth - high), 0)


def summary(found: Arrays, rows: np.ndarray, key: str = "interval") -> list[str]:
    """A failed answer counts as warned, and has no score or width."""
    interval, truth, scale = (found[name][rows] for name in (key, "truth", "scale"))
    ok = found["ok"][rows] | (key == "textbook")
    inside = (interval[:, 0] <= truth) & (truth <= interval[:, 1])
    score, width = interval_score(interval, truth) / scale, np.ptp(interval, axis=1) / scale
    shares = (f"{np.mean(x):.1%}" for x in (ok & ~inside, ~ok, inside))
    return [str(rows.sum()), f"{np.nanmean(score):.3f}", *shares, f"{np.nanmedian(width):.3f}"]


def report(found: Arrays) -> None:
    titles = ("Answers", "Interval score", "`ok` and wrong", "Warned", "Inside", "Median width")
    print_header("Kind", *titles)
    print_row("all", *summary(found, np.ones(len(found["ok"]), bool)))
    for part, choices in (PARTS | {"policy": POLICIES}).items():
        for choice in dict.fromkeys(choices):
            if (rows := found[part] == choice).any():
                print_row(f"{part}: {choice}", *summary(found, rows))
    valid = np.isfinite(found["textbook"][:, 0])
    print_row("tdformer, where a textbook estimator is valid", *summary(found, valid))
    print_row("the textbook estimator there", *summary(found, valid, "textbook"))
    ratios = np.ptp(found["interval"], axis=1) / np.ptp(found["textbook"], axis=1)
    print(f"\nMedian width over the textbook's: {np.nanmedian(ratios):.2f}")
    print(f"Failed: {np.isnan(found['value']).sum()}")


def report_ablation(found: Arrays) -> None:
    print_header(
        "Without", "Answers", "Interval score", "`ok` and wrong", "Warned", "Inside", "Width"
    )
    for k, name in enumerate(ALLOWANCES):
        own = {"interval": found["ablated"][:, k], "ok": found["ablated ok"][:, k]}
        print_row(name.removeprefix("'s "), *summary(found | own, np.ones(len(found["ok"]), bool)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=200)
    parser.add_argument("--first", type=int, default=FIRST_PUBLISHED, help="the first seed")
    parser.add_argument("--run", help="a name under which to cache answers, and to resume")
    parser.add_argument("--workers", type=int, default=-1)
    parser.add_argument("--ablate", action="store_true", help="also without each allowance")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.processes)
    jobs = (delayed(measured)(seed, arguments.run, arguments.ablate) for seed in seeds)
    runs = Parallel(arguments.workers)(jobs)
    report(found := {key: np.concatenate([x[key] for x in runs]) for key in runs[0]})
    if arguments.ablate:
        report_ablation(found)


if __name__ == "__main__":
    main()
