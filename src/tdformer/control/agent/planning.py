"""Policy iteration in the agent's model, by TD layers over an imagined context.

Each round rolls the greedy policy out. With Φ those tokens' scores and e their λ-errors, a layer is

    w ← w + (ΦᵀΦ + P + K)⁻¹ (Φᵀe − K w − P (w − w₀)).

K is the ridge penalty. P is the fading ΦᵀΦ of earlier rounds, which keeps the values near those
that the round began with, w₀.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tdformer.control.agent.imagining import Tokens, World, imagine_tokens
from tdformer.control.agent.plan import Plan, Values, value_on_arrival
from tdformer.models.adaptive.heads import Heads
from tdformer.td.scan import accumulate
from tdformer.world.attention.fitting import Fitted, Sample
from tdformer.world.attention.kernels import head_over, metric_along, slopes, some_rows
from tdformer.world.attention.regression import gram

_KEYS = 400
_BANDWIDTH = 0.4
_METRIC_ROWS = 1000
_PENALTY = 2e-4  # for each token; less leaves V rough, and five times more blurs it
_COPYING_EASE = 10  # times less penalty for copying V onto new keys, since V has no noise
_RUNS = 160  # imagined side by side
_LEAST_ROUNDS = 5
_STEPS_PER_ROUND = 1500  # real ones, for each further round
_LAYERS = 3  # in a round
_UNSAFE_COST = 2.0  # of an unsafe step, in values of earning the usual reward for ever
_MEMORY = 2000  # with this many real steps, earlier rounds weigh as much as a new one


def improved_plan(
    world: World, earlier: Plan | None, *, gamma: float, optimism: float, rng: np.random.Generator
) -> Plan:
    """Return a plan for the world's dynamics, going on from an `earlier` one.

    Args:
        optimism: the bonus for a step in a novel state, in root-mean-square rewards. A negative
            one is caution.
    """
    plan = _opening_plan(world, earlier, gamma, optimism)
    tokens, positions = imagine_tokens(plan, world, world.visited.starts(_RUNS, rng), rng)
    if earlier:
        metric = _metric(plan.values, some_rows(tokens.states, _METRIC_ROWS, rng))
    else:
        metric = torch.eye(tokens.states.shape[1], dtype=torch.float64)
    heads = head_over(tokens.states, metric, keys=_KEYS, bandwidth=_BANDWIDTH, rng=rng)

    # A longer context changes less between fits, so more of the rounds' noise can be averaged out.
    steps = len(world.fitted.steps.states)
    layers = _Layers(heads, retention=steps / (steps + _MEMORY) if earlier else 0.0)
    for finished in range(_LEAST_ROUNDS + steps // _STEPS_PER_ROUND):
        if finished:
            tokens, positions = imagine_tokens(plan, world, positions, rng)
        novelty = world.visited.novelty(tokens.states)
        plan = replace(plan, values=layers.updated(plan.values, tokens, novelty))
    return plan.as_if_loaded()


def _opening_plan(world: World, earlier: Plan | None, gamma: float, optimism: float) -> Plan:
    """Return the plan that the first round follows: the earlier values, or else 0 everywhere."""
    fitted = world.fitted
    dynamics = fitted.dynamics
    reward_size = _reward_size(fitted.steps)
    mixture = torch.tensor([1, optimism * reward_size], dtype=torch.float32)
    if earlier:
        values = replace(earlier.values.rescaled(earlier.dynamics, dynamics), mixture=mixture)
    else:
        any_key = fitted.steps.states[:1].double()
        heads = Heads.single(torch.eye(any_key.shape[1], dtype=torch.float64), any_key)
        weights = mixture.new_zeros(heads.size, 2)
        values = Values(heads=heads, weights=weights, level=mixture.new_zeros(2), mixture=mixture)
    return Plan(
        dynamics=dynamics,
        values=values,
        correction=_correction(fitted, values, gamma),
        gamma=gamma,
        window=world.window,
        unsafe=world.unsafe,
        penalty=torch.tensor(_UNSAFE_COST * reward_size / (1 - gamma)),
    )


def _reward_size(steps: Sample) -> float:
    """Return the root-mean-square reward. Last rewards count only if no others are paid."""
    for rewards in (steps.rewards[~steps.terminated], steps.rewards):
        size = float(rewards.square().mean().sqrt())
        if size > 0:
            return size
    return 1.0


def _correction(fitted: Fitted, values: Values, gamma: float) -> Tensor:
    """Regress what real steps earned beyond the expected r + γ V(s').

    It guides the choice of an action only. Fed back into V, its errors would add up.
    """
    steps = fitted.steps
    earned = steps.rewards + gamma * ~steps.terminated * values(steps.next_states)
    expected_later = value_on_arrival(fitted.dynamics, values, gamma, fitted.expected_states)
    weights, _ = fitted.regression.solve_one(earned - fitted.expected_rewards - expected_later)
    return weights.float()


def _metric(values: Values, states: Tensor) -> Tensor:
    """Return a metric (d, d) that stretches the directions in which V changes."""
    gradients = slopes(values.heads, states, values.weights @ values.mixture[:, None])[0]
    gradients /= gradients.norm(dim=1, keepdim=True).sqrt() + 1e-20  # a few cliffs would rule it
    return metric_along(gradients.T @ gradients)


class _Layers:
    """The TD layers of all rounds of one plan. A round keeps the share `retention` of P."""

    def __init__(self, heads: Heads, retention: float) -> None:
        self._heads = heads
        self._retention = retention
        self._unit_penalty = heads.penalty()
        self._past_gram: Tensor | None = None

    def updated(self, values: Values, tokens: Tokens, novelty: Tensor) -> Values:
        """Return the values after one round. The first round moves them to this plan's keys."""
        scores = self._heads.scores(tokens.states.double(), torch.float32)
        new_gram = gram(scores)
        penalty = _PENALTY * len(scores) * self._unit_penalty
        if self._past_gram is None:
            values = self._copied(values, tokens.states, scores, new_gram + penalty / _COPYING_EASE)
            self._past_gram = new_gram / (1 - self._retention)  # as after many such rounds
        anchor = self._retention * self._past_gram
        self._past_gram = anchor + new_gram

        factor = torch.linalg.cholesky(new_gram + anchor + penalty)
        next_scores = values.scores(tokens.next_states)
        rewards = torch.column_stack([tokens.rewards, novelty])
        weights = opening = values.weights.double()
        for _ in range(_LAYERS):
            now = scores @ weights.float() + values.level
            later = next_scores @ weights.float() + values.level
            errors = _lambda_errors(rewards + tokens.discounts[:, None] * later - now, tokens)
            pull = (scores.T @ errors).double() - penalty @ weights - anchor @ (weights - opening)
            weights = weights + torch.cholesky_solve(pull, factor)
        return replace(values, weights=weights.float())

    def _copied(self, old: Values, states: Tensor, scores: Tensor, system: Tensor) -> Values:
        """Regress the old values of those states on their new scores. `system` is ΦᵀΦ + K."""
        targets = old.scores(states) @ old.weights + old.level
        level = targets.mean(dim=0)
        weights = torch.linalg.solve(system, scores.double().T @ (targets - level).double())
        return Values(heads=self._heads, weights=weights.float(), level=level, mixture=old.mixture)


def _lambda_errors(errors: Tensor, tokens: Tokens) -> Tensor:
    """Return e_t = δ_t + trace_t e_{t+1}, for TD errors δ (N, 2)."""
    return accumulate(errors.flip(0), tokens.traces.flip(0)).flip(0)
