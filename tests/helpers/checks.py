"""What tests ask of an answer: its warnings and its interval."""

import math


def codes(answer):
    return [warning.code for warning in answer.warnings]


def holds(answer, truth, widest=math.inf):
    """Tell whether the interval holds the truth, and is no wider than `widest`.

    A wide enough interval holds anything. So a test leaves `widest` out only if it bounds the
    width in another way.
    """
    low, high = answer.interval
    return bool(low <= truth <= high and high - low <= widest)


def textbook_width(spread, count):
    """Return the width of the 95% interval for the mean of that many independent numbers."""
    return 2 * 1.96 * spread / math.sqrt(count)
