"""A policy's value from the logged episodes that cannot be told from its own.

Their returns need no model and no Markov state, so they test the model and answer where it fails.
"""

from functools import partial

import numpy as np

from tdformer.evaluation.estimators.inquiry import Estimator, Inquiry, Scored
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.scores import (
    PROPENSITIES,
    Diagnostics,
    Distribution,
    Score,
    Terms,
    events_unseen,
)
from tdformer.logs.columns import Flags
from tdformer.logs.notes import Note
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import SUSPECT


class OwnEpisodes(Estimator):
    names = ("episodes",)

    def obstacle(self, fit: Fit, target: Target) -> str | None:
        is_plain = not (fit.log.has_durations or fit.log.given is not None or target.needs_rows)
        # A table's counts, and logged propensities, already find a policy's own episodes.
        is_needed = not (fit.ground.counts_pairs or fit.trusts_propensities)
        if is_plain and is_needed:
            return None
        return "needs a policy that is a function of the state, and the log's own starts"

    def score(self, inquiry: Inquiry, target: Target) -> list[Scored]:
        process = inquiry.fit.process
        if not (process.has_long_episodes and process.episodes.are_whole):
            return []
        is_own = inquiry.likeness(target).own
        if is_own is None:
            return []
        text = f"{is_own.sum():,} logged episodes cannot be told from this policy's own."
        return [Scored(_score(inquiry.fit, is_own), notes=(Note("sentence", (text,)),))]


EPISODES = OwnEpisodes()


def _score(fit: Fit, is_own: Flags) -> Score:
    starts, episodes = fit.process.logged_starts, fit.process.episodes
    weights, units, numbers = starts.weights[is_own], starts.units[is_own], starts.episodes[is_own]
    scores = []
    for amount, returns in enumerate(episodes.returns[is_own].T):
        terms = Terms(units, numbers, weights, weights * returns)
        every = episodes.returns[:, amount]
        low, high = fit.own_range(amount) if np.ptp(every) == 0 else (every.min(), every.max())
        chance = events_unseen(fit.settings.confidence) * terms.typical_share
        score = Score(
            "episodes",
            terms=terms,
            diagnostics=Diagnostics(uncovered=0.0, reads_past=True, state_values=returns),
            # A difference in the actions that is too slight to be seen may be worth about this.
            bias={f"likeness of {id(terms)}": np.array([terms.half_width(SUSPECT)])},
            unseen=(chance * max(terms.mean - low, 0), chance * max(high - terms.mean, 0)),
            assumes=PROPENSITIES,
            refutation="own_episodes_disagree",
        )
        scores.append(score)
    returns, left = episodes.returns[is_own, 0], episodes.left[is_own]
    return Score.of_amounts(scores, partial(Distribution, returns, weights, numbers, units, left))
