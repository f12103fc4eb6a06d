"""Transformers whose layers are temporal-difference updates."""

from tdformer.models.adaptive.model import AdaptiveTDTransformer
from tdformer.models.base import TDTransformer
from tdformer.models.chain_of_thought import ChainOfThoughtTDTransformer
from tdformer.models.kernel import KernelTDTransformer
from tdformer.models.linear import LinearTDTransformer
from tdformer.models.q_learning import QLearningTransformer
from tdformer.models.softmax import SoftmaxTDTransformer
from tdformer.models.standard import StandardTransformer
from tdformer.models.storing import load_models, pretrained

__all__ = [
    "AdaptiveTDTransformer",
    "ChainOfThoughtTDTransformer",
    "KernelTDTransformer",
    "LinearTDTransformer",
    "QLearningTransformer",
    "SoftmaxTDTransformer",
    "StandardTransformer",
    "TDTransformer",
    "load_models",
    "pretrained",
]
