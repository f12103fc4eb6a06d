"""Near states."""

import torch
from torch import Tensor

_CELLS = 2**22  # distances at a time
_LARGEST = 1e15  # its square is finite in float32


def nearest(
    queries: Tensor, points: Tensor, count: int, precision: torch.dtype = torch.float32
) -> Tensor:
    """Return the indices of the nearest points, in order, (N, count).

    All of them, if there are fewer.
    """
    points, count = points.to(precision), min(count, len(points))
    norms = points.square().sum(dim=1)
    size = max(_CELLS // len(points), 1)
    found = torch.empty(len(queries), count, dtype=torch.int64)
    for chunk, part in zip(queries.split(size), found.split(size), strict=True):
        chunk = chunk.clamp(-_LARGEST, _LARGEST).to(precision)
        part.copy_(torch.addmm(norms, chunk, points.T, alpha=-2).topk(count, largest=False).indices)
    return found


def gaps(queries: Tensor, points: Tensor, rank: int = 1) -> Tensor:
    """Return the distance from each query to its nearest point, or to its `rank`-th nearest."""
    found = nearest(queries, points, rank, torch.float64)[:, -1]
    return (queries - points[found]).square().sum(dim=1).sqrt()
