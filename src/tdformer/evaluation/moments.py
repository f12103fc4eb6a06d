"""The sums of kernel TD, taken in chunks and kept apart by fold."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tdformer._devices import CPU
from tdformer.evaluation.context import CHUNK, Context
from tdformer.evaluation.decorrelation import Decorrelation
from tdformer.evaluation.kernel_basis import KernelBasis
from tdformer.td.scan import accumulate

_FAST_CHUNK = 2048


@dataclass(frozen=True)
class Moments:
    """Sums over transitions, with a leading entry for each fold. They add across pieces."""

    system: Tensor  # Σ z_j (φ_j − γ_j φ_{j+1})ᵀ
    rewards: Tensor  # Σ z_j r_j
    lookahead: Tensor | None = None  # Σ γ_j φ_j φ_{j+1}ᵀ, only for a horizon

    def map(self, change: Callable[..., Tensor], *others: "Moments") -> "Moments":
        return Moments(
            **{
                name: change(sums, *(getattr(other, name) for other in others))
                for name, sums in vars(self).items()
                if sums is not None
            }
        )

    def with_total(self) -> "Moments":
        return self.map(lambda sums: torch.cat([sums, sums.sum(dim=0, keepdim=True)]))


def fold_moments(context: Context, basis: KernelBasis, trace: float, horizon: bool) -> Moments:
    """One entry per fold, and then one for the whole context."""
    running = RunningMoments(basis, trace, horizon, context.folds, context.device)
    running.add(context)
    return running.result().with_total()


class RunningMoments:
    """With a `decorrelation`, products are in float32, and are added up in float64."""

    def __init__(
        self,
        basis: KernelBasis,
        trace: float,
        horizon: bool,
        folds: int,
        device: torch.device,
        decorrelation: Decorrelation | None = None,
    ) -> None:
        self._basis = basis.to(device, torch.float32 if decorrelation else torch.float64)
        self._trace, self._decorrelation = trace, decorrelation and decorrelation.to(device)
        size = len(basis.centres) + 1
        system = torch.zeros(folds, size, size, dtype=torch.float64, device=device)
        self._sums = Moments(
            system, system.new_zeros(folds, size, 1), torch.zeros_like(system) if horizon else None
        )

    def add(self, context: Context) -> None:
        sums, basis = self._sums, self._basis
        decays = self._trace * context.discounts.roll(1) * context.is_source
        rewards, discounts, decays, is_source = (
            x.to(sums.system.device, basis.precision)
            for x in (context.rewards, context.discounts, decays, context.is_source)
        )
        for fold in range(context.folds):
            carried = rewards.new_zeros(sums.system.shape[1])
            for rows in context.chunks(fold, _FAST_CHUNK if self._decorrelation else CHUNK):
                scores = basis.features(context.states_and_one_more(rows))
                if self._decorrelation:
                    self._decorrelation.apply(scores)
                features, following = scores[:-1] * is_source[rows, None], scores[1:]
                differences = torch.addcmul(features, discounts[rows, None], following, value=-1)
                if sums.lookahead is not None:
                    _add_product(sums.lookahead[fold], features, discounts[rows, None] * following)
                if self._trace:
                    features[0] += decays[rows.start] * carried
                    features = accumulate(features, decays[rows])
                    carried = features[-1]
                _add_product(sums.system[fold], features, differences)
                _add_product(sums.rewards[fold], features, rewards[rows, None])

    def result(self) -> Moments:
        sums = self._sums
        if mixed := self._decorrelation:
            lookahead = None if sums.lookahead is None else mixed.undo_both_sides(sums.lookahead)
            rewards = mixed.undo(sums.rewards.mT).mT
            sums = Moments(mixed.undo_both_sides(sums.system), rewards, lookahead)
        return sums.map(lambda x: x.to(CPU))


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left.T, right)
    else:
        total += left.T @ right
