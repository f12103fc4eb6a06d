"""Fit kernel settings on one context, and compare them on held-out returns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.context import Context
from tdformer.evaluation.fixed_point import solve_values
from tdformer.evaluation.kernel_basis import KernelBasis, distinct_rows
from tdformer.evaluation.kernel_space import KernelSpace
from tdformer.evaluation.moments import fold_moments
from tdformer.td.scan import discounted_returns

_POOL = 30_000
_TARGET_TRACE = 0.95
_BLOCKS = 20


@dataclass(frozen=True)
class Setting:
    metric: Tensor
    bandwidth: float
    trace: float


@dataclass(frozen=True)
class Candidate:
    setting: Setting
    space: KernelSpace
    weights: Tensor
    fitted: Tensor  # the value of every token
    held_out: Tensor  # the same, each from the fit without the token's fold


class Contest:
    """One-step TD errors would favour values that are too smooth, so targets are λ-returns.

    Their tail is one estimate, common to all the candidates that are being compared.
    """

    def __init__(
        self, context: Context, centres: int, rng: np.random.Generator, pool: Tensor | None = None
    ) -> None:
        """Centres are drawn from the `pool`, or else from the context."""
        self._context, self._centres = context, centres
        pool = context.states if pool is None else pool
        self.pool = distinct_rows(pool[torch.from_numpy(rng.permutation(len(pool))[:_POOL])])
        self._seed = int(rng.integers(2**63))

    def fit(self, setting: Setting, decays: Sequence[float]) -> Candidate:
        """The setting at its best decay."""
        candidates = self._fit_each(setting, decays)
        tail = torch.stack([c.held_out for c in candidates]).nanmedian(dim=0).values
        for _ in range(3):
            leader = candidates[int(self._losses(candidates, tail).sum(dim=1).argmin())]
            tail = leader.held_out
        return leader

    def duel(self, holder: Candidate, challenger: Candidate, standard_errors: float) -> Candidate:
        """The challenger, if it is better by that many standard errors."""
        losses = self._losses([holder, challenger], (holder.held_out + challenger.held_out) / 2)
        gains = torch.stack([part.sum() for part in (losses[0] - losses[1]).tensor_split(_BLOCKS)])
        gains = gains / gains.abs().max()
        return challenger if gains.mean() > standard_errors * gains.std() / _BLOCKS**0.5 else holder

    def _fit_each(self, setting: Setting, decays: Sequence[float]) -> list[Candidate]:
        context = self._context
        # The same draws for every setting, so that luck does not pass for merit.
        rng = np.random.default_rng(self._seed)
        basis = KernelBasis.draw(self.pool, setting.metric, setting.bandwidth, self._centres, rng)
        moments = fold_moments(context, basis, setting.trace, horizon=False)
        spaces = [KernelSpace(basis, setting.trace, decay, moments) for decay in decays]

        def solve(without_fold: int | None) -> Tensor:
            return torch.cat([solve_values(s.equations(without_fold), None) for s in spaces], dim=1)

        weights, values = solve(None), []
        for fold in range(context.folds):
            states = context.states[slice(*context.fold_edges[fold : fold + 2])]
            values.append(basis.read(states, torch.cat([weights, solve(fold)], dim=1)))
        fitted, held_out = torch.cat(values).T.contiguous().chunk(2)
        return [
            Candidate(setting, space, weights[:, i], fitted[i], held_out[i])
            for i, space in enumerate(spaces)
        ]

    def _losses(self, candidates: list[Candidate], tail: Tensor) -> Tensor:
        """Squared errors, (candidates, sources)."""
        context, tail = self._context, tail.nan_to_num(0, 0, 0)
        surprises = discounted_returns(context.td_errors(tail), _TARGET_TRACE * context.discounts)
        targets = (tail + surprises)[context.is_source]
        losses = []
        for candidate in candidates:
            held_out, fitted = (
                (values[context.is_source] - targets).square().nan_to_num(1e290, 1e290)
                for values in (candidate.held_out, candidate.fitted)
            )
            # The fit to all folds can be near singular although no held-out one is.
            losses.append(held_out if held_out.sum() >= fitted.sum() else fitted)
        return torch.stack(losses)
