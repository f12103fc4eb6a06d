"""Gymnasium's spaces as JSON, for an agent's file.

A Dict's parts are listed in the order of its columns, and are restored in that order.
"""

import json
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from tdformer.policies.flattening import parts_of
from tdformer.support.messages import InputError, listed


def check_keys(space: Any) -> None:
    """Refuse a Dict that could not be saved, before the agent has any steps to lose."""
    try:
        json.dumps([_as_json(key) for key in parts_of(space)])
    except TypeError as error:
        raise InputError(
            f"The agent cannot save the keys {listed(space.spaces)} of a Dict. Give keys that are "
            "all text."
        ) from error


def described(space: Any) -> Any:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = [[_as_json(key), described(part)] for key, part in parts_of(space).items()]
        return ["Dict" if isinstance(space, spaces.Dict) else "Tuple", parts]
    if isinstance(space, spaces.Box):
        return ["Box", _as_texts(space.low), _as_texts(space.high), str(space.dtype)]
    if isinstance(space, spaces.Discrete):
        return ["Discrete", int(space.n), int(space.start)]
    if isinstance(space, spaces.MultiDiscrete):
        return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist(), str(space.dtype)]
    return ["MultiBinary", list(space.shape)]


def restored(description: Any) -> spaces.Space[Any]:
    match description:
        case ["Dict", parts]:
            # Gymnasium keeps the order of pairs, and would sort a dict.
            return spaces.Dict([(_as_key(key), restored(part)) for key, part in parts])
        case ["Tuple", parts]:
            return spaces.Tuple(restored(part) for _, part in parts)
        case ["Box", low, high, dtype]:
            return spaces.Box(_as_bounds(low, dtype), _as_bounds(high, dtype), dtype=dtype)
        case ["Discrete", n, start]:
            return spaces.Discrete(n, start=start)
        case ["MultiDiscrete", counts, start]:
            return spaces.MultiDiscrete(counts, start=start)
        case ["MultiDiscrete", counts, start, dtype]:
            return spaces.MultiDiscrete(counts, dtype=dtype, start=start)
        case ["MultiBinary", shape]:
            return spaces.MultiBinary(shape)
    # A Tuple or a Dict may be stored under the name of a subclass. Only a Tuple counts its parts.
    parts = description[1]
    is_tuple = [key for key, _ in parts] == list(range(len(parts)))
    return restored(["Tuple" if is_tuple else "Dict", parts])


def _as_json(key: Any) -> Any:
    return key.item() if isinstance(key, np.generic) else key


def _as_key(key: Any) -> Any:
    """JSON makes a list of a tuple."""
    return tuple(map(_as_key, key)) if isinstance(key, list) else key


def _as_texts(bounds: NDArray[Any]) -> Any:
    """Bounds may be infinite, which JSON's numbers cannot be."""
    return bounds.astype(np.float64).astype(str).tolist()


def _as_bounds(texts: Any, dtype: str) -> NDArray[Any]:
    bounds = np.array(texts, np.float64)
    if np.dtype(dtype).kind not in "iu":
        return bounds.astype(dtype)
    # As a float, the largest 64-bit integer is rounded up to one that its type cannot hold.
    largest = np.iinfo(dtype).max
    whole = [min(int(bound), largest) for bound in bounds.ravel().tolist()]
    return np.array(whole, dtype).reshape(bounds.shape)
