"""Ordinary logs on which an interval is easily wrong or needlessly wide, with their exact values.

The estimators were changed for each of them, so all are tuning cases.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.special import beta, expit

import tdformer
from benchmarks.families import Case, Family, coin, constant, ended_at, table

NEVER, ALWAYS = partial(constant, [1, 0]), partial(constant, [0, 1])


def steps_of(shape: tuple[int, int]) -> np.ndarray:
    return np.tile(np.arange(shape[1]), (shape[0], 1))


def for_good(by_episode: np.ndarray, steps: int) -> np.ndarray:
    return by_episode[:, None].repeat(steps, axis=1)


def time_limit(rng: Generator) -> Case:
    """A fifth of the steps terminate, and the table has no state after its fourth."""
    ends = rng.random((3000, 4)) < 0.2
    log = table(False, state=rng.integers(2, size=ends.shape), reward=np.ones(ends.shape))
    return Case(ended_at(ends, log), 0.9, None, 1 / (1 - 0.72))


def loyalty(rng: Generator) -> Case:
    """Customers leave at rates of their own, so those who are left leave ever more slowly."""
    ends = rng.random((1200, 10)) < for_good(rng.beta(2, 12, 1200), 10)
    plan, months = for_good(rng.integers(2, size=1200), 10), np.arange(2000)
    log = table(False, state=plan, next_state=plan, reward=np.ones(ends.shape))
    truth = 0.98**months @ beta(2, 12 + months) / beta(2, 12)
    return Case(ended_at(ends, log), 0.98, None, truth, determined=False)


def later_cusp(rng: Generator) -> Case:
    """The second step costs the distance by which the first action missed its aim."""
    first, (miss, idle) = rng.normal(size=(1000, 3)), rng.normal(0, 0.4, (2, 1000, 3))
    place = np.stack([first, miss], axis=1)
    state = np.concatenate([place, steps_of((1000, 2))[..., None]], axis=2)
    reward = np.c_[np.zeros(1000), rng.normal(-np.linalg.norm(miss, axis=1), 0.3)]
    log = table(True, state=state, action=np.stack([miss, idle], 1) - place / 2, reward=reward)
    return Case(log, 1, lambda x: -x[:, :3] / 2, 0, determined=False)


def outcome_in_the_state(rng: Generator) -> Case:
    """The state says whether the customer bought, which the offer caused."""
    offers = coin(rng, np.full((3000, 1), 0.5))
    bought = rng.binomial(1, 0.1 + 0.15 * offers["action"])
    return Case(table(True, state=bought, reward=50.0 * bought, **offers), 1, ALWAYS, 12.5)


def shared_coin(rng: Generator) -> Case:
    """The policy tosses one coin for all the rows of a call."""

    def policy(states: np.ndarray, rng: Generator) -> np.ndarray:
        return np.repeat(rng.binomial(1, 0.6), len(states))

    state, action = rng.integers(2, size=(2, 4000, 1))
    return Case(
        table(True, state=state, action=action, reward=rng.normal(action, 0.3)), 1, policy, 0.6
    )


def rarely_random(rng: Generator) -> Case:
    """The policy has a generator of its own, and uses it only in an episode's first state."""
    is_first, action = 1 * (steps_of((100, 211)) == 0), rng.integers(2, size=(100, 211))
    log = table(True, state=is_first, action=action, reward=10.0 * is_first * action)
    return Case(log, 0.9, lambda x: rng.binomial(1, x[:, 0] / 2), 5)


def five_visits(rng: Generator) -> Case:
    """Every patient comes five times, and the state does not count the visits."""
    action = rng.integers(2, size=(800, 5))
    reward = rng.normal(1 + 0.3 * action)
    log = table(True, state=rng.normal(size=action.shape), action=action, reward=reward)
    return Case(log, 1, ALWAYS, 6.5)


def lab_value(rng: Generator) -> Case:
    """A level is measured more often when it is high, and is otherwise carried forward."""

    def run(count: int, steps: int, rng: Generator, treats: Any) -> dict[str, np.ndarray]:
        level, shown, rows = rng.normal(size=count), np.zeros(count), []
        for step in range(steps):
            is_measured = (rng.random(count) < expit(2 * level - 1)) | (step == 0)
            shown = np.where(is_measured, level, shown)
            action = treats(shown)
            rows.append(
                (np.where(is_measured, level, np.nan), action, -np.maximum(level, 0) - 0.2 * action)
            )
            level = 0.85 * level + 0.15 - 0.5 * action + rng.normal(0, 0.4, count)
        columns = (np.stack(part, axis=1) for part in zip(*rows, strict=True))
        return dict(zip(("level", "action", "reward"), columns, strict=True))

    paid = run(50_000, 50, np.random.default_rng(0), lambda x: 1 * (x > 0.5))["reward"]
    log = table(False, **run(300, 20, rng, lambda x: rng.binomial(1, expit(x - 0.5))))
    loaded = tdformer.load(log, state=["level"], missing="carry")
    return Case(loaded, 0.85, lambda x: 1 * (x[:, 0] > 0.5), paid.mean(0) @ 0.85 ** np.arange(50))


def adaptive_bandit(rng: Generator) -> Case:
    """Each day the bandit leans toward the arm that has done better, while all rates drift up."""
    days, wins, pulls = [], np.ones(2), np.full(2, 2.0)
    for usual in np.linspace(0.2, 0.5, 10):
        chance = expit(12 * np.diff(wins / pulls)[0]).clip(0.1, 0.9)
        day = coin(rng, np.full((400, 1), chance))
        day["reward"] = rng.binomial(1, usual + 0.08 * day["action"])
        wins += np.bincount(day["action"].ravel(), day["reward"].ravel(), 2)
        pulls += np.bincount(day["action"].ravel(), minlength=2)
        days.append(day)
    columns = {name: np.concatenate([day[name] for day in days]) for name in days[0]}
    return Case(table(True, state=rng.integers(3, size=(4000, 1)), **columns), 1, NEVER, 0.35)


def rule_outside_the_state(rng: Generator) -> Case:
    """The policy is a column that follows what the state lacks, in a randomised log."""
    wanted, action, state = rng.integers(2, size=(3, 2000, 1))
    reward = rng.normal(np.where(action == wanted, 1, -1), 0.5)
    return Case(table(True, state=state, action=action, rule=wanted, reward=reward), 1, "rule", 1)


CASES: dict[str, Family] = {
    "time limit": time_limit,
    "loyalty": loyalty,
    "later cusp": later_cusp,
    "outcome in the state": outcome_in_the_state,
    "shared coin": shared_coin,
    "rarely random": rarely_random,
    "five visits": five_visits,
    "lab value": lab_value,
    "adaptive bandit": adaptive_bandit,
    "rule outside the state": rule_outside_the_state,
}


@dataclass(frozen=True)
class Trial:
    """An A/B test has each user's arm and return, and the true gain of arm 1."""

    log: dict[str, np.ndarray]
    arms: np.ndarray
    returns: np.ndarray
    gain: float


def kept_arms(rng: Generator) -> Trial:
    """Users keep their arm for six visits, so its propensity is a half and then 1."""
    arm, step = for_good(rng.integers(2, size=800), 6), steps_of((800, 6))
    reward, chance = rng.normal(1 + 0.07 * arm), np.where(step, 1, 0.5)
    log = table(True, state=step, action=arm, propensity=chance, reward=reward)
    return Trial(log, arm[:, 0], reward.sum(axis=1), 0.42)


def kept_arms_unsaid(rng: Generator) -> Trial:
    """The same, with no column that says how the arms were given."""
    trial = kept_arms(rng)
    del trial.log["propensity"]
    return trial


def rare_spending(rng: Generator, states: Callable[[Generator], np.ndarray]) -> Trial:
    """One user in fifty buys, or one in thirty under arm 1, for an amount with a long tail."""
    arm = rng.integers(2, size=(6000, 1))
    spent = rng.binomial(1, 0.02 + 0.014 * arm) * rng.exponential(100, arm.shape)
    return Trial(
        table(True, state=states(rng), action=arm, reward=spent), arm[:, 0], spent[:, 0], 1.4
    )


TRIALS: dict[str, Callable[[Generator], Trial]] = {
    "kept arms": kept_arms,
    "kept arms, no propensities": kept_arms_unsaid,
    "rare spending, by segment": partial(
        rare_spending, states=lambda x: x.integers(4, size=(6000, 1))
    ),
    "rare spending, by three numbers": partial(
        rare_spending, states=lambda x: x.normal(size=(6000, 1, 3))
    ),
}
