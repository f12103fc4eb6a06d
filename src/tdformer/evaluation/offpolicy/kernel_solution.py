"""One policy on a `KernelModel`: its action values, and how far to trust them."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tdformer._devices import add_product
from tdformer.evaluation.fixed_point import one_step_later, solve_adjoint, solve_values
from tdformer.evaluation.kernel_space import DenseEquations
from tdformer.evaluation.offpolicy.actions import Choice
from tdformer.evaluation.offpolicy.critics import KernelQ
from tdformer.evaluation.offpolicy.kernel import Chunk, KernelModel
from tdformer.evaluation.offpolicy.reading import Reading
from tdformer.evaluation.offpolicy.stitching import followed, stitched_values
from tdformer.td.scan import accumulate

_MOST_RAISES = 3
_BIAS_OF_DISTANCE, _BIAS_OF_SPREAD = 0.03, 0.02
_TOLERATED_CANCELLING = 2.5  # the sum of the weights' sizes over their sum
_STITCHED_BEYOND = 0.05  # of the value not covered
_LAG_TRACE = 0.8


class KernelSolution:
    def __init__(self, model: KernelModel, choice: Choice) -> None:
        self._model, self._choice, self._next = model, choice, choice.mean.roll(-1, dims=0)
        self._lookaheads = torch.zeros_like(model.grams)
        for chunk, ahead in self._with_policy():
            add_product(self._lookaheads[chunk.fold], chunk.now, ahead, model.context.device)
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
        fitted, held_out, mass, plain_errors = torch.zeros(4, len(context), dtype=torch.float64)
        for chunk, ahead in self._with_policy():
            both = torch.cat([self._weights, self._held_out_weights[chunk.fold]], dim=1)
            now, ratios = (chunk.now @ torch.cat([both, adjoint], dim=1)).split(2 * stages, dim=1)
            later = one_step_later((ahead @ both).unflatten(1, (2, stages)), model.horizon)
            errors = context.rewards[chunk.rows, None, None] + later - now.unflatten(1, (2, stages))
            fitted[chunk.rows], held_out[chunk.rows] = torch.einsum("jkh,jh->kj", errors, ratios)
            mass[chunk.rows], plain_errors[chunk.rows] = ratios.sum(dim=1), errors[:, 0].mean(dim=1)

        start_values, correction = torch.cat(values), float(fitted.sum())
        value, uncovered = float(start_values.mean()), self._uncovered(mass)
        if uncovered > _STITCHED_BEYOND:
            coarse = self._stitched_value(scaled, choice)
            correction += uncovered * (coarse - value - correction) if math.isfinite(coarse) else 0
        decays = _LAG_TRACE * context.discounts.roll(1) * context.is_source
        lagged = (accumulate(mass[:, None], decays)[:, 0] - mass) * plain_errors
        bias = self._possible_bias(functional[:, -1], scaled, value)
        return Reading(start_values, held_out, correction, bias, uncovered, lagged)

    def _stitched_value(self, starts: Tensor, choice: Choice) -> float:
        model, context = self._model, self._model.context
        rows, taken = model.landmarks, model.neighbours.taken
        onward = followed(
            model.successors, taken, model.actions, self._choice.at((rows + 1) % len(context))
        )
        values = stitched_values(
            onward, context.rewards[rows], context.discounts[rows], model.horizon
        )
        nearest = model.neighbours.of(starts @ model.basis.states.metric)
        return float(np.mean(followed(nearest, taken, model.actions, choice) @ values.numpy()))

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

    def _with_policy(self) -> Iterator[tuple[Chunk, Tensor]]:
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
