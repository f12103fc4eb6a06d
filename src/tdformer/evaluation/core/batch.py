"""A piece of a log as tensors: one token for each state, sorted by fold."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdformer._devices import moved
from tdformer.logs.columns import Flags
from tdformer.td.scan import discounted_returns

_Value = TypeVar("_Value")


@dataclass(frozen=True, eq=False)
class Context:
    """Token j is a state. If it is a source, it earns `rewards[j]` and leads to token j + 1.

    A termination is a discount of 0. Where a run of transitions stops without one, its final state
    follows as a token that is no source, with reward and discount 0. Fold k is
    `fold_edges[k]:fold_edges[k + 1]`. `actions` are 0 unless another policy is to be valued.
    """

    states: Tensor
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    is_source: Tensor
    fold_edges: tuple[int, ...]
    _memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.rewards)

    def remembered(self, key: Hashable, compute: Callable[[], _Value]) -> _Value:
        """A small log is one batch that lasts through all passes, so this work is done once."""
        if key not in self._memo:
            self._memo[key] = compute()
        value: _Value = self._memo[key]
        return value

    def forget(self, key: Hashable) -> None:
        self._memo.pop(key, None)

    def on(self, device: torch.device) -> Self:
        if device == self.states.device:
            return self
        return self.remembered(device, lambda: moved(self, device))

    @property
    def sources(self) -> Tensor:
        return self.is_source.nonzero()[:, 0]

    def fold_of(self, tokens: Tensor) -> Tensor:
        return torch.bucketize(tokens.contiguous(), torch.tensor(self.fold_edges[1:]), right=True)

    def chunks(self, size: int) -> Iterator[tuple[int, slice]]:
        """All tokens in order, with the fold of each chunk."""
        for fold, edges in enumerate(pairwise(self.fold_edges)):
            yield from ((fold, rows) for rows in slices(*edges, size))

    def stops(self, tokens: Tensor) -> Tensor:
        """Where the run through each token ends: at a termination or at a final state."""
        ends = (self.discounts == 0).nonzero()[:, 0]
        return ends[torch.searchsorted(ends, tokens)]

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
        return Context(states, actions, rewards, discounts, is_source, tuple(edges))

    def looking_ahead(self, steps: int | None) -> Self:
        """The discounted problem that looks about that far ahead."""
        return self if steps is None else replace(self, discounts=self.discounts * reach(steps))


@dataclass(frozen=True)
class Returns:
    """An n-step return for each episode: earned + weight · V(token), with V at that stage.

    With a horizon, stage h is the value over h + 1 steps. `first` is the episode's first token.
    """

    earned: Tensor
    weight: Tensor
    stage: Tensor
    token: Tensor
    first: Tensor

    @classmethod
    def from_start(cls, first: Tensor, horizon: int | None) -> "Returns":
        """With n = 0."""
        ones = torch.ones(len(first), dtype=torch.float64)
        return cls(0 * ones, ones, torch.full_like(first, (horizon or 1) - 1), first, first)

    def __getitem__(self, episodes: Flags) -> "Returns":
        return Returns(*(part[torch.from_numpy(episodes)] for part in vars(self).values()))


@dataclass(frozen=True, eq=False)
class Batch(Context):
    """A context that knows where its tokens came from.

    Attributes:
        unit: each token's independent unit, as a hash.
        row: its row of the log. A final state has the row that led to it.
        columns: those that the log keeps, for each token.
        has_columns: false for a final state that is no row of the log.
        starts: the 0-step return of each episode that starts here: its first state's value.
        tails: its longest one: all that it earned, and the value of where it was cut off.
        start_sets: masks over those episodes: all of them, and then each segment.
    """

    unit: Tensor
    row: Tensor
    columns: dict[str, NDArray[Any]]
    has_columns: Flags
    starts: Returns
    tails: Returns
    start_sets: list[Flags]

    def returns(self, on_policy: bool) -> list[Returns]:
        """The means to be estimated. Logged rewards say nothing of another policy's return."""
        kinds = (self.starts, self.tails) if on_policy else (self.starts,)
        return [kind[episodes] for episodes in self.start_sets for kind in kinds]


def reach(steps: int) -> float:
    """The discount under which the future counts for that many steps. It never ends a run."""
    return max(1 - 1 / steps, 1e-6)


def slices(start: int, stop: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def and_one_more(by_token: Tensor, rows: slice) -> Tensor:
    """For the tokens and their successors. The last token has none, so any will do."""
    part = by_token[rows.start : rows.stop + 1]
    return part if rows.stop < len(by_token) else torch.cat([part, part[-1:]])
