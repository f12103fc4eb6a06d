"""Equal and near states."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_CELLS = 2**22  # distances at a time
_LARGEST = 1e15  # its square is finite in float32


def nearest(
    queries: Tensor, points: Tensor, count: int, precision: torch.dtype = torch.float32
) -> Tensor:
    """The indices of the nearest points, in order, (N, count). All of them, if there are fewer."""
    points, count = points.to(precision), min(count, len(points))
    norms, size = points.square().sum(dim=1), max(_CELLS // len(points), 1)
    found = torch.empty(len(queries), count, dtype=torch.int64)
    for chunk, part in zip(queries.split(size), found.split(size), strict=True):
        chunk = chunk.clamp(-_LARGEST, _LARGEST).to(precision)
        part.copy_(torch.addmm(norms, chunk, points.T, alpha=-2).topk(count, largest=False).indices)
    return found


def gaps(queries: Tensor, points: Tensor, rank: int = 1) -> Tensor:
    """The distance from each query to its nearest point, or to its `rank`-th nearest."""
    found = nearest(queries, points, rank, torch.float64)[:, -1]
    return (queries - points[found]).square().sum(dim=1).sqrt()


def row_keys(states: Tensor) -> NDArray[np.void]:
    """Each row as one item that can be sorted and searched for."""
    # Adding zero turns −0.0 into 0.0, so that equal rows have equal bytes.
    cells = np.ascontiguousarray(
        states.numpy() + 0.0 if states.shape[1] else states.new_zeros(len(states), 1)
    )
    return cells.view(f"V{cells.shape[1] * cells.itemsize}").ravel()


def distinct(states: Tensor) -> tuple[Tensor, Tensor]:
    """The first row of each kind, and each row's kind.

    They are in order of first appearance, which unlike sorted order does not depend on units.
    """
    _, first, kind = np.unique(row_keys(states), return_index=True, return_inverse=True)
    return torch.from_numpy(np.sort(first)), torch.from_numpy(first.argsort().argsort()[kind])
