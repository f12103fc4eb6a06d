"""Measurements that are kept on disk, so that a study that was stopped goes on where it was."""

import io
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tdformer
from tdformer.studies.experiments import Arrays, Setup, stacked
from tdformer.support.files import write_atomically
from tdformer.support.parallel import in_parallel, on_one_thread
from tdformer.support.storage import checksum

Measure = Callable[[Setup, Any, int], Mapping[str, Any]]


def kept(setup: Setup, measure: Measure, setting: Any) -> Arrays:
    """Return `measure(setup, setting, seed)` by name, with the seeds as a first dimension.

    The setting's `repr` names the files, so it must show all that decides the outcome.
    """
    identity = (measure.__module__, measure.__name__, setting, setup.quick, tdformer.__version__)
    key = checksum(repr(identity), {})[:12]
    folder = setup.folder / "measurements"
    folder.mkdir(exist_ok=True)
    paths = {seed: folder / f"{key}-{seed}.npz" for seed in setup.seeds}

    missing = [(seed, path) for seed, path in paths.items() if not path.exists()]
    work = partial(_measure_into_file, setup, measure, setting)
    in_parallel("Measuring", work, missing, progress=setup.progress)
    return stacked([_read(path) for path in paths.values()])


def _measure_into_file(setup: Setup, measure: Measure, setting: Any, job: tuple[int, Path]) -> None:
    seed, path = job
    with on_one_thread():  # so that CPU times compare
        found = stacked([measure(setup, setting, seed)])
    arrays: dict[str, Any] = {name: rows[0] for name, rows in found.items()}
    content = io.BytesIO()
    np.savez(content, **arrays)
    write_atomically(path, content.getvalue())


def _read(path: Path) -> Arrays:
    with np.load(path) as arrays:
        return dict(arrays)
