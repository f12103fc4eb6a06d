"""TD's fixed point and its adjoint, for any linear feature space.

Without a horizon the equations are  L w = b,  with L = Σ z_j (φ_j − γ_j φ_{j+1})ᵀ + decay.
With one, w_h = L⁻¹b + T w_{h−1}  for h = 1 … H,  with L = Σ φ_j φ_jᵀ + decay.
Weights have one column per *stage*: a single one, or one for each number of steps left.
"""

from typing import Protocol

import torch
from torch import Tensor


class Equations(Protocol):
    @property
    def rewards(self) -> Tensor:
        """b, (m, 1)."""

    def solve(self, right: Tensor, transposed: bool = False) -> Tensor:
        """L⁻¹ right. Not finite if L is singular."""

    def back_up(self, weights: Tensor, transposed: bool = False) -> Tensor:
        """T weights, where T = L⁻¹ Σ γ_j φ_j φ_{j+1}ᵀ. Only with a horizon."""


class Features(Protocol):
    @property
    def size(self) -> int:
        """m."""

    @property
    def trace(self) -> float:
        """λ in z_j = φ_j + λ γ_{j−1} z_{j−1}."""

    def read(self, states: Tensor, weights: Tensor) -> Tensor:
        """φ(states) @ weights."""

    def pool(self, states: Tensor, coefficients: Tensor) -> Tensor:
        """φ(states)ᵀ @ coefficients."""


class Space(Features, Protocol):
    """Features, and the sums that TD takes over them."""

    def equations(self, without_fold: int | None = None) -> Equations: ...


def solve_values(equations: Equations, horizon: int | None) -> Tensor:
    """(m, stages). The last stage is the answer."""
    stages = [equations.solve(equations.rewards)]
    for _ in range((horizon or 1) - 1):
        stages.append(stages[0] + equations.back_up(stages[-1]))
    return torch.cat(stages, dim=1)


def solve_adjoint(equations: Equations, functional: Tensor) -> Tensor:
    """u, (m, stages), such that a TD error δ_j at stage h moves ⟨functional, w⟩ by z_jᵀu_h δ_j."""
    stages = list(functional.split(1, dim=1))
    for h in reversed(range(len(stages) - 1)):
        stages[h] = stages[h] + equations.back_up(stages[h + 1], transposed=True)
    return equations.solve(torch.cat(stages, dim=1), transposed=True)


def one_step_later(values: Tensor, horizon: int | None) -> Tensor:
    """Values (..., stages) with one step fewer to go."""
    return values if horizon is None else torch.nn.functional.pad(values[..., :-1], (1, 0))
