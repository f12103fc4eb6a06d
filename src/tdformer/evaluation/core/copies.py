"""Episodes that are in a log more than once."""

from dataclasses import dataclass

import numpy as np

from tdformer._hashing import Hashes, Sketch, scramble
from tdformer._messages import Caveat
from tdformer._parallel import Additive
from tdformer.evaluation.core.tuning import Tuning
from tdformer.logs.columns import Integers
from tdformer.logs.notes import Note
from tdformer.logs.piece import Piece


@dataclass(frozen=True)
class Copies(Additive):
    """Of the stretches of episodes that are long or fine enough to tell.

    Where whole ones recur by chance, many more share their `endings`, the states of their second
    halves. Copies come without that.
    """

    count: int
    wholes: Sketch
    endings: Sketch

    @classmethod
    def of(cls, piece: Piece, firsts: Integers, contents: Hashes, tuning: Tuning) -> "Copies":
        """`contents` are the hashes of the stretches that begin at the rows `firsts`."""
        lengths, starts = np.diff(firsts, append=len(piece)), piece.states[firsts]
        is_fine = (np.abs(starts - starts.round(3)) > 1e-6 * np.abs(starts)).any(axis=1)
        telling = is_fine | (lengths >= tuning.telling_rows)
        is_late = np.arange(len(piece)) >= np.repeat(firsts + lengths // 2, lengths)
        endings = scramble(np.add.reduceat(piece.state_hashes * is_late, firsts))
        sketches = (Sketch().including(x[telling]) for x in (contents, endings))
        return cls(int(telling.sum()), *sketches)

    def notes(self, tuning: Tuning) -> tuple[Note, ...]:
        distinct, alike = len(self.wholes), len(self.wholes) - len(self.endings)
        error = self.wholes.error
        by_chance = tuning.copies_over_chance * max(alike - error, 0) + error
        copies, is_varied = self.count - distinct, distinct >= self.count / tuning.most_copies
        if not (is_varied and distinct >= tuning.few_groups):
            return ()
        if copies <= max(by_chance, tuning.repeated * self.count):
            return ()
        message = (
            f"About {copies / self.count:.0%} of the episodes are exact copies of others. If they "
            "were logged or read twice, the interval is too narrow. Remove the copies."
        )
        return (Note.worded(Caveat("repeated_episodes", message)),)
