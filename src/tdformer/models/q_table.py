"""`QLearningTransformer` on finitely many states, with one column for each distinct pair.

Under the masks, columns with the same state and action hold the same value, and a score is a part
for the states plus a part for the actions. So a layer needs no matrix of tokens by transitions,
and its time grows with the context's length, not with the square of that.
"""

from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from tdformer.models.q_learning import QLearningTransformer, nearness

_NEGLIGIBLE = 1e-60  # smaller weights count as 0, since subnormal numbers are slow
_LEAST_TOTAL = 1e-40  # of a pair's weights, for that to change nothing


class IndexedSteps(NamedTuple):
    """Transitions whose states are indices. Each part is (tasks, n)."""

    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor


def has_table_form(model: Any) -> TypeGuard[QLearningTransformer]:
    if type(model) is not QLearningTransformer:
        return False
    return model.masked and model.shared and model.policy == "greedy"


class QTable:
    """The model's weights, applied to the `features` (tasks or 1, m, d) of a batch of tasks."""

    def __init__(self, model: QLearningTransformer, features: Tensor, gamma: float) -> None:
        weights = {name: x.detach()[0].cpu().double() for name, x in model.named_parameters()}
        d, actions = model.state_dim, model.actions
        each_action = torch.eye(actions, dtype=torch.float64)
        of_actions = weights["A"][d : d + actions, d : d + actions]
        self._near_states = _flushed(nearness(weights["A"][:d, :d], features, features).exp())
        self._near_actions = _flushed(nearness(of_actions, each_action, each_action).exp())
        self._write = weights["V"][-1, -3:].tolist()
        self._beta = float(weights["beta"])
        self._sink_value = float(weights.get("sink_value", 0))
        self._sink_count = float(weights["sink_score"].exp()) if "sink_score" in weights else 0.0
        self._layers = model.layers
        self._gamma = gamma

    def values(self, steps: IndexedSteps, asked: Tensor) -> Tensor | None:
        """Return the model's outputs at each task's `asked` state, (tasks, A).

        Return None where a pair is so far from all transitions that only the softmax itself can
        tell which is nearest.
        """
        tasks, actions, states = len(asked), len(self._near_actions), self._near_states.shape[-1]
        pairs = states * steps.actions + steps.states

        def summed_by_pair(amounts: Tensor) -> Tensor:
            sums = amounts.new_zeros(tasks, actions * states).scatter_add_(1, pairs, amounts)
            return sums.view(tasks, actions, states)

        visits = summed_by_pair(torch.ones_like(steps.rewards))
        totals = self._spread(visits) + self._sink_count
        needed = torch.cat([steps.next_states, asked[:, None]], dim=1)
        if not totals.isfinite().all() or totals.amin(dim=1).gather(1, needed).min() < _LEAST_TOTAL:
            return None
        totals = totals.clamp(min=_LEAST_TOTAL)

        of_reward, of_target, of_value = self._write
        rewards = of_reward * summed_by_pair(steps.rewards)
        to_sink = self._sink_count / totals
        from_sink = of_reward * self._sink_value * to_sink
        kept = 1 + of_value * to_sink
        values = torch.zeros_like(visits)
        for _ in range(self._layers):
            ahead = ((self._beta * values).softmax(dim=1) * values).sum(dim=1)
            targets = summed_by_pair(ahead.gather(1, steps.next_states))
            errors = rewards.add(targets, alpha=of_target * self._gamma)
            errors.addcmul_(visits, values, value=of_value)
            values = from_sink.addcmul(kept, values).addcdiv_(self._spread(errors), totals)
        return values[torch.arange(tasks), :, asked]

    def _spread(self, by_pair: Tensor) -> Tensor:
        """Return Σ_u exp(score(z, u)) by_pair(u) for every pair z, (tasks, A, m)."""
        return self._near_actions @ (by_pair @ self._near_states.squeeze(0))


def _flushed(weights: Tensor) -> Tensor:
    return weights.where(weights > _NEGLIGIBLE, 0)
