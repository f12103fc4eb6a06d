"""Solve for the values, with and without each fold, and trace errors through to the answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tdformer.evaluation.anchors import Anchors
from tdformer.evaluation.context import CHUNK, Context
from tdformer.evaluation.fixed_point import (
    Features,
    Space,
    one_step_later,
    solve_adjoint,
    solve_values,
)
from tdformer.td.scan import accumulate


@dataclass(frozen=True)
class Estimate:
    """One way of reading the policy's value off the fit.

    Attributes:
        plain: the anchors' mean under the fitted values.
        corrected: the same, less the first-order bias that decay causes.
        per_anchor: each anchor's term, under held-out values.
        per_token: how far each held-out TD error moves the estimate.
    """

    plain: float
    corrected: float
    per_anchor: Tensor
    per_token: Tensor


class Fitted:
    """A context with the weights of a fit to all of it, and of the fits without each fold."""

    def __init__(
        self,
        context: Context,
        space: Features,
        horizon: int | None,
        weights: Tensor,
        held_out_weights: Sequence[Tensor],
    ) -> None:
        self.context, self.space, self.horizon = context, space, horizon
        self.weights, self._held_out_weights = weights, held_out_weights

    def values(self, states: Tensor, stage: Tensor, weights: Tensor | None = None) -> Tensor:
        weights = self.weights if weights is None else weights
        used, stage = stage.unique(return_inverse=True)
        weights = weights[:, used]
        return torch.cat(
            [
                self.space.read(chunk, weights).gather(1, stages[:, None])[:, 0]
                for chunk, stages in zip(states.split(CHUNK), stage.split(CHUNK), strict=True)
            ]
        )

    @cached_property
    def held_out(self) -> Tensor:
        """Every token's value at the last stage, from the fit without its fold."""
        token = torch.arange(len(self.context))
        return self.held_out_values(token, torch.full_like(token, self.weights.shape[1] - 1))

    def held_out_values(self, token: Tensor, stage: Tensor) -> Tensor:
        values = torch.empty(len(token), dtype=torch.float64)
        fold = torch.bucketize(token, torch.tensor(self.context.fold_edges[1:]), right=True)
        for k, weights in enumerate(self._held_out_weights):
            inside = fold == k
            values[inside] = self.values(self.context.states[token[inside]], stage[inside], weights)
        return values

    def held_out_terms(self, anchors: Anchors) -> Tensor:
        """Of anchors that are in the context."""
        assert anchors.token is not None
        terms, used = anchors.earned.clone(), anchors.weight != 0
        tails = self.held_out_values(anchors.token[used], anchors.stage[used])
        terms[used] += anchors.weight[used] * tails
        return terms

    def weighted_errors(self, adjoints: Tensor) -> Tensor:
        """Σ_h z_jᵀu_h δ_jh, as (fitted or held-out δ, tokens, adjoint)."""
        context, stages = self.context, self.weights.shape[1]
        decays = self.space.trace * context.discounts.roll(1)
        weighted = adjoints.new_empty(2, len(context), adjoints.shape[1] // stages)
        for fold, held_out_weights in enumerate(self._held_out_weights):
            weights = torch.cat([self.weights, held_out_weights, adjoints], dim=1)
            carried = adjoints.new_zeros(adjoints.shape[1])
            for rows in context.chunks(fold):
                read = self.space.read(context.states_and_one_more(rows), weights)
                values = read[:, : 2 * stages].unflatten(1, (2, stages))
                later = one_step_later(values[1:], self.horizon)
                errors = (
                    context.rewards[rows, None, None]
                    + context.discounts[rows, None, None] * later
                    - values[:-1]
                ) * context.is_source[rows, None, None]
                ratios = read[:-1, 2 * stages :]
                if self.space.trace:
                    ratios[0] += decays[rows.start] * carried
                    ratios = accumulate(ratios, decays[rows])
                    carried = ratios[-1]
                ratios = ratios.unflatten(1, (-1, stages))
                weighted[:, rows] = torch.einsum("jkh,jah->kja", errors, ratios)
        return weighted


class CrossFit(Fitted):
    def __init__(self, context: Context, space: Space, horizon: int | None) -> None:
        self._equations = space.equations()
        weights = solve_values(self._equations, horizon)
        # A log of one transition has nothing to hold out.
        held_out_weights = [
            solve_values(space.equations(fold), horizon) if context.folds > 1 else weights
            for fold in range(context.folds)
        ]
        super().__init__(context, space, horizon, weights, held_out_weights)

    def adjoint(self, anchors: Anchors) -> Tensor:
        functional = summed_features(self.space, anchors, self.horizon) / len(anchors.weight)
        return solve_adjoint(self._equations, functional)

    def estimates(self, readings: Sequence[Anchors]) -> list[Estimate]:
        adjoints = torch.cat([self.adjoint(anchors) for anchors in readings], dim=1)
        fitted, held_out = self.weighted_errors(adjoints)
        estimates = []
        for i, anchors in enumerate(readings):
            terms = anchors.earned + anchors.weight * self.values(anchors.states, anchors.stage)
            plain = float(terms.mean())
            if anchors.token is not None:
                terms = self.held_out_terms(anchors)
            estimates.append(
                Estimate(plain, plain + float(fitted[:, i].sum()), terms, held_out[:, i])
            )
        return estimates


def summed_features(space: Features, anchors: Anchors, horizon: int | None) -> Tensor:
    """Σ weight · φ(state), (m, stages)."""
    total = torch.zeros(space.size, horizon or 1, dtype=torch.float64)
    for part in anchors.weight.nonzero()[:, 0].split(8 * CHUNK):
        stages, column = anchors.stage[part].unique(return_inverse=True)
        shares = total.new_zeros(len(part), len(stages))
        shares[torch.arange(len(part)), column] = anchors.weight[part]
        total[:, stages] += space.pool(anchors.states[part], shares)
    return total
