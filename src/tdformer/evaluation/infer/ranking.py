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
        low, high = _interval_of(gap, gap.sides(confidence, stretch), better, worse)
        if math.isfinite(high - low):
            leaves_out_zero = high < 0 if is_cost else low > 0
            is_clear = leaves_out_zero and better.is_sound and worse.is_sound
            pairs.append(Difference(first, second, gap.value, (low, high), clear=is_clear))

        below, above = gap.sides(confidence, stretch_to_best[second])
        toward_zero = above if is_cost else below
        can_rule_out = better.is_sound and not has_doubt_about_the_log(worse.caveats)
        if can_rule_out and abs(gap.value) > toward_zero:
            beats.add((first, second))
    return Differences(pairs, frozenset(beats), stretch)


def _interval_of(
    gap: Estimate, sides: tuple[float, float], first: Verdict, second: Verdict
) -> tuple[float, float]:
    """Two values are no further apart than their bounds are."""
    below, above = sides
    low = max(float(gap.value - below), first.bounds[0] - second.bounds[1])
    high = min(float(gap.value + above), first.bounds[1] - second.bounds[0])
    return low, high


def found_splits(
    scores: Sequence[Score], starts: Table, episodes: Integers, chooses: Flags, facts: Facts
) -> list[Condition]:
    """Return conditions on the starts across which some policy's gain differs.

    Args:
        scores: the logging policy's, and then the others'.
        starts: the columns of each episode's first row.
        episodes: sorted.
        chooses: flags those that propose a condition for each policy. The others test it.
    """
    splits = _proposed_splits(scores, starts, episodes, chooses)
    tests = len(splits) * (len(scores) - 1)
    level = facts.confidence ** (1 / max(tests, 1))  # Šidák's correction

    def is_confirmed(split: Condition) -> bool:
        holds = split.holds(starts)
        return _gains_differ(scores, episodes[~chooses & holds], episodes[~chooses & ~holds], level)

    return [split for split in splits if is_confirmed(split)]


def _proposed_splits(
    scores: Sequence[Score], starts: Table, episodes: Integers, chooses: Flags
) -> list[Condition]:
    """Return the conditions that explain most of some policy's gains, from the strongest down."""
    logged, *others = scores
    table = {name: cells[chooses] for name, cells in starts.items()}
    least = max(round(_LEAST_SHARE * chooses.sum()), FEW_GROUPS)
    proposals = []
    for score in others:
        gains = _by_episode(score, episodes) - _by_episode(logged, episodes)
        proposals.append(best_condition(table, gains[chooses, None], least, bands=True))
    proposals.sort(key=lambda proposal: -proposal[1])
    conditions = dict.fromkeys(condition for condition, _ in proposals if condition)
    return list(conditions)[:_MOST_SPLITS]


def _gains_differ(scores: Sequence[Score], these: Integers, those: Integers, level: float) -> bool:
    """Tell whether some policy gains more on the logged one in one of two sets of episodes."""
    if min(len(these), len(those)) < 2:
        return False
    of_logged, *of_others = (
        Estimate.scored(score.among(these)) - Estimate.scored(score.among(those))
        for score in scores
    )
    gaps = (of_other - of_logged for of_other in of_others)
    return any(abs(gap.value) > gap.allowed(level) for gap in gaps)


def _by_episode(score: Score, episodes: Integers) -> Floats:
    """Return how far each episode moves the score's value."""
    terms = score.terms
    moves = (terms.sums - terms.mean * terms.counts) / terms.counts.sum()
    return np.bincount(episodes.searchsorted(terms.episodes), moves, len(episodes)).astype(float)
