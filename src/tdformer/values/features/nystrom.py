"""Kernel attention as features of raw states: their scores against each head's keys."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from tdformer.models.adaptive.heads import Heads
from tdformer.settings.thresholds import FAR_GAP
from tdformer.td.context import Context, and_one_more, slices
from tdformer.transitions.actions import Decisions
from tdformer.transitions.neighbours import gaps
from tdformer.transitions.scaling import Scaler
from tdformer.values.lstd import Chunk, Design, StateChunk

_LEADING_CENTRES = 64  # are spread over the whole log, and near to most states
_CHUNK_BYTES = 2**23  # of scores, which stay in the processor's shared cache between products
_ROWS_ON_A_GPU = 2**15
_STATES_AT_ONCE = 8192  # in a search for the nearest centre


@dataclass(frozen=True, eq=False)
class Nystrom(Design):
    """Nyström features are a state's kernel scores against some centres.

    The `heads` read scaled states. Near and far are as the first of them has it.
    """

    scaler: Scaler
    heads: Heads
    trace: float = 0.0
    precision: torch.dtype = torch.float64

    @classmethod
    def restored(cls, tensors: dict[str, Tensor], **more: Any) -> Self:
        heads = Heads(
            metric=tensors["metric"],
            centres=tensors["centres"],
            scales=tensors["scales"],
            sizes=tuple(tensors["sizes"].tolist()),
            mixture=tensors["mixture"],
        )
        return cls(Scaler.restored(tensors), heads, **more)

    def tensors(self) -> dict[str, Tensor]:
        return self.scaler.tensors() | {
            "metric": self.heads.metric,
            "centres": self.heads.centres,
            "scales": self.heads.scales,
            "mixture": self.heads.mixture,
            "sizes": torch.tensor(self.heads.sizes),
        }

    @property
    def size(self) -> int:
        return self.heads.size

    @property
    def device(self) -> torch.device:
        return self.heads.centres.device

    @property
    def chunk_rows(self) -> int:
        if not self.heads.centres.is_cpu:
            return _ROWS_ON_A_GPU
        rows = _CHUNK_BYTES // (self.size * self.precision.itemsize)
        return max(rows // 64, 1) * 64

    @cached_property
    def keys(self) -> Tensor:
        return self.heads.centres @ self.heads.metric

    def encode(self, states: Tensor) -> Tensor:
        return self.scaler(states.to(self.device)).to(states.device)

    def place(self, states: Tensor) -> Tensor:
        """Return where raw states lie in the metric."""
        return self.scaler(states) @ self.heads.metric

    def is_far(self, states: Tensor) -> Tensor:
        """Flag raw states much farther from the centres than any of those is from the others."""
        reach = max(FAR_GAP * self._widest_gap, 1)
        far = torch.ones(len(states), dtype=torch.bool)
        for rows in torch.arange(len(states)).split(_STATES_AT_ONCE):
            # The first centres are spread over the whole log, and settle it for most states.
            for keys in (self.keys[:_LEADING_CENTRES], self.keys):
                rows = rows[far[rows]]
                far[rows] = gaps(self.place(states[rows]), keys) > reach
        return far

    @cached_property
    def _widest_gap(self) -> float:
        return float(gaps(self.keys, self.keys, 2).max())

    def of_states(self, states: Tensor, policy: Decisions | None = None) -> Tensor:
        return self.heads.scores(self.scaler(states.to(self.device)), self.precision)

    def of_tokens(self, context: Context, rows: slice) -> Tensor:
        if not context.is_reread(self.scores_key):
            return self.of_states(and_one_more(context.states, rows))

        def all_scores() -> Tensor:
            scores = context.rewards.new_empty(len(context), self.size, dtype=self.precision)
            for part in slices(0, len(context), self.chunk_rows):
                scores[part] = self.of_states(context.states[part])
            return scores

        return and_one_more(context.remembered(self.scores_key, all_scores), rows)

    def chunks(
        self, context: Context, rows: slice, policies: Sequence[Decisions]
    ) -> Iterator[Chunk]:
        return iter([StateChunk(self.of_tokens(context, rows))])

    def of_centres(self) -> Tensor:
        """Return the features of the centres, which reach the rare parts of a log too."""
        return self.heads.scores(self.heads.centres)

    @property
    def scores_key(self) -> Hashable:
        """Return the key of remembered scores, which holds for any trace or device."""
        return self.precision, self.heads.identity

    def penalty(self) -> Tensor:
        return self.heads.penalty()
