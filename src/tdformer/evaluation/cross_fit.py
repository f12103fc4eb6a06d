"""Solve for the values, with and without each fold, and trace errors through to the answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tdformer.evaluation.anchors import Anchors
from tdformer.evaluation.context import CHUNK, Context
from tdformer.evaluation.fixed_point import Space, one_step_later, solve_adjoint, solve_values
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


class CrossFit:
    def __init__(self, context: Context, space: Space, horizon: int | None) -> None:
        self.context, self.space, self.horizon = context, space, horizon
        self._equations = space.equations()
        self.weights = solve_values(self._equations, horizon)
        # A log of one transition has nothing to hold out.
        self._held_out_weights = [
            solve_values(space.equations(fold), horizon) if context.folds > 1 else self.weights
            for fold in range(context.folds)
        ]

    def adjoint(self, anchors: Anchors) -> Tensor:
        functional = torch.zeros_like(self.weights)
        for part in anchors.weight.nonzero()[:, 0].split(CHUNK):
            shares = functional.new_zeros(len(part), functional.shape[1])
            shares[torch.arange(len(part)), anchors.stage[part]] = anchors.weight[part]
            functional += self.space.pool(anchors.states[part], shares / len(anchors.weight))
        return solve_adjoint(self._equations, functional)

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

    def estimates(self, readings: Sequence[Anchors]) -> list[Estimate]:
        adjoints = torch.cat([self.adjoint(anchors) for anchors in readings], dim=1)
        fitted, held_out = torch.cat(list(self._weighted_errors(adjoints)), dim=1)
        estimates = []
        for i, anchors in enumerate(readings):
            terms = anchors.earned + anchors.weight * self.values(anchors.states, anchors.stage)
            plain = float(terms.mean())
            if anchors.token is not None:
                tails = self.held_out_values(anchors.token, anchors.stage)
                terms = anchors.earned + anchors.weight * tails
            estimates.append(
                Estimate(plain, plain + float(fitted[:, i].sum()), terms, held_out[:, i])
            )
        return estimates

    def _weighted_errors(self, adjoints: Tensor) -> Iterator[Tensor]:
        """Σ_h z_jᵀu_h δ_jh by chunk, as (fitted or held-out δ, tokens, adjoint)."""
        context, stages = self.context, self.weights.shape[1]
        decays = self.space.trace * context.discounts.roll(1)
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
                yield torch.einsum("jkh,jah->kja", errors, ratios.unflatten(1, (-1, stages)))
