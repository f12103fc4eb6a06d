"""Notice that the episodes which are added to a kept fit are in it already."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tdformer.evaluation.estimators.logged import REPEATED_EPISODES, share_stretches
from tdformer.logs.notes import Note
from tdformer.logs.streaming.pieces import MemoryPieces
from tdformer.logs.trajectories import Trajectories
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import MOSTLY_DISTINCT, UNIQUE_ROWS, UNSUPPORTED
from tdformer.settings.tuning import Tuning
from tdformer.support.hashing import Hashes, distinct_hashes, hash_rows, scramble
from tdformer.transitions.log import Request, surveyed

# Runs of episodes that seldom recur by chance never do so at this many times the length.
_MARGIN = 4
_RUN_LENGTHS = (1, 2, 4, 8, 16, 32, 64)


def repeat_notes(both: MemoryPieces, earlier_rows: int, settings: Settings) -> tuple[Note, ...]:
    """Warn if episodes after the `earlier_rows` are also among those."""
    earlier = both.among(slice(earlier_rows))
    added = both.among(slice(earlier_rows, None))
    tuning = settings.tuning
    totals = [surveyed(part, (), settings, Request())[0].totals for part in (earlier, added)]
    fewer, more = sorted((_episode_hashes(part.log) for part in (earlier, added)), key=len)
    is_same_log = added.rows > UNIQUE_ROWS and np.array_equal(np.sort(fewer), np.sort(more))
    is_repeated = (
        is_same_log
        or share_stretches(totals[0], totals[1], tuning)
        or _share_runs(fewer, more, tuning)
    )
    return (Note.worded(REPEATED_EPISODES),) if is_repeated else ()


def _share_runs(fewer: Hashes, more: Hashes, tuning: Tuning) -> bool:
    """Short episodes of discrete states recur by chance, but long runs of them in order do not."""
    for length in _RUN_LENGTHS:
        if len(fewer) < _MARGIN * length:
            break
        runs = _run_hashes(more, length)
        if len(distinct_hashes(runs)) >= MOSTLY_DISTINCT * len(runs):
            long_runs = [_run_hashes(episodes, _MARGIN * length) for episodes in (fewer, more)]
            return bool(np.isin(long_runs[0], long_runs[1]).mean() > UNSUPPORTED)
    return False


def _episode_hashes(log: Trajectories) -> Hashes:
    rows = scramble(hash_rows(log.observations) + scramble(hash_rows(log.rewards)))
    if log.actions is not None:
        rows = scramble(rows + hash_rows(log.actions))
    firsts = np.flatnonzero(np.roll(log.terminated | log.truncated, 1))
    return scramble(np.add.reduceat(rows, firsts))


def _run_hashes(episodes: Hashes, length: int) -> Hashes:
    """Return a hash of each run of that many episodes, which depends on their order."""
    odd_factors = scramble(np.arange(length)) | np.uint64(1)
    return scramble(sliding_window_view(episodes, length) @ odd_factors)
