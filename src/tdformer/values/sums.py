"""The second pass for dense features: LSTD's sums, kept apart by fold, and their solution."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tdformer.policies.targets import Target
from tdformer.settings.arguments import Settings
from tdformer.settings.thresholds import FOLDS
from tdformer.support.devices import moved
from tdformer.td.context import Context
from tdformer.transitions.actions import Decisions
from tdformer.transitions.batch import Batch
from tdformer.values.lstd import Design, Solution, Trace


@dataclass(frozen=True, eq=False)
class Sums:
    """`Sums` are LSTD's, in the notation of `lstd`, kept apart by fold.

    Attributes:
        gram: Σ z φᵀ, (folds, m, m). If there are no `lookaheads`, B is already taken off, which
            halves the cost.
        rewards: b of each amount, and of anything else that is regressed, (folds, m, columns).
        lookaheads: each target's B, (folds, m, m). Its place in a shared tensor would change the
            rounding, and a policy's value must not depend on which others are asked for.
        functionals: of each of a batch's `returns`, (targets, m, returns, stages).
    """

    gram: Tensor
    rewards: Tensor
    lookaheads: tuple[Tensor, ...]
    functionals: Tensor

    @classmethod
    def zeros(cls, design: Design, folds: int, lookaheads: int = 0, columns: int = 1) -> "Sums":
        squares = (folds, design.size, design.size)
        return cls(
            gram=_zeros(squares, design.device),
            rewards=_zeros((folds, design.size, columns), design.device),
            lookaheads=tuple(_zeros(squares, design.device) for _ in range(lookaheads)),
            functionals=_zeros((), design.device),
        )

    def __add__(self, other: "Sums") -> "Sums":
        return self._combined(other, torch.add)

    def with_folds_of(self, other: "Sums") -> "Sums":
        """Return these sums with the other's folds after their own."""
        return self._combined(other, lambda ours, theirs: torch.cat([ours, theirs]))

    @cached_property
    def total(self) -> "Sums":
        """Return the sums with all folds added into one."""
        return Sums(
            gram=self.gram.sum(dim=0, keepdim=True),
            rewards=self.rewards.sum(dim=0, keepdim=True),
            lookaheads=tuple(each.sum(dim=0, keepdim=True) for each in self.lookaheads),
            functionals=self.functionals,
        )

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
        """Add those tokens in place, with `further` columns (tokens,) beside their rewards."""
        context = tokens.on(design.device)
        regressands = torch.stack([context.rewards, *further], dim=1)
        regressands = regressands.where(context.is_source[:, None], 0)
        counts = context.is_source * context.sample_weights  # a final state is no transition
        trace = Trace(design.trace, context.discounts)

        for fold, rows in context.chunks(design.chunk_rows):
            features, expected_by_policy = design.of_transitions(context, rows, policies)
            traces = trace(features, rows) * counts[rows, None]
            discounts = context.discounts[rows, None]
            if not self.lookaheads:
                following = next(expected_by_policy)[1:]
                features = torch.addcmul(features, discounts, following, value=-1)
            if not only_lookaheads:
                self.gram[fold].addmm_(traces.T, features)
                self.rewards[fold] += (regressands[rows].T @ traces).T
            if self.lookaheads:
                traces *= discounts
                for lookahead, expected in zip(self.lookaheads, expected_by_policy, strict=True):
                    lookahead[fold].addmm_(traces.T, expected[1:])
        return self

    def _combined(self, other: "Sums", combine: Callable[[Tensor, Tensor], Tensor]) -> "Sums":
        return Sums(
            gram=combine(self.gram, other.gram),
            rewards=combine(self.rewards, other.rewards),
            lookaheads=tuple(map(combine, self.lookaheads, other.lookaheads)),
            functionals=self.functionals + other.functionals,
        )


def _zeros(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """NumPy's zeros take no memory until they are written to, so an empty fold costs nothing."""
    if device.type == "cpu":
        return torch.from_numpy(np.zeros(shape))
    return torch.zeros(shape, dtype=torch.float64, device=device)


def dense_sums(
    design: Design,
    targets: Sequence[Target],
    settings: Settings,
    batches: Iterable[Batch],
    regressands: Sequence[Callable[[Batch], Tensor]] = (),
    amounts: int = 1,
    only_lookaheads: bool = False,
) -> Sums:
    """Sum the batches for all targets. The `regressands` follow the amounts among the rewards."""
    horizon = settings.stages
    on_policy = targets[0].on_policy
    needs_lookaheads = bool(horizon) or not on_policy
    sums = Sums.zeros(
        design,
        folds=FOLDS,
        lookaheads=len(targets) if needs_lookaheads else 0,
        columns=amounts + len(regressands),
    )
    functionals = sums.functionals
    for batch in batches:
        policies = [moved(design.decisions(batch, target), design.device) for target in targets]
        on_device = batch.on(design.device)
        further = list(on_device.amounts.T[1:amounts])
        further += [regressand(on_device) for regressand in regressands]
        sums.add(design, batch, policies, further, only_lookaheads)
        by_target = [design.functionals(batch, policy, on_policy, horizon) for policy in policies]
        functionals = functionals + torch.stack(by_target)
    return replace(sums, functionals=functionals)


class DenseEquations:
    """Dense equations overwrite their `system` L with its factors. A horizon needs `lookahead`."""

    def __init__(self, system: Tensor, rewards: Tensor, lookahead: Tensor | None = None) -> None:
        self.rewards = rewards
        transposed = system.T  # which is in LAPACK's layout, so nothing is copied
        pivots = system.new_empty(len(system), dtype=torch.int32)
        status = pivots.new_empty(())
        torch.linalg.lu_factor_ex(transposed, out=(transposed, pivots, status))
        self._factors = transposed, pivots
        self._backup = None if lookahead is None else self.solve(lookahead)

    def solve(self, right: Tensor, transposed: bool = False) -> Tensor:
        solution: Tensor = torch.linalg.lu_solve(*self._factors, right, adjoint=not transposed)
        return solution

    def back_up(self, weights: Tensor, transposed: bool = False) -> Tensor:
        assert self._backup is not None
        return (self._backup.T if transposed else self._backup) @ weights


@dataclass(frozen=True, eq=False)
class DenseSolution(Solution):
    """A dense solution is found by factorising its sums.

    Attributes:
        penalty: K, (m, m).
        decay: ρ. It applies to sums, so it is n times the decay of an update that averages.
        target: the place of its lookahead among those of the sums.
        amounts: how many columns of the sums' rewards it solves for.
    """

    sums: Sums
    penalty: Tensor
    decay: float
    target: int = 0
    amounts: int = 1

    def equations(self, without_fold: int | None) -> DenseEquations:
        def kept(total: Tensor, by_fold: Tensor) -> Tensor:
            return total[0] if without_fold is None else total[0] - by_fold[without_fold]

        sums = self.sums
        system = torch.empty_like(self.penalty) if without_fold is None else sums.scratch
        torch.add(sums.total.gram[0], self.penalty, alpha=self.decay, out=system)
        if without_fold is not None:
            system -= sums.gram[without_fold]
        rewards = kept(sums.total.rewards, sums.rewards)[:, : self.amounts]
        if not sums.lookaheads:
            return DenseEquations(system, rewards)
        lookahead = kept(sums.total.lookaheads[self.target], sums.lookaheads[self.target])
        if self.horizon is None:
            return DenseEquations(system.sub_(lookahead), rewards)
        return DenseEquations(system, rewards, lookahead)

    def shrinkage(self, adjoint: Tensor, amount: int = 0) -> float:
        return self.decay * float((adjoint * (self.penalty @ self.by_amount[:, amount])).sum())
