"""The logging policy on continuous states: the pretrained model's last block, on the whole log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from tdformer.logs.columns.states import UNKNOWN_CATEGORY
from tdformer.models.adaptive.model import keys_for
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import NEGLIGIBLE, ROUNDING
from tdformer.support.devices import CPU, moved
from tdformer.support.messages import Caveat, listed, option
from tdformer.support.storage import Description, Tensors
from tdformer.td.context import reach
from tdformer.transitions.log import Passes, spaced
from tdformer.values.critics.base import SUMMING, Features, Solved, pack, unpack
from tdformer.values.features.in_context import at_best_decay, set_in_context, with_softer_head
from tdformer.values.features.nystrom import Nystrom
from tdformer.values.groundwork import Groundwork
from tdformer.values.sums import DenseSolution, Sums, dense_sums
from tdformer.values.support import share_far_from

_FINAL_DECAYS = (0.1, 1.0, 10.0)  # times its own, for held-out errors to judge
_MOST_DECAY = 1e4  # leaves little but a constant
_INCREMENT_GROWTH = 1.5  # V_h − V_{h−1} may grow this much from noise, over H/2 steps
_OUTGROWN = 0.2  # fresh episodes of the same kind can put a tenth far from the centres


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
    def suits(cls, ground: Groundwork, on_policy: bool) -> bool:
        return on_policy

    @classmethod
    def solve(
        cls, ground: Groundwork, passes: Passes, targets: Sequence[Target], earlier: Self | None
    ) -> list[Solved]:
        log = ground.log
        settings = ground.settings
        tuning = ground.settings.tuning
        horizon = ground.settings.stages
        if earlier:
            own = earlier.kernel
            decay = earlier.decay
            decays = [earlier.decay]
        else:
            keys = min(keys_for(log.totals.transitions), tuning.centres)
            own, decay = set_in_context(
                ground.context, log.pool.states, ground.scaler, keys, settings
            )
            own = replace(own, heads=with_softer_head(own.heads, own.scaler(ground.context.states)))
            decays = [decay * factor for factor in _FINAL_DECAYS]
        own = replace(own, trace=0.0) if horizon else own
        kernel = moved(own, settings.device)
        if len(log.sample.sources) == log.survey.totals.transitions:
            log.sample.on(settings.device).keep_for_rereading(own.scores_key)
        sums = passes.run(
            SUMMING, partial(dense_sums, kernel, targets, settings, amounts=log.amounts)
        )
        equations = sums, kernel.penalty(), decay
        solution = DenseSolution(kernel, horizon, log.can_hold_out, *equations, amounts=log.amounts)
        solution = _refined(solution, decays, ground) if decays[1:] else solution
        # An update has other folds than a fit to all, so only the first log's may choose.
        solution = solution if earlier else _settled(solution, ground, with_folds=True)
        added_to = (
            moved(earlier.sums, settings.device) if ground.request.earlier and earlier else None
        )
        blank = cls(own, torch.zeros(0), solution.decay)
        first = SolvedStates(
            ground, passes, targets[0], solution, blank.weights, blank, added_to=added_to
        )
        return [first.with_sums(sums, passes)]

    def doubts(self, ground: Groundwork) -> list[Caveat]:
        """Return a doubt if the kernel has no centre or no column for the new states."""
        log = ground.log
        scaler = self.kernel.scaler
        ranges = ground.log.totals.states
        ignored = ranges.varies.index_fill(0, scaler.column, False)
        labelled = torch.tensor(log.schema.category_counts) > 0
        far = share_far_from(self.kernel.heads.centres, scaler(log.pool.states), ground.settings)
        if (missed := ignored | labelled & (ranges.low == UNKNOWN_CATEGORY)).any():
            names = listed(log.schema.names[i] for i in missed.nonzero()[:, 0])
            cause = f"The new states have labels or variation in {names} that the kernel ignores"
        elif far > _OUTGROWN:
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
        kernel = replace(Nystrom.restored(tensors), trace=description["trace"])
        sums = None
        if "sums.gram" in tensors:
            apart = tuple(x for name, x in tensors.items() if name == "sums.lookahead")
            sums = Sums(tensors["sums.gram"], tensors["sums.rewards"], apart, unpack(tensors)[None])
        return cls(kernel, tensors["weights"], description["decay"], sums)


@dataclass(frozen=True, eq=False)
class SolvedStates(Solved):
    """`SolvedStates` are the logging policy's solution on a kernel.

    The sums of earlier logs, which this one is `added_to`, are a fold that is never held out.
    """

    solution: DenseSolution
    critic: Kernel
    added_to: Sums | None = None

    def with_sums(self, sums: Sums, passes: Passes) -> "SolvedStates":
        solution = self.solution
        if self.added_to:
            sums = sums.mapped(lambda *both: torch.cat(both), self.added_to)
        if sums is not solution.sums:
            solution = replace(solution, sums=sums, decay=self.critic.decay)
        solution = _settled(solution, self.ground, with_folds=False)
        kept = moved(replace(sums.total, functionals=sums.functionals), CPU)
        critic = replace(self.critic, weights=solution.weights[:, -1].cpu().clone(), sums=kept)
        solved = replace(self, solution=solution, critic=critic)
        return replace(solved, passes=passes, functionals=sums.functionals[0])


def _refined(solution: DenseSolution, decays: list[float], ground: Groundwork) -> DenseSolution:
    """Return the solution at the best of the decays.

    A horizon's is that of the discounted problem of like reach.
    """
    if not (horizon := solution.horizon):
        return at_best_decay(solution, decays, ground.log.sample)
    sums = solution.sums
    sums = replace(sums, gram=sums.gram - reach(horizon) * sums.lookaheads[0], lookaheads=())
    discounted = replace(solution, sums=sums, horizon=None)
    best = at_best_decay(discounted, decays, ground.log.sample.looking_ahead(horizon))
    return replace(solution, decay=best.decay)


def _settled(solution: DenseSolution, ground: Groundwork, with_folds: bool) -> DenseSolution:
    """With a horizon, raise the decay tenfold until the backups do not grow."""
    while solution.horizon and solution.decay < _MOST_DECAY:
        fits = solution.held_out if with_folds else [solution.weights]
        if not any(_backups_grow(solution, weights, ground) for weights in fits):
            break
        solution = replace(solution, decay=10 * solution.decay)
    return solution


def _backups_grow(solution: DenseSolution, weights: Tensor, ground: Groundwork) -> bool:
    """Tell whether the increments of the values grow with the stage.

    V_h − V_{h−1} is an average of V_{h−1} − V_{h−2}, so in truth its range never grows.
    """
    stages = torch.tensor([0, weights.shape[1] // 2, -1])
    increments = weights.diff(dim=1, prepend=0 * weights[:, :1])[:, stages]
    rewards = solution.design.read(ground.log.pool.states[spaced(len(ground.log.pool))], increments)
    if ground.log.totals.terminates or not ground.settings.gamma:
        rewards = torch.nn.functional.pad(rewards, (0, 0, 0, 1))  # nothing follows a termination
    first, middle, last = (rewards.amax(dim=0) - rewards.amin(dim=0)).tolist()
    floor = NEGLIGIBLE * first + ROUNDING * float(rewards[:, 0].abs().max())
    return not last <= _INCREMENT_GROWTH * middle + floor
