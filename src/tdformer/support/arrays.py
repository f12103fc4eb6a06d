"""For loops of tiny operations: on the CPU, a call costs several times less in NumPy than in torch.

Code that takes an `Array` uses only what the two libraries spell alike.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any


def as_array(tensor: Tensor) -> Array:
    """A view of the same memory, with no gradient."""
    return tensor.detach().numpy() if tensor.is_cpu else tensor.detach()


def library_of(array: Array) -> Any:
    return torch if isinstance(array, Tensor) else np
