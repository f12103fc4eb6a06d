"""One linear-attention layer that runs batch TD by generating its iterates as tokens."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.models.base import TDTransformer, apply, linear_tokens
from tdformer.td.algorithms import StepSize
from tdformer.td.transitions import Transitions


class ChainOfThoughtTDTransformer(TDTransformer):
    """Batch TD as a chain of thought, one token a step. `TDTransformer` has the common arguments.

    The prompt Z has columns [s_i; γ_i s'_i; r_i; 0; 0] for the transitions and then
    [0; 0; 0; 1; w_0]. From the last column z the layer generates

        z⁺ = z + (1/n) P Z (Zᵀ Q z),

    which is appended, `layers` times. As constructed, Q sends [·; 1; w] to [−w; w; 1; 0; 0], so
    that a transition scores δ_i and an iterate 0, and P writes α s_i into the rows of w. The
    value of a query is ⟨w, s⟩. (cP, Q/c) is the same model for any c ≠ 0.

    Attributes:
        P, Q: (1 or L, 3d + 2, 3d + 2). The masks are P's rows of w and Q's columns of [1; w].
    """

    _kind = "cot"
    P: Tensor
    Q: Tensor

    def __init__(
        self,
        state_dim: int,
        layers: int,
        *,
        step_size: StepSize = 1.0,
        shared: bool = True,
        masked: bool = True,
        dtype: torch.dtype = torch.float64,
    ) -> None:
        super().__init__(state_dim, layers, shared=shared, masked=masked)
        d, sizes = self.state_dim, self._step_sizes(step_size, dtype)
        state, ahead, reward, one, iterate = torch.eye(3 * d + 2, dtype=dtype).split(
            [d, d, 1, 1, d]
        )
        score = (ahead - state).T @ iterate + reward.T @ one
        every = sizes.new_ones(3 * d + 2)
        self._add_weight(
            "P", sizes[:, None, None] * (iterate.T @ state), iterate.sum(0).outer(every)
        )
        self._add_weight(
            "Q", score.expand(len(sizes), -1, -1), every.outer(iterate.sum(0) + one[0])
        )

    def prompt(self, context: Transitions) -> Tensor:
        """Z before the first step, (..., 3d + 2, n + 1). Counts scale columns by their roots."""
        context, d = self._accept(context), self.state_dim
        columns = pad(linear_tokens(context) * context.counts[..., None].sqrt(), (0, d + 1, 0, 1))
        columns[..., -1, 2 * d + 1] = 1
        return columns.mT

    def generate(self, context: Transitions, *, cached: bool = True) -> Tensor:
        """The iterates w_0 … w_L, (L + 1, ..., d).

        Args:
            cached: keep only ZZᵀ, so that a step costs the same for any n. Otherwise each step
                appends to the prompt and attends over all of it.
        """
        prompt = self.prompt(context).mT
        n = context.counts.to(prompt).sum(dim=-1)[..., None, None]
        thoughts = self._think_cached(prompt, n) if cached else self._think_aloud(prompt, n)
        return torch.stack([prompt[..., -1:, :], *thoughts])[..., 0, -self.state_dim :]

    def _think_aloud(self, prompt: Tensor, n: Tensor) -> Iterator[Tensor]:
        for value, query in zip(self._by_layer("P"), self._by_layer("Q"), strict=True):
            last = prompt[..., -1:, :]
            thought = last + apply(value, apply(query, last) @ prompt.mT @ prompt / n)
            prompt = torch.cat([prompt, thought], dim=-2)
            yield thought

    def _think_cached(self, prompt: Tensor, n: Tensor) -> Iterator[Tensor]:
        gram, thought = prompt.mT @ prompt, prompt[..., -1:, :]
        for value, query in zip(self._by_layer("P"), self._by_layer("Q"), strict=True):
            thought = thought + apply(value, apply(query, thought) @ gram / n)
            gram = gram.addcmul(thought.mT, thought)
            yield thought

    def _read_outs(self, context: Transitions, queries: Tensor) -> Iterator[Tensor]:
        yield from (queries @ self.generate(context).movedim(0, -1)).unbind(-1)
