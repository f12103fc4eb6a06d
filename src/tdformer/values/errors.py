"""The last pass: how far each episode moves each estimate.

To first order, an estimate ⟨f, w⟩ is off by Σ_j z_jᵀu δ_j, with u its adjoint and δ the TD errors
of the true values. Those of the weights without transition j's fold stand in for them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tdformer.policies.targets import Target
from tdformer.support.devices import moved
from tdformer.support.parallel import Additive, Each, added, in_threads
from tdformer.transitions.actions import Decisions
from tdformer.transitions.batch import Batch, Episodes, UnitSums
from tdformer.transitions.layout import Layout
from tdformer.transitions.totals import Range
from tdformer.values.lstd import Design, Trace
from tdformer.values.td_layers import Layer, RunningProducts

# What is summed for an estimate: z_jᵀu δ_j, the episodes' own returns, and their number.
# Each counts by its sample weight.
THROUGH_FIT, RETURNS, EPISODES = _KINDS = range(3)
SURPRISES_SHOWN = 5  # in the report: a list that gets read


@dataclass(frozen=True)
class Errors(Additive):
    """`Errors` hold how far each unit moves one target's estimates of one amount.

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
class Asked:
    """A pass is asked for a target's `Errors` in each amount, and for the products of any layer.

    This is all that a worker needs of a solution. Each of `held_out` is (m, amounts, stages), and
    `adjoints` is (m, estimates, stages).
    """

    target: Target
    held_out: list[Tensor]
    adjoints: Tensor
    layer: Layer | None = None

    @cached_property
    def columns(self) -> list[Tensor]:
        """Each fold has all its weights side by side, so that features are read only once."""
        more = [self.layer.weights, self.layer.right, self.layer.left] if self.layer else []
        return [
            torch.cat([x.flatten(1), self.adjoints.flatten(1), *more], 1) for x in self.held_out
        ]


def weigh(design: Design, each: list[Asked], layout: Layout, batches: Iterable[Batch]) -> Each:
    """Return what is asked for each target, in that order. They share a chunk's kernel scores."""

    def decided(batch: Batch) -> tuple[Batch, list[Decisions]]:
        """A user's policy is only ever called from the caller's thread."""
        return batch, [moved(design.decisions(batch, x.target), design.device) for x in each]

    def of(job: tuple[Batch, list[Decisions]]) -> Each:
        batch, policies = job
        errors = [_RunningErrors(design, x, layout, batch) for x in each]
        products = [
            RunningProducts(design, x.layer, batch, policy, x.target.on_policy) if x.layer else None
            for x, policy in zip(each, policies, strict=True)
        ]
        # Another policy has features of its own, which share the cache with the scores.
        for fold, rows in batch.runs(design.chunk_rows // (1 if each[0].target.on_policy else 2)):
            chunks = design.chunks(batch.on(design.device), rows, policies)
            for asked, own, more, chunk in zip(each, errors, products, chunks, strict=True):
                taken, values = chunk.read(asked.columns[fold])
                own.add(rows, taken[:, : own.width], values[:, : own.width])
                if more:
                    more.add(fold, rows, chunk, taken[:, own.width :], values[:, own.width :])
        both = zip(errors, products, strict=True)
        return Each(Each(x.result() for x in pair if x) for pair in both)

    return added(in_threads(of, map(decided, batches)))


class _RunningErrors:
    def __init__(self, design: Design, asked: Asked, layout: Layout, batch: Batch) -> None:
        self._layout = layout
        self._on_policy = asked.target.on_policy
        self._batch = batch
        self._there = batch.on(design.device)
        stage = torch.zeros_like(batch.unit).index_copy_(0, batch.tails.token, batch.tails.stage)
        self._tail_stage = stage.to(design.device)
        self._trace = Trace(design.trace, self._there.discounts)
        self._amounts = asked.held_out[0].shape[1]
        _, estimates, self._stages = asked.adjoints.shape
        self.width = (self._amounts + estimates) * self._stages
        # A token's value as a start and as a cut-off, its TD error, and that in each estimate.
        self._by_token = self._there.discounts.new_zeros(len(batch), self._amounts, 3 + estimates)

    def add(self, rows: slice, taken: Tensor, values: Tensor) -> None:
        """Take in what a chunk has read of the held-out weights and the adjoints."""
        tokens = self._there
        shape = (-1, self._stages)
        width = self._amounts * self._stages
        q, values = (x[:, :width].unflatten(1, shape) for x in (taken, values))
        later = values[1:]
        source = tokens.is_source[rows, None]
        if self._layout.settings.stages:  # the next state has one step fewer to go
            later = torch.nn.functional.pad(later[..., :-1], (1, 0))
        errors = tokens.amounts[rows, :, None] + tokens.discounts[rows, None, None] * later - q
        errors *= source[..., None]
        ratios = self._trace((taken[:, width:] * source).contiguous(), rows)
        moves = (ratios.unflatten(1, shape)[:, None] * errors[:, :, None]).sum(dim=3)
        at_tail = values[:-1].take_along_dim(self._tail_stage[rows, None, None], dim=2)
        self._by_token[rows] = torch.cat([values[:-1, :, -1:], at_tail, errors[..., -1:], moves], 2)

    def result(self) -> Each:
        return Each(self._of(*each) for each in enumerate(self._by_token.cpu().unbind(dim=1)))

    def _of(self, amount: int, by_token: Tensor) -> Errors:
        batch = self._batch
        layout = self._layout
        sums = by_token.new_zeros(len(batch), len(_KINDS), by_token.shape[1] - 3)
        sums[:, THROUGH_FIT] = by_token[:, 3:]
        for i, returns in enumerate(batch.returns(self._on_policy)):
            values = by_token[returns.token, i].where(returns.weight != 0, 0)
            earned = returns.earned.expand(-1, batch.amounts.shape[1])[:, amount]
            sums[returns.first, RETURNS, i] = longest = earned + returns.weight * values
            sums[returns.first, EPISODES, i] = 1
        weights = batch.sample_weights
        sums *= weights[:, None, None]
        errors = by_token[:, 2].nan_to_num(0)
        most = min(SURPRISES_SHOWN, len(batch.sources))
        top = batch.sources[errors[batch.sources].abs().topk(most).indices]
        largest = [x[top] for x in (errors, batch.row, batch.rewards, batch.unit, batch.states)]
        episodes = layout.episodes(batch, longest, weights[returns.first], returns.weight)
        surprises = Range.of(errors.numpy())
        return Errors(
            layout.summed(batch, sums), surprises, [torch.column_stack(largest)], episodes
        )
