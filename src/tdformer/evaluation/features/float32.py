"""Kernel features whose sums survive float32, which is twice as quick.

Scores against different centres are nearly collinear, and the solve amplifies the rounding of their
products. Whitening them all would cost as much as float64 does. But the first centres are spread
over the whole log, so taking their span out of the others removes most of the collinearity.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tdformer.evaluation.core.actions import Decisions
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.sums import DenseSolution, Sums
from tdformer.evaluation.features.nystrom import Nystrom


@dataclass(frozen=True, eq=False, kw_only=True)
class Decorrelated(Nystrom):
    """φ̃ = φ + φ[leading] @ forward, and φ = φ̃ + φ̃[leading] @ backward."""

    leading: Tensor
    forward: Tensor
    backward: Tensor
    precision = torch.float32

    @classmethod
    def of(cls, basis: Nystrom, states: Tensor, count: int) -> "Decorrelated":
        """Gram-Schmidt on the `states`, of the constant and then the first `count` centres."""
        leading = torch.tensor([basis.size - 1, *range(min(count, basis.size - 1))])
        products = basis.heads.centres.new_zeros(len(leading), basis.size)
        for scores in map(basis.of_states, states.split(basis.chunk_rows)):
            products.addmm_(scores[:, leading].T, scores, alpha=1 / len(states))
        identity = torch.eye(len(leading), dtype=torch.float64, device=basis.device)
        factor = torch.linalg.cholesky(products[:, leading] + 1e-9 * identity)
        forward = -torch.cholesky_solve(products, factor)
        unit = factor / factor.diagonal()
        forward[:, leading] = torch.linalg.solve_triangular(unit.T, identity, upper=True) - identity
        # The inverse is that of the rounded matrix, which is the one that gets applied.
        forward = forward.float()
        square = identity + forward[:, leading]
        backward = -torch.linalg.solve_triangular(square, forward.double(), upper=True)
        own = (basis.scaler, basis.heads, basis.trace)
        return cls(*own, leading=leading, forward=forward, backward=backward)

    def of_states(self, states: Tensor, policy: Decisions | None = None) -> Tensor:
        scores = super().of_states(states)
        leading = torch.cat([scores[:, -1:], scores[:, : len(self.leading) - 1]], dim=1)
        return scores.addmm_(leading, self.forward)

    def undone(self, sums: Sums) -> Sums:
        """From sums over φ̃ to those over φ."""

        def undo(product: Tensor) -> Tensor:
            return product + product[..., self.leading] @ self.backward

        def undo_both_sides(product: Tensor) -> Tensor:
            left = undo(product.mT).mT
            return (undo(left) if product.shape[-1] == self.size else left).contiguous()

        return sums.mapped(undo_both_sides)


def quickest_safe(basis: Nystrom, decay: float, log: Log) -> Decorrelated | None:
    """Features with which float32 gives float64's values on a probe. None if there are none."""
    tuning, horizon = log.tuning, log.settings.stages
    if log.pieces.rows < tuning.float32_rows:
        return None
    probe = log.sample.thinned(tuning.probe_tokens, tuning.window, log.settings.rng(5))
    probe, penalty = replace(probe, fold_edges=(0, len(probe))), basis.penalty()
    # Rounding errors add up like noise. This decay stands to the probe's as the real one to all.
    decay *= (len(probe) / log.pieces.rows) ** 0.5

    def summed(design: Nystrom) -> Sums:
        return Sums.zeros(design, 1, int(bool(horizon))).add(design, probe)

    def values(sums: Sums) -> Tensor:
        return DenseSolution(basis, horizon, (), sums, penalty, decay).values(probe.states)

    exact = values(summed(basis))
    for count in tuning.leading_centres:
        quick = Decorrelated.of(basis, probe.states, count)
        error = (values(quick.undone(summed(quick))) - exact).square().mean().sqrt()
        if error <= tuning.float32_error * exact.std():
            return quick
    return None
