"""The values that the logged rewards allow."""

import math

import numpy as np

from tdformer.evaluation.census import Census
from tdformer.logs.columns import Floats


def value_bounds(log: Census, gamma: float, horizon: int | None) -> tuple[float, float]:
    ongoing, final = np.array(log.ongoing), np.array(log.final)
    # Adding zero keeps −0.0 out of the answer.
    return 0.0 - _most(-ongoing, -final, gamma, horizon), _most(ongoing, final, gamma, horizon)


def rounding_noise(log: Census, gamma: float, horizon: int | None) -> float:
    """The size of the rounding errors in a value."""
    steps = steps_worth(gamma, horizon)
    return 1e-9 * log.largest_reward * (steps if steps < math.inf else log.rows / log.episodes)


def steps_worth(gamma: float, steps: int | None) -> float:
    """1 + γ + γ² + …, to that many terms."""
    if gamma == 1:
        return math.inf if steps is None else steps
    return (1 - (0 if steps is None else gamma**steps)) / (1 - gamma)


def _most(ongoing: Floats, final: Floats, gamma: float, horizon: int | None) -> float:
    """The best return is monotone in an episode's length, so the extreme lengths decide it."""
    best_final = float(final.max(initial=-np.inf))
    if not ongoing.size:
        return best_final
    best = float(ongoing.max())
    never_ending = best * steps_worth(gamma, horizon) if best else 0.0
    if horizon is None or not final.size:
        if gamma == 1 and best == 0:
            return max(best_final, 0.0)
        return max(best_final, never_ending)
    ending_last = best * steps_worth(gamma, horizon - 1) + gamma ** (horizon - 1) * best_final
    return max(best_final, never_ending, ending_last)
