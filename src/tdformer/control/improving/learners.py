"""The actor and the critic that are trained through a model, each with its own optimiser."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from tdformer.control.improving.actor import Actor
from tdformer.logs.columns.states import StateSchema
from tdformer.networks.ensemble import Ensemble

_RATE = 0.005
_BETAS = (0.7, 0.95)  # a short memory, since each learner's target moves with the other
_LONGEST_GRADIENT = 1.0
_CRITIC_WIDTH = 128
_CRITIC_STEPS = 2  # on each batch
_RESCALING = 0.1  # how far the critic's scale moves toward that of each batch


class Layers(nn.Module):
    """These are a ReLU network's layers, each given as (inputs + 1, outputs) with the bias last."""

    def __init__(self, layers: list[Tensor], *, normalises: bool) -> None:
        super().__init__()
        self.weights = nn.ParameterList(layer[:-1].clone() for layer in layers)
        self.biases = nn.ParameterList(layer[-1].clone() for layer in layers)
        self._normalises = normalises
        self._optimiser = torch.optim.Adam(self.parameters(), _RATE, _BETAS, fused=True)

    @classmethod
    def drawn(
        cls, inputs: int, width: int, rng: np.random.Generator, *, normalises: bool = False
    ) -> Self:
        """Return a new network with two hidden layers of that width, and one output."""
        drawn = Ensemble.drawn(1, [inputs, width, width, 1], rng)
        return cls([layer[0] for layer in drawn.layers], normalises=normalises)

    def forward(self, hidden: Tensor) -> Tensor:
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if depth:
                hidden = layer_norm(hidden, hidden.shape[1:]) if self._normalises else hidden
                hidden = hidden.relu()
            hidden = torch.addmm(bias, hidden, weight)
        return hidden

    def descend(self, loss: Tensor, pace: float) -> None:
        """Take a step at that share of the full rate, unless the gradient is not finite."""
        parameters = list(self.parameters())
        self._optimiser.param_groups[0]["lr"] = pace * _RATE
        self._optimiser.zero_grad()
        loss.backward(inputs=parameters)
        if nn.utils.clip_grad_norm_(parameters, _LONGEST_GRADIENT).isfinite():
            self._optimiser.step()

    def joined(self) -> list[Tensor]:
        return [torch.vstack(pair).detach() for pair in zip(self.weights, self.biases, strict=True)]


class ActorLearner:
    """It trains on from a `first` actor, with standardised outputs so that one rate suits all."""

    def __init__(self, first: Actor, logged_actions: Tensor) -> None:
        self._first = first
        spread, self._mean = torch.std_mean(logged_actions.float(), dim=0, correction=0)
        self._spread = spread.where(spread > 0, 1)
        *hidden, last = first.layers
        last = torch.vstack([last[:-1], last[-1] - self._mean]) / self._spread
        self.layers = Layers([*hidden, last], normalises=False)

    def act(self, states: Tensor, jitter: Tensor) -> Tensor:
        """Return the actions, with a standardised `jitter` added before they are clipped.

        A clipped action passes no gradient. If it did, the actor would chase gains that the clip
        does not let it have, and end with every action at a limit.
        """
        return self._clipped(self._wanted(states) + self._spread * jitter).double()

    def overshoot(self, states: Tensor) -> Tensor:
        """Return the mean square of what is clipped off in those states, standardised."""
        wanted = self._wanted(states)
        clipped_off = wanted - self._clipped(wanted)
        return (clipped_off / self._spread).square().sum(dim=1).mean()

    def actor(self) -> Actor:
        """Return the actor as it is now."""
        *hidden, last = self.layers.joined()
        last = torch.vstack([last[:-1] * self._spread, last[-1] * self._spread + self._mean])
        network = self._first.network
        return self._first.with_layers([*hidden, last], low=network.low, high=network.high)

    def _wanted(self, states: Tensor) -> Tensor:
        outputs: Tensor = self.layers(self._first.network.inputs(states.float()))
        return self._mean + self._spread * outputs

    def _clipped(self, actions: Tensor) -> Tensor:
        return actions.clamp(self._first.network.low, self._first.network.high)


class CriticLearner:
    """It reads what an `actor` reads, and any clocks, which a deployed policy is not given.

    Its level and its scale follow the returns apart from the network. A network that had to move
    the level would tilt the values as it did so, and the actor would climb that tilt.
    """

    def __init__(
        self, actor: Actor, schema: StateSchema, least_scale: float, rng: np.random.Generator
    ) -> None:
        self._actor = actor
        self._schema = schema
        self._level = 0.0
        self._scale = self._least_scale = least_scale
        inputs = len(actor.network.column) + len(schema.clocks)
        self._layers = Layers.drawn(inputs, _CRITIC_WIDTH, rng, normalises=True)

    def values(self, states: Tensor) -> Tensor:
        """Map states (T, N, d) to their values, (T, N)."""
        rows = states.flatten(0, 1).float()
        schema = self._schema
        clocks = rows[:, schema.width * schema.history :] / max(schema.clock_limit, 1)
        outputs: Tensor = self._layers(torch.cat([self._actor.network.inputs(rows), clocks], dim=1))
        return self._level + self._scale * outputs.view(states.shape[:2]).double()

    def learn(self, states: Tensor, returns: Tensor, weights: Tensor, pace: float) -> None:
        """Move the values of states (T, N, d) toward the returns, (T, N)."""
        shares = weights / weights.sum()
        self._scale += _RESCALING * (max(float(returns.std()), self._least_scale) - self._scale)
        with torch.no_grad():
            self._level += float((shares * (returns - self.values(states))).sum())
        for _ in range(_CRITIC_STEPS):
            errors = (self.values(states) - returns) / self._scale
            self._layers.descend((shares * errors.square()).sum(), pace)
