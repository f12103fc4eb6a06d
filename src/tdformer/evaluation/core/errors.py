"""The third pass: how far each independent unit moves each estimate.

To first order, an estimate ⟨f, w⟩ is off by Σ_j z_jᵀu δ_j, with u its adjoint and δ the TD errors
of the true values. Those of the fit without transition j's fold stand in for them (cross-fitting).
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tdformer._devices import moved
from tdformer._parallel import Additive, Each, added
from tdformer.evaluation.core.batch import Batch
from tdformer.evaluation.core.layout import Layout
from tdformer.evaluation.core.lstd import Design, Matrix, Trace
from tdformer.evaluation.core.survey import Range
from tdformer.evaluation.core.targets import Target
from tdformer.td.context import Context

# What is summed over a unit: z_jᵀu δ_j, its episodes' own returns, and their number. For another
# policy also δ_j times the weights of the steps before it, the weight z_jᵀu, its size and square.
THROUGH_FIT, RETURNS, EPISODES, LAGGED, WEIGHT, ABSOLUTE_WEIGHT, SQUARED_WEIGHT = _KINDS = range(7)


@dataclass(frozen=True)
class UnitSums:
    """`sums` is (units, the sums above, estimates). `units` are hashes modulo `modulus`."""

    modulus: int
    units: Tensor
    sums: Tensor

    def __add__(self, other: "UnitSums") -> "UnitSums":
        modulus, both = min(self.modulus, other.modulus), torch.cat([self.sums, other.sums])
        units, row = (torch.cat([self.units, other.units]) % modulus).unique(return_inverse=True)
        sums = both.new_zeros(len(units), *both.shape[1:]).index_add_(0, row, both)
        return UnitSums(modulus, units, sums)


@dataclass(frozen=True)
class Errors(Additive):
    """Of one target.

    Attributes:
        squares: the sum of the squared held-out TD errors at each stage.
        surprises: their range, at the last stage.
        largest: each batch's largest ones, as rows of (error, row, reward, unit, *state).
    """

    by_unit: UnitSums
    squares: Tensor
    surprises: Range
    largest: list[Tensor]


@dataclass(frozen=True)
class Solved:
    """All that a worker needs of one target's solution.

    Each block of `adjoints` is (m, estimates, stages). A segment has a block of its own, so that
    asking for it does not even change the rounding of the others.
    """

    target: Target
    weights: Tensor
    held_out: list[Tensor]
    adjoints: list[Tensor]


def weigh(design: Design, solved: list[Solved], layout: Layout, batches: Iterable[Batch]) -> Each:
    """The `Errors` of each target. They share each chunk's kernel scores."""

    def of(batch: Batch) -> Each:
        policies = [moved(design.decisions(batch, each.target), design.device) for each in solved]
        running = [_RunningErrors(design, each, layout, batch) for each in solved]
        for fold, rows in batch.chunks(design.chunk_rows):
            now, expected = design.of_transitions(batch.on(design.device), rows, policies)
            for each, features in zip(running, expected, strict=True):
                each.add(fold, rows, now, features)
        return Each(each.result() for each in running)

    return added(map(of, batches))


class _RunningErrors:
    def __init__(self, design: Design, solved: Solved, layout: Layout, batch: Batch) -> None:
        self._solved, self._layout, self._on_policy = solved, layout, solved.target.on_policy
        self._batch, self._there = batch, batch.on(design.device)
        self._horizon = layout.settings.stages
        self._units, self._unit = batch.unit.unique(return_inverse=True)
        stage = torch.zeros_like(batch.unit).index_copy_(0, batch.tails.token, batch.tails.stage)
        self._unit_there, self._tail_stage = moved((self._unit, stage), design.device)
        # The logging policy has eligibility traces. Another has none, but is checked for lags.
        trace = design.trace if self._on_policy else layout.settings.tuning.lag_trace
        self._traces = [Trace(trace, self._there.discounts) for _ in solved.adjoints]
        zeros, kinds = self._there.discounts.new_zeros, LAGGED if self._on_policy else len(_KINDS)
        self._sums = [zeros(len(self._units), kinds, x.shape[1]) for x in solved.adjoints]
        self._squares, self._by_token = zeros(solved.weights.shape[1]), zeros(3, len(batch))

    def add(self, fold: int, rows: slice, now: Matrix, expected: Matrix) -> None:
        under = partial(_td_errors, self._there, rows, now, expected, horizon=self._horizon)
        values, errors = under(self._solved.held_out[fold])
        at_tail = values.gather(1, self._tail_stage[rows, None])[:, 0]
        self._by_token[:, rows] = torch.stack([values[:, -1], at_tail, errors[:, -1]])
        self._squares += errors.square().sum(dim=0)
        if not self._on_policy:
            fitted = under(self._solved.weights)[1].mean(1, True)
        unit, source = self._unit_there[rows], self._there.is_source[rows, None]
        for block, trace, sums in zip(self._solved.adjoints, self._traces, self._sums, strict=True):
            ratios = (now @ block.flatten(1)) * source
            ratios = (trace(ratios, rows) if self._on_policy else ratios).view(-1, *block.shape[1:])
            sums[:, THROUGH_FIT].index_add_(0, unit, (ratios * errors[:, None]).sum(dim=2))
            if not self._on_policy:
                weight = ratios.sum(dim=2)
                lagged = (trace(weight.clone(), rows) - weight) * fitted
                terms = torch.stack([lagged, weight, weight.abs(), weight.square()], dim=1)
                sums[:, LAGGED:].index_add_(0, unit, terms)

    def result(self) -> Errors:
        batch, sums, by_token = self._batch, torch.cat(self._sums, 2).cpu(), self._by_token.cpu()
        for i, returns in enumerate(batch.returns(self._on_policy)):
            values = by_token[i % 2 * self._on_policy, returns.token].where(returns.weight != 0, 0)
            unit = self._unit[returns.first]
            sums[:, RETURNS, i].index_add_(0, unit, returns.earned + returns.weight * values)
            sums[:, EPISODES, i] = torch.bincount(unit, minlength=len(sums))
        errors, most = by_token[2].nan_to_num(0), self._layout.settings.tuning.surprises
        top = batch.sources[errors[batch.sources].abs().topk(min(most, len(batch.sources))).indices]
        largest = [x[top] for x in (errors, batch.row, batch.rewards, batch.unit, batch.states)]
        by_unit = UnitSums(self._layout.modulus, self._units, sums)
        surprises = Range.of(errors.numpy())
        return Errors(by_unit, self._squares.cpu(), surprises, [torch.column_stack(largest)])


def _td_errors(
    tokens: Context, rows: slice, now: Matrix, expected: Matrix, w: Tensor, horizon: int | None
) -> tuple[Tensor, Tensor]:
    """V and δ = r + γ V' − φᵀw, each (tokens, stages)."""
    values = expected @ w
    later = values[1:]
    if horizon:  # the next state has one step fewer to go
        later = torch.nn.functional.pad(later[:, :-1], (1, 0))
    errors = tokens.rewards[rows, None] + tokens.discounts[rows, None] * later - now @ w
    return values[:-1], errors * tokens.is_source[rows, None]
