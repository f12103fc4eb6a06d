"""Small networks, each without one fold, that run as one product and stop by held-out loss."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdformer.settings.arguments import Settings
from tdformer.support.devices import moved
from tdformer.support.progress import progress_bar

# From outputs (members, rows, outputs) and those rows' indices, to each member's loss.
Loss = Callable[[Tensor, Tensor], Tensor]

_ROWS_AT_ONCE = 2048
_WIDEST_TURN = 160
_MOST_CHECKS = 60
_LEAST_SHARE = 0.1  # of the steps, when training goes on; fewer would not regain what they stir up
_MOMENTUM, _MEMORY = 0.9, 0.97


@dataclass(frozen=True, eq=False)
class Ensemble:
    """An ensemble is several ReLU networks.

    Each layer is (members, inputs + 1, outputs), with the bias last.
    """

    layers: tuple[Tensor, ...]

    @classmethod
    def drawn(cls, members: int, sizes: list[int], settings: Settings) -> "Ensemble":
        """Draw new networks.

        They start out by answering 0, so that one that learns nothing changes nothing.
        """
        rng = settings.rng(7)
        layers = [rng.normal(0, a**-0.5, (members, a + 1, b)) for a, b in pairwise(sizes)]
        layers[-1] *= 0
        return cls(tuple(torch.from_numpy(x).float().to(settings.device) for x in layers))

    @property
    def members(self) -> int:
        return len(self.layers[0])

    @property
    def width(self) -> int:
        """Return the number of the networks' inputs."""
        return self.layers[0].shape[1] - 1

    @property
    def shapes(self) -> list[torch.Size]:
        return [layer.shape for layer in self.layers]

    def __call__(self, inputs: Tensor) -> Tensor:
        """Map (members, N, inputs), or (N, inputs) for all alike, to (members, N, outputs)."""
        if inputs.shape[-2] > _ROWS_AT_ONCE:
            return torch.cat([self(part) for part in inputs.split(_ROWS_AT_ONCE, dim=-2)], dim=1)
        hidden = inputs.expand(self.members, -1, -1)
        for depth, layer in enumerate(self.layers):
            weight, bias = layer.split([layer.shape[1] - 1, 1], dim=1)
            hidden = torch.baddbmm(bias, hidden.relu_() if depth else hidden, weight)
        return hidden


class _Soap:
    """SOAP is Adam in the eigenbasis of a layer's gradient covariances (Vyas et al., 2024).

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


class Trained(NamedTuple):
    """A trained network comes with the held-out `loss` that it reached."""

    network: Ensemble
    loss: float


@dataclass(frozen=True)
class Problem:
    """A problem is what a network learns. Its `name` is also its key in stored files.

    Attributes:
        fold: that of each row of the `inputs`, on the CPU.
        sizes: those of the layers after the inputs.
        work: the most steps, added up over the members.
        judge: a further held-out loss of each member, which counts as much as the first.
    """

    name: str
    inputs: Tensor
    fold: Tensor
    sizes: list[int]
    loss: Loss
    work: int
    judge: Callable[[Ensemble], Tensor] | None = None


Train = Callable[[Problem], Ensemble]


@dataclass(frozen=True, eq=False)
class Trainer:
    """A trainer makes all the networks of a fit, and keeps them in `trained`.

    Attributes:
        earlier: those of a fit to the first rows of this log. Others than these start afresh.
        new_share: the share of the rows that came after those. At 0 they are taken as they are.
        prefix: sets its networks' names apart from those of another fit that shares `trained`.
    """

    settings: Settings
    earlier: Mapping[str, Trained] = field(default_factory=dict)
    new_share: float = 0.0
    trained: dict[str, Trained] = field(default_factory=dict)
    prefix: str = ""

    def known(self, name: str) -> Trained | None:
        return self.earlier.get(self.prefix + name)

    def __call__(self, problem: Problem, members: int) -> Ensemble:
        settings, steps, found = self.settings, problem.work // members, None
        network = Ensemble.drawn(members, [problem.inputs.shape[1], *problem.sizes], settings)
        if (old := self.known(problem.name)) and old.network.shapes == network.shapes:
            network, share = moved(old.network, settings.device), max(self.new_share, _LEAST_SHARE)
            found = Trained(network, old.loss)
            if self.new_share:
                found = _trained(problem, network, math.ceil(share * steps), share**0.5, settings)
        # New rows may be unlike the old, or have changed how the columns are scaled.
        if not (found and old and found.loss <= old.loss + settings.tuning.relearning):
            found = _trained(problem, network, steps, 1, settings)
        self.trained[self.prefix + problem.name] = found
        return found.network


@torch.inference_mode(False)
def _trained(
    problem: Problem, start: Ensemble, steps: int, pace: float, settings: Settings
) -> Trained:
    """Train an ensemble.

    Member k never trains on fold k, and keeps the weights that did best there.

    The rate is level until the loss there levels off or half of the steps are done. It then falls
    to 0 over as many steps again.
    """
    tuning, rng, inputs, loss = settings.tuning, settings.rng(8), problem.inputs, problem.loss
    every = np.arange(len(problem.fold))
    inside = [problem.fold.numpy() == k for k in range(start.members)]
    own = [every[~rows] if not rows.all() else every for rows in inside]
    apart = [rng.permutation(every[rows] if rows.any() else every) for rows in inside]
    count = min(max(map(len, apart)), tuning.probes)
    held_out = torch.from_numpy(np.stack([np.resize(rows, count) for rows in apart]))

    def judged(network: Ensemble) -> Tensor:
        losses = loss(network(inputs[held_out]), held_out)
        return (losses + problem.judge(network)) / 2 if problem.judge else losses

    network, average, best = (Ensemble(tuple(x.clone() for x in start.layers)) for _ in range(3))
    optimisers = [_Soap(x.requires_grad_(), tuning.basis_steps) for x in network.layers]
    lowest, step, between = judged(best), 0, max(tuning.check_steps, steps // _MOST_CHECKS)
    totals, half = [float(lowest.mean())], steps / 2
    with progress_bar(f"Fitting the {problem.name}", steps, settings.progress) as advance:
        while (step := step + 1) <= 2 * half:
            rows = torch.from_numpy(np.stack([rng.choice(x, tuning.batch_rows) for x in own]))
            with torch.enable_grad():
                total = loss(network(inputs[rows]), rows).sum()
                gradients = torch.autograd.grad(total, network.layers)
            rate = pace * tuning.learning_rate * min(step / tuning.check_steps, 1, 2 - step / half)
            for optimiser, gradient in zip(optimisers, gradients, strict=True):
                optimiser.step(gradient, rate, tuning.weight_decay)
            for mean, layer in zip(average.layers, network.layers, strict=True):
                mean.lerp_(layer.detach(), 1 / math.sqrt(step))
            advance(1)
            if step % between and step < 2 * half:
                continue
            losses = judged(average)
            for kept, mean in zip(best.layers, average.layers, strict=True):
                kept.copy_(mean.where((losses < lowest)[:, None, None], kept))
            totals.append(float((lowest := lowest.fmin(losses)).mean()))
            # Progress slows as training goes on, so the patience grows with it.
            patience = max(tuning.patience, len(totals) // 4)
            if len(totals) > patience and totals[-1 - patience] - totals[-1] < tuning.least_gain:
                # A lower rate gains nothing where noise is all that is left.
                if totals[len(totals) // 2] - totals[-1] < tuning.least_gain:
                    break
                half = min(half, step)
    return Trained(best, totals[-1])
