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
from tdformer.evaluation.core.batch import Batch, Episodes, UnitSums
from tdformer.evaluation.core.layout import Layout
from tdformer.evaluation.core.lstd import Design, Matrix, Trace
from tdformer.evaluation.core.survey import Range
from tdformer.evaluation.core.targets import Target

# What is summed for an estimate: z_jᵀu δ_j, the episodes' own returns, and their number.
THROUGH_FIT, RETURNS, EPISODES = _KINDS = range(3)
SURPRISES_SHOWN = 5  # in the report: a list that gets read


@dataclass(frozen=True)
class Errors(Additive):
    """The errors of one target in one amount.

    Attributes:
        by_unit: sums of the shape (rows, the kinds above, estimates).
        surprises: the range of the TD errors at the last stage.
        largest: each batch's largest ones, as rows of (error, row, reward, unit, *state).
        episodes: their longest returns, which are whole ones under the logging policy.
    """

    by_unit: UnitSums
    surprises: Range
    largest: list[Tensor]
    episodes: Episodes


@dataclass(frozen=True)
class Influence:
    """This is all that a worker needs of a solution.

    Each of `held_out` is (m, amounts, stages), and `adjoints` is (m, estimates, stages).
    """

    target: Target
    held_out: list[Tensor]
    adjoints: Tensor


def weigh(design: Design, each: list[Influence], layout: Layout, batches: Iterable[Batch]) -> Each:
    """The `Errors` of each target and amount. They share each chunk's kernel scores."""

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
        shape = len(batch), influence.held_out[0].shape[1], 3 + influence.adjoints.shape[1]
        self._by_token = self._there.discounts.new_zeros(shape)

    def add(self, fold: int, rows: slice, now: Matrix, expected: Matrix) -> None:
        tokens, w, adjoints = self._there, self._influence.held_out[fold], self._influence.adjoints
        values, taken = ((x @ w.flatten(1)).unflatten(1, w.shape[1:]) for x in (expected, now))
        later, source = values[1:], tokens.is_source[rows, None]
        if self._layout.settings.stages:  # the next state has one step fewer to go
            later = torch.nn.functional.pad(later[..., :-1], (1, 0))
        errors = tokens.amounts[rows, :, None] + tokens.discounts[rows, None, None] * later - taken
        errors *= source[..., None]
        ratios = self._trace((now @ adjoints.flatten(1)) * source, rows)
        moves = (ratios.view(-1, 1, *adjoints.shape[1:]) * errors[:, :, None]).sum(dim=3)
        at_tail = values[:-1].take_along_dim(self._tail_stage[rows, None, None], dim=2)
        self._by_token[rows] = torch.cat([values[:-1, :, -1:], at_tail, errors[..., -1:], moves], 2)

    def result(self) -> Each:
        return Each(self._of(*each) for each in enumerate(self._by_token.cpu().unbind(dim=1)))

    def _of(self, amount: int, by_token: Tensor) -> Errors:
        batch, layout = self._batch, self._layout
        sums = by_token.new_zeros(len(batch), len(_KINDS), by_token.shape[1] - 3)
        sums[:, THROUGH_FIT] = by_token[:, 3:]
        for i, returns in enumerate(batch.returns(self._influence.target.on_policy)):
            values = by_token[returns.token, i].where(returns.weight != 0, 0)
            earned = returns.earned.expand(-1, batch.amounts.shape[1])[:, amount]
            sums[returns.first, RETURNS, i] = longest = earned + returns.weight * values
            sums[returns.first, EPISODES, i] = 1
        errors, most = by_token[:, 2].nan_to_num(0), min(SURPRISES_SHOWN, len(batch.sources))
        top = batch.sources[errors[batch.sources].abs().topk(most).indices]
        largest = [x[top] for x in (errors, batch.row, batch.rewards, batch.unit, batch.states)]
        episodes = layout.episodes(batch, longest, torch.ones_like(longest), returns.weight)
        surprises = Range.of(errors.numpy())
        return Errors(
            layout.summed(batch, sums), surprises, [torch.column_stack(largest)], episodes
        )
