"""The logging policy's value: its own returns, with TD as a control variate."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tdformer.evaluation.estimators.base import terms_of, unseen
from tdformer.evaluation.estimators.distributions import of_episodes
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.scores import Diagnostics, Score, Terms
from tdformer.evaluation.valuation import Statistics
from tdformer.logs.notes import Note
from tdformer.logs.streaming.plan import STRETCH
from tdformer.policies.targets import LoggingPolicy
from tdformer.settings.thresholds import (
    MATTERS,
    MOSTLY_DISTINCT,
    REJECT,
    SUSPECT,
    UNIQUE_ROWS,
    UNSUPPORTED,
)
from tdformer.settings.tuning import Tuning
from tdformer.support.messages import Caveat
from tdformer.transitions.totals import Totals, steps_worth
from tdformer.values import held_out
from tdformer.values.critics import KINDS
from tdformer.values.critics.base import Features, Solved
from tdformer.values.critics.table import SolvedTable
from tdformer.values.errors import THROUGH_FIT, Errors
from tdformer.values.held_out import Explanation, SampleChecks
from tdformer.values.solving import Mean, solve, weighed
from tdformer.values.support import shares_unknown


class Logged(NamedTuple):
    """`Logged` has the logging policy's score, what a result keeps, and `notes` on that."""

    score: Score
    statistics: Statistics
    explanation: Explanation | None
    notes: tuple[Note, ...]


def of_logging_policy(
    fit: Fit, earlier: Statistics | None = None, kinds: Sequence[type[Features]] = KINDS
) -> Logged:
    """Value the logging policy.

    With `earlier` statistics, use their features, and add to them if the fit asks for it.
    """
    log = fit.log
    settings = fit.settings
    added_to = fit.request.earlier and earlier
    features = earlier.features if earlier else None
    solutions = solve(fit.ground, fit.passes, [LoggingPolicy()], log.given, features, kinds)
    (solution,) = weighed(solutions, log.given)
    solved = solution.solved
    means = solution.means
    every = solution.errors
    checks, charted = _checked(fit, solved, means[-1], is_fresh=not earlier)
    is_table = isinstance(solved, SolvedTable)
    caveats = features.doubts(fit.ground) if features else []
    if added_to:
        every = [_after(x, added_to, log.totals, k) for k, x in enumerate(every)]
        own = checks
        checks = checks.after(added_to.checks, log)
        if is_table:  # its shares come from its sums, and hold for all its logs
            checks = replace(checks, unsupported=own.unsupported, unfamiliar=own.unfamiliar)
        if _seems_repeated(added_to.totals, log.survey.totals, settings.tuning):
            caveats += [REPEATED_EPISODES]

    kept_share = earlier.share if earlier and not is_table else None
    errors, *others = every
    score, share = _scored(fit, solved, means, errors, checks, 0, kept_share)
    # The checks on states are the reward's. An outcome has only its own gap to its returns.
    shared = replace(checks, variance=math.inf)
    outcomes = [_scored(fit, solved, means, x, shared, k)[0] for k, x in enumerate(others, 1)]
    distribution = partial(of_episodes, errors.episodes) if log.given is None else None
    score = Score.of_amounts([score, *outcomes], distribution)
    totals = log.totals

    notes = tuple(map(Note.worded, caveats))
    statistics = Statistics(
        solved.critic,
        share if kept_share is None else kept_share,
        STRETCH if is_table else fit.passes.layout.stretch,
        replace(totals, notes=totals.notes + notes),
        [x.by_unit.pooled() for x in every],
        checks,
        [x.surprises for x in every],
        log.given,
        None if log.sample.weighting is None else fit.passes.layout.weight_unit,
        cutting=log.cutting,
        runs=log.runs + (added_to.runs if added_to else 0),
    )
    explained = None
    if not added_to and charted.numel():
        explained = Explanation(charted, held_out.attended(log, solved.solution, errors.largest))
    if kernel := solved.critic.kernel:
        log.sample.on(settings.device).forget(kernel.scores_key)
    return Logged(score, statistics, explained, notes)


def _scored(
    fit: Fit,
    solved: Solved,
    means: list[Mean],
    errors: Errors,
    checks: SampleChecks,
    amount: int,
    kept_share: float | None = None,
) -> tuple[Score, float]:
    """Return the score of one amount, and the share of the gap between TD and its returns in it."""
    log = fit.log
    settings = fit.settings
    td, returns = (terms_of(means[k], errors, k, amount) for k in range(2))
    gap = replace(returns, sums=returns.sums - td.sums)
    noise = fit.log_of(amount).noise
    share, disagrees = _share_of_gap(returns, gap, kept_share, noise, fit)
    steps = steps_worth(log.discount, settings.stages)
    totals = log.totals
    completed = totals.episodes * (1 - totals.tail_share)
    weight = totals.design_effect / max(totals.transitions / steps, completed, 1)
    diagnostics = Diagnostics(
        unsupported=checks.unsupported,
        unfamiliar=checks.unfamiliar,
        history_gain=checks.history_gain,
        held_out_r2=None if amount else checks.r2(log),
        state_values=solved.state_values[:, amount].numpy(),
    )
    score = Score("td", td, diagnostics, unseen=unseen(weight, errors.surprises, fit, amount))
    if log.given is None and fit.passes.layout.by_group:
        taken = replace(gap, sums=share * gap.sums)
        returns_gap = abs(gap.mean) / (checks.variance**0.5 + noise) if disagrees else 0.0
        is_exact = isinstance(solved, SolvedTable) and not disagrees
        return replace(
            score,
            terms=replace(returns, sums=returns.sums - taken.sums),
            diagnostics=replace(diagnostics, returns_gap=returns_gap),
            checks={"returns_disagree": taken},
            exact=means[0].plain[amount] if is_exact else None,
        ), share
    # Only TD reaches these starts, and the returns at the log's own check it.
    mean, column = (means[0], 0) if log.given is None else (means[2], 2)
    return replace(
        score,
        terms=terms_of(mean, errors, column, amount),
        bias={"shrinkage": np.array([mean.shrinkage[amount]])},
        checks={"returns_disagree": gap} if fit.passes.layout.by_group else {},
    ), share


def _checked(fit: Fit, solved: Solved, future: Mean, is_fresh: bool) -> tuple[SampleChecks, Tensor]:
    solution = solved.solution
    log = fit.log
    settings = fit.settings
    if is_fresh and solved.critic.kernel:  # its own kernel has seen the rewards of every fold
        context = log.sample.looking_ahead(settings.stages)
        values = fit.ground.held_out_values(log.sample)
        horizon = None
    else:
        context = log.sample
        values = solution.held_out_values(log.sample)
        horizon = settings.stages
    checks, charted = held_out.measured(context, values, horizon, settings)
    encode = solution.design.encode
    gain = 0.0
    if not settings.stages:
        gain = held_out.history_gain(log.sample, values, encode(log.sample.states), settings)
    if isinstance(solved, SolvedTable):  # the adjoint has the chance of a state that is never left
        table = solved.solution.design.table
        given = log.given
        unsupported = min(float(future.adjoint[table.size - 1].sum()), 1.0)
        unfamiliar = 0 if given is None else float(table.unseen(given).double().mean())
    else:
        unsupported, unfamiliar = shares_unknown(log, encode, True, settings)
    return replace(
        checks, history_gain=gain, unsupported=unsupported, unfamiliar=unfamiliar
    ), charted


def _after(errors: Errors, earlier: Statistics, totals: Totals, amount: int) -> Errors:
    """Add the errors of earlier logs to these.

    A transition's weight in an estimate falls in step with its share of all transitions.
    """
    sums = earlier.errors[amount].sums.clone()
    sums[:, THROUGH_FIT] *= earlier.totals.weights.transitions / totals.weights.transitions
    by_unit = errors.by_unit + replace(earlier.errors[amount], sums=sums)
    return replace(errors, by_unit=by_unit, surprises=errors.surprises + earlier.surprises[amount])


def _share_of_gap(
    returns: Terms, gap: Terms, kept: float | None, noise: float, fit: Fit
) -> tuple[float, bool]:
    """Return the share of the gap to TD to take off the returns, and whether they disagree.

    The returns need no Markov state, and TD has less variance. If TD is sound their gap has a mean
    of 0, and taking off the best share of it can only narrow the interval. With a `kept` share, the
    value depends on nothing but sums.
    """
    base = returns.errors()[1]
    apart = gap.errors()[1]
    # A gap can be beyond chance and still too small to matter beside the interval.
    allowed = max(gap.half_width(REJECT), MATTERS * returns.half_width(SUSPECT))
    disagrees = fit.passes.layout.by_group and abs(gap.mean) > allowed + noise
    squared_bias = max(0.0, gap.mean**2 - gap.half_width(SUSPECT) ** 2)
    risk = float(apart @ apart) + squared_bias + noise**2
    share = min(max(float(base @ apart) / risk, 0.0), 1.0) if risk else 0.0
    return (share if kept is None else kept) * (not disagrees), disagrees


REPEATED_EPISODES = Caveat(
    "repeated_episodes",
    "Some of the added episodes seem to have been there already. They count twice, which makes "
    "the interval too narrow. Update the earlier result or fit with new episodes only.",
)


def share_stretches(earlier: Totals, new: Totals, tuning: Tuning) -> bool:
    """Tell whether two logs have stretches in common that are too varied to recur by chance."""
    smaller, larger = sorted((earlier, new), key=lambda totals: totals.stretches)
    is_varied = len(larger.contents) >= MOSTLY_DISTINCT * larger.stretches
    return is_varied and smaller.contents.share_also_in(larger.contents) > UNSUPPORTED


def _seems_repeated(earlier: Totals, new: Totals, tuning: Tuning) -> bool:
    """Short episodes of discrete states recur by chance, and then only a whole log can tell."""
    is_same_log = (
        earlier.rows == new.rows > UNIQUE_ROWS
        and math.isclose(earlier.returns, new.returns)
        and earlier.contents.share_also_in(new.contents) == 1
    )
    return is_same_log or share_stretches(earlier, new, tuning)
