"""What an estimator is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tdformer.evaluation.core.batch import UnitSums
from tdformer.evaluation.core.survey import Range
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.critics.base import Critic, Solved
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.scores import Score, Terms, events_unseen
from tdformer.logs.notes import Note


class Scored(NamedTuple):
    """A score comes with the `critic` that belongs to it, if it has its own, and any `notes`."""

    score: Score
    critic: Critic | None = None
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True)
class Estimator:
    """An estimator builds on TD's solution and score, which every policy gets first.

    Attributes:
        names: those of its scores, by which a user may ask for it.
        obstacle: says why it cannot value a policy, with the remedy, or else gives None.
    """

    names: tuple[str, ...]
    obstacle: Callable[[Fit, Target], str | None]
    score: Callable[[Solved, Score], list[Scored]]


def as_terms(found: UnitSums, sums: Tensor, counts: Tensor | None = None) -> Terms:
    """Make terms from columns that have the rows of `found`."""
    episodes = np.full(len(sums), -1) if found.episodes is None else found.episodes.numpy()
    counts = sums.new_zeros(len(sums)) if counts is None else counts
    return Terms(found.units.numpy(), episodes, counts.numpy(), sums.numpy())


def on_sample(solved: Solved, by_token: Tensor) -> Terms:
    """Return a correction from amounts at the tokens of the solution's sample."""
    found = solved.passes.layout.summed(solved.sample, by_token)
    return as_terms(found, found.sums)


def unseen(weight: float, surprises: Range, fit: Fit, amount: int) -> tuple[float, float]:
    """The largest TD errors anywhere in the log may be just too rare to be seen on a policy's way.

    `weight` is that of a typical transition in the estimate, Σ w² / Σ |w|.
    """
    log = fit.paying(amount)
    chance = events_unseen(fit.settings.confidence) * np.nan_to_num(weight, posinf=0)
    # A cut-off's last row has no TD error, but its reward may be the only one of its kind.
    (lowest, highest), totals = log.bounds, log.survey.totals
    paid, every = totals.paid[0].known, totals.ongoing
    surprises += Range(every.low - paid.low, every.high - paid.high)
    below, above = (
        float(chance * x.nan_to_num(0, 0, 0).clamp(0, highest - lowest))
        for x in (-surprises.low, surprises.high)
    )
    return below, above
