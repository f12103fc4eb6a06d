"""The third pass: how far each independent unit moves each estimate.

To first order, an estimate ⟨f, w⟩ is off by Σ_j z_jᵀu δ_j, with u its adjoint and δ the TD errors
of the true values. Those of the fit without transition j's fold stand in for them (cross-fitting).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import torch
from torch import Tensor

from tdformer._devices import moved
from tdformer.evaluation.core.batch import Batch
from tdformer.evaluation.core.lstd import Design, Matrix, Trace, one_step_later
from tdformer.evaluation.core.settings import Settings
from tdformer.evaluation.core.survey import Additive, Each
from tdformer.evaluation.core.targets import Target


@dataclass(frozen=True)
class UnitSums:
    """A row for each unit that occurs, and a column for each estimate.

    Attributes:
        units: hashes modulo `modulus`.
        through_fit: Σ z_jᵀu δ_j over the unit's transitions.
        terms: the sum of its episodes' own returns, of which it has `episodes`.
        lagged: for another policy, its TD errors times the weights of the steps before them.
        weight, absolute_weight: for another policy, Σ z_jᵀu and Σ |z_jᵀu|.
    """

    modulus: int
    units: Tensor
    through_fit: Tensor
    terms: Tensor
    episodes: Tensor
    lagged: Tensor
    weight: Tensor
    absolute_weight: Tensor

    def __add__(self, other: "UnitSums") -> "UnitSums":
        modulus = min(self.modulus, other.modulus)
        units, row = (torch.cat([self.units, other.units]) % modulus).unique(return_inverse=True)
        both = (torch.cat(pair) for pair in zip(self._sums, other._sums, strict=True))
        added = (x.new_zeros(len(units), x.shape[1]).index_add_(0, row, x) for x in both)
        return UnitSums(modulus, units, *added)

    def diluted(self, share: float) -> "UnitSums":
        """A transition's weight in an estimate falls in step with its share of all transitions."""
        return replace(self, through_fit=share * self.through_fit)

    @property
    def _sums(self) -> list[Tensor]:
        return list(vars(self).values())[2:]


@dataclass(frozen=True)
class Surprises:
    """The transitions with the largest held-out TD errors."""

    most: int
    errors: Tensor
    rows: Tensor
    rewards: Tensor
    units: Tensor
    states: Tensor

    def __add__(self, other: "Surprises") -> "Surprises":
        pairs = zip(self._columns, other._columns, strict=True)
        return Surprises(self.most, *map(torch.cat, pairs)).largest()

    def largest(self) -> "Surprises":
        top = self.errors.abs().argsort(descending=True, stable=True)[: self.most]
        return Surprises(self.most, *(column[top] for column in self._columns))

    @property
    def _columns(self) -> list[Tensor]:
        return list(vars(self).values())[1:]


@dataclass(frozen=True)
class Errors(Additive):
    """Of one target. `squares` is the sum of its squared held-out TD errors at each stage."""

    by_unit: UnitSums
    squares: Tensor
    surprises: Surprises


@dataclass(frozen=True)
class Weights:
    """All that a worker needs of a solution.

    Each block of `adjoints` is (m, estimates, stages). A segment has a block of its own, so that
    asking for it does not even change the rounding of the others.
    """

    fitted: Tensor
    held_out: list[Tensor]
    adjoints: list[Tensor]


@dataclass(frozen=True)
class ErrorPass:
    """Called on batches, it gives the `Errors` of each target."""

    design: Design
    targets: Sequence[Target]
    weights: Sequence[Weights]
    settings: Settings
    modulus: int

    def __call__(self, batches: Iterable[Batch]) -> Each:
        return reduce(add, map(self._of_batch, batches))

    def _of_batch(self, batch: Batch) -> Each:
        design, there = self.design, batch.on(self.design.device)
        policies = [moved(design.decisions(batch, x), design.device) for x in self.targets]
        running = [
            _RunningErrors(self, batch, target.on_policy, weights)
            for target, weights in zip(self.targets, self.weights, strict=True)
        ]
        for fold, rows in batch.chunks(design.chunk_rows):
            now, expected = design.of_transitions(there, rows, policies)
            for each, features in zip(running, expected, strict=True):
                each.add(fold, rows, now, features)
        return Each(each.result() for each in running)


class _RunningErrors:
    """One target on one batch."""

    def __init__(self, work: ErrorPass, batch: Batch, on_policy: bool, weights: Weights) -> None:
        device, tuning = work.design.device, work.settings.tuning
        self._work, self._batch, self._there = work, batch, batch.on(device)
        self._on_policy, self._weights = on_policy, weights
        self._units, self._unit = batch.unit.unique(return_inverse=True)
        self._unit_there, discounts = self._unit.to(device), self._there.discounts
        # The logging policy has eligibility traces. Another has none, but is checked for lags.
        trace = work.design.trace if on_policy else tuning.lag_trace
        self._traces = [Trace(trace, discounts) for _ in weights.adjoints]
        self._sums = [
            discounts.new_zeros(len(self._units), 1 if on_policy else 4, block.shape[1])
            for block in weights.adjoints
        ]
        self._squares = discounts.new_zeros(weights.fitted.shape[1])
        stage = torch.zeros_like(batch.unit).index_copy_(0, batch.tails.token, batch.tails.stage)
        self._tail_stage = stage.to(device)
        self._first_values, self._tail_values, self._errors = discounts.new_empty(3, len(batch))

    def add(self, fold: int, rows: slice, now: Matrix, expected: Matrix) -> None:
        values, errors = self._td_errors(rows, now, expected, self._weights.held_out[fold])
        self._first_values[rows], self._errors[rows] = values[:, -1], errors[:, -1]
        self._tail_values[rows] = values.gather(1, self._tail_stage[rows, None])[:, 0]
        self._squares += errors.square().sum(dim=0)
        if not self._on_policy:
            fitted = self._td_errors(rows, now, expected, self._weights.fitted)[1].mean(1, True)
        for block, trace, sums in zip(
            self._weights.adjoints, self._traces, self._sums, strict=True
        ):
            ratios = (now @ block.flatten(1)) * self._there.is_source[rows, None]
            ratios = (trace(ratios, rows) if self._on_policy else ratios).unflatten(
                1, block.shape[1:]
            )
            parts = [(ratios * errors[:, None]).sum(dim=2)]
            if not self._on_policy:
                weight = ratios.sum(dim=2)
                parts += [(trace(weight.clone(), rows) - weight) * fitted, weight, weight.abs()]
            sums.index_add_(0, self._unit_there[rows], torch.stack(parts, dim=1))

    def result(self) -> Errors:
        batch, sums = self._batch, torch.cat(self._sums, dim=2).cpu()
        through_fit, *checks = sums.unbind(dim=1)
        terms, episodes = torch.zeros(2, *through_fit.shape, dtype=torch.float64)
        by_token = [x.cpu() for x in (self._first_values, self._tail_values)]
        for i, returns in enumerate(batch.returns(self._on_policy)):
            values = by_token[i % 2 * self._on_policy][returns.token].where(returns.weight != 0, 0)
            unit = self._unit[returns.first]
            terms[:, i].index_add_(0, unit, returns.earned + returns.weight * values)
            episodes[:, i] = torch.bincount(unit, minlength=len(self._units))
        checks = checks or [through_fit[:, :0]] * 3
        by_unit = UnitSums(self._work.modulus, self._units, through_fit, terms, episodes, *checks)

        errors, most = self._errors.cpu().nan_to_num(0), self._work.settings.tuning.surprises
        top = batch.sources[
            errors[batch.sources].abs().argsort(descending=True, stable=True)[:most]
        ]
        columns = (errors, torch.from_numpy(batch.row), batch.rewards, batch.unit, batch.states)
        return Errors(by_unit, self._squares.cpu(), Surprises(most, *(x[top] for x in columns)))

    def _td_errors(
        self, rows: slice, now: Matrix, expected: Matrix, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """V and δ = r + γ V' − φᵀw, each (tokens, stages)."""
        batch, values = self._there, expected @ weights
        later = batch.discounts[rows, None] * one_step_later(values[1:], self._work.settings.stages)
        errors = batch.rewards[rows, None] + later - now @ weights
        return values[:-1], errors * batch.is_source[rows, None]
