"""What TD and the model have in common: weights w on the sample's transitions, and errors δ there.

Either estimate is off by Σ w δ if the weights are the true visit ratios. The fitted ones are not,
and this file has what follows from that: a correction, a check, and a bound on the rest. Errors
have a column for each amount, and all share the weights.
"""

import math
from dataclasses import replace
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
from tdformer.transitions.batch import Batch
from tdformer.values.critics.base import Solved
from tdformer.values.lstd import Trace

_UNBALANCED = 0.05  # of the typical error under the weights, which a fit may miss
_PERSISTENT = 1.1  # times their persistence from step to step, as a further share
_PEAK = 2.5  # times the trend of TD's errors toward the policy's action

_LARGEST_LOG = 3.0  # of a ratio; beyond it, the fitted density's own error rules


def with_markov_checks(
    score: Score, fit: Fit, solved: Solved, weights: Tensor, errors: Tensor
) -> Score:
    """Add two checks of the Markov assumption.

    If the state is Markov and the fit is sound, earlier steps leave no trace in an error.

    Nor does anything that the logging policy knew beyond the state, which logged propensities show.
    """
    sample = solved.sample
    trace = Trace(TRACE, sample.discounts)
    earlier = trace(weights[:, None].clone(), slice(0, len(sample)))[:, 0] - weights
    # Weights change slowly along an episode, so a correction would pass for a delayed effect.
    earlier -= weights * (earlier @ weights / (weights @ weights)).nan_to_num(0)
    changes = {"delayed_effects": earlier}
    if fit.trusts_propensities:
        changes["propensities_disagree"] = weights * (
            _unconfounding(fit, solved, weights.abs()) - 1
        )
    if (gain := fit.ground.history_gain(sample)) > NOTABLE:
        gain = min(gain, fit.ground.history_gain(sample, errors[:, 0]))

    def checked(own: Score, amount: int) -> Score:
        moves = {code: (x * errors[:, amount]).nan_to_num(0, 0, 0) for code, x in changes.items()}
        checks = {code: own.terms.zero().plus(on_sample(solved, x)) for code, x in moves.items()}
        return replace(own, checks=checks, diagnostics=replace(own.diagnostics, history_gain=gain))

    return score.each(checked)


def _unconfounding(fit: Fit, solved: Solved, sizes: Tensor) -> Tensor:
    """Return the fitted propensities over the logged ones, which undo any confounding."""

    def ratios() -> Tensor:
        fitted = fit.process.logger.log_chances(sample, sample.sources)
        logs = fitted - torch.from_numpy(sample.columns[LOG_PROPENSITIES])[sample.sources]
        logs = (logs - logs.nanmedian()).nan_to_num(0).clamp(-_LARGEST_LOG, _LARGEST_LOG)
        return torch.ones_like(sizes).index_copy_(0, sample.sources, logs.exp())

    found = (sample := solved.sample).remembered("unconfounding", ratios)
    return found * sizes.sum() / (sizes @ found)


def smoothed(
    score: Score,
    fit: Fit,
    solved: Solved,
    weights: Tensor,
    errors: Tensor,
    share: float = 1,
    td: Score | None = None,
) -> Score:
    """Add the support and the bound to a score.

    That `share` of a correction from the sample counts.

    If the true weights differ from these in a way that goes with the errors, the estimate misses a
    part of Σ |w| times the typical error. That part is larger if errors persist along an episode,
    and grows with the policy's distance from the logger, as the weights' own error does.
    """
    sample = solved.sample
    tuning = fit.settings.tuning
    weights = weights.nan_to_num(0, 0, 0)
    errors = errors.nan_to_num(0, 0, 0)
    if not (sizes := weights.abs()).any():
        return score
    policy = solved.decisions
    logger = cast(FittedLogger, fit.process.logger)
    visits = (sizes * sample.discounts).roll(1)
    of_starts = sample.sample_weights[sample.starts.token]
    visits[sample.starts.token] += of_starts / (of_starts.sum() or 1)
    thin, distance = logger.support(sample, policy, solved.target, visits)
    change = (_calibration if logger.actions.labels else _toward_policy)(fit, solved, weights)
    # What TD misses is a product of two fits' errors, so it falls like 1/√n in a large log.
    rows = solved.passes.share * fit.log.totals.transitions
    unbalanced = _UNBALANCED * (1 if td else min(tuning.sample_rows / rows, 1) ** 0.5)

    def bounded(own: Score, amount: int) -> Score:
        misses = errors[:, amount]
        terms = own.terms
        lean = 0.0
        moves = on_sample(solved, change * misses)
        if logger.actions.labels:
            terms = terms.plus(moves, share)
        else:
            # The trend shows under half of what is missed, since the fit has taken the rest. Either
            # fit can hide it altogether, so the model leans by the larger, unless TD is too rough.
            lean = _trend(moves, terms.half_width(SUSPECT))
            terms = terms.at(terms.mean + share * lean)
            if td:
                theirs = td.by_amount[amount]
                rough = float(np.linalg.norm(theirs.bias.get("td's weights", 0.0)))
                seen = math.copysign(beyond_chance(theirs.lean, rough), theirs.lean)
                lean = _PEAK * max(seen, lean, key=abs) - share * lean
        # TD's errors are those of its own fit, which is at its worst where few have large ones. So
        # is the V in a further outcome's errors, whose kernel was chosen for the reward.
        is_fine = td and not amount
        usual = (
            _median(misses.abs(), sizes) if is_fine else float(sizes @ misses.abs() / sizes.sum())
        )
        persistent = _PERSISTENT * _persistence(sample, sizes, misses)
        missed = math.hypot(unbalanced * (1 if is_fine else 2), persistent) * (1 + distance)
        # The length of this is Σ |w|, and it cancels in a difference as far as two policies agree.
        bound = usual * missed * weights.sign() * (sizes * sizes.sum()).sqrt()
        bias = own.bias | {f"{own.estimator}'s weights": bound.numpy()}
        # Errors that persist show hidden state, and then the fit says little away from the logger.
        hidden = distance and _persistence(sample, sample.is_source * sample.sample_weights, misses)
        hidden = min(_PERSISTENT * hidden * max(distance, distance**2), 1)
        uncovered = max(own.diagnostics.uncovered or 0, thin, hidden)
        diagnostics = replace(own.diagnostics, uncovered=uncovered)
        return replace(own, terms=terms, diagnostics=diagnostics, bias=bias, lean=lean)

    return with_markov_checks(score.each(bounded), fit, solved, weights, errors)


def _toward_policy(fit: Fit, solved: Solved, weights: Tensor) -> Tensor:
    """Return what a smooth fit misses where outcomes peak at the policy's continuous action.

    Errors then go with the logged action's distance from it. This change in the weights draws that
    line out to the policy's own distances.
    """
    target = solved.target
    sizes = weights.abs()
    sample = solved.sample
    actions = fit.log.actions
    policy = solved.decisions
    assert actions
    assert policy.draws is not None
    count = PROBES
    probes = torch.searchsorted(sizes.cumsum(0) / sizes.sum(), (torch.arange(count) + 0.5) / count)
    again = target.again(sample, probes, policy)
    assert again.draws is not None
    drawn = actions.standardised(policy.draws[policy.index])
    logged = (actions.standardised(sample.actions) - drawn).norm(dim=1)
    own = (actions.standardised(again.draws[again.index]) - drawn[probes]).norm(dim=1)
    return _least_change(sizes, logged, weights.sum() * own.mean() - weights @ logged)


def _trend(moves: Terms, noise: float) -> float:
    """Return their sum, as far as it is beyond chance and the value's own `noise`."""
    by_unit = np.bincount(np.unique(moves.units, return_inverse=True)[1], moves.sums).astype(float)
    trend = by_unit.sum()
    chance = t_half_width(by_unit, SUSPECT)
    return math.copysign(beyond_chance(trend, max(chance, noise)), trend)


def _calibration(fit: Fit, solved: Solved, weights: Tensor) -> Tensor:
    """Return the least change in the weights that makes logged actions like the policy's.

    True weights give any b(s, a) the sum that it has under the policy's actions, and smoothed ones
    lean toward the logger (Deville and Särndal, 1992). Here b is π over the action's frequency.
    """
    chances = solved.decisions.mean
    ratios = chances / fit.process.logger.usual
    logged = ratios.gather(1, solved.sample.actions[:, None])[:, 0]
    return _least_change(weights.abs(), logged, weights @ ((chances * ratios).sum(dim=1) - logged))


def _least_change(sizes: Tensor, feature: Tensor, missing: Tensor) -> Tensor:
    """Return a change in proportion to `sizes`, with a sum of 0, that adds what is `missing`."""
    centred = feature - sizes @ feature / sizes.sum()
    spread = sizes @ centred.square()
    return sizes * centred * (missing / spread if spread > 1e-9 * sizes.sum() else 0)


def _persistence(sample: Batch, sizes: Tensor, errors: Tensor) -> float:
    """Return how much more often than not consecutive errors have the same sign, beyond chance.

    What a whole episode's errors share is in its term already, and does not count.
    """
    signs = (errors - _median(errors, sizes)).sign() * sample.is_source
    episode = sample.episode.unique(return_inverse=True)[1]
    signs -= (torch.bincount(episode, signs) / torch.bincount(episode))[episode]
    agreement = sizes * signs * signs.roll(-1) * (sample.discounts > 0) / sizes.sum()
    return max(float(agreement.sum() - 2 * agreement.norm()), 0.0)


def _median(values: Tensor, weights: Tensor) -> float:
    ordered, order = values.sort()
    return float(ordered[torch.searchsorted(weights[order].cumsum(0), weights.sum() / 2)])
