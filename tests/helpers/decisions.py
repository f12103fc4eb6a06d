"""Small decision processes whose values under any policy are known."""

import numpy as np

from tests.helpers.checks import textbook_width

GAMMA = 0.9
_RNG = np.random.default_rng(0)
MOVES, PAY = _RNG.dirichlet([0.5] * 5, (5, 3)), _RNG.uniform(0, 1, (5, 3))


def lookup(table):
    return lambda observations: np.asarray(table)[observations[:, 0]]


def exact_q(chances, gamma=GAMMA, steps=400, moves=MOVES, pay=PAY):
    q = np.zeros_like(pay)
    for _ in range(steps):
        q = pay + gamma * moves @ (chances * q).sum(axis=1)
    return q


def table_log(seed=0, episodes=60, steps=40, chances=(1 / 3,) * 3, moves=MOVES, pay=PAY):
    """Cut-off episodes, which start in state 0 or 1 by turns."""
    rng, rows = np.random.default_rng(seed), []
    acts, goes = np.cumsum(chances), moves.cumsum(axis=2)
    for episode in range(episodes):
        state = episode % 2
        for step in range(steps):
            action = acts.searchsorted(rng.random())
            after = goes[state, action].searchsorted(rng.random())
            rows.append((state, action, pay[state, action], after, step == steps - 1))
            state = after
    names = ("state", "action", "reward", "next_state", "truncated")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def steering(discrete, episodes=60, steps=25, gain=0.0, noise=0.7, seed=0):
    """x' = 0.8 x + 0.5 a + noise, paying −x². A discrete a is −1 or 1."""
    rng = np.random.default_rng(seed)
    x, rows = rng.normal(size=episodes), []
    for step in range(steps):
        a = (
            rng.choice([-1, 1], episodes)
            if discrete
            else gain * x + noise * rng.normal(size=episodes)
        )
        after = 0.8 * x + 0.5 * a + 0.1 * rng.normal(size=episodes)
        rows.append((x, a, -(x**2), after, np.full(episodes, step == steps - 1)))
        x = after
    names = ("state", "action", "reward", "next_state", "truncated")
    return {
        name: np.array(part).T.ravel()
        for name, part in zip(names, zip(*rows, strict=True), strict=True)
    }


def steered_value(policy, starts, steps=100, gamma=GAMMA):
    """By simulation, for a function from x (N, 1) to actions."""
    rng, x, total = np.random.default_rng(1), np.repeat(starts, 200), 0
    for step in range(steps):
        total -= gamma**step * np.mean(x**2)
        x = 0.8 * x + 0.5 * np.ravel(policy(x[:, None])) + 0.1 * rng.normal(size=len(x))
    return total


def damped_width(starts):
    """Return the textbook interval's width, if each start's value under a = −x / 2 were known."""
    values = -(starts**2) / (1 - GAMMA * 0.55**2)  # and a constant
    return textbook_width(values.std(), len(starts))
