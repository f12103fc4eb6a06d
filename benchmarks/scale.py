"""Time and memory on large logs. Each measurement has a process of its own. Linux only.

What only some parts need is imported there, so that it does not count in the others' memory.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tdformer
from benchmarks.cache import FOLDER
from benchmarks.large_logs import (
    LOGS,
    HopperLog,
    LargeLog,
    alone,
    error_of,
    interval_of,
    peak_gigabytes,
    print_evaluations,
)
from benchmarks.tables import print_header, print_row

GAMMA = LargeLog.gamma
DECISIONS, PUSHES = LargeLog(2 * 10**6, actions=True), (0.2, -0.2, 0.5)
MODEL = FOLDER / "large.safetensors"
Log = LargeLog | HopperLog


def _versions(arguments: argparse.Namespace) -> dict[str, str | None]:
    return {"": None} | ({", beside": arguments.beside} if arguments.beside else {})


def evaluation(arguments: argparse.Namespace) -> None:
    print_evaluations(arguments.logs, arguments.beside)


def fitted_otherwise(log: Log, is_mlp: bool) -> tuple[float, float]:
    """The time leaves out reading. The MLP's error is that of its better checkpoint."""
    from benchmarks.baselines import boosted_returns, td_mlp

    own, truth = tdformer.load(log.path()), log.unseen_states()
    lacks_next = np.isnan(own.next_observations[:, :1])
    arrays = {"observations": own.observations, "rewards": own.rewards}
    arrays |= {"next_observations": np.where(lacks_next, own.observations, own.next_observations)}
    arrays |= {"terminals": own.terminated, "timeouts": own.truncated}
    if is_mlp:
        arrays = {name: x[own.terminated | ~lacks_next[:, 0]] for name, x in arrays.items()}
    fit, start = td_mlp if is_mlp else boosted_returns, time.perf_counter()
    values = np.atleast_2d(fit(arrays, log.gamma, truth["observations"], seed=0))
    return time.perf_counter() - start, min(error_of(x, truth) for x in values)


def peers(_: argparse.Namespace) -> None:
    print_header("Log", "Method", "Seconds", "Error of V")
    for log in (LOGS["million"], LOGS["hopper"]):
        for name in ("Boosting", "MLP"):
            seconds, error = alone(fitted_otherwise, log, name == "MLP")
            print_row(log.name, name, f"{seconds:.1f}", f"{error:.3f}")


def always(action: float, observations: np.ndarray) -> np.ndarray:
    return np.full(len(observations), action)


def compared(log: Log, options: dict[str, Any]) -> tuple[float, float, list[Any]]:
    policies = {str(a): partial(always, a) for a in PUSHES}
    policies = log.problem.policies if isinstance(log, HopperLog) else policies
    compare, start = tdformer.compare, time.perf_counter()
    found = compare(log.path(), log.gamma, policies, **options).results
    seconds = time.perf_counter() - start
    return seconds, peak_gigabytes(), [found[name].to_dict() for name in policies]


def other_policies(arguments: argparse.Namespace) -> None:
    DECISIONS.path()
    print_header("Call", "Seconds", "Peak (GB)", "Action", "Estimator", "Interval", "Truth")
    calls = {f"compare{label}": ({}, source) for label, source in _versions(arguments).items()}
    for call, (options, source) in ({"by TD alone": ({"estimator": "td"}, None)} | calls).items():
        seconds, peak, results = alone(compared, DECISIONS, options, source=source)
        for action, x in zip(PUSHES, results, strict=True):
            said = x["estimator"], interval_of(x), f"{DECISIONS.value_of_always(action):.4g}"
            print_row(call, f"{seconds:.1f}", f"{peak:.2f}", action, *said)


def quick(_: argparse.Namespace) -> None:
    """Errors are shares of the spread of the eleven true values."""
    print_header("Log", "Seconds", "Peak (GB)", "Mean error", "No warning", "Of those, inside")
    for log in (HopperLog(10**5), HopperLog()):
        log.path()
        seconds, peak, results = alone(compared, log, {"quick": True})
        truth = np.array([log.problem.truth[name][0] for name in log.problem.policies])
        values, low, high = np.array([[x["value"], *x["interval"]] for x in results]).T
        ok, error = np.array([not x["warnings"] for x in results]), np.abs(values - truth).mean()
        counts = ok.sum(), np.sum(ok & (low <= truth) & (truth <= high))
        print_row(
            log.name, f"{seconds:.1f}", f"{peak:.2f}", f"{error / np.ptp(truth):.3f}", *counts
        )


def coverage(arguments: argparse.Namespace) -> None:
    """TD alone values the generated processes that are no tables, from logs of 200,000 rows."""
    from benchmarks.generated import FIRST_PUBLISHED, POLICIES, as_logged, known, summary
    from benchmarks.processes import Process

    every, runs = map(Process, range(FIRST_PUBLISHED, 2 * FIRST_PUBLISHED)), []
    for process in [x for x in every if not x.is_table][: arguments.processes]:
        process.episodes = 200_000 // process.steps
        found = tdformer.compare(
            as_logged(process), process.gamma, process.policies, estimator="td"
        )
        results = [found.results[name] for name in POLICIES]
        said = {"interval": [x.interval or (np.nan, np.nan) for x in results]}
        runs.append(known(process.seed) | said | {"ok": [x.status == "ok" for x in results]})
    found = {key: np.concatenate([x[key] for x in runs]) for key in runs[0]}
    titles = ("Answers", "Interval score", "`ok` and wrong", "Warned", "Inside", "Median width")
    print_header("Policy", *titles)
    for name in POLICIES:
        print_row(name, *summary(found, np.tile(POLICIES, len(runs)) == name))


def saving(_: argparse.Namespace) -> None:
    from tests.helpers.processes import autoregression, walk

    print_header("Log", "evaluate (s)", "save (s)")
    for name, log in (("kernel", autoregression(200, 50)), ("table", walk(1100))):
        fits = timeit.repeat(fit := partial(tdformer.evaluate, log, GAMMA), number=1, repeat=5)
        saves = [timeit.timeit(partial(fit().save, MODEL), number=1) for _ in range(5)]
        print_row(name, *(f"{statistics.median(times):.3g}" for times in (fits, saves)))


def predicted(log: LargeLog) -> tuple[float, float]:
    result, start = tdformer.load_result(MODEL), time.perf_counter()
    assert len(result.predict(log.path())) == log.rows
    return time.perf_counter() - start, peak_gigabytes()


def prediction(_: argparse.Namespace) -> None:
    tdformer.evaluate(LOGS["small"].path(), GAMMA).save(MODEL)
    print_header("States", "predict (s)", "Peak (GB)")
    for log in (LOGS["small"], LOGS["million"]):
        log.path()
        print_row(f"{log.rows:,}", *(f"{x:.2f}" for x in alone(predicted, log)))


def start_up(_: argparse.Namespace) -> None:
    command = [Path(sys.executable).with_name("tdformer"), "--help"]
    times = timeit.repeat(
        lambda: subprocess.run(command, check=True, capture_output=True), number=1, repeat=11
    )
    print(f"tdformer --help: median {statistics.median(times):.2f} s, most {max(times):.2f} s")


def traffic(_: argparse.Namespace) -> None:
    """Counted by the kernel, on the TCP connections of each worker's process."""
    from distributed import Client

    from tests.helpers.cluster import Cluster

    def moved(pid: int) -> np.ndarray:
        listed = subprocess.run(["ss", "-tinpOH"], check=True, capture_output=True, text=True)
        own = "\n".join(line for line in listed.stdout.splitlines() if f"pid={pid}," in line)
        counts = (re.findall(rf"bytes_{way}:(\d+)", own) for way in ("received", "sent"))
        return np.array([sum(map(int, found)) for found in counts])

    print_header("Rows", "Worker", "Received (MB)", "Sent (MB)")
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.start_scheduler()
        pids = [cluster.start_worker(name).pid for name in "ab"]
        client = cluster.enter_context(Client(cluster.address))
        client.wait_for_workers(2)
        for log in (LargeLog(3 * 10**5), LargeLog(10**6)):
            before = list(map(moved, pids))
            tdformer.evaluate(log.path(), GAMMA, scheduler=client)
            for i, pid in enumerate(pids):
                megabytes = (moved(pid) - before[i]) / 1e6
                print_row(f"{log.rows:,}", i + 1, *(f"{x:.1f}" for x in megabytes))


def main() -> None:
    parts = {
        "rows": evaluation,
        "peers": peers,
        "policies": other_policies,
        "quick": quick,
        "coverage": coverage,
        "save": saving,
        "predict": prediction,
        "help": start_up,
        "traffic": traffic,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=LOGS)
    parser.add_argument("--processes", type=int, default=20)
    parser.add_argument("--beside", metavar="SRC", help="another version's source, to time too")
    arguments = parser.parse_args()
    for name in arguments.only:
        parts[name](arguments)
        print()


if __name__ == "__main__":
    main()
