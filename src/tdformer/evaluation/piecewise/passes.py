"""One pass over a log's pieces: here, or shared out over the cluster that is in use."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import TypeVar

from tdformer._cluster import cluster_threads
from tdformer._parallel import each_job
from tdformer._progress import progress_bar
from tdformer.logs.streaming.pieces import Piece, Pieces

_Sum = TypeVar("_Sum")

# More jobs would even out the load further, but each sends back sums of the same size.
_JOBS_PER_THREAD = 2


def run_pass(
    title: str, work: Callable[[Iterable[Piece]], _Sum], pieces: Pieces, progress: bool
) -> _Sum:
    if threads := cluster_threads():
        parts: Sequence[Pieces] = pieces.split(_JOBS_PER_THREAD * threads)
        return reduce(add, each_job(title, work, parts, progress))

    with progress_bar(title, pieces.rows, progress) as advance:

        def counted() -> Iterator[Piece]:
            for piece in pieces:
                yield piece
                advance(len(piece.log))

        return work(counted())
