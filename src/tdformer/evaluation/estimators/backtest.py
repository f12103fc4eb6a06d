"""A model's value is held to the logged episodes that are most like the policy's."""

from dataclasses import replace

import numpy as np

from tdformer.evaluation.estimators.inquiry import Inquiry
from tdformer.evaluation.scores import Score, Terms
from tdformer.policies.targets import Target


def with_backtest(score: Score, inquiry: Inquiry, target: Target) -> Score:
    """Add the check that the model gives back those episodes' returns.

    A model can be right about one logger's episodes and wrong about another's, as when it cannot
    hold a ball that only the best of them ever lifts.

    The episodes were played by a stand-in for their logger, which may be what failed. The policy's
    own value may be as far from their returns only because it is another policy. So the gap is as
    much as both show.
    """
    process = inquiry.fit.process
    played, starts = process.reenactment, process.logged_starts
    if played is None:
        return score
    likest = np.ones(len(starts), bool) if target.needs_rows else inquiry.likeness(target).likest
    weights = starts.weights[likest]

    def checked(own: Score, amount: int) -> Score:
        gaps = weights * played.gaps[likest, amount]
        terms = Terms(starts.units[likest], starts.episodes[likest], weights, gaps)
        earned = np.average(process.episodes.returns[likest, amount], weights=weights)
        shown_by_both = float(np.median([0, terms.mean, earned - own.terms.mean]))
        return replace(own, checks=own.checks | {"backtest_failed": terms.at(shown_by_both)})

    return score.each(checked)
