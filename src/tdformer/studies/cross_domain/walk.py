"""This module defines a walk on a square, and the exact return of any policy for it."""

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import spsolve
from torch import Tensor

GAMMA, GRID = 0.9, 41
_STRIDE = 0.15  # three of the grid's spacings, so that a walk that starts on the grid stays on it


def successors(states: Tensor) -> Tensor:
    """Return the states after each of the four moves, (..., 4, 2)."""
    moves = _STRIDE * torch.tensor([[1, 0], [-1, 0], [0, 1], [0, -1]]).double()
    return (states[..., None, :] + moves).clamp(-1, 1)


def grid() -> Tensor:
    """Return evenly spaced states, (GRID², 2). The origin is the middle one."""
    return torch.cartesian_prod(*[torch.linspace(-1, 1, GRID, dtype=torch.float64)] * 2)


def share_of_gain(values: Tensor, rewards: Tensor, may_stop: bool = False) -> float:
    """Return what a greedy step on `values` gains, as a share of what one on the truth gains.

    A gain is the rise in the exact return over that of random moves, averaged over the grid.

    Args:
        values: an estimate, on the grid, of the value of random moves.
        rewards: the reward for leaving each state of the grid.
        may_stop: a fifth action takes the state's reward and ends the walk.
    """
    cells = ((successors(grid()).numpy() + 1) * (GRID - 1) / 2).round().astype(int)
    reached = cells @ [GRID, 1]

    def returns(chances: np.ndarray) -> np.ndarray:
        left = np.arange(GRID**2).repeat(4)
        moves = sparse.csc_array((chances.ravel(), (left, reached.ravel())), (GRID**2, GRID**2))
        return np.asarray(spsolve(sparse.eye(GRID**2).tocsc() - GAMMA * moves, rewards.numpy()))

    truth = returns(np.full(reached.shape, 0.25))

    def gain(estimate: np.ndarray) -> float:
        ahead = estimate[reached]
        chances = np.eye(4)[ahead.argmax(axis=1)]
        if may_stop:
            chances[ahead.max(axis=1) < 0] = 0
        return float((returns(chances) - truth).mean())

    return gain(values.numpy()) / gain(truth)
