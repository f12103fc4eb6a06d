"""Plain temporal-difference algorithms, and the kernels that they share with the models.

Transition i is (s_i, r_i, s'_i) with discount γ_i, which is 0 after a termination. Its TD error
is δ_i = r_i + γ_i v(s'_i) − v(s_i).
"""

from tdformer.td.kernel_td import kernel_td
from tdformer.td.kernels import (
    ExponentialKernel,
    GaussianKernel,
    LaplaceKernel,
    LinearKernel,
    MaternKernel,
)

__all__ = [
    "ExponentialKernel",
    "GaussianKernel",
    "LaplaceKernel",
    "LinearKernel",
    "MaternKernel",
    "kernel_td",
]
