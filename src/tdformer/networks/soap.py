"""SOAP: Adam in the eigenbasis of a layer's gradient covariances (Vyas et al., 2024).

On smooth regressions it needs several times fewer steps than Adam does.
"""

import torch
from torch import Tensor

_MOMENTUM = 0.9
_SQUARES_KEPT = 0.97  # the decay of the second moments
_COVARIANCE_KEPT = 0.95
_STEPS_PER_COVARIANCE = 4
_STEPS_PER_BASIS = 50  # the eigendecompositions then take a tenth of the time
_EARLY_BASES = (4, 12, 24)  # the covariances change fastest at first
_WIDEST_TURN = 160  # a wider side keeps its own basis, since turning it would cost most
_INPUT_SIDE, _OUTPUT_SIDE = 1, 2


class Soap:
    """It updates one layer, (members, inputs + 1, outputs), in place."""

    def __init__(self, layer: Tensor) -> None:
        self._layer = layer
        self._steps = 0
        self._bases = {
            side: torch.eye(layer.shape[side]).to(layer).repeat(len(layer), 1, 1)
            for side in (_INPUT_SIDE, _OUTPUT_SIDE)
            if layer.shape[side] <= _WIDEST_TURN
        }
        self._inverses = _transposed(self._bases)
        self._covariances = {side: torch.zeros_like(basis) for side, basis in self._bases.items()}
        self._mean = torch.zeros_like(layer)
        self._squares = torch.zeros_like(layer)

    def step(self, gradient: Tensor, rate: float, weight_decay: float) -> None:
        self._steps += 1
        if self._steps % _STEPS_PER_COVARIANCE == 0:
            for side, covariance in self._covariances.items():
                rows = gradient.transpose(1, side)
                covariance.baddbmm_(rows, rows.mT, beta=_COVARIANCE_KEPT)
        if self._steps % _STEPS_PER_BASIS == 0 or self._steps in _EARLY_BASES:
            self._change_bases()

        turned = _turned(gradient, self._bases)
        self._mean.lerp_(turned, 1 - _MOMENTUM)
        self._squares.mul_(_SQUARES_KEPT).addcmul_(turned, turned, value=1 - _SQUARES_KEPT)
        direction = (self._squares + 1e-16).rsqrt_().mul_(self._mean)
        start_up = (1 - _SQUARES_KEPT**self._steps) ** 0.5 / (1 - _MOMENTUM**self._steps)
        self._layer.mul_(1 - rate * weight_decay)
        self._layer.sub_(_turned(direction, self._inverses), alpha=rate * start_up)

    def _change_bases(self) -> None:
        """Take the covariances' eigenvectors as the bases, and carry the moments into them."""
        bases = {
            side: torch.linalg.eigh(covariance.double())[1].float()
            for side, covariance in self._covariances.items()
        }
        changes = {side: self._inverses[side] @ basis for side, basis in bases.items()}
        self._mean = _turned(self._mean, changes)
        self._squares = _turned(self._squares, {side: x.square() for side, x in changes.items()})
        self._bases = bases
        self._inverses = _transposed(bases)


def _turned(layer: Tensor, bases: dict[int, Tensor]) -> Tensor:
    if _INPUT_SIDE in bases:
        layer = torch.bmm(bases[_INPUT_SIDE].mT, layer)
    if _OUTPUT_SIDE in bases:
        layer = torch.bmm(layer, bases[_OUTPUT_SIDE])
    return layer


def _transposed(bases: dict[int, Tensor]) -> dict[int, Tensor]:
    return {side: basis.mT for side, basis in bases.items()}
