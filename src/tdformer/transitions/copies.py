"""Episodes that are in a log more than once."""

from dataclasses import dataclass

import numpy as np

from tdformer.logs.notes import Note
from tdformer.logs.streaming.piece import Piece
from tdformer.logs.streaming.plan import STRETCH
from tdformer.settings.thresholds import UNSUPPORTED
from tdformer.support.hashing import Hashes, Sketch, hash_rows, scramble
from tdformer.support.messages import Caveat
from tdformer.support.parallel import Additive

_TELLING_ROWS = 4  # shorter episodes of round numbers recur by chance
_COPIES_OVER_CHANCE = 10  # copies for each two episodes that only end alike
_LEAST_DISTINCT = 10  # episodes; among fewer, any may recur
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
        first_rows = np.flatnonzero(piece.step % STRETCH == 0)
        lengths = np.diff(first_rows, append=len(piece))
        starts = piece.states[first_rows]
        has_many_digits = (np.abs(starts - starts.round(3)) > 1e-6 * np.abs(starts)).any(axis=1)
        is_telling = has_many_digits | (lengths >= _TELLING_ROWS)

        def sketch_of_stretches(by_row: Hashes) -> Sketch:
            by_stretch = scramble(np.add.reduceat(by_row, first_rows))
            return Sketch().including(by_stretch[is_telling])

        states = scramble(piece.state_hashes + scramble(piece.step))
        in_second_half = np.arange(len(piece)) >= np.repeat(first_rows + lengths // 2, lengths)
        return cls(
            count=int(is_telling.sum()),
            wholes=sketch_of_stretches(scramble(states + hash_rows(piece.rewards))),
            endings=sketch_of_stretches(states * in_second_half),
        )

    def notes(self) -> tuple[Note, ...]:
        """Warn if there are more copies than chance explains."""
        distinct = len(self.wholes)
        is_varied = distinct >= max(self.count / _MOST_COPIES, _LEAST_DISTINCT)
        if not is_varied:
            return ()
        copies = self.count - distinct
        only_end_alike = distinct - len(self.endings)
        counting_error = self.wholes.error
        by_chance = _COPIES_OVER_CHANCE * max(only_end_alike - counting_error, 0) + counting_error
        if copies <= max(by_chance, UNSUPPORTED * self.count):
            return ()
        message = (
            f"About {copies / self.count:.0%} of the episodes are exact copies of others. If they "
            "were logged or read twice, the interval is too narrow. Remove the copies."
        )
        return (Note.worded(Caveat("repeated_episodes", message)),)
