"""Ordinary learners, whose histories are distilled and whose returns are baselines."""

import numpy as np

from tdformer.tasks.mdps import Floats, Indices, MDPs, Walk

_PRIOR_MEAN = 1 / 2  # those of U(0, 1)
_PRIOR_VARIANCE = 1 / 12
_SWEEPS = 5
_TIE = 1e-6  # values that are this near count as equal


class ThompsonSampling:
    """Pull the best arm of a draw from the Gaussian posterior. It knows the rewards' noise."""

    def __init__(self, tasks: MDPs, rng: np.random.Generator) -> None:
        self._rng = rng
        self._variance = max(tasks.noise, _TIE) ** 2
        # The prior is worth this many pulls of each arm.
        self._pulls = np.full((len(tasks), tasks.actions), self._variance / _PRIOR_VARIANCE)
        self._sums = _PRIOR_MEAN * self._pulls

    def __call__(self, walk: Walk, states: Indices) -> Indices:
        if walk.actions.size:
            latest = np.arange(len(states)), walk.actions[:, -1]
            self._pulls[latest] += 1
            self._sums[latest] += walk.rewards[:, -1]
        means = self._rng.normal(self._sums / self._pulls, np.sqrt(self._variance / self._pulls))
        best: Indices = means.argmax(axis=1)
        return best


class ReplayingQLearning:
    """Act greedily by a table, after a few sweeps of Q-learning over all steps so far.

    A pair that was never tried is worth `optimism`.
    """

    def __init__(self, tasks: MDPs, rng: np.random.Generator, optimism: float) -> None:
        self._rng = rng
        self._gamma = tasks.gamma
        self._values = np.full(tasks.rewards.shape, float(optimism))

    def __call__(self, walk: Walk, states: Indices) -> Indices:
        values, tasks = self._values, np.arange(len(states))
        where = (tasks[:, None], walk.states, walk.actions)
        pairs = np.ravel_multi_index(where, values.shape).ravel()
        visits = np.bincount(pairs, minlength=values.size)
        is_tried = visits > 0
        for _ in range(_SWEEPS):
            ahead = np.take_along_axis(values.max(axis=2), walk.next_states, axis=1)
            sums = np.bincount(pairs, (walk.rewards + self._gamma * ahead).ravel(), values.size)
            values.reshape(-1)[is_tried] = sums[is_tried] / visits[is_tried]
        return chosen(values[tasks, states], temperature=0, rng=self._rng)


def chosen(scores: Floats, temperature: float, rng: np.random.Generator) -> Indices:
    """Draw from softmax(scores / temperature) in each row. At 0 only ties are left to chance."""
    noise = max(temperature, _TIE) * rng.gumbel(size=scores.shape)
    best: Indices = (scores + noise).argmax(axis=1)
    return best
