"""The logging policy's chance, or density, of each logged action."""

import re

import numpy as np

from tdformer._messages import InputError, option, quoted
from tdformer.logs.columns import Flags, Floats
from tdformer.logs.columns.roles import Roles
from tdformer.logs.columns.table import Columns, canonical
from tdformer.logs.notes import Note

_LOGARITHM = re.compile(r"(^|_)(log|ln)_?(p|pi|prob|propensity|pscore|density)(s|ability)?(_|$)")
_ROUNDING = 1e-5  # of a logarithm: float32 can put a sure action just above 1


def log_propensities(
    columns: Columns, roles: Roles, needed: Flags, is_discrete: bool
) -> Floats | None:
    """In the rows' own order. A column that was only found by its name never stops the reading."""
    if not (name := roles.propensity) or not roles.action:
        return None
    columns.notes.append(Note("propensities", (quoted(name),)))
    try:
        return _checked(columns, name, needed, is_discrete)
    except InputError:
        if "propensity" in roles.named:
            raise
        columns.notes.append(Note("unused_propensities", (quoted(name),)))
        return np.zeros(len(needed))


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
            "is read as a logarithm if its name says so, as 'log_prob' does",
        )
    return np.where(unsound, np.nan, logs)
