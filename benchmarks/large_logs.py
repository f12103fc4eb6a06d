"""Large logs whose values are known, which are written once and kept in the cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks import snapshots
from benchmarks.cache import FOLDER, Arrays, cached
from benchmarks.worlds import Simulated

PULL = 0.9
_CELLS_IN_A_PART = 2 * 10**7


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
    gamma = snapshots.GAMMA

    @property
    def name(self) -> str:
        return f"{self.rows:,} of Hopper"

    @property
    def problem(self) -> snapshots.Problem:
        """The problem has the eleven policies with their true values. The fourth is the logger."""
        return snapshots.MAKERS["hopper-single"](0)

    @property
    def value(self) -> float:
        return float(self.problem.truth["3"][0])

    def unseen_states(self) -> Arrays:
        world = Simulated(self.gamma, 1000, "Hopper-v5", self.problem.policies["3"], rollouts=6)
        return cached("large-hopper-truth", partial(world.unseen_states, 200))

    def path(self) -> Path:
        if not (path := FOLDER / f"large-hopper-{self.rows}.parquet").exists():
            given = "Hopper-v5", [self.problem.policies["3"]], 10**6, np.random.default_rng(0)
            log, columns = cached("large-hopper", partial(snapshots.recorded, *given)), {}
            stops = np.flatnonzero(log["terminals"] | log["timeouts"]) + 1
            for name, cells in log.items():
                cells = cells[: stops[stops.searchsorted(self.rows)]]
                cells = cells.astype(np.float32) if cells.dtype == float else cells
                named = {f"{name}_{i}": x for i, x in enumerate(cells.T)} if cells.ndim > 1 else {}
                columns |= named or {name: cells}
            pyarrow.parquet.write_table(pa.table(columns), path)
        return path
