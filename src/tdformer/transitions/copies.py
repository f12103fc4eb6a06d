"""Episodes that are in a log more than once."""

from dataclasses import dataclass

import numpy as np

from tdformer.logs.notes import Note
from tdformer.logs.streaming.piece import Piece
from tdformer.logs.streaming.plan import STRETCH
from tdformer.settings.tuning import Tuning
from tdformer.support.hashing import Sketch, hash_rows, scramble
from tdformer.support.messages import Caveat
from tdformer.support.parallel import Additive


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
    def of(cls, piece: Piece, tuning: Tuning) -> "Copies":
        firsts = np.flatnonzero(piece.step % STRETCH == 0)
        lengths, starts = np.diff(firsts, append=len(piece)), piece.states[firsts]
        is_fine = (np.abs(starts - starts.round(3)) > 1e-6 * np.abs(starts)).any(axis=1)
        telling = is_fine | (lengths >= tuning.telling_rows)
        is_late = np.arange(len(piece)) >= np.repeat(firsts + lengths // 2, lengths)
        states = scramble(piece.state_hashes + scramble(piece.step))
        rows = scramble(states + hash_rows(piece.rewards)), states * is_late
        hashes = (scramble(np.add.reduceat(x, firsts))[telling] for x in rows)
        return cls(int(telling.sum()), *map(Sketch().including, hashes))

    def notes(self, tuning: Tuning) -> tuple[Note, ...]:
        distinct, alike = len(self.wholes), len(self.wholes) - len(self.endings)
        error = self.wholes.error
        by_chance = tuning.copies_over_chance * max(alike - error, 0) + error
        copies, is_varied = self.count - distinct, distinct >= self.count / tuning.most_copies
        if not (is_varied and distinct >= tuning.few_groups):
            return ()
        if copies <= max(by_chance, tuning.unsupported * self.count):
            return ()
        message = (
            f"About {copies / self.count:.0%} of the episodes are exact copies of others. If they "
            "were logged or read twice, the interval is too narrow. Remove the copies."
        )
        return (Note.worded(Caveat("repeated_episodes", message)),)
