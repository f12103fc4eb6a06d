"""The second pass for dense features: LSTD's sums, kept apart by fold, and their solution."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tdformer.policies.targets import Target
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import FOLDS
from tdformer.support.devices import moved
from tdformer.td.context import Context, slices
from tdformer.transitions.actions import Decisions
from tdformer.transitions.batch import Batch
from tdformer.values.lstd import Design, Solution, Trace

_ROWS_IN_A_PRODUCT = 2048


@dataclass(frozen=True, eq=False)
class Sums:
    """`Sums` are LSTD's, in the notation of `lstd`. The first three have an entry for each fold.

    Attributes:
        gram: Σ z φᵀ. If there are no `lookaheads`, B is already taken off, which halves the cost.
        rewards: b of each amount, and a further column for anything else that is regressed.
        lookaheads: each target's B, in a tensor of its own: its place in a shared one would change
            the rounding, and a policy's value must not depend on which others are asked for.
        functionals: of each of a batch's `returns`, (targets, m, returns, stages).
    """

    gram: Tensor
    rewards: Tensor
    lookaheads: tuple[Tensor, ...]
    functionals: Tensor

    @classmethod
    def zeros(cls, design: Design, folds: int, lookaheads: int = 0, columns: int = 1) -> "Sums":
        gram = torch.zeros(
            folds, design.size, design.size, dtype=torch.float64, device=design.device
        )
        apart = tuple(torch.zeros_like(gram) for _ in range(lookaheads))
        return cls(gram, gram.new_zeros(folds, design.size, columns), apart, gram.new_zeros(()))

    def mapped(self, change: Callable[..., Tensor], *others: "Sums") -> "Sums":
        """The functionals of all are added."""
        parts = ((each.gram, each.rewards, *each.lookaheads) for each in (self, *others))
        gram, rewards, *lookaheads = map(change, *parts)
        functionals = sum((other.functionals for other in others), self.functionals)
        return Sums(gram, rewards, tuple(lookaheads), functionals)

    def __add__(self, other: "Sums") -> "Sums":
        return self.mapped(torch.add, other)

    @cached_property
    def total(self) -> "Sums":
        """Return the sums with all folds added into one."""
        return self.mapped(lambda sums: sums.sum(dim=0, keepdim=True))

    @cached_property
    def scratch(self) -> Tensor:
        """Each fold's equations are factorised here in turn, or the heap would grow with each."""
        return self.gram.new_empty(self.gram.shape[1:])

    def add(
        self,
        design: Design,
        tokens: Context,
        policies: Sequence[Decisions] = (),
        further: Sequence[Tensor] = (),
        only_lookaheads: bool = False,
    ) -> "Sums":
        """Add those tokens in place."""
        context = tokens.on(design.device)
        m = design.size
        regressands = torch.stack([context.rewards, *further], dim=1)
        discounts = context.discounts
        trace = Trace(design.trace, discounts)
        at_once = min(_ROWS_IN_A_PRODUCT, len(context))
        # The regressands are the last columns on the right, so that one product gives both sums.
        left, right = (discounts.new_empty(at_once, m + more) for more in (0, regressands.shape[1]))
        later = [torch.empty_like(left) for _ in self.lookaheads]
        products = right.new_empty(m, right.shape[1])
        square = right.new_empty(m, m)
        for fold, chunk in context.chunks(at_once):
            count = chunk.stop - chunk.start
            for rows in slices(chunk.start, chunk.stop, design.chunk_rows):
                part = slice(rows.start - chunk.start, rows.stop - chunk.start)
                now, expected = design.of_transitions(context, rows, policies)
                discount = discounts[rows, None]
                own = right[part, :m]
                if later:
                    own.copy_(now)
                    for buffer, after in zip(later, expected, strict=True):
                        torch.mul(discount, after[1:], out=buffer[part])
                else:
                    torch.addcmul(now, discount, next(expected)[1:], value=-1, out=own)
                trace(now, rows, out=left[part])
            if context.weighting is not None:
                left[:count] *= context.weighting[chunk, None]
            if not only_lookaheads:
                right[:count, m:] = regressands[chunk]
                right[(~tokens.is_source[chunk]).nonzero()[:, 0]] = 0
                torch.mm(left[:count].T, right[:count], out=products)
                self.gram[fold] += products[:, :m]
                self.rewards[fold] += products[:, m:]
            for lookahead, buffer in zip(self.lookaheads, later, strict=True):
                lookahead[fold] += torch.mm(left[:count].T, buffer[:count], out=square)
        return self


def dense_sums(
    design: Design,
    targets: Sequence[Target],
    settings: Settings,
    batches: Iterable[Batch],
    regressands: Sequence[Callable[[Batch], Tensor]] = (),
    amounts: int = 1,
    only_lookaheads: bool = False,
) -> Sums:
    horizon = settings.stages
    on_policy = targets[0].on_policy
    apart = len(targets) if horizon or not on_policy else 0
    sums = Sums.zeros(design, FOLDS, apart, amounts + len(regressands))
    functionals = sums.functionals
    for batch in batches:
        policies = [moved(design.decisions(batch, x), design.device) for x in targets]
        there = batch.on(design.device)
        further = [*there.amounts.T[1:amounts], *(regressand(there) for regressand in regressands)]
        sums.add(design, batch, policies, further, only_lookaheads)
        parts = [design.functionals(batch, each, on_policy, horizon) for each in policies]
        functionals = functionals + torch.stack(parts)
    return replace(sums, functionals=functionals)


class DenseEquations:
    """The equations overwrite their `system` with its factors."""

    def __init__(self, system: Tensor, rewards: Tensor, lookahead: Tensor | None = None) -> None:
        self.rewards = rewards
        # The transpose is already in LAPACK's layout.
        own = system.T
        pivots = system.new_empty(len(system), dtype=torch.int32)
        self._factors = torch.linalg.lu_factor_ex(own, out=(own, pivots, pivots.new_empty(())))[:2]
        self._step = rewards if lookahead is None else self.solve(lookahead)

    def solve(self, right: Tensor, transposed: bool = False) -> Tensor:
        solution: Tensor = torch.linalg.lu_solve(*self._factors, right, adjoint=not transposed)
        return solution

    def back_up(self, weights: Tensor, transposed: bool = False) -> Tensor:
        return (self._step.T if transposed else self._step) @ weights


@dataclass(frozen=True, eq=False)
class DenseSolution(Solution):
    """A dense solution is found by factorising its sums.

    `decay` is ρ. It applies to sums, so it is n times the decay of an update that averages.
    """

    sums: Sums
    penalty: Tensor
    decay: float
    target: int = 0
    amounts: int = 1

    def equations(self, without_fold: int | None) -> DenseEquations:
        def kept(whole: Tensor, by_fold: Tensor) -> Tensor:
            return whole[0] if without_fold is None else whole[0] - by_fold[without_fold]

        sums = self.sums
        total = self.sums.total
        system = torch.empty_like(total.gram[0]) if without_fold is None else sums.scratch
        torch.add(total.gram[0], self.penalty, alpha=self.decay, out=system)
        if without_fold is not None:
            system -= sums.gram[without_fold]
        rewards = kept(total.rewards, sums.rewards)[:, : self.amounts]
        if not sums.lookaheads:
            return DenseEquations(system, rewards)
        lookahead = kept(total.lookaheads[self.target], sums.lookaheads[self.target])
        if self.horizon is None:
            return DenseEquations(system.sub_(lookahead), rewards)
        return DenseEquations(system, rewards, lookahead)

    def shrinkage(self, adjoint: Tensor, amount: int = 0) -> float:
        return self.decay * float((adjoint * (self.penalty @ self.by_amount[:, amount])).sum())
