"""Plans and futures from tables, and paths as one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.api.model.paths import Paths
from tdformer.api.model.subject import Subject
from tdformer.logs.columns.table import Columns
from tdformer.logs.formats.sources import open_columns
from tdformer.logs.joining import action_names
from tdformer.support.messages import listed


def plan_in(table: Path, subject: Subject) -> NDArray[Any]:
    """Return the planned actions, (steps, k), from the columns that are named as the log's."""
    names = action_names(subject.whole().log)
    remedy = f"A plan needs the columns {listed(names)}, and these are present"
    with open_columns(table) as columns:
        return np.column_stack([_cells(columns, columns.find(name, remedy)) for name in names])


def future_in(table: Path) -> Mapping[str, NDArray[Any]]:
    with open_columns(table) as columns:
        return {name: _cells(columns, name) for name in columns.names}


def paths_table(paths: Paths, subject: Subject) -> dict[str, NDArray[Any]]:
    """Return a row for each step that a run took, with the state before it, as in a log."""
    run, step = np.nonzero(paths.alive[:, :-1])
    states = paths.observations[run, step]
    logged = {name: subject.schema.column(states, i) for i, name in enumerate(paths.state_names)}

    actions = paths.actions[run, step].reshape(len(run), -1)
    names = [column.name for column in subject.columns[subject.schema.width :]]
    logged |= dict(zip(names, actions.T, strict=True))

    own: dict[str, NDArray[Any]] = {"run": run, "step": step}
    if paths.rewards is not None:
        own["cost" if subject.whole().log._is_cost else "reward"] = paths.rewards[run, step]
    own["terminated"] = ~paths.alive[run, step + 1]
    own["left_range"] = paths.left_range[run, step]
    return {f"simulated {name}" if name in logged else name: x for name, x in own.items()} | logged


def _cells(columns: Columns, name: str) -> NDArray[Any]:
    return columns.labels(name) if columns.is_text(name) else columns.numbers(name)
