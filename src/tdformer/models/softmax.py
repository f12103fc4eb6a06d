"""The softmax-attention transformer whose every layer is one step of weighted softmax TD."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from tdformer.models.base import TDTransformer, apply
from tdformer.support.checks import require
from tdformer.td.algorithms import StepSize
from tdformer.td.kernels import Kernel
from tdformer.td.transitions import Transitions, as_queries

_SLOTS = 3  # reward, target, value


class SoftmaxTDTransformer(TDTransformer):
    """Weighted softmax TD by attention. `TDTransformer` has the common arguments.

    A column of the prompt Z is [s; reward; target; value], with the last two at 0. Transitions
    come first, and only they are sources. Then come the next states that are not the following
    transition's state, and the queries. With H = softmax(ZᵀAZ) over sources, a layer is

        two heads:  Z ← Z + V₁ Z H + V₂ Z H Π,    where Π[successor of i, i] = γ_i;
        one head:   Z ← Z + V₁ Z H,    then target_i ← γ_i · the value of i's successor.

    As constructed, A = diag(I, 0), and V₁ and V₂ write α (reward + target − value) into the value
    row and the target row.

    Args:
        heads: 2, or 1 with the temporal shift module. As constructed they are equal.
        score: a function of two sets of states to use in place of ZᵀAZ.

    Attributes:
        A: (1 or L, d + 3, d + 3), unless there is a `score`. Its mask is the states' block.
        V: (1 or L, heads, d + 3, d + 3). Its mask is the three entries that a head uses.
    """

    _kind = "softmax"
    A: Tensor
    V: Tensor

    def __init__(
        self,
        state_dim: int,
        layers: int,
        *,
        heads: int = 1,
        score: Kernel | None = None,
        step_size: StepSize = 1.0,
        shared: bool = True,
        masked: bool = True,
        dtype: torch.dtype = torch.float64,
    ) -> None:
        require("heads", heads, heads in (1, 2), "1 or 2")
        super().__init__(state_dim, layers, shared=shared, masked=masked)
        self.heads, self.score = int(heads), score
        height, sizes = self.state_dim + _SLOTS, self._step_sizes(step_size, dtype)
        write = sizes.new_zeros(self.heads, height, height)
        for head in range(self.heads):
            write[head, -1 - head, -_SLOTS:] = torch.tensor([1, 1, -1])
        self._add_weight("V", sizes[:, None, None, None] * write, write != 0)
        if score is None:
            is_state = (torch.arange(height) < self.state_dim).to(sizes)
            match = is_state.diag().expand(len(sizes), -1, -1)
            self._add_weight("A", match, is_state.outer(is_state))

    def attention(self, context: Transitions, queries: Any) -> Tensor:
        """The first layer's attention from each query to each transition, (..., q, n)."""
        context = self._accept(context)
        prompt, _ = self._prompt(context, points := as_queries(queries, context))
        return self._attend(prompt, context, layer=0)[..., -points.shape[-2] :, :]

    def _read_outs(self, context: Transitions, queries: Tensor) -> Iterator[Tensor]:
        prompt, successors = self._prompt(context, queries)
        n, columns = successors.shape[-1], prompt.shape[-2]
        discounts = pad(context.discounts, (0, columns - n))
        successors = pad(successors, (0, columns - n))
        if self.heads == 2:
            shift = one_hot(successors, columns) * discounts[..., None]
        # Under the masks the states never change, nor does a shared layer's attention.
        live = slice(-_SLOTS if self.masked else 0, None)
        tokens, asked = prompt[..., live], slice(columns - queries.shape[-2], None)

        yield tokens[..., asked, -1]
        for layer, values in enumerate(self._by_layer("V", dims=3)):
            if layer == 0 or not (self.masked and self.shared):
                attention = self._attend(prompt if self.masked else tokens, context, layer)
            read = attention @ tokens[..., :n, :]
            tokens = tokens + apply(values[..., 0, live, live], read)
            if self.heads == 2:
                tokens = tokens + shift @ apply(values[..., 1, live, live], read)
            else:
                target = discounts * tokens[..., -1].gather(-1, successors)
                tokens = torch.cat([tokens[..., :-2], target[..., None], tokens[..., -1:]], dim=-1)
            yield tokens[..., asked, -1]

    def _attend(self, prompt: Tensor, context: Transitions, layer: int) -> Tensor:
        sources, d = prompt[..., : context.rewards.shape[-1], :], self.state_dim
        if self.score is None:
            scores = apply(self._by_layer("A")[layer], prompt) @ sources.mT
        else:
            scores = self.score(sources[..., :d], prompt[..., :d]).mT
        return (scores + context.counts.log()[..., None, :]).softmax(dim=-1)

    def _state_scores(self) -> list[Kernel]:
        """The score of each distinct layer of a masked model, as a function of states."""
        if self.score is not None:
            return [self.score]
        blocks = self.A.detach()[:, : self.state_dim, : self.state_dim]
        return [partial(_bilinear, block) for block in blocks]

    @staticmethod
    def _prompt(context: Transitions, queries: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens, and for each transition the token of its next state."""
        n = context.rewards.shape[-1]
        follows = (context.next_states[..., :-1, :] == context.states[..., 1:, :]).all(dim=-1)
        breaks = pad(~follows & (context.discounts[..., :-1] != 0), (0, 1), value=True)
        in_any_task = breaks.reshape(-1, n).any(dim=0)
        following = torch.arange(1, n + 1, device=breaks.device)
        successors = torch.where(breaks, n - 1 + in_any_task.cumsum(dim=0), following)
        sources = pad(torch.cat([context.states, context.rewards[..., None]], dim=-1), (0, 2))
        others = torch.cat([context.next_states[..., in_any_task, :], queries], dim=-2)
        return torch.cat([sources, pad(others, (0, _SLOTS))], dim=-2), successors

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"heads": self.heads, "score": self.score}


def _bilinear(matrix: Tensor, sources: Tensor, queries: Tensor) -> Tensor:
    return sources @ matrix @ queries.mT
