"""Large logs whose values are known, and what `evaluate` takes on them. Linux only.

The logs are written once and kept in the cache. Each measurement has a process of its own.
"""

import argparse
import multiprocessing
import re
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch

import tdformer
from benchmarks.cache import FOLDER, Arrays, cached
from benchmarks.tables import print_header, print_row

PULL = 0.9
_CELLS_IN_A_PART = 2 * 10**7
_SQUARE = 2048  # the size of the matrices whose product gives the processor's rate


@dataclass(frozen=True)
class LargeLog:
    """Each column follows x' = PULL x + noise and stays N(0, 1). The reward is x₀ + x₁².

    Episodes are cut off after `steps`, or terminate if that is 1. With `actions`, the noise of x₀
    is logged as the action, so that a policy which always takes a has a known value too.
    """

    rows: int
    columns: int = 20
    steps: int = 200
    ending: str = "parquet"
    actions: bool = False
    gamma = 0.95

    @property
    def name(self) -> str:
        return f"{self.rows:,} × {self.columns}, {self.ending}" + ", one-step" * (self.steps == 1)

    def unseen_states(self) -> Arrays:
        states = np.random.default_rng(0).normal(size=(5000, self.columns))
        return {"observations": states, "values": self.values(states), "variances": np.zeros(1)}

    def values(self, states: np.ndarray) -> np.ndarray:
        gamma = self.gamma * (self.steps > 1)
        squares = (states[:, 1] ** 2 - 1) / (1 - gamma * PULL**2)
        return 1 / (1 - gamma) + states[:, 0] / (1 - gamma * PULL) + squares

    @property
    def value(self) -> float:
        return 1 / (1 - self.gamma * (self.steps > 1))

    def value_of_always(self, action: float) -> float:
        drift = (1 - PULL**2) ** 0.5 * action
        return self.value + drift * self.gamma / (1 - self.gamma) / (1 - self.gamma * PULL)

    def path(self) -> Path:
        name = f"large-{self.rows}-{self.columns}-{self.steps}" + "-actions" * self.actions
        path = FOLDER / f"{name}.{self.ending}"
        if not path.exists():
            FOLDER.mkdir(parents=True, exist_ok=True)
            write = self._write_hdf5 if self.ending == "hdf5" else self._write_table
            write(unfinished := path.with_suffix(".partial"))
            unfinished.replace(path)
        return path

    def _parts(self) -> Iterator[dict[str, np.ndarray]]:
        rng, size = np.random.default_rng(self.rows), _CELLS_IN_A_PART // self.columns
        for start in range(0, self.rows, size):
            rows = min(size, self.rows - start)
            paths = rng.standard_normal((rows // self.steps, self.steps, self.columns), np.float32)
            pushes = np.roll(paths[..., 0], -1, axis=1).ravel()
            pushes[self.steps - 1 :: self.steps] = 0  # a last row has no next state
            for t in range(1, self.steps):
                paths[:, t] = PULL * paths[:, t - 1] + (1 - PULL**2) ** 0.5 * paths[:, t]
            states, last = paths.reshape(rows, -1), np.arange(1, rows + 1) % self.steps == 0
            yield {
                "observations": states,
                "rewards": states[:, 0] + states[:, 1] ** 2,
                "terminals": last & (self.steps == 1),
                "timeouts": last & (self.steps > 1),
            } | ({"actions": pushes} if self.actions else {})

    def _write_table(self, path: Path) -> None:
        kind = pyarrow.csv.CSVWriter if self.ending == "csv" else pyarrow.parquet.ParquetWriter
        writer = None
        for part in self._parts():
            states = {f"obs_{i}": x for i, x in enumerate(part.pop("observations").T)}
            table = pa.table(states | part)
            writer = writer or kind(path, table.schema)
            writer.write_table(table)
        writer.close()

    def _write_hdf5(self, path: Path) -> None:
        with h5py.File(path, "w") as file:
            start = 0
            for part in self._parts():
                for name, array in part.items():
                    stored = file.require_dataset(name, (self.rows, *array.shape[1:]), array.dtype)
                    stored[start : start + len(array)] = array
                start += len(array)


@dataclass(frozen=True)
class HopperLog:
    """The first rows of a million steps of Hopper under one of Deep OPE's policies, as Parquet."""

    rows: int = 10**6

    @property
    def gamma(self) -> float:
        return _snapshots().GAMMA

    @property
    def name(self) -> str:
        return f"{self.rows:,} of Hopper"

    @property
    def problem(self) -> Any:
        """The problem has the eleven policies with their true values. The fourth is the logger."""
        return _snapshots().MAKERS["hopper-single"](0)

    @property
    def value(self) -> float:
        return float(self.problem.truth["3"][0])

    def unseen_states(self) -> Arrays:
        from benchmarks.worlds import Simulated

        world = Simulated(self.gamma, 1000, "Hopper-v5", self.problem.policies["3"], rollouts=6)
        return cached("large-hopper-truth", partial(world.unseen_states, 200))

    def path(self) -> Path:
        if not (path := FOLDER / f"large-hopper-{self.rows}.parquet").exists():
            given = "Hopper-v5", [self.problem.policies["3"]], 10**6, np.random.default_rng(0)
            log, columns = cached("large-hopper", partial(_snapshots().recorded, *given)), {}
            stops = np.flatnonzero(log["terminals"] | log["timeouts"]) + 1
            for name, cells in log.items():
                cells = cells[: stops[stops.searchsorted(self.rows)]]
                cells = cells.astype(np.float32) if cells.dtype == float else cells
                named = {f"{name}_{i}": x for i, x in enumerate(cells.T)} if cells.ndim > 1 else {}
                columns |= named or {name: cells}
            pyarrow.parquet.write_table(pa.table(columns), path)
        return path


def _snapshots() -> Any:
    """It is imported late: a timed process needs none of it, and may have an older tdformer."""
    from benchmarks import snapshots

    return snapshots


LOGS = {
    "small": LargeLog(10**5),
    "million": LargeLog(10**6),
    "eight-columns": LargeLog(10**6, columns=8),
    "hopper": HopperLog(),
    "ten-million": LargeLog(10**7),
    "csv": LargeLog(10**6, ending="csv"),
    "hdf5": LargeLog(10**6, ending="hdf5"),
    "wide": LargeLog(2 * 10**5, columns=500),
    "one-step": LargeLog(10**6, steps=1),
}


def alone(measure: Callable[..., Any], *arguments: Any, source: str | None = None) -> Any:
    """Measure in a fresh process, which imports tdformer from the `source` folder if given."""
    path = [source, *sys.path] if source else sys.path
    with (
        mock.patch.object(sys, "path", path),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(measure, *arguments).result()


def peak_gigabytes() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def error_of(values: np.ndarray, truth: Arrays) -> float:
    return float(np.sqrt(np.mean((values - truth["values"]) ** 2)) / truth["values"].std())


def interval_of(result: dict[str, Any]) -> str:
    codes = "".join(f", {warning['code']}" for warning in result["warnings"])
    return "{:.5g} to {:.5g}".format(*result["interval"]) + codes


def processor_rate() -> float:
    """Return the GFLOP/s of a large float32 product, on all of torch's threads."""
    left, right, out = torch.ones(3, _SQUARE, _SQUARE)
    seconds = timeit.repeat(lambda: torch.mm(left, right, out=out), number=1, repeat=9)
    return 2 * _SQUARE**3 / float(np.median(seconds)) / 1e9


class Measured(NamedTuple):
    seconds: float
    gigabytes: float
    error: float
    interval: str
    source: Path


def evaluated(path: Path, gamma: float, truth: Arrays) -> Measured:
    """Time `evaluate`. It uses only public names, so it runs on any version."""
    evaluate = tdformer.evaluate  # which imports it
    start = time.perf_counter()
    result = evaluate(path, gamma)
    return Measured(
        seconds=time.perf_counter() - start,
        gigabytes=peak_gigabytes(),
        error=error_of(result.predict(truth["observations"]), truth),
        interval=interval_of(result.to_dict()),
        source=Path(tdformer.__file__).resolve().parents[1],
    )


def evaluated_by_pass(path: Path, gamma: float, truth: Arrays) -> tuple[Measured, str, str]:
    """Time `evaluate`, and add the seconds of each pass and the rate of the last TD layer.

    The rate counts only the layer's three products, for distances, values and the update. Its time
    includes reading.
    """
    from tdformer.transitions import log as module

    one_pass = module.one_pass
    seconds = []
    rates = []

    def timed(title: str, work: Any, pieces: Any, *rest: Any) -> Any:
        start = time.perf_counter()
        total = one_pass(title, work, pieces, *rest)
        seconds.append(time.perf_counter() - start)
        if title.startswith("TD layer"):
            design, (asked,), _ = work.args[-1].args
            columns = len(design.heads._keys) + asked.columns(0).shape[1]
            columns += asked.layer.columns.shape[1]
            rates.append(2 * pieces.rows * design.size * columns / seconds[-1] / 1e9)
        return total

    with mock.patch.object(module, "one_pass", timed):
        measured = evaluated(path, gamma, truth)
    peak = processor_rate()
    rate = f"{rates[-1]:.0f} of {peak:.0f} ({rates[-1] / peak:.0%})" if rates else "exact sums"
    return measured, ", ".join(f"{each:.1f}" for each in seconds), rate


def print_evaluations(names: list[str], beside: str | None) -> None:
    """Print a row for each log, and with another source its row and their ratios."""
    titles = "Seconds", "Peak (GB)", "Error of V", "Interval", "Truth", "Each pass"
    print_header("Log", *titles, "A layer's GFLOP/s")
    for name in names:
        log = LOGS[name]
        task = log.path(), log.gamma, log.unseen_states()
        truth = f"{log.value:.4g}"
        ours, passes, rate = alone(evaluated_by_pass, *task)
        print_row(log.name, *_cells(ours), truth, passes, rate)
        if not beside:
            continue

        theirs = alone(evaluated, *task, source=beside)
        if theirs.source != Path(beside).resolve():
            sys.exit(f"{beside} holds no tdformer. Give the src folder of a checkout.")
        print_row("The other source", *_cells(theirs), truth, "", "")
        ratios = (f"{our / their:.2f}" for our, their in zip(ours[:3], theirs[:3], strict=True))
        print_row("This over the other", *ratios, "", "", "", "")


def _cells(measured: Measured) -> list[str]:
    seconds, gigabytes, error, interval, _ = measured
    return [f"{seconds:.1f}", f"{gigabytes:.2f}", f"{error:.3f}", interval]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=["million", "eight-columns"])
    parser.add_argument("--beside", metavar="SRC", help="another version's source, to time too")
    arguments = parser.parse_args()
    print_evaluations(arguments.logs, arguments.beside)


if __name__ == "__main__":
    main()
