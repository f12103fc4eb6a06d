"""Warming up a policy with memory, such as a PI controller, along the logged past."""

from collections.abc import Callable

import numpy as np

from tdformer.logs.columns import Integers
from tdformer.policies.memory import Memory

_LONGEST_PAST = 16_384  # steps; a longer run is followed in parts, side by side

# From some logged rows and the memory before them, to the memory after them.
Remember = Callable[[Integers, Memory | None], Memory | None]


def warmed_up(remember: Remember, steps_before: Integers, starts: Integers) -> Memory | None:
    """Return what a policy remembers at each start, once it has seen all of its run before that.

    A start with no past is given its own row as one, as `history` does.

    Args:
        steps_before: the number of earlier steps in each logged row's run.
        starts: rows of the log.
    """
    seen = steps_before[starts] % _LONGEST_PAST
    firsts, run_of_start = np.unique(starts - seen, return_inverse=True)
    seen = seen.clip(min=1)
    lengths = np.zeros(len(firsts), np.int64)
    np.maximum.at(lengths, run_of_start, seen)

    runs, memory = np.arange(len(firsts)), None
    snapshots, owners = [], []
    for step in range(1, lengths.max() + 1):
        memory = remember(firsts[runs] + step - 1, memory)
        if memory is None:
            return None
        if len(due := np.flatnonzero(seen == step)):
            snapshots.append(memory[runs.searchsorted(run_of_start[due])])
            owners.append(due)
        if not (goes_on := lengths[runs] > step).all():
            runs, memory = runs[goes_on], memory[np.flatnonzero(goes_on)]
    return Memory.joined(snapshots)[np.concatenate(owners).argsort()]
