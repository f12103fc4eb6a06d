"""The TD estimator of another policy than the logging one."""

import math
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch

from tdformer.evaluation.estimators.base import terms_of, unseen
from tdformer.evaluation.estimators.distributions import of_counts
from tdformer.evaluation.estimators.inquiry import Estimator, Inquiry, Scored
from tdformer.evaluation.estimators.smoothing import smoothed, with_markov_checks
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.fit.propensities import CountedLogger
from tdformer.evaluation.scores import MARKOV, Diagnostics, Score
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import NOTABLE
from tdformer.values.critics.action_kernel import SolvedPairs, with_more_decay
from tdformer.values.critics.table import SolvedTable
from tdformer.values.solving import Mean, Weighed

_ENDLESS_VALUE = 1e7  # times the largest reward: only a loop at γ = 1 earns that much


class TemporalDifference(Estimator):
    names = ("td",)
    always_runs = True

    def obstacle(self, fit: Fit, target: Target) -> str | None:
        return "cannot carry the policy's memory" if target.has_memory else None

    def remark(self, fit: Fit, obstacle: str) -> str | None:
        return (
            "The policy has a memory, so TD stands aside, and the state has the observation before "
            "too."
        )

    def score(self, inquiry: Inquiry, target: Target) -> list[Scored]:
        solution = inquiry.solutions[target]
        return [Scored(_score(inquiry.fit, solution), solution.solved.critic)]


TD = TemporalDifference()


def _score(fit: Fit, solution: Weighed) -> Score:
    solved = solution.solved
    means = solution.means
    mean = means[-1]
    sample = solved.sample
    design = solved.solution.design
    adjoint = mean.adjoint.sum(dim=1, keepdim=True)
    read = design.read_transitions(sample, adjoint, solved.decisions)[0]
    weights = read[:, 0] * solved.multiplicities
    in_log = read[:, 0] * sample.sample_weights * sample.is_source
    typical = float(in_log @ in_log / in_log.abs().sum())
    scores = []
    for amount, own in enumerate(solution.errors):
        terms = terms_of(mean, own, len(means) - 1, amount)
        rare = unseen(typical, own.surprises, fit, amount)
        diagnostics = Diagnostics(
            uncovered=0.0, state_values=solved.state_values[:, amount].numpy()
        )
        scores.append(Score("td", terms, diagnostics, unseen=rare, assumes=MARKOV))
    if isinstance(solved, SolvedTable):
        score = Score.of_amounts(scores, of_counts(fit, solved)).each(
            partial(_of_table, fit, solved, mean)
        )
        return with_markov_checks(score, fit, solved, weights, solved.td_errors)
    assert isinstance(solved, SolvedPairs)
    unsupported, unfamiliar = fit.shares_unknown
    stiffer = with_more_decay(solved.solution, 10).by_amount - solved.solution.by_amount

    def with_decay(score: Score, amount: int) -> Score:
        """Bound what TD leaves unbalanced by the decay's pull, in a small step and a large."""
        pulls = 2 * mean.shrinkage[amount], float((mean.functional * stiffer[:, amount]).sum())
        diagnostics = replace(score.diagnostics, unsupported=unsupported, unfamiliar=unfamiliar)
        return replace(score, diagnostics=diagnostics, bias={"decay": np.array(pulls)})

    score = Score.of_amounts(scores).each(with_decay)
    return smoothed(score, fit, solved, weights, solved.td_errors)


def _of_table(fit: Fit, solved: SolvedTable, mean: Mean, score: Score, amount: int) -> Score:
    """The adjoint has the expected discounted visits to each state, so all shares are exact."""
    solution = solved.solution
    table = solved.solution.design.table
    assert solution.policy is not None
    visits, weights = mean.adjoint.sum(dim=1).tensor_split([table.size])
    weights = weights * torch.from_numpy(solution.whole.typical_weights)
    policy = torch.from_numpy(solution.policy)
    q = solution.q(amount)
    counts = solution.by_state(solution.whole.counts)
    # Where the logger is random, a cell is empty by luck, and its action is a typical one.
    prior = cast(CountedLogger, fit.process.logger).priors[0]
    by_luck = prior / (counts.sum(dim=1, keepdim=True) + prior) > NOTABLE
    # A pair that was logged and has no count was set aside, for leading into a loop.
    by_luck = by_luck & (solution.by_state(np.ones(len(solution.design.pairs))) == 0)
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
        unfamiliar = float(table.unseen(fit.log.given).double().mean())
    diagnostics = replace(score.diagnostics, uncovered=min(uncovered, 1.0), unfamiliar=unfamiliar)
    # Only a loop that never ends, at γ = 1, earns that much.
    largest = fit.log_of(amount).totals.largest_reward
    is_endless = abs(mean.plain[amount]) > _ENDLESS_VALUE * largest
    terms = score.terms.at(math.nan) if is_endless else score.terms
    found = {name: x.numpy() for name, x in bias.items()}
    return replace(score, terms=terms, diagnostics=diagnostics, bias=found)
