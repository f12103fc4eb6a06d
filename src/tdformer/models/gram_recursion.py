"""A few linear-attention layers on many small contexts, by matrix-vector products alone.

Layer k multiplies a token by T_k = I + P G_k Q, where G_{k+1} = T_k G_k T_kᵀ. Products of small
matrices are slow in batches, so G_k is never formed: it is applied through its definition, with
the batch as the last dimension. That takes (3^L − 1)/2 products with G_0.

The gradient needs no graph. The transposed layers, run on the output's gradient, meet every weight
in the reverse order, so the two passes' inputs to a weight pair up into its gradient.
"""

from typing import Any

from tdformer.support.arrays import Array, library_of

DEEPEST = 4


class GramRecursion:
    """One forward pass and then, if wanted, its backward pass.

    Args:
        grams: G_0, (seeds, h, h, b).
        p, q: (seeds, 1 or layers, h, h).
    """

    def __init__(self, grams: Array, p: Array, q: Array, layers: int) -> None:
        self._library, self._grams, self._layers = library_of(grams), grams, layers
        self._p, self._q = ([_Weight(w) for w in x.swapaxes(0, 1)] for x in (p, q))

    def forward(self, tokens: Array) -> Array:
        """From tokens (seeds, h, b) to the last entry of each after the layers, (seeds, b)."""
        vectors = tokens
        for k in range(self._layers):
            vectors = self._layer(k, vectors, transposed=False)
        return vectors[:, -1]

    def backward(self, slope: Array) -> list[Array]:
        """From the gradient at those entries to the gradients of p and q."""
        vectors = self._library.zeros_like(self._grams[:, 0])
        vectors[:, -1] = slope
        for k in reversed(range(self._layers)):
            vectors = self._layer(k, vectors, transposed=True)
        join = self._library.concatenate
        return [
            join([weight.gradient(join)[:, None] for weight in weights], 1)
            for weights in (self._p, self._q)
        ]

    def _layer(self, k: int, vectors: Array, transposed: bool) -> Array:
        first, second = self._q[k % len(self._q)], self._p[k % len(self._p)]
        if transposed:
            first, second = second, first
        change = second.times(self._gram(k, first.times(vectors, transposed)), transposed)
        change += vectors
        return change

    def _gram(self, k: int, vectors: Array) -> Array:
        if k == 0:
            return self._library.einsum("sijb,sjb->sib", self._grams, vectors)
        return self._layer(k - 1, self._gram(k - 1, self._layer(k - 1, vectors, True)), False)


class _Weight:
    """One matrix for each seed, with the vectors that it and its transpose were applied to."""

    def __init__(self, matrix: Array) -> None:
        self._matrices = (matrix, matrix.mT)
        self._inputs: tuple[list[Array], list[Array]] = ([], [])

    def times(self, vectors: Array, transposed: bool) -> Array:
        self._inputs[transposed].append(vectors)
        return self._matrices[transposed] @ vectors

    def gradient(self, join: Any) -> Array:
        plain, transposed = self._inputs
        return join(transposed[::-1], 2) @ join(plain, 2).mT
