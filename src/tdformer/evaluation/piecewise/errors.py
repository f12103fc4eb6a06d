"""The third pass: how far each unit's held-out errors move the estimates."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tdformer.evaluation.context import Context
from tdformer.evaluation.cross_fit import Fitted
from tdformer.evaluation.fixed_point import Features
from tdformer.evaluation.interval import UnitErrors
from tdformer.evaluation.piecewise.tokens import UNITS, Dealer, Tokens
from tdformer.logs.streaming.pieces import Piece

STARTS, TAILS, GIVEN = range(3)


@dataclass(frozen=True)
class Solution:
    """All that a worker needs of the solve. `adjoints` has the stages of each estimate in turn."""

    encode: Callable[[Tensor], Tensor]
    features: Callable[[], Features]
    horizon: int | None
    weights: Tensor
    held_out_weights: list[Tensor]
    adjoints: Tensor

    def values(self, states: Tensor) -> Tensor:
        return self.features().read(self.encode(states), self.weights[:, -1:])

    def on(self, context: Context) -> Fitted:
        context = context.with_states(self.encode(context.states))
        return Fitted(context, self.features(), self.horizon, self.weights, self.held_out_weights)


@dataclass(frozen=True)
class ErrorSums:
    """One row for each unit that occurs.

    Attributes:
        through_fit: a column for each estimate.
        terms: the sums of the episodes' own terms, from their starts and from their tails.
    """

    units: Tensor
    through_fit: Tensor
    terms: Tensor
    episodes: Tensor

    def __add__(self, other: "ErrorSums") -> "ErrorSums":
        units, row = torch.cat([self.units, other.units]).unique(return_inverse=True)

        def added(name: str) -> Tensor:
            both = torch.cat([getattr(self, name), getattr(other, name)])
            return both.new_zeros(len(units), *both.shape[1:]).index_add_(0, row, both)

        return ErrorSums(units, added("through_fit"), added("terms"), added("episodes"))

    def diluted(self, share: float) -> "ErrorSums":
        """A transition's weight in an estimate falls in step with its share of all transitions."""
        return replace(self, through_fit=share * self.through_fit)

    def of(self, estimate: int, plain: float, corrected: float, by_group: bool) -> UnitErrors:
        errors = self.episodes[:0]
        if estimate != GIVEN:
            terms, count = self.terms[:, estimate], self.episodes.sum()
            errors = (terms - self.episodes * terms.sum() / count) / count
            errors = errors if by_group else errors[self.episodes > 0]
        return UnitErrors(plain, corrected, self.through_fit[:, estimate], errors)


def error_sums(dealer: Dealer, solution: Solution, pieces: Iterable[Piece]) -> ErrorSums:
    estimates = solution.adjoints.shape[1] // solution.weights.shape[1]
    through_fit, terms, episodes = (
        torch.zeros(UNITS, *shape, dtype=torch.float64) for shape in ([estimates], [2], [])
    )
    occurs = torch.zeros(UNITS, dtype=torch.bool)
    for tokens in (Tokens(piece, dealer) for piece in pieces):
        fitted, unit = solution.on(tokens.context), tokens.layout.unit
        through_fit.index_add_(0, unit, fitted.weighted_errors(solution.adjoints)[1])
        own = torch.stack([fitted.held_out_terms(x) for x in (tokens.starts, tokens.tails)], dim=1)
        first = unit[tokens.starts.token]
        terms.index_add_(0, first, own)
        episodes += torch.bincount(first, minlength=UNITS)
        occurs[unit] = True
    return ErrorSums(occurs.nonzero()[:, 0], through_fit[occurs], terms[occurs], episodes[occurs])
