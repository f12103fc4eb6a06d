"""The TD estimator: sum, solve, and weigh the errors. It is the same for all features."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from tdformer._devices import moved
from tdformer.evaluation.core.batch import Returns
from tdformer.evaluation.core.errors import EPISODES, RETURNS, THROUGH_FIT, Errors, Influence, weigh
from tdformer.evaluation.core.log import Passes
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.critics import KINDS
from tdformer.evaluation.critics.action_kernel import SolvedPairs, with_more_decay
from tdformer.evaluation.critics.base import Features, Solved
from tdformer.evaluation.critics.table import SolvedTable
from tdformer.evaluation.estimators.base import as_terms, unseen
from tdformer.evaluation.estimators.distributions import of_counts
from tdformer.evaluation.estimators.smoothing import smoothed, with_markov_checks
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.fit.propensities import CountedLogger
from tdformer.evaluation.scores import MARKOV, Diagnostics, Score, Terms


@dataclass(frozen=True)
class Mean:
    """A mean of returns under a solution. The last is from any given states.

    Attributes:
        plain: for each amount, what they earned, plus ⟨f, w⟩ for the functional f of their values.
        shrinkage: what the decay took off that, to first order.
    """

    plain: list[float]
    shrinkage: list[float]
    adjoint: Tensor
    functional: Tensor

    def terms(self, errors: Errors, column: int, amount: int) -> Terms:
        """Given states count as fixed, so their terms differ only by the errors of the fit."""
        found = errors.by_unit
        through_fit, returns, _ = found.sums[:, [THROUGH_FIT, RETURNS, EPISODES], column].T
        counts = found.sums[:, EPISODES, 0]
        terms = as_terms(found, returns + counts.sum() * through_fit, counts)
        return terms.at(self.plain[amount] + self.shrinkage[amount])


def solve(
    fit: Fit,
    passes: Passes,
    targets: Sequence[Target],
    earlier: Features | None = None,
    kinds: Sequence[type[Features]] = KINDS,
) -> list[Solved]:
    """The targets are the logging policy alone, or others, which then share the pass."""
    suited = (kind for kind in kinds if kind.suits(fit, targets[0].on_policy))
    return (type(earlier) if earlier else next(suited)).solve(fit, passes, targets, earlier)


def weighed(every: list[Solved]) -> Iterator[tuple[Solved, list[Mean], list[Errors]]]:
    """Each solution with its means, and with how far each episode moves them, by amount."""
    means, influences, first = list(map(_means, every)), [], every[0]
    for solved, own in zip(every, means, strict=True):
        solution, adjoints = solved.solution, torch.stack([x.adjoint for x in own], dim=1)
        # A table's rare pair is in no other fold, so there the errors are those of the whole fit.
        is_pooled = solution.design.is_table and not solved.target.on_policy
        whole = [solution.by_amount] * len(solution.can_hold_out)
        held_out = whole if is_pooled else solution.held_out_by_amount
        influences.append(Influence(solved.target, held_out, adjoints))
    work = partial(weigh, first.solution.design, influences, first.passes.layout)
    return zip(every, means, first.passes.run("Weighing the errors", work), strict=True)


def _means(solved: Solved) -> list[Mean]:
    log, solution, design = solved.fit.log, solved.solution, solved.solution.design
    functionals = list((solved.functionals / solved.passes.episodes).unbind(dim=1))
    amounts, none = range(log.amounts), [0.0] * log.amounts
    logged = [solved.fit.paying(k).totals.earned / log.totals.episodes for k in amounts]
    earned = [none, logged][: len(functionals)]
    if (given := log.given) is not None:
        policy, stages = moved(solved.target.at(given), design.device), solution.horizon
        returns = Returns.from_start(torch.arange(len(given)), stages)
        functionals.append(design.functional(given, policy, returns, stages) / len(given))
    return [
        Mean(plain, [solution.shrinkage(u, k) for k in amounts], u, f)
        for known, f in zip([*earned, none], functionals, strict=False)
        for u in [solution.adjoint(f)]
        for plain in [[known[k] + float((f * solution.by_amount[:, k]).sum()) for k in amounts]]
    ]


def of_another(solved: Solved, means: list[Mean], errors: list[Errors]) -> Score:
    """TD's score of another policy than the logging one."""
    fit, mean, sample = solved.fit, means[-1], solved.sample
    scale = solved.passes.share * fit.log.totals.transitions / max(len(sample.sources), 1)
    design, adjoint = solved.solution.design, mean.adjoint.sum(dim=1, keepdim=True)
    read = design.read_transitions(sample, adjoint, solved.decisions)[0]
    weights = read[:, 0] * sample.is_source
    typical, scores = float(weights @ weights / weights.abs().sum()), []
    for amount, own in enumerate(errors):
        terms, rare = (
            mean.terms(own, len(means) - 1, amount),
            unseen(typical, own.surprises, fit, amount),
        )
        diagnostics = Diagnostics(
            uncovered=0.0, state_values=solved.state_values[:, amount].numpy()
        )
        scores.append(Score("td", terms, diagnostics, unseen=rare, assumes=MARKOV))
    if isinstance(solved, SolvedTable):
        score = Score.of_amounts(scores, of_counts(solved)).each(partial(_of_table, solved, mean))
        return with_markov_checks(score, solved, scale * weights, solved.td_errors)
    assert isinstance(solved, SolvedPairs)
    unsupported, unfamiliar = fit.shares_unknown
    stiffer = with_more_decay(solved.solution, 10).by_amount - solved.solution.by_amount

    def with_decay(score: Score, amount: int) -> Score:
        """The decay's pull, to first order and by a larger step, is what TD leaves unbalanced."""
        pulls = 2 * mean.shrinkage[amount], float((mean.functional * stiffer[:, amount]).sum())
        diagnostics = replace(score.diagnostics, unsupported=unsupported, unfamiliar=unfamiliar)
        return replace(score, diagnostics=diagnostics, bias={"decay": np.array(pulls)})

    score = Score.of_amounts(scores).each(with_decay)
    return smoothed(score, solved, scale * weights, solved.td_errors)


def _of_table(solved: SolvedTable, mean: Mean, score: Score, amount: int) -> Score:
    """The adjoint has the expected discounted visits to each state, so all shares are exact."""
    fit, solution, table = solved.fit, solved.solution, solved.solution.design.table
    assert solution.policy is not None
    visits, weights = mean.adjoint.sum(dim=1).tensor_split([table.size])
    policy, q, counts = (
        torch.from_numpy(solution.policy),
        solution.q(amount),
        solution.by_state(solution.whole.counts),
    )
    # Where the logger is random, a cell is empty by luck, and its action is a typical one.
    prior = cast(CountedLogger, fit.logger).priors[0]
    by_luck = prior / (counts.sum(dim=1, keepdim=True) + prior) > fit.settings.tuning.notable
    empty = visits[:, None] * policy * (counts == 0)
    uncovered = float(visits[-1] + (empty * ~by_luck).sum())
    advantages = (counts * (q - (counts * q).sum(1, True) / counts.sum(1, True)).square()).nansum()
    spreads = (policy * (q - (policy * q).sum(dim=1, keepdim=True)).square()).sum(dim=1).sqrt()
    bias = {
        "empty cells": (empty * by_luck).sum()[None] * (advantages / counts.sum()).sqrt() / 2,
        # A rare pair may not have shown its spread, so each gets one more error of the usual size.
        "rare pairs": 2 * solved.usual_error(amount) * weights,
        solved.target.noise: 2 * visits * spreads / solved.target.draws**0.5,
    }
    unfamiliar = 0.0
    if fit.log.given is not None:
        unfamiliar = float(table.unseen(fit.log.given, fit.settings.tuning).double().mean())
    diagnostics = replace(score.diagnostics, uncovered=min(uncovered, 1.0), unfamiliar=unfamiliar)
    # Only a loop that never ends, at γ = 1, earns that much.
    largest = fit.paying(amount).totals.largest_reward
    is_endless = abs(mean.plain[amount]) > fit.settings.tuning.endless_value * largest
    terms = score.terms.at(math.nan) if is_endless else score.terms
    found = {name: x.numpy() for name, x in bias.items()}
    return replace(score, terms=terms, diagnostics=diagnostics, bias=found)
