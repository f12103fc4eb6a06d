"""The second pass, for continuous states."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.context import FOLDS, Context
from tdformer.evaluation.cross_fit import summed_features
from tdformer.evaluation.decorrelation import Decorrelation
from tdformer.evaluation.fitting import ChosenKernel
from tdformer.evaluation.fixed_point import solve_values
from tdformer.evaluation.kernel_space import KernelFeatures, KernelSpace
from tdformer.evaluation.moments import Moments, RunningMoments
from tdformer.evaluation.piecewise.tokens import Dealer, Tokens
from tdformer.logs.streaming.pieces import Piece

_ROWS_FOR_FLOAT32 = 200_000
_PROBE = 8000
_LEADING_CENTRES = (64, 256)
_TOLERANCE = 1e-3  # of the spread of the values


@dataclass(frozen=True)
class KernelSums:
    """`starts` and `tails` are the summed features of the episodes' `Anchors`."""

    moments: Moments
    starts: Tensor
    tails: Tensor

    def __add__(self, other: "KernelSums") -> "KernelSums":
        moments = self.moments.map(torch.add, other.moments)
        return KernelSums(moments, self.starts + other.starts, self.tails + other.tails)

    def after(self, earlier: "KernelSums") -> "KernelSums":
        """The earlier sums become a further fold, which is never held out."""
        moments = self.moments.map(lambda new, old: torch.cat([new, old]), earlier.moments)
        return KernelSums(moments, self.starts + earlier.starts, self.tails + earlier.tails)

    def without_folds(self) -> "KernelSums":
        return replace(self, moments=self.moments.map(lambda x: x.sum(dim=0, keepdim=True)))


def kernel_sums(
    dealer: Dealer, kernel: ChosenKernel, mixing: Decorrelation | None, pieces: Iterable[Piece]
) -> KernelSums:
    horizon, device = dealer.settings.stages, dealer.settings.device
    running = RunningMoments(kernel.basis, kernel.trace, bool(horizon), FOLDS, device, mixing)
    features = KernelFeatures(kernel.basis.to(device), kernel.trace)
    starts, tails = (torch.zeros(features.size, horizon or 1, dtype=torch.float64) for _ in "st")
    for tokens in (Tokens(piece, dealer) for piece in pieces):
        tokens.context = tokens.context.with_states(kernel.scaler(tokens.context.states))
        running.add(tokens.context)
        starts += summed_features(features, tokens.starts, horizon)
        tails += summed_features(features, tokens.tails, horizon)
    return KernelSums(running.result(), starts, tails)


def quickest_safe_mixing(
    kernel: ChosenKernel, sample: Context, horizon: int | None, rows: int, rng: np.random.Generator
) -> Decorrelation | None:
    """One with which float32 gives float64's values on a probe. None if float64 has to be used."""
    if rows < _ROWS_FOR_FLOAT32:
        return None
    probe = sample.sample(_PROBE, rng)
    probe = replace(probe, fold_edges=(0, len(probe)))
    # Rounding errors add up like noise. This decay stands to the probe's as the real one to all.
    decay = kernel.decay * (len(probe) / rows) ** 0.5

    def values(mixing: Decorrelation | None) -> Tensor:
        running = RunningMoments(kernel.basis, kernel.trace, bool(horizon), 1, probe.device, mixing)
        running.add(probe)
        space = KernelSpace(kernel.basis.to(probe.states.device), 0, decay, running.result())
        return space.read(probe.states, solve_values(space.equations(), horizon)[:, -1])

    exact = values(None)
    for count in _LEADING_CENTRES:
        mixing = Decorrelation.fit(kernel.basis, probe.states, count)
        error = (values(mixing) - exact).square().mean().sqrt()
        if error <= _TOLERANCE * exact.std():
            return mixing
    return None
