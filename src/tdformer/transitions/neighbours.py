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
    chunk_size = max(_CELLS // len(points), 1)
    if len(queries) <= chunk_size:
        return _nearest_at_once(queries, points, count)
    indices = torch.empty(len(queries), count, dtype=torch.int64)
    for chunk, out in zip(queries.split(chunk_size), indices.split(chunk_size), strict=True):
        out.copy_(_nearest_at_once(chunk, points, count))
    return indices


def _nearest_at_once(queries: Tensor, points: Tensor, count: int) -> Tensor:
    queries = queries.clamp(-_LARGEST, _LARGEST).to(points.dtype)
    # |p|² − 2 q·p is the squared distance less |q|², which all of a query's points share.
    farness = torch.addmm(points.square().sum(dim=1), queries, points.T, alpha=-2)
    if count == 1 and farness.is_cpu:  # NumPy's search is ten times faster than torch's
        return torch.from_numpy(farness.detach().numpy().argmin(axis=1, keepdims=True))
    return farness.topk(count, largest=False).indices.cpu()


def closest(queries: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the squared distance to the nearest point, which is never 0, and its index, (N,)."""
    neighbour = nearest(queries, points, count=1)[:, 0]
    return (queries - points[neighbour]).square().sum(dim=1).clamp(min=1e-12), neighbour


def gaps(queries: Tensor, points: Tensor, rank: int = 1) -> Tensor:
    """Return the distance from each query to its nearest point, or to its `rank`-th nearest."""
    neighbour = nearest(queries, points, rank, torch.float64)[:, -1]
    return (queries - points[neighbour]).square().sum(dim=1).sqrt()
