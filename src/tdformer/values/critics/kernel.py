"""The logging policy on continuous states: the pretrained model's last block, on the whole log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.logs.columns.states import UNKNOWN_CATEGORY
from tdformer.models.adaptive.model import keys_for
from tdformer.policies.targets import Target
from tdformer.settings.thresholds import NEGLIGIBLE, ROUNDING
from tdformer.support.devices import CPU, moved
from tdformer.support.messages import Caveat, listed, option
from tdformer.support.storage import Description, Tensors
from tdformer.td.context import reach
from tdformer.transitions.log import Passes, spaced
from tdformer.values.critics.base import SUMMING, Features, Solved, last_stage, pack, unpack
from tdformer.values.features.in_context import at_best_decay, set_in_context, with_softer_head
from tdformer.values.features.nystrom import Nystrom
from tdformer.values.groundwork import Groundwork
from tdformer.values.shrinking import best_amplitudes
from tdformer.values.sums import DenseSolution, Sums, dense_sums
from tdformer.values.support import share_far_from
from tdformer.values.td_layers import Probes

_FINAL_DECAYS = (0.1, 1.0, 10.0)  # times its own, for held-out errors to judge
_MOST_DECAY = 1e4  # leaves little but a constant
_INCREMENT_GROWTH = 1.5  # V_h − V_{h−1} may grow this much from noise, over H/2 steps
_OUTGROWN = 0.2  # fresh episodes of the same kind can put a tenth far from the centres


@dataclass(frozen=True, eq=False)
class Kernel(Features):
    """V(s) = φ(s)ᵀ `weights`. The `decay` and the total `sums` are kept for updates."""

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
        kernel, decay = (earlier.kernel, earlier.decay) if earlier else _chosen_kernel(ground)
        if settings.stages:
            kernel = replace(kernel, trace=0.0)
        if len(log.sample.sources) == log.survey.totals.transitions:
            log.sample.on(settings.device).keep_for_rereading(kernel.scores_key)

        design = moved(kernel, settings.device)
        work = partial(dense_sums, design, targets, settings, amounts=log.amounts)
        sums = passes.run(SUMMING, work)
        solution = DenseSolution(
            design=design,
            horizon=settings.stages,
            can_hold_out=log.can_hold_out,
            sums=sums,
            penalty=design.penalty(),
            decay=decay,
            amounts=log.amounts,
        )
        # An update has other folds than a fit to all, so only the first log's may choose.
        if not earlier:
            solution = _settled(_refined(solution, ground), ground, with_folds=True)

        earlier_sums = earlier.sums if earlier and ground.request.earlier else None
        solved = SolvedStates(
            ground=ground,
            passes=passes,
            target=targets[0],
            solution=solution,
            functionals=sums.functionals[0],
            critic=cls(kernel, weights=last_stage(solution), decay=solution.decay),
            added_to=moved(earlier_sums, settings.device),
        )
        return [solved.with_sums(sums, passes)]

    def doubts(self, ground: Groundwork) -> list[Caveat]:
        """Return a doubt if the kernel has no centre or no column for the new states."""
        log = ground.log
        scaler = self.kernel.scaler
        ranges = log.totals.states
        is_ignored = ranges.varies.index_fill(0, scaler.column, False)
        is_labelled = torch.tensor(log.schema.category_counts) > 0
        is_missed = is_ignored | (is_labelled & (ranges.low == UNKNOWN_CATEGORY))
        far = share_far_from(self.kernel.heads.centres, scaler(log.pool.states), ground.settings)
        if is_missed.any():
            names = listed(log.schema.names[i] for i in is_missed.nonzero()[:, 0])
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
            if sums.lookaheads:
                tensors["sums.lookahead"] = sums.lookaheads[0]
            tensors |= pack(sums.functionals[0])
        return {"trace": self.kernel.trace, "decay": self.decay}, tensors

    @classmethod
    def restored(cls, description: Description, tensors: Tensors) -> Self:
        kernel = replace(Nystrom.restored(tensors), trace=description["trace"])
        sums = None
        if "sums.gram" in tensors:
            sums = Sums(
                gram=tensors["sums.gram"],
                rewards=tensors["sums.rewards"],
                lookaheads=(tensors["sums.lookahead"],) if "sums.lookahead" in tensors else (),
                functionals=unpack(tensors)[None],
            )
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
            sums = sums.with_folds_of(self.added_to)
        if sums is not solution.sums:
            solution = replace(solution, sums=sums, decay=self.critic.decay)
        solution = _settled(solution, self.ground, with_folds=False)
        total = moved(replace(sums.total, functionals=sums.functionals), CPU)
        return replace(
            self,
            passes=passes,
            solution=solution,
            functionals=sums.functionals[0],
            critic=replace(self.critic, weights=last_stage(solution), sums=total),
        )

    def with_best_penalty(self, probes: Probes, functionals: list[Tensor]) -> "SolvedStates":
        if self.solution.horizon:  # there the decay is set so that the backups do not grow
            return self
        solution, amplitudes = best_amplitudes(self.solution, probes, torch.cat(functionals, dim=1))
        kernel = self.critic.kernel
        heads = replace(kernel.heads, mixture=kernel.heads.mixture * amplitudes)
        kernel = replace(kernel, heads=heads)
        return replace(
            self,
            solution=solution,
            critic=replace(self.critic, kernel=kernel, weights=last_stage(solution)),
        )


def _chosen_kernel(ground: Groundwork) -> tuple[Nystrom, float]:
    """Return the kernel that the pretrained model sets, with a softer head, and its decay."""
    log = ground.log
    context = ground.context
    keys = min(keys_for(log.totals.transitions), ground.settings.tuning.centres)
    kernel, decay = set_in_context(context, log.pool.states, ground.scaler, keys, ground.settings)
    heads = with_softer_head(kernel.heads, kernel.scaler(context.states))
    return replace(kernel, heads=heads), decay


def _refined(solution: DenseSolution, ground: Groundwork) -> DenseSolution:
    """Return the solution at the best decay near its own.

    A horizon's is that of the discounted problem of like reach.
    """
    decays = [solution.decay * factor for factor in _FINAL_DECAYS]
    horizon = solution.horizon
    if not horizon:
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
    first_middle_last = torch.tensor([0, weights.shape[1] // 2, -1])
    steps = weights.diff(dim=1, prepend=torch.zeros_like(weights[:, :1]))[:, first_middle_last]
    pool = ground.log.pool
    increments = solution.design.read(pool.states[spaced(len(pool))], steps)
    if ground.log.totals.terminates or not ground.settings.gamma:
        increments = pad(increments, (0, 0, 0, 1))  # nothing follows a termination
    first, middle, last = (increments.amax(dim=0) - increments.amin(dim=0)).tolist()
    floor = NEGLIGIBLE * first + ROUNDING * float(increments[:, 0].abs().max())
    return not last <= _INCREMENT_GROWTH * middle + floor
