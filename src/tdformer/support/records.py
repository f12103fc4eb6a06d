"""Dataclasses of tensors and plain values, as a description and tensors that a file can hold.

Class and field names are then part of the file's layout, so renaming one needs a migration.
"""

import math
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor


def flattened(thing: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Return a description that JSON can hold, and add the thing's `tensors` under that path."""
    if isinstance(thing, Tensor):
        tensors[path] = thing
        return {"tensor": path}
    if is_dataclass(thing):
        names = [each.name for each in fields(thing) if each.init]
        parts = {x: flattened(getattr(thing, x), f"{path}.{x}", tensors) for x in names}
        return {"class": type(thing).__name__, "fields": parts}
    if isinstance(thing, tuple):
        return [flattened(part, f"{path}.{i}", tensors) for i, part in enumerate(thing)]
    if isinstance(thing, float) and not math.isfinite(thing):
        return {"float": str(thing)}
    return thing


def rebuilt(description: Any, tensors: dict[str, Tensor], classes: Iterable[type]) -> Any:
    """Undo `flattened`. A file can make nothing but those `classes`."""
    named = {each.__name__: each for each in classes}

    def built(part: Any) -> Any:
        match part:
            case {"tensor": path}:
                return tensors[path]
            case {"class": name, "fields": parts}:
                return named[name](**{field: built(x) for field, x in parts.items()})
            case {"float": text}:
                return float(text)
            case list():
                return tuple(map(built, part))
        return part

    return built(description)
