"""The plan of a policy's rollouts: how many there are, where they start, and how long they last."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tdformer.evaluation.fit.timeline import Timeline
from tdformer.logs.columns import Integers
from tdformer.world.base import ALL_MEMBERS

_MEAN_RUNS_PER_MEMBER = 2


@dataclass(frozen=True, eq=False)
class Runs:
    """Runs are the N rollouts of one policy.

    Attributes:
        origin: the place of each one's start among the start states.
        member: the one that it follows, or `ALL_MEMBERS`.
        lifetime: the most steps that it takes.
        noise: runs with the same number here meet the same draws, whichever policy they follow.
    """

    origin: Integers
    member: Integers
    lifetime: Integers
    noise: Integers

    def __len__(self) -> int:
        return len(self.origin)


@dataclass(frozen=True, eq=False)
class Blocks:
    """In each of `count` blocks, one run follows each member, and twice as many follow their mean.

    The members' runs in a block share a start. Late steps count for little, so as the discount
    falls, fewer blocks are carried on: in proportion to its square root.
    """

    count: int
    members: int
    timeline: Timeline

    @classmethod
    def of_about(cls, runs: float, members: int, timeline: Timeline) -> "Blocks":
        return cls(math.ceil(runs / ((1 + _MEAN_RUNS_PER_MEMBER) * members)), members, timeline)

    @property
    def mean_runs(self) -> int:
        """Return the runs in a block that follow the members' mean."""
        return _MEAN_RUNS_PER_MEMBER * self.members

    @cached_property
    def carried(self) -> Integers:
        """Return the number of blocks that take each step."""
        shares = np.minimum(1, 2 * np.sqrt(self.timeline.discounts))
        carried: Integers = np.ceil(self.count * shares).astype(np.int64)
        return carried

    def runs(self, shuffled_starts: Integers) -> Runs:
        """Deal the start states out in turn, in that order."""
        size = self.members + self.mean_runs
        block, place = np.divmod(np.arange(self.count * size), size)
        follows_mean = place >= self.members
        turn = np.where(follows_mean, follows_mean.cumsum() - 1, block)
        return Runs(
            origin=shuffled_starts[turn % len(shuffled_starts)],
            member=np.where(follows_mean, ALL_MEMBERS, place),
            lifetime=np.searchsorted(-self.carried, -block, side="left"),
            noise=np.arange(len(block)),
        )
