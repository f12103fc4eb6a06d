"""The sums of kernel TD, taken in chunks and kept apart by fold."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tdformer._devices import CPU
from tdformer.evaluation.context import Context
from tdformer.evaluation.decorrelation import Decorrelation
from tdformer.evaluation.kernel_basis import KernelBasis
from tdformer.td.scan import accumulate

_ROWS_IN_A_PRODUCT = {torch.float32: 4096, torch.float64: 2048}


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
        sums, rows_at_once = self._sums, _ROWS_IN_A_PRODUCT[self._basis.precision]
        rewards, discounts = (
            x.to(sums.system.device, self._basis.precision)
            for x in (context.rewards, context.discounts)
        )
        decays = self._trace * discounts.roll(1)
        size = sums.system.shape[1]
        # The rewards are the last column on the right, so that one product gives both sums.
        left, right = (rewards.new_empty(rows_at_once, size + more) for more in (0, 1))
        products = rewards.new_empty(size, size + 1)
        later = None if sums.lookahead is None else torch.empty_like(left)
        for fold in range(context.folds):
            carried = rewards.new_zeros(size)
            for chunk in context.chunks(fold, rows_at_once):
                count = chunk.stop - chunk.start
                states = context.states_and_one_more(chunk)
                for start in range(0, count, step := self._basis.rows_in_cache):
                    part = slice(start, min(start + step, count))
                    scores = self._scores(states[start : part.stop + 1])
                    now, after, discount = scores[:-1], scores[1:], discounts[chunk][part, None]
                    torch.addcmul(now, discount, after, value=-1, out=right[part, :-1])
                    if later is not None:
                        torch.mul(discount, after, out=later[part])
                    if self._trace:
                        now[0].addcmul_(decays[chunk][start], carried)
                        carried = accumulate(now, decays[chunk][part], out=left[part])[-1].clone()
                    else:
                        left[part] = now
                right[:count, -1] = rewards[chunk]
                right[(~context.is_source[chunk]).nonzero()[:, 0]] = 0
                torch.mm(left[:count].T, right[:count], out=products)
                sums.system[fold] += products[:, :-1]
                sums.rewards[fold] += products[:, -1:]
                if later is not None and sums.lookahead is not None:
                    sums.lookahead[fold] += left[:count].T @ later[:count]

    def result(self) -> Moments:
        sums = self._sums
        if mixed := self._decorrelation:
            lookahead = None if sums.lookahead is None else mixed.undo_both_sides(sums.lookahead)
            rewards = mixed.undo(sums.rewards.mT).mT
            sums = Moments(mixed.undo_both_sides(sums.system), rewards, lookahead)
        return sums.map(lambda x: x.to(CPU))

    def _scores(self, states: Tensor) -> Tensor:
        scores = self._basis.features(states)
        if self._decorrelation:
            self._decorrelation.apply(scores)
        return scores
