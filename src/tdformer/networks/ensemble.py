"""Several small ReLU networks that run as one batched product."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

_ROWS_AT_ONCE = 1024  # their hidden layers then stay in the cache
_through_relu = torch.ops.aten.threshold_backward.default  # zeroes slopes where a unit was off


@dataclass(frozen=True, eq=False)
class Ensemble:
    """An ensemble's members have the same shape, and different weights.

    Attributes:
        layers: each is (members, inputs + 1, outputs), with the bias in the last row.
        loss: the mean held-out loss that training reached, or None before any.
    """

    layers: tuple[Tensor, ...]
    loss: float | None = None

    @classmethod
    def drawn(cls, members: int, sizes: list[int], rng: np.random.Generator) -> "Ensemble":
        """Draw new networks. They answer 0, so one that learns nothing changes nothing."""
        layers = [
            rng.normal(0, inputs**-0.5, (members, inputs + 1, outputs))
            for inputs, outputs in pairwise(sizes)
        ]
        layers[-1] *= 0
        return cls(tuple(torch.from_numpy(layer).float() for layer in layers))

    @property
    def members(self) -> int:
        return len(self.layers[0])

    @property
    def inputs(self) -> int:
        return self.layers[0].shape[1] - 1

    @property
    def outputs(self) -> int:
        return self.layers[-1].shape[2]

    @property
    def shapes(self) -> list[torch.Size]:
        return [layer.shape for layer in self.layers]

    @property
    def weights_per_member(self) -> int:
        return sum(layer[0].numel() for layer in self.layers)

    def __getitem__(self, members: slice) -> "Ensemble":
        return Ensemble(tuple(layer[members] for layer in self.layers))

    def copy(self) -> "Ensemble":
        return Ensemble(tuple(layer.clone() for layer in self.layers))

    def __call__(self, inputs: Tensor) -> Tensor:
        """Map (members, N, inputs), or (N, inputs) for all alike, to (members, N, outputs)."""
        inputs = inputs.to(self.layers[0].device)
        if inputs.shape[-2] <= _ROWS_AT_ONCE or not inputs.is_cpu:
            return self.activations(inputs)[-1]
        parts = inputs.split(_ROWS_AT_ONCE, dim=-2)
        return torch.cat([self.activations(part)[-1] for part in parts], dim=1)

    def activations(self, inputs: Tensor) -> list[Tensor]:
        """Return what each layer reads, and last the outputs. Each is (members, N, width)."""
        activations = [inputs.expand(self.members, -1, -1)]
        for depth, (weight, bias) in enumerate(self._weights_and_biases):
            if depth:
                activations[-1].relu_()
            activations.append(torch.baddbmm(bias, activations[-1], weight))
        return activations

    def gradients(self, activations: list[Tensor], slopes: Tensor) -> list[Tensor]:
        """Back-propagate a loss's `slopes` at the outputs, and return each layer's gradient.

        For networks this small, autograd's bookkeeping would cost as much as the products.
        """
        gradients = []
        for depth in reversed(range(len(self.layers))):
            read = activations[depth]
            of_weight = torch.bmm(read.mT, slopes)
            of_bias = slopes.sum(dim=1, keepdim=True)
            gradients.append(torch.cat([of_weight, of_bias], dim=1))
            if depth:
                weight, _ = self._weights_and_biases[depth]
                slopes = _through_relu(torch.bmm(slopes, weight.mT), read, 0)
        return gradients[::-1]

    @cached_property
    def _weights_and_biases(self) -> list[tuple[Tensor, Tensor]]:
        return [(layer[:, :-1], layer[:, -1:]) for layer in self.layers]
