"""What speaks against a log's state, whichever policy is to be valued.

These checks read no policy, so a policy that is valued alone gets the same doubts as one that is
compared with others.
"""

from dataclasses import dataclass
from functools import partial

from tdformer.evaluation.checks.delays import late_effect
from tdformer.evaluation.checks.guesses import Change, Guess
from tdformer.evaluation.fit.amendments import explained
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.scores import LateEffect

_KEY = "doubts"


@dataclass(frozen=True)
class Doubts:
    """Doubts about a log.

    Attributes:
        deciding: the changes to a guessed state that would move the value of some action.
        late_effect: the strongest effect of an action that the state does not carry.
    """

    deciding: tuple[Change, ...]
    late_effect: LateEffect | None


def doubts_about(fit: Fit) -> Doubts:
    def measure() -> Doubts:
        guess = guess_of(fit)
        clocked = fit.clocked(False)
        regression = partial(explained, design=clocked.design_of_states)
        return Doubts(
            deciding=guess.deciding() if guess else (),
            late_effect=late_effect(
                clocked.log, regression, clocked.is_table(True), fit.settings.tuning
            ),
        )

    return fit.kept(_KEY, measure)


def hand_down_doubts(whole: Fit, part: Fit) -> None:
    """Give a part of a log the doubts of the whole, which it may be too small to show."""
    part.kept(_KEY, partial(doubts_about, whole))


def guess_of(fit: Fit) -> Guess | None:
    """Return the guess of the log's state, or None if nothing about it is open."""
    values = partial(fit.held_out_values, fit.log.sample)
    return Guess.of(fit.log, fit.passes.pieces.roles, values, fit.settings)
