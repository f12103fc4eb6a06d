"""What a fit costs, and each question after it. Every row is timed in a process of its own."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tdformer
from benchmarks.large_logs import alone, peak_gigabytes
from benchmarks.snapshots import GAMMA, MAKERS, Problem
from benchmarks.tables import print_header, print_row

Rows = list[tuple[str, float, float]]


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - start


def error(found: Any, problem: Problem) -> float:
    """The mean error over the spread of the true values."""
    true = np.array([value for value, _ in problem.truth.values()])
    values = np.array([found.results[name].value for name in problem.truth])
    return float(np.abs(values - true).mean() / np.ptp(true))


def a_tenth_more(name: str) -> dict[str, np.ndarray]:
    """Every tenth episode of another log of the same kind."""
    log = MAKERS[name](1).log
    is_last = log["terminals"] | log["timeouts"]
    return {key: x[(is_last.cumsum() - is_last) % 10 == 0] for key, x in log.items()}


def _asked(problem: Problem) -> tuple[Any, Rows]:
    fitted, fitting = timed(tdformer.fit, problem.log, GAMMA, horizon=problem.horizon)
    found, comparing = timed(fitted.compare, problem.policies)
    return fitted, [
        ("fit, then compare", fitting + comparing, error(found, problem)),
        ("of that, fit", fitting, np.nan),
        ("one more policy", timed(fitted.evaluate, problem.policies["7"])[1], np.nan),
    ]


def asked(name: str) -> Rows:
    return _asked(MAKERS[name](0))[1]


def kept(name: str) -> Rows:
    problem, more = MAKERS[name](0), a_tenth_more(name)
    fitted, rows = _asked(problem)
    with tempfile.TemporaryDirectory() as folder:
        fitted.save(path := Path(folder, "fit"))
        rows += [("opening its file", timed(tdformer.load_evaluator, path)[1], np.nan)]
    fitted, seconds = timed(fitted.update, more)
    values = {
        k: fitted.evaluate(x).value - problem.truth[k][0] for k, x in problem.policies.items()
    }
    spread = np.ptp([value for value, _ in problem.truth.values()])
    return [
        *rows,
        ("update with a tenth more", seconds, np.mean(np.abs([*values.values()])) / spread),
    ]


def compared(name: str, **options: Any) -> Rows:
    problem = MAKERS[name](0)
    given = {"gamma": GAMMA, "horizon": problem.horizon} | options
    found, seconds = timed(tdformer.compare, problem.log, policies=problem.policies, **given)
    title = "".join(f", {key}={x}" for key, x in options.items())
    return [(f"compare{title}", seconds, np.nan if "gamma" in options else error(found, problem))]


def one_policy(name: str) -> Rows:
    problem = MAKERS[name](0)
    given = {"policy": problem.policies["7"], "horizon": problem.horizon}
    return [("evaluate", timed(tdformer.evaluate, problem.log, GAMMA, **given)[1], np.nan)]


QUESTIONS: dict[str, tuple[Callable[..., Rows], dict[str, Any]]] = {
    "asked": (asked, {}),
    "kept": (kept, {}),
    "quick": (compared, {"quick": True}),
    "horizon": (compared, {"gamma": 1, "horizon": 1000}),
    "compare": (compared, {}),
    "evaluate": (one_policy, {}),
}


def measured(question: str, name: str) -> tuple[Rows, float]:
    work, options = QUESTIONS[question]
    _ = tdformer.compare  # so that importing it is not timed
    return work(name, **options), peak_gigabytes()


def main() -> None:
    logs = ["hopper-mixed", "halfcheetah-mixed", "walker2d-mixed", "door-mixed"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="+", choices=QUESTIONS)
    parser.add_argument("--only", nargs="+", choices=logs, default=logs)
    parser.add_argument("--beside", metavar="SRC", help="another version's source, to time too")
    arguments = parser.parse_args()
    sources = [None, arguments.beside] if arguments.beside else [None]
    print_header("Log", "Call", *("Seconds", "Error", "Peak (GB)") * len(sources))
    for name in arguments.only:
        for question in arguments.questions:
            runs = [alone(measured, question, name, source=source) for source in sources]
            for place, (title, _, _) in enumerate(runs[0][0]):
                cells = [cell for rows, peak in runs for cell in _cells(*rows[place][1:], peak)]
                print_row(name, title, *cells)


def _cells(seconds: float, off: float, peak: float) -> list[str]:
    return [f"{seconds:.2f}", f"{off:.3f}".replace("nan", ""), f"{peak:.2f}"]


if __name__ == "__main__":
    main()
