"""One block of the model: TD layers over one set of heads, and what their errors show."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tdformer.models.adaptive.heads import Heads
from tdformer.td.context import Context
from tdformer.td.scan import accumulate

_JUDGING_TRACE = 0.95  # of the returns that judge; one-step errors favour smooth values
_REWARD_DECAY = 0.1  # of the values' decay, since one reward is far less noisy than a return
_PROBES = 256  # states at which gradients are taken

BLOCK_FEATURES, HEAD_FEATURES = 8, 4


class Findings(NamedTuple):
    """Findings are logarithms and correlations, none of which depends on a unit.

    Attributes:
        overall: (BLOCK_FEATURES,), and `by_head`, (heads, HEAD_FEATURES).
        gradients: at some states, with respect to their place in the metric: of the values, of
            the rewards, and then each fold's share of the first one's jackknife noise.
    """

    overall: Tensor
    by_head: Tensor
    gradients: Tensor


@dataclass(frozen=True, eq=False)
class Block:
    """With features φ, traces z, decay ρ and the penalty K, each layer is a step of LSPE(λ):

        w ← w + (Σ φφᵀ + ρK)⁻¹ (Σ z δ(w) − ρKw).

    That is TD on features whitened over the context. Its fixed point is LSTD(λ).
    """

    context: Context
    counts: Tensor
    heads: Heads
    trace: Tensor
    decay: Tensor

    def fixed_point(self) -> Tensor:
        """Return the weights at which the layers rest.

        Their gradient is that of the implicit function, so no product of matrices is retraced.
        """
        weights, context = self._weights, self.context
        if not self._features.requires_grad:
            return weights
        values = self._features @ weights
        ahead = context.lambda_errors(values.detach(), float(self.trace.detach()))
        errors = self._errors(values) + self.trace * context.discounts * ahead.roll(-1) - ahead
        update = errors @ self._traces + (self.counts * ahead) @ self._features
        update = update - self._penalty @ weights
        return weights + _solved(self._factors, update - update.detach())

    def layers(self, count: int) -> Iterator[Tensor]:
        """Yield the weights after 0, 1, …, `count` layers."""
        factors = _factorised(self._gram + self._penalty.detach())
        yield (weights := torch.zeros_like(self._weights))
        for _ in range(count):
            update = self._errors(self._scores @ weights) @ self._traces
            yield (weights := weights + _solved(factors, update - self._penalty.detach() @ weights))

    @torch.no_grad()
    def findings(self) -> Findings:
        context, scores, weights = self.context, self._scores, self._weights
        penalty, sizes, source = self._penalty.detach(), list(self.heads.sizes), context.is_source
        systems, rights = (x.sum(dim=0) - x for x in self._sums)
        factors = _factorised(systems + penalty)
        held_out = _solved(factors, rights)
        # How each fold's weights would move if one head's decay grew.
        owner = torch.block_diag(*(weights.new_ones(x, 1) for x in [*sizes, 1]))[:, :-1]
        moves = torch.linalg.lu_solve(*factors, -(held_out @ penalty)[:, :, None] * owner)
        both = torch.cat([held_out[:, :, None], moves], dim=2)
        read = torch.cat([scores[rows] @ w for rows, w in zip(self._folds, both, strict=True)])
        unseen, moved, fitted = read[:, 0].contiguous(), read[source, 1:], scores @ weights

        errors = context.lambda_errors(unseen, _JUDGING_TRACE)
        returns, errors, steps = (unseen + errors)[source], errors[source], self._errors(unseen)
        # What those errors would come to if the one-step errors were independent.
        squares = (steps.square().flip(0), (_JUDGING_TRACE * context.discounts.flip(0)).square())
        independent = accumulate(squares[0][:, None], squares[1]).sum() / len(errors)
        system = self._gram + _REWARD_DECAY * penalty
        paid = torch.linalg.solve_ex(system, (self.counts * context.rewards) @ scores)[0]
        unpaid = (context.rewards - scores @ paid)[source]
        total, missed = returns.var(correction=0), errors.square().mean()
        step, rewards = (
            steps.square().sum() / len(errors),
            context.rewards[source].var(correction=0),
        )
        spread, unsteady = fitted.var(), (fitted - unseen).square().mean()
        own = context.lambda_errors(fitted, _JUDGING_TRACE)[source].square().mean()
        above = [missed, step, own, spread, unsteady, independent, rewards, unpaid.square().mean()]
        below = [total, total, missed, total, spread, missed, total, rewards]

        norms = (weights * (penalty @ weights)) @ owner
        freedom = (1 - torch.linalg.lu_solve(*self._factors, penalty).diagonal()) @ owner
        lengths, freedom = moved.norm(dim=0), freedom.clamp(min=0.1)
        slopes = errors @ moved / (lengths * errors.norm())
        by_head = [_log(norms / (freedom * step)), _log(freedom), 3 * slopes]
        by_head.append(_log(lengths.square() / (len(errors) * missed)))

        noise = (held_out - held_out.mean(dim=0)) * (1 - 1 / len(held_out)) ** 0.5
        probes = context.states[:: len(context) // _PROBES + 1]
        gradients = self.heads.gradients(probes, torch.cat([weights[None], paid[None], noise]).T)
        gradients = gradients / gradients.abs().nan_to_num(0, 0, 0).max()
        found = _log(torch.stack(above) / torch.stack(below)), torch.stack(by_head, 1), gradients
        return Findings(*(x.nan_to_num(0, 0, 0) for x in found))

    def _errors(self, values: Tensor) -> Tensor:
        context = self.context
        return context.is_source * (context.rewards + context.discounts * values.roll(-1) - values)

    @cached_property
    def _features(self) -> Tensor:
        return self.heads.scores(self.context.states)

    @cached_property
    def _penalty(self) -> Tensor:
        return self.decay * self.heads.penalty()

    @property
    def _scores(self) -> Tensor:
        return self._features.detach()

    @property
    def _folds(self) -> list[slice]:
        return [slice(*edges) for edges in pairwise(self.context.fold_edges)]

    @cached_property
    def _counted(self) -> Tensor:
        return self.counts[:, None] * self._scores

    @cached_property
    def _gram(self) -> Tensor:
        return self._counted.T @ self._scores

    @cached_property
    def _traces(self) -> Tensor:
        return accumulate(self._counted, self.trace.detach() * self.context.discounts.roll(1))

    @cached_property
    def _sums(self) -> tuple[Tensor, Tensor]:
        """Return σ z (φ − γφ')ᵀ and Σ z r, of each fold."""
        context, scores, traces = self.context, self._scores, self._traces
        changes = scores * context.is_source[:, None]
        changes[:-1].addcmul_(context.discounts[:-1, None], scores[1:], value=-1)
        systems = torch.stack([traces[rows].T @ changes[rows] for rows in self._folds])
        return systems, torch.stack([context.rewards[rows] @ traces[rows] for rows in self._folds])

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor]:
        return _factorised(self._sums[0].sum(0) + self._penalty.detach())

    @cached_property
    def _weights(self) -> Tensor:
        return _solved(self._factors, self._sums[1].sum(dim=0))


def _factorised(systems: Tensor) -> tuple[Tensor, Tensor]:
    if systems.ndim == 2:
        factors, pivots, _ = torch.linalg.lu_factor_ex(systems)
        return factors, pivots
    # One at a time: torch's batched LU fails on large matrices once the number of threads is set.
    each = [_factorised(system) for system in systems]
    return torch.stack([x for x, _ in each]), torch.stack([x for _, x in each])


def _solved(factors: tuple[Tensor, Tensor], right: Tensor) -> Tensor:
    solution: Tensor = torch.linalg.lu_solve(*factors, right[..., None])[..., 0]
    return solution


def _log(ratios: Tensor) -> Tensor:
    """Return logarithms on the scale of a network's inputs."""
    return ratios.clamp(1e-5, 1e5).log() / 3
