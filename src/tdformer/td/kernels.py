"""Kernels and softmax scores. Each maps points (..., a, d) and (..., b, d) to (..., a, b)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tdformer.support.checks import require_positive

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
        require_positive("temperature", self.temperature)

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.exp(left @ right.mT / self.temperature)


@dataclass(frozen=True)
class _RadialKernel:
    bandwidth: float = 1.0

    def __post_init__(self) -> None:
        require_positive("bandwidth", self.bandwidth)

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        # The matrix-product shortcut loses half the digits of a distance near zero.
        distance = torch.cdist(left, right, compute_mode="donot_use_mm_for_euclid_dist")
        return self._profile(distance / self.bandwidth)

    @staticmethod
    def _profile(radius: Tensor) -> Tensor:
        raise NotImplementedError


class GaussianKernel(_RadialKernel):
    """κ(s, u) = exp(−‖s − u‖² / (2 bandwidth²))."""

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        return GaussianScore(self.bandwidth)(left, right).exp()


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


@dataclass(frozen=True)
class DotProductScore:
    """g(s, u) = scale ⟨s, u⟩: the score of ordinary attention."""

    scale: float = 1.0

    def __post_init__(self) -> None:
        require_positive("scale", self.scale)

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        return (self.scale * left) @ right.mT


@dataclass(frozen=True)
class GaussianScore:
    """g(s, u) = −‖s − u‖² / (2 bandwidth²), whose softmax is the normalised Gaussian kernel."""

    bandwidth: float = 1.0

    def __post_init__(self) -> None:
        require_positive("bandwidth", self.bandwidth)

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        # Centring keeps the digits that one matrix product would otherwise lose.
        centre = left.detach().mean(dim=-2, keepdim=True)
        left, right = (left - centre) / self.bandwidth, (right - centre) / self.bandwidth
        half_left, half_right = (x.square().sum(dim=-1, keepdim=True) / 2 for x in (left, right))
        keys = torch.cat([left, -half_left, torch.ones_like(half_left)], dim=-1)
        return keys @ torch.cat([right, torch.ones_like(half_right), -half_right], dim=-1).mT
