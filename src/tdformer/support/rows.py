"""Equal rows of a matrix."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def row_keys(states: Tensor) -> NDArray[np.void]:
    """Each row as one item that can be sorted and searched for."""
    # Adding zero turns −0.0 into 0.0, so that equal rows have equal bytes.
    cells = np.ascontiguousarray(
        states.numpy() + 0.0 if states.shape[1] else states.new_zeros(len(states), 1)
    )
    return cells.view(f"V{cells.shape[1] * cells.itemsize}").ravel()


def distinct(states: Tensor) -> tuple[Tensor, Tensor]:
    """The first row of each kind, and each row's kind.

    They are in order of first appearance, which unlike sorted order does not depend on units.
    """
    _, first, kind = np.unique(row_keys(states), return_index=True, return_inverse=True)
    return torch.from_numpy(np.sort(first)), torch.from_numpy(first.argsort().argsort()[kind])


def shuffled_distinct(rows: Tensor, most: int, rng: np.random.Generator) -> Tensor:
    some = rows[torch.from_numpy(rng.permutation(len(rows))[:most])]
    return some[distinct(some.cpu())[0]]
