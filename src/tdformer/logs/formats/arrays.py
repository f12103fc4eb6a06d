"""NumPy's files: D4RL's keys, and the rollouts of the imitation library."""

import math
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns.table import Columns
from tdformer.logs.formats.episodic import episode_columns
from tdformer.logs.limits import Budget
from tdformer.support.messages import InputError

_IMITATION = {"observations": "obs", "actions": "acts", "rewards": "rews", "terminal": "terminal"}


def npy_columns(path: Path) -> Columns:
    with path.open("rb") as file:
        array = _read(file, budget := Budget(path))
    return Columns(budget.place, ["observations"], lambda _: array)


def npz_columns(path: Path) -> Columns:
    budget = Budget(path)
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]

    def read(name: str) -> NDArray[Any]:
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
            return _read(file, budget)

    if not {"obs", "acts", "indices", "terminal"} <= set(names):
        return Columns(budget.place, names, read)
    stored = {name: read(key) for name, key in _IMITATION.items() if key in names}
    splits = read("indices").astype(np.int64)
    if stored["terminal"].shape != (len(splits) + 1,) or (np.diff(splits, prepend=0) <= 0).any():
        raise InputError(f"In {budget.place}, 'indices' do not fit the episodes. Save it again.")
    # Each episode before a split has one more observation than it has actions.
    cuts = {
        name: splits + (name == "observations") * np.arange(1, len(splits) + 1) for name in stored
    }
    parts = {k: list(x) if k == "terminal" else np.split(x, cuts[k]) for k, x in stored.items()}
    episodes = range(len(splits) + 1)
    return episode_columns(
        budget.place, episodes, list(parts), lambda i, k: np.asarray(parts[k][i])
    )


def _read(file: IO[bytes], budget: Budget) -> NDArray[Any]:
    npy = np.lib.format
    first = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
    budget.spend(math.prod(max(size, 1) for size in shape) * max(dtype.itemsize, 8))
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)
