"""The logging policy's chance, or density, of each logged action."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns import Flags, Floats
from tdformer.logs.columns.table import Columns, canonical
from tdformer.logs.notes import Note
from tdformer.support.messages import InputError, listed, option, quoted

_LOGARITHM = re.compile(r"(^|_)(log|ln)_?(p|pi|prob|propensity|pscore|density)(s|ability)?(_|$)")
_CHANCE = 4  # standard deviations of a count
_ROUNDING = 1e-5  # of a logarithm: float32 can put a sure action just above 1


def log_propensities(
    columns: Columns, name: str, is_named: bool, needed: Flags, is_discrete: bool
) -> Floats:
    """Return the log propensities, in the rows' own order.

    A column that was only found by its name never stops the reading.
    """
    columns.notes.append(Note("propensities", (quoted(name),)))
    try:
        return _checked(columns, name, needed, is_discrete)
    except InputError:
        if is_named:
            raise
        columns.notes.append(Note("unused_propensities", (quoted(name),)))
        return np.zeros(len(needed))


def of_logged_actions(
    columns: Columns,
    name: str,
    action: str,
    treatment: Any,
    ruled_out: tuple[str, str] | None,
    needed: Flags,
) -> Floats:
    """Return log propensities from a column that has the chance of one `treatment`, of two."""
    treated, forced = _is_treated(columns, action, treatment), np.zeros(len(needed), bool)
    columns.notes.append(Note("propensities", (quoted(name),)))
    if ruled_out:
        forced = (_spelled(columns, ruled_out[0]) == ruled_out[1]) & ~treated
        columns.notes.append(Note("unavailable", tuple(map(quoted, (*ruled_out, treatment)))))
    chances = _chances(columns, name, needed & ~forced)
    own = np.where(forced, 1, np.where(treated, chances, 1 - chances))
    if (bad := needed & ~((own > 0) & (own <= 1))).any():
        columns.refuse(
            f"the propensity {quoted(name)} is {chances[bad.argmax()]:.6g} in "
            f"{columns.row(int(bad.argmax()))}, which does not allow the logged action",
            f"Give {option('propensity')} the chance of {quoted(treatment)}, from 0 to 1",
        )
    return np.log(np.where(needed, own, np.nan))


def unavailable(
    columns: Columns, name: str | None, action: list[str], reward: str, treatment: Any
) -> tuple[str, str] | None:
    """Find a flag under which the treatment is never given, whatever its chance is said to be.

    Micro-randomised trials log the chance that holds if the subject is available.
    """
    if not name or len(action) != 1:
        columns.refuse(
            f"{option('propensity_of')} needs a propensity and one column of actions",
            f"Name them with {option('propensity')} and {option('action')}",
        )
    treated = _is_treated(columns, action[0], treatment)
    chances = _chances(columns, name, needed=False)
    known = np.nan_to_num(chances).clip(0, 1)

    def is_as_said(rows: Flags) -> bool:
        spread = np.sqrt(np.sum((known * (1 - known))[rows]))
        gap = abs(np.sum((treated - known)[rows]))
        return bool(gap <= _CHANCE * spread and not np.isnan(chances[rows]).any())

    if is_as_said(np.ones(len(treated), bool)):
        return None
    for flag in (x for x in columns.names if x not in (name, *action, reward)):
        with suppress(InputError):
            if columns.array(flag).ndim == 1 and len(set(cells := _spelled(columns, flag))) == 2:
                for value in np.unique(cells).tolist():
                    if not treated[cells == value].any() and is_as_said(cells != value):
                        return flag, value
    return None


def _chances(columns: Columns, name: str, needed: Flags | bool) -> Floats:
    cells = columns.single(name, columns.numbers(name, needed))
    return np.exp(cells.clip(max=1)) if _LOGARITHM.search(canonical(name)) else cells


def _is_treated(columns: Columns, action: str, treatment: Any) -> Flags:
    cells = columns.single(action, _spelled(columns, action))
    labels, wanted = set(cells[~columns.missing(action)].tolist()), _as_text(treatment)
    if len(labels | {wanted}) > 2:
        columns.refuse(
            f"{option('propensity_of')} is {quoted(treatment)}, and the actions are "
            f"{listed(sorted(labels))}",
            "Give one of just two actions. With more, log the chance of the action that was taken",
        )
    return np.asarray(cells == wanted)


def _spelled(columns: Columns, name: str) -> NDArray[np.str_]:
    kinds, index = np.unique(columns.array(name), return_inverse=True)
    return np.array(list(map(_as_text, kinds.tolist())), str)[index]


def _as_text(cell: Any) -> str:
    """Return a cell as a label, so that 1, 1.0, True and "1" are the same."""
    text = str(cell)
    return {"true": "1", "false": "0"}.get(text.lower(), text.removesuffix(".0"))


def _checked(columns: Columns, name: str, needed: Flags, is_discrete: bool) -> Floats:
    columns.single(name, columns.array(name))
    cells = columns.numbers(name, needed)
    is_logarithm = bool(_LOGARITHM.search(canonical(name)))
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = cells if is_logarithm else np.log(cells)
    unsound = ~np.isfinite(logs) | (is_discrete & (logs > _ROUNDING))
    if (bad := unsound & needed).any():
        wanted = "chance, above 0 and at most 1," if is_discrete else "density, above 0,"
        columns.refuse(
            f"the propensity {quoted(name)} is {cells[bad.argmax()]:.6g} in "
            f"{columns.row(int(bad.argmax()))}",
            f"Give {option('propensity')} the logging policy's {wanted} of the logged action. It "
            "is read as a logarithm if its name says so, as 'log_prob' does. If it is the chance "
            f"of one of two actions, name that with {option('propensity_of')}",
        )
    return np.where(unsound, np.nan, logs)
