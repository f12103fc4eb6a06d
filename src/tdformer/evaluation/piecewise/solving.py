"""Between the second pass and the third: the solve, for a kernel or a table."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tdformer._devices import CPU
from tdformer.evaluation.anchors import Anchors, given_starts
from tdformer.evaluation.context import FOLDS, Context
from tdformer.evaluation.critics import KernelCritic, TableCritic
from tdformer.evaluation.cross_fit import summed_features
from tdformer.evaluation.fitting import ChosenKernel
from tdformer.evaluation.fixed_point import Space, solve_adjoint, solve_values
from tdformer.evaluation.kernel_basis import KernelBasis
from tdformer.evaluation.kernel_space import KernelFeatures, KernelSpace
from tdformer.evaluation.piecewise.errors import Solution
from tdformer.evaluation.piecewise.kernel_sums import KernelSums
from tdformer.evaluation.piecewise.survey import Totals
from tdformer.evaluation.piecewise.table_sums import TableSums
from tdformer.evaluation.piecewise.tokens import Dealer
from tdformer.evaluation.selection import steadied
from tdformer.evaluation.tabular import StateTable, TableFeatures, TableSpace


@dataclass(frozen=True)
class Solved:
    """`plain` and `corrected` are from the starts, the tails and any given states."""

    solution: Solution
    critic: KernelCritic | TableCritic
    plain: list[float]
    corrected: list[float]
    given: Anchors | None


def solve(
    dealer: Dealer,
    kernel: ChosenKernel | None,
    sums: KernelSums | TableSums,
    totals: Totals,
    sample: Context,
    given: Tensor | None,
) -> Solved:
    horizon, episodes = dealer.settings.stages, totals.census.episodes
    space = _space(kernel, sums, sample, horizon)
    equations = space.equations()
    weights = solve_values(equations, horizon)

    critic: KernelCritic | TableCritic
    if isinstance(sums, TableSums):
        critic = sums.critic(weights[:, -1], dealer.schema)
        given = None if given is None else critic.locate(given)[0][:, None]
    else:
        assert kernel
        critic = KernelCritic(kernel.scaler, kernel.basis.to(CPU), weights[:, -1].clone())
        given = None if given is None else kernel.scaler(given)
    functionals, earned = [sums.starts / episodes, sums.tails / episodes], [0.0, totals.earned, 0.0]
    anchors = None if given is None else given_starts(given, horizon)
    if anchors:
        functionals.append(summed_features(space, anchors, horizon) / len(anchors.weight))
    adjoints = [solve_adjoint(equations, functional) for functional in functionals]
    plain = [
        x / episodes + float((f * weights).sum()) for x, f in zip(earned, functionals, strict=False)
    ]

    # The fitted TD errors, weighted by the adjoint, add up to what the decay took away.
    pull = space.decay * space.basis.penalty @ weights if isinstance(space, KernelSpace) else 0
    corrected = [x + float((u * pull).sum()) for x, u in zip(plain, adjoints, strict=True)]
    held_out = [
        solve_values(space.equations(fold), horizon) if spare else weights
        for fold, spare in enumerate(_can_be_held_out(sums))
    ]
    rest = horizon, weights, held_out, torch.cat(adjoints, dim=1)
    if isinstance(critic, TableCritic):
        encode = partial(_index, StateTable(critic.table.rows))
        solution = Solution(encode, partial(TableFeatures, len(critic.table.rows)), *rest)
    else:
        features = partial(_features, critic.basis.to(CPU), space.trace, dealer.settings.device)
        solution = Solution(critic.scaler, features, *rest)
    return Solved(solution, critic, plain, corrected, anchors)


def _space(
    kernel: ChosenKernel | None, sums: KernelSums | TableSums, sample: Context, horizon: int | None
) -> Space:
    if isinstance(sums, TableSums):
        return TableSpace(sums.moves, len(sums.rows), bool(horizon))
    assert kernel
    space = KernelSpace(kernel.basis.to(CPU), kernel.trace, kernel.decay, sums.moments.with_total())
    if not horizon:
        return space
    return steadied(sample.with_states(kernel.scaler(sample.states)), space, horizon)


def _can_be_held_out(sums: KernelSums | TableSums) -> list[bool]:
    """Of a very short log, a fold may have none of the transitions, or all."""
    if isinstance(sums, TableSums):
        filled = set(np.unique(sums.moves.fold).tolist())
    else:
        filled = set(sums.moments.system[:, -1].any(dim=1).nonzero()[:, 0].tolist())
    return [fold in filled and len(filled) > 1 for fold in range(FOLDS)]


def _index(table: StateTable, states: Tensor) -> Tensor:
    return table.index(states)[:, None]


def _features(basis: KernelBasis, trace: float, device: torch.device) -> KernelFeatures:
    return KernelFeatures(basis.to(device), trace)
