"""An amount as a sum of a few simple terms, such as 2·|setpoint − level| + price·flow.

A logged reward is often such a formula that nobody wrote down. Once it is recovered, it holds
beyond the logged range too, where another controller may well go and a network would guess.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# The shapes of a factor. The third rises outside a band around 0, and with no band it is |x|.
LINEAR, SQUARE, RISES_OUTSIDE, RISES_ABOVE, RISES_BELOW, IS_ABOVE, IS_BELOW, DISTANCE = range(8)


@dataclass(frozen=True)
class Factor:
    """A factor is a `shape` of one reading, or of its excess over another, around a `knot`."""

    reading: int
    less: int | None
    shape: int
    knot: float = 0.0

    def variable(self, readings: Tensor) -> Tensor:
        own = readings[:, self.reading]
        return own if self.less is None else own - readings[:, self.less]

    def __call__(self, readings: Tensor) -> Tensor:
        return shaped(self.variable(readings), self.shape, self.knot)


Term = tuple[Factor, ...]  # a product; without factors it is 1


@dataclass(frozen=True, eq=False)
class Terms:
    """These are `terms` with their `weights`. They read what `readings_of` returns.

    Attributes:
        logged: the least and the most of the amounts that they were fitted to.
        is_exact: they leave nothing of those, and may be trusted far beyond them.
    """

    terms: tuple[Term, ...]
    weights: Tensor
    logged: tuple[float, float]
    is_exact: bool

    def __call__(self, readings: Tensor, extrapolating: bool = True) -> Tensor:
        amounts = evaluated(self.terms, readings) @ self.weights
        if extrapolating and self.is_exact:
            return amounts
        low, high = self.logged
        margin = (high - low) / 2 if extrapolating else 0
        return amounts.clamp_(low - margin, high + margin)

    def reads_any_from(self, first: int) -> bool:
        return any(factor.reading >= first for term in self.terms for factor in term)


def readings_of(now: Tensor, actions: Tensor, after: Tensor, action_changes: Tensor) -> Tensor:
    """Return what terms read, (N, readings). All but the changes are in the log's own units."""
    return torch.cat([now, actions.reshape(len(now), -1), after, action_changes], dim=1).double()


def evaluated(terms: tuple[Term, ...], readings: Tensor) -> Tensor:
    """Return the value of each term, (N, terms)."""
    columns = readings.new_empty(len(terms), len(readings))
    for place, term in enumerate(terms):
        columns[place] = math.prod(factor(readings) for factor in term)
    return columns.T


def shaped(variable: Tensor, shape: int, knot: Tensor | float) -> Tensor:
    if shape == LINEAR:
        return variable
    if shape == SQUARE:
        return (variable - knot).square()
    if shape == DISTANCE:
        return (variable - knot).abs()
    if shape == RISES_OUTSIDE:
        return (variable.abs() - knot).clamp(min=0)
    beyond = variable - knot if shape in (RISES_ABOVE, IS_ABOVE) else knot - variable
    return beyond.clamp(min=0) if shape in (RISES_ABOVE, RISES_BELOW) else (beyond > 0).double()
