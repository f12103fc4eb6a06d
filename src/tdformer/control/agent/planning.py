"""Policy iteration in the agent's model, by TD layers over an imagined context.

Each round rolls the greedy policy out. With Φ those tokens' scores and e their λ-errors, a layer is

    w ← w + (ΦᵀΦ + P + K)⁻¹ (Φᵀe − K w − P (w − w₀)).

K is the decay. P holds the tokens of earlier rounds, and keeps values near the round's first, w₀.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdformer.control.agent.attention import gram, heads_over, metric_along, slopes, some
from tdformer.control.agent.imagining import World
from tdformer.control.agent.model import Fitted, Model
from tdformer.control.agent.spaces import Actions
from tdformer.control.agent.tuning import TUNING
from tdformer.models.adaptive.heads import Heads
from tdformer.support.storage import Tensors, prefixed, under
from tdformer.td.scan import accumulate


@dataclass(frozen=True, eq=False)
class Values:
    """Values read states as some model standardises them. V(s) = (level + φ(s)ᵀW) · mixture.

    The two columns of W are for rewards and for novelty. So when the `mixture` changes, nothing of
    an earlier optimism lingers.
    """

    heads: Heads
    weights: Tensor
    level: Tensor
    mixture: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return self.scores(states) @ (self.weights @ self.mixture) + self.level @ self.mixture

    def scores(self, states: Tensor) -> Tensor:
        return self.heads.scores(states.double(), torch.float32)

    def carried(self, old: Model, new: Model) -> "Values":
        """The same function, of states as the new model standardises them."""
        ratio = (new.spread / old.spread).nan_to_num(0, 0, 0)
        centres = new.standardised(old.raw(self.heads.centres)).double()
        return replace(self, heads=Heads.single(ratio[:, None] * self.heads.metric, centres))


@dataclass(frozen=True, eq=False)
class Plan:
    """A plan acts by looking one step ahead in its model.

    Attributes:
        correction: weights for what real steps earned beyond the model's r + γ V(s').
    """

    model: Model
    values: Values
    correction: Tensor
    gamma: float

    def act(self, points: Tensor, actions: Actions) -> Tensor:
        states = self.model.standardised(points)
        effects = self.model.effects(features := self.model.features(states))
        return actions.best(self.worth(states, features, effects, actions.probes))

    def worth(self, states: Tensor, features: Tensor, effects: Tensor, basis: Tensor) -> Tensor:
        """Q (N, A) of the actions that have that basis."""
        model = self.model
        found = basis @ effects
        after = model.within(states[:, None] + found[..., :-1]).flatten(0, 1)
        later = _on_arrival(model, self.values, self.gamma, after).view(len(states), -1)
        return found[..., -1] + later + features @ self.correction @ basis.T

    def tensors(self) -> Tensors:
        values = self.values
        own = {"metric": values.heads.metric, "centres": values.heads.centres}
        own |= {"weights": values.weights, "level": values.level, "mixture": values.mixture}
        own |= {"correction": self.correction}
        return own | prefixed("model.", self.model.tensors())

    @classmethod
    def restored(cls, tensors: Tensors, gamma: float) -> "Plan":
        heads = Heads.single(tensors["metric"], tensors["centres"])
        values = Values(heads, tensors["weights"], tensors["level"], tensors["mixture"])
        return cls(Model.restored(under("model.", tensors)), values, tensors["correction"], gamma)


class _Tokens(NamedTuple):
    """Tokens are in order of rollout and step. Each has the greedy action's outcome.

    The `rewards` have a second column, the novelty.
    """

    states: Tensor
    rewards: Tensor
    next_states: Tensor
    discounts: Tensor
    traces: Tensor


def planned(
    world: World, before: Plan | None, gamma: float, optimism: float, rng: np.random.Generator
) -> Plan:
    """A plan for the world's model, going on from that `before`. Negative optimism is caution."""
    model = world.model
    steps = world.fit.steps
    size = steps.rewards[~steps.terminated].square().mean().sqrt().nan_to_num(0)
    bonus = optimism * float(size or steps.rewards.square().mean().sqrt() or 1)
    metric = torch.eye(len(model.mean)).double()
    mixture = size.new_tensor([1, bonus])
    if before:
        values = replace(before.values.carried(before.model, model), mixture=mixture)
    else:
        heads = Heads.single(metric, steps.states[:1].double())
        values = Values(heads, size.new_zeros(2, 2), size.new_zeros(2), mixture)
    plan = Plan(model, values, _correction(world.fit, values, gamma), gamma)
    tokens, walkers = _roll_out(plan, world, world.starts(TUNING.walkers, rng), rng)

    if before:
        own = slopes(
            values.heads, some(tokens.states, 1000, rng), values.weights @ mixture[:, None]
        )[0]
        own /= own.norm(dim=1, keepdim=True).sqrt() + 1e-20  # a few cliffs would rule the metric
        metric = metric_along(own.T @ own)
    heads = heads_over(tokens.states, metric, TUNING.value_keys, TUNING.value_width, rng)
    penalty = TUNING.value_decay * len(tokens.states) * heads.penalty()
    earlier = values.scores(tokens.states) @ values.weights + values.level
    values = Values(heads, earlier.new_zeros(heads.size, 2), earlier.mean(dim=0), mixture)
    # A longer context changes less between fits, so more of the rounds' noise can be averaged out.
    memory = len(steps.states) / (len(steps.states) + TUNING.memory) if before else 0.0
    for done in range(TUNING.rounds + len(steps.states) // TUNING.steps_per_round):
        if done:
            tokens, walkers = _roll_out(plan, world, walkers, rng)
        products = gram(scores := values.scores(tokens.states))
        if not done:  # the new keys take over from the old ones
            past = products / (1 - memory)
            pull = scores.double().T @ (earlier - values.level).double()
            values = replace(
                values, weights=torch.linalg.solve(products + penalty / 10, pull).float()
            )
        values = _layers(values, tokens, scores, products, memory * past, penalty)
        past = memory * past + products
        plan = replace(plan, values=values)
    # Rounding depends on the layout in memory, so it takes the one that a loaded plan would have.
    return Plan.restored(
        {name: x.contiguous().clone() for name, x in plan.tensors().items()}, gamma
    )


def trial_return(plan: Plan, world: World, steps: int, rng: np.random.Generator) -> float:
    """A plan's mean return from real first states, in a world that may be newer than its own."""
    model = world.model
    real = world.fit.steps
    firsts = real.states[real.is_first | ~real.is_first.any()]
    states = firsts[rng.integers(len(firsts), size=TUNING.trials)]
    alive = states.new_ones(len(states))
    total = 0.0
    for _ in range(min(steps, TUNING.longest_trial)):
        basis = world.actions.basis(plan.act(model.raw(states), world.actions))
        drawn = world.step(states, model.effects(model.features(states)), basis, rng)
        total += float(alive @ drawn.rewards)
        states = drawn.next_states
        alive = alive * (1 - drawn.ending)
        if alive.max() < 1e-3:
            break
    return total / len(states)


def _layers(
    values: Values, tokens: _Tokens, scores: Tensor, products: Tensor, past: Tensor, penalty: Tensor
) -> Values:
    factor = torch.linalg.cholesky(products + past + penalty)
    weights = first = values.weights.double()
    following = values.scores(tokens.next_states)
    for _ in range(TUNING.layers):
        now, later = (x @ weights.float() + values.level for x in (scores, following))
        errors = tokens.rewards + tokens.discounts[:, None] * later - now
        errors = accumulate(errors.flip(0), tokens.traces.flip(0)).flip(0)
        pull = (scores.T @ errors).double() - penalty @ weights - past @ (weights - first)
        weights = weights + torch.cholesky_solve(pull, factor)
    return replace(values, weights=weights.float())


def _on_arrival(model: Model, values: Values, gamma: float, states: Tensor) -> Tensor:
    ending, payoffs = model.endings(states)
    return torch.lerp(gamma * values(states), payoffs, ending)


def _correction(fit: Fitted, values: Values, gamma: float) -> Tensor:
    """It guides the choice of an action only. Fed back into V, its errors would add up."""
    steps = fit.steps
    expected, rewards = fit.expected
    real = steps.rewards + gamma * ~steps.terminated * values(steps.next_states)
    return fit.regress(real - rewards - _on_arrival(fit.model, values, gamma, expected))


def _roll_out(
    plan: Plan, world: World, walkers: Tensor, rng: np.random.Generator
) -> tuple[_Tokens, Tensor]:
    """Half of the `walkers` start afresh, and the rest go on. It also gives where they got to."""

    def by_chance(chance: float | Tensor) -> Tensor:
        return (torch.from_numpy(rng.random(len(walkers))) < chance)[:, None]

    actions = world.actions
    model = plan.model
    tokens = []
    fresh = world.starts((TUNING.window + 1) * len(walkers), rng).view(-1, *walkers.shape)
    states = walkers.where(by_chance(0.5), fresh[-1])
    for step in range(TUNING.window):
        effects = model.effects(features := model.features(states))
        worth = plan.worth(states, features, effects, actions.probes)
        greedy = actions.basis(chosen := actions.best(worth))
        rewards, after, ending = world.step(states, effects, greedy, rng)
        # A slip counts by its expected cost, which has less noise than its draw.
        rewards += TUNING.slip * (worth.mean(dim=1) - worth.amax(dim=1))
        rewards = torch.column_stack([rewards, world.novelty(states)])
        taken = actions.random(len(states), rng).where(by_chance(TUNING.slip), chosen)
        slips = ((actions.basis(taken) - greedy)[:, None] @ effects)[:, 0, :-1]
        goes_on = by_chance(1 - ending)
        traces = TUNING.trace * plan.gamma * goes_on[:, 0].float() * (step < TUNING.window - 1)
        tokens.append(_Tokens(states, rewards, after, plan.gamma * (1 - ending), traces))
        states = model.within(after + slips).where(goes_on, fresh[step])
    return _Tokens(*(torch.stack(x, 1).flatten(0, 1) for x in zip(*tokens, strict=True))), states
