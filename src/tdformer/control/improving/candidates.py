"""The candidates for a better policy, all from one half of a log.

Greedy steps can go beyond every logged policy, and follow the critic's errors there. Imitation
cannot leave the log. So both kinds are made, each as the network that would be deployed.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer.control.improving.actor import Actor
from tdformer.control.improving.policy import Greedy, Policy, target_of
from tdformer.evaluation.estimators.scoring import valued
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.infer.choice import conclude
from tdformer.evaluation.results.result import facts_of
from tdformer.logs.streaming.piece import ACTIONS
from tdformer.networks.losses import CrossEntropy, LogSquaredError, Loss
from tdformer.networks.training import WIDTH, Problem, Trainer
from tdformer.transitions import weighted
from tdformer.transitions.batch import Batch
from tdformer.values.critics.action_kernel import ActionKernel
from tdformer.values.critics.base import Critic
from tdformer.values.solving import solve

_WIDE_FROM = 300_000  # predicted cells, which pay for twice that width
_TABLE_ROUNDS = 20  # exact policy iteration ends long before
_KERNEL_ROUNDS = 4  # later rounds chase the fit's errors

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
    if fit.ground.counts_pairs:
        return {"policy iteration": greedy}
    batch = fit.passes.layout.batch(fit.process.rows)
    rows = batch.sources
    chosen = Greedy(greedy, fit.log, columns).decide(batch)
    wanted = chosen.mean.argmax(dim=1) if chosen.draws is None else chosen.draws[chosen.index]
    values = fit.ground.held_out_values(batch).nan_to_num(0)
    counts = batch.sample_weights[rows]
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
    log = fit.log
    tuning = fit.settings.tuning
    before = None
    best = None
    floor = -math.inf
    (solved,) = solve(fit.ground, fit.passes, [target_of(ACTIONS, fit)])
    critic: Critic = solved.critic
    support = solved.greedy_support()
    for _ in range(_KERNEL_ROUNDS if critic.kernel else _TABLE_ROUNDS):
        policy = Policy(log.schema, critic, support, allowed, tuning)
        target = Greedy(policy, log, columns)
        chosen = target.remembered(log.pool).mean
        if before is not None and torch.equal(chosen, before):
            break
        (valuation,) = valued(fit, [target])
        before = chosen
        conclusion = conclude(valuation.scores, facts_of(fit))
        assert valuation.greedy_support is not None
        new = next(valuation.critics[x] for x in conclusion.ranking if x in valuation.critics)
        if isinstance(new, ActionKernel) and isinstance(critic, ActionKernel):
            # Half steps average out the noise of each round's fit, which whole ones chase.
            new = replace(new, weights=(new.weights + critic.weights) / 2)
        critic = new
        support = valuation.greedy_support
        interval = conclusion.verdict.interval
        if best is None or (interval and interval[0] >= floor):
            best = policy
            floor = interval[0] if interval else floor
    assert best is not None
    return best


def _imitating(fit: Fit, batch: Batch, taken: Tensor, weights: Tensor) -> Actor:
    """Train an actor on each source's action, in proportion to its weight."""
    log = fit.log
    settings = fit.settings
    tuning = fit.settings.tuning
    actions = fit.log.actions
    assert actions
    rows = batch.sources[weights > 0]
    weights = weights[weights > 0].float()
    counts = log.schema.category_counts
    logged = batch.actions[batch.sources]
    if log.has_ids and log.totals.states.low[0] >= 0:
        counts[0] = counts[0] or int(log.totals.states.high[0]) + 1
    actor = Actor.blank(batch.states[batch.sources], counts, actions)
    inputs = actor.network.inputs(batch.states[rows].float()).to(settings.device)
    device = settings.device
    loss: Loss
    if actions.labels:
        width = len(actions.labels)
        mean = torch.zeros(1)
        spread = torch.ones(1)
        low = -torch.inf * spread
        high = torch.inf * spread
        loss = CrossEntropy(taken[rows].to(device), torch.zeros(width, device=device), floor=1e-3)
    else:
        spread, mean = torch.std_mean(logged, dim=0, correction=0)
        width = logged.shape[1]
        low, high = logged.aminmax(dim=0)
        targets = ((taken[rows] - mean) / spread).nan_to_num(0, 0, 0).float()
        loss = LogSquaredError(targets.to(device), scale=2 / width, pools_outputs=True)
    is_wide = len(batch.sources) * inputs.shape[1] >= _WIDE_FROM
    problem = Problem(
        name="policy",
        inputs=inputs,
        fold=torch.from_numpy(settings.rng(16).permutation(len(rows)) % _PARTS),
        weights=weights.double(),
        sizes=[*[2 * WIDTH if is_wide else WIDTH] * 2, width],
        loss=loss,
        members=1,
        steps=tuning.short_training,
    )
    trainer = Trainer(seed=settings.seed, device=device, progress=settings.progress)
    *hidden, last = (layer[0].cpu() for layer in trainer.train(problem).layers)
    last = torch.cat([last[:-1] * spread, last[-1:] * spread + mean])
    return actor.with_layers([*hidden, last], low, high)
