"""What a policy remembers of some episodes that run side by side."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tdformer._messages import InputError

_BY_ROW = (
    "The policy's memory does not have a row for each observation. Keep it in arrays or tensors "
    "with one such axis, alone or in a tuple or dict."
)


def takes_memory(function: Callable[..., Any]) -> bool:
    """Whether its second argument, but for `rng`, is required, or is `memory=None`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False
    placed = [x for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD and x.name != "rng"]
    return any(
        x.default is x.empty or (x.name, x.default is None) == ("memory", True) for x in placed[1:2]
    )


def with_memory(output: Any) -> tuple[Any, Any]:
    if not (isinstance(output, tuple) and len(output) == 2):
        raise InputError(
            "The policy takes a second argument, which is its memory, so it must return the pair "
            "(actions, memory). Return both, or give that argument a default."
        )
    return output


@dataclass(frozen=True)
class Memory:
    """The `value` is the policy's own. Each of its arrays has the episodes along one of `axes`.

    That is seldom the first in torch, whose recurrent layers keep (layers, N, size). A single
    number, such as a count of the steps, is shared.
    """

    value: Any
    axes: tuple[int, ...]
    rows: int

    @staticmethod
    def axes_of(of_two: Any, of_three: Any) -> tuple[int, ...]:
        """Find them from the memories of two and of three observations."""
        fewer, more = tree_leaves(of_two), tree_leaves(of_three)
        pairs = zip(fewer, more, strict=False)
        sizes = [list(zip(np.shape(a), np.shape(b), strict=False)) or [(2, 3)] for a, b in pairs]
        if len(fewer) != len(more) or any((2, 3) not in x for x in sizes):
            raise InputError(_BY_ROW)
        return tuple(x.index((2, 3)) for x in sizes)

    def __getitem__(self, rows: NDArray[np.int64]) -> "Memory":
        """Return a copy with those episodes only."""
        leaves, tree = tree_flatten(self.value)
        # A list of the observations so far grows, and its new entries are like its last.
        axes = (*self.axes, *[(0, *self.axes)[-1]] * len(leaves))
        for i, (leaf, axis) in enumerate(zip(leaves, axes, strict=False)):
            if not np.shape(leaf):
                continue
            if np.shape(leaf)[axis : axis + 1] != (self.rows,):
                raise InputError(_BY_ROW)
            leaves[i] = leaf[(*[slice(None)] * axis, rows)]
        return Memory(tree_unflatten(leaves, tree), self.axes, len(rows))
