"""The state columns that the user says no action affects."""

from collections.abc import Sequence

from tdformer.logs.columns.states import StateSchema
from tdformer.logs.columns.table import canonical
from tdformer.support.messages import InputError, listed, option, quoted


def exogenous_places(schema: StateSchema, names: Sequence[str] | None) -> tuple[int, ...] | None:
    """Return the places of those columns in one encoded observation, or None if none were given.

    The name of a vector or of a nested object stands for all its entries.
    """
    if names is None:
        return None
    owners = [field.name for field in schema.logged for _ in range(field.width)]
    entries = list(zip(owners, schema.names, strict=False))
    places: set[int] = set()
    for name in names:
        exact = [i for i, own in enumerate(entries) if name in own]
        alike = [i for i, own in enumerate(entries) if canonical(name) in map(canonical, own)]
        nested = [i for i, own in enumerate(owners) if own.startswith((f"{name}.", f"{name}/"))]
        if not (found := exact or alike or nested):
            raise InputError(
                f"{option('exogenous')} has {quoted(name)}, which is not in the state. Give some "
                f"of {listed(dict.fromkeys(owners))}, or add it to {option('state')}."
            )
        places.update(found)
    return tuple(sorted(places))
