"""A coarse value that cannot run wild: follow the logged transitions most like the policy's.

It only averages real rewards, so it is biased by smoothing but never extrapolates.
"""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from tdformer.evaluation.offpolicy.actions import Actions, Choice, ContinuousActions

_FOLLOWED = 3  # transitions for each action
_FARTHEST = 0.25  # the last neighbour counts as if its action were this much further off
_MOST_STEPS = 2000


def followed(nearest: Tensor, taken: Tensor, actions: Actions, choice: Choice) -> csr_array:
    """The chance of going on along each logged transition, from states with those neighbours."""
    theirs, count = taken[nearest], nearest.shape[1]
    if isinstance(actions, ContinuousActions):
        assert choice.draws is not None
        gaps = torch.cdist(actions.scaled(choice.draws), actions.scaled(theirs))
        gaps += _FARTHEST * torch.arange(count) / count
        best = gaps.topk(min(_FOLLOWED, count), largest=False).indices.flatten(1)
        chances = torch.zeros_like(gaps[:, 0]).scatter_add_(
            1, best, torch.ones(best.shape).double()
        )
    else:
        seen, place = torch.zeros_like(choice.mean), torch.zeros(theirs.shape, dtype=torch.float64)
        for k in range(count):
            place[:, k] = seen.gather(1, theirs[:, k, None])[:, 0]
            seen.scatter_add_(1, theirs[:, k, None], torch.ones_like(seen[:, :1]))
        chances = (choice.mean / seen.clamp(1, _FOLLOWED)).gather(1, theirs) * (place < _FOLLOWED)
        chances[:, 0] += (1 - chances.sum(dim=1)).clamp(min=0)  # for actions that none took
    rows, columns = chances.nonzero().T
    shares = (chances / chances.sum(dim=1, keepdim=True))[rows, columns]
    cells = (rows.numpy(), nearest[rows, columns].numpy())
    return csr_array((shares.numpy(), cells), (len(nearest), len(taken)))


def stitched_values(
    onward: csr_array, rewards: Tensor, discounts: Tensor, horizon: int | None
) -> Tensor:
    """Of each transition, where `onward` goes on from its next state. NaN if they never settle."""
    paid, gammas = rewards.numpy(), discounts.numpy()
    values = np.zeros_like(paid)
    for _ in range(horizon or _MOST_STEPS):
        values, before = paid + gammas * (onward @ values), values
        if not horizon and np.abs(values - before).max() <= 1e-3 * np.abs(paid).max():
            return torch.from_numpy(values)
    return torch.from_numpy(values if horizon else values * np.nan)
