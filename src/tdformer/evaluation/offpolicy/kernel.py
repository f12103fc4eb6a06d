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

from tdformer.evaluation.anchors import Anchors
from tdformer.evaluation.context import Context
from tdformer.evaluation.fixed_point import one_step_later, solve_adjoint, solve_values
from tdformer.evaluation.kernel_basis import KernelBasis, spread_out
from tdformer.evaluation.kernel_space import DenseEquations
from tdformer.evaluation.memory import history_gain
from tdformer.evaluation.offpolicy.actions import Actions, Choice
from tdformer.evaluation.offpolicy.basis import ActionBasis
from tdformer.evaluation.offpolicy.critics import KernelQ
from tdformer.evaluation.offpolicy.neighbours import Coverage, Neighbours
from tdformer.evaluation.offpolicy.reading import Reading
from tdformer.evaluation.scaling import Scaler
from tdformer.evaluation.selection import rough_fit
from tdformer.evaluation.support import share_beyond_horizon, unfamiliar_share
from tdformer.logs.states import StateSchema

_CENTRES = 800
_BANDWIDTH = 0.6
_METRIC_FLOOR = 0.05  # what mattered little to the logging policy may matter to another
_DECAYS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
_MOST_RAISES = 3
_BIAS_OF_DISTANCE, _BIAS_OF_SPREAD = 0.03, 0.02
_TOLERATED_CANCELLING = 2.5  # the sum of the weights' sizes over their sum
_CACHED_TOKENS = 40_000
_LANDMARKS, _PROBES = 20_000, 3000


@dataclass(frozen=True)
class _Chunk:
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

    def solve(self, choice: Choice) -> "KernelSolution":
        return KernelSolution(self, choice)

    def spread(self, by_row: Choice, token: Tensor) -> Choice:
        """From the log's rows to all tokens. A cut-off's last state takes the nearest row's."""
        row = torch.full((len(self.context),), -1).index_copy_(0, token, torch.arange(len(token)))
        row[row < 0] = row[self.landmarks[self.neighbours.of(self.keys[row < 0], 1)[:, 0]]]
        return by_row.at(row)

    def unsupported_share(self, tails: Anchors) -> float:
        return share_beyond_horizon(self.context, tails, self.horizon, self._rng)

    def unfamiliar_share(self, states: Tensor) -> float:
        return unfamiliar_share(self.context, self.scaler(states), self._rng)

    def chunks(self) -> Iterator[_Chunk]:
        return iter(self._cache) if self._cache else self._make_chunks()

    def _make_chunks(self) -> Iterator[_Chunk]:
        context = self.context
        for fold in range(context.folds):
            for rows in context.chunks(fold):
                scores = self.basis.states.features(context.states_and_one_more(rows))
                now = self.basis.modulate(scores[:-1], self.actions.embed(self._taken[rows]))
                now *= context.is_source[rows, None]
                yield _Chunk(fold, rows, now, scores[1:].mul_(context.discounts[rows, None]))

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
            self.grams[chunk.fold].addmm_(chunk.now.T, chunk.now)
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


class KernelSolution:
    def __init__(self, model: KernelModel, choice: Choice) -> None:
        self._model, self._choice, self._next = model, choice, choice.mean.roll(-1, dims=0)
        self._lookaheads = torch.zeros_like(model.grams)
        for chunk, ahead in self._with_policy():
            self._lookaheads[chunk.fold].addmm_(chunk.now.T, ahead)
        self._totals = [x.sum(dim=0) for x in (model.grams, self._lookaheads, model.rewards)]
        probes = model.probes[:1000]
        probed = model.basis.features(model.context.states[probes], choice.mean[probes])
        for raises in range(_MOST_RAISES + 1):
            self._decay = model.decay * 10**raises
            self._equations = self._equations_at(self._decay)
            self._weights = solve_values(self._equations, model.horizon)
            self.state_values = probed @ self._weights[:, -1]
            if _mostly_within(self.state_values, model.bounds):
                break

    @cached_property
    def critic(self) -> KernelQ:
        model = self._model
        keys, choices = model.neighbours.keys, self._choice.mean[model.landmarks]
        return KernelQ(
            model.scaler, model.actions, model.basis, self._weights[:, -1].clone(), keys, choices
        )

    def read(self, states: Tensor, choice: Choice) -> Reading:
        model, context = self._model, self._model.context
        scaled = model.scaler(states)
        parts = zip(scaled.split(4096), choice.mean.split(4096), strict=True)
        functional, values = torch.zeros_like(self._weights), []
        for features in (model.basis.features(*part) for part in parts):
            functional[:, -1] += features.sum(dim=0) / len(states)
            values.append(features @ self._weights[:, -1])
        adjoint = solve_adjoint(self._equations, functional)

        stages = self._weights.shape[1]
        fitted, held_out, mass = torch.zeros(3, len(context), dtype=torch.float64)
        for chunk, ahead in self._with_policy():
            both = torch.cat([self._weights, self._held_out_weights[chunk.fold]], dim=1)
            now, ratios = (chunk.now @ torch.cat([both, adjoint], dim=1)).split(2 * stages, dim=1)
            later = one_step_later((ahead @ both).unflatten(1, (2, stages)), model.horizon)
            errors = context.rewards[chunk.rows, None, None] + later - now.unflatten(1, (2, stages))
            fitted[chunk.rows], held_out[chunk.rows] = torch.einsum("jkh,jh->kj", errors, ratios)
            mass[chunk.rows] = ratios.sum(dim=1)

        start_values, correction = torch.cat(values), float(fitted.sum())
        bias = self._possible_bias(functional[:, -1], scaled, float(start_values.mean()))
        return Reading(start_values, held_out, correction, bias, self._uncovered(mass))

    def _possible_bias(self, mean_features: Tensor, starts: Tensor, value: float) -> float:
        """TD errors show only part of what the features miss. More shows when the decay changes,
        and it grows with the distance from the logging policy, whose errors largely cancel."""
        logged = self._model.logged
        distance = value - float(logged.basis.read(starts, logged.weights).mean())
        return math.hypot(
            float(mean_features @ (self._smoother_weights - self._weights)[:, -1]),
            _BIAS_OF_DISTANCE * distance,
            _BIAS_OF_SPREAD * float(self.state_values.std(correction=0)),
        )

    def _uncovered(self, mass: Tensor) -> float:
        """The adjoint weighs each transition by how often the policy would make it.

        Such weights are positive. Large ones of both signs mean that the fit extrapolates.
        """
        model = self._model
        following = self._choice.at((model.probes + 1) % len(model.context))
        weights = mass[model.probes].abs() * model.context.discounts[model.probes]
        by_action = weights @ model.coverage.uncovered(following) / weights.sum()
        extrapolated = 1 - _TOLERATED_CANCELLING * mass.sum() / mass.abs().sum()
        return float(torch.stack([by_action, extrapolated]).nan_to_num(0).max().clamp(0, 1))

    @cached_property
    def _held_out_weights(self) -> list[Tensor]:
        folds = self._model.context.folds
        equations = (
            self._equations_at(self._decay, k if folds > 1 else None) for k in range(folds)
        )
        return [solve_values(each, self._model.horizon) for each in equations]

    @cached_property
    def _smoother_weights(self) -> Tensor:
        return solve_values(self._equations_at(10 * self._decay), self._model.horizon)

    def _with_policy(self) -> Iterator[tuple[_Chunk, Tensor]]:
        for chunk in self._model.chunks():
            yield chunk, self._model.basis.modulate(chunk.ahead, self._next[chunk.rows])

    def _equations_at(self, decay: float, without: int | None = None) -> DenseEquations:
        model, (gram, lookahead, rewards) = self._model, self._totals
        if without is not None:
            gram, rewards = gram - model.grams[without], rewards - model.rewards[without]
            lookahead = lookahead - self._lookaheads[without]
        system = torch.add(gram, model.basis.penalty, alpha=decay)
        if model.horizon is None:
            return DenseEquations(system.sub_(lookahead), rewards)
        return DenseEquations(system, rewards, lookahead)


def _mostly_within(values: Tensor, bounds: tuple[float, float]) -> bool:
    lowest, highest = bounds
    slack = 0.1 * (highest - lowest if math.isfinite(highest - lowest) else float(values.std()))
    slack += 1e-6 * float(values.abs().max())
    return float(((values >= lowest - slack) & (values <= highest + slack)).double().mean()) >= 0.95
