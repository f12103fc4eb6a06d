"""The candidates for a better policy, all from one half of a log.

Greedy steps can go beyond every logged policy, and follow the critic's errors there. Imitation
cannot leave the log. So both kinds are made, each as the network that would be deployed.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer.control.improving.actor import Actor
from tdformer.control.improving.policy import Greedy, Policy, target_of
from tdformer.evaluation.dynamics.networks import Problem, Trainer
from tdformer.evaluation.estimators.scoring import valued
from tdformer.evaluation.estimators.td import solve
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.infer.choice import conclude
from tdformer.evaluation.results.result import facts_of
from tdformer.logs.streaming.piece import ACTIONS
from tdformer.transitions import weighted
from tdformer.transitions.batch import Batch
from tdformer.values.critics.action_kernel import ActionKernel
from tdformer.values.critics.base import Critic

CLONE = "cloning the log"
_TRACE = 0.99  # of advantages: one step's error is mostly V's own
_SHARPNESS, _MOST_LOG_WEIGHT = 1.5, 4.0  # per standard deviation of advantages, and at most
_BEST_SHARE = 0.25  # of the steps, in the episodes that earned most
_PARTS = 10  # of which one decides when training stops


def candidates(fit: Fit, allowed: Any, columns: list[str]) -> dict[str, Policy]:
    """Return policies by the method that made them.

    A table's exact policy iteration needs no rival.
    """
    greedy = _policy_iteration(fit, allowed, columns)
    if fit.is_table(False):
        return {"policy iteration": greedy}
    batch = fit.passes.layout.batch(fit.drawn())
    rows, chosen = batch.sources, Greedy(greedy, fit.log, columns).decide(batch)
    wanted = chosen.mean.argmax(dim=1) if chosen.draws is None else chosen.draws[chosen.index]
    values, counts = fit.held_out_values(batch).nan_to_num(0), batch.sample_weights[rows]
    of_step = _standardised(batch.lambda_errors(values, _TRACE)[rows], counts)
    of_episode = _standardised(_episode_advantages(batch, values), counts)
    typical = torch.searchsorted(rows, weighted.in_proportion(batch, rows, len(rows)))
    is_best = of_episode >= of_episode[typical].quantile(1 - _BEST_SHARE)
    lessons = {
        "policy iteration": (wanted, counts),
        CLONE: (batch.actions, counts),
        "cloning its best episodes": (batch.actions, counts * is_best * _weights(of_step)),
        "advantage-weighted cloning": (batch.actions, counts * _weights(of_step + of_episode)),
    }
    return {
        method: replace(greedy, _critic=_imitating(fit, batch, *lesson), _support=torch.zeros(0))
        for method, lesson in lessons.items()
    }


def _episode_advantages(batch: Batch, values: Tensor) -> Tensor:
    """Each source gets its episode's total reward, less the part that the first state explains.

    The total is undiscounted, so it tells apart loggers that differ only beyond γ's reach.
    """
    rows = batch.sources
    _, firsts, episode = np.unique(batch.episode[rows], return_index=True, return_inverse=True)
    earned = torch.bincount(torch.from_numpy(episode), batch.rewards[rows])
    counts = batch.sample_weights[rows[firsts]]
    start = _standardised(values[rows[firsts]], counts)
    return (earned - start * weighted.mean(start * earned, counts))[episode]


def _standardised(numbers: Tensor, counts: Tensor) -> Tensor:
    centred = numbers - weighted.mean(numbers, counts)
    return (centred / weighted.variance(numbers, counts).sqrt()).nan_to_num(0, 0, 0)


def _weights(advantages: Tensor) -> Tensor:
    return (_SHARPNESS * advantages).clamp(max=_MOST_LOG_WEIGHT).exp()


def _policy_iteration(fit: Fit, allowed: Any, columns: list[str]) -> Policy:
    """Return the greedy policy of the best round of policy iteration.

    Fitted values can lead iteration astray, so the policy with the best lower bound is kept.
    """
    log, tuning, before, best, floor = fit.log, fit.settings.tuning, None, None, -math.inf
    (solved,) = solve(fit, fit.passes, [target_of(ACTIONS, fit)])
    critic: Critic = solved.critic
    support = solved.greedy_support()
    for _ in range(tuning.kernel_rounds if critic.kernel else tuning.table_rounds):
        policy = Policy(log.schema, critic, support, allowed, tuning)
        target = Greedy(policy, log, columns)
        chosen = target.remembered(log.pool).mean
        if before is not None and torch.equal(chosen, before):
            break
        (valuation,), before = valued(fit, [target]), chosen
        conclusion = conclude(valuation.scores, facts_of(fit))
        assert valuation.greedy_support
        new = next(valuation.critics[x] for x in conclusion.ranking if x in valuation.critics)
        if isinstance(new, ActionKernel) and isinstance(critic, ActionKernel):
            # Half steps average out the noise of each round's fit, which whole ones chase.
            new = replace(new, weights=(new.weights + critic.weights) / 2)
        critic = new
        support, interval = valuation.greedy_support(), conclusion.verdict.interval
        if best is None or (interval and interval[0] >= floor):
            best, floor = policy, interval[0] if interval else floor
    assert best is not None
    return best


def _imitating(fit: Fit, batch: Batch, taken: Tensor, weights: Tensor) -> Actor:
    """Train an actor on each source's action, in proportion to its weight."""
    log, settings, tuning, actions = fit.log, fit.settings, fit.settings.tuning, fit.log.actions
    assert actions
    rows, weights = batch.sources[weights > 0], weights[weights > 0].float()
    counts, logged = log.schema.category_counts, batch.actions[batch.sources]
    if log.has_ids(tuning) and log.totals.states.low[0] >= 0:
        counts[0] = counts[0] or int(log.totals.states.high[0]) + 1
    actor = Actor.blank(batch.states[batch.sources], counts, actions)
    inputs = actor.network.inputs(batch.states[rows].float()).to(settings.device)
    if actions.labels:
        width, mean, spread = len(actions.labels), torch.zeros(1), torch.ones(1)
        low, high, targets = -torch.inf * spread, torch.inf * spread, taken[rows]
    else:
        (spread, mean), width = torch.std_mean(logged, dim=0, correction=0), logged.shape[1]
        low, high = logged.aminmax(dim=0)
        targets = ((taken[rows] - mean) / spread).nan_to_num(0, 0, 0).float()
    is_wide = len(batch.sources) * inputs.shape[1] >= tuning.wide_from
    sizes = [tuning.network_width * (1 + is_wide)] * 2 + [width]
    loss = partial(_loss, *(x.to(settings.device) for x in (targets, weights / weights.mean())))
    part = torch.from_numpy(settings.rng(16).permutation(len(rows)) % _PARTS)
    problem = Problem("policy", inputs, part, sizes, loss, tuning.short_training)
    *hidden, last = (layer[0].cpu() for layer in Trainer(settings)(problem, 1).layers)
    last = torch.cat([last[:-1] * spread, last[-1:] * spread + mean])
    return actor.with_layers([*hidden, last], low, high)


def _loss(targets: Tensor, weights: Tensor, outputs: Tensor, rows: Tensor) -> Tensor:
    """Return the log of the mean loss, so that training goes on while that falls by a share."""
    if targets.is_floating_point():
        each = (outputs - targets[rows]).square().mean(dim=2)
    else:
        each = -outputs.log_softmax(dim=2).gather(2, targets[rows][..., None])[..., 0]
    return ((each * weights[rows]).mean(dim=1) + 1e-3).log()
