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
        within = (cells > self.low) & (cells <= self.high) if self.label is None else None
        return np.asarray((cells == self.label if within is None else within) != self.negated)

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
            return f"{name} is {'not ' * self.negated}{self.label}"
        if self.low == -math.inf:
            return f"{name} ≤ {high}"
        if self.high == math.inf:
            return f"{name} > {low}"
        return f"{name} ≤ {low} or > {high}" if self.negated else f"{low} < {name} ≤ {high}"


def bins(table: Table, column: str, count: int) -> list[Condition]:
    """Return a column's commonest labels, or about that many even ranges with round ends."""
    if (cells := table[column]).dtype.kind == "U":
        labels, counts = np.unique(cells, return_counts=True)
        common = np.sort(labels[np.argsort(-counts, kind="stable")[:count]])
        others = labels[::-1].tolist() if len(labels) == 2 else [None] * len(common)
        pairs = zip(common.tolist(), others, strict=True)
        return [Condition(column, label, other_label=other) for label, other in pairs]
    values = np.unique(cells)
    gaps: Iterator[tuple[Any, Any]] = pairwise(values)
    if len(values) > count:  # an end may then move by a fifth of a range
        shares = (np.arange(1, count)[:, None] + [-0.2, 0.2]) / count
        low, high = np.quantile(cells, shares, method="lower").T
        above = values[values.searchsorted(high, side="right").clip(max=len(values) - 1)]
        gaps = zip(low[low < above], above[low < above], strict=True)
    inner = sorted({_roundest(float(low), float(high)) for low, high in gaps})
    return [Condition(column, None, *x) for x in pairwise([-math.inf, *inner, math.inf])]


def _roundest(low: float, high: float) -> float:
    """Return the number with the fewest digits from `low` to below `high`."""
    first = -math.ceil(math.log10(max(abs(low), abs(high))))
    tried = (round(x, n) + 0.0 for n in range(first, first + 13) for x in ((low + high) / 2, low))
    return next((x for x in tried if low <= x < high), low)


def best_condition(
    table: Table, targets: Floats, least: int, bands: bool = False
) -> tuple[Condition | None, float]:
    """Return the condition that explains most of the targets, (N, k), and how much that is.

    At least `least` rows meet it, and as many do not.
    """
    centred = targets - targets.mean(axis=0)
    best = None
    most = 0.0
    for column in table:
        for condition, count, total in _candidates(table, column, centred, bands):
            if least <= count <= len(targets) - least:
                gain = float(total @ total) / (count * (1 - count / len(targets)))
                gain *= _BAND if math.isfinite(condition.high - condition.low) else 1
                best, most = (condition, gain) if gain > most else (best, most)
    return best, most


def _candidates(
    table: Table, column: str, targets: Floats, bands: bool
) -> Iterator[tuple[Condition, int, Floats]]:
    """Yield conditions, with the number of rows that meet each and the sum of their targets."""
    is_text = table[column].dtype.kind == "U"
    parts = bins(table, column, _MOST_LABELS if is_text else 10 if bands else 40)
    inside = np.array([part.holds(table) for part in parts])
    counts = inside.sum(axis=1)
    totals = inside @ targets
    if is_text:
        yield from zip(parts, counts, totals, strict=True)
        return
    for first, stop in combinations(range(len(parts)), 2):
        if bands or not first:
            joined = replace(parts[first], high=parts[stop - 1].high)
            yield joined, counts[first:stop].sum(), totals[first:stop].sum(axis=0)


def rule(table: Table, targets: Floats, lines: int) -> list[tuple[Condition, ...]]:
    """Return the leaves of a regression tree on the targets, (N, k). Each row is in just one.

    Where the targets are one-hot actions, sibling branches that give one action are merged.
    """
    from sklearn.tree import DecisionTreeRegressor  # it takes a second to import

    # The tree splits on flags, so that its thresholds are round numbers in the column's units.
    splits = [split for column in table for split in _splits(table, column)]
    if not splits or lines < 2 or not (variance := float(targets.var(axis=0).mean())):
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
        if (meets := tree.children_right[node]) < 0:
            return {path: int(tree.value[node].argmax()) if one_hot else node}
        split = splits[tree.feature[node]]
        found = leaves(meets, _and(path, split))
        found |= leaves(tree.children_left[node], _and(path, split.opposite()))
        return found if len(actions := set(found.values())) > 1 else {path: actions.pop()}

    return list(leaves(0, ()))


def _splits(table: Table, column: str) -> list[Condition]:
    """List the conditions that a rule may put on a column: its labels, or upper limits."""
    if table[column].dtype.kind == "U":
        return bins(table, column, _MOST_LABELS)
    return [Condition(column, high=part.high) for part in bins(table, column, 40)[:-1]]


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
