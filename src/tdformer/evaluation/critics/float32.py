"""Kernel features whose sums survive float32, which is twice as quick.

Scores against different centres are nearly collinear, and the solve amplifies the rounding of their
products. Whitening them all would cost as much as float64 does. But the first centres are spread
over the whole log, so taking their span out of the others removes most of the collinearity. A
broad head's scores differ only in their last digits, so those are whitened in float64.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tdformer.evaluation.core.actions import Decisions
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.settings import Settings
from tdformer.evaluation.core.sums import DenseSolution, Sums
from tdformer.evaluation.features.nystrom import Nystrom

_JITTER = 1e-12  # of a score's square; a broad head's last keys add less than that to its span


@dataclass(frozen=True, eq=False, kw_only=True)
class Decorrelated(Nystrom):
    """φ̃[leading] = φ[leading] @ whitening, in float64, and φ = φ̃ + φ̃[leading] @ backward."""

    leading: Tensor
    whitening: Tensor
    backward: Tensor
    precision = torch.float32

    @classmethod
    def of(cls, basis: Nystrom, states: Tensor, count: int) -> "Decorrelated":
        """Gram-Schmidt on the `states`: the constant, the strongest head, and `count` more keys."""
        by_head = torch.arange(basis.size - 1).split(list(basis.heads.sizes))
        strongest = int(basis.heads.mixture.argmax())
        own = [by_head[strongest]] * (strongest > 0)
        leading = torch.cat([torch.tensor([basis.size - 1]), *own, by_head[0][:count]])
        products = basis.heads.centres.new_zeros(len(leading), basis.size)
        for scores in map(basis.of_states, states.split(basis.chunk_rows)):
            products.addmm_(scores[:, leading].T, scores, alpha=1 / len(states))
        identity = torch.eye(len(leading), dtype=torch.float64, device=basis.device)
        factor = torch.linalg.cholesky(products[:, leading] + _JITTER * identity)
        shares = torch.linalg.solve_triangular(factor, products, upper=False)
        # What is undone must be the rounded matrix, which is the one that gets applied.
        backward = (shares / factor.diagonal()[:, None]).float().double()
        backward[:, leading] = (unit := (factor / factor.diagonal()).T) - identity
        whitening = torch.linalg.solve_triangular(unit, identity, upper=True)
        parts = (basis.scaler, basis.heads, basis.trace)
        return cls(*parts, leading=leading, whitening=whitening, backward=backward)

    def of_states(self, states: Tensor, policy: Decisions | None = None) -> Tensor:
        scaled = self.scaler(states.to(self.device))
        white = (self.heads.scores(scaled, some=self.leading) @ self.whitening).float()
        scores = self.heads.scores(scaled, self.precision).addmm_(white, self._rounded, alpha=-1)
        scores[:, self.leading] = white
        return scores

    @cached_property
    def _rounded(self) -> Tensor:
        return self.backward.float()

    def undone(self, sums: Sums) -> Sums:
        """From sums over φ̃ to those over φ."""

        def undo(product: Tensor) -> Tensor:
            return product + product[..., self.leading] @ self.backward

        def undo_both_sides(product: Tensor) -> Tensor:
            left = undo(product.mT).mT
            return (undo(left) if product.shape[-1] == self.size else left).contiguous()

        return sums.mapped(undo_both_sides)


def quickest_safe(
    basis: Nystrom, decays: list[float], log: Log, settings: Settings
) -> tuple[Decorrelated | None, float]:
    """Features with which float32 gives float64's values on a probe, and from which decay on.

    The `decays` ascend. Only the last is worth summing in float64 for, and only if that is clearly
    more exact: on millions of rows, its own rounding is as large.
    """
    tuning, horizon = settings.tuning, settings.stages
    if log.survey.totals.rows < tuning.float32_rows:
        return None, 0.0
    probe = log.sample.thinned(tuning.probe_tokens, tuning.window, settings.rng(5))
    penalty, quick = basis.penalty(), Decorrelated.of(basis, probe.states, tuning.leading_centres)

    def summed(design: Nystrom, *cuts: int) -> Sums:
        parts = replace(probe, fold_edges=(0, *cuts, len(probe)))
        return Sums.zeros(design, 1 + len(cuts), int(bool(horizon))).add(design, parts).total

    def values(sums: Sums, decay: float) -> Tensor:
        # Rounding errors add up like noise: this decay is to the probe as the real one is to all.
        decay *= (len(probe) / log.survey.totals.rows) ** 0.5
        return DenseSolution(basis, horizon, (), sums, penalty, decay).values(probe.states)

    plain, rounded = summed(basis), quick.undone(summed(quick))
    for decay in decays:
        exact = values(plain, decay)
        error = (values(rounded, decay) - exact).norm()
        if error <= tuning.float32_error * (exact - exact.mean()).norm():
            return quick, decay
    reordered = values(summed(basis, len(probe) // 3), decay)
    return (quick, decay) if error <= 2 * (reordered - exact).norm() else (None, 0.0)
