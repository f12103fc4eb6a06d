"""Plain temporal-difference algorithms, their error measures, and kernels.

Transition i is (s_i, r_i, s'_i) with discount γ_i, which is 0 after a termination. Its TD error
is δ_i = r_i + γ_i v(s'_i) − v(s_i). A state is its vector of features.
"""

from tdformer.td.algorithms import batch_td, kernel_td, softmax_backup, softmax_td
from tdformer.td.control import q_learning
from tdformer.td.convergence import Diagonality, diagonality
from tdformer.td.kernels import (
    DotProductScore,
    ExponentialKernel,
    GaussianKernel,
    GaussianScore,
    LaplaceKernel,
    LinearKernel,
    MaternKernel,
)
from tdformer.td.measures import eun, mspbe, msve, neu
from tdformer.td.transitions import Transitions

__all__ = [
    "Diagonality",
    "DotProductScore",
    "ExponentialKernel",
    "GaussianKernel",
    "GaussianScore",
    "LaplaceKernel",
    "LinearKernel",
    "MaternKernel",
    "Transitions",
    "batch_td",
    "diagonality",
    "eun",
    "kernel_td",
    "mspbe",
    "msve",
    "neu",
    "q_learning",
    "softmax_backup",
    "softmax_td",
]
