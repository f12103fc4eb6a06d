"""Where a log's further outcomes occur, which tells whether they are events."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tdformer.logs.columns import Floats, Integers
from tdformer.logs.streaming.piece import Piece
from tdformer.logs.streaming.pieces import Pieces, one_pass
from tdformer.settings.arguments import LONGEST_HORIZON
from tdformer.support.parallel import Additive, Each, added
from tdformer.transitions.log import Log

_FEW_CUT_OFFS = 0.05  # of the episodes; with no more, an event counts to an episode's end


@dataclass(frozen=True)
class Occurrences(Additive):
    """Where an outcome occurs.

    Attributes:
        repeats: the number of pieces in which some episode has it twice.
        episodes: those that have it, in each other piece. A long one may be in several pieces.
        last_steps: the latest step that has it, in each other piece.
    """

    repeats: int
    episodes: list[Integers]
    last_steps: list[int]

    @classmethod
    def of(cls, piece: Piece, outcome: Floats) -> "Occurrences":
        occurs = np.abs(outcome) > 0
        if _has_repeats(piece.episode[occurs]):
            return cls(repeats=1, episodes=[], last_steps=[])
        last_step = int(piece.step[occurs].max(initial=0))
        return cls(repeats=0, episodes=[piece.episode[occurs]], last_steps=[last_step])

    def is_once_at_most(self) -> bool:
        return not self.repeats and not _has_repeats(np.concatenate(self.episodes))


def occurrences_in(pieces: Pieces, progress: bool) -> list[Occurrences]:
    """Return where each further outcome occurs."""
    return one_pass("Counting the outcomes", _counted, pieces, progress)


def steps_of_an_episode(log: Log, every: list[Occurrences]) -> int | None:
    """Return the horizon within which an event counts.

    Where episodes are cut off, any risk would in the end be a certainty. The chance is then that
    within the longest logged episode, unless the log is of single transitions.
    """
    # A last row without a next state says nothing of other policies, but its event must count.
    events = (outcome for outcome in every if outcome.is_once_at_most())
    last_steps = [step for event in events for step in event.last_steps]
    longest = 1 + max(int(log.survey.steps.high), *last_steps)
    cut_off_share = 1 - log.survey.terminations / log.totals.episodes
    if cut_off_share > _FEW_CUT_OFFS and 1 < longest <= LONGEST_HORIZON:
        return longest
    return None


def _counted(pieces: Iterable[Piece]) -> Each:
    return added(
        Each(Occurrences.of(piece, outcome) for outcome in piece.outcomes.values())
        for piece in pieces
    )


def _has_repeats(episodes: Integers) -> bool:
    return len(np.unique(episodes)) < len(episodes)
