"""Rollouts and baseline predictions, kept outside the repository between runs."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]

FOLDER = Path(os.environ.get("TDFORMER_BENCHMARK_CACHE", Path.home() / ".cache/tdformer-bench"))


def cached(name: str, compute: Callable[[], Arrays]) -> Arrays:
    path = FOLDER / f"{name}.npz"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = FOLDER / f"{name}.{os.getpid()}.partial.npz"
        np.savez(partial, allow_pickle=False, **compute())
        partial.replace(path)
    with np.load(path) as stored:
        return dict(stored)
