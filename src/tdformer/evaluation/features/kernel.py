"""The logging policy on continuous states: LSTD(λ) on Nyström features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from tdformer._devices import CPU, moved
from tdformer._messages import Caveat, listed, option
from tdformer._progress import working
from tdformer.evaluation.checks.support import share_far_from
from tdformer.evaluation.core.batch import reach
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.sums import DenseSolution, Problem, SummingPass, Sums
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.features.base import (
    SUMMING,
    Critic,
    Features,
    Fit,
    Tensors,
    pack_stages,
    unpack_stages,
)
from tdformer.evaluation.features.float32 import quickest_safe
from tdformer.evaluation.features.nystrom import Nystrom, varies
from tdformer.evaluation.features.search import Search, at_best_decay
from tdformer.logs.states import UNKNOWN_CATEGORY


@dataclass(frozen=True, eq=False)
class KernelCritic(Critic):
    name: ClassVar[str] = "kernel"
    basis: Nystrom
    weights: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return self.basis.read(states, self.weights)

    def unseen(self, states: Tensor) -> tuple[Tensor, str]:
        return self.basis.scaler.unseen(states)

    @property
    def kernel(self) -> Nystrom:
        return self.basis

    def stored(self) -> tuple[dict[str, Any], Tensors]:
        return {}, self.basis.tensors() | {"weights": self.weights}

    @classmethod
    def restored(cls, description: dict[str, Any], tensors: Tensors) -> Self:
        return cls(Nystrom.restored(tensors), tensors["weights"])


@dataclass(frozen=True, eq=False)
class Kernel(Features):
    """If it `is_new`, the decay is the search's, and is refined once the whole log is summed."""

    name: ClassVar[str] = "kernel"
    basis: Nystrom
    decay: float
    sums: Sums | None = None
    is_new: bool = False

    @classmethod
    def chosen(cls, log: Log, on_policy: bool) -> Self | None:
        if not on_policy:
            return None
        with working("Choosing the kernel", log.settings.progress):
            return cls(*Search(log, log.tuning.search_centres).best(), is_new=True)

    def fit(self, log: Log, targets: Sequence[Target]) -> list[Fit]:
        horizon, device, tuning = log.settings.stages, log.settings.device, log.tuning
        own = replace(self.basis, trace=0.0) if horizon else self.basis
        decays = [self.decay * factor for factor in (tuning.final_decays if self.is_new else [1])]
        basis = moved(own, device)
        quick = quickest_safe(basis, min(decays), log)
        sums = log.run(SUMMING, SummingPass(basis, targets, tuning.folds, horizon, quick))
        sums = quick.undone(sums) if quick else sums
        sums = sums.after(moved(self.sums, device)) if self.sums else sums

        problem = Problem(basis, sums, basis.penalty(), horizon, log.folds.can_hold_out)
        solution = _refined(problem, decays, log)
        kept = Kernel(own, solution.decay, moved(sums.total, CPU))
        while horizon and solution.decay < tuning.decays[-1] and _backups_grow(solution, log):
            solution = DenseSolution(problem, 10 * solution.decay)
        critic = KernelCritic(own, solution.weights[:, -1].cpu().clone())
        return [Fit(log, targets[0], solution, sums.functionals[0], critic, solution, kept)]

    def doubts(self, log: Log) -> list[Caveat]:
        """There may be no centre or column for its states."""
        scaler, low, high = self.basis.scaler, log.totals.low, log.totals.high
        ignored = torch.ones(len(low), dtype=torch.bool).index_fill(0, scaler.column, False)
        new_labels = (low == UNKNOWN_CATEGORY) & (torch.tensor(log.schema.category_counts) > 0)
        far = share_far_from(self.basis.centres, scaler(log.pool.states), log.settings)
        if (missed := new_labels | ignored & varies(low, high)).any():
            names = listed(log.schema.names[i] for i in missed.nonzero()[:, 0])
            cause = f"The new states have labels or variation in {names} that the kernel ignores"
        elif far > log.tuning.outgrown:
            cause = f"{far:.0%} of the new states are far from those that the kernel was chosen on"
        else:
            return []
        remedy = f"Evaluate the whole log afresh, without {option('kernel')}"
        return [Caveat("outgrown_kernel", f"{cause}, so state values may be poor. {remedy}.")]

    def without_sums(self) -> Self:
        return replace(self, sums=None)

    def stored(self) -> tuple[dict[str, Any], Tensors]:
        sums = self.sums
        assert sums
        tensors = {"gram": sums.gram, "rewards": sums.rewards} | pack_stages(sums.functionals[0])
        tensors |= {"lookahead": sums.lookaheads[0]} if sums.lookaheads else {}
        return {"trace": self.basis.trace, "decay": self.decay}, tensors

    @classmethod
    def restored(cls, description: dict[str, Any], tensors: Tensors) -> Self:
        lookaheads = (tensors["lookahead"],) if "lookahead" in tensors else ()
        sums = Sums(tensors["gram"], lookaheads, tensors["rewards"], unpack_stages(tensors)[None])
        basis = replace(Nystrom.restored(tensors), trace=description["trace"])
        return cls(basis, description["decay"], sums)


def _refined(problem: Problem, decays: list[float], log: Log) -> DenseSolution:
    """At the best of the decays. A horizon's is that of the discounted problem of like reach."""
    if len(decays) == 1:
        return DenseSolution(problem, decays[0])
    if not (horizon := problem.horizon):
        return at_best_decay(problem, decays, log.sample, log.tuning).solution
    discounted = replace(problem, sums=problem.sums.discounted(reach(horizon)), horizon=None)
    best = at_best_decay(discounted, decays, log.sample.looking_ahead(horizon), log.tuning)
    return DenseSolution(problem, best.solution.decay)


def _backups_grow(solution: DenseSolution, log: Log) -> bool:
    """V_h − V_{h−1} is an average of V_{h−1} − V_{h−2}, so in truth its range never grows."""
    weights, tuning = solution.weights, log.tuning
    increments = weights.diff(dim=1, prepend=0 * weights[:, :1])[:, [0, weights.shape[1] // 2, -1]]
    rewards = solution.design.read(log.pool.states[log.checked_tokens], increments)
    if log.totals.rewards.final or not log.settings.gamma:
        rewards = torch.nn.functional.pad(rewards, (0, 0, 0, 1))  # nothing follows a termination
    first, middle, last = (rewards.amax(dim=0) - rewards.amin(dim=0)).tolist()
    floor = tuning.increment_floor * first + tuning.rounding * float(rewards[:, 0].abs().max())
    return not last <= tuning.increment_growth * middle + floor
