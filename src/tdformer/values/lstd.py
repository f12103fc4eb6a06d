"""Least-squares TD and its adjoint, on any linear features.

LSTD(λ) (Boyan, 2002) finds the weights at which TD's expected update is 0. With features φ_j,
the target policy's expected features φ'_j after them, and traces z_j = φ_j + λ γ_{j−1} z_{j−1}:

    (C − B) w = b,   C = Σ z_j φ_jᵀ + ρK,   B = Σ γ_j z_j φ'_jᵀ,   b = Σ z_j r_j.

ρK is the weight decay. On features of (s, a), with λ = 0, this is LSTDQ (Lagoudakis and Parr,
2003). With a horizon it is fitted value iteration: C w_h = b + B w_{h−1}, for h = 1 … H. Weights
have one column for each such *stage*, or a single one. Each further outcome only adds a column to
b, so all *amounts*, the reward first, share the factors of the equations. A transition's sample
weight multiplies its z_j, and so its term in every sum.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.policies.targets import Target
from tdformer.support.devices import CPU, moved
from tdformer.td.context import Context, and_one_more, slices
from tdformer.td.scan import accumulate, running_products
from tdformer.transitions.actions import Decisions
from tdformer.transitions.batch import Batch, Returns

# A tensor, or something sparser that has its `@` and `.T`.
Matrix = Any


class Chunk(Protocol):
    """A chunk has φ of n tokens, and the expected features φ' of them and of one token more."""

    def read(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return Q = φw, (n, c), and V = φ'w, (n + 1, c), for weights (m, c)."""

    def summed(self, at_pairs: Tensor, at_states: Tensor) -> Tensor:
        """Return φᵀ `at_pairs` + φ'ᵀ `at_states`, (m, c), which is the transpose of `read`."""


@dataclass(frozen=True)
class PlainChunk:
    """A plain chunk holds both matrices."""

    taken: Matrix
    expected: Matrix

    def read(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        return product(self.taken, weights), product(self.expected, weights)

    def summed(self, at_pairs: Tensor, at_states: Tensor) -> Tensor:
        return product(self.taken.T, at_pairs) + product(self.expected.T, at_states)


@dataclass(frozen=True)
class StateChunk:
    """For the logging policy φ is φ', so one product serves for both."""

    features: Tensor

    def read(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        values = product(self.features, weights)
        return values[:-1], values

    def summed(self, at_pairs: Tensor, at_states: Tensor) -> Tensor:
        return product(self.features.T, pad(at_pairs, (0, 0, 0, 1)).add_(at_states))


def product(features: Matrix, columns: Tensor) -> Tensor:
    """Return `features @ columns` in float64, multiplied in the features' own precision."""
    if not isinstance(features, Tensor):
        sparse: Tensor = features @ columns
        return sparse
    # A BLAS is several times quicker with the narrow factor on the left.
    narrow = columns.T.to(features.dtype, memory_format=torch.contiguous_format).contiguous()
    return (narrow @ features.T).T.to(torch.float64, memory_format=torch.contiguous_format)


class Design(ABC):
    """A design gives a row of features for each token, a chunk of rows at a time.

    Attributes:
        trace: λ.
        is_table: states are names, so that a fit is exact and no distance means anything.
    """

    trace: float = 0.0
    is_table = False

    @property
    @abstractmethod
    def size(self) -> int:
        """Return the number of features, m."""

    @property
    def device(self) -> torch.device:
        return CPU

    @property
    def chunk_rows(self) -> int:
        return 512

    @abstractmethod
    def encode(self, states: Tensor) -> Tensor:
        """Return raw states on one scale, or as indices into a table."""

    @abstractmethod
    def of_states(self, states: Tensor, policy: Decisions | None = None) -> Matrix:
        """Return the expected features under the policy, whose product with w is V."""

    def of_tokens(self, context: Context, rows: slice) -> Matrix:
        """Return `of_states` of those tokens and one more, with no policy.

        It must not be written to.
        """
        return self.of_states(and_one_more(context.states, rows))

    def of_transitions(
        self, context: Context, rows: slice, policies: Sequence[Decisions]
    ) -> tuple[Matrix, Iterator[Matrix]]:
        """Return φ of those tokens, and for each policy `of_states` of them and one more."""
        features = self.of_tokens(context, rows)
        return features[:-1], iter([features])

    def chunks(
        self, context: Context, rows: slice, policies: Sequence[Decisions]
    ) -> Iterator[Chunk]:
        """Yield the features of those tokens for each policy."""
        taken, by_policy = self.of_transitions(context, rows, policies)
        return (PlainChunk(taken, expected) for expected in by_policy)

    def action_values(
        self, context: Context, rows: slice, policy: Decisions, weights: Tensor, stage: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return Q at those tokens and stages, and its mean under the policy, each (n, amounts).

        `weights` are (m, amounts, stages), and `stage` is (n,).
        """
        if weights.shape[2] == 1:
            q, v = next(self.chunks(context, rows, [policy])).read(weights[..., 0])
            return q, v[:-1]
        taken, (expected,) = self.of_transitions(context, rows, [policy])
        by_token = weights.permute(2, 0, 1)[stage]  # (n, m, amounts)
        return (taken[:, None] @ by_token)[:, 0], (expected[:-1, None] @ by_token)[:, 0]

    def decisions(self, batch: Batch, target: Target) -> Decisions:
        return target.remembered(batch)

    def read(self, states: Tensor, weights: Tensor, policy: Decisions | None = None) -> Tensor:
        """Return the values (n, ...) for weights (m, ...), on the states' own device."""
        columns = weights.reshape(len(weights), -1)
        # Filled in place: many small results between large temporaries would fragment the heap.
        values = states.new_empty(len(states), columns.shape[1])
        for rows in slices(0, len(states), self.chunk_rows):
            features = self.of_states(states[rows], policy and policy[rows])
            values[rows].copy_(product(features, columns))
        return values.view(len(states), *weights.shape[1:])

    def by_fold(self, context: Context, weights: Sequence[Tensor]) -> Tensor:
        """Return each token's values under its fold's `weights`, on the CPU."""
        there = context.on(self.device)
        values = context.rewards.new_empty(len(context), weights[0].shape[1])
        for fold, rows in context.chunks(self.chunk_rows):
            values[rows].copy_(product(self.of_tokens(there, rows), weights[fold])[:-1])
        return values

    def read_transitions(
        self, context: Context, weights: Tensor, policy: Decisions
    ) -> tuple[Tensor, Tensor]:
        """Return Q of each token and its V, on the CPU. `weights` are (m, columns)."""
        there = context.on(self.device)
        policy = moved(policy, self.device)
        q = there.rewards.new_empty(len(there), weights.shape[1])
        v = torch.empty_like(q)
        for _, rows in context.chunks(self.chunk_rows):
            q[rows], values = next(self.chunks(there, rows, [policy])).read(weights)
            v[rows] = values[:-1]
        return q.cpu(), v.cpu()

    def functional(
        self, states: Tensor, policy: Decisions, returns: Returns, horizon: int | None
    ) -> Tensor:
        """Return f, (m, stages), such that ⟨f, w⟩ is the sum of the returns' weighted values."""
        total = torch.zeros(self.size, horizon or 1, dtype=torch.float64, device=self.device)
        for part in returns.weight.nonzero()[:, 0].split(self.chunk_rows):
            tokens = returns.token[part]
            stages, column = returns.stage[part].unique(return_inverse=True)
            by_stage = returns.weight[part, None] * (column[:, None] == torch.arange(len(stages)))
            features = self.of_states(states[tokens], policy[tokens])
            if isinstance(features, Tensor):  # the adjoint would magnify a sum's rounding
                features = features.double()
            total[:, stages] += product(features.T, by_stage.to(self.device))
        return total

    def functionals(
        self, batch: Batch, policy: Decisions, on_policy: bool, horizon: int | None
    ) -> Tensor:
        """Return the functional of each of the batch's `returns`, (m, returns, stages)."""
        states = batch.on(self.device).states
        functionals = []
        for returns in batch.returns(on_policy):
            weighted = replace(returns, weight=returns.weight * batch.sample_weights[returns.first])
            functionals.append(self.functional(states, policy, weighted, horizon))
        return torch.stack(functionals, dim=1)


class Trace:
    """A trace computes z_j = x_j + λ γ_{j−1} z_{j−1}, over one chunk of tokens after another."""

    def __init__(self, trace: float, discounts: Tensor) -> None:
        self._decays = trace * discounts.roll(1) if trace else None
        self._last: Tensor | None = None

    def __call__(self, terms: Tensor, rows: slice) -> Tensor:
        """Return z for the `terms` x of those tokens, (n, c). If λ is 0, it is that same tensor."""
        if self._decays is None:
            return terms
        decays = self._decays[rows]
        traces = accumulate(terms, decays)
        if self._last is not None:
            traces.addcmul_(running_products(decays, dim=0)[:, None], self._last)
        self._last = traces[-1].clone()
        return traces


class Equations(Protocol):
    """LSTD's equations have the matrix L, which is C − B, or with a horizon C."""

    rewards: Tensor  # b, (m, amounts)

    def solve(self, right: Tensor, transposed: bool = False) -> Tensor:
        """Return L⁻¹ right, which is not finite if L is singular."""

    def back_up(self, weights: Tensor, transposed: bool = False) -> Tensor:
        """Return C⁻¹B weights. It needs a horizon."""


@dataclass(frozen=True, eq=False)
class Solution(ABC):
    """A solution has the weights of the whole log, and those without each fold in turn.

    `weights` and `held_out` are the reward's. Those `by_amount` are (m, amounts, stages).
    """

    design: Design
    horizon: int | None
    can_hold_out: Sequence[bool]

    @abstractmethod
    def equations(self, without_fold: int | None) -> Equations:
        """Return the equations of the log without that fold, or of all of it."""

    def shrinkage(self, adjoint: Tensor, amount: int = 0) -> float:
        """Return what the decay took off the adjoint's estimate, to first order: uᵀρKw."""
        return 0.0

    @cached_property
    def whole(self) -> Any:
        """Return the equations of the whole log, which are factorised once."""
        return self.equations(None)

    @cached_property
    def by_amount(self) -> Tensor:
        return self._solved(self.whole)

    @cached_property
    def held_out_by_amount(self) -> list[Tensor]:
        return [
            self._solved(self.equations(fold)) if possible else self.by_amount
            for fold, possible in enumerate(self.can_hold_out)
        ]

    @property
    def weights(self) -> Tensor:
        return self.by_amount[:, 0]

    @property
    def held_out(self) -> list[Tensor]:
        return [weights[:, 0] for weights in self.held_out_by_amount]

    def adjoint(self, functional: Tensor) -> Tensor:
        """Return u = L⁻ᵀf, (m, stages). A TD error δ_j at stage h moves ⟨f, w⟩ by z_jᵀu_h δ_j.

        So n z_jᵀu estimates how much more often the policy makes transition j than the log does.
        """
        stages = list(functional.split(1, dim=1))
        for h in reversed(range(len(stages) - 1)):
            stages[h] = stages[h] + self.whole.back_up(stages[h + 1], transposed=True)
        adjoint: Tensor = self.whole.solve(torch.cat(stages, dim=1), transposed=True)
        return adjoint

    def values(self, states: Tensor, policy: Decisions | None = None) -> Tensor:
        return self.design.read(states, self.weights[:, -1], policy)

    def held_out_values(self, context: Context) -> Tensor:
        """Return the logging policy's value of each token, by the weights without its fold."""
        return self.design.by_fold(context, [weights[:, -1:] for weights in self.held_out])[:, 0]

    def moved_by(self, rewards: Tensor) -> Tensor:
        """Return how far each column of further `rewards` would move the last stage's weights."""
        return self._solved(self.whole, rewards)[..., -1]

    def _solved(self, equations: Equations, rewards: Tensor | None = None) -> Tensor:
        """Return the weights, (m, amounts, stages), for the equations' rewards or for others."""
        stages = [equations.solve(equations.rewards if rewards is None else rewards)]
        for _ in range((self.horizon or 1) - 1):
            stages.append(stages[0] + equations.back_up(stages[-1]))
        return torch.stack(stages, dim=2)
