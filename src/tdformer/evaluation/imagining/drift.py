"""How much of a policy's rollouts has drifted beyond the log, though no single column has."""

import torch
from torch import Tensor

from tdformer.settings.thresholds import LEAST_GAP

_EDGE = 0.999  # the quantile of the logged states


def share_beyond(logged: Tensor, imagined: Tensor, weights: Tensor) -> float:
    """Return the weighted share of the `imagined` states that are past the edge of the `logged`.

    Both are scaled, (N, d). The edge is the one in the direction that tells the two apart best,
    which is Fisher's discriminant. In many columns, distances to neighbours would not show it.
    """
    shares = weights / weights.sum()
    centred = logged - logged.mean(dim=0)
    covariance = centred.T @ centred / len(logged) + LEAST_GAP**2 * torch.eye(logged.shape[1])
    direction = torch.linalg.solve(covariance, shares @ imagined - logged.mean(dim=0))
    edge = (logged @ direction).quantile(_EDGE)
    return float(shares @ (imagined @ direction > edge).double())
