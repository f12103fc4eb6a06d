"""The equations of kernel TD, from its sums."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tdformer.evaluation.context import CHUNK
from tdformer.evaluation.kernel_basis import KernelBasis
from tdformer.evaluation.moments import Moments


class DenseEquations:
    def __init__(self, system: Tensor, rewards: Tensor, lookahead: Tensor | None = None) -> None:
        self.rewards, self._lookahead = rewards, lookahead
        # The transpose is already in LAPACK's layout.
        self._factors, self._pivots, _ = torch.linalg.lu_factor_ex(system.T)

    def solve(self, right: Tensor, transposed: bool = False) -> Tensor:
        solution: Tensor = torch.linalg.lu_solve(
            self._factors, self._pivots, right, adjoint=not transposed
        )
        return solution

    def back_up(self, weights: Tensor, transposed: bool = False) -> Tensor:
        return (self._step.T if transposed else self._step) @ weights

    @cached_property
    def _step(self) -> Tensor:
        assert self._lookahead is not None
        return self.solve(self._lookahead)


@dataclass(frozen=True)
class KernelFeatures:
    basis: KernelBasis
    trace: float

    @property
    def size(self) -> int:
        return len(self.basis.centres) + 1

    def read(self, states: Tensor, weights: Tensor) -> Tensor:
        return self.basis.read(states, weights)

    def pool(self, states: Tensor, coefficients: Tensor) -> Tensor:
        total = self.basis.centres.new_zeros(self.size, coefficients.shape[1])
        for chunk, weights in zip(states.split(CHUNK), coefficients.split(CHUNK), strict=True):
            total.addmm_(self.basis.features(chunk).T, weights.to(total.device))
        return total.to(coefficients.device)


@dataclass(frozen=True)
class KernelSpace(KernelFeatures):
    """`decay` is the weight decay on sums: n times the λ of an update that averages.

    The last entry of the `moments` is their total.
    """

    decay: float
    moments: Moments

    def equations(self, without_fold: int | None = None) -> DenseEquations:
        def kept(sums: Tensor) -> Tensor:
            return sums[-1] if without_fold is None else sums[-1] - sums[without_fold]

        moments = self.moments
        system = torch.add(kept(moments.system), self.basis.penalty, alpha=self.decay)
        if moments.lookahead is None:
            return DenseEquations(system, kept(moments.rewards))
        lookahead = kept(moments.lookahead)
        return DenseEquations(system + lookahead, kept(moments.rewards), lookahead)
