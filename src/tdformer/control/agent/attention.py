"""Kernel attention over a context, with its keys, metric and decay set by that context."""

import numpy as np
import torch
from torch import Tensor

from tdformer.control.agent.tuning import TUNING
from tdformer.models.adaptive.heads import Heads, spread_out
from tdformer.values.features.nystrom import with_bandwidth

_CANDIDATES = 10  # states for each key, from which those are drawn
_DECAYS = torch.logspace(-9, 1, 21, dtype=torch.float64)  # for each row
_FLOOR = 1e-3  # the least share of the mean slope that any direction gets


def heads_over(
    states: Tensor, metric: Tensor, keys: int, width: float, rng: np.random.Generator
) -> Heads:
    """One head, whose keys are spread over the states."""
    pool = some(states, _CANDIDATES * keys, rng).double()
    metric = with_bandwidth(metric, pool, width)
    return Heads.single(metric, pool[spread_out(pool @ metric, keys, rng)])


def some(rows: Tensor, most: int, rng: np.random.Generator) -> Tensor:
    return rows[torch.from_numpy(rng.permutation(len(rows))[:most])]


def nearest(states: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """The squared distance to the nearest key, and its index."""
    gaps = torch.addmm(keys.square().sum(dim=1), states, keys.T, alpha=-2)
    index = torch.from_numpy(gaps.numpy().argmin(axis=1))  # ten times faster than torch's
    return (states - keys[index]).square().sum(dim=1).clamp(min=1e-12), index


def gram(features: Tensor) -> Tensor:
    """ΦᵀΦ in float64. NumPy uses its symmetry, which halves the work."""
    rows = features.double().numpy()
    return torch.from_numpy(rows.T @ rows)


def slopes(heads: Heads, states: Tensor, weights: Tensor) -> Tensor:
    """The gradient of each function φᵀw at each state, (functions, N, d)."""
    return heads.gradients(states.double(), weights.double()) @ heads.metric.T


def metric_along(products: Tensor) -> Tensor:
    """Directions count as a power of the gradients' mean outer product (Radhakrishnan, 2024)."""
    sizes, directions = torch.linalg.eigh(products)
    sizes = (sizes / sizes.mean()).nan_to_num(1).clamp(min=0) + _FLOOR
    metric: Tensor = directions * sizes**TUNING.sharpness
    return metric


class Ridge:
    """Weighted ridge regressions on one design, whose penalty is the identity.

    Each is where regression layers over the context would come to rest.
    """

    def __init__(self, design: Tensor, weights: Tensor) -> None:
        self._design = design
        self._weights = weights[:, None]
        sizes, self._directions = torch.linalg.eigh(gram(self._weights.sqrt() * design))
        self._sizes = sizes.clamp(min=0)[:, None]

    def solve(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Weights and fitted values. Generalised cross-validation picks each output's decay."""
        count = len(targets)
        sizes = self._sizes
        along = self._directions.T @ (self._design.T @ (self._weights * targets))
        inverse = 1 / (sizes + count * _DECAYS)
        explained = (inverse * (2 - sizes * inverse)).T @ along.square()
        left = ((self._weights * targets.square()).sum(dim=0) - explained).clamp(min=0)
        # Neighbouring steps are alike, so a degree of freedom counts for more (Kim and Gu, 2004).
        spare = (1 - 1.4 * (sizes * inverse).sum(dim=0) / count).clamp(min=1e-9)
        chosen = (left / spare[:, None].square()).flip(0).argmin(dim=0)
        weights = self._directions @ (inverse.flip(1)[:, chosen] * along)
        return weights, self._design @ weights
