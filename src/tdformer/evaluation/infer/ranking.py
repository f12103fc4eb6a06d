"""Differences between policies, the one to run, and for whom a policy gains."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from tdformer.evaluation.infer.conditions import Condition, Table, best_condition
from tdformer.evaluation.infer.intervals import Estimate, stretches
from tdformer.evaluation.infer.verdict import Facts, Verdict
from tdformer.evaluation.scores import Score
from tdformer.logs.columns import Flags, Floats, Integers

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
    (every, to_best), found, beaten = stretches(list(estimates.values()), confidence), [], set()
    own = dict(zip(estimates, to_best, strict=True))
    for first, second in combinations(estimates, 2):
        gap = estimates[first] - estimates[second]
        below, above = gap.sides(confidence, every)
        is_sound = verdicts[first].is_sound and verdicts[second].is_sound
        low, high = float(gap.value - below), float(gap.value + above)
        if math.isfinite(below + above):
            is_clear = is_sound and (high < 0 if is_cost else low > 0)
            found.append(Difference(first, second, gap.value, (low, high), is_clear))
        if (
            verdicts[first].is_sound
            and abs(gap.value) > gap.sides(confidence, own[second])[is_cost]
        ):
            beaten.add((first, second))
    return Differences(found, frozenset(beaten), every)


def found_splits(
    scores: Sequence[Score], starts: Table, episodes: Integers, chooses: Flags, facts: Facts
) -> list[Condition]:
    """Return conditions on the starts across which some policy's gain differs.

    The sorted `episodes` that `chooses` flags propose one for each policy, and the others test it.
    """
    (logged, *others), tuning = scores, facts.tuning
    table = {name: cells[chooses] for name, cells in starts.items()}
    least = max(round(_LEAST_SHARE * chooses.sum()), tuning.few_groups)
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
