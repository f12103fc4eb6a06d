"""An ordinary transformer on the constructions' prompts, with nothing built in."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from tdformer.models.base import accepted, linear_tokens
from tdformer.support.checks import require, require_whole
from tdformer.td.control import one_hot_actions
from tdformer.td.transitions import Transitions, as_queries


class StandardTransformer(nn.Module):
    """Pre-norm blocks of softmax attention and an MLP, with no positions. Queries are no sources.

    Without `actions` it gives a value for each query, (..., q). A transition's token is
    [s; γ s'; r; 1] and a query's [s; 0; 0; 0], and every token attends to all transitions.

    With `actions` it gives a number for each of them, (..., q, A), which the objective makes a
    value or a logit. Tokens also hold the one-hot action. As in a language model, a transition
    attends only to itself, to earlier ones and to a start token, whose share tells it their number.

    Args:
        state_dim: d.
        layers: how many blocks.
        actions: A.
        width: of a token within the blocks. The MLPs have twice that.
        heads: of each attention.
    """

    _kind = "standard"

    def __init__(
        self,
        state_dim: int,
        layers: int = 3,
        *,
        actions: int | None = None,
        width: int = 32,
        heads: int = 4,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        sizes = {"state_dim": state_dim, "layers": layers, "width": width, "heads": heads}
        for name, size in sizes.items():
            require_whole(name, size)
        if actions is not None:
            require_whole("actions", actions)
        require("width", width, width % heads == 0, f"a multiple of the {heads} heads")
        self.state_dim = int(state_dim)
        self.actions = None if actions is None else int(actions)
        self._width = int(width)
        self._heads = int(heads)

        self.embed = nn.Linear(2 * state_dim + 2 + (actions or 0), width)
        self.blocks = nn.ModuleList(_Block(width, heads) for _ in range(layers))
        self.read = nn.Linear(width, actions or 1)
        if actions:
            self.start = nn.Parameter(torch.zeros(width))
        self.to(dtype)

    @property
    def layers(self) -> int:
        return len(self.blocks)

    def forward(self, context: Transitions, queries: Any) -> Tensor:
        """Return the outputs at queries (..., q, d), or (q, d) for all tasks alike."""
        context = accepted(context, self.state_dim, like=self.read.weight)
        points = as_queries(queries, context)
        n = context.rewards.shape[-1]
        return self._outputs(context, points, seen=torch.full(points.shape[-2:-1], n))

    def stepwise(self, context: Transitions, queries: Tensor) -> Tensor:
        """Answer from every prefix of the context in one pass. It needs `actions`.

        The queries are (..., n, k, d), and the outputs (..., n, k, A). Those at step t are what
        `forward` gives for the transitions up to and including t.
        """
        require("actions", self.actions, self.actions is not None, "their number")
        context = accepted(context, self.state_dim, like=self.read.weight)
        n, each = queries.shape[-3:-1]
        seen = torch.arange(1, n + 1).repeat_interleave(each)
        points = as_queries(queries.flatten(-3, -2), context)
        outputs: Tensor = self._outputs(context, points, seen).unflatten(-2, (n, each))
        return outputs

    def _outputs(self, context: Transitions, queries: Tensor, seen: Tensor) -> Tensor:
        """With actions, each query attends to as many transitions as `seen`, (q,), says."""
        *batch, n = context.rewards.shape
        parts = [linear_tokens(context), torch.ones_like(context.rewards[..., None])]
        if self.actions:
            parts.append(one_hot_actions(context, self.actions))
        sources = torch.cat(parts, dim=-1)
        asked = pad(queries, (0, sources.shape[-1] - self.state_dim))
        tokens = self.embed(torch.cat([sources, asked], dim=-2))
        tokens = tokens.reshape(-1, *tokens.shape[-2:])

        # What is added to the scores, (tasks, heads, tokens, sources) once it is broadcast.
        bias = context.counts.log().reshape(-1, 1, 1, n)
        if self.actions:
            tokens = torch.cat([self.start.expand(len(tokens), 1, -1), tokens], dim=1)
            places = torch.arange(n + 1)
            is_later = places > torch.cat([places, seen])[:, None]
            bias = pad(bias, (1, 0)).masked_fill(is_later.to(bias.device), -torch.inf)

        for block in self.blocks:
            tokens = block(tokens, bias)
        outputs: Tensor = self.read(tokens[:, bias.shape[-1] :])
        outputs = outputs.reshape(*batch, *outputs.shape[1:])
        return outputs if self.actions else outputs[..., 0]

    def _options(self) -> dict[str, Any]:
        """The arguments that build a model of this shape."""
        return {
            "state_dim": self.state_dim,
            "layers": self.layers,
            "actions": self.actions,
            "width": self._width,
            "heads": self._heads,
        }


class _Block(nn.Module):
    """The sources are the first tokens, as many as the `bias` has columns."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_and_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: Tensor, bias: Tensor) -> Tensor:
        normed = self.norm(tokens)
        keys, values = self.key_and_value(normed[:, : bias.shape[-1]]).chunk(2, dim=-1)
        queries, keys, values = (
            x.unflatten(-1, (self._heads, -1)).transpose(1, 2)
            for x in (self.query(normed), keys, values)
        )
        read = scaled_dot_product_attention(queries, keys, values, attn_mask=bias)
        tokens = tokens + self.output(read.transpose(1, 2).flatten(2))
        changed: Tensor = tokens + self.mlp(tokens)
        return changed
