"""Values along the log, for a plant: one long run, or a model with lags or exogenous columns.

A plant's state is not Markov, so TD can neither value nor check anything there. Rollouts instead
start at logged rows and meet the log's own disturbances. Each start's return is a term of its
block, as the logged return from there is, so a gain over the logging policy is paired.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy.special import stdtrit

from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.imagining.along import AlongTheLog, Followed
from tdformer.evaluation.scores import MARKOV, Bias, Diagnostics, Distribution, Score, Terms
from tdformer.logs.columns import Floats, Integers
from tdformer.settings.thresholds import FOLDS, SUSPECT

_WRONG_FORM = 0.1  # of a start's usual gain, which all members may miss alike
_WRONG_FORMS = 0.3  # the same, where the amount is approximated too, from what the log shows of it
_LEAST_PRECISION = 1.0  # an action's effect must be known to within one step's noise
_GOOD_PRECISION = 0.1


def replayed_score(along: AlongTheLog, followed: Followed) -> Score:
    fit = along.fit
    dither = _dither_needed(along, followed)
    logged = along.logged_returns
    scores = []
    for amount, returns in enumerate(followed.returns.T):
        bias: Bias = {"members": _jackknife(followed.members[:, amount])}
        wrong = _WRONG_FORM if fit.process.model.knows_exactly(amount) else _WRONG_FORMS
        if fit.log.given is None:
            terms = _terms(fit, returns)
            gains = returns.reshape(-1, len(logged)).mean(axis=0) - logged[:, amount]
            size = math.copysign(np.square(gains).mean() ** 0.5, gains.mean())
            bias["form"] = np.array([wrong * size])
        else:
            terms = _terms(fit, np.full(len(fit.process.logged_starts), returns.mean()))
            bias["rollouts"] = 2 * (returns - returns.mean()) / len(returns)
            bias["form"] = np.array([wrong * returns.mean()])
        diagnostics = Diagnostics(
            uncovered=1.0 if dither else followed.outside,
            unfamiliar=0.0 if fit.log.given is None else fit.shares_unknown[1],
            dither_needed=dither,
            reads_past=True,
            extrapolates=amount == 0 and any(fit.process.model.terms[:1]),
            state_values=returns,
        )
        toward_worse = 1 if fit.log.is_cost else -1
        lean = 0.0 if amount else toward_worse * followed.unseen_penalty
        scores.append(Score("model", terms, diagnostics, bias, lean=lean, assumes=MARKOV))
    return Score.of_amounts(
        scores, partial(_distribution, *_labels(fit, len(returns)), followed.returns[:, 0])
    )


def with_logged_returns(score: Score, fit: Fit) -> Score:
    """Give the logging policy's score the returns along a long run, which need no Markov state."""
    every = AlongTheLog(fit).logged_returns

    def with_returns(own: Score, amount: int) -> Score:
        returns = every[:, amount]
        diagnostics = Diagnostics(held_out_r2=own.diagnostics.held_out_r2, state_values=returns)
        return Score(own.estimator, _terms(fit, returns), diagnostics, unseen=own.unseen)

    distribution = partial(_distribution, *_labels(fit, len(every)), every[:, 0], is_imagined=False)
    return replace(score.each(with_returns), distribution=distribution)


def _terms(fit: Fit, returns: Floats) -> Terms:
    """Return a term for each logged start, from the returns of one or more runs from each."""
    starts = fit.process.logged_starts
    by_start = returns.reshape(-1, len(starts)).mean(axis=0)
    return Terms(starts.units, starts.episodes, starts.weights, starts.weights * by_start)


def _jackknife(gaps: Floats) -> Floats:
    """Return each member's part in the t-interval of a fit from which each left out one fold.

    Where a large log has only two members, they stand for all its folds.
    """
    members = len(gaps)
    quantile = float(stdtrit(FOLDS - 1, (1 + SUSPECT) / 2))
    return gaps * quantile * math.sqrt((members - 1) / members)


def _dither_needed(along: AlongTheLog, followed: Followed) -> tuple[float, ...]:
    """Return the dither that a new log needs in each action column, if this has too little."""
    starts, excitation = along.starts, along.fit.process.excitation
    if excitation is None or starts.steps is None:
        return ()
    departures = torch.from_numpy(followed.first_actions) - starts.steps.actions[starts.rows]
    if (excitation.dither_needed(departures, _LEAST_PRECISION) <= excitation.dither).all():
        return ()
    return tuple(excitation.dither_needed(departures, _GOOD_PRECISION).tolist())


def _labels(fit: Fit, runs: int) -> tuple[Floats, Integers, Integers]:
    """Return the weight, episode and unit of each run. Runs from given states are on their own."""
    if fit.log.given is not None:
        return np.ones(runs), np.full(runs, -1), np.arange(runs)
    starts = fit.process.logged_starts
    return (
        np.resize(starts.weights, runs),
        np.resize(starts.episodes, runs),
        np.resize(starts.units, runs),
    )


def _distribution(
    weights: Floats, episodes: Integers, units: Integers, returns: Floats, is_imagined: bool = True
) -> Distribution:
    return Distribution(returns, weights, episodes, units, np.zeros(len(returns)), is_imagined)
