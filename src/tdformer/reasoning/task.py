"""The function to be learned."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer.reasoning.gates import PAIRS, Gate
from tdformer.reasoning.layout import Layout, Shape
from tdformer.support.checks import require, require_whole
from tdformer.support.messages import InputError
from tdformer.td.transitions import as_floats


class BooleanTask:
    """One gate applied to k hidden bits of d, as a binary tree or one bit at a time.

    Attributes:
        subset: the hidden bits, in the order in which the chain takes them.
        children: (k − 1, 2), the positions that each token combines.
    """

    def __init__(self, gate: Gate, d: int, k: int, *, shape: Shape = "tree", seed: int = 0) -> None:
        require("gate", gate, isinstance(gate, Gate), "PARITY, AND, OR or a Gate")
        require_whole("seed", seed, least=0)
        self._layout = Layout(d, k, shape)
        self.gate, self.d, self.k, self.shape = gate, d, k, shape
        self.subset = torch.from_numpy(np.random.default_rng(seed).permutation(d)[:k])
        earlier = torch.arange(d, d + k - 2)
        if shape == "tree":
            self.children = torch.cat([self.subset, earlier]).view(-1, 2)
        else:
            self.children = torch.stack([torch.cat([self.subset[:1], earlier]), self.subset[1:]], 1)

    def __repr__(self) -> str:
        return f"BooleanTask({self.gate.name}, d={self.d}, k={self.k}, shape={self.shape!r})"

    def inputs(self, count: int, rng: np.random.Generator) -> Tensor:
        """Uniform bits, (count, d)."""
        require_whole("count", count)
        bits = np.unpackbits(
            rng.integers(256, size=(self.d, -(-count // 8)), dtype=np.uint8), axis=1
        )
        return torch.from_numpy(bits[:, :count] * 2.0 - 1).T

    def exercises(self, count: int, rng: np.random.Generator) -> Tensor:
        """Inputs (count, d) that put each pair of values before each gate equally often.

        On uniform inputs the upper gates of an AND almost never see a +1.
        """
        pairs = np.array(PAIRS)
        outputs = self.gate.combine(*torch.from_numpy(pairs).T).numpy()
        chosen, pair = np.divmod(np.arange(count) % (4 * (self.k - 1)), 4)
        wanted = np.zeros((count, self.d + self.k - 1))  # 0 where any value will do
        for token, children in reversed(list(enumerate(self.children.numpy()))):
            wanted[np.ix_(chosen == token, children)] = pairs[pair[chosen == token]]
            for value in (-1, 1):
                rows = np.flatnonzero(wanted[:, self.d + token] == value)
                wanted[np.ix_(rows, children)] = rng.choice(pairs[outputs == value], len(rows))
        forced = torch.from_numpy(wanted[:, : self.d])
        return forced.where(forced != 0, self.inputs(count, rng))

    def sequences(self, inputs: Any) -> Tensor:
        """The inputs (n, d) followed by their true chain: (n, d + k − 1)."""
        bits = as_bits(inputs, self.d)
        rows = torch.cat([bits.T, bits.new_zeros(self.k - 1, len(bits))])
        for level in self._layout.levels:
            rows[self.d :][level] = self._labels(rows, level)
        return rows.T

    def accuracy(self, sequences: Tensor) -> float:
        """The share of generated sequences in which every token is right."""
        given = as_bits(sequences, self.d + self.k - 1)
        return float((given == self.sequences(given[:, : self.d])).all(dim=1).double().mean())

    def child_attention(self, attention: Tensor) -> Tensor:
        """Each token's attention on the lesser of its two children, which is at best ½."""
        return attention[..., self.children, torch.arange(self.k - 1)[:, None]].amin(dim=-1)

    def _labels(self, rows: Tensor, tokens: slice = slice(None)) -> Tensor:
        """The gate on those tokens' children, in sequences given as (positions, n)."""
        first, second = self.children[tokens].T
        return self.gate.combine(rows[first], rows[second]).to(rows.dtype)


def as_bits(values: Any, width: int) -> Tensor:
    bits = as_floats(values).double()
    if bits.ndim != 2 or bits.shape[1] != width or (bits.abs() != 1).any():
        raise InputError(
            f"Bits of shape {tuple(bits.shape)} cannot be used. Give ±1 as (n, {width})."
        )
    return bits
