"""A change of basis under which sums of kernel scores survive float32.

Scores against different centres are nearly collinear, and the solve amplifies the rounding of their
products. Whitening them all would cost as much as float64 does. But the first centres are spread
over the whole log, so taking their span out of the others removes most of the collinearity.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tdformer.evaluation.context import CHUNK
from tdformer.evaluation.kernel_basis import KernelBasis

_RIDGE = 1e-9


@dataclass(frozen=True)
class Decorrelation:
    """φ̃ = φ + φ[leading] @ forward, and φ = φ̃ + φ̃[leading] @ backward."""

    leading: Tensor
    forward: Tensor
    backward: Tensor

    @classmethod
    def fit(cls, basis: KernelBasis, states: Tensor, count: int) -> "Decorrelation":
        """Gram-Schmidt on the `states`, of the constant and then the first `count` centres."""
        size = len(basis.centres) + 1
        leading = torch.tensor([size - 1, *range(min(count, size - 1))])
        products = states.new_zeros(len(leading), size)
        for scores in map(basis.features, states.split(CHUNK)):
            products.addmm_(scores[:, leading].T, scores, alpha=1 / len(states))
        identity = torch.eye(len(leading), dtype=torch.float64)
        factor = torch.linalg.cholesky(products[:, leading] + _RIDGE * identity)
        forward = -torch.cholesky_solve(products, factor)
        unit = factor / factor.diagonal()
        forward[:, leading] = torch.linalg.solve_triangular(unit.T, identity, upper=True) - identity
        # The inverse is that of the rounded matrix, which is the one that gets applied.
        forward = forward.float()
        square = identity + forward[:, leading]
        backward = -torch.linalg.solve_triangular(square, forward.double(), upper=True)
        return cls(leading, forward, backward)

    def to(self, device: torch.device) -> "Decorrelation":
        return Decorrelation(*(tensor.to(device) for tensor in vars(self).values()))

    def apply(self, scores: Tensor) -> None:
        leading = torch.cat([scores[:, -1:], scores[:, : len(self.leading) - 1]], dim=1)
        scores.addmm_(leading, self.forward)

    def undo(self, sums: Tensor) -> Tensor:
        return sums + sums[..., self.leading] @ self.backward

    def undo_both_sides(self, sums: Tensor) -> Tensor:
        return self.undo(self.undo(sums).mT).mT.contiguous()
