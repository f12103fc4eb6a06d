"""The search for the terms of an amount, after Friedman's adaptive regression splines (1991).

Each round adds the product that explains most of what is left, revises the factors, and drops the
terms that no longer count. Terms are kept only if they leave next to nothing.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import torch
from torch import Tensor

from tdformer.world.learned import terms as shapes
from tdformer.world.learned.terms import Factor, Term, Terms, evaluated, shaped

_MOST_READINGS = 20  # that vary
_LEAST_ROWS = 500
_SEARCHED_ROWS = 1536  # evenly spaced, beside those at the ends of each reading's range
_EXTREME_ROWS = 24
_KNOT_LEVELS = (0.01, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.99)  # the quantiles tried first
_MOST_FACTORS = 3
_SPANS = 6
_FEW_LEVELS = 6
_PER_FACTOR = 0.7  # what a gain counts for with each further factor
_MOST_ROUNDS = 20
_LEAST_GAIN = 0.05  # of what is left, for a term to count
_MOST_LEFT = 0.005  # of the variance, as rounded cells leave
_EXACT = 1e-5  # terms that leave more are not trusted far beyond the logged amounts
_NOTHING_LEFT = 1e-7
_ZOOMS = 6  # each makes a knot four times more exact
_HINGES = shapes.RISES_ABOVE, shapes.RISES_BELOW
_STEPS = shapes.IS_ABOVE, shapes.IS_BELOW


def recovered(readings: Tensor, amounts: Tensor, comparable: int) -> Terms | None:
    """Return terms that give the `amounts` (N,) from the `readings`, or None if none are found.

    Args:
        comparable: so many of the first readings are in the log's units, and may be subtracted.
    """
    varying = readings.amin(dim=0) < readings.amax(dim=0)
    if len(amounts) < _LEAST_ROWS or not 0 < varying.sum() <= _MOST_READINGS:
        return None
    rows = _searched_rows(torch.column_stack([readings[:, varying], amounts]))
    if not amounts[rows].var() > 0:
        return None
    terms = _Search(readings[rows], amounts[rows], comparable).converged()
    if terms is None:
        return None
    columns = evaluated(terms, readings)
    sizes = columns.norm(dim=0)
    weights = torch.linalg.lstsq(columns / sizes, amounts[:, None], driver="gelsd").solution
    weights = weights[:, 0] / sizes
    left = float((amounts - columns @ weights).square().mean() / amounts.var())
    if not left < _MOST_LEFT:
        return None
    if left < _EXACT:
        return Terms(terms, weights, bounds=None)
    low, high = float(amounts.min()), float(amounts.max())
    return Terms(terms, weights, bounds=(low - (high - low) / 2, high + (high - low) / 2))


def _searched_rows(columns: Tensor) -> Tensor:
    order = columns.argsort(dim=0, stable=True)
    spaced = torch.linspace(0, len(columns) - 1, _SEARCHED_ROWS).long()
    ends = [order[:_EXTREME_ROWS].flatten(), order[-_EXTREME_ROWS:].flatten()]
    rows: Tensor = torch.cat([spaced, *ends]).unique()
    return rows


@dataclass(frozen=True, eq=False)
class _Search:
    readings: Tensor
    amounts: Tensor
    comparable: int

    def converged(self) -> tuple[Term, ...] | None:
        """Return the terms once no further one helps, or None if that does not happen soon."""
        terms: tuple[Term, ...] = ((),)
        for _ in range(_MOST_ROUNDS):
            left = self._left(terms)
            if left < _NOTHING_LEFT:
                return terms
            more = self._pruned(self._revised((*terms, self._best_further(terms))))
            if self._left(more) > (1 - _LEAST_GAIN) * left:
                return terms
            terms = more
        return None

    def _best_further(self, terms: tuple[Term, ...]) -> Term:
        """Try every factor with every part of a term that is there already."""
        against = self._against(terms)
        sizes = range(_MOST_FACTORS)
        parents = dict.fromkeys(x for term in terms for k in sizes for x in combinations(term, k))
        gains = {}
        plain = [(x,) for x in self._variables if x.less is None]
        for parent in dict.fromkeys([*parents, *plain, *self._promising(against[:, 0])]):
            factor, gain = self._best_factor(parent, against)
            gains[*parent, factor] = gain * _PER_FACTOR ** sum(
                x.shape != shapes.LINEAR for x in parent
            )
        return max(gains, key=gains.__getitem__)

    def _promising(self, residuals: Tensor) -> list[Term]:
        """Return the spans of single readings, such as working hours, that hold most of the misfit.

        A product of a span and a factor is seldom found from either end of the span.
        """
        misfit = (residuals - residuals.median()).square()
        misfit -= misfit.mean()
        spans: dict[Term, float] = {}
        for plain in (x for x in self._variables if x.less is None):
            values, order = plain.variable(self.readings).sort()
            sums = misfit[order].cumsum(dim=0)
            lowest, firsts = sums.cummin(dim=0)
            last = int((sums - lowest).argmax())
            above = replace(plain, shape=shapes.IS_ABOVE, knot=float(values[firsts[last]]))
            below = replace(plain, shape=shapes.IS_BELOW, knot=float(values[last]))
            spans[above, below] = float(sums[last] - lowest[last])
        return sorted(spans, key=spans.__getitem__)[-_SPANS:]

    def _best_factor(self, parent: Term, against: Tensor) -> tuple[Factor, float]:
        """Return the best factor to multiply a term by, and the sum of squares that it explains."""
        column = evaluated((parent,), self.readings)
        gains = _gains(self._values @ (column * against), self._squares @ column[:, 0].square())
        # Powers of one variable imitate anything within the log's range, and nothing beyond it.
        for factor in parent:
            is_same = self._places == self._variables.index(_linear(factor))
            gains[is_same & ~(self._is_step & (factor.shape in _STEPS))] = 0
        # The first is the simplest, and a rounding error must not put another before it.
        place = int((gains >= (1 - 1e-7) * gains.max()).int().argmax())
        return self._factors[place], float(gains[place])

    def _revised(self, terms: tuple[Term, ...]) -> tuple[Term, ...]:
        """Choose each factor anew, given all the others. The latest term goes first."""
        for place in reversed(range(len(terms))):
            term, others = terms[place], terms[:place] + terms[place + 1 :]
            against = self._against(others)
            for k, factor in enumerate(term):
                parent = term[:k] + term[k + 1 :]
                rivals = factor, self._best_factor(parent, against)[0]
                tuned = [self._with_best_knot(x, parent, against) for x in rivals]
                best, _ = max(tuned, key=lambda x: x[1] * (1 - 1e-7 * x[0].shape))
                term = (*term[:k], best, *term[k + 1 :])
            terms = (*terms[:place], term, *terms[place + 1 :])
        return terms

    def _with_best_knot(
        self, factor: Factor, parent: Term, against: Tensor
    ) -> tuple[Factor, float]:
        variable, column = factor.variable(self.readings), evaluated((parent,), self.readings)[:, 0]
        offsets = torch.tensor([0.0, -1, 1, -2, 2, -3, 3, -4, 4], dtype=torch.float64)
        knot, spacing = factor.knot, float(variable.std()) / 4
        for _ in range(_ZOOMS if factor.shape != shapes.LINEAR else 1):
            knots = knot + spacing * offsets
            if factor.shape == shapes.RISES_OUTSIDE:
                knots.clamp_(min=0)
            values = (shaped(variable, factor.shape, knots[:, None]) * column).view(-1, len(column))
            gains = _gains(values @ against, values.square().sum(dim=1))
            knot, spacing = float(knots[gains.argmax()]), spacing / 4
        return replace(factor, knot=knot), float(gains.max())

    def _pruned(self, terms: tuple[Term, ...]) -> tuple[Term, ...]:
        """Drop terms, and factors of terms, while that costs next to nothing."""
        allowed = self._left(terms) * (1 + _LEAST_GAIN / 2) + _NOTHING_LEFT / 2
        while len(terms) > 1:
            simpler = []
            for place, term in enumerate(terms[1:], 1):
                others = terms[:place] + terms[place + 1 :]
                parts = combinations(term, len(term) - 1)
                simpler += [others, *((*others, part) for part in parts if part)]
            best = min(simpler, key=self._left)
            if self._left(best) > allowed:
                break
            terms = best
        return terms

    def _left(self, terms: tuple[Term, ...]) -> float:
        """Return the share of the variance that those terms leave."""
        return float(self._against(terms)[:, 0].square().mean() / self.amounts.var())

    def _against(self, terms: tuple[Term, ...]) -> Tensor:
        """Return the residuals of the amounts, and then an orthonormal basis of the terms."""
        basis = torch.linalg.qr(evaluated(terms, self.readings)).Q
        return torch.column_stack([self.amounts - basis @ (basis.T @ self.amounts), basis])

    @cached_property
    def _variables(self) -> list[Factor]:
        """Return the readings that vary, and differences of those whose ranges overlap."""
        low, high = self.readings.aminmax(dim=0)
        varying = (low < high).nonzero()[:, 0].tolist()
        pairs = combinations([x for x in varying if x < self.comparable], 2)
        middle = self.readings.median(dim=0).values
        is_within = (low[:, None] <= middle) & (middle <= high[:, None])
        overlapping = [(a, b) for a, b in pairs if is_within[a, b] or is_within[b, a]]
        variables = [Factor(reading, None, shapes.LINEAR) for reading in varying]
        variables += [Factor(a, b, shapes.LINEAR) for a, b in overlapping]
        # A change of the action comes last, since it makes a model recall the action before.
        return sorted(variables, key=lambda x: x.reading >= self.comparable)

    @cached_property
    def _factors(self) -> list[Factor]:
        """Return the factors to try, simple ones first."""
        factors = []
        for linear in self._variables:
            variable = linear.variable(self.readings)
            factors.append(linear)
            if len(levels := variable.unique()) <= _FEW_LEVELS:  # any curve would fit them
                middles = ((levels[1:] + levels[:-1]) / 2).tolist()
                factors += [replace(linear, shape=x, knot=k) for x in _STEPS for k in middles]
                continue
            factors.append(replace(linear, shape=shapes.SQUARE))
            if variable.quantile(0.05) < 0 < variable.quantile(0.95):
                bands = _knots(variable.abs())
                factors += [replace(linear, shape=shapes.RISES_OUTSIDE, knot=x) for x in bands]
            if linear.less is None:
                knots = _knots(variable)
                factors += [
                    replace(linear, shape=x, knot=k)
                    for x in (shapes.SQUARE, shapes.DISTANCE, *_HINGES, *_STEPS)
                    for k in knots
                ]
            else:
                factors += [replace(linear, shape=shape) for shape in _HINGES]
        return sorted(factors, key=lambda factor: factor.shape)

    @cached_property
    def _values(self) -> Tensor:
        return torch.stack([factor(self.readings) for factor in self._factors])

    @cached_property
    def _squares(self) -> Tensor:
        return self._values.square()

    @cached_property
    def _places(self) -> Tensor:
        """Return the place of each factor's variable."""
        places = {variable: place for place, variable in enumerate(self._variables)}
        return torch.tensor([places[_linear(factor)] for factor in self._factors])

    @cached_property
    def _is_step(self) -> Tensor:
        return torch.tensor([factor.shape in _STEPS for factor in self._factors])


def _linear(factor: Factor) -> Factor:
    return Factor(factor.reading, factor.less, shapes.LINEAR)


def _knots(variable: Tensor) -> list[float]:
    return [0.0, *variable.quantile(variable.new_tensor(_KNOT_LEVELS)).unique().tolist()]


def _gains(products: Tensor, squares: Tensor) -> Tensor:
    """Return how much of the residuals' sum of squares each further column would explain.

    Args:
        products: of each column with the residuals, and then with an orthonormal basis so far.
        squares: each column's own sum of squares.
    """
    new = squares - products[:, 1:].square().sum(dim=1)
    return (products[:, 0].square() / new).where(new > 1e-11 * squares, 0)
