"""Find the columns that a policy was made for among those of another log."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from tdformer.support.messages import InputError, listed, option

_GENERIC = r"(?:observations?|obs|states?|s)"


def places_of(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the place among `names` of each wanted column. The other columns are left out.

    If one side is a bare vector, such as `observations[0]` to `observations[3]`, its names say
    nothing, and the columns go in order.
    """
    found = by_name(tuple(wanted), tuple(names))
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


@lru_cache(maxsize=16)  # a policy may ask at every step
def by_name(wanted: tuple[str, ...], names: tuple[str, ...]) -> tuple[int | None, ...]:
    """Return the place of each wanted name, or else of the only one that is spelled like it."""
    exact = {name: place for place, name in enumerate(names)}
    spellings = [_spelling(name) for name in names]
    counts = Counter(spellings)
    alike = {spelling: place for place, spelling in enumerate(spellings) if counts[spelling] == 1}
    return tuple(exact.get(name, alike.get(_spelling(name))) for name in wanted)


def is_bare(names: Sequence[str]) -> bool:
    """Tell whether the names only number the entries of one vector."""
    if all(re.fullmatch(r"\d*", _spelling(name)) for name in names):
        return True
    vectors = {name.rpartition("[")[0] for name in names}
    return len(vectors) == 1 and vectors != {""} and names[0].endswith("[0]")


def _splits_a_vector(places: list[int], names: Sequence[str]) -> bool:
    """A longer vector of the same name, or of no name, holds other things."""
    left_out = [names[place] for place in set(range(len(names))) - set(places)]
    if left_out and is_bare(names):
        return True
    vectors = {names[place].partition("[")[0] for place in places if "[" in names[place]}
    return any(name.partition("[")[0] in vectors for name in left_out)


def _spelling(name: str) -> str:
    """Drop case, separators and a generic first word: `obs/Pos[0]` is spelled like `pos_0`."""
    words = re.sub(r"[\s\-._/\[\]]+", "_", name.lower()).strip("_")
    return re.sub(rf"^{_GENERIC}(_|$)", "", words)
