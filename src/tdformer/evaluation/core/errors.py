"""The third pass: how far each episode moves each estimate.

To first order, an estimate ⟨f, w⟩ is off by Σ_j z_jᵀu δ_j, with u its adjoint and δ the TD errors
of the true values. Those of the weights without transition j's fold stand in for them.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from tdformer._devices import moved
from tdformer._parallel import Additive, Each, added
from tdformer.evaluation.core.batch import Batch, UnitSums
from tdformer.evaluation.core.layout import Layout
from tdformer.evaluation.core.lstd import Design, Matrix, Trace
from tdformer.evaluation.core.survey import Range
from tdformer.evaluation.core.targets import Target

# What is summed for an estimate: z_jᵀu δ_j, the episodes' own returns, and their number.
THROUGH_FIT, RETURNS, EPISODES = _KINDS = range(3)
SURPRISES_SHOWN = 5  # in the report: a list that gets read


@dataclass(frozen=True)
class Errors(Additive):
    """The errors of one target. `by_unit` has sums of the shape (rows, the kinds above, estimates).

    Attributes:
        surprises: the range of the TD errors at the last stage.
        largest: each batch's largest ones, as rows of (error, row, reward, unit, *state).
    """

    by_unit: UnitSums
    surprises: Range
    largest: list[Tensor]


@dataclass(frozen=True)
class Influence:
    """This is all that a worker needs of a solution. `adjoints` is (m, estimates, stages)."""

    target: Target
    held_out: list[Tensor]
    adjoints: Tensor


def weigh(design: Design, each: list[Influence], layout: Layout, batches: Iterable[Batch]) -> Each:
    """The `Errors` of each target. They share each chunk's kernel scores."""

    def of(batch: Batch) -> Each:
        policies = [moved(design.decisions(batch, x.target), design.device) for x in each]
        running = [_RunningErrors(design, x, layout, batch) for x in each]
        for fold, rows in batch.chunks(design.chunk_rows):
            now, expected = design.of_transitions(batch.on(design.device), rows, policies)
            for errors, features in zip(running, expected, strict=True):
                errors.add(fold, rows, now, features)
        return Each(errors.result() for errors in running)

    return added(map(of, batches))


class _RunningErrors:
    def __init__(self, design: Design, influence: Influence, layout: Layout, batch: Batch) -> None:
        self._influence, self._layout = influence, layout
        self._batch, self._there = batch, batch.on(design.device)
        stage = torch.zeros_like(batch.unit).index_copy_(0, batch.tails.token, batch.tails.stage)
        self._tail_stage = stage.to(design.device)
        self._trace = Trace(design.trace, self._there.discounts)
        # A token's value as a start and as a cut-off, its TD error, and that in each estimate.
        self._by_token = self._there.discounts.new_zeros(
            len(batch), 3 + influence.adjoints.shape[1]
        )

    def add(self, fold: int, rows: slice, now: Matrix, expected: Matrix) -> None:
        tokens, w, adjoints = self._there, self._influence.held_out[fold], self._influence.adjoints
        values, source = expected @ w, tokens.is_source[rows, None]
        later = values[1:]
        if self._layout.settings.stages:  # the next state has one step fewer to go
            later = torch.nn.functional.pad(later[:, :-1], (1, 0))
        errors = tokens.rewards[rows, None] + tokens.discounts[rows, None] * later - now @ w
        errors *= source
        ratios = self._trace((now @ adjoints.flatten(1)) * source, rows)
        moves = (ratios.view(-1, *adjoints.shape[1:]) * errors[:, None]).sum(dim=2)
        at_tail = values[:-1].gather(1, self._tail_stage[rows, None])
        self._by_token[rows] = torch.cat([values[:-1, -1:], at_tail, errors[:, -1:], moves], dim=1)

    def result(self) -> Errors:
        batch, by_token = self._batch, self._by_token.cpu()
        sums = by_token.new_zeros(len(batch), len(_KINDS), by_token.shape[1] - 3)
        sums[:, THROUGH_FIT] = by_token[:, 3:]
        for i, returns in enumerate(batch.returns(self._influence.target.on_policy)):
            values = by_token[returns.token, i].where(returns.weight != 0, 0)
            sums[returns.first, RETURNS, i] = returns.earned + returns.weight * values
            sums[returns.first, EPISODES, i] = 1
        errors, most = by_token[:, 2].nan_to_num(0), min(SURPRISES_SHOWN, len(batch.sources))
        top = batch.sources[errors[batch.sources].abs().topk(most).indices]
        largest = [x[top] for x in (errors, batch.row, batch.rewards, batch.unit, batch.states)]
        by_unit = self._layout.summed(batch, sums)
        return Errors(by_unit, Range.of(errors.numpy()), [torch.column_stack(largest)])
