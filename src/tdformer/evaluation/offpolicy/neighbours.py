"""What the log did in states like a given one: the measure of coverage, and of support."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tdformer.evaluation.context import CHUNK
from tdformer.evaluation.offpolicy.actions import (
    Actions,
    Choice,
    ContinuousActions,
    DiscreteActions,
)

NEIGHBOURS = 64
_USUAL = 0.98  # this share of the log's own actions sets the usual distance to a neighbour's


@dataclass(frozen=True)
class Neighbours:
    """Logged states in the kernel's metric, with the actions taken there."""

    keys: Tensor
    taken: Tensor

    def of(self, queries: Tensor, count: int = NEIGHBOURS) -> Tensor:
        """Indices of the nearest, in order, (N, count)."""
        keys, count = self.keys.float(), min(count, len(self.keys))
        norms = keys.square().sum(dim=1)
        chunks = queries.clamp(-1e15, 1e15).float().split(CHUNK // 2)
        distances = (torch.addmm(norms, chunk, keys.T, alpha=-2) for chunk in chunks)
        return torch.cat([d.topk(count, largest=False).indices for d in distances])

    def counts(self, nearest: Tensor, actions: DiscreteActions) -> Tensor:
        """How many of the neighbours took each action, (N, A)."""
        total = torch.zeros(len(nearest), len(actions.labels), dtype=torch.float64)
        return total.scatter_add_(1, self.taken[nearest], torch.ones(nearest.shape).double())


class Coverage:
    """An action is covered at a state if a neighbour took it or, if continuous, one as close to it
    as neighbours usually come to the logged action."""

    def __init__(
        self, neighbours: Neighbours, actions: Actions, nearest: Tensor, own: Tensor
    ) -> None:
        """`own` has the neighbours of some logged states, with the state itself first."""
        self._actions, taken = actions, neighbours.taken
        if isinstance(actions, DiscreteActions):
            self._local = neighbours.counts(nearest, actions) == 0
        else:
            scaled = actions.scaled(taken).float()
            self._local = scaled[nearest]
            gaps = torch.cdist(scaled[own[:, :1]], scaled[own[:, 1:] if own.shape[1] > 1 else own])
            self._reach = max(float(gaps.amin(dim=2).quantile(_USUAL)), 0.1)

    def uncovered(self, choice: Choice) -> Tensor:
        """The chance of an action that is not covered, at each of the states."""
        if not isinstance(self._actions, ContinuousActions):
            return (choice.mean * self._local).sum(dim=1)
        assert choice.draws is not None
        gaps = torch.cdist(self._actions.scaled(choice.draws).float(), self._local).amin(dim=2)
        # The log's own policy passes that reach now and then, which is no reason for doubt.
        return (gaps / self._reach - 1).clamp(0, 1).double().mean(dim=1)
