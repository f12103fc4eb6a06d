"""Kernel regression in a metric that stretches the directions in which the targets change."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tdformer.models.adaptive.heads import Heads
from tdformer.world.attention.dynamics import features_of
from tdformer.world.attention.kernels import head_over, metric_along, slopes, some_rows
from tdformer.world.attention.regression import Regression

_BANDWIDTH = 1.0
_METRIC_ROWS = 500


@dataclass(frozen=True, eq=False)
class Smooth:
    """A smooth function is φ(x)ᵀW, where φ has the scores, a constant and the inputs themselves.

    Attributes:
        weights: W, (features, outputs).
    """

    heads: Heads
    weights: Tensor

    @classmethod
    def fit(
        cls, heads: Heads, inputs: Tensor, targets: Tensor, row_weights: Tensor | None = None
    ) -> "Smooth":
        """Regress targets (N, outputs) on standardised inputs (N, p), with a ridge penalty."""
        ones = torch.ones(len(inputs), dtype=torch.float64)
        row_weights = ones if row_weights is None else row_weights
        weights, _ = Regression(heads, inputs, ones[:, None], row_weights).solve(targets)
        return cls(heads, weights[:, 0].contiguous())

    def __call__(self, inputs: Tensor) -> Tensor:
        return features_of(self.heads, inputs, torch.float64) @ self.weights


def adapted_head(
    inputs: Tensor, targets: Tensor, *, keys: int, rounds: int, rng: np.random.Generator
) -> Heads:
    """Return a head that suits the targets. Each round's fit lends its slopes to the next metric.

    So a cost of |setpoint − level| becomes a function along one direction, in which keys are dense.
    """
    targets = (targets / targets.std(dim=0)).nan_to_num(0, 0, 0)
    metric = torch.eye(inputs.shape[1], dtype=torch.float64)
    heads = head_over(inputs, metric, keys=keys, bandwidth=_BANDWIDTH, rng=rng)
    for _ in range(rounds):
        of_scores, linear = Smooth.fit(heads, inputs, targets).weights.tensor_split([heads.size])
        of_kernel = slopes(heads, some_rows(inputs, _METRIC_ROWS, rng), of_scores)
        gradients = (of_kernel + linear.T[:, None]).flatten(0, 1)
        root = metric_along(gradients.T @ gradients)
        heads = head_over(inputs, root @ root.T, keys=keys, bandwidth=_BANDWIDTH, rng=rng)
    return heads
