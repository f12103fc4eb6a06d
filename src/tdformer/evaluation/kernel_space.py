"""The sums of kernel TD, taken in chunks and kept apart by fold."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tdformer.evaluation.context import CHUNK, Context
from tdformer.evaluation.kernel_basis import KernelBasis
from tdformer.td.scan import accumulate


@dataclass(frozen=True)
class Moments:
    """Sums over transitions. They add across chunks, folds and files."""

    system: Tensor  # Σ z_j (φ_j − γ_j φ_{j+1})ᵀ
    rewards: Tensor  # Σ z_j r_j
    lookahead: Tensor | None  # Σ γ_j φ_j φ_{j+1}ᵀ, only for a horizon


def fold_moments(context: Context, basis: KernelBasis, trace: float, horizon: bool) -> Moments:
    """Moments with one leading entry per fold, and then one for the whole context."""
    size = len(basis.centres) + 1
    system = context.rewards.new_zeros(context.folds + 1, size, size)
    rewards = context.rewards.new_zeros(context.folds + 1, size, 1)
    lookahead = torch.zeros_like(system) if horizon else None
    decays = trace * context.discounts.roll(1) * context.is_source
    for fold in range(context.folds):
        carried = context.rewards.new_zeros(size)
        for rows in context.chunks(fold):
            scores = basis.features(context.states_and_one_more(rows))
            features, following = scores[:-1] * context.is_source[rows, None], scores[1:]
            discounts = context.discounts[rows, None]
            differences = torch.addcmul(features, discounts, following, value=-1)
            if lookahead is not None:
                lookahead[fold].addmm_(features.T, discounts * following)
            if trace:
                features[0] += decays[rows.start] * carried
                features = accumulate(features, decays[rows])
                carried = features[-1]
            system[fold].addmm_(features.T, differences)
            rewards[fold].addmm_(features.T, context.rewards[rows, None])
    for sums in (system, rewards, lookahead):
        if sums is not None:
            sums[-1] = sums[:-1].sum(dim=0)
    return Moments(system, rewards, lookahead)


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
class KernelSpace:
    """`decay` is the weight decay on sums: n times the λ of an update that averages."""

    basis: KernelBasis
    trace: float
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

    def read(self, states: Tensor, weights: Tensor) -> Tensor:
        return self.basis.read(states, weights)

    def pool(self, states: Tensor, coefficients: Tensor) -> Tensor:
        total = coefficients.new_zeros(len(self.basis.centres) + 1, coefficients.shape[1])
        for chunk, weights in zip(states.split(CHUNK), coefficients.split(CHUNK), strict=True):
            total.addmm_(self.basis.features(chunk).T, weights)
        return total
