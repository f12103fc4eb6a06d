"""Transitions as a sequence of tokens, one for each state, sorted by fold."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.support.devices import moved
from tdformer.td.scan import discounted_returns
from tdformer.td.transitions import Transitions

_Value = TypeVar("_Value")
_IS_REREAD = "is reread"


@dataclass(frozen=True, eq=False)
class Context:
    """Token j is a state. If it is a source, it earns `rewards[j]` and leads to token j + 1.

    A termination is a discount of 0. Where a run of transitions stops without one, its final state
    follows as a token that is no source, with reward and discount 0. Fold k is
    `fold_edges[k]:fold_edges[k + 1]`. `actions` are 0 unless another policy is to be valued.
    `weighting` is None where all tokens count alike. Read it through `sample_weights`.
    """

    states: Tensor
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    is_source: Tensor
    fold_edges: tuple[int, ...]
    weighting: Tensor | None = field(default=None, kw_only=True)
    _memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def of(task: Transitions, folds: int) -> tuple["Context", Tensor]:
        """With each token's count. Folds are consecutive, and end with a run if one ends nearby."""
        # Transitions that were merged or weighted are no trajectory, even where they seem to join.
        goes_on = (task.states[1:] == task.next_states[:-1]).all(dim=1) & (task.counts == 1).all()
        goes_on = pad(goes_on, (0, 1))
        is_cut = ~goes_on & (task.discounts > 0)
        row = torch.arange(len(is_cut), device=is_cut.device).repeat_interleave(1 + is_cut)
        is_source = pad(row[1:] != row[:-1], (1, 0), value=True)
        states = task.states[row].where(is_source[:, None], task.next_states[row])
        rewards, discounts, counts = (
            x[row] * is_source for x in (task.rewards, task.discounts, task.counts)
        )
        edges = _even_edges(discounts, folds)
        return Context(states, 0 * row, rewards, discounts, is_source, edges), counts

    def __len__(self) -> int:
        return len(self.rewards)

    def remembered(self, key: Hashable, compute: Callable[[], _Value]) -> _Value:
        """A small log is one batch that lasts through all passes, so this work is done once."""
        if key not in self._memo:
            self._memo[key] = compute()
        value: _Value = self._memo[key]
        return value

    def is_reread(self, key: Hashable) -> bool:
        """Tell whether that large tensor is worth remembering, as `keep_for_rereading` says."""
        return (_IS_REREAD, key) in self._memo

    def keep_for_rereading(self, key: Hashable) -> None:
        self._memo[_IS_REREAD, key] = True

    def forget(self, key: Hashable) -> None:
        self._memo.pop(key, None)

    def on(self, device: torch.device) -> Self:
        if device == self.states.device:
            return self
        return self.remembered(device, lambda: moved(self, device))

    @property
    def sources(self) -> Tensor:
        return self.is_source.nonzero()[:, 0]

    @property
    def sample_weights(self) -> Tensor:
        """How much each token counts, (tokens,). It is the same throughout an episode.

        The weights of a whole log's episodes average 1, and without any each is 1.
        """
        return torch.ones_like(self.rewards) if self.weighting is None else self.weighting

    def fold_of(self, tokens: Tensor) -> Tensor:
        return torch.bucketize(tokens.contiguous(), torch.tensor(self.fold_edges[1:]), right=True)

    def chunks(self, size: int) -> Iterator[tuple[int, slice]]:
        """All tokens in order, with the fold of each chunk."""
        for fold, edges in enumerate(pairwise(self.fold_edges)):
            yield from ((fold, rows) for rows in slices(*edges, size))

    def runs(self, size: int) -> Iterator[tuple[int, slice]]:
        """Yield chunks of about that size with their folds, each of which ends where a run does."""
        ends = ((self.discounts == 0).nonzero()[:, 0] + 1).cpu().numpy()
        for fold, (first, stop) in enumerate(pairwise(self.fold_edges)):
            cuts = ends[ends.searchsorted(np.arange(first + size, stop, size))]
            edges = np.unique([first, *cuts, stop]).tolist()
            yield from ((fold, slice(*rows)) for rows in pairwise(edges))

    def stops(self, tokens: Tensor) -> Tensor:
        """Where the run through each token ends: at a termination or at a final state."""
        ends = (self.discounts == 0).nonzero()[:, 0]
        return ends[torch.searchsorted(ends, tokens)]

    def discount(self, tokens: Tensor, later: Tensor) -> Tensor:
        """From each token to a later one of its run."""
        logs = pad(self.discounts.where(self.discounts > 0, 1).log().cumsum(dim=0), (1, 0))
        return (logs[later] - logs[tokens]).exp()

    def lambda_errors(self, values: Tensor, trace: float) -> Tensor:
        """The λ-return less the value: Σ_k (γλ)ᵏ δ_{j+k}, with δ_j = r_j + γ_j v_{j+1} − v_j."""
        errors = self.is_source * (self.rewards + self.discounts * values.roll(-1) - values)
        return discounted_returns(errors, trace * self.discounts)

    def thinned(self, size: int, window: int, rng: np.random.Generator) -> "Context":
        """About `size` tokens, in windows drawn evenly from the folds."""
        if len(self) <= size:
            return self
        windows, edges = [], [0]
        for first, stop in pairwise(self.fold_edges):
            starts = rng.permutation(np.arange(first, stop, window))
            for start in starts[: max(1, size // ((len(self.fold_edges) - 1) * window))]:
                windows.append(torch.arange(start, min(start + window, stop)))
            edges.append(sum(map(len, windows)))
        tokens = torch.cat(windows)
        keeps_successor = (tokens.roll(-1) == tokens + 1) | (self.discounts[tokens] == 0)
        is_source = self.is_source[tokens] & keeps_successor
        rewards, discounts = (x[tokens] * is_source for x in (self.rewards, self.discounts))
        states, actions = self.states[tokens], self.actions[tokens]
        parts = states, actions, rewards, discounts, is_source, tuple(edges)
        return Context(*parts, weighting=self._weighting_of(tokens))

    def of_folds(self, folds: Sequence[int]) -> "Context":
        """The tokens of those folds alone, dealt into as many folds as there were."""
        tokens = torch.cat([torch.arange(*self.fold_edges[k : k + 2]) for k in folds])
        rewards, discounts, is_source = (
            x[tokens] for x in (self.rewards, self.discounts, self.is_source)
        )
        edges = _even_edges(discounts, len(self.fold_edges) - 1)
        parts = self.states[tokens], self.actions[tokens], rewards, discounts, is_source, edges
        return Context(*parts, weighting=self._weighting_of(tokens))

    def _weighting_of(self, tokens: Tensor) -> Tensor | None:
        return None if self.weighting is None else self.weighting[tokens]

    def looking_ahead(self, steps: int | None) -> Self:
        """The discounted problem that looks about that far ahead."""
        return self if steps is None else replace(self, discounts=self.discounts * reach(steps))


def _even_edges(discounts: Tensor, folds: int) -> tuple[int, ...]:
    count = len(discounts)
    ends, even = (discounts == 0).nonzero().cpu() + 1, torch.arange(1, folds) * count // folds
    near = ends[(ends - even).abs().argmin(dim=0), 0]
    return (0, *near.where((near - even).abs() < count // (2 * folds + 2), even).tolist(), count)


def reach(steps: int) -> float:
    """The discount under which the future counts for that many steps. It never ends a run."""
    return max(1 - 1 / steps, 1e-6)


def slices(start: int, stop: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def and_one_more(by_token: Tensor, rows: slice) -> Tensor:
    """For the tokens and their successors. The last token has none, so any will do."""
    part = by_token[rows.start : rows.stop + 1]
    return part if rows.stop < len(by_token) else torch.cat([part, part[-1:]])
