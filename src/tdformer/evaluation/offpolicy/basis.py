"""Features of a state and an action, and the action-value function on them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tdformer.evaluation.context import CHUNK
from tdformer.evaluation.kernel_basis import KernelBasis

_SHARED = 0.9  # how much of the kernel ignores the action


@dataclass(frozen=True)
class ActionBasis:
    """φ_j(s, a) = κ(s, c_j) (0.9 + 0.1 ⟨g(a), g(a_j)⟩) for logged (c_j, a_j), and a constant."""

    states: KernelBasis
    actions: Tensor  # g(a_j)

    def modulate(self, scores: Tensor, embedded: Tensor) -> Tensor:
        """From the states' features. It is linear in g, so a mean g gives the mean features."""
        shared, keys = self._keys
        return torch.addmm(shared, embedded, keys).mul_(scores)

    def features(self, states: Tensor, embedded: Tensor) -> Tensor:
        return self.modulate(self.states.features(states), embedded)

    def split(self, states: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """(base, slopes) such that Q(s, a) = base(s) + ⟨slopes(s), g(a)⟩."""
        shared, keys = self._keys
        parts = torch.cat([shared[None], keys]) * weights
        read = torch.cat([self.states.features(x) @ parts.T for x in states.split(CHUNK)])
        return read[:, 0], read[:, 1:]

    @cached_property
    def penalty(self) -> Tensor:
        padded = torch.nn.functional.pad(self.actions, (0, 0, 0, 1))
        return self.modulate(self.states.penalty, padded)

    @cached_property
    def _keys(self) -> tuple[Tensor, Tensor]:
        shared = torch.full((len(self.actions) + 1,), _SHARED, dtype=torch.float64)
        shared[-1] = 1
        return shared, (1 - _SHARED) * torch.nn.functional.pad(self.actions.T, (0, 1))
