"""Find the limited outcomes that are events, and value them again without the discount."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.infer.limits import Event
from tdformer.logs.columns import Floats, Integers
from tdformer.logs.streaming.piece import Piece
from tdformer.logs.streaming.pieces import one_pass
from tdformer.policies.targets import Target
from tdformer.settings.arguments import LONGEST_HORIZON
from tdformer.settings.thresholds import NOTABLE
from tdformer.support.parallel import Additive, Each, added


@dataclass(frozen=True)
class Recount:
    """A recount is what it takes to value the `events` without the discount.

    Attributes:
        fit: of the same log, with a discount of 1.
        targets: the policies by name, as that fit asks them.
    """

    events: Mapping[str, Event]
    fit: Fit
    targets: Mapping[str, Target]


def events_among(names: Sequence[str], fit: Fit) -> dict[str, Event]:
    """Return those outcomes that no episode has twice, if the discount changes their sums."""
    is_one_step = fit.log.survey.terminations == fit.log.totals.rows
    if fit.settings.gamma == 1 or is_one_step:
        return {}
    events = {}
    for name in names:
        amount = 1 + fit.log.outcomes.index(name)
        if _tally(fit)[amount - 1].is_once_at_most():
            totals = fit.paying(amount).totals
            paid = totals.ongoing + totals.final
            events[name] = Event(low=min(float(paid.low), 0.0), high=max(float(paid.high), 0.0))
    return events


def undiscounted_fit(fit: Fit) -> Fit:
    """Return a fit to the same log with a discount of 1, for the same question."""
    settings = replace(fit.settings, gamma=1, horizon=_steps_of_an_episode(fit))
    found = fit.kept("undiscounted", lambda: Fit.of(fit.source, settings, fit.request))
    return found.asked(settings, fit.log.given, fit.passes.layout.by_episode)


def _steps_of_an_episode(fit: Fit) -> int | None:
    """Return the horizon within which an event counts.

    Where episodes are cut off, any risk would in the end be a certainty. The chance is then that
    within the longest logged episode, unless the log is of single transitions.
    """
    if fit.settings.horizon:
        return fit.settings.horizon
    # A last row without a next state says nothing of other policies, but its event must count.
    occurrences = (x for x in _tally(fit) if x.is_once_at_most())
    last_steps = [step for x in occurrences for step in x.last_steps]
    longest = 1 + max(int(fit.log.survey.steps.high), *last_steps)
    cut_off = 1 - fit.log.survey.terminations / fit.log.totals.episodes
    if cut_off > NOTABLE and 1 < longest <= LONGEST_HORIZON:
        return longest
    return None


@dataclass(frozen=True)
class _Occurrences(Additive):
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
    def of(cls, piece: Piece, outcome: Floats) -> "_Occurrences":
        occurs = np.abs(outcome) > 0
        if _has_repeats(piece.episode[occurs]):
            return cls(repeats=1, episodes=[], last_steps=[])
        last_step = int(piece.step[occurs].max(initial=0))
        return cls(repeats=0, episodes=[piece.episode[occurs]], last_steps=[last_step])

    def is_once_at_most(self) -> bool:
        return not self.repeats and not _has_repeats(np.concatenate(self.episodes))


def _tally(fit: Fit) -> list[_Occurrences]:
    """Return the occurrences of each outcome, which takes one pass over the log."""
    count = partial(one_pass, "Counting the outcomes", _counted, fit.source, fit.settings.progress)
    return fit.kept("tally of outcomes", count)


def _counted(pieces: Iterable[Piece]) -> Each:
    return added(Each(_Occurrences.of(x, own) for own in x.outcomes.values()) for x in pieces)


def _has_repeats(episodes: Integers) -> bool:
    return len(np.unique(episodes)) < len(episodes)
