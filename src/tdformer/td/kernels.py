"""Attention non-linearities. Each maps points (..., a, d) and (..., b, d) to scores (..., a, b)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tdformer._messages import InputError

Kernel = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class LinearKernel:
    """κ(s, u) = ⟨s, u⟩, which gives the linear transformer."""

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right.mT


@dataclass(frozen=True)
class ExponentialKernel:
    """κ(s, u) = exp(⟨s, u⟩ / temperature): softmax attention without its normalisation."""

    temperature: float = 1.0

    def __post_init__(self) -> None:
        _require_positive("temperature", self.temperature)

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.exp(left @ right.mT / self.temperature)


@dataclass(frozen=True)
class _RadialKernel:
    bandwidth: float = 1.0

    def __post_init__(self) -> None:
        _require_positive("bandwidth", self.bandwidth)

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        # The matrix-product shortcut loses half the digits of a distance near zero.
        distance = torch.cdist(left, right, compute_mode="donot_use_mm_for_euclid_dist")
        return self._profile(distance / self.bandwidth)

    @staticmethod
    def _profile(radius: Tensor) -> Tensor:
        raise NotImplementedError


class GaussianKernel(_RadialKernel):
    """κ(s, u) = exp(−‖s − u‖² / (2 bandwidth²))."""

    @staticmethod
    def _profile(radius: Tensor) -> Tensor:
        return torch.exp(-0.5 * radius.square())


class LaplaceKernel(_RadialKernel):
    """κ(s, u) = exp(−‖s − u‖ / bandwidth)."""

    @staticmethod
    def _profile(radius: Tensor) -> Tensor:
        return torch.exp(-radius)


class MaternKernel(_RadialKernel):
    """κ(s, u) = (1 + ρ) exp(−ρ) with ρ = ‖s − u‖ / bandwidth: Matérn 3/2, as `evaluate` uses."""

    @staticmethod
    def _profile(radius: Tensor) -> Tensor:
        return (1 + radius) * torch.exp(-radius)


def _require_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise InputError(f"The kernel's {name} is {value}. Give a positive, finite number.")
