"""Find the columns that a policy was made for among those of another log."""

import re
from collections.abc import Sequence

from tdformer._messages import InputError, listed, option

_GENERIC = r"(?:observations?|obs|states?|s)"


def places_of(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the place among `names` of each wanted column. The other columns are left out.

    If one side is a bare vector, such as `observations[0]` to `observations[3]`, its names say
    nothing, and the columns go in order.
    """
    found = [place_of(name, names) for name in wanted]
    places = [place for place in found if place is not None]
    if len(set(places)) == len(wanted) and not _splits_a_vector(places, names):
        return places
    if len(wanted) == len(names) and (is_bare(wanted) or is_bare(names)):
        return list(range(len(names)))
    absent = [name for name, place in zip(wanted, found, strict=True) if place is None]
    raise InputError(
        f"The policy reads {listed(absent or wanted)}, and the state has {listed(names)}. Name "
        f"the policy's columns with {option('state')}, and rename any that are called otherwise."
    )


def place_of(name: str, names: Sequence[str]) -> int | None:
    """Return the place of that name, or else of the only one that is spelled like it."""
    if name in names:
        return names.index(name)
    alike = [i for i, other in enumerate(names) if _spelling(other) == _spelling(name)]
    return alike[0] if len(alike) == 1 else None


def is_bare(names: Sequence[str]) -> bool:
    """Tell whether the names only number the entries of one vector."""
    if all(re.fullmatch(r"\d*", _spelling(name)) for name in names):
        return True
    vectors = {name.rpartition("[")[0] for name in names}
    return len(vectors) == 1 and vectors != {""} and names[0].endswith("[0]")


def _splits_a_vector(places: list[int], names: Sequence[str]) -> bool:
    """A longer vector of the same name, or of no name, holds other things."""
    left_out = [name for i, name in enumerate(names) if i not in places]
    taken = {names[i].partition("[")[0] for i in places if "[" in names[i]}
    return any(name.partition("[")[0] in taken or is_bare(names) for name in left_out)


def _spelling(name: str) -> str:
    """Drop case, separators and a generic first word: `obs/Pos[0]` is spelled like `pos_0`."""
    words = re.sub(r"[\s\-._/\[\]]+", "_", name.lower()).strip("_")
    return re.sub(rf"^{_GENERIC}(_|$)", "", words)
