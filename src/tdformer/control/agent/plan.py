"""A plan is a value function with the dynamics in which it looks one step ahead."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tdformer.control.agent.actions import Actions
from tdformer.control.agent.guard import Unsafe
from tdformer.control.agent.window import Window
from tdformer.models.adaptive.heads import Heads
from tdformer.support.storage import Tensors, prefixed, under
from tdformer.world.attention.dynamics import Dynamics, Prediction, finite_or_zero

_STEPS_AHEAD = 8  # in which an action is searched for unsafe consequences


@dataclass(frozen=True, eq=False, kw_only=True)
class Values:
    """V(s) = (level + φ(s)ᵀW) · mixture, for states as some dynamics standardise them.

    Rewards and novelty each have a value of their own. So when the `mixture` changes, nothing of an
    earlier optimism lingers.

    Attributes:
        weights: W, (features, 2).
        level, mixture: (2,).
    """

    heads: Heads
    weights: Tensor
    level: Tensor
    mixture: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        """Map states (N, d) to their values, (N,)."""
        return self.scores(states) @ (self.weights @ self.mixture) + self.level @ self.mixture

    def scores(self, states: Tensor) -> Tensor:
        """Return φ, (N, features)."""
        return self.heads.scores(states.double(), torch.float32)

    def rescaled(self, old: Dynamics, new: Dynamics) -> "Values":
        """Return the same function, of states as the new dynamics standardise them."""
        ratio = finite_or_zero(new.spread / old.spread)
        centres = new.standardised(old.as_points(self.heads.centres)).double()
        return replace(self, heads=Heads.single(ratio[:, None] * self.heads.metric, centres))


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """Q(s, a) = r + γ V(s') + c(s, a), where r and s' are the mean outcome under the dynamics.

    Attributes:
        correction: the weights of c, which is what real steps earned beyond that r + γ V(s').
            They are (features, basis), over the features of the dynamics.
        window: makes the points that the dynamics read.
        penalty: what r loses where s' is `unsafe`.
    """

    dynamics: Dynamics
    values: Values
    correction: Tensor
    gamma: float
    window: Window
    unsafe: Unsafe | None
    penalty: Tensor

    def act(self, points: Tensor, actions: Actions) -> Tensor:
        """Return the best action (N, k) at each point (N, d), which is in the task's units."""
        prediction = self.dynamics.predict(self.dynamics.standardised(points))
        return actions.best(self.q(prediction, actions.probes))

    def q(self, prediction: Prediction, basis: Tensor) -> Tensor:
        """Return Q (N, A) in the predicted states, for A actions with that basis (A, basis)."""
        outcomes = basis @ prediction.effects  # (N, A, d + 1)
        unbounded = (prediction.states[:, None] + outcomes[..., :-1]).flatten(0, 1)
        next_states = self.dynamics.within_range(unbounded)
        later = value_on_arrival(self.dynamics, self.values, self.gamma, next_states)
        if self.unsafe:
            later -= self.penalties(self.dynamics.as_points(unbounded))
        rewards = outcomes[..., -1]
        return rewards + later.view(rewards.shape) + prediction.features @ self.correction @ basis.T

    def penalties(self, points: Tensor) -> Tensor:
        """Return what arriving at each point costs, (N,)."""
        if not self.unsafe:
            return torch.zeros(len(points))
        return self.penalty * self.unsafe(self.window.observations(points))

    def is_risky(self, points: Tensor, first: Tensor, actions: Actions) -> Tensor:
        """Flag the `first` actions after which this plan is expected to reach an unsafe state."""
        states, taken = self.dynamics.standardised(points), first
        is_risky = torch.zeros(len(points), dtype=torch.bool)
        for step in range(_STEPS_AHEAD if self.unsafe else 0):
            prediction = self.dynamics.predict(states)
            if step:
                taken = actions.best(self.q(prediction, actions.probes))
            states = states + prediction.under(actions.basis(taken))[:, :-1]
            is_risky |= self.penalties(self.dynamics.as_points(states)) > 0
        return is_risky

    def tensors(self) -> Tensors:
        tensors = {
            "metric": self.values.heads.metric,
            "centres": self.values.heads.centres,
            "weights": self.values.weights,
            "level": self.values.level,
            "mixture": self.values.mixture,
            "correction": self.correction,
            "penalty": self.penalty,
        }
        return tensors | prefixed("model.", self.dynamics.tensors())

    @classmethod
    def restored(
        cls, tensors: Tensors, *, gamma: float, window: Window, unsafe: Unsafe | None
    ) -> "Plan":
        values = Values(
            heads=Heads.single(tensors["metric"], tensors["centres"]),
            weights=tensors["weights"],
            level=tensors["level"],
            mixture=tensors["mixture"],
        )
        return cls(
            dynamics=Dynamics.restored(under("model.", tensors)),
            values=values,
            correction=tensors["correction"],
            gamma=gamma,
            window=window,
            unsafe=unsafe,
            penalty=tensors["penalty"],
        )

    def as_if_loaded(self) -> "Plan":
        """Return a copy with a loaded plan's layout in memory, on which rounding depends."""
        tensors = {name: tensor.contiguous().clone() for name, tensor in self.tensors().items()}
        return Plan.restored(tensors, gamma=self.gamma, window=self.window, unsafe=self.unsafe)


def value_on_arrival(dynamics: Dynamics, values: Values, gamma: float, states: Tensor) -> Tensor:
    """Return γ V(s) where the episode goes on, and the payoff where it ends, (N,)."""
    ending, payoffs = dynamics.endings(states)
    return torch.lerp(gamma * values(states), payoffs, ending)
