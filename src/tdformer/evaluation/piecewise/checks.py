"""The checks of a fit that run on a sample, in a form that later logs can be averaged into."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tdformer._messages import Caveat, listed, option
from tdformer.evaluation.census import Census
from tdformer.evaluation.context import Context
from tdformer.evaluation.critics import TableCritic
from tdformer.evaluation.fitting import ChosenKernel
from tdformer.evaluation.goodness import realised_returns
from tdformer.evaluation.memory import history_gain
from tdformer.evaluation.piecewise.solving import Solved
from tdformer.evaluation.piecewise.survey import Survey, Totals
from tdformer.evaluation.scaling import varies
from tdformer.evaluation.support import share_beyond_horizon, share_far_from, unfamiliar_share
from tdformer.logs.states import UNKNOWN_CATEGORY, StateSchema

_OUTGROWN = 0.2  # fresh episodes of the same kind can put a tenth there, after a small first log
_ROWS_THAT_CANNOT_RECUR = 100
_MOSTLY_DISTINCT, _REPEATED = 0.9, 0.02


@dataclass(frozen=True)
class Checks:
    """`mean` and `variance` are of returns, and `error` is their mean squared held-out error."""

    mean: float
    variance: float
    error: float
    history_gain: float
    unsupported_share: float = 0.0
    unfamiliar_share: float = 0.0

    def after(self, earlier: "Checks", new: Census, every: Census) -> "Checks":
        share = new.transitions / every.transitions

        def mixed(name: str, share: float) -> float:
            return float(share * getattr(self, name) + (1 - share) * getattr(earlier, name))

        between = share * (1 - share) * (self.mean - earlier.mean) ** 2
        return Checks(
            mixed("mean", share),
            mixed("variance", share) + between,
            mixed("error", share),
            mixed("history_gain", share),
            mixed("unsupported_share", new.episodes / every.episodes),
            min(self.unfamiliar_share, earlier.unfamiliar_share),
        )

    def held_out_r2(self, noise: float) -> float | None:
        return 1 - self.error / self.variance if math.sqrt(self.variance) > noise else None


def check_on_sample(
    solved: Solved, found: Survey, sample: Context, gamma: float, rng: np.random.Generator
) -> Checks:
    if not sample.is_source.any():
        return Checks(0.0, 0.0, 0.0, 0.0)
    fit, tabular = solved.solution.on(sample), isinstance(solved.critic, TableCritic)
    returns, context = realised_returns(fit, gamma), fit.context
    checks = Checks(
        float(returns.mean()),
        float(returns.var(correction=0)),
        float((returns - fit.held_out[context.is_source]).square().mean()),
        0.0 if fit.horizon else history_gain(context, fit.held_out, tabular),
    )
    if tabular:  # its shares are exact, and come from its sums
        return checks
    tails = solved.given or replace(found.tails, states=solved.solution.encode(found.tails.states))
    return replace(
        checks,
        unsupported_share=share_beyond_horizon(context, tails, fit.horizon, rng),
        unfamiliar_share=unfamiliar_share(context, tails.states, rng) if solved.given else 0.0,
    )


def check_kernel_still_fits(
    kernel: ChosenKernel, every: Totals, pool: Tensor, schema: StateSchema, rng: np.random.Generator
) -> list[Caveat]:
    """A kernel that was chosen on another log may have no centre or column for these states."""
    ignored = torch.ones(len(every.low), dtype=torch.bool).index_fill(
        0, kernel.scaler.column, False
    )
    new_labels = (every.low == UNKNOWN_CATEGORY) & (torch.tensor(schema.category_counts) > 0)
    if (missed := new_labels | ignored & varies(every.low, every.high)).any():
        names = listed(schema.names[i] for i in missed.nonzero()[:, 0])
        cause = f"The new states have labels or variation in {names} that the kernel ignores"
    elif (far := share_far_from(kernel.basis.centres, kernel.scaler(pool), rng)) > _OUTGROWN:
        cause = f"{far:.0%} of the new states are far from those that the kernel was chosen on"
    else:
        return []
    remedy = f"Evaluate the whole log afresh, without {option('kernel')}"
    return [Caveat("outgrown_kernel", f"{cause}, so state values may be poor. {remedy}.")]


def check_not_repeated(earlier: Totals, new: Totals) -> list[Caveat]:
    """Short episodes of discrete states recur by chance, and then only a whole log can tell."""
    smaller, larger = sorted((earlier, new), key=lambda totals: totals.stretches)
    same = earlier.census.rows == new.census.rows > _ROWS_THAT_CANNOT_RECUR
    shared = smaller.contents.share_also_in(larger.contents)
    distinct = len(larger.contents) >= _MOSTLY_DISTINCT * larger.stretches
    if not ((distinct and shared > _REPEATED) or (same and shared == 1)):
        return []
    message = (
        "Some of the added episodes seem to have been in the result already. They count twice, "
        "which makes the interval too narrow. Update the earlier result with new episodes only."
    )
    return [Caveat("repeated_episodes", message)]
