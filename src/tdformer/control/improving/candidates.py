"""The candidates for a better policy, all from one half of a log.

Greedy steps can go beyond every logged policy, and follow the critic's errors there. Imitation
cannot leave the log. Gradients through the model can do what the log never did, and follow the
model's errors. So all three kinds are made, each as the network that would be deployed.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer.control.improving.imitation import imitate
from tdformer.control.improving.policy import Greedy, Policy, target_of
from tdformer.control.improving.through_model import can_train_through_model, trained_through_model
from tdformer.evaluation.estimators.scoring import valued
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.infer.choice import conclude
from tdformer.evaluation.results.result import facts_of
from tdformer.logs.streaming.piece import ACTIONS
from tdformer.transitions import weighted
from tdformer.transitions.actions import Decisions
from tdformer.transitions.batch import Batch
from tdformer.values.critics.action_kernel import ActionKernel
from tdformer.values.critics.base import Critic
from tdformer.values.solving import solve

CLONE = "cloning the log"
_ITERATION = "policy iteration"
_WEIGHTED = "advantage-weighted cloning"
_GRADIENTS = "gradients through the model"

_TABLE_ROUNDS = 20  # exact policy iteration ends long before
_KERNEL_ROUNDS = 4  # later rounds chase the fit's errors

_TRACE = 0.99  # of advantages: one step's error is mostly V's own
_SHARPNESS = 1.5  # of a step's log weight, for each standard deviation of its advantage
_MOST_LOG_WEIGHT = 4.0
_BEST_SHARE = 0.25  # of the steps, in the episodes that earned most


def candidates(fit: Fit, allowed: Any, columns: list[str]) -> dict[str, Policy]:
    """Return policies by the method that made them. A table's policy iteration needs no rival.

    Args:
        allowed: the mask, as a `Policy` holds it.
        columns: any of the log's that hold the mask.
    """
    greedy = _policy_iteration(fit, allowed, columns)
    if fit.ground.counts_pairs:
        return {_ITERATION: greedy}

    batch = fit.passes.layout.batch(fit.process.rows)
    greedy_actions = _as_actions(Greedy(greedy, fit.log, columns).decide(batch))
    actors = {_ITERATION: imitate(fit, batch, greedy_actions, batch.sample_weights[batch.sources])}
    for method, weights in _cloning_weights(fit, batch).items():
        actors[method] = imitate(fit, batch, batch.actions, weights)
    if can_train_through_model(fit):
        actors[_GRADIENTS] = trained_through_model(fit, first=actors[_WEIGHTED])
    return {
        method: replace(greedy, _critic=actor, _support=torch.zeros(0))
        for method, actor in actors.items()
    }


def _as_actions(decisions: Decisions) -> Tensor:
    """Return a deterministic policy's places among the labels (N,), or its numbers (N, k)."""
    if decisions.draws is None:
        return decisions.mean.argmax(dim=1)
    return decisions.draws[decisions.index]


def _cloning_weights(fit: Fit, batch: Batch) -> dict[str, Tensor]:
    """Return how much each of the batch's sources counts, for each method of cloning."""
    rows = batch.sources
    counts = batch.sample_weights[rows]
    values = fit.ground.held_out_values(batch).nan_to_num(0)
    step_advantages = _standardised(batch.lambda_errors(values, _TRACE)[rows], counts)
    episode_advantages = _standardised(_episode_advantages(batch, values), counts)

    resampled = torch.searchsorted(rows, weighted.in_proportion(batch, rows, len(rows)))
    is_best = episode_advantages >= episode_advantages[resampled].quantile(1 - _BEST_SHARE)
    return {
        CLONE: counts,
        "cloning its best episodes": counts * is_best * _favouring(step_advantages),
        _WEIGHTED: counts * _favouring(step_advantages + episode_advantages),
    }


def _episode_advantages(batch: Batch, values: Tensor) -> Tensor:
    """Each source gets its episode's total reward, less the part that the first state explains.

    The total is undiscounted, so it tells apart loggers that differ only beyond γ's reach.
    """
    rows = batch.sources
    _, firsts, episode = np.unique(batch.episode[rows], return_index=True, return_inverse=True)
    totals = torch.bincount(torch.from_numpy(episode), weights=batch.rewards[rows])
    counts = batch.sample_weights[rows[firsts]]
    first_values = _standardised(values[rows[firsts]], counts)
    slope = weighted.mean(first_values * totals, counts)
    return (totals - slope * first_values)[episode]


def _standardised(numbers: Tensor, counts: Tensor) -> Tensor:
    centred = numbers - weighted.mean(numbers, counts)
    spread = weighted.variance(numbers, counts).sqrt()
    return (centred / spread).nan_to_num(nan=0, posinf=0, neginf=0)


def _favouring(advantages: Tensor) -> Tensor:
    """Return weights that grow exponentially with standardised advantages, up to a limit."""
    return (_SHARPNESS * advantages).clamp(max=_MOST_LOG_WEIGHT).exp()


def _policy_iteration(fit: Fit, allowed: Any, columns: list[str]) -> Policy:
    """Return the greedy policy of the best round of policy iteration.

    Fitted values can lead iteration astray, so the policy with the best lower bound is kept.
    """
    best = None
    best_bound = -math.inf
    for policy, interval in _rounds(fit, allowed, columns):
        if interval and interval[0] >= best_bound:
            best = policy
            best_bound = interval[0]
        elif best is None:
            best = policy
    assert best is not None
    return best


def _rounds(
    fit: Fit, allowed: Any, columns: list[str]
) -> Iterator[tuple[Policy, tuple[float, float] | None]]:
    """Yield each round's greedy policy with its value's interval, until its actions settle."""
    (logged,) = solve(fit.ground, fit.passes, [target_of(ACTIONS, fit)])
    critic: Critic = logged.critic
    support = logged.greedy_support()
    earlier_choices = None
    for _ in range(_KERNEL_ROUNDS if critic.kernel else _TABLE_ROUNDS):
        policy = Policy(
            _schema=fit.log.schema,
            _critic=critic,
            _support=support,
            _allowed=allowed,
            _tuning=fit.settings.tuning,
        )
        target = Greedy(policy, fit.log, columns)
        choices = target.remembered(fit.log.pool).mean
        if earlier_choices is not None and torch.equal(choices, earlier_choices):
            return
        earlier_choices = choices

        (valuation,) = valued(fit, [target])
        conclusion = conclude(valuation.scores, facts_of(fit))
        yield policy, conclusion.verdict.interval

        best_estimator = next(name for name in conclusion.ranking if name in valuation.critics)
        critic = _stepped(critic, toward=valuation.critics[best_estimator].get())
        assert valuation.greedy_support is not None
        support = valuation.greedy_support.get()


def _stepped(critic: Critic, toward: Critic) -> Critic:
    """For kernels, half steps average out the noise of each round's fit, which whole ones chase."""
    if isinstance(critic, ActionKernel) and isinstance(toward, ActionKernel):
        return replace(toward, weights=(toward.weights + critic.weights) / 2)
    return toward
