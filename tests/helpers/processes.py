"""Small processes whose values are known in closed form, and logs drawn from them."""

from pathlib import Path

import numpy as np
import pytest

SHARED_LOGS = Path(__file__).parents[3] / "shared/logs"
needs_shared_logs = pytest.mark.skipif(not SHARED_LOGS.is_dir(), reason="no ../shared/logs")

PULL = 0.8


def from_paths(paths, rewards):
    """A log of cut-off episodes, from states (episodes, T + 1, d) and rewards (episodes, T)."""
    episodes, steps = rewards.shape
    return {
        "observations": paths[:, :-1].reshape(episodes * steps, -1),
        "next_observations": paths[:, 1:].reshape(episodes * steps, -1),
        "rewards": rewards.ravel(),
        "timeouts": np.tile(np.arange(steps) == steps - 1, episodes),
    }


def autoregression(episodes=40, steps=15, seed=0, columns=2, noise_columns=0):
    """x' = PULL x + noise from x ~ N(0, I), paying 1 + x[0]. It never terminates."""
    rng = np.random.default_rng(seed)
    paths = rng.normal(size=(episodes, steps + 1, columns + noise_columns))
    for t in range(steps):
        paths[:, t + 1, :columns] *= np.sqrt(1 - PULL**2)
        paths[:, t + 1, :columns] += PULL * paths[:, t, :columns]
    return from_paths(paths, 1 + paths[:, :-1, 0])


def autoregression_values(states, gamma, horizon=2000):
    t = np.arange(horizon)
    return np.sum(gamma**t) + np.asarray(states)[:, 0] * np.sum((gamma * PULL) ** t)


def autoregression_spread(gamma, horizon=200):
    """Return the standard deviation of an episode's return."""
    t = np.arange(horizon)
    covariances = PULL ** abs(t[:, None] - t)
    return np.sqrt(gamma**t @ covariances @ gamma**t)


def walk(episodes=60, seed=0):
    """A fair walk on 1 … 5 from 3. It ends at 0 or at 6, which pays 1: V(s) = s / 6 at γ = 1."""
    rng, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        state, step = 3, 0
        while 0 < state < 6:
            after = state + int(rng.choice([-1, 1]))
            rows.append((episode, step, state, float(after == 6), after in (0, 6)))
            state, step = after, step + 1
    names = ("episode", "step", "state", "reward", "terminated")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def counted_chain(states, rewards, terminated, size):
    """Mean rewards and transition shares of a log of complete episodes, by plain counting."""
    visits, paid, moves = np.zeros(size), np.zeros(size), np.zeros((size, size))
    for i, state in enumerate(states):
        visits[state] += 1
        paid[state] += rewards[i]
        if not terminated[i]:
            moves[state, states[i + 1]] += 1
    visits = visits.clip(min=1)
    return paid / visits, moves / visits[:, None]
