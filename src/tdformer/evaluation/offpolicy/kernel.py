"""Continuous states or actions: the fixed point of kernel TD on pairs (s, a).

With C = Σ φ_j φ_jᵀ + decay and B = Σ γ_j φ_j φ'_jᵀ, the weights solve (C − B) w = Σ φ_j r_j. Only B
depends on the policy, whose mean features at the next state are φ'. There is no trace, since the
logged actions that follow are not the policy's.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tdformer._devices import add_product
from tdformer.evaluation.anchors import Anchors
from tdformer.evaluation.context import Context
from tdformer.evaluation.kernel_basis import KernelBasis, spread_out
from tdformer.evaluation.kernel_space import DenseEquations
from tdformer.evaluation.memory import history_gain
from tdformer.evaluation.offpolicy.actions import Actions, Choice
from tdformer.evaluation.offpolicy.basis import ActionBasis
from tdformer.evaluation.offpolicy.neighbours import Coverage, Neighbours
from tdformer.evaluation.scaling import Scaler
from tdformer.evaluation.selection import rough_fit
from tdformer.evaluation.support import share_beyond_horizon, unfamiliar_share
from tdformer.logs.states import StateSchema

_CENTRES = 800
_BANDWIDTH = 0.6
_METRIC_FLOOR = 0.05  # what mattered little to the logging policy may matter to another
_DECAYS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
_CACHED_TOKENS = 40_000
_LANDMARKS, _PROBES = 20_000, 3000


@dataclass(frozen=True)
class Chunk:
    fold: int
    rows: slice
    now: Tensor  # φ of the logged pairs, and 0 for a token that is no source
    ahead: Tensor  # γ times the next states' scores, before any action


class KernelModel:
    """All that does not depend on the policy."""

    def __init__(
        self,
        context: Context,
        taken: Tensor,
        actions: Actions,
        schema: StateSchema,
        horizon: int | None,
        bounds: tuple[float, float],
        rng: np.random.Generator,
    ) -> None:
        self.actions, self.horizon, self.bounds, self._taken = actions, horizon, bounds, taken
        self.points, self.point_of_token = context.states, torch.arange(len(context))
        self.scaler = Scaler.fit(context.states, schema)
        self.context = context = context.with_states(self.scaler(context.states))
        self.logged = rough_fit(context.looking_ahead(horizon) if horizon else context, rng)
        self.history_gain = history_gain(self.logged.sample, self.logged.held_out, tabular=False)
        self._rng = rng

        sources = context.is_source.nonzero()[:, 0]
        self.landmarks = sources[rng.permutation(len(sources))[:_LANDMARKS]]
        self.basis = self._draw_basis(rng)
        self.keys = context.states @ self.basis.states.metric
        self.neighbours = Neighbours(self.keys[self.landmarks], taken[self.landmarks])
        self.probes = self.landmarks[:_PROBES]
        nearest = self.neighbours.of(self.keys[(self.probes + 1) % len(context)])
        own = self.neighbours.of(self.keys[self.probes[:1000]])
        self.coverage = Coverage(self.neighbours, actions, nearest, own)

        self._cache = list(self._make_chunks()) if len(context) <= _CACHED_TOKENS else None
        self._sum_and_choose_decay()

    def spread(self, by_row: Choice, token: Tensor) -> Choice:
        """From the log's rows to all tokens. A cut-off's last state takes the nearest row's."""
        row = torch.full((len(self.context),), -1).index_copy_(0, token, torch.arange(len(token)))
        row[row < 0] = row[self.landmarks[self.neighbours.of(self.keys[row < 0], 1)[:, 0]]]
        return by_row.at(row)

    def unsupported_share(self, tails: Anchors) -> float:
        return share_beyond_horizon(self.context, tails, self.horizon, self._rng)

    def unfamiliar_share(self, states: Tensor) -> float:
        return unfamiliar_share(self.context, self.scaler(states), self._rng)

    @cached_property
    def successors(self) -> Tensor:
        """The neighbours of each landmark's next state."""
        return self.neighbours.of(self.keys[(self.landmarks + 1) % len(self.context)])

    def chunks(self) -> Iterator[Chunk]:
        return iter(self._cache) if self._cache else self._make_chunks()

    def _make_chunks(self) -> Iterator[Chunk]:
        context = self.context
        for fold in range(context.folds):
            for rows in context.chunks(fold):
                scores = self.basis.states.features(context.states_and_one_more(rows))
                now = self.basis.modulate(scores[:-1], self.actions.embed(self._taken[rows]))
                now *= context.is_source[rows, None]
                yield Chunk(fold, rows, now, scores[1:].mul_(context.discounts[rows, None]))

    def _draw_basis(self, rng: np.random.Generator) -> ActionBasis:
        found = self.logged.basis.metric
        strengths, directions = torch.linalg.eigh(found @ found.T)
        metric = directions * (strengths / strengths.sum() * len(strengths) + _METRIC_FLOOR).sqrt()
        states, embedded = (
            self.context.states[self.landmarks],
            self.actions.embed(self._taken[self.landmarks]),
        )
        typical = float((2 * (states @ metric).var(dim=0, correction=0).sum()).sqrt()) or 1.0
        metric = metric / (_BANDWIDTH * typical)
        places = torch.cat([states @ metric, 0.1 * embedded], dim=1)
        distinct = torch.from_numpy(
            np.sort(np.unique(places.numpy(), axis=0, return_index=True)[1])
        )
        chosen = distinct[spread_out(places[distinct], _CENTRES, rng)]
        return ActionBasis(KernelBasis(metric, states[chosen]), embedded[chosen])

    def _sum_and_choose_decay(self) -> None:
        """The decay is the best, on held-out folds, for a backup of the logging policy's V."""
        context, size = self.context, len(self.basis.penalty)
        later = self.logged.basis.read(context.states, self.logged.weights).roll(-1)
        targets = torch.stack([context.rewards, context.rewards + context.discounts * later], dim=1)
        self.grams = context.rewards.new_zeros(context.folds, size, size)
        sums = context.rewards.new_zeros(context.folds, size, 2)
        for chunk in self.chunks():
            add_product(self.grams[chunk.fold], chunk.now, chunk.now, context.device)
            sums[chunk.fold].addmm_(chunk.now.T, targets[chunk.rows])
        self.rewards = sums[..., :1]
        losses = torch.zeros(len(_DECAYS), dtype=torch.float64)
        for fold in range(min(2, context.folds)):
            gram, right = (
                self.grams.sum(dim=0) - self.grams[fold],
                (sums.sum(dim=0) - sums[fold])[:, 1:],
            )
            for i, decay in enumerate(_DECAYS):
                w = DenseEquations(gram + decay * self.basis.penalty, right).solve(right)[:, 0]
                losses[i] += w @ self.grams[fold] @ w - 2 * w @ sums[fold, :, 1]
        self.decay = _DECAYS[int(losses.nan_to_num(math.inf).argmin())]
