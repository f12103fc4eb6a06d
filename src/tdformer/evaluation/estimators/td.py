"""The TD estimator of another policy than the logging one."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.estimators.base import terms_of, unseen
from tdformer.evaluation.estimators.distributions import of_counts
from tdformer.evaluation.estimators.inquiry import Estimator, Inquiry, Scored
from tdformer.evaluation.estimators.smoothing import smoothed, with_markov_checks
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.fit.propensities import CountedLogger
from tdformer.evaluation.scores import MARKOV, Bias, Diagnostics, Score
from tdformer.policies.targets import Target
from tdformer.values.critics.action_kernel import SolvedPairs, with_more_decay
from tdformer.values.critics.base import Solved
from tdformer.values.critics.table import SolvedTable
from tdformer.values.solving import Mean, Weighed

_ENDLESS_VALUE = 1e7  # times the largest reward: only a loop at γ = 1 earns that much
_STIFFER = 10  # times the decay, for the larger of two steps that show its pull
_RANDOM_LOGGER = 0.05  # the prior's share in a state's chances, above which luck empties a cell


class TemporalDifference(Estimator):
    names = ("td",)
    always_runs = True

    def obstacle(self, fit: Fit, target: Target) -> str | None:
        return (
            "cannot run, since TD cannot carry the policy's memory" if target.has_memory else None
        )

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
    mean = solution.means[-1]
    per_transition = _transition_weights(solved, mean)
    scores = _scores_by_amount(fit, solution, per_transition)
    weights = per_transition * solved.multiplicities

    if isinstance(solved, SolvedTable):
        score = Score.of_amounts(scores, distribution=of_counts(fit, solved))
        score = score.each(partial(_of_table, fit, solved, mean))
        return with_markov_checks(score, fit, solved, weights, solved.td_errors)
    assert isinstance(solved, SolvedPairs)
    score = _of_kernel(Score.of_amounts(scores), fit, solved, mean)
    return smoothed(score, fit, solved, weights, solved.td_errors)


def _transition_weights(solved: Solved, mean: Mean) -> Tensor:
    """Return how far a change in the reward of each of the sample's tokens moves the mean."""
    adjoint = mean.adjoint.sum(dim=1, keepdim=True)
    design = solved.solution.design
    return design.read_transitions(solved.sample, adjoint, solved.decisions)[0][:, 0]


def _scores_by_amount(fit: Fit, solution: Weighed, per_transition: Tensor) -> list[Score]:
    """Return each amount's score, as yet without any bias."""
    solved = solution.solved
    weights = per_transition * solved.sample.sample_weights * solved.sample.is_source
    typical_weight = float(weights @ weights / weights.abs().sum())
    last = len(solution.means) - 1
    scores = []
    for amount, errors in enumerate(solution.errors):
        state_values = solved.state_values[:, amount].numpy()
        score = Score(
            "td",
            terms=terms_of(solution.means[last], errors, column=last, amount=amount),
            diagnostics=Diagnostics(uncovered=0.0, state_values=state_values),
            unseen=unseen(typical_weight, errors.surprises, fit, amount),
            assumes=MARKOV,
        )
        scores.append(score)
    return scores


def _of_kernel(score: Score, fit: Fit, solved: SolvedPairs, mean: Mean) -> Score:
    """Bound what TD leaves unbalanced by its ridge decay's pull, in a small step and a large."""
    unsupported, unfamiliar = fit.shares_unknown
    stiffer = with_more_decay(solved.solution, _STIFFER).by_amount - solved.solution.by_amount

    def with_decay(own: Score, amount: int) -> Score:
        small_step = 2 * mean.shrinkage[amount]
        large_step = float((mean.functional * stiffer[:, amount]).sum())
        own = replace(own, bias={"decay": np.array([small_step, large_step])})
        return own.diagnosed(unsupported=unsupported, unfamiliar=unfamiliar)

    return score.each(with_decay)


def _of_table(fit: Fit, solved: SolvedTable, mean: Mean, score: Score, amount: int) -> Score:
    """Add a table's biases and its support, which are exact."""
    visits = _Visits.of(fit, solved, mean)
    score = replace(score, bias=_biases_of_table(solved, visits, amount))

    unfamiliar = 0.0
    if fit.log.given is not None:
        unfamiliar = float(solved.solution.design.table.unseen(fit.log.given).double().mean())
    score = score.diagnosed(uncovered=min(visits.uncovered, 1.0), unfamiliar=unfamiliar)

    largest_reward = fit.log_of(amount).totals.largest_reward
    is_endless = abs(mean.plain[amount]) > _ENDLESS_VALUE * largest_reward
    return replace(score, terms=score.terms.at(math.nan)) if is_endless else score


@dataclass(frozen=True, kw_only=True)
class _Visits:
    """These are a policy's expected discounted visits in a table, which the adjoint has.

    Attributes:
        states: to each state, (states,). The last stands for any that the log never leaves.
        pair_weights: the weight in the value of a typical transition of each logged pair.
        empty_by_luck: to all the cells that the logging policy happened to leave empty.
        uncovered: to all other empty cells, and to that last state.
    """

    states: Tensor
    pair_weights: Tensor
    empty_by_luck: Tensor
    uncovered: float

    @classmethod
    def of(cls, fit: Fit, solved: SolvedTable, mean: Mean) -> "_Visits":
        solution = solved.solution
        assert solution.policy is not None
        states, pairs = mean.adjoint.sum(dim=1).tensor_split([solution.design.table.size])
        counts = solution.by_state(solution.whole.counts)
        empty = states[:, None] * torch.from_numpy(solution.policy) * (counts == 0)

        # Where the logger is random, a cell is empty by luck, and its action is a typical one.
        prior = cast(CountedLogger, fit.process.logger).priors[0]
        is_random = prior / (counts.sum(dim=1, keepdim=True) + prior) > _RANDOM_LOGGER
        # A pair that was logged and has no count was set aside, for leading into a loop.
        was_logged = solution.by_state(np.ones(len(solution.design.pairs))) != 0
        by_luck = is_random & ~was_logged
        return cls(
            states=states,
            pair_weights=pairs * torch.from_numpy(solution.whole.typical_weights),
            empty_by_luck=(empty * by_luck).sum(),
            uncovered=float(states[-1] + (empty * ~by_luck).sum()),
        )


def _biases_of_table(solved: SolvedTable, visits: _Visits, amount: int) -> Bias:
    solution = solved.solution
    assert solution.policy is not None
    policy = torch.from_numpy(solution.policy)
    counts = solution.by_state(solution.whole.counts)
    q = solution.q(amount)  # these three are (states, actions)

    logged_mean = (counts * q).sum(dim=1, keepdim=True) / counts.sum(dim=1, keepdim=True)
    usual_advantage = ((counts * (q - logged_mean).square()).nansum() / counts.sum()).sqrt()
    policy_mean = (policy * q).sum(dim=1, keepdim=True)
    spread_of_a_draw = (policy * (q - policy_mean).square()).sum(dim=1).sqrt()
    biases = {
        "empty cells": visits.empty_by_luck[None] * usual_advantage / 2,
        # A rare pair may not have shown its spread, so each gets one more error of the usual size.
        "rare pairs": 2 * solved.usual_error(amount) * visits.pair_weights,
        solved.target.noise: 2 * visits.states * spread_of_a_draw / solved.target.draws**0.5,
    }
    return {source: sizes.numpy() for source, sizes in biases.items()}
