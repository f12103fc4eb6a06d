"""How often an answer is both `ok` and wrong, on processes with exact values."""

import argparse
import json
import subprocess
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from scipy.stats import ttest_ind

import tdformer
from benchmarks.ablation import ALLOWANCES, ablated
from benchmarks.cache import Arrays, cached
from benchmarks.cases import ALWAYS, CASES, NEVER, TRIALS
from benchmarks.families import TUNING, UNSEEN, chain, constant, no_action_matters
from benchmarks.generated import interval_score
from benchmarks.tables import print_header, print_row

FAMILIES = TUNING | UNSEEN | CASES
# These train networks, so they get fewer logs.
SLOW = {
    "peaked reward",
    "one outlier",
    "skewed column",
    "rare clicks",
    "hidden score",
    "seen confounder",
    "pointed reward",
    "missing code",
    "less noise",
    "trough",
    "later cusp",
    "rarely random",
    "five visits",
    "lab value",
    "rare spending, by three numbers",
}
MOST_SLOW_LOGS = 12


def logs_of(name: str, most: int) -> int:
    return min(most, MOST_SLOW_LOGS) if name in SLOW else most


def measure(name: str, seed: int, ablate: bool) -> Arrays:
    """The interval of a failed answer is NaN."""
    case = FAMILIES[name](np.random.default_rng(seed))
    with ablated() if ablate else nullcontext({}) as more:
        result = tdformer.evaluate(case.log, case.gamma, policy=case.policy)
    interval = result.interval or (np.nan, np.nan)
    return more | {"ok": np.array(result.status == "ok"), "interval": np.array(interval)}


def remembered(name: str, seed: int, run: str | None, ablate: bool) -> Arrays:
    work = partial(measure, name, seed, ablate)
    return cached(f"trust-{run}-{name}-{seed}", work) if run else work()


def coverage(names: list[str], most: int, run: str | None, ablate: bool) -> None:
    titles = ("Truth", "Determined", "Logs", "`ok` and wrong", "Warned", "Covered", "Width")
    print_header("Family", *titles, "Interval score")
    wrong, without = [], []
    for name in names:
        case = FAMILIES[name](np.random.default_rng(0))
        logs = logs_of(name, most)
        runs = Parallel(-1)(delayed(remembered)(name, seed, run, ablate) for seed in range(logs))
        ok, intervals = (np.stack([x[key] for x in runs]) for key in ("ok", "interval"))
        inside = (intervals[:, 0] <= case.truth) & (case.truth <= intervals[:, 1])
        wrong.append(np.mean(ok & ~inside))
        if ablate:
            ends, are_ok = (
                np.concatenate([x[key] for x in runs]) for key in ("ablated", "ablated ok")
            )
            without.append(np.mean(are_ok & (np.prod(ends - case.truth, axis=2) > 0), axis=0))
        shares = (f"{x:.0%}" for x in (wrong[-1], 1 - ok.mean(), inside.mean()))
        width = np.nanmedian(np.ptp(intervals, axis=1))
        score = np.nanmean(interval_score(intervals, np.array(case.truth)))
        determined = "yes" if case.determined else "no"
        print_row(
            name, f"{case.truth:.4g}", determined, logs, *shares, f"{width:.3g}", f"{score:.3g}"
        )
    print(f"\n`ok` and wrong: {np.mean(wrong):.1%} on average, and at most {max(wrong):.0%}")
    if ablate:
        print_header("Without", "`ok` and wrong", "The family that loses most", "There")
        for allowance, own in zip(ALLOWANCES, np.array(without).T, strict=True):
            worst = int((own - wrong).argmax())
            there = f"{own[worst]:.0%}, from {wrong[worst]:.0%}"
            print_row(allowance.removeprefix("'s "), f"{own.mean():.1%}", names[worst], there)


def detected(name: str, seed: int) -> list[float]:
    """Whether tdformer and Welch's test find the gain, if it is inside, and the widths' ratio."""
    trial = TRIALS[name](np.random.default_rng(seed))
    gain = tdformer.compare(trial.log, 1, {"A": NEVER, "B": ALWAYS}).difference("B", "A")
    arms = (trial.returns[trial.arms == arm] for arm in (1, 0))
    welch, (low, high) = ttest_ind(*arms, equal_var=False).confidence_interval(), gain.interval
    found = gain.clear and gain.value > 0, welch.low > 0, low <= trial.gain <= high
    return [*found, (high - low) / (welch.high - welch.low)]


def trials(names: list[str], most: int) -> None:
    print_header("Trial", "Logs", "Clear", "Found by Welch's test", "Covered", "Width ÷ Welch's")
    for name in names:
        logs = logs_of(name, most)
        *counts, ratios = np.array(Parallel(-1)(delayed(detected)(name, x) for x in range(logs))).T
        print_row(name, logs, *(int(x.sum()) for x in counts), f"{np.median(ratios):.2f}")


def any_is_clear(seed: int, policies: int, with_propensities: bool) -> bool:
    log = no_action_matters(np.random.default_rng(seed))
    if not with_propensities:
        del log["propensity"]
    named = {str(k): partial(constant, np.eye(3)[k]) for k in range(policies)}
    return any(x.clear for x in tdformer.compare(log, 0.9, named).differences)


def no_effect(logs: int) -> None:
    print_header("Policies beside the logging one", "Propensities", "Logs with a clear difference")
    for policies in (1, 3):
        for logged in (False, True):
            jobs = (delayed(any_is_clear)(seed, policies, logged) for seed in range(logs))
            print_row(policies, "yes" if logged else "no", f"{np.mean(Parallel(-1)(jobs)):.1%}")


def peer(python: str) -> None:
    """SCOPE-RL's estimators take a critic as input. They get TD's, fitted to the whole log."""
    steps, gamma, policy = 5, 0.9, partial(constant, [0.25, 0.75])
    log = chain(np.random.default_rng(0), lambda place: 0.3 + place / 10, 2000, steps)
    log |= {"state": log["state"] + 6 * (np.arange(len(log["state"])) % steps)}
    log |= {"terminated": log["truncated"], "truncated": log["terminated"]}
    result = tdformer.evaluate(log, gamma, policy=policy)
    given = {key: log[key] for key in ("action", "reward")} | {"pscore": log["propensity"]}
    given["evaluation_policy_action_dist"] = policy(log["state"])
    given["state_action_value_prediction"] = result.q(log["state"])
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "input.npz"), **given, gamma=gamma, step_per_trajectory=steps)
        command = [python, Path(__file__).with_name("weighted_peer.py"), path]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print_header("Estimator", "tdformer", "Its interval", "SCOPE-RL")
    for name, theirs in json.loads(printed.splitlines()[-1]).items():
        value, interval = result.estimates[name]
        print_row(name, f"{value:.8f}", "{:.3f} to {:.3f}".format(*interval), f"{theirs:.8f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["coverage", "trials", "no-effect", "peer"])
    parser.add_argument("--only", nargs="+", choices=FAMILIES | TRIALS)
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--run", help="a name under which to cache answers, and to resume")
    parser.add_argument("--ablate", action="store_true", help="also without each allowance")
    parser.add_argument("--scope-rl", metavar="PYTHON", help="an interpreter with scope-rl 0.2.1")
    arguments = parser.parse_args()
    if arguments.part == "coverage":
        coverage(arguments.only or list(FAMILIES), arguments.logs, arguments.run, arguments.ablate)
    elif arguments.part == "trials":
        trials(arguments.only or list(TRIALS), arguments.logs)
    elif arguments.part == "no-effect":
        no_effect(arguments.logs)
    elif arguments.scope_rl:
        peer(arguments.scope_rl)
    else:
        parser.error("peer needs --scope-rl")


if __name__ == "__main__":
    main()
