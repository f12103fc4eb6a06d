"""A few linear-attention layers on many small contexts, by matrix-vector products alone.

Layer k multiplies a token by T_k = I + P G_k Q, where G_{k+1} = T_k G_k T_kᵀ. Products of small
matrices are slow in batches, so G_k is never formed: it is applied through its definition, with
the batch as the last dimension. That takes (3^L − 1)/2 products with G_0.

The gradient needs no graph. The transposed layers, run on the output's gradient, meet every weight
in the reverse order, so the two passes' inputs to a weight pair up into its gradient.
"""

from typing import Any

import torch
from torch import Tensor

DEEPEST = 4


def last_entries(grams: Tensor, tokens: Tensor, p: Tensor, q: Tensor, layers: int) -> Tensor:
    """The last entry of each token after the layers, (seeds, b).

    Args:
        grams: G_0, (seeds, h, h, b).
        tokens: (seeds, h, b).
        p, q: (seeds, 1 or layers, h, h). Only they get gradients.
    """
    entries: Tensor = _Layers.apply(grams, tokens, p, q, layers)  # type: ignore[no-untyped-call]
    return entries


class _Weight:
    """One matrix for each seed, with the vectors that it and its transpose were applied to."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrices = (matrix, matrix.mT)
        self._inputs: tuple[list[Tensor], list[Tensor]] = ([], [])

    def take(self, vectors: Tensor, transposed: bool) -> Tensor:
        self._inputs[transposed].append(vectors)
        return self._matrices[transposed]

    def gradient(self) -> Tensor:
        plain, transposed = self._inputs
        return torch.bmm(torch.cat(transposed[::-1], dim=2), torch.cat(plain, dim=2).mT)


class _Recursion:
    def __init__(self, grams: Tensor, p: Tensor, q: Tensor, layers: int) -> None:
        self.grams, self.layers = grams, layers
        self.p, self.q = ([_Weight(matrix) for matrix in w.unbind(1)] for w in (p, q))

    def layer(self, k: int, vectors: Tensor, transposed: bool) -> Tensor:
        first, second = self.q[k % len(self.q)], self.p[k % len(self.p)]
        if transposed:
            first, second = second, first
        read = self.gram(k, torch.bmm(first.take(vectors, transposed), vectors))
        return torch.baddbmm(vectors, second.take(read, transposed), read)

    def gram(self, k: int, vectors: Tensor) -> Tensor:
        if k == 0:
            return (self.grams * vectors.unsqueeze(1)).sum(2)
        return self.layer(k - 1, self.gram(k - 1, self.layer(k - 1, vectors, True)), False)


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, grams: Tensor, tokens: Tensor, p: Tensor, q: Tensor, layers: int
    ) -> Tensor:
        ctx.recursion = recursion = _Recursion(grams, p, q, layers)
        for k in range(layers):
            tokens = recursion.layer(k, tokens, False)
        return tokens[:, -1]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        recursion = ctx.recursion
        height = recursion.grams.shape[1]
        vectors = torch.nn.functional.pad(gradients[0].unsqueeze(1), (0, 0, height - 1, 0))
        for k in reversed(range(recursion.layers)):
            vectors = recursion.layer(k, vectors, True)
        p, q = (torch.stack([w.gradient() for w in ws], dim=1) for ws in (recursion.p, recursion.q))
        return None, None, p, q, None
