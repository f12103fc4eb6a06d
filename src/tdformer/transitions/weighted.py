"""Means and draws under sample weights."""

import numpy as np
import torch
from torch import Tensor

from tdformer.td.context import Context

_ORDER_SEED = 0  # any fixed order will do


def mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of the rows of `values`, (N, ...). It is 0 if none has weight."""
    total: Tensor = torch.tensordot(weights, values, dims=1)
    return total / weights.sum() if weights.any() else total


def variance(values: Tensor, weights: Tensor) -> Tensor:
    return mean((values - mean(values, weights)).square(), weights)


def in_proportion(context: Context, tokens: Tensor, count: int) -> Tensor:
    """Return `count` of the tokens in order, each about as often as its sample weight says.

    The draw is systematic, so a token occurs within one time of its due. Without weights the
    tokens are returned as they are.
    """
    weights = context.sample_weights[tokens]
    if context.weighting is None or not weights.any():
        return tokens
    # In the log's own order, a pattern in the weights could keep step with the evenly spaced marks.
    order = torch.from_numpy(np.random.default_rng(_ORDER_SEED).permutation(len(tokens)))
    order = order[weights[order].argsort(stable=True)]
    cumulative = weights[order].cumsum(dim=0)
    marks = (torch.arange(count, dtype=torch.float64) + 0.5) * cumulative[-1] / count
    drawn = order[torch.searchsorted(cumulative, marks)]
    return tokens[drawn.sort().values]
