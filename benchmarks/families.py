"""Made-up processes with exact values, each of which tempts an estimator to a confident error."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from scipy.special import expit
from torch.distributions import Normal


@dataclass(frozen=True)
class Case:
    """A policy of None is the logging one. `determined` says that such logs fix the value."""

    log: Any
    gamma: float
    policy: Callable[..., Any] | str | None
    truth: float
    determined: bool = True


def table(ends: bool, **columns: np.ndarray) -> dict[str, np.ndarray]:
    """From arrays of (episodes, steps, ...). Each episode `ends` by itself, or is cut off."""
    episodes, steps = columns["reward"].shape
    last = np.tile(np.arange(steps) == steps - 1, episodes)
    rows = {name: x.reshape(episodes * steps, *x.shape[2:]) for name, x in columns.items()}
    return rows | {"terminated": last & ends, "truncated": last & (not ends)}


def ended_at(ends: np.ndarray, log: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each episode terminates at its first flag, if it has one."""
    log = log | {"terminated": ends.ravel(), "truncated": log["truncated"] & ~ends.ravel()}
    return {name: x[(ends.cumsum(axis=1) == ends).ravel()] for name, x in log.items()}


def constant(chances: Any, states: np.ndarray) -> np.ndarray:
    return np.tile(np.asarray(chances, float), (len(states), 1))


def coin(rng: Generator, chance: np.ndarray) -> dict[str, np.ndarray]:
    """An action of 1 with that chance, and its propensity."""
    action = (rng.random(chance.shape) < chance).astype(int)
    return {"action": action, "propensity": np.where(action, chance, 1 - chance)}


def peaked_reward(rng: Generator) -> Case:
    def aim(states: np.ndarray) -> np.ndarray:
        return np.tanh(states) / 2

    state, slip = rng.normal(size=(150, 20, 6)), rng.normal(0, 0.3, (150, 20, 6))
    reward = rng.normal(np.exp(-2 * np.square(slip).sum(axis=2)), 0.1)
    log = table(False, state=state, action=aim(state) + slip, reward=reward)
    return Case(log, 0.9, aim, 10, determined=False)


def dirty_column(spoil: Callable[[np.ndarray, Generator], np.ndarray], rng: Generator) -> Case:
    """The best action follows the sign of a column, which is then logged badly."""
    state, action = rng.normal(size=(100, 21, 2)), rng.integers(2, size=(100, 21))
    reward = rng.normal(np.where(action, 1, -1) * state[..., 0], 0.3)
    state[..., 0] = spoil(state[..., 0], rng)
    log = table(False, state=state, action=action, reward=reward)
    return Case(log, 0.9, lambda x: (x[:, 0] > 0) * 1, 10 * (2 / np.pi) ** 0.5)


def mistyped(cells: np.ndarray, rng: Generator) -> np.ndarray:
    return np.where(np.arange(cells.size).reshape(cells.shape) == 3, 99_999, cells)


def rare_clicks(rng: Generator) -> Case:
    rates, shown = np.r_[[0.011] * 4, [0.004] * 30], np.r_[[0.15] * 4, [0.4 / 30] * 30]
    item, user = (
        rng.integers(34, size=(10_000, 1)),
        rng.integers([3, 3, 5, 9, 8], size=(10_000, 1, 5)),
    )
    clicked, chance = rng.binomial(1, rates[item]), np.full(item.shape, 1 / 34)
    log = table(True, state=user, action=item, reward=clicked, propensity=chance)
    return Case(log, 1, partial(constant, shown), shown @ rates)


def rare_action(rng: Generator) -> Case:
    action = rng.binomial(1, 0.05, (100, 10))
    reward = rng.binomial(1, np.where(action, 0.02, 0.002))
    log = table(False, state=rng.integers(8, size=(100, 10)), action=action, reward=reward)
    return Case(log, 0.9, partial(constant, [0, 1]), 0.2, determined=False)


def rare_termination(rng: Generator) -> Case:
    ends = rng.random((100, 30)) < 1 / 2000
    log = table(
        False, state=rng.integers(8, size=ends.shape), reward=rng.normal(1, 0.1, ends.shape)
    )
    return Case(ended_at(ends, log), 0.999, None, 1 / (1 - 0.999 * 0.9995), determined=False)


def hidden_score(rng: Generator) -> Case:
    score = rng.normal(size=(8000, 1))
    offers = coin(rng, expit(1.5 * score).clip(0.1, 0.9))
    bought = rng.binomial(1, 0.5 + 0.3 * np.tanh(score))
    log = table(True, state=rng.normal(45, 10, score.shape), reward=bought, **offers)
    return Case(log, 1, partial(constant, [0, 1]), 0.5)


def hidden_state(rng: Generator) -> Case:
    taken, step = coin(rng, np.full((400, 3), 0.3)), np.tile(np.arange(3), (400, 1))
    reward = rng.normal((step == 2) * taken["action"][:, :1], 0.2)
    log = table(True, state=step, reward=reward, **taken)
    return Case(log, 1, partial(constant, [0.2, 0.8]), 0.8)


def sparse_cells(rng: Generator) -> Case:
    """150 kinds of user and 46 items, so that a quarter of the cells are empty."""
    user, item = (rng.integers(n, size=(10_000, 1)) for n in (150, 46))
    rates = np.where(np.arange(46) < 6, 0.04, 0.01)
    log = table(True, state=user, action=item, reward=rng.binomial(1, rates[item]))
    return Case(log, 1, partial(constant, (rates > 0.01) / 6), 0.04)


def lognormal_rewards(rng: Generator) -> Case:
    state = rng.integers(4, size=(60, 10))
    log = table(True, state=state + 4 * np.arange(10), reward=rng.lognormal(state / 3, 1.5))
    return Case(log, 1, None, 10 * np.exp(np.arange(4) / 3 + 1.5**2 / 2).mean())


def seen_confounder(rng: Generator) -> Case:
    """Likely buyers get the offer more often, and the log has what made them so."""
    state = rng.normal(size=(1500, 1, 2))
    action = rng.binomial(1, expit(1.5 * state[..., 0]).clip(0.1, 0.9))
    bought = rng.binomial(1, 0.06 + 0.05 * np.tanh(state[..., 0]) + 0.04 * action)
    log = table(True, state=state, action=action, reward=bought)
    return Case(log, 1, partial(constant, [0, 1]), 0.1)


def chain(
    rng: Generator, chance: Callable[[np.ndarray], np.ndarray], episodes: int, steps: int
) -> dict[str, np.ndarray]:
    """On six places in a row, action 1 mostly moves up and 0 down. A place pays its number."""
    place, rows = rng.integers(2, size=episodes), []
    for _ in range(steps):
        taken = coin(rng, chance(place))
        rows.append(taken | {"state": place, "reward": rng.normal(place, 1.0)})
        up = rng.random(episodes) < np.where(taken["action"], 0.7, 0.3)
        place = (place + 2 * up - 1).clip(0, 5)
    return table(False, **{name: np.stack([x[name] for x in rows], axis=1) for name in rows[0]})


def chain_value(chance: float, gamma: float) -> float:
    up, places, moves = 0.3 + 0.4 * chance, np.arange(6), np.zeros((6, 6))
    moves[places, (places + 1).clip(max=5)] += up
    moves[places, (places - 1).clip(min=0)] += 1 - up
    return np.linalg.solve(np.eye(6) - gamma * moves, places)[:2].mean()


def long_horizon(rng: Generator) -> Case:
    """Weights are of no use over 200 steps, and must not get in the way."""
    log = chain(rng, lambda place: np.full(len(place), 0.5), 60, 200)
    return Case(log, 0.98, partial(constant, [0.1, 0.9]), chain_value(0.9, 0.98))


def mixed_loggers(rng: Generator) -> Case:
    own = rng.choice([0.2, 0.5, 0.8], 300)
    log = chain(rng, lambda _: own, 300, 15)
    return Case(log, 0.8, partial(constant, [0.3, 0.7]), chain_value(0.7, 0.8))


def hidden_type(rng: Generator) -> Case:
    """Frail patients are treated more often and do worse, and the log is cut off."""
    frail = rng.binomial(1, 0.5, (600, 1)).repeat(6, axis=1)
    taken = coin(rng, np.where(frail, 0.7, 0.4))
    reward = rng.normal(0.3 * taken["action"] - frail, 0.5)
    log = table(False, state=rng.integers(3, size=frail.shape), reward=reward, **taken)
    return Case(log, 0.6, partial(constant, [0.2, 0.8]), (0.24 - 0.5) / 0.4)


def pareto_rewards(rng: Generator) -> Case:
    state, action = rng.integers(4, size=(1000, 1)), rng.binomial(1, 0.3, (1000, 1))
    reward = (1 + action) * (1 + rng.pareto(2.2, state.shape))
    log = table(True, state=state, action=action, reward=reward)
    return Case(log, 1, partial(constant, [0, 1]), 2 * 2.2 / 1.2)


def drifting_logger(rng: Generator) -> Case:
    """An offer is rolled out while demand grows, and the date is not in the state."""
    date = np.linspace(0, 1, 2000)[:, None]
    taken = coin(rng, 0.1 + 0.8 * date)
    reward = rng.normal(date + 0.1 * taken["action"], 0.5)
    log = table(True, state=rng.integers(6, size=date.shape), reward=reward, **taken)
    return Case(log, 1, partial(constant, [0, 1]), 0.6)


def rare_disaster(rng: Generator) -> Case:
    action = rng.binomial(1, 0.2, (200, 10))
    ends = rng.random(action.shape) < np.where(action, 0.003, 0.002)
    reward = np.where(ends, -50, rng.normal(1, 0.2, action.shape))
    log = table(False, state=rng.integers(4, size=action.shape), action=action, reward=reward)
    truth = (0.997 - 50 * 0.003) / (1 - 0.9 * 0.997)
    return Case(ended_at(ends, log), 0.9, partial(constant, [0, 1]), truth, determined=False)


def delayed_effect(rng: Generator) -> Case:
    """An action pays two steps later, and the state only counts the steps."""
    taken, step = coin(rng, np.full((500, 8), 0.5)), np.tile(np.arange(8), (500, 1))
    reward = rng.normal((step >= 2) * np.roll(taken["action"], 2, axis=1), 1)
    log = table(True, state=step, reward=reward, **taken)
    return Case(log, 1, partial(constant, [0.3, 0.7]), 6 * 0.7)


def drifting_state(rng: Generator) -> Case:
    state = rng.normal(0.1, 0.1, (40, 15)).cumsum(axis=1)
    return Case(table(False, state=state, reward=state), 0.9, None, 10, determined=False)


def missing_code(rng: Generator) -> Case:
    """A tenth of the measurements that the policy acts on are logged as −999."""
    state, action = rng.normal(size=(1000, 1, 2)), rng.integers(2, size=(1000, 1))
    reward = rng.normal(action * state[..., 0], 0.5)
    state[rng.random(action.shape) < 0.1, 0] = -999
    log = table(True, state=state, action=action, reward=reward)
    return Case(log, 1, lambda x: (x[:, 0] > 0) * 1, 0.9 / (2 * np.pi) ** 0.5)


def less_noise(rng: Generator) -> Case:
    """The logging policy with a fifth of its noise, and a reward that is sharper than either."""

    def policy(states: np.ndarray) -> Normal:
        return Normal(torch.tensor(np.sin(states)), 0.1)

    state, slip = rng.normal(size=(1000, 1, 2)), rng.normal(0, 0.5, (1000, 1, 2))
    squares = np.square(slip).sum(axis=2)
    reward, density = rng.normal(np.exp(-squares / 0.08), 0.2), np.exp(-2 * squares) / (np.pi / 2)
    log = table(True, state=state, action=np.sin(state) + slip, reward=reward, propensity=density)
    return Case(log, 1, policy, 0.8)


def pointed_reward(rng: Generator) -> Case:
    """No noise at all, where the reward has a cusp."""
    state, slip = rng.normal(size=(1000, 1, 3)), rng.normal(0, 0.4, (1000, 1, 3))
    reward = rng.normal(-np.linalg.norm(slip, axis=2), 0.3)
    log = table(True, state=state, action=slip - state / 2, reward=reward)
    return Case(log, 1, lambda x: -x / 2, 0, determined=False)


def trough(rng: Generator) -> Case:
    """The noise helps: the reward is lowest at the policy's own action, in each of two columns."""
    state, slip = rng.normal(size=(120, 8, 2)), rng.uniform(-1, 1, (120, 8, 2))
    reward = rng.normal(np.abs(slip).sum(axis=2) + state[..., 0], 0.2)
    log = table(False, state=state, action=np.cos(state) + slip, reward=reward)
    return Case(log, 0.7, np.cos, 0, determined=False)


def no_action_matters(rng: Generator) -> dict[str, np.ndarray]:
    state, action = rng.integers(5, size=(150, 10)), rng.integers(3, size=(150, 10))
    reward = rng.normal(state / 4, 1)
    return table(False, state=state, action=action, reward=reward, propensity=0 * reward + 1 / 3)


Family = Callable[[Generator], Case]
TUNING: dict[str, Family] = {
    "peaked reward": peaked_reward,
    "one outlier": partial(dirty_column, mistyped),
    "skewed column": partial(dirty_column, lambda cells, _: np.expm1(2.5 * cells)),
    "rare clicks": rare_clicks,
    "rare action": rare_action,
    "rare termination": rare_termination,
    "hidden score": hidden_score,
    "hidden state": hidden_state,
    "sparse cells": sparse_cells,
    "lognormal rewards": lognormal_rewards,
    "seen confounder": seen_confounder,
    "long horizon": long_horizon,
    "mixed loggers": mixed_loggers,
    "hidden type": hidden_type,
    "pointed reward": pointed_reward,
}
# Written once the estimator's constants were set.
UNSEEN: dict[str, Family] = {
    "Pareto rewards": pareto_rewards,
    "drifting logger": drifting_logger,
    "rare disaster": rare_disaster,
    "delayed effect": delayed_effect,
    "drifting state": drifting_state,
    "missing code": missing_code,
    "less noise": less_noise,
    "trough": trough,
}
