"""The model: a few blocks of kernel TD, each set up from what the one before has found."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdformer.models.adaptive.block import Block
from tdformer.models.adaptive.columns import Stream
from tdformer.models.adaptive.controller import Controller, Setting
from tdformer.models.adaptive.heads import Heads, spread_out
from tdformer.support.checks import require_whole
from tdformer.support.messages import InputError
from tdformer.support.rows import shuffled_distinct
from tdformer.td.context import Context
from tdformer.td.transitions import Transitions, as_queries

_SHARES = (0.7, 0.15, 0.15)  # of a block's keys, for each head
_EARLY_SHARE = 0.25  # of the last block's keys, for the others, which only explore
_MOST_KEYS = 1200
_CANDIDATES = 20  # states for each key, from which those are drawn
_FOLDS = 5


class AdaptiveTDTransformer(nn.Module):
    """This is kernel-attention TD whose keys, bandwidths, decays and trace are set in context.

    It takes raw states of any width, and depends on neither the order nor the units of their
    columns. `pretrained()` gives it with the shipped weights. As built, it follows a plain rule.

    Args:
        layers: the TD layers of the last block, when they are run one by one.
        blocks: all share the weights. Both numbers may be changed later.
        dtype: of the weights and the values. Sums and solves are always in float64.
    """

    _kind = "adaptive"

    def __init__(
        self, layers: int = 300, *, blocks: int = 3, dtype: torch.dtype = torch.float64
    ) -> None:
        super().__init__()
        require_whole("layers", layers)
        require_whole("blocks", blocks)
        self.layers, self.blocks = int(layers), int(blocks)
        self.controller = Controller().to(dtype)

    def forward(self, context: Transitions, queries: Any, *, every_layer: bool = False) -> Tensor:
        """Return the values, (..., q), at which the last block's layers come to rest.

        Args:
            context: its leading dimensions are a batch of tasks. A transition whose state is the
                last one's next state carries on its trace, unless there are counts. Those of 0
                are only padding.
            queries: (..., q, d), or (q, d) for all tasks alike. They do not affect each other.
            every_layer: run the layers, without gradients, and return (L + 1, ..., q).
        """
        if not isinstance(context, Transitions):
            raise InputError(f"The context is a {type(context).__name__}. Give td.Transitions.")
        like = next(self.parameters())
        context = context.to(like.device, torch.float64)
        points, values = as_queries(queries, context), []
        for task in np.ndindex(*points.shape[:-2]):
            block, scaled = deque(self._on_raw(context[task], points[task]), maxlen=1)[0]
            scores = block.heads.scores(scaled)
            if every_layer:
                values.append(torch.stack(list(block.layers(self.layers))) @ scores.detach().T)
            else:
                values.append(scores @ block.fixed_point())
        found = torch.stack(values, dim=-2).to(like.dtype)
        return found.reshape(*found.shape[:-2], *points.shape[:-1])

    def extra_repr(self) -> str:
        return f"layers={self.layers}, blocks={self.blocks}"

    def _options(self) -> dict[str, Any]:
        return {"layers": self.layers, "blocks": self.blocks}

    def _by_block(self, task: Transitions, queries: Tensor) -> Tensor:
        """Return the values that each block gives, (blocks, q)."""
        blocks = self._on_raw(task.to(torch.float64), queries.double())
        return torch.stack([block.heads.scores(x) @ block.fixed_point() for block, x in blocks])

    def _on_raw(self, task: Transitions, queries: Tensor) -> Iterator[tuple[Block, Tensor]]:
        """Yield each block, with the queries as it reads them."""
        finite = all(bool(x.isfinite().all()) for x in vars(task).values())
        if not (finite and (task.counts >= 0).all() and task.counts.any()):
            raise InputError("Give every task finite numbers, and some count above 0.")
        context, counts = Context.of(task[task.counts > 0], _FOLDS)
        spread, mean = torch.std_mean(context.states, dim=0, correction=0)
        varies = spread > 1e-13 * mean.abs()
        spread = spread.where(varies, torch.inf)
        varies[0] |= ~varies.any()  # a kernel needs a column
        states, queries = (((x - mean) / spread)[:, varies] for x in (context.states, queries))
        keys, rng = keys_for(len(context.sources)), np.random.default_rng(0)
        for block in self._blocks(replace(context, states=states), counts, states, keys, rng):
            yield block, queries

    def _blocks(
        self, context: Context, counts: Tensor, pool: Tensor, keys: int, rng: np.random.Generator
    ) -> Iterator[Block]:
        """Yield the blocks, on states of about one scale.

        The last has that many `keys`, from the `pool`.

        No gradient goes from one block to the next, so each is trained on its own values.
        """
        stream, usual = Stream.of(context), keys_for(len(context.sources))
        pool, last = shuffled_distinct(pool, _CANDIDATES * keys, rng), None
        for left in reversed(range(self.blocks)):
            size = round(_EARLY_SHARE * usual) if left else keys
            setting = self.controller(stream, size, last, not left)
            heads = _heads(setting, pool, size, rng)
            yield (block := Block(context, counts, heads, setting.trace, setting.decays[0]))
            last = (setting, block.findings()) if left else None


def keys_for(transitions: int) -> int:
    """Return the number of keys.

    Errors fall little beyond it, and the time grows with its square.
    """
    return min(round(60 * float(transitions**0.29)), _MOST_KEYS)


def _heads(setting: Setting, pool: Tensor, keys: int, rng: np.random.Generator) -> Heads:
    sizes = [max(round(share * keys), 1) for share in _SHARES]
    places = pool[: _CANDIDATES * sizes[0]] @ setting.metric.detach()
    centres = pool[spread_out(places, sizes[0], rng)]
    own = tuple(min(size, len(centres)) for size in sizes)
    return Heads(setting.metric, centres, setting.scales, own, setting.decays[0] / setting.decays)
