"""Two logs that have been read, as one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns.actions import sorted_labels
from tdformer.logs.notes import joined
from tdformer.logs.trajectories import Trajectories, has_reward
from tdformer.support.messages import InputError, listed, option


def appended(old: Trajectories, new: Trajectories) -> Trajectories:
    """Return the episodes of both. They must have the same state, and the same further columns."""
    schema = old._schema.admitting(new._schema, new_labels=True)
    if (ours := _contents(old)) != (theirs := _contents(new)):
        raise InputError(
            f"The first log has {listed(ours) or 'only states and rewards'}, but this one has "
            f"{listed(theirs) or 'only states and rewards'}. Give it with the same columns and "
            f"options, such as {option('action')} and {option('propensity')}."
        )
    rows, labels = old._origin.rows, old.action_labels
    new = replace(new, _origin=replace(new._origin, rows=new._origin.rows + rows.max() + 1))
    new = replace(new, _groups=new._groups + old._groups.max() + 1)
    runs = None
    if old._origin.runs or new._origin.runs:
        runs = sum(log._origin.runs or log.episodes for log in (old, new))
        old, new = _with_resumes(old), _with_resumes(new)

    def both(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
        return {name: np.concatenate([x, second[name]]) for name, x in arrays_of(first).items()}

    arrays, keys = both(vars(old), vars(new)), both(vars(old._origin), vars(new._origin))
    for name in ("observations", "next_observations"):
        parts = [schema.recode(getattr(x, name), x._schema) for x in (old, new)]
        arrays[name] = np.concatenate(parts)
    if "groups" in keys:
        arrays["_groups"] = np.unique(keys["groups"], return_inverse=True)[1]
    if labels and new.action_labels:
        labels = sorted_labels(np.concatenate([labels, new.action_labels]))
    files = old._origin.files + new._origin.files
    return replace(
        old,
        **arrays,
        action_labels=labels,
        columns=both(old.columns, new.columns),
        _outcomes=both(old._outcomes, new._outcomes),
        _spare=both({k: x for k, x in old._spare.items() if k in new._spare}, new._spare),
        _notes=joined(old._notes + new._notes),
        _schema=schema,
        _origin=replace(old._origin, **keys, files=files, runs=runs),
    )


def _with_resumes(log: Trajectories) -> Trajectories:
    return replace(log, _resumes=np.zeros(len(log), bool)) if log._resumes is None else log


def action_names(log: Trajectories) -> list[str]:
    return [name for name, role in log._origin.roles.items() if role == "action"]


def _contents(log: Trajectories) -> list[str]:
    """Return what a log has beyond states and rewards, in words. Two that are joined must agree."""

    def kind(cells: NDArray[Any]) -> str:
        return "text" if cells.dtype.kind == "U" else f"numbers {list(cells.shape[1:] or (1,))}"

    parts = [f"{name} as {kind(cells)}" for name, cells in sorted(log.columns.items())]
    if log.actions is not None:
        named = log._origin.options.get("action")
        names = action_names(log) if named is None or isinstance(named, str) else named
        order = f" in {', '.join(names)}" * (len(names) > 1)
        parts += [f"{'discrete' if log.action_labels else 'continuous'} actions{order}"]
        parts[-1] += f" as {kind(log.actions)}"
    parts += ["costs"] * log._is_cost + [f"the outcome {name}" for name in sorted(log._outcomes)]
    parts += [f"the formula {''.join(x.text.split())}" for x in log._origin.formulas.values()]
    parts += ["no reward"] * (not has_reward(log._origin.options))
    parts += ["propensities"] * (log._log_propensities is not None)
    parts += ["weights"] * (log._weights is not None) + ["censoring"] * (log._censored is not None)
    parts += ["durations"] * ("duration" in log._origin.roles.values())
    return parts + [f"groups as {kind(x)}" for x in [log._origin.groups] if x is not None]


def arrays_of(parts: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    return {name: x for name, x in parts.items() if isinstance(x, np.ndarray)}
