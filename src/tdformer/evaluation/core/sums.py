"""The second pass for dense features: LSTD's sums, kept apart by fold, and their solution."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tdformer._devices import moved
from tdformer.evaluation.core.actions import Decisions
from tdformer.evaluation.core.batch import Batch, Context, slices
from tdformer.evaluation.core.lstd import Design, Solution, Trace
from tdformer.evaluation.core.targets import Target

_ROWS_IN_A_PRODUCT = {torch.float32: 4096, torch.float64: 2048}


@dataclass(frozen=True, eq=False)
class Sums:
    """In the notation of `lstd`. The first three have an entry for each fold.

    Attributes:
        gram: Σ z φᵀ, (folds, m, m). If there are no `lookaheads`, B has been taken off already.
        lookaheads: each target's B, in a tensor of its own: its place in a shared one would change
            the rounding, and a policy's value must not depend on which others are asked for.
        rewards: b, (folds, m, 1), and further columns for anything else that is regressed.
        functionals: of each of a batch's `returns`, (targets, m, returns, stages).
    """

    gram: Tensor
    lookaheads: tuple[Tensor, ...]
    rewards: Tensor
    functionals: Tensor

    def __add__(self, other: "Sums") -> "Sums":
        return self._joined(torch.add, other)

    def after(self, earlier: "Sums") -> "Sums":
        """The earlier sums become a further fold, which is never held out."""
        return self._joined(lambda new, old: torch.cat([new, old]), earlier)

    @cached_property
    def total(self) -> "Sums":
        """All in one fold."""
        return self.mapped(lambda sums: sums.sum(dim=0, keepdim=True))

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Sums":
        lookaheads = tuple(map(change, self.lookaheads))
        return Sums(change(self.gram), lookaheads, change(self.rewards), self.functionals)

    def discounted(self, factor: float) -> "Sums":
        """Those of the problem without a horizon, whose discounts are that much smaller."""
        return replace(self, gram=self.gram - factor * self.lookaheads[0], lookaheads=())

    def _joined(self, join: Callable[[Tensor, Tensor], Tensor], other: "Sums") -> "Sums":
        lookaheads = tuple(map(join, self.lookaheads, other.lookaheads))
        gram, rewards = join(self.gram, other.gram), join(self.rewards, other.rewards)
        return Sums(gram, lookaheads, rewards, self.functionals + other.functionals)


class RunningSums:
    """Products are taken in the design's precision and added up in float64, on its device.

    B is kept apart for that many `targets`. For none, one product gives C − B at half the cost.
    """

    def __init__(self, design: Design, folds: int, targets: int, regressands: int = 1) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(folds, *shape, dtype=torch.float64, device=design.device)

        self._design, m = design, design.size
        lookaheads = tuple(zeros(m, m) for _ in range(targets))
        self.sums = Sums(zeros(m, m), lookaheads, zeros(m, regressands), zeros())

    def add(
        self, tokens: Context, policies: Sequence[Decisions] = (), further: Tensor | None = None
    ) -> None:
        """`further` is a regressand beside the rewards."""
        design, sums, m = self._design, self.sums, self._design.size
        context, at_once = tokens.on(design.device), _ROWS_IN_A_PRODUCT[design.precision]
        regressands = context.rewards[:, None]
        if further is not None:
            regressands = torch.cat([regressands, further[:, None]], dim=1)
        discounts = context.discounts.to(design.precision)
        trace, at_once = Trace(design.trace, discounts), min(at_once, len(context))
        # The regressands are the last columns on the right, so that one product gives both sums.
        left, right = (discounts.new_empty(at_once, m + more) for more in (0, regressands.shape[1]))
        later = [torch.empty_like(left) for _ in sums.lookaheads]
        products = right.new_empty(m, right.shape[1])
        for fold, chunk in context.chunks(at_once):
            count = chunk.stop - chunk.start
            for rows in slices(chunk.start, chunk.stop, design.chunk_rows):
                part = slice(rows.start - chunk.start, rows.stop - chunk.start)
                now, expected = design.of_transitions(context, rows, policies)
                discount, own = discounts[rows, None], right[part, :m]
                if later:
                    own.copy_(now)
                    for buffer, after in zip(later, expected, strict=True):
                        torch.mul(discount, after[1:], out=buffer[part])
                else:
                    torch.addcmul(now, discount, next(expected)[1:], value=-1, out=own)
                trace(now, rows, out=left[part])
            right[:count, m:] = regressands[chunk]
            right[(~tokens.is_source[chunk]).nonzero()[:, 0]] = 0
            torch.mm(left[:count].T, right[:count], out=products)
            sums.gram[fold] += products[:, :m]
            sums.rewards[fold] += products[:, m:]
            for lookahead, buffer in zip(sums.lookaheads, later, strict=True):
                lookahead[fold] += left[:count].T @ buffer[:count]


@dataclass(frozen=True)
class SummingPass:
    """Called on batches, it gives their `Sums`.

    Attributes:
        stand_in: the same features in a form whose products are quicker, to be undone afterwards.
        regressand: gives one more column to regress, for each token of a batch.
    """

    design: Design
    targets: Sequence[Target]
    folds: int
    horizon: int | None
    stand_in: Design | None = None
    regressand: Callable[[Batch], Tensor] | None = None

    def __call__(self, batches: Iterable[Batch]) -> Sums:
        design, horizon, on_policy = self.design, self.horizon, self.targets[0].on_policy
        apart = len(self.targets) if horizon or not on_policy else 0
        running = RunningSums(
            self.stand_in or design, self.folds, apart, 2 if self.regressand else 1
        )
        functionals = torch.zeros((), dtype=torch.float64)
        for batch in batches:
            policies = [moved(design.decisions(batch, x), design.device) for x in self.targets]
            further = self.regressand(batch.on(design.device)) if self.regressand else None
            running.add(batch, policies, further)
            parts = [summed_returns(design, batch, each, on_policy, horizon) for each in policies]
            functionals = functionals + torch.stack(parts)
        return replace(running.sums, functionals=functionals)


def summed_returns(
    design: Design, batch: Batch, policy: Decisions, on_policy: bool, horizon: int | None
) -> Tensor:
    """The functional of each of the batch's `returns`, (m, returns, stages)."""
    states = batch.on(design.device).states
    parts = [
        design.functional(states[x.token], policy[x.token], x.weight, x.stage, horizon or 1)
        for x in batch.returns(on_policy)
    ]
    return torch.stack(parts, dim=1)


class DenseEquations:
    def __init__(self, system: Tensor, rewards: Tensor, lookahead: Tensor | None = None) -> None:
        self.rewards, self._lookahead = rewards, lookahead
        # The transpose is already in LAPACK's layout.
        self._factors, self._pivots, _ = torch.linalg.lu_factor_ex(system.T)

    def solve(self, right: Tensor, transposed: bool = False) -> Tensor:
        solution: Tensor = torch.linalg.lu_solve(
            self._factors, self._pivots, right, adjoint=not transposed
        )
        return solution

    def back_up(self, weights: Tensor, transposed: bool = False) -> Tensor:
        return (self._step.T if transposed else self._step) @ weights

    @cached_property
    def _step(self) -> Tensor:
        assert self._lookahead is not None
        return self.solve(self._lookahead)


@dataclass(frozen=True)
class Problem:
    """One target's sums, to be solved at any decay. `penalty` is K."""

    design: Design
    sums: Sums
    penalty: Tensor
    horizon: int | None
    can_hold_out: Sequence[bool]
    target: int = 0


class DenseSolution(Solution):
    """`decay` is ρ. It applies to sums, so it is n times the decay of an update that averages."""

    def __init__(self, problem: Problem, decay: float) -> None:
        self.problem, self.decay = problem, decay
        super().__init__(problem.design, problem.horizon, problem.can_hold_out)

    def equations(self, without_fold: int | None) -> DenseEquations:
        problem, sums, total = self.problem, self.problem.sums, self.problem.sums.total

        def kept(whole: Tensor, by_fold: Tensor) -> Tensor:
            return whole[0] if without_fold is None else whole[0] - by_fold[without_fold]

        system = torch.add(kept(total.gram, sums.gram), problem.penalty, alpha=self.decay)
        rewards = kept(total.rewards, sums.rewards)[:, :1]
        if not sums.lookaheads:
            return DenseEquations(system, rewards)
        lookahead = kept(total.lookaheads[problem.target], sums.lookaheads[problem.target])
        if self.horizon is None:
            return DenseEquations(system.sub_(lookahead), rewards)
        return DenseEquations(system, rewards, lookahead)

    def shrinkage(self, adjoint: Tensor) -> float:
        return self.decay * float((adjoint * (self.problem.penalty @ self.weights)).sum())
