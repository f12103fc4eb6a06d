"""The softmax-attention transformer whose every layer is one step of Q-learning."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tdformer.models.base import TDTransformer
from tdformer.td.algorithms import StepSize
from tdformer.td.control import (
    BETA,
    SHARPNESS,
    Policy,
    check_settings,
    fixed_policy,
    one_hot_actions,
)
from tdformer.td.transitions import Transitions, as_queries

_SLOTS = 3  # reward, target, value


class QLearningTransformer(TDTransformer):
    """`td.q_learning` by attention. It gives the value of every action at a query, (..., q, A).

    A column of the prompt Z is [s; one-hot a; reward; target; value], with the last two at 0.
    Transitions come first, and only they are sources. Then each next state and each query has a
    column for every action. Column z scores source u by −½ (z − u)ᵀ A (z − u), which for columns
    of equal length is a dot product less a constant. With H the softmax of those scores, a layer is

        Z ← Z + V Z H,    then target_i ← γ_i Σ_b π_b value(s'_i, b).

    π = softmax(β value) is a second attention, from a transition to its next state's columns.
    As constructed, A = sharpness · diag(I, 0), and V adds α (reward + target − value) to the value.

    The sink is one more source, with the constant score log c. To column z it shows z itself, with
    the sink's value as its reward and no target. So a pair with n visits gives it the share
    c / (n + c), and a pair with none takes on its value.

    `TDTransformer` has the common arguments, and `td.q_learning` the others.

    Attributes:
        A, V: (1 or L, d + A + 3, d + A + 3). A's mask is the block of the states and that of the
            actions, and V's the three entries that the construction uses.
        beta: (1 or L,), for the greedy policy.
        sink_value, sink_score: (1 or L,), if there is a sink. The score is log c.
    """

    _kind = "q-learning"
    A: Tensor
    V: Tensor

    def __init__(
        self,
        state_dim: int,
        layers: int,
        *,
        actions: int,
        policy: Policy = "greedy",
        beta: float = BETA,
        sharpness: float = SHARPNESS,
        sink_value: float | None = None,
        sink_count: float = 1.0,
        step_size: StepSize = 1.0,
        shared: bool = True,
        masked: bool = True,
        dtype: torch.dtype = torch.float64,
    ) -> None:
        check_settings(actions, policy, beta, sharpness, sink_value, sink_count)
        super().__init__(state_dim, layers, shared=shared, masked=masked)
        self.actions = int(actions)
        self.policy = policy
        self._has_sink = sink_value is not None
        sizes = self._step_sizes(step_size, dtype)

        blocks = [sizes.new_ones(size, size) for size in (self.state_dim, self.actions)]
        compared = torch.block_diag(*blocks, sizes.new_zeros(_SLOTS, _SLOTS))
        match = sharpness * compared.diag().diag()
        self._add_weight("A", match.expand(len(sizes), -1, -1), compared)

        write = torch.zeros_like(match)
        write[-1, -_SLOTS:] = torch.tensor([1, 1, -1])
        self._add_weight("V", sizes[:, None, None] * write, write != 0)

        if policy == "greedy":
            self.beta = nn.Parameter(torch.full_like(sizes, beta))
        if sink_value is not None:
            self.sink_value = nn.Parameter(torch.full_like(sizes, sink_value))
            self.sink_score = nn.Parameter(torch.full_like(sizes, math.log(sink_count)))

    def attention(self, context: Transitions, queries: Any) -> Tensor:
        """The first layer's attention from each query and action, (..., q, A, n).

        What a row lacks of 1 goes to the sink.
        """
        context = self._accept(context)
        points = as_queries(queries, context)
        to_sources, _ = self._attend(self._prompt(context, points), context, layer=0)
        asked = to_sources[..., -points.shape[-2] * self.actions :, :]
        return torch.unflatten(asked, -2, (-1, self.actions))

    def _read_outs(self, context: Transitions, queries: Tensor) -> Iterator[Tensor]:
        n = context.rewards.shape[-1]
        prompt = self._prompt(context, queries)
        fixed_chances, has_target = fixed_policy(context, self.policy, self.actions)
        # Under the masks only the slots change, and a shared layer's attention never does.
        live = slice(-_SLOTS if self.masked else 0, None)
        tokens = prompt[..., live]

        def action_values(tokens: Tensor) -> Tensor:
            """Of the next states and then the queries, (..., n + q, A)."""
            return torch.unflatten(tokens[..., n:, -1], -1, (-1, self.actions))

        yield action_values(tokens)[..., n:, :]
        for layer, write in enumerate(self._by_layer("V")):
            if layer == 0 or not (self.masked and self.shared):
                scored = prompt if self.masked else tokens
                to_sources, to_sink = self._attend(scored, context, layer)
            read = to_sources @ (has_target[..., None] * tokens[..., :n, :])
            if self._has_sink:
                read = read + to_sink * self._sinks(tokens, layer)
            tokens = tokens + read @ write[live, live].T

            ahead = action_values(tokens)[..., :n, :]
            chances = fixed_chances
            if chances is None:
                chances = (self._by_layer("beta", dims=0)[layer] * ahead).softmax(dim=-1)
            targets = context.discounts * (chances * ahead).sum(dim=-1)
            targets = pad(targets, (0, tokens.shape[-2] - n))
            tokens = torch.cat([tokens[..., :-2], targets[..., None], tokens[..., -1:]], dim=-1)
            yield action_values(tokens)[..., n:, :]

    def _prompt(self, context: Transitions, queries: Tensor) -> Tensor:
        """Return the tokens, (..., n + (n + q) A, d + A + 3)."""
        taken = one_hot_actions(context, self.actions)
        sources = torch.cat([context.states, taken, context.rewards[..., None]], dim=-1)

        states = torch.cat([context.next_states, queries], dim=-2)
        each_action = torch.eye(self.actions, dtype=states.dtype, device=states.device)
        with_room = pad(states, (0, self.actions + _SLOTS))[..., None, :]
        pairs = with_room + pad(each_action, (self.state_dim, _SLOTS))
        return torch.cat([pad(sources, (0, _SLOTS - 1)), pairs.flatten(-3, -2)], dim=-2)

    def _attend(self, tokens: Tensor, context: Transitions, layer: int) -> tuple[Tensor, Tensor]:
        """Return each token's attention to the transitions, (..., tokens, n), and to the sink."""
        n = context.rewards.shape[-1]
        scores = nearness(self._by_layer("A")[layer], tokens, tokens[..., :n, :])
        scores = scores + context.counts.log()[..., None, :]
        if self._has_sink:
            sink_score = self._by_layer("sink_score", dims=0)[layer]
            scores = torch.cat([scores, sink_score.expand_as(scores[..., :1])], dim=-1)
        attention = scores.softmax(dim=-1)
        return attention[..., :n].contiguous(), attention[..., n:]

    def _sinks(self, tokens: Tensor, layer: int) -> Tensor:
        """Return the sink as each token sees it."""
        values = tokens[..., -1:]
        reward = self._by_layer("sink_value", dims=0)[layer].expand_as(values)
        return torch.cat([tokens[..., :-_SLOTS], reward, torch.zeros_like(values), values], dim=-1)

    def _options(self) -> dict[str, Any]:
        # The sink's value is among the weights. Here it only says that there is one.
        sink_value = 0.0 if self._has_sink else None
        own = {"actions": self.actions, "policy": self.policy, "sink_value": sink_value}
        return super()._options() | own

    def extra_repr(self) -> str:
        options = self._options()
        del options["sink_value"]
        options["sink"] = self._has_sink
        return ", ".join(f"{name}={value!r}" for name, value in options.items())


def nearness(metric: Tensor, points: Tensor, sources: Tensor) -> Tensor:
    """Return −½ (z − u)ᵀ A (z − u) for points z (..., a, h) and sources u (..., b, h)."""
    symmetric = (metric + metric.T) / 2
    # Centring keeps the digits that the three terms would otherwise lose.
    centre = sources.detach().mean(dim=-2, keepdim=True)
    points, sources = points - centre, sources - centre
    mapped = points @ symmetric
    of_points = (mapped * points).sum(dim=-1, keepdim=True) / 2
    of_sources = (sources @ symmetric * sources).sum(dim=-1, keepdim=True) / 2
    queries = torch.cat([mapped, -of_points, torch.ones_like(of_points)], dim=-1)
    keys = torch.cat([sources, torch.ones_like(of_sources), -of_sources], dim=-1)
    return queries @ keys.mT
