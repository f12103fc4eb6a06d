"""Heads of kernel attention whose keys and metric are set by their context."""

import numpy as np
import torch
from torch import Tensor

from tdformer.models.adaptive.heads import Heads, spread_out, with_bandwidth

_CANDIDATES_PER_KEY = 10
_LEAST_SLOPE = 1e-3  # that any direction gets, as a share of the mean
_SHARPNESS = 0.25  # the power of the gradients' mean outer product that is the metric


def head_over(
    states: Tensor, metric: Tensor, *, keys: int, bandwidth: float, rng: np.random.Generator
) -> Heads:
    """Return one head, whose keys are spread over the states (N, d).

    The `bandwidth` is in root-mean-square distances between states, under the `metric` (d, d).
    """
    candidates = some_rows(states, _CANDIDATES_PER_KEY * keys, rng).double()
    metric = with_bandwidth(metric, candidates, bandwidth)
    chosen = spread_out(candidates @ metric, keys, rng)
    return Heads.single(metric, candidates[chosen])


def some_rows(rows: Tensor, most: int, rng: np.random.Generator) -> Tensor:
    """Draw at most that many rows, without replacement."""
    return rows[torch.from_numpy(rng.permutation(len(rows))[:most])]


def slopes(heads: Heads, states: Tensor, weights: Tensor) -> Tensor:
    """Return the gradient of each function φᵀw at each state, (functions, N, d)."""
    return heads.gradients(states.double(), weights.double()) @ heads.metric.T


def metric_along(outer_product: Tensor) -> Tensor:
    """Return a metric (d, d) that stretches the directions in which a function changes.

    It is a power of that function's mean outer product of gradients (Radhakrishnan, 2024).
    """
    sizes, directions = torch.linalg.eigh(outer_product)
    shares = (sizes / sizes.mean()).nan_to_num(1).clamp(min=0) + _LEAST_SLOPE
    metric: Tensor = directions * shares**_SHARPNESS
    return metric
