"""MATLAB's files: those of versions 4 to 7 through SciPy, and those of 7.3, which are HDF5."""

import math
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns.libraries import COSTS, REWARDS
from tdformer.logs.columns.table import Columns, canonical
from tdformer.logs.formats import folders
from tdformer.logs.formats.memory import are_steps, episode_of, flatten, record_columns
from tdformer.logs.limits import Budget, check_nesting
from tdformer.logs.notes import Note
from tdformer.support.messages import InputError, listed, option, quoted

_ARRAY_CLASSES = ("double", "single", "logical", "int", "uint")


def matlab_columns(path: Path, sheet: str | None) -> Columns:
    """Read the file's variables as columns, or the fields of its one struct, or of `sheet`."""
    budget = Budget(path)
    place = budget.place
    variables = _hdf5_variables(path, budget) if h5py.is_hdf5(path) else _variables(path, budget)
    if sheet is not None:
        if sheet not in variables:
            raise InputError(
                f"{place} has no variable {quoted(sheet)}. Choose among {listed(variables)}."
            )
        variables = {sheet: variables[sheet]}

    series = {name: x for name, x in variables.items() if _has_rows(x)}
    if not series:
        raise InputError(
            f"{place} holds no array with a row for each step. A table or a timeseries cannot be "
            "read outside MATLAB: save table2struct(T, 'ToScalar', true), or use writetable."
        )
    structs = [name for name, x in series.items() if isinstance(x, dict | list)]
    if len(structs) == len(series) > 1 and not any(map(_is_reward, series)):
        raise InputError(
            f"{place} has the structs {listed(structs)}. Name the log's with {option('sheet')}."
        )
    log = series[structs[0]] if len(structs) == len(series) == 1 else variables
    return _of_records(place, log) if isinstance(log, list) else _of_arrays(place, log)


def _has_rows(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_rows, value.values()))
    return isinstance(value, list) or np.size(value) > 1


def _is_reward(name: str) -> bool:
    return canonical(name) in REWARDS + COSTS


def _of_records(place: str, records: list[dict[str, Any]]) -> Columns:
    """Read a struct array, with an element for each step or for each episode."""
    if are_steps(records):
        return record_columns(place, records, first_row=1)
    episodes = []
    for number, record in enumerate(records, start=1):
        arrays = dict(flatten(record, separator="."))
        steps = _steps(arrays)
        episode = episode_of({k: _by_rows(x, steps) for k, x in arrays.items()}, number)
        episodes.append(episode)
    columns = folders.joined(place, episodes)
    columns.files_are_apart = True
    return columns


def _of_arrays(place: str, variables: dict[str, Any]) -> Columns:
    every = dict(flatten(variables, separator="."))
    steps = _steps(every)
    # An array with one more row is a state that includes the final one.
    arrays = {name: _by_rows(x, steps) for name, x in every.items() if _fits(x, steps)}
    for name, cells in list(arrays.items()):
        if len(cells) > steps:
            arrays[name], arrays[f"next_{name}"] = cells[:-1], cells[1:]
    columns = Columns(place, list(arrays), arrays.__getitem__, first_row=1)
    if others := [name for name in every if name not in arrays]:
        columns.notes.append(Note("other_files", (listed(others),)))
    return columns


def _steps(arrays: dict[str, Any]) -> int:
    """Return the reward's length, or else the commonest, where an array's is its longest side."""
    lengths = {k: max(x.shape) for k, x in arrays.items() if isinstance(x, np.ndarray) and x.size}
    of_rewards = [length for name, length in lengths.items() if _is_reward(name)]
    counts = Counter(of_rewards or lengths.values())
    commonest = max(counts, key=lambda length: (counts[length], length), default=1)
    return commonest - 1 if commonest - 1 in counts else commonest


def _fits(value: Any, steps: int) -> bool:
    return isinstance(value, np.ndarray) and bool({steps, steps + 1} & set(value.shape))


def _by_rows(value: Any, steps: int) -> Any:
    """Put the steps first, since MATLAB's users also give each step a column."""
    if not _fits(value, steps):
        return value
    sides = [axis for axis, side in enumerate(value.shape) if side in (steps, steps + 1)]
    return np.moveaxis(value, sides[0], 0)


def _variables(path: Path, budget: Budget) -> dict[str, Any]:
    import scipy.io

    with warnings.catch_warnings(action="ignore"):  # SciPy warns of each object that it skips
        stored = scipy.io.loadmat(path, mat_dtype=True)
    return {k: _plain(x, budget, depth=0) for k, x in stored.items() if not k.startswith("__")}


def _plain(value: Any, budget: Budget, depth: int) -> Any:
    """Turn SciPy's structs into mappings, and its cells into arrays. An object becomes None."""
    check_nesting(budget.place, depth)
    if type(value) is not np.ndarray:
        return None
    budget.spend(value.nbytes)
    if fields := value.dtype.names:
        records = [
            {name: _plain(element[name], budget, depth + 1) for name in fields}
            for element in value.ravel(order="F")
        ]
        return records[0] if len(records) == 1 else records
    if value.dtype == object:
        return _of_cells([_plain(cell, budget, depth + 1) for cell in value.ravel(order="F")])
    return _squeezed(value)


def _squeezed(array: NDArray[Any]) -> Any:
    """MATLAB has no vectors or scalars, only matrices."""
    return array.squeeze() if array.size > 1 else array.item() if array.size else None


def _of_cells(cells: list[Any]) -> Any:
    if cells and all(isinstance(cell, dict) for cell in cells):
        return cells
    array = np.empty(len(cells), object)
    for i, cell in enumerate(cells):
        array[i] = cell
    return array


def _hdf5_variables(path: Path, budget: Budget) -> dict[str, Any]:
    with h5py.File(path, "r") as file:
        members = _members(file)
        return {k: _stored(x, budget, depth=0) for k, x in members.items() if not k.startswith("#")}


def _members(group: h5py.Group) -> dict[str, Any]:
    """Return what the group itself holds. Links to other files are not followed."""
    own = [name for name in group if isinstance(group.get(name, getlink=True), h5py.HardLink)]
    return {name: group[name] for name in own}


def _stored(item: Any, budget: Budget, depth: int) -> Any:
    """Read a variable of version 7.3, whose axes are reversed. An object becomes None."""
    check_nesting(budget.place, depth)
    kind = np.asarray(item.attrs.get("MATLAB_class", "")).astype(str).item()
    if isinstance(item, h5py.Group):
        return _stored_struct(item, budget, depth) if kind == "struct" else None
    if item.external or item.is_virtual or item.attrs.get("MATLAB_empty"):
        return None
    budget.spend(64 + 8 * math.prod(item.shape))
    if h5py.check_ref_dtype(item.dtype):
        return _of_cells([_stored(item.file[x], budget, depth + 1) for x in item[()].ravel()])
    array = item[()].T
    if kind == "char":
        return _squeezed(
            np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in array])
        )
    return _squeezed(array) if kind.startswith(_ARRAY_CLASSES) else None


def _stored_struct(group: h5py.Group, budget: Budget, depth: int) -> Any:
    members = _members(group)
    fields = {name: _stored(x, budget, depth + 1) for name, x in members.items()}
    # Each field of a struct array has no class, and refers to its elements.
    if members and all("MATLAB_class" not in x.attrs for x in members.values()):
        return [
            dict(zip(fields, cells, strict=True)) for cells in zip(*fields.values(), strict=True)
        ]
    return fields
