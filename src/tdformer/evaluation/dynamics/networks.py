"""Small networks, one for each fold, that run as one batched product and stop by held-out loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from tdformer._progress import progress_bar
from tdformer.evaluation.core.settings import Settings

# From outputs (members, rows, outputs) and those rows' indices, to each member's loss.
Loss = Callable[[Tensor, Tensor], Tensor]

_ROWS_AT_ONCE = 2048
_WIDEST_TURN = 160
_MOMENTUM, _MEMORY = 0.9, 0.97


@dataclass(frozen=True, eq=False)
class Ensemble:
    """ReLU networks. Each layer is (members, inputs + 1, outputs), with the bias last."""

    layers: tuple[Tensor, ...]

    @classmethod
    def drawn(cls, members: int, sizes: list[int], settings: Settings) -> "Ensemble":
        """They start out by answering 0, so that one that learns nothing changes nothing."""
        rng = settings.rng(7)
        layers = [rng.normal(0, a**-0.5, (members, a + 1, b)) for a, b in pairwise(sizes)]
        layers[-1] *= 0
        return cls(tuple(torch.from_numpy(x).float().to(settings.device) for x in layers))

    def __call__(self, inputs: Tensor) -> Tensor:
        """From (members, N, inputs), or (N, inputs) for all alike, to (members, N, outputs)."""
        if inputs.shape[-2] > _ROWS_AT_ONCE:
            return torch.cat([self(part) for part in inputs.split(_ROWS_AT_ONCE, dim=-2)], dim=1)
        hidden = inputs.expand(len(self.layers[0]), -1, -1)
        for depth, layer in enumerate(self.layers):
            weight, bias = layer.split([layer.shape[1] - 1, 1], dim=1)
            hidden = torch.baddbmm(bias, hidden.relu_() if depth else hidden, weight)
        return hidden


class _Soap:
    """Adam in the eigenbasis of a layer's gradient covariances (SOAP; Vyas et al., 2024).

    On smooth regressions it needs several times fewer steps than Adam does. The side of a layer
    that is as wide as hundreds of columns keeps its own basis, since turning it would cost most.
    """

    def __init__(self, layer: Tensor, refresh: int) -> None:
        self._layer, self._refresh, self._steps = layer, refresh, 0
        sizes = {side: layer.shape[side] for side in (1, 2) if layer.shape[side] <= _WIDEST_TURN}
        self._bases = {k: torch.eye(n).to(layer).repeat(len(layer), 1, 1) for k, n in sizes.items()}
        self._covariances = {side: 0 * basis for side, basis in self._bases.items()}
        self._mean, self._square = torch.zeros_like(layer), torch.zeros_like(layer)

    @torch.no_grad()
    def step(self, gradient: Tensor, rate: float, decay: float) -> None:
        self._steps = steps = self._steps + 1
        if steps % 4 == 0:
            for side, covariance in self._covariances.items():
                rows = gradient.transpose(1, side)
                covariance.baddbmm_(rows, rows.mT, beta=0.95)
        if steps % self._refresh == 0 or steps in (4, 12, 24):
            self._turn()
        turned = _turned(gradient, self._bases)
        self._mean.lerp_(turned, 1 - _MOMENTUM)
        self._square.mul_(_MEMORY).addcmul_(turned, turned, value=1 - _MEMORY)
        unbiased = rate * (1 - _MEMORY**steps) ** 0.5 / (1 - _MOMENTUM**steps)
        direction = self._mean / self._square.sqrt().add_(1e-8)
        direction = _turned(direction, {side: basis.mT for side, basis in self._bases.items()})
        self._layer.mul_(1 - rate * decay).sub_(direction, alpha=unbiased)

    def _turn(self) -> None:
        """The moments are carried into the new basis."""
        new = {k: torch.linalg.eigh(x.double())[1].float() for k, x in self._covariances.items()}
        change, self._bases = {side: self._bases[side].mT @ new[side] for side in new}, new
        self._mean = _turned(self._mean, change)
        self._square = _turned(self._square, {side: x.square() for side, x in change.items()})


def _turned(layer: Tensor, bases: dict[int, Tensor]) -> Tensor:
    for side, basis in bases.items():
        layer = basis.mT @ layer if side == 1 else layer @ basis
    return layer


@torch.inference_mode(False)
def trained(
    title: str,
    inputs: Tensor,
    fold: Tensor,
    sizes: list[int],
    loss: Loss,
    steps: int,
    settings: Settings,
) -> Ensemble:
    """Member k never sees fold k, and keeps the weights that did best there.

    `sizes` are those of the layers after the inputs. `fold` is on the CPU.
    """
    tuning, rng = settings.tuning, settings.rng(8)
    members, every = range(tuning.folds), np.arange(len(fold))
    inside = [fold.numpy() == k for k in members]
    own = [every[~rows] if not rows.all() else every for rows in inside]
    apart = [rng.permutation(every[rows] if rows.any() else every) for rows in inside]
    count = min(max(map(len, apart)), tuning.probes)
    held_out = torch.from_numpy(np.stack([np.resize(rows, count) for rows in apart]))

    network = Ensemble.drawn(len(members), [inputs.shape[1], *sizes], settings)
    average, best = (Ensemble(tuple(x.clone() for x in network.layers)) for _ in range(2))
    optimisers = [_Soap(x.requires_grad_(), tuning.basis_steps) for x in network.layers]
    lowest = loss(best(inputs[held_out]), held_out)
    totals = [float(lowest.mean())]
    with progress_bar(title, steps, settings.progress) as advance:
        for step in range(1, steps + 1):
            rows = torch.from_numpy(np.stack([rng.choice(x, tuning.batch_rows) for x in own]))
            with torch.enable_grad():
                total = loss(network(inputs[rows]), rows).sum()
                gradients = torch.autograd.grad(total, network.layers)
            rate = tuning.learning_rate * min(step / tuning.check_steps, 1, 2 - 2 * step / steps)
            for optimiser, gradient in zip(optimisers, gradients, strict=True):
                optimiser.step(gradient, rate, tuning.weight_decay)
            for mean, layer in zip(average.layers, network.layers, strict=True):
                mean.lerp_(layer.detach(), 1 / math.sqrt(step))
            advance(1)
            if step % tuning.check_steps:
                continue
            losses = loss(average(inputs[held_out]), held_out)
            for kept, mean in zip(best.layers, average.layers, strict=True):
                kept.copy_(mean.where((losses < lowest)[:, None, None], kept))
            totals.append(float((lowest := lowest.fmin(losses)).mean()))
            # Progress slows as training goes on, so the patience grows with it.
            patience = max(tuning.patience, len(totals) // 4)
            if len(totals) > patience and totals[-1 - patience] - totals[-1] < tuning.least_gain:
                break
    return best
