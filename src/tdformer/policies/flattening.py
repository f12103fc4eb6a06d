"""The one order in which a member of a Gymnasium space becomes columns.

It is the space's own, as in `gymnasium.spaces.flatten`. A discrete part stays an id, and is not
made one-hot. Simulators and the agent both go by it, so their columns agree.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def parts_of(space: Any) -> Mapping[Any, Any]:
    """Return the parts of a Dict or a Tuple by their keys. Any other space has none."""
    parts = getattr(space, "spaces", {})
    return parts if isinstance(parts, Mapping) else dict(enumerate(parts))


def width_of(space: Any) -> int:
    if hasattr(space, "spaces"):
        return sum(width_of(part) for part in parts_of(space).values())
    return math.prod(space.shape or ())


def names_of(space: Any, above: str = "") -> Iterator[str]:
    """Yield the names of a Dict's columns, such as `goal`, `pos[0]` and `arm.angle`."""
    for key, part in space.spaces.items():
        if isinstance(getattr(part, "spaces", None), Mapping):
            yield from names_of(part, f"{above}{key}.")
        else:
            yield from entries_of(f"{above}{key}", width_of(part))


def entries_of(name: str, width: int) -> list[str]:
    """Return the names of a vector's columns."""
    return [name] if width == 1 else [f"{name}[{i}]" for i in range(width)]


def flat(member: Any, space: Any) -> NDArray[Any]:
    """Return the columns of one observation or action, as a new array (d,).

    A mapping whose keys are not the space's goes by its sorted keys.
    """
    if isinstance(member, tuple | list) and member:
        member = dict(enumerate(member))
    if not (isinstance(member, Mapping) and member):
        return np.array(member).ravel()
    parts = parts_of(space)
    keys = parts if parts.keys() == member.keys() else sorted(member)
    return np.concatenate([flat(member[key], parts.get(key)) for key in keys])
