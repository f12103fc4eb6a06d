"""Transformers whose layers are temporal-difference updates."""

from tdformer.models.kernel_transformer import KernelTDTransformer

__all__ = ["KernelTDTransformer"]
