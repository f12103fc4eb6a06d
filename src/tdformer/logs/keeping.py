"""A log that is kept with a fit: how it is stored, and how further episodes join it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tdformer.logs.columns.states import StateSchema
from tdformer.logs.columns.table import Columns
from tdformer.logs.formulas.formula import Formula
from tdformer.logs.formulas.language import looks_like_formula
from tdformer.logs.joining import action_names, appended, arrays_of
from tdformer.logs.loading import load_for, with_defaults
from tdformer.logs.notes import Note
from tdformer.logs.streaming.piece import Piece
from tdformer.logs.streaming.pieces import MemoryPieces
from tdformer.logs.trajectories import Origin, Trajectories
from tdformer.support.messages import InputError, listed, option, quoted
from tdformer.support.storage import Description, Tensors

_Arrays = dict[str, NDArray[Any]]


def extended(kept: MemoryPieces, source: Any) -> Trajectories:
    """Return the kept log and then another, which is read as it was.

    Its rows keep their numbers.
    """
    old = kept.log
    rows = np.arange(len(old)) if kept.is_one_piece else old._origin.rows
    return appended(replace(old, _origin=replace(old._origin, rows=rows)), read_like(kept, source))


def read_like(kept: MemoryPieces, source: Any) -> Trajectories:
    """Read another log as the kept one was read, unless it is loaded already."""
    old, labels = kept.log, kept.log.action_labels
    named: dict[str, Any] = {"state": [x.name for x in old._schema.logged], "keep": [*old.columns]}
    usual: dict[str, Any] = {}
    if old.actions is not None:
        usual = {
            "action": action_names(old),
            "action_type": "discrete" if labels else "continuous",
        }
    new = with_defaults(source, usual | kept.options | named)
    new = new if isinstance(new, Trajectories) else load_for(new, (), None, [*old._spare])
    for name in (x.name for x in kept.added if x.name not in new._spare):
        raise InputError(
            f"The first log's state has {quoted(name)}, and this one's does not. Give it that "
            f"column, and leave out {option('state')}."
        )
    return new


def with_flags(kept: MemoryPieces, names: Sequence[str]) -> MemoryPieces:
    """Return the log with those of its kept columns as flags, however they spell yes and no."""
    log = kept.log
    columns = Columns("the log", list(log.columns), log.columns.__getitem__)
    flags = {x: columns.flags(x) for x in names if x in log.columns and columns.is_text(x)}
    return replace(kept, log=replace(log, columns={**log.columns, **flags}))


def check_read_alike(first: Mapping[str, Any], later: Mapping[str, Any]) -> None:
    """Refuse a further log if its options would give its rows another meaning."""
    paid = [(x.get("reward") or x.get("cost") or [""])[0] for x in (first, later)]
    if all(map(looks_like_formula, paid)) and len({"".join(x.lower().split()) for x in paid}) > 1:
        raise InputError(
            f"This log is valued by {quoted(paid[1])}, and the first by {quoted(paid[0])}. Load "
            "both with the same one."
        )
    for keyword in ("duration", "stages"):
        if (keyword in first) != (keyword in later):
            raise InputError(
                f"Only {'the first' if keyword in first else 'this'} log was read with "
                f"{option(keyword)}, so the two cannot be joined. Load both with it, or neither."
            )
    own, theirs = (options.get("outcomes") or [] for options in (first, later))
    if own != theirs or list(own) != list(theirs):
        remedy = f"Give it {listed(own)}, in that order" if own else "Leave it out"
        raise InputError(f"This log has other {option('outcomes')} than the first. {remedy}.")


def stored(log: Trajectories) -> tuple[Description, Tensors]:
    origin = log._origin
    description, tensors = _packed(
        log=vars(log),
        kept=log.columns,
        spare=log._spare,
        outcomes=log._outcomes,
        origin=vars(origin),
    )
    description |= {"roles": origin.roles, "options": origin.options, "dates": origin.date_units}
    description["formulas"] = [(amount, x.describe()) for amount, x in origin.formulas.items()]
    description["runs"] = origin.runs
    description |= {"labels": log.action_labels, "notes": [x.describe() for x in log._notes]}
    return description | log._schema.describe(), tensors


def restored(description: Description, tensors: Tensors) -> Trajectories:
    arrays = _unpacked(description, tensors)
    keys: dict[str, Any] = {"groups": None} | arrays["origin"]
    own: dict[str, Any] = {"actions": None, "_log_propensities": None} | arrays["log"]
    roles, options, dates = (description[name] for name in ("roles", "options", "dates"))
    keys["formulas"] = {i: Formula.described(x) for i, x in description.get("formulas", ())}
    keys["runs"] = description.get("runs")
    return Trajectories(
        **own,
        action_labels=_labels(description),
        columns=arrays["kept"],
        _spare=arrays.get("spare", {}),
        _outcomes=arrays.get("outcomes", {}),
        _notes=tuple(map(Note.described, description["notes"])),
        _schema=StateSchema.described(description),
        _origin=Origin(roles, options, **keys, date_units=dates),
    )


def stored_piece(rows: Piece) -> tuple[Description, Tensors]:
    description, tensors = _packed(rows=rows._parts(), kept=rows.columns)
    return description | {"labels": rows.action_labels} | rows.schema.describe(), tensors


def restored_piece(description: Description, tensors: Tensors) -> Piece:
    arrays, schema = _unpacked(description, tensors), StateSchema.described(description)
    own: dict[str, Any] = {"group": None} | arrays["rows"]
    labels = _labels(description)
    return Piece(
        **own,
        columns=arrays["kept"],
        next_columns={},
        schema=schema,
        action_labels=labels,
        notes=(),
    )


def _packed(**groups: Mapping[str, Any]) -> tuple[Description, Tensors]:
    """Return the groups' arrays as plain bytes, since a tensor cannot hold text."""
    listing: dict[str, list[Any]] = {group: [] for group in groups}
    tensors = {}
    for group, parts in groups.items():
        for i, (name, array) in enumerate(arrays_of(parts).items()):
            listing[group].append([name, array.dtype.str, array.shape])
            tensors[f"{group}.{i}"] = torch.from_numpy(array.flatten().view(np.uint8))
    return {"arrays": listing}, tensors


def _unpacked(description: Description, tensors: Tensors) -> dict[str, _Arrays]:
    return {
        group: {
            name: tensors[f"{group}.{i}"].numpy().view(kind).reshape(shape)
            for i, (name, kind, shape) in enumerate(listing)
        }
        for group, listing in description["arrays"].items()
    }


def _labels(description: Description) -> tuple[Any, ...] | None:
    labels = description["labels"]
    return labels and tuple(tuple(x) if isinstance(x, list) else x for x in labels)
