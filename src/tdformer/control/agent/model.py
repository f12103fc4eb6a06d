"""The agent's model of its task is attention over its own steps, with no gradient step.

States are standardised. A move and a reward are Σ_j ψ_j(a) φ(s)ᵀw_j, with ψ the action's basis and
φ a state's scores against the keys, a constant and the state itself.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tdformer.control.agent.attention import Ridge, heads_over, metric_along, slopes, some
from tdformer.control.agent.endings import Endings
from tdformer.control.agent.experience import Steps
from tdformer.control.agent.spaces import Actions
from tdformer.control.agent.tuning import TUNING
from tdformer.models.adaptive.heads import Heads
from tdformer.support.storage import Tensors, prefixed, under

_FREE = 10.0  # the prior size of the constant, beside that of the kernel and the linear part
_ROUNDING = 1e-14  # of a column's size in float64; one that varies by less is constant
_ARRAYS = ("mean", "spread", "weights", "low", "high")


@dataclass(frozen=True, eq=False)
class Model:
    """A model predicts the mean move and reward of each action, and where episodes end.

    Attributes:
        weights: (features, basis, d + 1), for the move and then the reward.
        low, high: the range in which imagined states stay.
    """

    mean: Tensor
    spread: Tensor
    heads: Heads
    weights: Tensor
    low: Tensor
    high: Tensor
    endings: Endings

    def standardised(self, points: Tensor) -> Tensor:
        return ((points - self.mean) / self.spread).float()

    def raw(self, states: Tensor) -> Tensor:
        """A column that has never varied has an infinite spread, and keeps its one value."""
        return self.mean + states * self.spread.nan_to_num(0, 0, 0)

    def within(self, states: Tensor) -> Tensor:
        return states.clamp(self.low, self.high)

    def tensors(self) -> Tensors:
        own = {name: getattr(self, name) for name in _ARRAYS}
        own |= {"metric": self.heads.metric, "centres": self.heads.centres}
        return own | prefixed("endings.", vars(self.endings))

    @classmethod
    def restored(cls, tensors: Tensors) -> "Model":
        return cls(
            heads=Heads.single(tensors["metric"], tensors["centres"]),
            endings=Endings(**under("endings.", tensors)),
            **{name: tensors[name] for name in _ARRAYS},
        )

    def features(self, states: Tensor) -> Tensor:
        return _features(self.heads, states, torch.float32)

    def effects(self, features: Tensor) -> Tensor:
        """The move and the reward for each function of the basis, (N, basis, d + 1)."""
        return (features @ self.weights.flatten(1)).view(len(features), *self.weights.shape[1:])


@dataclass(frozen=True, eq=False)
class Fitted:
    """A fit is a model with what only planning needs: the steps that it read, standardised.

    Attributes:
        regress: gives weights (features, basis) for any target on those steps.
        expected: the model's next state and reward for each of them.
    """

    model: Model
    steps: Steps
    regress: Callable[[Tensor], Tensor]
    expected: tuple[Tensor, Tensor]


def fitted(
    steps: Steps, actions: Actions, before: Model | None, rng: np.random.Generator
) -> Fitted:
    """The model `before` lends its slopes to the metric, and shows which steps are outliers."""
    is_known = ~steps.next_states.isnan().any(dim=1, keepdim=True)
    steps = steps._replace(next_states=steps.next_states.where(is_known, steps.states))
    seen = torch.cat([steps.states, steps.next_states])
    spread, mean = torch.std_mean(seen, dim=0, correction=0)
    spread = spread.where(spread > _ROUNDING * mean.abs(), torch.inf)
    states, after = (((x - mean) / spread).float() for x in (steps.states, steps.next_states))
    basis = actions.basis(steps.actions)
    metric = torch.eye(len(mean), dtype=torch.float64)
    weights = torch.ones(len(states), dtype=torch.float64)
    if before:
        metric = _metric(before, some(steps.states, 500, rng), spread)
        weights = _trust(before, steps, basis)
    weights *= is_known[:, 0] | (2 * is_known.sum() < len(is_known))
    heads = heads_over(states, metric, TUNING.model_keys, TUNING.model_width, rng)
    solve = _regression(heads, states, basis, weights)

    moves, moved = solve((after - states).double())
    # A last reward is often of another kind, so it is filled in from those of the other steps.
    ends = steps.terminated
    rewards = steps.rewards
    is_usual = ~ends | (2 * ends.sum() > len(ends))
    filled = rewards[is_usual].mean().expand(len(rewards))
    for _ in range(3):
        earnings, filled = (x[..., 0] for x in solve(rewards.where(is_usual, filled)[:, None]))
    payoffs = ((rewards - filled) * ~is_usual).float()

    low, high = _range(torch.cat([states, after]))
    expected = (states + moved.float()).clamp(low, high)
    endings = Endings.fit(after := after.where(is_known, expected), ends, payoffs, rng)
    both = torch.cat([moves, earnings[..., None]], dim=2).float()
    return Fitted(
        Model(mean, spread, heads, both, low, high, endings),
        steps._replace(states=states, next_states=after, rewards=rewards.float()),
        lambda targets: solve(targets.double()[:, None])[0][..., 0].float(),
        (expected, filled.float()),
    )


def _features(heads: Heads, states: Tensor, precision: torch.dtype) -> Tensor:
    return torch.cat([heads.scores(states.double(), precision), states.to(precision)], dim=1)


def _regression(
    heads: Heads, states: Tensor, basis: Tensor, weights: Tensor
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """The effects of actions read only the first keys, which are spread over all states too."""
    keys = heads.size - 1
    effects = basis.shape[1] - 1
    # The inverse of a Cholesky factor is triangular, so it whitens any first keys by themselves.
    factor = torch.linalg.cholesky(heads.penalty()[:keys, :keys])
    whitening = torch.block_diag(
        torch.linalg.inv(factor).T.triu(), torch.eye(1 + states.shape[1], dtype=torch.float64)
    )
    whitening[keys, keys] = _FREE
    features = _features(heads, states, torch.float64) @ whitening
    is_read = torch.ones(basis.shape[1], len(whitening), dtype=torch.bool)
    is_read[1:, TUNING.action_keys // max(effects, 1) : keys] = False
    parts = [features[:, own] * x[:, None] for own, x in zip(is_read, basis.T, strict=True)]
    ridge = Ridge(torch.cat(parts, dim=1), weights)

    def solve(targets: Tensor) -> tuple[Tensor, Tensor]:
        centre = weights @ targets / weights.sum()
        found, values = ridge.solve(targets - centre)
        whitened = found.new_zeros(*is_read.shape, targets.shape[1])
        whitened[is_read] = found
        own = (whitening @ whitened).transpose(0, 1)
        own[keys, 0] += centre
        return own, values + centre

    return solve


def _metric(before: Model, points: Tensor, spread: Tensor) -> Tensor:
    """A column counts as much as the outputs bend along it. The linear part takes the rest."""
    states = before.standardised(points)
    keys = before.heads.size
    own = slopes(before.heads, states, before.weights[:keys].flatten(1))
    bends = own.var(dim=1, correction=0).view(*before.weights.shape[1:], -1).sum(dim=0)
    bends *= (spread / before.spread).nan_to_num(0, 0, 0).square()
    sizes = before.effects(before.features(states)).double().var(dim=0, correction=0).sum(dim=0)
    shares = (bends / (bends.sum(dim=1) + sizes + 1e-20)[:, None]).sum(dim=0)
    shares = shares.where(before.spread.isfinite(), shares.mean())
    return metric_along(shares.diag())


def _trust(before: Model, steps: Steps, basis: Tensor) -> Tensor:
    """Impacts are too sudden for a smooth fit, and would spoil it elsewhere. They weigh less."""
    states = before.standardised(steps.states)
    after = before.standardised(steps.next_states)
    moves = (basis[:, None] @ before.effects(before.features(states)))[:, 0, :-1]
    errors = (
        ((after - states - moves) / (after - states).std(dim=0)).nan_to_num(0, 0, 0).norm(dim=1)
    )
    usual = TUNING.outlier * errors.quantile(0.75) + 1e-6
    weights: Tensor = (usual / errors).clamp(max=1).double()
    return weights


def _range(states: Tensor) -> tuple[Tensor, Tensor]:
    """An extreme at which states pile up is a wall. Beyond any other there may be more to find."""
    low, high = states.aminmax(dim=0)
    margins = []
    for edge in (low, high):
        gaps = (states - edge).abs()
        is_next = gaps == gaps.masked_fill(gaps == 0, torch.inf).amin(dim=0)
        is_open = (gaps == 0).sum(dim=0) <= 3 * is_next.sum(dim=0)
        margins.append(TUNING.margin * (high - low) * is_open)
    return low - margins[0], high + margins[1]
