"""What TD and the model have in common: weights w on the sample's transitions, and errors δ there.

Either estimate is off by Σ w δ if the weights are the true visit ratios. The fitted ones are not,
and this file has what follows from that: a correction, a check, and a bound on the rest. Errors
have a column for each amount, and all share the weights.

The bound is

    Σ |w| · typical error · √(unbalanced² + (1.1 · persistence)²) · (1 + distance).

`unbalanced` is the share of the errors that fitted weights may fail to cancel. `persistence` is how
much more often than not consecutive errors have the same sign, so that they add up. `distance` is
how far the policy's continuous action is from the logging policy's, in its standard deviations.
"""

import math
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.estimators.base import on_sample
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.fit.propensities import FittedLogger
from tdformer.evaluation.scores import Score, Terms, beyond_chance, t_half_width
from tdformer.logs.streaming.piece import LOG_PROPENSITIES
from tdformer.settings.thresholds import NOTABLE, PROBES, SUSPECT, TRACE
from tdformer.transitions import weighted
from tdformer.transitions.batch import Batch
from tdformer.values.critics.base import Solved
from tdformer.values.lstd import Trace

_UNBALANCED = 0.05  # of the typical error under the weights, which a fit may miss
_PERSISTENT = 1.1  # times their persistence from step to step, as a further share
_PEAK = 2.5  # times the trend of TD's errors toward the policy's action

_LARGEST_LOG = 3.0  # of a ratio; beyond it, the fitted density's own error rules


def smoothed(
    score: Score,
    fit: Fit,
    solved: Solved,
    weights: Tensor,
    errors: Tensor,
    share: float = 1,
    td: Score | None = None,
) -> Score:
    """Add to a smooth fit's score the correction, the bound, the support and the checks.

    Args:
        weights: w of the tokens of `solved.sample`, (tokens,).
        errors: δ, (tokens, amounts).
        share: how much of a correction from the sample counts.
        td: TD's score, if the score to be smoothed is the model's.
    """
    weights = weights.nan_to_num(0, 0, 0)
    errors = errors.nan_to_num(0, 0, 0)
    if not weights.any():
        return score

    logger = cast(FittedLogger, fit.process.logger)
    visits = _visits(solved.sample, weights.abs())
    rare_actions, distance = logger.support(solved.sample, solved.decisions, solved.target, visits)
    is_discrete = bool(logger.actions.labels)
    unsmoothing = calibration if is_discrete else _toward_policy
    smoothing = _Smoothing(
        solved=solved,
        weights=weights,
        errors=errors,
        change=unsmoothing(fit, solved, weights),
        share=share,
        td=td,
        unbalanced=_UNBALANCED if td else _unbalanced_in_td(fit, solved),
        rare_actions=rare_actions,
        distance=distance,
    )
    score = score.each(smoothing.calibrated if is_discrete else smoothing.with_trend)
    score = score.each(smoothing.with_bound).each(smoothing.with_support)
    return with_markov_checks(score, fit, solved, weights, errors)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Smoothing:
    """Each method of this changes the score of one amount.

    Attributes:
        weights, errors, share, td: as `smoothed` takes them.
        change: what the weights lack because the fit smooths over actions, (tokens,).
        unbalanced, distance: those of the bound.
        rare_actions: the share of the policy's visits at which the log hardly has its action.
    """

    solved: Solved
    weights: Tensor
    errors: Tensor
    change: Tensor
    share: float
    td: Score | None
    unbalanced: float
    rare_actions: float
    distance: float

    def calibrated(self, score: Score, amount: int) -> Score:
        """Add the correction for discrete actions."""
        terms = score.terms.plus(self._correction(amount), times=self.share)
        return replace(score, terms=terms, lean=0.0)

    def with_trend(self, score: Score, amount: int) -> Score:
        """Add the correction for continuous actions, and lean the interval further that way.

        The trend of the errors shows under half of what is missed, since the fit has taken the
        rest. So TD leans by one more trend. Either fit can hide the trend altogether, so the model
        allows in all for `_PEAK` times the larger of its own and TD's.
        """
        trend = _trend(self._correction(amount), noise=score.terms.half_width(SUSPECT))
        correction = self.share * trend
        lean = trend
        if self.td:
            larger = max(_sure_trend(self.td.by_amount[amount]), trend, key=abs)
            lean = _PEAK * larger - correction
        return replace(score, terms=score.terms.at(score.terms.mean + correction), lean=lean)

    def with_bound(self, score: Score, amount: int) -> Score:
        sizes = self.weights.abs()
        errors = self.errors[:, amount]
        # TD's errors are those of its own fit, which is at its worst where few have large ones. So
        # is the V in a further outcome's errors, whose kernel was chosen for the reward.
        is_models_reward = self.td is not None and amount == 0
        if is_models_reward:
            typical_error = _median(errors.abs(), sizes)
            unbalanced = self.unbalanced
        else:
            typical_error = float(weighted.mean(errors.abs(), sizes))
            unbalanced = 2 * self.unbalanced
        persistence = _persistence(self.solved.sample, sizes, errors)
        missed_share = math.hypot(unbalanced, _PERSISTENT * persistence) * (1 + self.distance)

        # The length of this is Σ |w|, and it cancels in a difference as far as two policies agree.
        direction = self.weights.sign() * (sizes * sizes.sum()).sqrt()
        bound = typical_error * missed_share * direction
        return replace(score, bias=score.bias | {_bound_of(score): bound.numpy()})

    def with_support(self, score: Score, amount: int) -> Score:
        uncovered = score.diagnostics.uncovered or 0
        return score.diagnosed(uncovered=max(uncovered, self.rare_actions, self._hidden(amount)))

    def _hidden(self, amount: int) -> float:
        """Return the share of the value that hidden state leaves uncovered.

        Errors that persist show such state, and then the fit says little away from the logger.
        """
        if not self.distance:
            return 0.0
        sample = self.solved.sample
        all_rows = sample.is_source * sample.sample_weights
        persistence = _persistence(sample, all_rows, self.errors[:, amount])
        return min(_PERSISTENT * persistence * max(self.distance, self.distance**2), 1)

    def _correction(self, amount: int) -> Terms:
        return on_sample(self.solved, self.change * self.errors[:, amount])


def with_markov_checks(
    score: Score, fit: Fit, solved: Solved, weights: Tensor, errors: Tensor
) -> Score:
    """Add two checks of the Markov assumption. Each is a change in the weights.

    If the state is Markov and the fit is sound, an error says nothing of earlier steps. Nor does it
    of anything that the logging policy knew beyond the state, which logged propensities show. So
    neither change should move Σ w δ.
    """
    sample = solved.sample
    changes = {"delayed_effects": _earlier_weights(sample, weights)}
    if fit.trusts_propensities:
        factors = _unconfounding(fit, sample, weights.abs())
        changes["propensities_disagree"] = weights * (factors - 1)

    history_gain = fit.ground.history_gain(sample)
    if history_gain > NOTABLE:  # it counts only if this fit's own errors show it too
        history_gain = min(history_gain, fit.ground.history_gain(sample, errors[:, 0]))

    def checked(own: Score, amount: int) -> Score:
        checks = {}
        for code, change in changes.items():
            moves = (change * errors[:, amount]).nan_to_num(0, 0, 0)
            checks[code] = own.terms.zero().plus(on_sample(solved, moves))
        return replace(own, checks=checks).diagnosed(history_gain=history_gain)

    return score.each(checked)


def _earlier_weights(sample: Batch, weights: Tensor) -> Tensor:
    """Return at each token the decaying sum of the weights before it."""
    trace = Trace(TRACE, sample.discounts)
    earlier = trace(weights[:, None].clone(), slice(0, len(sample)))[:, 0] - weights
    # Weights change slowly along an episode, so a correction would pass for a delayed effect.
    slope = (earlier @ weights / (weights @ weights)).nan_to_num(0)
    return earlier - weights * slope


def _unconfounding(fit: Fit, sample: Batch, sizes: Tensor) -> Tensor:
    """Return the fitted propensities over the logged ones, which undo any confounding.

    They are scaled to a mean of 1 under the `sizes`.
    """

    def fitted_over_logged() -> Tensor:
        fitted = fit.process.logger.log_chances(sample, sample.sources)
        logs = fitted - torch.from_numpy(sample.columns[LOG_PROPENSITIES])[sample.sources]
        logs = (logs - logs.nanmedian()).nan_to_num(0).clamp(-_LARGEST_LOG, _LARGEST_LOG)
        return torch.ones_like(sizes).index_copy_(0, sample.sources, logs.exp())

    ratios = sample.remembered("unconfounding", fitted_over_logged)
    return ratios * sizes.sum() / (sizes @ ratios)


def _visits(sample: Batch, sizes: Tensor) -> Tensor:
    """Return the policy's discounted visits to each token, by the step before it or as a start."""
    visits = (sizes * sample.discounts).roll(1)
    start_weights = sample.sample_weights[sample.starts.token]
    visits[sample.starts.token] += start_weights / (start_weights.sum() or 1)
    return visits


def _unbalanced_in_td(fit: Fit, solved: Solved) -> float:
    """What TD misses is a product of two fits' errors, so it falls like 1/√n in a large log."""
    rows = solved.passes.share * fit.log.totals.transitions
    return _UNBALANCED * math.sqrt(min(fit.settings.tuning.sample_rows / rows, 1))


def _bound_of(score: Score) -> str:
    """Return the name of the bound among a score's sources of bias."""
    return f"{score.estimator}'s weights"


def _sure_trend(td: Score) -> float:
    """Return TD's trend, as far as it is beyond TD's own bound."""
    bound = float(np.linalg.norm(td.bias.get(_bound_of(td), 0.0)))
    return math.copysign(beyond_chance(td.lean, bound), td.lean)


def _toward_policy(fit: Fit, solved: Solved, weights: Tensor) -> Tensor:
    """Return what a smooth fit misses where outcomes peak at the policy's continuous action.

    Errors then go with the logged action's distance from it. This change in the weights draws that
    line out to the distance that the policy's own draws have from each other.
    """
    sample = solved.sample
    policy = solved.decisions
    actions = fit.log.actions
    assert actions
    assert policy.draws is not None
    drawn = actions.standardised(policy.draws[policy.index])
    logged_distances = (actions.standardised(sample.actions) - drawn).norm(dim=1)

    sizes = weights.abs()
    marks = (torch.arange(PROBES) + 0.5) / PROBES
    probes = torch.searchsorted(sizes.cumsum(0) / sizes.sum(), marks)
    again = solved.target.again(sample, probes, policy)
    assert again.draws is not None
    own_distances = (actions.standardised(again.draws[again.index]) - drawn[probes]).norm(dim=1)

    missing = weights.sum() * own_distances.mean() - weights @ logged_distances
    return _least_change(sizes, logged_distances, missing)


def _trend(moves: Terms, noise: float) -> float:
    """Return their sum, as far as it is beyond chance and the value's own `noise`."""
    by_unit = moves.by_unit()
    trend = by_unit.sum()
    chance = t_half_width(by_unit, SUSPECT)
    return math.copysign(beyond_chance(trend, max(chance, noise)), trend)


def calibration(fit: Fit, solved: Solved, weights: Tensor) -> Tensor:
    """Return the least change in the weights that makes logged actions like the policy's.

    True weights give any b(s, a) the sum that it has under the policy's actions, and smoothed ones
    lean toward the logger (Deville and Särndal, 1992). Here b is π over the action's frequency.
    """
    chances = solved.decisions.mean
    b = chances / fit.process.logger.usual
    at_logged_action = b.gather(1, solved.sample.actions[:, None])[:, 0]
    under_policy = (chances * b).sum(dim=1)
    missing = weights @ (under_policy - at_logged_action)
    return _least_change(weights.abs(), at_logged_action, missing)


def _least_change(sizes: Tensor, feature: Tensor, missing: Tensor) -> Tensor:
    """Return the change in weights that adds what is `missing` to the feature's weighted sum.

    It is in proportion to the weights' `sizes`, and leaves their own sum as it is.
    """
    centred = feature - sizes @ feature / sizes.sum()
    spread = sizes @ centred.square()
    varies = spread > 1e-9 * sizes.sum()
    return sizes * centred * (missing / spread if varies else 0)


def _persistence(sample: Batch, sizes: Tensor, errors: Tensor) -> float:
    """Return how much more often than not consecutive errors have the same sign, beyond chance.

    What a whole episode's errors share is in its term already, and does not count.
    """
    signs = (errors - _median(errors, sizes)).sign() * sample.is_source
    episode = sample.episode.unique(return_inverse=True)[1]
    signs -= (torch.bincount(episode, signs) / torch.bincount(episode))[episode]
    agreement = sizes * signs * signs.roll(-1) * (sample.discounts > 0) / sizes.sum()
    chance = 2 * agreement.norm()
    return max(float(agreement.sum() - chance), 0.0)


def _median(values: Tensor, weights: Tensor) -> float:
    ordered, order = values.sort()
    return float(ordered[torch.searchsorted(weights[order].cumsum(0), weights.sum() / 2)])
