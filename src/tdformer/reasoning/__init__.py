"""Sparse Boolean functions learned through a chain of thought, by RL and by fine-tuning.

Bits are ±1. A *sequence* is the d inputs followed by the k − 1 tokens of the chain. Scores,
attention and gradients have a row for each position and a column for each token.
"""

from tdformer.reasoning.gates import AND, OR, PARITY, Gate
from tdformer.reasoning.gradients import Gradient, critical_component, gradient
from tdformer.reasoning.learnability import Separation, separation
from tdformer.reasoning.learners import PolicyGradient, Supervised
from tdformer.reasoning.model import BooleanTransformer
from tdformer.reasoning.task import BooleanTask
from tdformer.reasoning.training import History, SignUpdate, train

__all__ = [
    "AND",
    "OR",
    "PARITY",
    "BooleanTask",
    "BooleanTransformer",
    "Gate",
    "Gradient",
    "History",
    "PolicyGradient",
    "Separation",
    "SignUpdate",
    "Supervised",
    "critical_component",
    "gradient",
    "separation",
    "train",
]
