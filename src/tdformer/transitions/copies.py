"""Episodes that are in a log more than once."""

from dataclasses import dataclass

import numpy as np

from tdformer.logs.notes import Note
from tdformer.logs.streaming.piece import Piece
from tdformer.logs.streaming.plan import STRETCH
from tdformer.settings.thresholds import FEW_GROUPS, UNSUPPORTED
from tdformer.support.hashing import Sketch, hash_rows, scramble
from tdformer.support.messages import Caveat
from tdformer.support.parallel import Additive

_TELLING_ROWS = 4  # shorter episodes of round numbers recur by chance
_COPIES_OVER_CHANCE = 10  # copies for each two episodes that only end alike
_MOST_COPIES = 4  # on average; more, and the task has just a few different episodes


@dataclass(frozen=True)
class Copies(Additive):
    """`Copies` count repeats among the stretches of episodes that are long or fine enough to tell.

    Where whole ones recur by chance, many more share their `endings`, the states of their second
    halves. Copies come without that.
    """

    count: int
    wholes: Sketch
    endings: Sketch

    @classmethod
    def of(cls, piece: Piece) -> "Copies":
        firsts = np.flatnonzero(piece.step % STRETCH == 0)
        lengths = np.diff(firsts, append=len(piece))
        starts = piece.states[firsts]
        is_fine = (np.abs(starts - starts.round(3)) > 1e-6 * np.abs(starts)).any(axis=1)
        telling = is_fine | (lengths >= _TELLING_ROWS)
        is_late = np.arange(len(piece)) >= np.repeat(firsts + lengths // 2, lengths)
        states = scramble(piece.state_hashes + scramble(piece.step))
        rows = scramble(states + hash_rows(piece.rewards)), states * is_late
        hashes = (scramble(np.add.reduceat(x, firsts))[telling] for x in rows)
        return cls(int(telling.sum()), *map(Sketch().including, hashes))

    def notes(self) -> tuple[Note, ...]:
        distinct = len(self.wholes)
        alike = len(self.wholes) - len(self.endings)
        error = self.wholes.error
        by_chance = _COPIES_OVER_CHANCE * max(alike - error, 0) + error
        copies = self.count - distinct
        is_varied = distinct >= self.count / _MOST_COPIES
        if not (is_varied and distinct >= FEW_GROUPS):
            return ()
        if copies <= max(by_chance, UNSUPPORTED * self.count):
            return ()
        message = (
            f"About {copies / self.count:.0%} of the episodes are exact copies of others. If they "
            "were logged or read twice, the interval is too narrow. Remove the copies."
        )
        return (Note.worded(Caveat("repeated_episodes", message)),)
