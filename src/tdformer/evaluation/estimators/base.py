"""How estimators turn sums over tokens into the terms of a score."""

import numpy as np
from torch import Tensor

from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.scores import Terms, events_unseen
from tdformer.transitions.batch import UnitSums
from tdformer.transitions.totals import Range
from tdformer.values.critics.base import Solved
from tdformer.values.errors import EPISODES, RETURNS, THROUGH_FIT, Errors
from tdformer.values.solving import Mean


def as_terms(found: UnitSums, sums: Tensor, counts: Tensor | None = None) -> Terms:
    """Make terms from columns that have the rows of `found`."""
    episodes = np.full(len(sums), -1) if found.episodes is None else found.episodes.numpy()
    counts = sums.new_zeros(len(sums)) if counts is None else counts
    return Terms(found.units.numpy(), episodes, counts.numpy(), sums.numpy())


def terms_of(mean: Mean, errors: Errors, column: int, amount: int) -> Terms:
    """Return the terms of a mean, which is that `column` of the errors.

    Given states count as fixed, so their terms differ only by the errors of the fit.
    """
    found = errors.by_unit
    through_fit = found.sums[:, THROUGH_FIT, column]
    returns = found.sums[:, RETURNS, column]
    counts = found.sums[:, EPISODES, 0]
    terms = as_terms(found, returns + counts.sum() * through_fit, counts)
    return terms.at(mean.plain[amount] + mean.shrinkage[amount])


def on_sample(solved: Solved, by_token: Tensor) -> Terms:
    """Return a correction from amounts at the tokens of the solution's sample."""
    found = solved.passes.layout.summed(solved.sample, by_token)
    return as_terms(found, found.sums)


def unseen(weight: float, surprises: Range, fit: Fit, amount: int) -> tuple[float, float]:
    """The largest TD errors anywhere in the log may be just too rare to be seen on a policy's way.

    `weight` is that of a typical transition in the estimate, Σ w² / Σ |w|.
    """
    log = fit.log_of(amount)
    chance = events_unseen(fit.settings.confidence) * np.nan_to_num(weight, posinf=0)
    # A cut-off's last row has no TD error, but its reward may be the only one of its kind.
    lowest, highest = log.bounds
    totals = log.survey.totals
    paid = totals.paid[0].known
    every = totals.ongoing
    surprises += Range(every.low - paid.low, every.high - paid.high)
    below, above = (
        float(chance * x.nan_to_num(0, 0, 0).clamp(0, highest - lowest))
        for x in (-surprises.low, surprises.high)
    )
    return below, above
