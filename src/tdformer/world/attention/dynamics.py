"""The mean move and reward of each action, and where episodes end.

Both are Σ_j ψ_j(a) φ(s)ᵀw_j, with ψ the action's basis. The features φ are a state's scores against
the keys, a constant, and the state itself.

A *point* is an observation in the task's units, in float64. A *state* is a standardised point, in
float32.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from tdformer.models.adaptive.heads import Heads
from tdformer.support.storage import Tensors, prefixed, under
from tdformer.world.attention.endings import Endings

_PLAIN_FIELDS = ("mean", "spread", "weights", "low", "high")


class Prediction(NamedTuple):
    """A prediction holds what any action would do in each of N states.

    Attributes:
        states: (N, d).
        features: φ, (N, features).
        effects: the move and then the reward, for each function of the basis. (N, basis, d + 1).
    """

    states: Tensor
    features: Tensor
    effects: Tensor

    def under(self, basis: Tensor) -> Tensor:
        """Return the move and the reward (N, d + 1) of one action (N, basis) in each state."""
        return (basis[:, None] @ self.effects)[:, 0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Dynamics:
    """Dynamics are all of a model that acting needs, and all of it that is stored.

    Attributes:
        mean, spread: of the points, (d,). A column that has never varied has an infinite spread.
        weights: (features, basis, d + 1), for the move and then the reward.
        low, high: the range in which imagined states stay, (d,).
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

    def as_points(self, states: Tensor) -> Tensor:
        return self.mean + states * self._finite_spread

    def within_range(self, states: Tensor) -> Tensor:
        return states.clamp(self.low, self.high)

    def predict(self, states: Tensor) -> Prediction:
        features = features_of(self.heads, states, torch.float32)
        effects = features @ self.weights.flatten(1)
        return Prediction(states, features, effects.view(len(states), *self.weights.shape[1:]))

    def tensors(self) -> Tensors:
        plain = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        of_heads = {"metric": self.heads.metric, "centres": self.heads.centres}
        return plain | of_heads | prefixed("endings.", vars(self.endings))

    @classmethod
    def restored(cls, tensors: Tensors) -> "Dynamics":
        return cls(
            heads=Heads.single(tensors["metric"], tensors["centres"]),
            endings=Endings(**under("endings.", tensors)),
            **{name: tensors[name] for name in _PLAIN_FIELDS},
        )

    @cached_property
    def _finite_spread(self) -> Tensor:
        """A column that has never varied keeps its one value."""
        return finite_or_zero(self.spread)


def features_of(heads: Heads, states: Tensor, precision: torch.dtype) -> Tensor:
    """Return φ, (N, keys + 1 + d)."""
    return torch.cat([heads.scores(states.double(), precision), states.to(precision)], dim=1)


def finite_or_zero(numbers: Tensor) -> Tensor:
    return numbers.nan_to_num(nan=0, posinf=0, neginf=0)
