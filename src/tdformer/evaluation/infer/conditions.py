"""Conditions on one column, in its own name and units, and short rules that are made of them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdformer.logs.columns import Flags, Floats
from tdformer.logs.columns.actions import is_one_hot

Table = Mapping[str, NDArray[Any]]

_MOST_LABELS = 50
_RANGES = 40  # of a column of numbers, between which a limit may fall
_RANGES_FOR_BANDS = 10  # fewer, since every pair of their ends is tried
_LEEWAY = 0.2  # of a range, by which its end may move to a rounder number
_BAND = 0.85  # a range with two ends has more ways to fit noise, so its gain counts for less
_LEAST_GAIN = 0.03  # of all the variance, for a rule to grow by one more line


@dataclass(frozen=True)
class Condition:
    """The column has that `label`, or else low < value ≤ high."""

    column: str
    label: str | None = None
    low: float = -math.inf
    high: float = math.inf
    negated: bool = False
    other_label: str | None = None  # if the column has just two

    def holds(self, table: Table) -> Flags:
        cells = table[self.column]
        if self.label is None:
            matches = (cells > self.low) & (cells <= self.high)
        else:
            matches = cells == self.label
        return np.asarray(~matches if self.negated else matches)

    def opposite(self) -> "Condition":
        if self.label is None and math.isinf(self.low):
            return Condition(self.column, low=self.high)
        return replace(self, negated=not self.negated)

    def __str__(self) -> str:
        name = self.column
        low = f"{self.low:.12g}"
        high = f"{self.high:.12g}"
        if self.negated and self.other_label is not None:
            return f"{name} is {self.other_label}"
        if self.label is not None:
            return f"{name} is not {self.label}" if self.negated else f"{name} is {self.label}"
        if self.low == -math.inf:
            return f"{name} ≤ {high}"
        if self.high == math.inf:
            return f"{name} > {low}"
        return f"{name} ≤ {low} or > {high}" if self.negated else f"{low} < {name} ≤ {high}"


def bins(table: Table, column: str, count: int) -> list[Condition]:
    """Return a column's commonest labels, or about that many even ranges with round ends."""
    cells = table[column]
    if _is_text(cells):
        return _by_label(column, cells, count)
    limits = sorted({_roundest(low, high) for low, high in _room_for_limits(cells, count)})
    ends = [-math.inf, *limits, math.inf]
    return [Condition(column, low=low, high=high) for low, high in pairwise(ends)]


def _is_text(cells: NDArray[Any]) -> bool:
    return cells.dtype.kind == "U"


def _by_label(column: str, cells: NDArray[Any], count: int) -> list[Condition]:
    labels, counts = np.unique(cells, return_counts=True)
    if len(labels) == 2:
        first, second = labels.tolist()
        return [
            Condition(column, label=first, other_label=second),
            Condition(column, label=second, other_label=first),
        ]
    commonest = np.sort(labels[np.argsort(-counts, kind="stable")[:count]])
    return [Condition(column, label=label) for label in commonest.tolist()]


def _room_for_limits(cells: NDArray[Any], count: int) -> list[tuple[float, float]]:
    """Return where each limit between `count` even ranges may lie: from low to below high."""
    values = np.unique(cells)
    if len(values) <= count:
        lows = values[:-1]
        highs = values[1:]
    else:
        shares = (np.arange(1, count)[:, None] + [-_LEEWAY, _LEEWAY]) / count
        lows, last_allowed = np.quantile(cells, shares, method="lower").T
        following = values.searchsorted(last_allowed, side="right").clip(max=len(values) - 1)
        highs = values[following]
    return [(float(low), float(high)) for low, high in zip(lows, highs, strict=True) if low < high]


def _roundest(low: float, high: float) -> float:
    """Return the number with the fewest digits from `low` to below `high`."""
    coarsest = -math.ceil(math.log10(max(abs(low), abs(high))))
    for decimals in range(coarsest, coarsest + 13):
        for near in ((low + high) / 2, low):
            rounded = round(near, decimals) + 0.0  # which turns −0.0 into 0.0
            if low <= rounded < high:
                return rounded
    return low


def best_condition(
    table: Table, targets: Floats, least: int, bands: bool = False
) -> tuple[Condition | None, float]:
    """Return the condition that explains most of the targets, (N, k), and how much that is.

    At least `least` rows meet it, and as many do not.
    """
    centred = targets - targets.mean(axis=0)
    best = None
    best_gain = 0.0
    for column in table:
        for condition, count, total in _candidates(table, column, centred, bands):
            if not least <= count <= len(targets) - least:
                continue
            # This is the fall in the sum of squares, if each side is given its own mean.
            gain = float(total @ total) / (count * (1 - count / len(targets)))
            if math.isfinite(condition.high - condition.low):
                gain *= _BAND
            if gain > best_gain:
                best = condition
                best_gain = gain
    return best, best_gain


def _candidates(
    table: Table, column: str, targets: Floats, bands: bool
) -> Iterator[tuple[Condition, int, Floats]]:
    """Yield conditions, with the number of rows that meet each and the sum of their targets.

    Numbers get upper limits, and with `bands` also ranges that have two ends.
    """
    is_text = _is_text(table[column])
    ranges = _RANGES_FOR_BANDS if bands else _RANGES
    parts = bins(table, column, _MOST_LABELS if is_text else ranges)
    inside = np.array([part.holds(table) for part in parts])
    counts = inside.sum(axis=1)
    totals = inside @ targets
    if is_text:
        yield from zip(parts, counts, totals, strict=True)
        return
    for first, stop in combinations(range(len(parts)), 2):
        if bands or first == 0:
            joined = replace(parts[first], high=parts[stop - 1].high)
            yield joined, counts[first:stop].sum(), totals[first:stop].sum(axis=0)


def rule(table: Table, targets: Floats, lines: int) -> list[tuple[Condition, ...]]:
    """Return the leaves of a regression tree on the targets, (N, k). Each row is in just one.

    Where the targets are one-hot actions, sibling branches that give one action are merged.
    """
    from sklearn.tree import DecisionTreeRegressor  # it takes a second to import

    # The tree splits on flags, so that its thresholds are round numbers in the column's units.
    splits = [split for column in table for split in _splits(table, column)]
    if not splits or lines < 2:
        return [()]
    variance = float(targets.var(axis=0).mean())
    if not variance:
        return [()]
    grown = DecisionTreeRegressor(
        max_leaf_nodes=lines,
        min_samples_leaf=max(len(targets) // 100, 1),
        min_impurity_decrease=_LEAST_GAIN * variance,
        random_state=0,
    )
    tree = grown.fit(np.array([split.holds(table) for split in splits]).T, targets).tree_
    one_hot = is_one_hot(targets)

    def leaves(node: int, path: tuple[Condition, ...]) -> dict[tuple[Condition, ...], int]:
        """Map each leaf below the node to its action."""
        is_leaf = tree.children_right[node] < 0
        if is_leaf:  # amounts differ from leaf to leaf, so there the node stands for the action
            return {path: int(tree.value[node].argmax()) if one_hot else node}
        split = splits[tree.feature[node]]
        below = leaves(tree.children_right[node], _and(path, split))
        below |= leaves(tree.children_left[node], _and(path, split.opposite()))
        actions = set(below.values())
        return below if len(actions) > 1 else {path: actions.pop()}

    return list(leaves(0, ()))


def _splits(table: Table, column: str) -> list[Condition]:
    """List the conditions that a rule may put on a column: its labels, or upper limits."""
    if _is_text(table[column]):
        return bins(table, column, _MOST_LABELS)
    return [Condition(column, high=part.high) for part in bins(table, column, _RANGES)[:-1]]


def _and(conditions: tuple[Condition, ...], new: Condition) -> tuple[Condition, ...]:
    """Add a condition to others. Two limits on one column become a range."""
    for i, old in enumerate(conditions):
        if old.column == new.column and new.label is None:
            both = replace(old, low=max(old.low, new.low), high=min(old.high, new.high))
            return (*conditions[:i], both, *conditions[i + 1 :])
    return (*conditions, new)


def all_hold(conditions: tuple[Condition, ...], table: Table) -> Flags:
    rows = np.ones(len(next(iter(table.values()))), bool)
    return np.asarray(np.all([rows, *(x.holds(table) for x in conditions)], axis=0))
