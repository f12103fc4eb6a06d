"""The one-layer transformer that writes its chain of thought."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdformer.reasoning.gates import Gate
from tdformer.reasoning.layout import Layout, Shape
from tdformer.reasoning.task import as_bits
from tdformer.support.checks import require


class BooleanTransformer(nn.Module):
    """Self-attention on one-hot positions, and then the gate's activation as feed-forward.

    With positions e_p as keys and queries, token j scores position p by e_pᵀ W e_j = W[p, j]. It
    reads ξ = Σ_p σ_p y_p, with σ the softmax of its column, and is +1 with chance ψ(ξ). The model
    is never given the hidden subset.

    Args:
        masked: a level of a tree sees only the level before it, and a serial token the inputs
            and the token before it. Otherwise it sees all that was there before its level.

    Attributes:
        scores: W, (d + k − 1, k − 1), at first all 1.
        visible: the mask, of the same shape.
    """

    visible: Tensor

    def __init__(
        self, gate: Gate, d: int, k: int, *, shape: Shape = "tree", masked: bool = True
    ) -> None:
        super().__init__()
        require("gate", gate, isinstance(gate, Gate), "PARITY, AND, OR or a Gate")
        self.gate, self._layout = gate, Layout(d, k, shape)
        self.register_buffer("visible", self._layout.visible(masked))
        self.scores = nn.Parameter(torch.ones(self.visible.shape, dtype=torch.float64))

    def attention(self) -> Tensor:
        """σ, with columns that sum to 1."""
        return self.scores.masked_fill(~self.visible, -torch.inf).softmax(dim=0)

    def forward(self, sequences: Any) -> Tensor:
        """Each token's chance of +1 given what stands before it, (n, k − 1)."""
        rows = as_bits(sequences, len(self.scores)).T.to(self.scores)
        return self.gate.activation(read(self.attention(), rows)).T

    @torch.no_grad()
    def generate(self, inputs: Any, rng: np.random.Generator | None = None) -> Tensor:
        """The inputs (n, d) followed by a chain, written one level at a time: (n, d + k − 1).

        With `rng` the tokens are sampled. Otherwise each is +1 if ψ(ξ) > ½.
        """
        d, attention = self._layout.d, self.attention()
        bits = as_bits(inputs, d).to(attention)
        rows = torch.cat([bits.T, bits.new_empty(self._layout.tokens, len(bits))])
        for level in self._layout.levels:
            written = d + level.start
            chance = self.gate.activation(read(attention[:written, level], rows[:written]))
            bar = 0.5 if rng is None else torch.from_numpy(rng.random(chance.shape)).to(bits)
            rows[d:][level] = 2 * (chance > bar) - 1
        return rows.T


def read(attention: Tensor, rows: Tensor) -> Tensor:
    """ξ, (tokens, n), for sequences given as (positions, n).

    It is rounded, or else a tie of 1e-17 would fall on either side of an activation's kink.
    """
    means = attention.T @ rows
    rounded = means.detach().round(decimals=12 if means.dtype == torch.float64 else 5).clamp(-1, 1)
    return rounded + (means - means.detach()) if means.requires_grad else rounded
