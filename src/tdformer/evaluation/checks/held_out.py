"""How well the logging policy's values predict episodes that they were not fitted to."""

import math
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from tdformer._devices import moved
from tdformer.evaluation.core.batch import Context
from tdformer.evaluation.core.errors import Surprises
from tdformer.evaluation.core.log import Log
from tdformer.evaluation.core.lstd import Solution, Trace
from tdformer.td.scan import discounted_returns


@dataclass(frozen=True)
class HeldOutFit:
    """Measured on a log's sample, in a form that later logs can be averaged into.

    Attributes:
        mean, variance: of the returns from logged states.
        error: their mean squared difference from the held-out values.
        history_gain: the share of that variance that the step before would explain.
    """

    mean: float = 0.0
    variance: float = 0.0
    error: float = 0.0
    history_gain: float = 0.0

    @classmethod
    def of(cls, predicted: Tensor, realised: Tensor, history_gain: float) -> "HeldOutFit":
        if not len(realised):
            return cls()
        error = float((realised - predicted).square().mean())
        return cls(float(realised.mean()), float(realised.var(correction=0)), error, history_gain)

    def after(self, earlier: "HeldOutFit", share: float) -> "HeldOutFit":
        """`share` is that of the new transitions among all."""
        pairs = zip(astuple(self), astuple(earlier), strict=True)
        mean, variance, *rest = (share * new + (1 - share) * old for new, old in pairs)
        between = share * (1 - share) * (self.mean - earlier.mean) ** 2
        return HeldOutFit(mean, variance + between, *rest)

    def r2(self, noise: float) -> float | None:
        """The share of the variance of returns that the values explain. None if none varies."""
        return 1 - self.error / self.variance if math.sqrt(self.variance) > noise else None


def realised_returns(solution: Solution, context: Context, gamma: float) -> Tensor:
    """From each source. One that was cut off is completed by its final state's held-out value."""
    horizon, stages, token = solution.horizon, solution.horizon or 1, context.sources
    stop = context.stops(token)
    if horizon is not None:
        stop = torch.minimum(stop, token + horizon)
    steps = stop - token
    reach, past_horizon = gamma ** steps.double(), steps >= (horizon or torch.inf)
    to_go = discounted_returns(context.rewards, context.discounts)
    returns = to_go[token] - past_horizon * reach * to_go[stop]

    cut = ~context.is_source[stop] & ~past_horizon
    tail_stage = (stages - 1 - steps[cut]).clamp(min=0)
    # Many tokens share one final state.
    pairs, shared = (stop[cut] * stages + tail_stage).unique(return_inverse=True)
    tails = solution.held_out_values(context, pairs // stages, pairs % stages)
    returns[cut] += reach[cut] * tails[shared]
    return returns


@dataclass(frozen=True)
class Explanation:
    """What the report shows of a fit.

    Attributes:
        predicted, realised: some held-out values, and the returns that followed.
        rows: (surprises, 1 + attended). A row of the log with one of the largest held-out TD
            errors, and then the sampled rows of other episodes that weigh most in its value.
        amounts: that error, and then how far one more unit of reward there moves that value.
        rewards: of those rows, by which to tell whether a log is the one that was fitted.
    """

    predicted: Tensor
    realised: Tensor
    rows: Tensor
    amounts: Tensor
    rewards: Tensor

    @classmethod
    def of(
        cls, log: Log, solution: Solution, found: Surprises, predicted: Tensor, realised: Tensor
    ) -> "Explanation":
        sample, design, stages = log.sample, solution.design, solution.weights.shape[1]
        adjoints = []
        for state in moved(found.states, design.device).split(1):
            features = design.of_states(state).T @ state.new_ones(1, 1)
            adjoints.append(solution.adjoint(torch.nn.functional.pad(features, (stages - 1, 0))))
        summed, there = torch.stack(adjoints, dim=1).sum(dim=2), sample.on(design.device)
        chunks = [rows for _, rows in sample.chunks(design.chunk_rows)]
        ratios = torch.cat([design.of_transitions(there, x, ())[0] @ summed for x in chunks]).cpu()
        weights = Trace(design.trace, sample.discounts)(ratios, slice(0, len(sample))).T
        weights = weights.nan_to_num(0) * (sample.is_source & (sample.unit != found.units[:, None]))
        top = weights.topk(min(log.tuning.attended, len(sample)))

        shown = log.settings.rng().permutation(len(realised))[: log.tuning.charted_returns]
        return cls(
            predicted[shown].nan_to_num(0).float(),
            realised[shown].nan_to_num(0).float(),
            torch.column_stack([found.rows, torch.from_numpy(sample.row)[top.indices]]),
            torch.column_stack([found.errors, top.values]),
            torch.column_stack([found.rewards, sample.rewards[top.indices]]),
        )
