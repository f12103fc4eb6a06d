"""What a policy remembers of some episodes that run side by side."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tdformer.support.messages import InputError

_BY_ROW = (
    "The policy's memory does not have a row for each observation. Keep it in arrays or tensors "
    "with one such axis, alone or in a tuple or dict."
)


def takes_memory(function: Callable[..., Any]) -> bool:
    """Tell whether its second argument, but for `rng`, is required, or is `memory=None`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False
    placed = [x for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD and x.name != "rng"]
    if len(placed) < 2:
        return False
    second = placed[1]
    is_required = second.default is second.empty
    return is_required or (second.name == "memory" and second.default is None)


def with_memory(output: Any) -> tuple[Any, Any]:
    """Return the pair (actions, memory), which the output must be."""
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
        fewer = tree_leaves(of_two)
        more = tree_leaves(of_three)
        if len(fewer) != len(more):
            raise InputError(_BY_ROW)
        return tuple(map(_growing_axis, fewer, more))

    @classmethod
    def joined(cls, parts: Sequence["Memory"]) -> "Memory":
        """Put the episodes of several memories side by side. A shared number is the last one's."""
        each = [tree_flatten(part.value) for part in parts]
        leaves, tree = each[-1]
        if any(own != tree for _, own in each):
            raise InputError(
                "The policy's memory changes its layout as it goes, so it cannot be warmed up "
                "along a long run. Keep it in arrays of a fixed size from the first step on."
            )
        axes = parts[-1].axes
        for i, (leaf, axis) in enumerate(zip(leaves, axes, strict=False)):
            if np.shape(leaf):
                concatenate: Any = torch.cat if isinstance(leaf, torch.Tensor) else np.concatenate
                leaves[i] = concatenate([own[i] for own, _ in each], axis)
        return cls(tree_unflatten(leaves, tree), axes, sum(part.rows for part in parts))

    def __getitem__(self, rows: NDArray[np.int64]) -> "Memory":
        """Return a copy with those episodes only."""
        leaves, structure = tree_flatten(self.value)
        kept = [self._rows_of(leaf, self._axis(i), rows) for i, leaf in enumerate(leaves)]
        return Memory(tree_unflatten(kept, structure), self.axes, len(rows))

    def _axis(self, leaf: int) -> int:
        """A list of the observations so far grows, and its new entries are like its last."""
        return self.axes[min(leaf, len(self.axes) - 1)] if self.axes else 0

    def _rows_of(self, leaf: Any, axis: int, rows: NDArray[np.int64]) -> Any:
        shape = np.shape(leaf)
        if not shape:
            return leaf
        if axis >= len(shape) or shape[axis] != self.rows:
            raise InputError(_BY_ROW)
        whole_axes = (slice(None),) * axis
        return leaf[(*whole_axes, rows)]


def _growing_axis(of_two: Any, of_three: Any) -> int:
    """Return the axis whose size is the number of observations, or 0 for a single number."""
    sizes = list(zip(np.shape(of_two), np.shape(of_three), strict=False))
    if not sizes:
        return 0
    if (2, 3) not in sizes:
        raise InputError(_BY_ROW)
    return sizes.index((2, 3))
