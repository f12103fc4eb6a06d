"""The values that the logged rewards allow."""

import math

import numpy as np

from tdformer.logs.columns import Floats
from tdformer.logs.trajectories import Trajectories


def value_bounds(log: Trajectories, gamma: float, horizon: int | None) -> tuple[float, float]:
    ongoing, final = log.rewards[~log.terminated], log.rewards[log.terminated]
    # Adding zero keeps −0.0 out of the answer.
    return 0.0 - _most(-ongoing, -final, gamma, horizon), _most(ongoing, final, gamma, horizon)


def rounding_noise(log: Trajectories, gamma: float, horizon: int | None) -> float:
    """The size of the rounding errors in a value."""
    steps = steps_worth(gamma, horizon)
    steps = steps if steps < math.inf else len(log) / log.episodes
    return 1e-9 * float(np.abs(log.rewards).max()) * steps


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
