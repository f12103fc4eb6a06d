"""One long run as an ordinary log: starts all along it, and blocks as its independent units.

A historian's first row is no more typical than any other. So the run is cut into short episodes,
each of which starts where the last was cut off, and the value is the mean over their starts.
Neighbouring episodes are alike, so those of one block of consecutive steps form a group.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from tdformer.logs.streaming.piece import RESUMES, Piece
from tdformer.logs.streaming.plan import STRETCH
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import FEW_GROUPS
from tdformer.support.hashing import remainder, scramble
from tdformer.transitions.totals import Totals, steps_worth

# A *reach* is the discounted number of steps in a return, such as 1 / (1 − γ).
_LEAST_REACHES = 5  # in a run, for it to be long
_LEAST_REACHES_IF_MANY = 10  # the same, where many parts of runs have starts of their own
_LEAST_REACHES_IF_NAMED = 50  # and where the log itself marks several, whose starts may be meant
_REACHES_IN_A_BLOCK = 4  # returns from two neighbouring blocks then hardly overlap
_LEAST_BLOCKS = 16
_MOST_BLOCKS = 128
_STARTS = 512  # in all, unless that puts them closer than a quarter of a reach
_WIDEST_SPACING = 64


@dataclass(frozen=True)
class Cutting:
    """A cutting puts a start into every `spacing` steps, and a new group every `block` steps.

    Starts fall at random within their spacing, so that they keep to no phase of a daily cycle.
    """

    spacing: int
    block: int

    @classmethod
    def if_long(cls, totals: Totals, is_split: bool, settings: Settings) -> "Cutting | None":
        """Return the cutting for a log of a few long runs that never end, or else None.

        Args:
            is_split: the episodes are only the parts of such runs, between their breaks.
        """
        reach = _reach(totals, settings)
        is_few = totals.episodes < FEW_GROUPS
        least = _LEAST_REACHES if is_few else _LEAST_REACHES_IF_MANY
        if totals.episodes > 1 and not is_split:
            least = _LEAST_REACHES_IF_NAMED
        is_long = totals.rows / totals.episodes >= max(least * reach, FEW_GROUPS)
        if totals.terminates or not (is_long and (is_few or is_split)):
            return None
        block = _block(totals.rows, reach)
        spacing = min(max(totals.rows / _STARTS, reach / 4, 2), _WIDEST_SPACING, block)
        return cls(spacing=2 ** int(math.log2(spacing)), block=math.ceil(block))

    def for_half(self, totals: Totals, settings: Settings) -> "Cutting":
        """Return the cutting for half of the log with those totals, whose blocks may be shorter."""
        return replace(self, block=math.ceil(_block(totals.rows / 2, _reach(totals, settings))))

    def __call__(self, piece: Piece) -> Piece:
        """Cut a piece of whole stretches. Its rows stay in their order."""
        first_in_spacing = piece.episode + piece.step // self.spacing * self.spacing
        is_start = piece.step % self.spacing == remainder(scramble(first_in_spacing), self.spacing)
        # A large log may come in pieces that begin at any of these, and must be cut alike.
        is_start |= piece.step % STRETCH == 0
        start = np.maximum.accumulate(np.where(is_start, np.arange(len(piece)), 0))
        return replace(
            piece,
            episode=piece.row[start],
            step=piece.step - piece.step[start],
            elapsed=piece.elapsed - piece.elapsed[start],
            group=scramble(piece.episode + piece.step[start] // self.block * self.block),
        )


def _reach(totals: Totals, settings: Settings) -> float:
    duration = totals.time / totals.timed if totals.timed else 1
    return steps_worth(settings.gamma**duration, settings.stages)


def _block(rows: float, reach: float) -> float:
    block = max(min(_REACHES_IN_A_BLOCK * reach, rows / _LEAST_BLOCKS), 2 * reach)
    return max(block, rows / _MOST_BLOCKS)


def without_resumed_starts(piece: Piece) -> Piece:
    """Let an episode that only resumes after a break begin at step 1, so that it has no start."""
    resumes = piece.columns[RESUMES] & (piece.step == 0)
    return replace(piece, step=piece.step + np.isin(piece.episode, piece.episode[resumes]))
