"""Transformers whose layers are temporal-difference updates."""

from tdformer.models.base import TDTransformer
from tdformer.models.chain_of_thought import ChainOfThoughtTDTransformer
from tdformer.models.kernel import KernelTDTransformer
from tdformer.models.linear import LinearTDTransformer
from tdformer.models.softmax import SoftmaxTDTransformer
from tdformer.models.storing import load_models

__all__ = [
    "ChainOfThoughtTDTransformer",
    "KernelTDTransformer",
    "LinearTDTransformer",
    "SoftmaxTDTransformer",
    "TDTransformer",
    "load_models",
]
