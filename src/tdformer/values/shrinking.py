"""The penalty of a large log, chosen by Stein's unbiased risk estimate (SURE).

The kernel is set on a sample. A far larger log pins down what the sharp heads can fit, and what is
then left to the broad ones may be only noise. Held-out returns are too noisy to show that. But let
v₀ be the values under the first penalty, taken as unbiased, and v those under a stronger one. Then

    E |v − truth|² = E |v − v₀|² − Var(v − v₀) + Var(v),

and the folds give both variances. Squares are means over some probe states.
"""

from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.settings.thresholds import NOTABLE
from tdformer.values.features.nystrom import Nystrom
from tdformer.values.sums import DenseSolution
from tdformer.values.td_layers import Probes

_STEP = 30.0  # by which amplitudes fall at a time; the risk changes slowly with them
_MOST_STEPS = 3  # which leave next to nothing of a head
_MOST_MOVE = 0.25  # of an estimate's standard error, so that its interval still holds


def best_amplitudes(
    solution: DenseSolution, probes: Probes, functionals: Tensor
) -> tuple[DenseSolution, Tensor]:
    """Return the solution of least risk, and the factors (heads,) on its heads' amplitudes.

    The broad heads are turned down first, and then all. The solution is the logging policy's,
    without a horizon. The estimates of the `functionals`, (m, estimates), hardly move.
    """
    sizes = cast(Nystrom, solution.design).heads.sizes
    amplitudes = torch.ones(len(sizes), dtype=torch.float64)
    if sum(solution.can_hold_out) < 2:
        return solution, amplitudes

    first = best = _Trial.of(solution, probes, functionals)
    broad_heads = [0, len(sizes) - 1]  # the first head and its softer copy
    for heads in (broad_heads, list(range(len(sizes)))):
        for _ in range(_MOST_STEPS):
            lowered = amplitudes.clone()
            lowered[heads] /= _STEP
            trial = _Trial.of(_with_amplitudes(solution, sizes, lowered), probes, functionals)
            if not (trial.risk(first) < best.risk(first) - NOTABLE and trial.agrees_with(first)):
                break
            best, amplitudes = trial, lowered
    return best.solution, amplitudes


def _with_amplitudes(
    solution: DenseSolution, sizes: tuple[int, ...], amplitudes: Tensor
) -> DenseSolution:
    """Each head has a block of the penalty, which is inverse to its amplitude."""
    by_key = pad(amplitudes.repeat_interleave(torch.tensor(sizes)), (0, 1), value=1)
    return replace(solution, penalty=solution.penalty / by_key.to(solution.penalty)[:, None])


@dataclass(frozen=True)
class _Trial:
    """A trial is a solution's `values` at the probes and its `estimates`, each (n, amounts).

    Their `noise` has one more dimension, for the folds, along which squares add up to variances.
    """

    solution: DenseSolution
    values: Tensor
    value_noise: Tensor
    estimates: Tensor
    estimate_noise: Tensor

    @classmethod
    def of(cls, solution: DenseSolution, probes: Probes, functionals: Tensor) -> "_Trial":
        weights = solution.by_amount[..., 0]
        noise = _noise(solution)
        # As they are reported: with what the decay took off them put back, to first order.
        restored = weights + solution.whole.solve(solution.decay * (solution.penalty @ weights))
        return cls(
            solution=solution,
            values=probes.read(weights),
            value_noise=probes.read(noise.flatten(1)).unflatten(1, noise.shape[1:]),
            estimates=functionals.T @ restored,
            estimate_noise=(functionals.T @ noise.flatten(1)).unflatten(1, noise.shape[1:]),
        )

    def risk(self, first: "_Trial") -> float:
        """Return the estimated squared error over the first trial's, as a mean over amounts."""
        gap = (self.values - first.values).square().mean(dim=0)
        squared_bias = gap - _variance(self.value_noise - first.value_noise)
        ratios = (squared_bias + _variance(self.value_noise)) / _variance(first.value_noise)
        return float(ratios.nanmean())

    def agrees_with(self, first: "_Trial") -> bool:
        moves = (self.estimates - first.estimates).abs()
        return bool((moves <= _MOST_MOVE * first.estimate_noise.norm(dim=2)).all())


def _noise(solution: DenseSolution) -> Tensor:
    """Return how far each fold pulls the weights, (m, amounts, folds): a linearised jackknife."""
    sums = solution.sums
    updates = sums.rewards - sums.gram @ solution.by_amount[..., 0]
    folds = [fold for fold, is_there in enumerate(solution.can_hold_out) if is_there]
    by_fold = torch.stack([updates[fold] for fold in folds], dim=2)
    by_fold = by_fold - by_fold.mean(dim=2, keepdim=True)
    pulls: Tensor = solution.whole.solve(by_fold.flatten(1)).unflatten(1, by_fold.shape[1:])
    return pulls * float((len(folds) / (len(folds) - 1)) ** 0.5)


def _variance(noise: Tensor) -> Tensor:
    """Return each amount's mean variance, from noise (n, amounts, folds)."""
    return noise.square().sum(dim=2).mean(dim=0)
