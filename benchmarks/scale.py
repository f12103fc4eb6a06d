"""Time and memory on large logs. Each measurement has a process of its own. Linux only."""

import argparse
import multiprocessing
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import tdformer
from benchmarks.cache import FOLDER
from benchmarks.large_logs import GAMMA, LargeLog
from benchmarks.tables import print_header, print_row
from tdformer.logs.streaming.pieces import one_pass

LOGS = [
    *(LargeLog(rows) for rows in (10**5, 10**6, 10**7)),
    *(LargeLog(3 * 10**6, ending=ending) for ending in ("csv", "hdf5")),
    LargeLog(2 * 10**5, columns=500),
    LargeLog(10**6, steps=1),
]
DECISIONS, PUSHES = LargeLog(2 * 10**6, actions=True), (0.2, -0.2, 0.5)
SQUARE = 2048
MODEL = FOLDER / "large.safetensors"


def alone(measure: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def peak_gigabytes() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def with_products(pieces: Iterable[Any], times: list[float]) -> Iterator[Any]:
    """Time a float32 product between pieces, since a shared machine's speed drifts."""
    a, b, out = torch.ones(3, SQUARE, SQUARE)
    for piece in pieces:
        yield piece
        times += timeit.repeat(lambda: torch.mm(a, b, out=out), number=1, repeat=2)


def evaluated(log: LargeLog) -> dict[str, Any]:
    passes, products = {}, []

    def timed(title: str, work: Callable[[Iterable[Any]], Any], *rest: Any) -> Any:
        start, summing = time.perf_counter(), title.startswith("Summing")
        sums = one_pass(title, lambda x: work(with_products(x, products) if summing else x), *rest)
        passes[title.split()[0]] = time.perf_counter() - start - summing * sum(products)
        return sums

    with mock.patch("tdformer.evaluation.core.log.one_pass", timed):
        evaluate, start = tdformer.evaluate, time.perf_counter()
        result = evaluate(log.path(), GAMMA)
        seconds, peak = time.perf_counter() - start - sum(products), peak_gigabytes()
    states = np.random.default_rng(0).normal(size=(5000, log.columns))
    truth, features = log.values(states), len(result._function.critic.weights)
    return {
        "seconds": seconds,
        "peak": peak,
        "passes": passes,
        # Only the one product that no method can avoid counts as work.
        "rate": 2 * log.rows * features**2 / passes["Summing"] / 1e9,
        "machine": 2 * SQUARE**3 / statistics.median(products) / 1e9,
        "error": np.sqrt(np.mean((result.predict(states) - truth) ** 2)) / truth.std(),
        "result": result.to_dict(),
    }


def evaluation(logs: list[LargeLog]) -> None:
    titles = "Seconds", "Three passes (s)", "Peak (GB)", "Rate (GFLOP/s)", "Error of V", "Interval"
    print_header("Log", *titles, "Truth")
    for log in logs:
        log.path()
        found = alone(evaluated, log)
        machine, result = found["machine"], found["result"]
        print_row(
            f"{log.rows:,} × {log.columns}, {log.ending}" + ", one-step" * (log.steps == 1),
            f"{found['seconds']:.1f}",
            " + ".join(f"{seconds:.1f}" for seconds in found["passes"].values()),
            f"{found['peak']:.2f}",
            f"{found['rate']:.0f} of {machine:.0f} ({found['rate'] / machine:.0%})",
            f"{found['error']:.3f}",
            "{:.4f} to {:.4f}".format(*result["interval"])
            + "".join(f", {warning['code']}" for warning in result["warnings"]),
            f"{log.value:.4g}",
        )


def always(action: float, observations: np.ndarray) -> np.ndarray:
    return np.full(len(observations), action)


def decided(pushes: tuple[float, ...]) -> tuple[float, float, list[Any]]:
    """By `evaluate` for one policy, and otherwise by `compare`."""
    policies, start = {str(a): partial(always, a) for a in pushes}, time.perf_counter()
    problem = DECISIONS.path(), GAMMA
    if len(pushes) == 1:
        results = [tdformer.evaluate(*problem, policy=policies[str(pushes[0])])]
    else:
        found = tdformer.compare(*problem, policies).results
        results = [found[name] for name in policies]
    return time.perf_counter() - start, peak_gigabytes(), [each.to_dict() for each in results]


def other_policies() -> None:
    DECISIONS.path()
    print_header("Call", "Seconds", "Peak (GB)", "Action", "Interval", "Truth")
    for call, pushes in (("evaluate", PUSHES[:1]), ("compare", PUSHES)):
        seconds, peak, results = alone(decided, pushes)
        for action, result in zip(pushes, results, strict=True):
            interval = "{:.4f} to {:.4f}".format(*result["interval"])
            interval += "".join(f", {warning['code']}" for warning in result["warnings"])
            truth = f"{DECISIONS.value_of_always(action):.4g}"
            print_row(call, f"{seconds:.1f}", f"{peak:.2f}", action, interval, truth)


def saving() -> None:
    from tests.processes import autoregression, walk

    print_header("Log", "evaluate (s)", "save (s)")
    for name, log in (("kernel", autoregression(200, 50)), ("table", walk(1100))):
        fits = timeit.repeat(fit := partial(tdformer.evaluate, log, GAMMA), number=1, repeat=5)
        saves = [timeit.timeit(partial(fit().save, MODEL), number=1) for _ in range(5)]
        print_row(name, *(f"{statistics.median(times):.3g}" for times in (fits, saves)))


def predicted(log: LargeLog) -> tuple[float, float]:
    result, start = tdformer.load_result(MODEL), time.perf_counter()
    assert len(result.predict(log.path())) == log.rows
    return time.perf_counter() - start, peak_gigabytes()


def prediction() -> None:
    tdformer.evaluate(LOGS[0].path(), GAMMA).save(MODEL)
    print_header("States", "predict (s)", "Peak (GB)")
    for log in LOGS[:3]:
        log.path()
        print_row(f"{log.rows:,}", *(f"{x:.2f}" for x in alone(predicted, log)))


def start_up() -> None:
    command = [Path(sys.executable).with_name("tdformer"), "--help"]
    times = timeit.repeat(
        lambda: subprocess.run(command, check=True, capture_output=True), number=1, repeat=11
    )
    print(f"tdformer --help: median {statistics.median(times):.2f} s, most {max(times):.2f} s")


def traffic() -> None:
    """Counted by the kernel, on the TCP connections of each worker's process."""
    from distributed import Client

    from tests.cluster import Cluster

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
        for log in (LargeLog(3 * 10**5), LargeLog(3 * 10**6)):
            before = list(map(moved, pids))
            tdformer.evaluate(log.path(), GAMMA, scheduler=client)
            for i, pid in enumerate(pids):
                megabytes = (moved(pid) - before[i]) / 1e6
                print_row(f"{log.rows:,}", i + 1, *(f"{x:.1f}" for x in megabytes))


def main() -> None:
    parts = {
        "rows": lambda: evaluation(LOGS[:3]),
        "shapes": lambda: evaluation(LOGS[3:]),
        "policies": other_policies,
        "save": saving,
        "predict": prediction,
        "help": start_up,
        "traffic": traffic,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    for name in arguments.only:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
