"""The last pass: how far each episode moves each estimate.

To first order, an estimate ⟨f, w⟩ is off by Σ_j z_jᵀu δ_j, with u its adjoint and δ the TD errors
of the true values. Those of the weights without transition j's fold stand in for them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.policies.targets import Target
from tdformer.support.devices import moved
from tdformer.support.parallel import Additive, Each, added, in_threads
from tdformer.td.scan import accumulate
from tdformer.transitions.actions import Decisions
from tdformer.transitions.batch import Batch, Episodes, UnitSums
from tdformer.transitions.layout import Layout
from tdformer.transitions.totals import Range
from tdformer.values.lstd import Chunk, Design
from tdformer.values.td_layers import Layer, Products, RunningProducts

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
class Weighing:
    """A weighing is all that a worker needs of a solution to weigh its errors.

    Attributes:
        held_out: the weights without each fold, (m, amounts, stages).
        adjoints: (m, estimates, stages).
    """

    held_out: list[Tensor]
    adjoints: Tensor

    def columns(self, fold: int) -> Tensor:
        return torch.cat([self.held_out[fold].flatten(1), self.adjoints.flatten(1)], dim=1)


@dataclass(frozen=True)
class Asked:
    """A pass is asked for a target's errors under a `weighing`, for a `layer`, or for both."""

    target: Target
    weighing: Weighing | None = None
    layer: Layer | None = None

    def columns(self, fold: int) -> Tensor:
        """Return all weights side by side, the layer's last, so that features are read once."""
        if fold not in self._columns:
            parts = [self.weighing.columns(fold)] if self.weighing else []
            parts += [self.layer.columns] if self.layer else []
            self._columns[fold] = torch.cat(parts, dim=1)
        return self._columns[fold]

    @cached_property
    def _columns(self) -> dict[int, Tensor]:
        return {}


@dataclass(frozen=True)
class Answer:
    """An answer has each amount's `errors` and the layer's `products`, if they were asked for."""

    errors: list[Errors]
    products: Products | None

    def __add__(self, other: "Answer") -> "Answer":
        products = self.products + other.products if self.products and other.products else None
        return Answer(errors=Each(self.errors) + other.errors, products=products)


def weigh(
    design: Design, questions: list[Asked], layout: Layout, batches: Iterable[Batch]
) -> list[Answer]:
    """Answer what is asked for each target, in that order. They share a chunk's kernel scores."""

    def with_decisions(batch: Batch) -> tuple[Batch, list[Decisions]]:
        """A user's policy is only ever called from the caller's thread."""
        policies = [design.decisions(batch, asked.target) for asked in questions]
        return batch, [moved(policy, design.device) for policy in policies]

    work = partial(_answers_on_batch, design, questions, layout)
    return added(in_threads(work, map(with_decisions, batches)))


def _answers_on_batch(
    design: Design, questions: list[Asked], layout: Layout, job: tuple[Batch, list[Decisions]]
) -> Each:
    batch, policies = job
    answers = [
        _RunningAnswer(design, asked, layout, batch, policy)
        for asked, policy in zip(questions, policies, strict=True)
    ]

    def add(fold: int, rows: slice) -> None:
        """As it returns, the chunk's memory is freed for the next one."""
        chunks = design.chunks(batch.on(design.device), rows, policies)
        for answer, chunk in zip(answers, chunks, strict=True):
            answer.add(fold, rows, chunk)

    # Another policy has features of its own, which share the cache with the scores.
    chunk_rows = design.chunk_rows if questions[0].target.on_policy else design.chunk_rows // 2
    for fold, rows in batch.runs(chunk_rows):
        add(fold, rows)
    return Each(answer.result() for answer in answers)


class _RunningAnswer:
    """It reads each chunk once for one target, and hands the columns to those who need them."""

    def __init__(
        self, design: Design, asked: Asked, layout: Layout, batch: Batch, policy: Decisions
    ) -> None:
        on_policy = asked.target.on_policy
        self._asked = asked
        self._errors = None
        self._products = None
        if asked.weighing:
            self._errors = _RunningErrors(design, asked.weighing, layout, batch, on_policy)
        if asked.layer:
            self._products = RunningProducts(design, asked.layer, batch, policy, on_policy)

    def add(self, fold: int, rows: slice, chunk: Chunk) -> None:
        q, v = chunk.read(self._asked.columns(fold))
        width = self._errors.width if self._errors else 0
        if self._errors:
            self._errors.add(rows, q[:, :width], v[:, :width])
        if self._products:
            self._products.add(fold, rows, chunk, q[:, width:], v[:, width:])

    def result(self) -> Answer:
        return Answer(
            errors=self._errors.result() if self._errors else [],
            products=self._products.result() if self._products else None,
        )


class _RunningErrors:
    """It notes a few numbers for each token of a batch, and then sums them by unit."""

    def __init__(
        self, design: Design, weighing: Weighing, layout: Layout, batch: Batch, on_policy: bool
    ) -> None:
        self._layout = layout
        self._on_policy = on_policy
        self._batch = batch
        self._tokens = batch.on(design.device)
        self._trace = design.trace
        self._amounts = weighing.held_out[0].shape[1]
        _, estimates, self._stages = weighing.adjoints.shape
        self.width = (self._amounts + estimates) * self._stages

        tail_stage = torch.zeros_like(batch.unit)
        tail_stage[batch.tails.token] = batch.tails.stage
        self._tail_stage = tail_stage.to(design.device)

        zeros = self._tokens.discounts.new_zeros
        self._as_start = zeros((len(batch), self._amounts))  # V at the last stage
        self._as_tail = zeros((len(batch), self._amounts))  # V at the stage of a cut-off
        self._td_errors = zeros((len(batch), self._amounts))  # δ at the last stage
        self._influence = zeros((len(batch), self._amounts, estimates))  # zᵀu δ, over all stages

    def add(self, rows: slice, q: Tensor, v: Tensor) -> None:
        """Take in what a chunk of whole runs has read of the `Weighing`."""
        of_weights = self._amounts * self._stages
        values = v[:, :of_weights].unflatten(1, (-1, self._stages))
        td_errors = self._td_errors_of(rows, q[:, :of_weights].view_as(values[1:]), values[1:])
        ratios = self._traced(rows, q[:, of_weights:]).unflatten(1, (-1, self._stages))

        tail_stage = self._tail_stage[rows, None, None]
        self._as_start[rows] = values[:-1, :, -1]
        self._as_tail[rows] = values[:-1].take_along_dim(tail_stage, dim=2)[..., 0]
        self._td_errors[rows] = td_errors[..., -1]
        self._influence[rows] = (td_errors[:, :, None] * ratios[:, None]).sum(dim=3)

    def result(self) -> list[Errors]:
        return [self._of_amount(amount) for amount in range(self._amounts)]

    def _td_errors_of(self, rows: slice, q: Tensor, next_values: Tensor) -> Tensor:
        """Return δ = r + γ V(s') − Q(s, a). All three are (n, amounts, stages)."""
        tokens = self._tokens
        if self._layout.settings.stages:  # the next state has one step fewer to go
            next_values = pad(next_values[..., :-1], (1, 0))
        backups = tokens.amounts[rows, :, None] + tokens.discounts[rows, None, None] * next_values
        return (backups - q) * tokens.is_source[rows, None, None]

    def _traced(self, rows: slice, of_adjoints: Tensor) -> Tensor:
        """Return zᵀu from φᵀu."""
        ratios = of_adjoints * self._tokens.is_source[rows, None]
        if not self._trace:
            return ratios
        return accumulate(ratios, self._trace * self._tokens.discounts[rows].roll(1))

    def _of_amount(self, amount: int) -> Errors:
        batch = self._batch
        influence = self._influence[:, amount].cpu()
        sums = influence.new_zeros(len(batch), len(_KINDS), influence.shape[1])
        sums[:, THROUGH_FIT] = influence

        every_returns = batch.returns(self._on_policy)
        completions = self._as_start[:, amount].cpu(), self._as_tail[:, amount].cpu()
        for estimate, (returns, values) in enumerate(zip(every_returns, completions, strict=False)):
            rest = returns.weight * values[returns.token].where(returns.weight != 0, 0)
            earned = returns.earned.expand(-1, batch.amounts.shape[1])[:, amount]
            sums[returns.first, RETURNS, estimate] = earned + rest
            sums[returns.first, EPISODES, estimate] = 1

        longest = every_returns[-1]
        longest_returns = sums[longest.first, RETURNS, len(every_returns) - 1]
        weights = batch.sample_weights
        td_errors = self._td_errors[:, amount].cpu().nan_to_num(0)
        return Errors(
            by_unit=self._layout.summed(batch, sums.mul_(weights[:, None, None])),
            surprises=Range.of(td_errors.numpy()),
            largest=[_largest(batch, td_errors)],
            episodes=self._layout.episodes(
                batch, longest_returns, weights[longest.first], longest.weight
            ),
        )


def _largest(batch: Batch, td_errors: Tensor) -> Tensor:
    """Return the transitions with the largest errors, as `Errors.largest` has them."""
    sources = batch.sources
    tokens = sources[td_errors[sources].abs().topk(min(SURPRISES_SHOWN, len(sources))).indices]
    columns = td_errors, batch.row, batch.rewards, batch.unit, batch.states
    return torch.column_stack([column[tokens] for column in columns])
