"""The logging policy on continuous states: the pretrained model's last block, on the whole log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from tdformer._devices import CPU, moved
from tdformer._messages import Caveat, listed, option
from tdformer._storage import Description, Tensors
from tdformer.evaluation.checks.support import share_far_from
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.sums import DenseSolution, Sums, dense_sums
from tdformer.evaluation.core.targets import Target
from tdformer.evaluation.features.base import SUMMING, Features, Fit, pack, unpack
from tdformer.evaluation.features.float32 import quickest_safe
from tdformer.evaluation.features.in_context import at_best_decay, set_in_context, with_softer_head
from tdformer.evaluation.features.nystrom import Nystrom
from tdformer.logs.states import UNKNOWN_CATEGORY
from tdformer.models.adaptive.model import keys_for
from tdformer.td.context import reach


@dataclass(frozen=True, eq=False)
class Kernel(Features):
    name: ClassVar[str] = "kernel"
    kernel: Nystrom
    weights: Tensor
    decay: float = 0.0
    sums: Sums | None = None
    actions = None

    def __call__(self, states: Tensor) -> Tensor:
        return self.kernel.read(states, self.weights)

    @classmethod
    def suits(cls, log: Log, on_policy: bool) -> bool:
        return on_policy

    @classmethod
    def fit(cls, log: Log, targets: Sequence[Target], earlier: Self | None) -> list[Fit]:
        settings, tuning, horizon = log.settings, log.tuning, log.settings.stages
        if earlier:
            own, decay, decays = earlier.kernel, earlier.decay, [earlier.decay]
        else:
            keys = min(keys_for(log.totals.transitions), tuning.centres)
            own, decay, context = set_in_context(log, keys)
            own = replace(
                own, heads=with_softer_head(own.heads, own.scaler(context.states), tuning)
            )
            decays = [decay * factor for factor in tuning.final_decays]
        own = replace(own, trace=0.0) if horizon else own
        kernel = moved(own, settings.device)
        if len(log.sample.sources) == log.survey.totals.transitions:
            log.sample.on(settings.device).keep_for_rereading()
        quick, least = quickest_safe(kernel, [x for x in decays if x <= decay], log)
        decays = [x for x in decays if x >= least]
        sums = log.run(SUMMING, partial(dense_sums, kernel, targets, settings, stand_in=quick))
        sums = quick.undone(sums) if quick else sums
        if log.earlier and earlier and earlier.sums:  # a further fold, which is never held out
            sums = sums.mapped(lambda *both: torch.cat(both), moved(earlier.sums, settings.device))

        solution = DenseSolution(kernel, horizon, log.can_hold_out, sums, kernel.penalty(), decay)
        solution = _refined(solution, decays, log) if decays[1:] else solution
        # An update has other folds than a fit to all, so only the first log's may choose.
        chosen = solution if earlier else _settled(solution, log, with_folds=True)
        solution = _settled(chosen, log, with_folds=False)
        kept = moved(replace(sums.total, functionals=sums.functionals[:, :, :2]), CPU)
        critic = cls(own, solution.weights[:, -1].cpu().clone(), chosen.decay, kept)
        return [Fit(log, targets[0], solution, sums.functionals[0], critic, solution)]

    def doubts(self, log: Log) -> list[Caveat]:
        """There may be no centre or column for its states."""
        scaler, ranges = self.kernel.scaler, log.totals.states
        ignored = ranges.varies.index_fill(0, scaler.column, False)
        labelled = torch.tensor(log.schema.category_counts) > 0
        far = share_far_from(self.kernel.heads.centres, scaler(log.pool.states), log.settings)
        if (missed := ignored | labelled & (ranges.low == UNKNOWN_CATEGORY)).any():
            names = listed(log.schema.names[i] for i in missed.nonzero()[:, 0])
            cause = f"The new states have labels or variation in {names} that the kernel ignores"
        elif far > log.tuning.outgrown:
            cause = f"{far:.0%} of the new states are far from those that the kernel was chosen on"
        else:
            return []
        remedy = f"Evaluate the whole log afresh, without {option('kernel')}"
        return [Caveat("outgrown_kernel", f"{cause}, so state values may be poor. {remedy}.")]

    def stored(self) -> tuple[Description, Tensors]:
        tensors = self.kernel.tensors() | {"weights": self.weights}
        if sums := self.sums:
            tensors |= {"sums.gram": sums.gram, "sums.rewards": sums.rewards}
            tensors |= dict(zip(["sums.lookahead"], sums.lookaheads, strict=False))
            tensors |= pack(sums.functionals[0])
        return {"trace": self.kernel.trace, "decay": self.decay}, tensors

    @classmethod
    def restored(cls, description: Description, tensors: Tensors) -> Self:
        kernel, sums = replace(Nystrom.restored(tensors), trace=description["trace"]), None
        if "sums.gram" in tensors:
            apart = tuple(x for name, x in tensors.items() if name == "sums.lookahead")
            sums = Sums(tensors["sums.gram"], tensors["sums.rewards"], apart, unpack(tensors)[None])
        return cls(kernel, tensors["weights"], description["decay"], sums)


def _refined(solution: DenseSolution, decays: list[float], log: Log) -> DenseSolution:
    """At the best of the decays. A horizon's is that of the discounted problem of like reach."""
    if not (horizon := solution.horizon):
        return at_best_decay(solution, decays, log.sample, log.tuning)
    sums = solution.sums
    sums = replace(sums, gram=sums.gram - reach(horizon) * sums.lookaheads[0], lookaheads=())
    discounted = replace(solution, sums=sums, horizon=None)
    best = at_best_decay(discounted, decays, log.sample.looking_ahead(horizon), log.tuning)
    return replace(solution, decay=best.decay)


def _settled(solution: DenseSolution, log: Log, with_folds: bool) -> DenseSolution:
    """With a horizon, at the first of its decay, ten times that, … whose backups do not grow."""
    while solution.horizon and solution.decay < log.tuning.most_decay:
        fits = solution.held_out if with_folds else [solution.weights]
        if not any(_backups_grow(solution, weights, log) for weights in fits):
            break
        solution = replace(solution, decay=10 * solution.decay)
    return solution


def _backups_grow(solution: DenseSolution, weights: Tensor, log: Log) -> bool:
    """V_h − V_{h−1} is an average of V_{h−1} − V_{h−2}, so in truth its range never grows."""
    tuning = log.tuning
    stages = torch.tensor([0, weights.shape[1] // 2, -1])
    increments = weights.diff(dim=1, prepend=0 * weights[:, :1])[:, stages]
    rewards = solution.design.read(log.pool.states[log.checked_tokens], increments)
    if log.totals.terminates or not log.settings.gamma:
        rewards = torch.nn.functional.pad(rewards, (0, 0, 0, 1))  # nothing follows a termination
    first, middle, last = (rewards.amax(dim=0) - rewards.amin(dim=0)).tolist()
    floor = tuning.increment_floor * first + tuning.rounding * float(rewards[:, 0].abs().max())
    return not last <= tuning.increment_growth * middle + floor
