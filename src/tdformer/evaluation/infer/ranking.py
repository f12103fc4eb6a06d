"""Differences between policies, the one to run, and for whom a policy gains."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from tdformer.evaluation.infer.conditions import Condition, Table, best_condition
from tdformer.evaluation.infer.doubts import has_doubt_about_the_log
from tdformer.evaluation.infer.facts import Facts
from tdformer.evaluation.infer.intervals import Estimate, stretches
from tdformer.evaluation.infer.verdict import Verdict
from tdformer.evaluation.scores import Score
from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.settings.thresholds import FEW_GROUPS

_LEAST_SHARE = 0.15  # of the episodes, on either side of a split
_MOST_SPLITS = 3  # each costs the others some power


@dataclass(frozen=True)
class Difference:
    """A difference is `policy`'s value less `other`'s.

    It is `clear` if the interval leaves out 0, and no warning casts doubt on either value.
    """

    policy: str
    other: str
    value: float
    interval: tuple[float, float]
    clear: bool


class Differences(NamedTuple):
    """The intervals of all `pairs` hold together, for which each has that `stretch`.

    In each pair of `beats`, the second is shown not to be best if the first may be run.
    """

    pairs: list[Difference]
    beats: frozenset[tuple[str, str]]
    stretch: float


def differences(
    verdicts: Mapping[str, Verdict], confidence: float, is_cost: bool = False
) -> Differences:
    """The verdicts are in the order of their values, from the best."""
    estimates = {name: x.estimate for name, x in verdicts.items() if x.estimate}
    if len(estimates) < 2:
        return Differences([], frozenset(), 1.0)
    stretch, to_best = stretches(list(estimates.values()), confidence)
    stretch_to_best = dict(zip(estimates, to_best, strict=True))
    pairs = []
    beats = set()
    for first, second in combinations(estimates, 2):
        better = verdicts[first]
        worse = verdicts[second]
        gap = estimates[first] - estimates[second]
        below, above = gap.sides(confidence, stretch)
        # Two values are no further apart than their bounds are.
        low = max(float(gap.value - below), better.bounds[0] - worse.bounds[1])
        high = min(float(gap.value + above), better.bounds[1] - worse.bounds[0])
        if math.isfinite(high - low):
            leaves_out_zero = high < 0 if is_cost else low > 0
            is_clear = leaves_out_zero and better.is_sound and worse.is_sound
            pairs.append(Difference(first, second, gap.value, (low, high), is_clear))
        toward_zero = gap.sides(confidence, stretch_to_best[second])[is_cost]
        can_rule_out = better.is_sound and not has_doubt_about_the_log(worse.caveats)
        if can_rule_out and abs(gap.value) > toward_zero:
            beats.add((first, second))
    return Differences(pairs, frozenset(beats), stretch)


def found_splits(
    scores: Sequence[Score], starts: Table, episodes: Integers, chooses: Flags, facts: Facts
) -> list[Condition]:
    """Return conditions on the starts across which some policy's gain differs.

    The sorted `episodes` that `chooses` flags propose one for each policy, and the others test it.
    """
    logged, *others = scores
    table = {name: cells[chooses] for name, cells in starts.items()}
    least = max(round(_LEAST_SHARE * chooses.sum()), FEW_GROUPS)
    gains = (_by_episode(x, episodes) - _by_episode(logged, episodes) for x in others)
    proposed = [best_condition(table, x[chooses, None], least, bands=True) for x in gains]
    ranked = (condition for condition, _ in sorted(proposed, key=lambda x: -x[1]) if condition)
    splits = list(dict.fromkeys(ranked))[:_MOST_SPLITS]
    each = facts.confidence ** (1 / max(len(splits) * len(others), 1))  # Šidák's correction

    def gains_differ(split: Condition) -> bool:
        sides = [episodes[~chooses & (split.holds(starts) == side)] for side in (True, False)]
        if min(map(len, sides)) < 2:
            return False
        apart = [
            Estimate.scored(x.among(sides[0])) - Estimate.scored(x.among(sides[1])) for x in scores
        ]
        return any(abs((gap := x - apart[0]).value) > gap.allowed(each) for x in apart[1:])

    return list(filter(gains_differ, splits))


def _by_episode(score: Score, episodes: Integers) -> Floats:
    """Return how far each episode moves the score's value."""
    terms = score.terms
    moves = (terms.sums - terms.mean * terms.counts) / terms.counts.sum()
    return np.bincount(episodes.searchsorted(terms.episodes), moves, len(episodes)).astype(float)
