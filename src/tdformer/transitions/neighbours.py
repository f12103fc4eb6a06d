"""Near states."""

import torch
from torch import Tensor

_CELLS = 2**22  # distances at a time
_LARGEST = 1e15  # its square is finite in float32


def nearest(
    queries: Tensor, points: Tensor, count: int, precision: torch.dtype = torch.float32
) -> Tensor:
    """Return the indices of each query's nearest points, from the nearest on, (queries, count).

    If there are fewer points than `count`, it returns them all.
    """
    points = points.to(precision)
    count = min(count, len(points))
    squared_norms = points.square().sum(dim=1)
    chunk_size = max(_CELLS // len(points), 1)
    indices = torch.empty(len(queries), count, dtype=torch.int64)
    for chunk, out in zip(queries.split(chunk_size), indices.split(chunk_size), strict=True):
        chunk = chunk.clamp(-_LARGEST, _LARGEST).to(precision)
        # |p|² − 2 q·p is the squared distance less |q|², which all of a query's points share.
        farness = torch.addmm(squared_norms, chunk, points.T, alpha=-2)
        out.copy_(farness.topk(count, largest=False).indices)
    return indices


def gaps(queries: Tensor, points: Tensor, rank: int = 1) -> Tensor:
    """Return the distance from each query to its nearest point, or to its `rank`-th nearest."""
    neighbour = nearest(queries, points, rank, torch.float64)[:, -1]
    return (queries - points[neighbour]).square().sum(dim=1).sqrt()
